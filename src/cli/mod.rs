//! A way in: the command line.

mod attach;
mod batch;
mod build;
mod client;
mod copy;
mod doctor;
mod error;
mod exec;
mod flags;
mod hints;
mod image;
mod layer;
mod manual;
mod network;
mod outcome;
mod print;
mod records;
mod run;
mod serve;
mod signals;
mod terminal;
#[cfg(test)]
mod tests;
mod users;
mod volume;

use std::{
    env,
    path::PathBuf,
    process::ExitCode,
    sync::{Arc, OnceLock},
};

use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::{
    engine,
    journal::{Directory, Role},
    ring,
    service::Stored,
};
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
    /// Run one container in the foreground
    Run(Box<run::Run>),
    /// Run a container for each line of its input, many at a time
    Batch(Box<batch::Batch>),
    /// List containers, live and finished
    #[command(visible_alias = "ps")]
    Ls(records::Ls),
    /// Print the status of containers
    Inspect(records::Inspect),
    /// Print what a container wrote
    Logs(records::Logs),
    /// Remove finished containers, with their logs and sandboxes
    Rm(records::Rm),
    Serve(Box<serve::Serve>),
    #[command(flatten)]
    Client(client::Command),
    /// Make an image from a Dockerfile
    Build(Box<build::Build>),
    /// Pull, push, import, save, tag, list and remove images
    #[command(subcommand)]
    Image(image::Image),
    /// List the images, as `image ls` does
    #[command(after_help = "Examples:\n  sortie images")]
    Images,
    /// Download images, as `image pull` does
    #[command(after_help = "Examples:\n  sortie pull debian:12")]
    Pull(image::Pull),
    /// Send images to their registries, as `image push` does
    #[command(after_help = "Examples:\n  sortie push registry.example/team/app:1.4")]
    Push(image::Transfer),
    /// Remove images, as `image rm` does
    #[command(after_help = "Examples:\n  sortie rmi debian:12")]
    Rmi(image::Rm),
    /// List and remove the writable layers that --layer has kept
    #[command(subcommand)]
    Layer(layer::Layer),
    /// Create, list and remove named volumes
    #[command(subcommand)]
    Volume(volume::Volume),
    /// Pass stdin to a container that was launched with -i, print its logs, and exit as it does
    Attach(attach::Attach),
    /// Create, list and remove bridge networks
    #[command(subcommand)]
    Network(network::Network),
    /// Run a further command in a running container
    Exec(exec::Exec),
    /// Copy files into or out of a running container
    Cp(copy::Cp),
    /// Make an image of a running container's root
    Commit(copy::Commit),
    /// Check this host, see how many more containers fit, and find leaks
    Doctor(Box<doctor::Doctor>),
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
    /// What the service has stored, once a command without a server has needed it.
    #[arg(skip)]
    stored: Arc<OnceLock<Stored>>,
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

    /// Opens the directory if it exists.
    fn existing_directory(&self) -> Result<Option<Directory>> {
        Ok(Directory::open_existing(&self.path()?)?)
    }

    fn stored(&self, directory: &Directory) -> Result<&Stored> {
        if let Some(stored) = self.stored.get() {
            return Ok(stored);
        }
        let read = Stored::read(directory)
            .map_err(|error| Error::io("cannot read the service's journal", error))?;
        Ok(self.stored.get_or_init(|| read))
    }

    /// [`sweep`] for a command that may work without the directory, or without io_uring.
    fn sweep(&self) {
        if let Ok(Some(directory)) = self.existing_directory()
            && let Ok(engines) = directory.engines()
            && engines.iter().any(|name| name.role() == Role::Foreground)
        {
            let _ = ring::block_on(sweep(&directory));
        }
    }
}

/// Cleans up after every `run` and `batch` that was killed.
async fn sweep(directory: &Directory) {
    engine::sweep(directory).await.iter().for_each(error::warn);
}

