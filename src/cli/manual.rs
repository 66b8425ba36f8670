//! Man pages and shell completions, made from the same definitions as `--help`.

use std::{
    fs,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use clap::{Args, CommandFactory};

use super::{Cli, Error, Result};

#[derive(Args)]
#[command(after_help = "\
Examples:
  sortie completions bash > ~/.local/share/bash-completion/completions/sortie
  sortie completions fish > ~/.config/fish/completions/sortie.fish")]
pub struct Completions {
    /// The shell that is to read it
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn run(self) -> Result<ExitCode> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "sortie", &mut script);
        io::stdout().write_all(&script).map_err(Error::output)?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  sortie man ~/.local/share/man/man1")]
pub struct Man {
    /// Where to write them
    folder: PathBuf,
}

impl Man {
    pub fn run(self) -> Result<ExitCode> {
        fs::create_dir_all(&self.folder)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &self.folder))
            .map_err(|error| Error::io(format_args!("cannot write to {:?}", self.folder), error))?;
        Ok(ExitCode::SUCCESS)
    }
}
