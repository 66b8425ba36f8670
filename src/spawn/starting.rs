//! The parent's side of a child between its clone and its exec.

use std::{io, os::fd::OwnedFd, sync::Arc, time::Instant};

use super::{
    Abort, Child, Gate, Plan,
    child::{kill_and_reap, open_pidfd},
    clone::{CGROUP_STEP, TABLE_STEP},
    context::Report,
    init::contract::{EXEC_STEP, RELAY_STEP},
    plan::{Kind, Script, cannot},
    spawner,
};
use crate::{
    ring::Fd,
    spec::{Failure, Signal, Stage},
};

pub struct Starting {
    child: Child,
    script: Arc<Script>,
    /// Came through shared memory, ahead of the pipe.
    early: Option<Report>,
    report: Option<Fd>,
    resume: Option<OwnedFd>,
    at_gate: Option<Gate>,
    executed: Option<Instant>,
}

/// Runs a plan that has no gates, up to the exec.
pub async fn spawn(plan: Plan) -> Result<Child, Failure> {
    let mut starting = Starting::begin(plan, &Abort::default()).await?;
    while starting.advance().await?.is_some() {}
    Ok(starting.into_child())
}

impl Starting {
    /// Makes the child. Until this returns, `abort` kills it; from then on, a signal does.
    pub async fn begin(plan: Plan, abort: &Abort) -> Result<Self, Failure> {
        let script = Arc::new(plan.script);
        let report = plan.pipes.report.map(Fd::from);
        let cloned = spawner::run(script.clone(), plan.start, report.as_ref(), abort).await;
        let cloned = cloned.map_err(|error| failure(CREATE, Kind::Create, error))?;
        let child = Child::new(cloned.pidfd, cloned.identity);
        if abort.is_wanted() {
            let _ = child.signal(Signal::KILL);
        }
        Ok(Self {
            child,
            script,
            early: cloned.failure,
            report,
            resume: plan.pipes.resume,
            at_gate: None,
            executed: cloned.executed,
        })
    }

    /// It may be replaced by another before the first gate.
    pub fn child(&self) -> &Child {
        &self.child
    }

    /// When it began its exec, if it has shared its memory until then or waited just before that.
    pub fn executed(&self) -> Option<Instant> {
        self.executed
    }

    pub fn into_child(self) -> Child {
        self.child
    }

    /// Lets the child run to its next gate. `None` means that it has executed the command, or was
    /// killed. After an error it is dead and reaped.
    pub async fn advance(&mut self) -> Result<Option<Gate>, Failure> {
        self.advance_unless(std::future::pending()).await
    }

    /// As [`advance`](Self::advance), and kills the child if `unwanted` comes first.
    pub async fn advance_unless(
        &mut self,
        unwanted: impl Future<Output = ()>,
    ) -> Result<Option<Gate>, Failure> {
        let progress = tokio::select! {
            biased;
            progress = self.follow() => progress,
            () = unwanted => Ok(self.child.signal(Signal::KILL).ok().and(None)),
        };
        if progress.is_err() {
            self.abandon().await;
        }
        progress
    }

    /// Kills and reaps the child.
    pub async fn abandon(&self) {
        let _ = self.child.signal(Signal::KILL);
        let _ = self.child.wait().await;
    }

    async fn follow(&mut self) -> Result<Option<Gate>, Failure> {
        if let Some(gate) = self.at_gate.take() {
            self.executed = (gate == Gate::Ready).then(Instant::now);
            self.resume();
        }
        loop {
            match self.next().await.map_err(cannot("hear from the child"))? {
                None => return Ok(None),
                Some(Report::At(gate)) => {
                    self.at_gate = Some(gate).filter(|_| gate != Gate::Held);
                    return Ok(Some(gate));
                }
                Some(Report::Failed { step, errno }) => return Err(self.explain(step, errno)),
                Some(Report::Unmapped) => {
                    if let Some(maps) = &self.script.id_maps {
                        let written = maps.write(self.child.pid()).await;
                        written.map_err(cannot("write the id maps"))?;
                    }
                }
                Some(Report::Respawned { pid }) => {
                    let pidfd = open_pidfd(pid).inspect_err(|_| kill_and_reap(pid));
                    let pidfd = pidfd.map_err(cannot("open a pidfd"))?;
                    let next = Child::new(pidfd, self.child.identity().successor(pid));
                    let _ = std::mem::replace(&mut self.child, next).wait().await;
                }
            }
            self.resume();
        }
    }

    /// A child that has died cannot take the byte; the end of its reports tells.
    fn resume(&self) {
        if let Some(pipe) = &self.resume {
            let _ = rustix::io::write(pipe, &[0]);
        }
    }

    async fn next(&mut self) -> io::Result<Option<Report>> {
        match (self.early.take(), &self.report) {
            (None, Some(pipe)) => {
                let word = pipe.read(size_of::<u64>()).await?[..].try_into().ok();
                Ok(word.map(|word| Report::decode(u64::from_le_bytes(word))))
            }
            (early, _) => Ok(early),
        }
    }

    fn explain(&self, step: u32, errno: i32) -> Failure {
        let (what, kind) = match step {
            EXEC_STEP => return exec_failure(&self.script.command, errno),
            RELAY_STEP => (CREATE.into(), Kind::Create),
            CGROUP_STEP => ("join the cgroup".into(), Kind::Other),
            TABLE_STEP => ("pass descriptors to the child".into(), Kind::Other),
            _ => (self.script.steps.get(step as usize))
                .map_or(("start".into(), Kind::Other), |step| {
                    (step.describe(), step.kind)
                }),
        };
        failure(&what, kind, io::Error::from_raw_os_error(errno))
    }
}

const CREATE: &str = "create the process";

/// The command itself could not be executed.
pub fn exec_failure(command: &str, errno: i32) -> Failure {
    let error = io::Error::from_raw_os_error(errno);
    let failure = Failure::io(Stage::Exec, format!("cannot run {command:?}"), error);
    let remedy = match errno {
        libc::ENOENT if command.contains('/') => "it or its interpreter is not in the root",
        libc::ENOENT => "executable file not found in $PATH",
        libc::EACCES => "it must be a file with execute permission, on a mount that allows it",
        libc::ENOEXEC => "it is for another architecture, or a script without a #! line",
        libc::E2BIG => "shorten the arguments or the environment",
        libc::ENOMEM => "raise the memory limit",
        libc::EAGAIN => "raise the limit on processes",
        _ => return failure,
    };
    failure.with_remedy(remedy)
}

/// Names the ceiling or setting that an errno stands for.
pub(super) fn failure(what: &str, kind: Kind, error: io::Error) -> Failure {
    let creating = kind == Kind::Create;
    let failure = Failure::io(Stage::Starting, format!("cannot {what}"), error);
    let remedy = match failure.errno.unwrap_or(0) {
        libc::EMFILE => "raise the limit on descriptors with ulimit -n",
        libc::ENFILE => "raise the sysctl fs.file-max",
        libc::ENOMEM => "the host or the container's memory limit leaves too little",
        libc::ELOOP if kind == Kind::MountKernelFiles => {
            "it must be mounted on ordinary directory, not behind a link"
        }
        libc::EAGAIN if creating => {
            "raise the sysctl kernel.pid_max or kernel.threads-max, pids.max of the parent \
             cgroup, or ulimit -u"
        }
        libc::ENOSPC if creating => "raise the sysctls user.max_*_namespaces",
        libc::EPERM if creating => {
            "run as root, or allow unprivileged user namespaces; see sortie doctor"
        }
        _ => return failure,
    };
    failure.with_remedy(remedy)
}
