//! An OCI runtime, called once for each container as `RUNTIME run`.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::{log_path, open_log};
use crate::{
    status::Status,
    task::{Output, Task},
};

pub struct Runtime {
    program: PathBuf,
    /// Under /run, where runtimes keep it by default.
    state: TempDir,
    trial_dir: PathBuf,
    log: File,
}

impl Runtime {
    pub fn new(program: PathBuf, trial_dir: &Path) -> Result<Self> {
        Ok(Self {
            program,
            state: TempDir::with_prefix_in("loadgen-", "/run").context("cannot write to /run")?,
            trial_dir: trial_dir.into(),
            log: open_log(&log_path(trial_dir))?,
        })
    }

    pub async fn run(&self, task: &Task, bundle: &Path) -> Result<Status> {
        let mut command = Command::new(&self.program);
        command.arg("--root").arg(self.state.path());
        command.args(["run", "--bundle"]).arg(bundle).arg(&task.id);
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(self.log.try_clone()?);
        let log = |stream| self.trial_dir.join(format!("{}.{stream}", task.id));
        let logs = (task.output != Output::Unchecked).then(|| (log("stdout"), log("stderr")));
        if let Some((stdout, stderr)) = &logs {
            command
                .stdout(File::create(stdout)?)
                .stderr(File::create(stderr)?);
        }
        let exit = tokio::task::spawn_blocking(move || command.status()).await?;
        let exit = exit.with_context(|| format!("cannot run {}", self.program.display()))?;
        let (stdout_path, stderr_path) = logs.unzip();
        Ok(Status {
            stdout_path,
            stderr_path,
            ..Status::of_process(&task.id, exit)
        })
    }

    pub fn stop(&self) -> Result<()> {
        let entries = fs::read_dir(self.state.path())?.flatten();
        let kept = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
        let kept = kept.count();
        ensure!(kept == 0, "it left the state of {kept} containers behind");
        Ok(())
    }
}
