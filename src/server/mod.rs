//! A way in: the front, with its HTTP API.

mod error;

pub use error::{ApiError, ErrorBody};

/// In the directory.
pub const SOCKET: &str = "sortie.sock";
