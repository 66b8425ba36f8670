//! A container that has its first process, and further processes in it.

use std::{
    fs::File,
    io::Write,
    os::fd::OwnedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::event::PollFlags;

use super::{
    bundle::{Extras, Listener, Phase, Status},
    namespaces,
};
use crate::{
    cgroup::Cgroup,
    ring::Fd,
    spawn::{Abort, Child, Keyring, Options, Plan, Starting},
    spec::{
        Exit, Failure, Stage,
        blueprint::{Blueprint, Membership, Namespace, Process, Root},
        bundle::Bundle,
    },
};

/// For a process that has been let go to execute its command.
const EXEC_TIMEOUT: Duration = Duration::from_secs(10);

/// Its process waits before the exec.
pub struct Created(Running);

/// Dropping it neither kills nor reaps the process.
pub struct Running {
    child: Child,
    extras: Option<Arc<Extras>>,
    since: Instant,
}

impl Created {
    /// Also for one that another process has created.
    pub fn new(waiting: Running) -> Self {
        Self(waiting)
    }

    /// `open_fifo` gives the other end of the FIFO that it was created with.
    pub async fn start(
        self,
        bundle: &Bundle,
        cgroup: &Cgroup,
        open_fifo: impl FnOnce() -> Result<File, Failure>,
    ) -> Result<Running, Failure> {
        let Self(running) = self;
        let hooks = async |phase| match &running.extras {
            Some(extras) => {
                extras
                    .run_hooks(phase, bundle, &running.child, cgroup)
                    .await
            }
            None => Ok(()),
        };
        let prepared = hooks(Phase::StartContainer).await;
        let mut fifo = open_fifo()?;
        let mut released = prepared.and_then(|()| {
            fifo.write_all(&[0])
                .map_err(Stage::Starting.cannot("start the container"))
        });
        if released.is_ok() {
            released = running.await_exec(OwnedFd::from(fifo).into()).await;
        }
        // As in runc, these run also after a `startContainer` hook has failed.
        released.and(hooks(Phase::Poststart).await)?;
        Ok(running)
    }
}

impl Running {
    pub fn new(child: Child, extras: Option<Arc<Extras>>) -> Self {
        Self {
            child,
            extras,
            since: Instant::now(),
        }
    }

    pub(super) fn executed_by(starting: Starting, extras: Option<Arc<Extras>>) -> Self {
        Self {
            since: starting.executed().unwrap_or_else(Instant::now),
            child: starting.into_child(),
            extras,
        }
    }

    /// For a process that has been let go through `fifo`. It closes its end at the exec or at its death.
    async fn await_exec(&self, fifo: Fd) -> Result<(), Failure> {
        let closed = tokio::time::timeout(EXEC_TIMEOUT, fifo.poll(PollFlags::empty())).await;
        let has_died_first = match self.child.has_executed().await {
            Ok(Some(has_executed)) => !has_executed,
            // Its parent has reaped it. These are the signals of the OOM killer and of a filter.
            Ok(None) => matches!(
                self.child.peek().await,
                Ok(Exit::Signal(libc::SIGKILL | libc::SIGSYS))
            ),
            Err(_) => false,
        };
        // A byte is left if the process never took the one that lets it go, and if its exec has failed.
        let has_left_a_byte = rustix::io::ioctl_fionread(&fifo).is_ok_and(|count| count > 0);
        match closed.is_ok() && (has_left_a_byte || has_died_first) {
            true => Err(Failure::new(
                Stage::Starting,
                "the container's process ended before its command ran (its stderr may say why)",
            )),
            false => Ok(()),
        }
    }

    /// How long ago its command began, or it was found.
    pub fn age(&self) -> Duration {
        self.since.elapsed()
    }

    pub fn child(&self) -> &Child {
        &self.child
    }

    /// Starts `process` in the container's namespaces, and in the cgroup that `options` names. Unless
    /// the launcher is about to end, it must not be dropped: a PID namespace cannot end while a
    /// process in it is unreaped. With `traceable`, its [descendants](super::Descendants) can be found.
    pub async fn exec(
        &self,
        process: Process,
        mut options: Options,
        traceable: bool,
        abort: &Abort,
    ) -> Result<Child, Failure> {
        options.keyring = Keyring::Own;
        let mut blueprint = enter(&self.child, self.extras.as_deref(), process, &mut options)?;
        if traceable && options.joins.remove(&Namespace::Cgroup).is_some() {
            blueprint
                .namespaces
                .insert(Namespace::Cgroup, Membership::New);
        }
        let listener = Listener::open(self.extras.as_deref(), &mut options)?;
        let plan = Plan::compile(&blueprint, &options)?;
        drop(options);
        let mut starting = Starting::begin(plan, abort).await?;
        while starting.advance_unless(abort.wanted()).await?.is_some() {
            if let Some(listener) = &listener
                && let Err(failure) = listener
                    .hand_over(starting.child(), Status::Running, self.child.pid())
                    .await
            {
                starting.abandon().await;
                return Err(failure);
            }
        }
        Ok(starting.into_child())
    }
}

/// The blueprint of a further process beside `first`, whose namespaces go into `options`.
pub(super) fn enter(
    first: &Child,
    extras: Option<&Extras>,
    process: Process,
    options: &mut Options,
) -> Result<Blueprint, Failure> {
    let joins = namespaces::to_join(first.pid());
    // Only if it still lives was the number its own when those files were opened.
    if first.has_ended() {
        return Err(Failure::new(
            Stage::Starting,
            "cannot exec in a stopped container",
        ));
    }
    options.joins = joins.map_err(Stage::Starting.cannot("open the container's namespaces"))?;
    // The container can see it before its exec, so it must share no memory with this process.
    // Only a relay spares it the fork.
    options.fork = true;
    let mut blueprint = Blueprint {
        process,
        ..Blueprint::default()
    };
    if let Some(root) = extras.and_then(|extras| extras.chroot.clone()) {
        blueprint.base.root = Root::Directory(root);
    }
    Ok(blueprint)
}
