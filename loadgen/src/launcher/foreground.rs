//! Launchers that are one process for each container: `RUNTIME run` and `sortie run`.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::{Sortie, log_path, open_log};
use crate::{
    host::processes::cannot_run,
    roots::Roots,
    status::Status,
    task::{Output, Task},
};

pub struct Foreground {
    program: Program,
    trial_dir: PathBuf,
    log: File,
}

pub enum Program {
    Sortie(Sortie),
    Runtime {
        path: PathBuf,
        /// Under /run, where runtimes keep it by default.
        state: TempDir,
    },
}

impl Program {
    pub fn runtime(path: PathBuf) -> Result<Self> {
        let state = TempDir::with_prefix_in("loadgen-", "/run").context("cannot write to /run")?;
        Ok(Self::Runtime { path, state })
    }

    fn command(&self, roots: &Roots, task: &Task) -> Result<Command> {
        match self {
            Self::Sortie(sortie) => {
                let mut command = sortie.command("run");
                command.args(&sortie.flags).args(roots.arguments(task)?);
                Ok(command)
            }
            Self::Runtime { path, state } => {
                let mut command = Command::new(path);
                command.arg("--root").arg(state.path());
                command.args(["run", "--bundle"]);
                command.arg(roots.bundle(task)?).arg(&task.id);
                Ok(command)
            }
        }
    }
}

impl Foreground {
    pub fn new(program: Program, trial_dir: &Path) -> Result<Self> {
        Ok(Self {
            program,
            trial_dir: trial_dir.into(),
            log: open_log(&log_path(trial_dir))?,
        })
    }

    pub async fn run(&self, roots: &Roots, task: &Task) -> Result<Status> {
        let mut command = self.program.command(roots, task)?;
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(self.log.try_clone()?);
        if task.output == Output::Line {
            // A pipe, since the making of files would count against the launcher.
            command.stdout(Stdio::piped());
            let run = move || command.output().with_context(|| cannot_run(&command));
            let output = tokio::task::spawn_blocking(run).await??;
            return Ok(Status::of_process(&task.id, output.status).with_stdout(&output.stdout));
        }
        let log = |stream| self.trial_dir.join(format!("{}.{stream}", task.id));
        let logs = (task.output != Output::Unchecked).then(|| (log("stdout"), log("stderr")));
        if let Some((stdout, stderr)) = &logs {
            command
                .stdout(File::create(stdout)?)
                .stderr(File::create(stderr)?);
        }
        let run = move || command.status().with_context(|| cannot_run(&command));
        let exit = tokio::task::spawn_blocking(run).await??;
        let (stdout_path, stderr_path) = logs.unzip();
        Ok(Status {
            stdout_path,
            stderr_path,
            ..Status::of_process(&task.id, exit)
        })
    }

    pub fn stop(&self) -> Result<()> {
        let Program::Runtime { state, .. } = &self.program else {
            return Ok(());
        };
        let entries = fs::read_dir(state.path())?.flatten();
        let kept = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
        let kept = kept.count();
        ensure!(kept == 0, "it left the state of {kept} containers behind");
        Ok(())
    }
}
