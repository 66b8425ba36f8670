//! The two HTTP APIs. They translate requests into calls of the [service](crate::service), and keep no
//! state.

pub mod body;
pub mod docker;
mod lingering;
pub mod native;
mod path_stat;
pub mod reply;
mod takeover;
pub mod transfer;

pub use lingering::Lingering;
pub use path_stat::PathStat;
pub use takeover::Takeover;
