//! Starts a command in the namespaces and the cgroup of a running container.

use std::{
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
    rc::Rc,
};

use rustix::{
    fs::{Mode, fchmod},
    pipe::{PipeFlags, pipe_with},
};

use super::Target;
use crate::{
    cgroup::Cgroup,
    launch::Descendants,
    ring::Fd,
    rootfs::exec_process,
    spawn::{self, Abort, Leashed, Options},
    spec::{ExecSpec, Failure, Stage},
};

/// The engine's ends of a command's streams.
pub enum Streams {
    Pipes {
        stdin: Fd,
        stdout: Fd,
        stderr: Fd,
    },
    Terminal(Fd),
    /// It has the container's `/dev/null`, and so needs nobody to read.
    Detached,
}

/// A command that runs.
pub struct Command {
    pub child: Leashed,
    descendants: Descendants,
    cgroup: Rc<Cgroup>,
    oom_kills_before: Option<u64>,
}

impl Command {
    /// With all that it has started.
    pub async fn kill(&self) {
        self.descendants.kill(&self.child).await
    }

    /// Whether the kernel has killed a process of the container for memory since it began.
    pub async fn saw_oom_kill(&self) -> bool {
        self.cgroup.count_oom_kills().await > self.oom_kills_before
    }
}

/// It must not be cancelled: a PID namespace cannot end while a process in it is unreaped.
pub async fn start(target: Target, spec: &ExecSpec) -> Result<(Command, Streams), Failure> {
    let has_default_filter = target.spec.has_default_filter();
    // Such a job may have cgroups of its own, and a cgroup namespace would keep the command from them.
    let manages_cgroups = target.spec.privileged;
    if spec.privileged {
        target.cgroup.keep_from_recycling();
    }
    let placement = match manages_cgroups {
        true => {
            target
                .cgroup
                .placement_beside(target.running.child().pid())
                .await?
        }
        false => target.cgroup.placement()?,
    };
    let (exec, root) = (
        spec.clone(),
        format!("/proc/{}/root", target.running.child().pid()),
    );
    let describe = move || exec_process(&target.spec, &target.process, &exec, Path::new(&root));
    let mut process = match spec.user {
        Some(_) => spawn::off_thread(describe)
            .await
            .map_err(Stage::Starting.cannot("start a thread"))??,
        None => describe()?,
    };
    let may_share_memory = rustix::process::geteuid().is_root() && !target.resources.is_in_bundle();
    let mut options = Options {
        placement,
        relay: may_share_memory && has_default_filter,
        inherit_filter: has_default_filter,
        ..Options::default()
    };
    let run = async |process, options| {
        let oom_kills_before = target.cgroup.count_oom_kills().await;
        let child = target
            .running
            .exec(process, options, !manages_cgroups, &Abort::default())
            .await?;
        let descendants = Descendants::of(&child, target.running.child());
        let (child, cgroup) = (Leashed::new(child), target.cgroup.clone());
        Ok::<_, Failure>(Command {
            child,
            descendants,
            cgroup,
            oom_kills_before,
        })
    };
    if spec.detach {
        return Ok((run(process, options).await?, Streams::Detached));
    }
    if let Some(size) = &mut process.terminal {
        *size = spec.terminal_size.unwrap_or(*size);
        let (near, far) = UnixStream::pair().map_err(Stage::Starting.cannot("create a socket"))?;
        options.terminal_socket = Some(OwnedFd::from(far).into());
        let child = run(process, options).await?;
        let master = spawn::receive_descriptor(near).and_then(without_blocking);
        return Ok((
            child,
            Streams::Terminal(master.map_err(Stage::Starting.cannot("get the terminal"))?),
        ));
    }
    let (streams, far_ends) = pipes().map_err(Stage::Starting.cannot("create a pipe"))?;
    options.stdio = far_ends.map(|end| Some(end.into()));
    target
        .resources
        .give_to_root(options.stdio.iter().flatten());
    Ok((run(process, options).await?, streams))
}

fn without_blocking(fd: OwnedFd) -> io::Result<Fd> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    Ok(fd.into())
}

fn pipes() -> io::Result<(Streams, [OwnedFd; 3])> {
    let pipe = || {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        // So that any user can open it again as `/dev/stdout`.
        fchmod(&reader, Mode::from_raw_mode(0o666))?;
        io::Result::Ok((reader, writer))
    };
    let (stdin, stdout, stderr) = (pipe()?, pipe()?, pipe()?);
    let streams = Streams::Pipes {
        stdin: without_blocking(stdin.1)?,
        stdout: without_blocking(stdout.0)?,
        stderr: without_blocking(stderr.0)?,
    };
    Ok((streams, [stdin.0, stdout.1, stderr.1]))
}
