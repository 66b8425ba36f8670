//! Starts an engine as a process of its own.

use std::{
    ffi::OsString,
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::OpenOptionsExt, net},
    },
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::{io::AsyncWriteExt, net::UnixStream, time::timeout};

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

/// Starts an engine, and returns once it has recovered. One of a `batch` dies with this process.
pub async fn start(setup: &Setup) -> Result<(Connection, Child), Failure> {
    let cannot = |error| Failure::io(Stage::Queued, "cannot start an engine", error);
    let (ours, options) = streams(setup).map_err(cannot)?;
    let join = |(key, value): (OsString, OsString)| [key, value].join("=".as_ref());
    let environment: Vec<_> = std::env::vars_os().map(join).collect();
    let program = "/proc/self/exe".as_ref();
    let plan = Plan::host_program(program, &["sortie", "__engine"], &environment, &options)?;
    drop(options);
    let child = spawn::spawn(plan).await?;
    let connected = timeout(RECOVERY_TIMEOUT, connect(setup, ours)).await;
    match connected.map_err(io::Error::from).flatten() {
        Ok(connection) => Ok((connection, child)),
        Err(error) => {
            let _ = child.signal(Signal::KILL);
            let _ = child.wait().await;
            Err(cannot(error))
        }
    }
}

fn streams(setup: &Setup) -> io::Result<(net::UnixStream, Options)> {
    let (ours, theirs) = net::UnixStream::pair()?;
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

async fn connect(setup: &Setup, socket: net::UnixStream) -> io::Result<Connection> {
    let orders = Orders {
        directory: setup.directory.path().into(),
        name: setup.name.clone(),
        settings: setup.settings.clone(),
        cgroups: setup.cgroups.clone(),
        binary: this_binary(),
    };
    let (mut socket, mut line) = (into_async(socket)?, Vec::new());
    wire::push_line(&mut line, &orders)?;
    socket.write_all(&line).await?;
    Connection::over(socket).await
}
