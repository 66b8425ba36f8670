//! What a build's process and its caller say to each other, as lines of JSON. Both are the same binary.

use std::{
    io,
    os::{fd::OwnedFd, unix::net},
    path::PathBuf,
    sync::Arc,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::UnixStream,
};

use super::{BuildError, Request};
use crate::{
    cgroup::Parent,
    engine::{self, into_async, own_program},
    image::Login,
    spawn::{self, Options},
    spec::{Digest, Failure, Stage, cause},
};

/// The caller's first line.
#[derive(Serialize, Deserialize)]
pub(super) struct Orders {
    pub directory: PathBuf,
    pub settings: engine::Settings,
    /// Without them, the process finds its own when a step needs them.
    pub cgroups: Option<Parent>,
    /// An image that loses its last name to the new one stays, as in Docker.
    pub keeps_displaced: bool,
    pub request: Request,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    Event(Event),
    /// No further one comes before its [`Answer`].
    Question(Question),
    /// The last message, with the image's id if one was wanted.
    Done(Result<Option<Digest>, BuildError>),
}

/// Each step has a number of its own, from 1 on.
#[derive(Serialize, Deserialize)]
pub enum Event {
    Started { step: u32, name: StepName },
    Output { step: u32, text: String },
    Finished { step: u32, is_cached: bool },
    Failed { step: u32, message: String },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepName {
    /// Empty if there is only one stage.
    pub stage: String,
    /// Its place among the stage's instructions, and their number. `None` for a pull.
    pub place: Option<(usize, usize)>,
    pub text: String,
}

/// As BuildKit shows it: `[app 2/5] RUN make`.
impl std::fmt::Display for StepName {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let place = match self.place {
            Some((index, count)) => format!("{} {index}/{count}", self.stage),
            None => "internal".into(),
        };
        write!(f, "[{}] {}", place.trim_start(), self.text)
    }
}

#[derive(Serialize, Deserialize)]
pub enum Question {
    Files(WantedFiles),
    Secret { id: String },
    Login { registry: String },
}

#[derive(Serialize, Deserialize)]
pub struct WantedFiles {
    /// The name of a [`Source::Caller`](super::Source::Caller).
    pub source: String,
    /// These patterns and where their links lead. None stand for everything.
    pub paths: Vec<String>,
    /// As in a `.dockerignore`.
    pub excludes: Vec<String>,
    /// An empty directory.
    pub into: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// The files are there, or the caller has no such secret or login.
    Nothing,
    Secret(Vec<u8>),
    Login(Login),
    Failed(String),
}

pub(super) async fn send(
    to: &mut (impl AsyncWrite + Unpin),
    value: &impl Serialize,
) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    to.write_all(&line).await
}

pub(super) async fn receive<T: DeserializeOwned>(
    from: &mut (impl AsyncBufRead + Unpin),
) -> io::Result<T> {
    let mut line = Vec::new();
    match from.read_until(b'\n', &mut line).await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(serde_json::from_slice(&line)?),
    }
}

/// A build under way. Dropping it cancels the build.
pub struct Build(BufReader<UnixStream>);

impl Build {
    /// `cgroups` are those of a server. Without them the build is the command line's.
    pub async fn start(
        directory: PathBuf,
        settings: engine::Settings,
        cgroups: Option<Parent>,
        request: Request,
    ) -> Result<Self, Failure> {
        let cannot = |error| Failure::io(Stage::Queued, "cannot start a build", error);
        let (ours, theirs) = net::UnixStream::pair().map_err(cannot)?;
        let prepare = move || {
            let stdio = [Some(Arc::new(OwnedFd::from(theirs))), None, None];
            own_program(
                &["__build".as_ref()],
                &Options {
                    stdio,
                    ..Options::default()
                },
            )
        };
        let plan = spawn::off_thread(prepare).await.map_err(cannot)??;
        spawn::spawn(plan).await?;
        let mut socket = into_async(ours).map_err(cannot)?;
        let orders = Orders {
            directory,
            settings,
            keeps_displaced: cgroups.is_some(),
            cgroups,
            request,
        };
        send(&mut socket, &orders).await.map_err(cannot)?;
        Ok(Self(BufReader::new(socket)))
    }

    /// The build waits while its messages are not taken.
    pub async fn next(&mut self) -> Message {
        receive(&mut self.0).await.unwrap_or_else(|error| {
            let message = match error.kind() {
                io::ErrorKind::UnexpectedEof => "the build's process has died".into(),
                _ => format!("cannot follow the build: {}", cause(&error)),
            };
            Message::Done(Err(BuildError { message }))
        })
    }

    pub async fn answer(&mut self, answer: &Answer) {
        // If the process has gone, the next message says so.
        let _ = send(self.0.get_mut(), answer).await;
    }

    /// Cancels what is left of it, and returns when it has cleaned up.
    pub async fn close(mut self) {
        let _ = self.0.get_mut().shutdown().await;
        let _ = tokio::io::copy(&mut self.0, &mut tokio::io::sink()).await;
    }
}
