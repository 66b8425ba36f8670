//! Carries out the lifecycle's actions for many containers.

mod client;
pub mod exec;
pub mod protocol;
mod settings;
mod wire;

pub use client::{Changes, Client, Connection, greet};
pub use settings::Settings;
