//! The near end of a connection to an engine process.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::unix::net,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{UnixStream, unix::OwnedReadHalf},
    sync::{mpsc, oneshot},
};

use super::{
    Expiry, Report,
    protocol::{Command, Greeting, Hello, Message, Reason, Reply, Request, VERSION},
    wire,
};
use crate::{
    journal::{Directory, EngineName},
    spawn::off_thread,
    spec::{Id, State},
};

/// Sends commands, from any thread.
#[derive(Clone)]
pub struct Client {
    requests: mpsc::UnboundedSender<Request>,
    waiting: Arc<Mutex<Waiting>>,
}

#[derive(Default)]
struct Waiting {
    next: u64,
    replies: HashMap<u64, oneshot::Sender<Reply>>,
    closed: bool,
}

/// What the engine sends. Replies arrive only while [`Changes::next`] is being called, so each
/// comes after the changes before it have been handled.
pub struct Changes {
    socket: BufReader<OwnedReadHalf>,
    line: Vec<u8>,
    waiting: Arc<Mutex<Waiting>>,
}

pub struct Connection {
    pub hello: Hello,
    pub client: Client,
    pub changes: Changes,
}

fn lock(waiting: &Mutex<Waiting>) -> MutexGuard<'_, Waiting> {
    waiting.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The lookup of the socket may wait for the disk. The connection waits for no engine.
fn connect(folder: &Path) -> io::Result<net::UnixStream> {
    let folder = File::open(folder)?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(wire::socket_in(&folder))?)?;
    Ok(socket.into())
}

/// Opens a connection to a live server engine.
pub async fn greet(
    directory: &Directory,
    name: &EngineName,
    greeting: &Greeting,
) -> io::Result<UnixStream> {
    let folder = directory.engine(name);
    let mut socket = UnixStream::from_std(off_thread(move || connect(&folder)).await??)?;
    let mut line = Vec::new();
    wire::push_line(&mut line, greeting)?;
    socket.write_all(&line).await?;
    Ok(socket)
}

impl Connection {
    /// Takes control of a live server engine. The caller sets the deadline.
    pub async fn open(directory: &Directory, name: &EngineName) -> io::Result<Self> {
        Self::over(greet(directory, name, &Greeting::Control).await?).await
    }

    pub(super) async fn over(socket: UnixStream) -> io::Result<Self> {
        let (reader, writer) = socket.into_split();
        let waiting = Arc::<Mutex<Waiting>>::default();
        let mut changes = Changes {
            socket: BufReader::with_capacity(64 << 10, reader),
            line: Vec::new(),
            waiting: waiting.clone(),
        };
        changes.read_line().await?;
        let hello = match serde_json::from_slice(&std::mem::take(&mut changes.line))? {
            Message::Hello(hello) if hello.protocol <= VERSION => hello,
            Message::Hello(hello) => {
                let message = format!("the engine is of a newer sortie, {}", hello.version);
                return Err(io::Error::other(message));
            }
            Message::Reply {
                reply: Err(refusal),
                ..
            } => return Err(io::Error::other(refusal)),
            _ => return Err(io::Error::other("the engine did not say hello")),
        };
        let (requests, queue) = mpsc::unbounded_channel();
        tokio::spawn(wire::write_lines(queue, writer));
        let client = Client { requests, waiting };
        Ok(Self {
            hello,
            client,
            changes,
        })
    }
}

impl Client {
    /// Sends the command now, whether or not the reply is awaited. The caller bounds how many
    /// are under way.
    pub fn call(&self, command: Command) -> impl Future<Output = Reply> + Send + use<> {
        self.launch(command, None, None)
    }

    /// Whether the engine answers before it ends. Every release answers this question at once.
    pub async fn ping(&self) -> bool {
        let reply = self.call(Command::Inspect { id: Id::generate() }).await;
        !reply.is_err_and(|refusal| refusal.reason == Reason::Disconnected)
    }

    /// As [`call`](Self::call), with [`Request::awaits`] and [`Request::expires`].
    pub fn launch(
        &self,
        command: Command,
        awaits: Option<State>,
        expires: Option<Expiry>,
    ) -> impl Future<Output = Reply> + Send + use<> {
        let (sender, reply) = oneshot::channel();
        let mut waiting = lock(&self.waiting);
        let number = waiting.next;
        waiting.next += 1;
        let request = Request {
            number,
            command,
            awaits,
            expires,
        };
        if !waiting.closed && self.requests.send(request).is_ok() {
            waiting.replies.insert(number, sender);
        }
        let died = || Err(Reason::Disconnected.because("the engine ended before it answered"));
        async move { reply.await.unwrap_or_else(|_| died()) }
    }
}

impl Changes {
    async fn read_line(&mut self) -> io::Result<()> {
        self.socket.read_until(b'\n', &mut self.line).await?;
        if !self.line.ends_with(b"\n") {
            let kind = io::ErrorKind::UnexpectedEof;
            return Err(io::Error::new(kind, "the engine has ended"));
        }
        Ok(())
    }

    /// Gives the change that the line tells of. A reply is handed to its caller instead.
    fn take_in_line(&self) -> io::Result<Option<Report>> {
        if let Some(report) = Report::from_line(&self.line) {
            return report.map(Some);
        }
        match serde_json::from_slice(&self.line)? {
            Message::Changed(record) => Ok(Some(Report::of(&record))),
            Message::Reply { number, reply } => {
                if let Some(sender) = lock(&self.waiting).replies.remove(&number) {
                    let _ = sender.send(reply);
                }
                Ok(None)
            }
            Message::Hello(_) => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// The next change, or `None` when the engine has ended. Nothing is lost if it is cancelled.
    pub async fn next(&mut self) -> Option<Report> {
        while self.read_line().await.is_ok() {
            let change = self.take_in_line();
            self.line.clear();
            self.line.shrink_to(64 << 10);
            match change {
                Ok(Some(report)) => return Some(report),
                Ok(None) => {}
                Err(_) => break,
            }
        }
        self.close();
        None
    }

    fn close(&self) {
        let mut waiting = lock(&self.waiting);
        waiting.closed = true;
        waiting.replies.clear();
    }
}

impl Drop for Changes {
    fn drop(&mut self) {
        self.close();
    }
}
