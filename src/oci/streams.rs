//! The descriptors that a new process gets from the caller, and those that the caller gets back.

use std::{
    fs,
    io::{self, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::{self, Path, PathBuf},
    sync::Arc,
};

use rustix::fs::{FileType, Uid, fchown, fstat};

use super::{Result, arguments::Connections, cannot, foreground, refuse};
use crate::{
    launch::bundle::send_descriptor,
    spawn::{self, Child, Options, Shared},
    spec::blueprint::{Blueprint, IdMap, Namespace, Process},
};

pub struct Streams {
    stdio: [Option<Shared>; 3],
    preserved: Vec<Shared>,
    /// Where the process sends the master of its terminal.
    console: Option<Shared>,
    /// The other end of that, if this process is to serve the terminal.
    own_console: Option<UnixStream>,
    pid_file: Option<PathBuf>,
    pidfd_socket: Option<PathBuf>,
}

/// How many sockets systemd has passed to this very process.
fn activated_sockets() -> u16 {
    let number = |name| std::env::var(name).ok()?.parse::<u32>().ok();
    let count = number("LISTEN_FDS").filter(|_| number("LISTEN_PID") == Some(std::process::id()));
    count.and_then(|count| count.try_into().ok()).unwrap_or(0)
}

fn connect(path: &Path) -> Result<UnixStream> {
    UnixStream::connect(path).map_err(cannot(format_args!("connect to {path:?}")))
}

fn inherited(number: i32) -> Result<Shared> {
    let what = format_args!("pass on descriptor {number} (check --preserve-fds)");
    spawn::inherited(number).map_err(cannot(what))
}

impl Streams {
    /// `detached`: this process will not stay to serve a terminal.
    pub fn open(connections: &Connections, process: &mut Process, detached: bool) -> Result<Self> {
        let (console, own_console) = match (&connections.console_socket, &mut process.terminal) {
            (Some(path), Some(_)) if detached => (Some(connect(path)?), None),
            (Some(_), _) => {
                return refuse(
                    "cannot use console socket if the runtime will not detach or allocate tty",
                );
            }
            (None, Some(_)) if detached => {
                return refuse(
                    "cannot allocate tty if the runtime will detach without setting console socket",
                );
            }
            (None, Some(size)) => {
                *size = foreground::own_size().unwrap_or(*size);
                let (ours, theirs) = UnixStream::pair().map_err(cannot("create a socket"))?;
                (Some(theirs), Some(ours))
            }
            (None, None) => (None, None),
        };
        let activated = activated_sockets();
        if activated > 0 {
            process.env.retain(|entry| !entry.starts_with("LISTEN_"));
            process
                .env
                .extend([format!("LISTEN_FDS={activated}"), "LISTEN_PID=1".into()]);
            let names = std::env::var("LISTEN_FDNAMES");
            process
                .env
                .extend(names.map(|names| format!("LISTEN_FDNAMES={names}")));
        }
        let count = usize::from(activated) + usize::from(connections.preserve_fds);
        let absolute = |path: &Option<PathBuf>| {
            path.as_ref()
                .map(path::absolute)
                .transpose()
                .map_err(cannot("use an empty path"))
        };
        Ok(Self {
            stdio: [
                Some(inherited(0)?),
                Some(inherited(1)?),
                Some(inherited(2)?),
            ],
            preserved: (3..).take(count).map(inherited).collect::<Result<_>>()?,
            console: console.map(|socket| Arc::new(socket.into())),
            own_console,
            pid_file: absolute(&connections.pid_file)?,
            pidfd_socket: absolute(&connections.pidfd_socket)?,
        })
    }

    /// Lets the process open its pipes again, as one that logs to `/dev/stdout` does.
    pub fn hand_pipes_to(&self, blueprint: &Blueprint, uid: u32) {
        let is_joined =
            blueprint.namespaces.contains_key(&Namespace::User) && blueprint.uid_map.is_empty();
        let on_host = IdMap::to_host(&blueprint.uid_map, uid).filter(|_| !is_joined);
        let Some(owner) = on_host.filter(|owner| *owner != 0) else {
            return;
        };
        for stream in self.stdio.iter().flatten() {
            if fstat(stream).is_ok_and(|it| FileType::from_raw_mode(it.st_mode) == FileType::Fifo) {
                let _ = fchown(stream, Some(Uid::from_raw_unchecked(owner)), None);
            }
        }
    }

    pub fn options(&mut self) -> Options {
        Options {
            stdio: std::mem::take(&mut self.stdio),
            preserved: std::mem::take(&mut self.preserved),
            terminal_socket: self.console.take(),
            ..Options::default()
        }
    }

    /// The master of the terminal, if this process is to serve it.
    pub fn terminal(&self) -> Result<Option<OwnedFd>> {
        let master = self.own_console.as_ref().map(spawn::receive_descriptor);
        master.transpose().map_err(cannot("receive the terminal"))
    }

    pub fn announce(&self, child: &Child) -> Result {
        if let Some(path) = &self.pidfd_socket {
            send_descriptor(path, b"standard", child)?;
        }
        let Some(path) = &self.pid_file else {
            return Ok(());
        };
        write_whole(path, &child.pid().to_string()).map_err(cannot(format_args!("write {path:?}")))
    }
}

/// A reader sees all of it or no file.
fn write_whole(path: &Path, content: &str) -> io::Result<()> {
    let draft = path.with_file_name(format!(".sortie-oci-{}", std::process::id()));
    let written = fs::File::create_new(&draft)?.write_all(content.as_bytes());
    written
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
}
