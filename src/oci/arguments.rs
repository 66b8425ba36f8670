//! The commands and flags, which are those of runc.

use std::path::PathBuf;

use clap::{ArgAction, Args, Parser, Subcommand, ValueEnum};

use super::{Result, cannot, exec::Exec, log, update::Update};
use crate::spec::{Signal, Span};

/// Runs OCI bundles with the command line of runc
#[derive(Parser)]
#[command(
    name = "sortie-oci",
    version = concat!("version ", env!("CARGO_PKG_VERSION"), "\nspec: 1.3.0"),
    disable_version_flag = true,
    args_override_self = true,
    after_help = "Examples:\n  sortie-oci run --bundle DIR job-1\n  podman --runtime /usr/local/bin/sortie-oci run ..."
)]
pub struct Arguments {
    /// Where the state of containers is kept [default: /run/sortie-oci, or below $XDG_RUNTIME_DIR]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    #[command(flatten)]
    pub log: log::Settings,
    /// Have systemd make the cgroup; cgroupsPath is then SLICE:PREFIX:NAME
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true,
          default_value = "false", default_missing_value = "true", hide_possible_values = true)]
    pub systemd_cgroup: bool,
    /// Accepted for callers of runc: what this user may do is always found out
    #[arg(long, value_parser = ["auto", "true", "false"])]
    rootless: Option<String>,
    /// Print the version
    #[arg(short, long, action = ArgAction::Version)]
    version: (),
    #[command(subcommand)]
    pub command: Command,
}

impl Arguments {
    /// Absolute, since a launch moves to its bundle.
    pub fn root(&self) -> Result<PathBuf> {
        // Root in a user namespace, as under rootless Podman, is another user on the host.
        let owns_run = || {
            rustix::process::geteuid().is_root()
                && rustix::fs::access("/run", rustix::fs::Access::WRITE_OK).is_ok()
        };
        let root = match (&self.root, std::env::var_os("XDG_RUNTIME_DIR")) {
            (Some(root), _) => root.clone(),
            (None, Some(own)) if !own.is_empty() && !owns_run() => {
                PathBuf::from(own).join("sortie-oci")
            }
            (None, _) => "/run/sortie-oci".into(),
        };
        std::path::absolute(root).map_err(cannot("use --root"))
    }
}

// Only the flags of the command that is called are built. A doc comment on a struct of flags would
// then replace the description that its command has here.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Create a container, whose command waits for `start`
    Create(Create),
    /// Let the command of a created container run
    Start { id: String },
    /// Create and start a container, wait for it and delete it
    Run(Run),
    /// Print the state of a container as JSON
    State { id: String },
    /// Send a signal to a container's first process
    Kill {
        /// Send it to every process of the container
        #[arg(short, long)]
        all: bool,
        id: String,
        #[arg(default_value = "TERM")]
        signal: Signal,
    },
    /// Delete a container that is not running
    Delete {
        /// Kill it if it runs, and succeed if it does not exist
        #[arg(short, long)]
        force: bool,
        id: String,
    },
    /// List the containers below --root
    List {
        #[arg(short, long, default_value = "table")]
        format: Format,
        /// Print only their ids
        #[arg(short, long)]
        quiet: bool,
    },
    /// List the processes of a container
    Ps {
        #[arg(short, long, default_value = "table")]
        format: Format,
        /// The container, then options for ps(1) in place of -ef
        #[arg(required = true, trailing_var_arg = true, value_name = "ID [OPTIONS]")]
        words: Vec<String>,
    },
    /// Run another command in a container
    Exec(Exec),
    /// Freeze all processes of a container
    Pause { id: String },
    /// Thaw a paused container
    Resume { id: String },
    /// Change the limits of a container
    Update(Update),
    /// Print usage and OOM kills as JSON Lines, until the container stops
    Events {
        /// The time between two reports of usage
        #[arg(long, default_value = "5s")]
        interval: Span,
        /// Report usage once and exit
        #[arg(long)]
        stats: bool,
        id: String,
    },
    /// Print what this runtime supports as JSON
    Features,
    /// Write a config.json to start from
    Spec {
        #[arg(short, long, default_value = ".", value_name = "DIR")]
        bundle: PathBuf,
        /// For a user other than root
        #[arg(long)]
        rootless: bool,
    },
    #[command(hide = true, alias = "restore")]
    Checkpoint {
        #[arg(allow_hyphen_values = true)]
        _words: Vec<String>,
    },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

// How the caller is connected with a new process.
#[derive(Args)]
pub struct Connections {
    /// A Unix socket that gets the master of the process's terminal
    #[arg(long, value_name = "PATH")]
    pub console_socket: Option<PathBuf>,
    /// A Unix socket that gets a pidfd of the process
    #[arg(long, value_name = "PATH")]
    pub pidfd_socket: Option<PathBuf>,
    /// A file that gets the pid of the process
    #[arg(long, value_name = "PATH")]
    pub pid_file: Option<PathBuf>,
    /// Pass on N more descriptors, after 0, 1, 2 and those of $LISTEN_FDS
    #[arg(long, default_value = "0", value_name = "N")]
    pub preserve_fds: u16,
}

#[derive(Args)]
pub struct Create {
    /// The folder with config.json
    #[arg(short, long, default_value = ".", value_name = "DIR")]
    pub bundle: PathBuf,
    #[command(flatten)]
    pub connections: Connections,
    /// Enter the root without pivot_root, which a host that runs from an initramfs lacks
    #[arg(long)]
    pub no_pivot: bool,
    /// Keep the caller's session keyring
    #[arg(long)]
    pub no_new_keyring: bool,
    pub id: String,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub create: Create,
    /// Exit once the command runs
    #[arg(short, long)]
    pub detach: bool,
    /// Do not delete the container when it has stopped
    #[arg(long)]
    pub keep: bool,
    /// Accepted for callers of runc: sortie-oci is never a subreaper
    #[arg(long)]
    no_subreaper: bool,
}
