//! Records that survive a crash: the directory with its claimed ids and results, and the journal
//! in which an engine writes down what it is about to do.

mod ballast;
mod directory;
mod engine_directory;
mod line;
mod log;
mod name;
mod nursery;
mod record;
mod results;
#[cfg(test)]
mod tests;

pub use directory::Directory;
pub use engine_directory::{Claim, EngineDirectory};
pub use line::{decode, encode, encode_json};
pub use log::{Journal, Replay};
pub use name::{EngineName, Role};
pub use record::Record;
pub use results::Lookup;
