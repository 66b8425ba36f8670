//! Starts an engine as a process of its own.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::OpenOptionsExt, net},
    },
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::{net::UnixStream, time::timeout};

use super::{Connection, Settings, Setup, protocol::this_binary, wire};
use crate::{
    cgroup::Parent,
    journal::{Directory, EngineName, Role},
    spawn::{self, Child, Options, Plan},
    spec::{Failure, Signal, Stage},
};

/// In the directory. A server's engines outlive its stderr.
const LOG: &str = "engines.log";
const MAX_LOG_BYTES: u64 = 16 << 20;
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(300);

/// The first line on a new engine's stdin, which is then its control connection. Both ends are the
/// same binary.
#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub directory: PathBuf,
    pub name: EngineName,
    pub settings: Settings,
    pub cgroups: Parent,
    /// An engine may run from a copy, so it cannot tell by itself.
    pub binary: String,
}

/// Starts an engine, and returns once it has recovered. One of a `batch` dies with this process. For
/// one of a server, the child is its [reaper](super::reaper).
pub async fn start(setup: &Setup) -> Result<(Connection, Child), Failure> {
    let copy = setup.clone();
    let prepared = spawn::off_thread(move || prepare(&copy)).await;
    let (ours, plan) = prepared.map_err(cannot_start)??;
    let child = spawn::spawn(plan).await?;
    let connected = timeout(RECOVERY_TIMEOUT, async {
        Connection::over(into_async(ours)?).await
    })
    .await;
    match connected.map_err(io::Error::from).flatten() {
        Ok(connection) => Ok((connection, child)),
        // Its reaper may have orphans by now.
        Err(error) if setup.name.role() == Role::Server => Err(cannot_start(error)),
        Err(error) => {
            let _ = child.signal(Signal::KILL);
            let _ = child.wait().await;
            Err(cannot_start(error))
        }
    }
}

fn cannot_start(error: io::Error) -> Failure {
    Failure::io(Stage::Queued, "cannot start an engine", error)
}

/// Gives the plan for the process, and this end of its stdin. Blocks.
fn prepare(setup: &Setup) -> Result<(net::UnixStream, Plan), Failure> {
    let (ours, options) = streams(setup).map_err(cannot_start)?;
    let home = setup.directory.engine(&setup.name);
    let plan = match setup.name.role() {
        Role::Server => own_program(&["__reaper".as_ref(), home.as_ref()], &options)?,
        Role::Foreground => own_program(&["__engine".as_ref()], &options)?,
    };
    Ok((ours, plan))
}

/// Sortie itself, with this process's environment.
pub fn own_program(arguments: &[&OsStr], options: &Options) -> Result<Plan, Failure> {
    let join = |(key, value): (OsString, OsString)| [key, value].join("=".as_ref());
    let environment: Vec<_> = std::env::vars_os().map(join).collect();
    let arguments = [&["sortie".as_ref()], arguments].concat();
    Plan::host_program("/proc/self/exe".as_ref(), &arguments, &environment, options)
}

fn streams(setup: &Setup) -> io::Result<(net::UnixStream, Options)> {
    let (mut ours, theirs) = net::UnixStream::pair()?;
    // A full socket is an error, since nobody reads it yet.
    ours.set_nonblocking(true)?;
    ours.write_all(&orders(setup)?)?;
    let foreground = setup.name.role() == Role::Foreground;
    let stderr = match foreground {
        true => io::stderr().as_fd().try_clone_to_owned().ok(),
        false => open_log(&setup.directory).ok(),
    };
    let options = Options {
        stdio: [Some(theirs.into()), None, stderr].map(|stream| stream.map(Arc::new)),
        die_with_parent: foreground,
        ..Options::default()
    };
    Ok((ours, options))
}

fn open_log(directory: &Directory) -> io::Result<OwnedFd> {
    let mut options = File::options();
    let log = (options.append(true).create(true).mode(0o600)).open(directory.path().join(LOG))?;
    if log.metadata()?.len() > MAX_LOG_BYTES {
        log.set_len(0)?;
    }
    Ok(log.into())
}

pub fn into_async(socket: net::UnixStream) -> io::Result<UnixStream> {
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}

fn orders(setup: &Setup) -> io::Result<Vec<u8>> {
    let orders = Orders {
        directory: setup.directory.path().into(),
        name: setup.name.clone(),
        settings: setup.settings.clone(),
        cgroups: setup.cgroups.clone(),
        binary: this_binary(),
    };
    let mut line = Vec::new();
    wire::push_line(&mut line, &orders).map(|()| line)
}