/// Scripts and unit files turn a variable off by emptying it.
fn without_empty_variables(command: clap::Command) -> clap::Command {
    let is_empty = |name| env::var_os(name).is_some_and(|value| value.is_empty());
    let unless_empty =
        |flag: clap::Arg| match flag.get_env().map(ToOwned::to_owned).is_some_and(is_empty) {
            true => flag.env(None),
            false => flag,
        };
    command
        .mut_args(unless_empty)
        .mut_subcommands(without_empty_variables)
}

/// The command line with `run` as its only command.
fn run_alone() -> clap::Command {
    let run = run::Run::augment_args(clap::Command::new("run"));
    Global::augment_args(clap::Command::new("sortie"))
        .subcommand(run)
        .subcommand_required(true)
}

/// A scheduler calls `run` for each job, and should not pay for building the flags of all the other
/// commands. Help and mistakes always come from the whole tree.
fn match_arguments() -> clap::error::Result<ArgMatches> {
    let match_with = |command| without_empty_variables(command).try_get_matches();
    if env::args_os().any(|word| word == "run")
        && let Ok(matches) = match_with(run_alone())
    {
        return Ok(matches);
    }
    match_with(Cli::command())
}

/// The `sortie` program.
pub fn main() -> ExitCode {
    crate::sys::huge_pages::refuse_for_heap_only();
    // How sortie starts itself. It is no part of the interface, so the parser does not know it.
    match &Vec::from_iter(env::args_os().skip(1).take(2))[..] {
        [word] if word == "__engine" => return engine::process_main(),
        [word] if word == "__build" => return crate::build::process_main(),
        [word, home] if word == "__reaper" => return engine::reaper_main(home.as_ref()),
        _ => {}
    }
    let matches = match_arguments();
    let parse = |mut matches| {
        let program = hints::program_on_the_host(&matches);
        Cli::from_arg_matches_mut(&mut matches).map(|cli| (cli, program))
    };
    let done = match matches.and_then(parse) {
        Ok((cli, program)) => {
            program.inspect(|program| hints::warn_if_an_image(program, &cli.global));
            dispatch(cli.command, &cli.global)
        }
        Err(error) => error::usage(error),
    };
    done.unwrap_or_else(Error::report)
}

fn dispatch(command: Command, global: &Global) -> Result<ExitCode> {
    let no_thread =
        "cannot start a thread (see pids.max of this cgroup, ulimit -u and kernel.pid_max)";
    crate::spawn::keep_a_thread().map_err(|error| Error::io(no_thread, error))?;
    if let Ok(path) = global.path() {
        crate::files::reserve::keep_in(path);
    }
    if let Command::Run(_) | Command::Batch(_) | Command::Build(_) | Command::Serve(_) = command {
        crate::spawn::shield_from_oom();
    }
    match command {
        // These sweep on their own ring, or have no use for the directory. So that it can list
        // what has leaked, doctor sweeps only with --repair.
        Command::Run(_)
        | Command::Batch(_)
        | Command::Doctor(_)
        | Command::Completions(_)
        | Command::Man(_) => {}
        _ => global.sweep(),
    }
    match command {
        Command::Run(command) => command.run(global),
        Command::Batch(command) => command.run(global),
        Command::Ls(command) => command.run(global),
        Command::Inspect(command) => command.run(global),
        Command::Logs(command) => command.run(global),
        Command::Rm(command) => command.run(global),
        Command::Serve(serve) => serve.run(global),
        Command::Client(command) => command.run(global),
        Command::Image(command) => command.run(global),
        Command::Images => image::Image::Ls.run(global),
        Command::Pull(pull) => image::Image::Pull(pull).run(global),
        Command::Push(push) => image::Image::Push(push).run(global),
        Command::Build(command) => command.run(global),
        Command::Rmi(remove) => image::Image::Rm(remove).run(global),
        Command::Layer(command) => command.run(global),
        Command::Volume(command) => command.run(global),
        Command::Attach(command) => command.run(global),
        Command::Network(command) => command.run(global),
        Command::Doctor(command) => command.run(global),
        Command::Completions(command) => command.run(),
        Command::Exec(command) => command.run(global),
        Command::Cp(command) => command.run(global),
        Command::Commit(command) => command.run(global),
        Command::Man(command) => command.run(),
    }
}
