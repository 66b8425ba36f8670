//! The things that can launch a container, behind one call.

mod batch;
mod docker;
mod docker_api;
mod floor;
mod foreground;
mod http;
mod server;

use std::{
    ffi::OsString,
    fs::File,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
pub use docker::HIDE_THE_HOSTS_STATE;
pub use docker_api::{DockerApi, Printed, definition};
pub use floor::{Floor, Live};
use foreground::{Foreground, Program};
pub use server::{CpuTimes, Launched, Server};

use crate::{
    case::{Case, Via},
    host::{self, processes::Process},
    roots::Roots,
    settings::Settings,
    status::Status,
    task::Task,
};

pub enum Launcher {
    Server(Box<Server>),
    Docker(docker::Docker),
    Batch(batch::Batch),
    Foreground(Foreground),
    Floor(Floor),
}

/// How to call sortie in one trial.
#[derive(Clone)]
pub struct Sortie {
    program: PathBuf,
    pub dir: PathBuf,
    /// For `serve`, `batch` and `run`.
    pub flags: Vec<OsString>,
    /// A cgroup v1 directory for it to start in.
    pub cgroup: Option<PathBuf>,
    log: PathBuf,
}

impl Sortie {
    pub fn new(settings: &Settings, case: &Case, trial_dir: &Path) -> Result<Self> {
        let mut flags = settings.common.sortie_args.clone();
        flags.extend(case.no_recycle.then(|| "--no-recycle".into()));
        let dir = match &settings.common.server {
            Some(dir) if matches!(case.via, Via::Server | Via::Docker) => std::path::absolute(dir)?,
            _ => trial_dir.join("sortie"),
        };
        Ok(Self {
            program: settings.sortie.clone(),
            dir,
            flags,
            cgroup: None,
            log: log_path(trial_dir),
        })
    }

    /// The same program and flags for another directory.
    pub fn in_directory(&self, dir: PathBuf) -> Self {
        Self {
            dir,
            ..self.clone()
        }
    }

    fn command(&self, name: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.arg(name).env("SORTIE_DIR", &self.dir);
        command
    }

    /// `serve` or `batch`, with its flags, in its cgroup and writing to the log.
    fn daemon(&self, name: &str) -> Result<Command> {
        let mut command = match &self.cgroup {
            None => self.command(name),
            Some(cgroup) => {
                let mut shell = Command::new("sh");
                shell.args(["-c", r#"echo $$ >"$0/cgroup.procs" && exec "$@""#]);
                shell.arg(cgroup).arg(&self.program).arg(name);
                shell.env("SORTIE_DIR", &self.dir);
                shell
            }
        };
        command
            .args(&self.flags)
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        command.stderr(open_log(&self.log)?);
        Ok(command)
    }
}

/// Where a trial's launcher writes its own complaints.
pub fn log_path(trial_dir: &Path) -> PathBuf {
    trial_dir.join("launcher.log")
}

fn open_log(path: &Path) -> Result<File> {
    let log = File::options().create(true).append(true).open(path);
    log.with_context(|| format!("cannot write {}", path.display()))
}

fn last_words(log: &Path) -> String {
    let log = host::read(log);
    log.trim()
        .lines()
        .next_back()
        .unwrap_or("it said nothing")
        .into()
}

impl Launcher {
    pub async fn start(
        settings: &Settings,
        roots: &Roots,
        case: &Case,
        sortie: Sortie,
        trial_dir: &Path,
    ) -> Result<Self> {
        let images = case.jobs.iter().map(|job| job.root.images()).max();
        let images = images
            .unwrap_or(0)
            .max(settings.scenario.uses_both_apis().into());
        for number in (0..images).filter(|_| case.via.is_sortie()) {
            (roots.import_image(number, &sortie.program, &sortie.dir)).await?;
        }
        let foreground = |program| Foreground::new(program, trial_dir).map(Self::Foreground);
        Ok(match &case.via {
            Via::Server => Self::Server(Box::new(Server::start(settings, sortie).await?)),
            Via::Docker => Self::Docker(docker::Docker::of_sortie(settings, sortie).await?),
            Via::Podman => {
                Self::Docker(docker::Docker::of_podman(settings, roots, trial_dir).await?)
            }
            Via::Batch => Self::Batch(batch::Batch::start(sortie, case.concurrency)?),
            Via::Run => foreground(Program::Sortie(sortie))?,
            Via::Floor => Self::Floor(Floor::new(roots.rootfs(), case, trial_dir)?),
            Via::Runtime(name) => foreground(Program::runtime(settings.find_runtime(name)?)?)?,
        })
    }

    /// Creates the container, runs it to its end and has it cleaned up.
    pub async fn run(&self, roots: &Roots, task: &Task) -> Result<Status> {
        match self {
            Self::Server(server) => server.run(&task.id, roots.spec(task)?.into()).await,
            Self::Docker(docker) => docker.api().run(task).await,
            Self::Batch(batch) => batch.run(&task.id, roots.spec(task)?).await,
            Self::Foreground(foreground) => foreground.run(roots, task).await,
            Self::Floor(floor) => floor.run(task).await,
        }
    }

    pub fn server(&self) -> Result<&Server> {
        match self {
            Self::Server(server) => Ok(server),
            _ => anyhow::bail!("this scenario needs --via server"),
        }
    }

    /// Sortie's server, whichever of its APIs takes the load.
    pub fn sortie_server(&self) -> Option<&Server> {
        match self {
            Self::Server(server) => Some(server),
            Self::Docker(docker) => docker.sortie_server(),
            Self::Batch(_) | Self::Foreground(_) | Self::Floor(_) => None,
        }
    }

    /// The launcher's own long-lived processes.
    pub async fn processes(&self) -> Vec<Process> {
        match self {
            Self::Server(server) => server.processes().await.unwrap_or_default(),
            Self::Docker(docker) => docker.processes().await,
            Self::Batch(batch) => batch.processes(),
            Self::Foreground(_) | Self::Floor(_) => Vec::new(),
        }
    }

    /// Has it give back all that it holds, pools included, and end.
    pub async fn stop(&self) -> Result<()> {
        match self {
            Self::Server(server) => server.stop().await,
            Self::Docker(docker) => docker.stop().await,
            Self::Batch(batch) => batch.stop().await,
            Self::Foreground(foreground) => foreground.stop(),
            Self::Floor(floor) => {
                floor.stop();
                Ok(())
            }
        }
    }
}
