//! Carries out the lifecycle's actions for many containers.

mod boot;
mod client;
mod commands;
mod confine;
mod container;
mod driver;
mod ending;
pub mod exec;
mod isolate;
mod launch;
mod ledger;
mod pods;
mod process;
pub mod protocol;
mod provision;
mod recovery;
mod release;
#[cfg(test)]
mod released;
mod settings;
mod start;
mod state;
mod sweep;
mod update;
mod watch;
mod wire;

pub use boot::start;
pub use client::{Client, Connection, greet};
pub use container::{Attached, AttachedTerminal};
pub use process::process_main;
pub use release::forget;
pub use settings::Settings;
pub use state::{Engine, Setup};
pub use sweep::{recorded, sweep};
