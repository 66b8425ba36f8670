//! The builder: from a Dockerfile and its context to an image in the store.
//!
//! Each build is a process of its own, with an engine inside it for the `RUN` steps. Whoever has
//! [started](Build::start) it hears of its progress and answers its questions. It ends when they leave.

mod context;
mod copy;
mod dockerfile;
mod error;
mod execute;
mod pattern;
mod plan;
mod process;
mod protocol;
mod request;
mod run;
mod settings;

pub use self::{
    dockerfile::is_dockers_frontend,
    error::BuildError,
    process::process_main,
    protocol::{Answer, Build, Event, Message, Question, StepName, WantedFiles},
    request::{CachePolicy, Recipe, Request, Source},
    settings::apply_changes,
};
