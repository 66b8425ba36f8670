//! Runs a program of the host, such as a CNI plugin or a hook, and collects what it prints.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Seek, Write},
    os::fd::OwnedFd,
    path::PathBuf,
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
use rustix::{
    event::PollFlags,
    fs::{MemfdFlags, memfd_create},
    io::ioctl_fionread,
    pipe::{PipeFlags, pipe_with},
};

use super::{Child, Options, Placement, Plan, plan::cannot, spawn};
use crate::{
    ring::Fd,
    spec::{Exit, Failure, Signal},
};

#[derive(Clone, Debug, Default)]
pub struct Helper {
    /// Without a slash, it is looked up in the `PATH` of `env`, or in the usual places.
    pub program: PathBuf,
    /// Those after its name.
    pub args: Vec<OsString>,
    /// All of its environment.
    pub env: Vec<(OsString, OsString)>,
    pub stdin: Bytes,
    pub placement: Placement,
    pub deadline: Duration,
    /// For each of the two streams, in bytes.
    pub max_output: usize,
}

#[derive(Debug)]
pub struct Output {
    pub exit: Exit,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
pub enum HelperError {
    #[error("{}", .0.message)]
    Start(#[from] Failure),
    #[error("it did not end within {}", humantime::format_duration(*.0))]
    TimedOut(Duration),
    #[error("it printed more than {0} bytes")]
    TooMuchOutput(usize),
    #[error("cannot follow it: {0}")]
    Io(#[from] io::Error),
}

/// A child that is killed when this is dropped. A task of its own reaps it, however slow its holder.
pub struct Leashed(Rc<Child>);

impl Leashed {
    pub fn new(child: Child) -> Self {
        let child = Rc::new(child);
        let reaped = child.clone();
        tokio::task::spawn_local(async move { reaped.wait().await });
        Self(child)
    }
}

impl std::ops::Deref for Leashed {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.0
    }
}

impl Drop for Leashed {
    fn drop(&mut self) {
        let _ = self.0.signal(Signal::KILL);
    }
}

impl Helper {
    /// Done when the program exits, even if a child of it keeps its streams open. Dropping the
    /// future kills the program, but not its children: those need a cgroup.
    pub async fn run(self) -> Result<Output, HelperError> {
        let name = self.program.clone().into();
        self.run_as(name).await
    }

    /// As [`run`](Self::run), with `name` as its first argument.
    pub async fn run_as(self, name: OsString) -> Result<Output, HelperError> {
        let deadline = self.deadline;
        let timed = tokio::time::timeout(deadline, self.follow(name)).await;
        timed.map_err(|_| HelperError::TimedOut(deadline))?
    }

    async fn follow(self, name: OsString) -> Result<Output, HelperError> {
        let (plan, [stdout, stderr]) = self.plan(name)?;
        let child = Leashed::new(spawn(plan).await?);
        let (exit, stdout, stderr) = tokio::try_join!(
            async { Ok(child.wait().await?) },
            collect(stdout, &child, self.max_output),
            collect(stderr, &child, self.max_output),
        )?;
        Ok(Output {
            exit,
            stdout,
            stderr,
        })
    }

    fn plan(&self, name: OsString) -> Result<(Plan, [Fd; 2]), Failure> {
        let pipe = || pipe_with(PipeFlags::CLOEXEC).map_err(cannot("create a pipe"));
        let stdout = pipe()?;
        let stderr = pipe()?;
        let stdin = in_memory(&self.stdin).map_err(cannot("store a helper's input"))?;
        let options = Options {
            placement: self.placement.clone(),
            stdio: [stdin, stdout.1, stderr.1].map(|fd| Some(fd.into())),
            ..Options::default()
        };
        let arguments: Vec<_> = [&name].into_iter().chain(&self.args).collect();
        let join = |(key, value): &(OsString, OsString)| [&**key, value].join("=".as_ref());
        let environment: Vec<OsString> = self.env.iter().map(join).collect();
        let plan = Plan::host_program(self.program.as_ref(), &arguments, &environment, &options)?;
        Ok((plan, [stdout.0.into(), stderr.0.into()]))
    }
}

/// Unlike a pipe, it needs no writer that could get stuck.
fn in_memory(content: &[u8]) -> io::Result<OwnedFd> {
    let mut file = File::from(memfd_create("stdin", MemfdFlags::CLOEXEC)?);
    file.write_all(content)?;
    file.rewind()?;
    Ok(file.into())
}

async fn collect(pipe: Fd, child: &Child, most: usize) -> Result<Vec<u8>, HelperError> {
    let mut content = Vec::new();
    loop {
        let last = tokio::select! {
            biased;
            _ = child.wait() => true,
            ready = pipe.poll(PollFlags::IN) => !ready?.contains(PollFlags::IN),
        };
        let waiting = ioctl_fionread(&pipe).map_err(io::Error::from)? as usize;
        if content.len() + waiting > most {
            return Err(HelperError::TooMuchOutput(most));
        }
        if waiting > 0 {
            content.extend_from_slice(&pipe.read(waiting).await?);
        }
        if last {
            pipe.close().await;
            return Ok(content);
        }
    }
}
