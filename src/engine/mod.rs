//! Carries out the lifecycle's actions for many containers.

mod boot;
mod client;
mod commands;
mod commit;
mod container;
mod disk_guard;
mod driver;
pub mod exec;
mod expiry;
mod format;
mod input;
mod interrupted_spawn;
mod journal;
mod launch;
mod neighbours;
mod outbox;
mod pods;
mod process;
pub mod protocol;
mod reaper;
mod recovery;
#[cfg(test)]
mod released;
mod report;
pub mod run;
mod settings;
mod state;
mod steps;
mod suspend;
mod sweep;
mod update;
mod usage;
mod watch;
mod wire;

pub use boot::{into_async, own_program, start};
pub use client::{Changes, Client, Connection, greet};

pub use expiry::Expiry;
pub use process::process_main;
pub use reaper::reaper_main;
pub use report::{Outline, Report};
pub use settings::Settings;
pub use state::{Engine, Setup};
pub use steps::forget;
pub use sweep::{recorded, sweep};
