//! Carries the descriptor of `SCMP_ACT_NOTIFY` from a process to its profile's agent.

use std::{
    io::{self, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    path::Path,
    sync::Arc,
    time::Duration,
};

use serde_json::json;

use super::{Extras, OCI_VERSION, Status};
use crate::{
    spawn::{self, Child, Gate, Options},
    spec::{Failure, Stage},
};

const SEND_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Listener<'a> {
    extras: &'a Extras,
    agent: &'a (std::path::PathBuf, String),
    from_child: UnixStream,
}

impl<'a> Listener<'a> {
    /// Makes the process stop at [`Gate::Ready`], by when it has sent the descriptor.
    pub fn open(
        extras: Option<&'a Extras>,
        options: &mut Options,
    ) -> Result<Option<Self>, Failure> {
        let Some((extras, agent)) =
            extras.and_then(|extras| Some((extras, extras.agent.as_ref()?)))
        else {
            return Ok(None);
        };
        let (from_child, theirs) =
            UnixStream::pair().map_err(Stage::Starting.cannot("create a socket"))?;
        options.listener_socket = Some(Arc::new(theirs.into()));
        options.gates.push(Gate::Ready);
        Ok(Some(Self {
            extras,
            agent,
            from_child,
        }))
    }

    /// `first` is the pid of the container's first process.
    pub async fn hand_over(
        &self,
        child: &Child,
        status: Status,
        first: i32,
    ) -> Result<(), Failure> {
        let (path, metadata) = self.agent.clone();
        let message = json!({
            "ociVersion": OCI_VERSION,
            "fds": ["seccompFd"],
            "pid": child.pid(),
            "metadata": metadata,
            "state": self.extras.state(status, Some(first)),
        });
        let listener = spawn::receive_descriptor(&self.from_child)
            .map_err(Stage::Starting.cannot("receive the seccomp listener"))?;
        let sent = spawn::off_thread(move || {
            send_descriptor(&path, message.to_string().as_bytes(), listener)
        });
        sent.await
            .map_err(Stage::Starting.cannot("start a thread"))?
    }
}

/// To the Unix socket at `path`. It blocks.
pub fn send_descriptor(path: &Path, message: &[u8], fd: impl AsFd) -> Result<(), Failure> {
    let send = || -> io::Result<()> {
        let mut socket = UnixStream::connect(path)?;
        socket.set_write_timeout(Some(SEND_TIMEOUT))?;
        let sent = spawn::send_descriptor(socket.as_fd(), message, fd.as_fd())?;
        socket.write_all(&message[sent..])
    };
    send().map_err(|error| {
        Failure::io(
            Stage::Starting,
            format!("cannot send a descriptor to {path:?}"),
            error,
        )
    })
}
