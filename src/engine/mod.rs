//! Carries out the lifecycle's actions for many containers.

mod client;
pub mod protocol;
mod wire;

pub use client::{Changes, Client, Connection, greet};
