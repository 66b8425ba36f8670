//! A way in: the command line.

mod client;
mod error;
mod flags;
mod image;
mod manual;
mod outcome;
mod print;

use std::{env, path::PathBuf, process::ExitCode};

use clap::{Args, Parser, Subcommand};

use crate::journal::Directory;
use error::{Error, Result};

const EXAMPLES: &str = "\
Examples:
  sortie run echo hello
  sortie run -m 64m --timeout 30s --image alpine sh -c 'echo hello'
  sortie batch -j 100 jobs.jsonl
  sortie doctor";

/// Launch Linux containers, one or thousands at a time
#[derive(Parser)]
#[command(name = "sortie", version, max_term_width = 100, after_help = EXAMPLES)]
struct Cli {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Client(client::Command),
    /// Pull, import, list and remove images
    #[command(subcommand)]
    Image(image::Image),
    /// Print a completion script for a shell
    Completions(manual::Completions),
    /// Write the man pages
    Man(manual::Man),
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Global options")]
struct Global {
    /// Where the socket, records, logs and images are [default: /var/lib/sortie for root, else
    /// $XDG_STATE_HOME/sortie]
    #[arg(long, global = true, env = "SORTIE_DIR", value_name = "DIR")]
    dir: Option<PathBuf>,

    /// Print JSON instead of text
    #[arg(long, global = true)]
    json: bool,
}

impl Global {
    /// Where the directory is, whether or not it exists or is open to this user.
    fn path(&self) -> Result<PathBuf> {
        if let Some(given) = &self.dir {
            return Ok(given.clone());
        }
        if rustix::process::geteuid().is_root() {
            return Ok("/var/lib/sortie".into());
        }
        let state = env::var_os("XDG_STATE_HOME").map(PathBuf::from);
        let state = (state.filter(|path| path.is_absolute()))
            .or_else(|| Some(env::home_dir()?.join(".local/state")))
            .ok_or("there is no home directory: give --dir or set SORTIE_DIR")?;
        Ok(state.join("sortie"))
    }

    /// Opens the directory, making it if it is new.
    fn directory(&self) -> Result<Directory> {
        Ok(Directory::open(&self.path()?)?)
    }
}

/// The `sortie` program.
pub fn main() -> ExitCode {
    let done = match Cli::try_parse() {
        Ok(cli) => dispatch(cli.command, &cli.global),
        Err(error) => error::usage(&error),
    };
    done.unwrap_or_else(Error::report)
}

fn dispatch(command: Command, global: &Global) -> Result<ExitCode> {
    match command {
        Command::Client(command) => command.run(global),
        Command::Image(command) => command.run(global),
        Command::Completions(command) => command.run(),
        Command::Man(command) => command.run(),
    }
}
