//! `sortie attach`: a container of the server, as if it ran in the foreground.

use std::process::ExitCode;

use clap::Args;

use super::{
    Error, Global, Result,
    client::{self, attach::feed, live},
    error::warn,
    records::Logs,
};
use crate::spec::{Id, State};

#[derive(Args)]
#[command(
    after_help = "Examples:\n  sortie launch -i --id sorter sort\n  sortie attach sorter < words.txt"
)]
pub struct Attach {
    /// The container
    id: Id,
}

impl Attach {
    pub fn run(self, global: &Global) -> Result<ExitCode> {
        let takes_input = live::inspect(global, &self.id)?
            .is_some_and(|it| it.spec.open_stdin.is_some() && it.state <= State::Running);
        if takes_input {
            let (global, id) = (global.clone(), self.id.clone());
            // Not waited for: the container may end before the input does.
            std::thread::Builder::new()
                .spawn(move || feed(&global, &id).map_err(warn).is_ok())
                .map_err(Error::thread)?;
        }
        Logs::following(self.id.clone()).run(global)?;
        client::Command::Wait { id: self.id }.run(global)
    }
}
