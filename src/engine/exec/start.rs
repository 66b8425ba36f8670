//! Starts a command in the namespaces and the cgroup of a running container.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::{
        fd::OwnedFd,
        unix::{fs::MetadataExt, net::UnixStream},
    },
    path::{Path, PathBuf},
    rc::Rc,
};

use rustix::{
    fs::{Mode, fchmod},
    pipe::{PipeFlags, pipe_with},
};

use super::Target;
use crate::{
    ring::Fd,
    rootfs::exec_process,
    spawn::{self, Child, Options, Plan, Shared},
    spec::{
        ExecSpec, Failure, Signal, Stage,
        blueprint::{Blueprint, Namespace, Root},
    },
};

/// The engine's ends of a command's streams.
pub enum Streams {
    Pipes { stdin: Fd, stdout: Fd, stderr: Fd },
    Terminal(Fd),
}

/// Kills the command when it is dropped.
pub struct Running(pub Rc<Child>);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.signal(Signal::KILL);
    }
}

/// It must not be cancelled: a PID namespace cannot end while a process in it is unreaped.
pub async fn start(target: Target, spec: &ExecSpec) -> Result<(Running, Streams), Failure> {
    let (blueprint, mut options) = enter(target, spec)?;
    if blueprint.process.terminal.is_some() {
        let (near, far) = UnixStream::pair().map_err(Stage::Starting.cannot("create a socket"))?;
        options.terminal_socket = Some(OwnedFd::from(far).into());
        let running = run(&blueprint, options).await?;
        let master = spawn::receive_descriptor(near).and_then(without_blocking);
        let master = master.map_err(Stage::Starting.cannot("get the terminal"))?;
        return Ok((running, Streams::Terminal(master)));
    }
    let (streams, far_ends) = pipes().map_err(Stage::Starting.cannot("create a pipe"))?;
    options.stdio = far_ends.map(|end| Some(end.into()));
    Ok((run(&blueprint, options).await?, streams))
}

fn enter(target: Target, spec: &ExecSpec) -> Result<(Blueprint, Options), Failure> {
    let folder = PathBuf::from(format!("/proc/{}", target.first.pid()));
    let joins = namespaces(&folder);
    let process = exec_process(&target.process, spec, &folder.join("root"));
    // Only if it still lives was the number its own when those files were opened.
    if target.first.has_ended() {
        return Err(Failure::new(Stage::Starting, "the container has ended"));
    }
    let joins = joins.map_err(Stage::Starting.cannot("open the container's namespaces"))?;
    let mut blueprint = Blueprint {
        process: process?,
        ..Blueprint::default()
    };
    if let (Some(terminal), Some(size)) = (&mut blueprint.process.terminal, spec.terminal_size) {
        *terminal = size;
    }
    if !joins.contains_key(&Namespace::Mount) {
        blueprint.root = Root::Directory(folder.join("root"));
    }
    let options = Options {
        placement: target.placement,
        joins,
        ..Options::default()
    };
    Ok((blueprint, options))
}

/// Those that differ from the engine's, since joining one's own user namespace is an error.
fn namespaces(process: &Path) -> io::Result<BTreeMap<Namespace, Shared>> {
    let mut joins = BTreeMap::new();
    for (kind, name) in Namespace::FILES {
        let own = match fs::metadata(format!("/proc/thread-self/ns/{name}")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            own => own?,
        };
        let theirs = File::open(process.join("ns").join(name))?;
        if theirs.metadata()?.ino() != own.ino() {
            joins.insert(kind, OwnedFd::from(theirs).into());
        }
    }
    Ok(joins)
}

async fn run(blueprint: &Blueprint, options: Options) -> Result<Running, Failure> {
    let plan = Plan::compile(blueprint, &options)?;
    drop(options);
    let child = Rc::new(spawn::spawn(plan).await?);
    let running = Running(child.clone());
    // However slow the client is, the container's end does not wait for it.
    tokio::task::spawn_local(async move { child.wait().await });
    Ok(running)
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
