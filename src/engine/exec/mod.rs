//! Runs a further command in a running container, for the client of one connection.

mod endings;
mod frame;
mod start;
mod table;
mod terminal;

use std::{
    cell::{Cell, RefCell},
    future::pending,
    io,
    pin::pin,
    rc::Rc,
    sync::Arc,
};

use bytes::Bytes;

use tokio::{
    io::AsyncWriteExt,
    net::{
        UnixStream,
        unix::{ReadHalf, WriteHalf},
    },
    sync::{Mutex, mpsc},
};

pub use self::{
    endings::read_ending,
    frame::{CHUNK_BYTES, Control, EXEC_ID, Ending, Frame, UPGRADE},
    table::Table,
    terminal::resize,
};
use self::{
    start::{Command, Streams},
    table::Place,
};
use super::Engine;
use crate::{
    cgroup::Cgroup,
    launch::{Resources, Running},
    ring::Fd,
    spawn::Child,
    spec::{ExecSpec, Exit, Id, Signal, Span, Spec, blueprint::Process},
};

/// The fields of a [`Greeting::Exec`](super::protocol::Greeting::Exec).
pub struct Order {
    pub container: Id,
    pub spec: ExecSpec,
    pub name: Option<Id>,
    pub needs_all_input: bool,
}

/// A running container, as far as a further command needs it.
pub struct Target {
    pub resources: Rc<Resources>,
    pub running: Rc<Running>,
    pub spec: Arc<Spec>,
    pub cgroup: Rc<Cgroup>,
    /// The container's own, with all its restrictions.
    pub process: Process,
    /// Keeps a pause waiting.
    pub arrival: Rc<()>,
}

/// Serves the connection to its end. If the client sends KILL, or goes before a command without a
/// name has ended, the command is killed with all that it has started.
pub async fn serve(engine: &Engine, mut socket: UnixStream, order: Order) {
    let (reader, writer) = socket.split();
    let client = Client {
        writer: Mutex::new(writer),
        may_go: order.name.is_some(),
    };
    // An error means that the client has gone, so there is nobody to tell.
    let _ = admit_and_run(engine, &order, reader, &client).await;
}

async fn admit_and_run(
    engine: &Engine,
    order: &Order,
    reader: ReadHalf<'_>,
    client: &Client<'_>,
) -> io::Result<()> {
    let admitted = async {
        let place = engine.execs.admit(&order.container, order.name.clone())?;
        Ok((place, engine.exec_target(&order.container).await?))
    };
    let (place, target) = match admitted.await {
        Ok(admitted) => admitted,
        Err(refusal) => return client.tell(Control::Refused(refusal)).await,
    };
    client.tell(Control::Accepted).await?;
    let arrival = target.arrival.clone();
    let started = start::start(target, &order.spec).await;
    drop(arrival);
    let ending = match started {
        Ok((command, streams)) => {
            place.note_start(command.child.pid());
            let served = converse(&command, streams, order, reader, client);
            supervise(&command, order.spec.timeout, &place, served).await?
        }
        Err(failure) => Ending::failed(failure),
    };
    if let Some(name) = &order.name {
        let folder = engine.home.directory().container(&order.container);
        // On a full disk the client is still told.
        let _ = endings::keep_ending(&folder, name, &ending);
    }
    drop(place);
    client.tell(Control::Ended(ending)).await
}

struct Client<'a> {
    writer: Mutex<WriteHalf<'a>>,
    /// The command goes on without the client, and its output is dropped.
    may_go: bool,
}

impl Client<'_> {
    async fn send(&self, frame: Frame) -> io::Result<()> {
        let sent = frame.write(&mut *self.writer.lock().await).await;
        if self.may_go { Ok(()) } else { sent }
    }

    async fn tell(&self, control: Control) -> io::Result<()> {
        self.send(Frame::Control(control)).await
    }
}

/// Waits for `served`, and kills the command at its time limit, on request, or if `served` fails.
async fn supervise(
    command: &Command,
    limit: Option<Span>,
    place: &Place<'_>,
    served: impl Future<Output = io::Result<()>>,
) -> io::Result<Ending> {
    let child = &*command.child;
    let mut served = pin!(served);
    let mut is_served = false;
    let mut timed_out = false;
    tokio::select! {
        _ = &mut served => is_served = true,
        () = tokio::time::sleep(limit.map_or(Span::MAX, |limit| limit.0)) => {
            timed_out = !child.has_ended();
        }
        () = place.until_killed() => {}
    }
    let killing = async {
        if !child.has_ended() {
            command.kill().await;
        }
    };
    // What the command has written still goes out.
    tokio::join!(killing, async { is_served || served.await.is_ok() });
    let mut ending = Ending {
        timed_out,
        ..Ending::default()
    };
    match child.wait().await? {
        Exit::Code(code) => ending.exit_code = Some(code),
        Exit::Signal(signal) => ending.signal = Some(signal),
    }
    ending.out_of_memory = ending.signal == Some(libc::SIGKILL) && command.saw_oom_kill().await;
    Ok(ending)
}

/// Passes input and output until the command has ended. It fails if the client goes and must not.
async fn converse(
    command: &Command,
    streams: Streams,
    order: &Order,
    reader: ReadHalf<'_>,
    client: &Client<'_>,
) -> io::Result<()> {
    let child = &*command.child;
    let (input, stdout, stderr) = match streams {
        Streams::Detached => {
            let _ = client.tell(Control::Ended(Ending::default())).await;
            let _ = client.writer.lock().await.shutdown().await;
            return child.wait().await.map(drop);
        }
        Streams::Terminal(master) => {
            let master = Rc::new(master);
            (Input::Terminal(master.clone()), master, None)
        }
        Streams::Pipes {
            stdin,
            stdout,
            stderr,
        } => (
            Input::Pipe(RefCell::new(Some(stdin.into()))),
            stdout.into(),
            Some(stderr),
        ),
    };
    let outgoing = async {
        tokio::try_join!(
            pump(Some(&stdout), Frame::Stdout, child, client),
            pump(stderr.as_ref(), Frame::Stderr, child, client),
        )?;
        child.wait().await.map(drop)
    };
    let incoming = async {
        let (queue, queued) = mpsc::channel(1);
        let is_input_whole = Cell::new(!order.needs_all_input);
        let listening = async {
            let gone = listen(reader, command, &input, queue, &is_input_whole).await;
            if client.may_go && is_input_whole.get() {
                Ok(())
            } else {
                gone
            }
        };
        tokio::try_join!(listening, feed(&input, queued, client))?;
        if let Input::Pipe(pipe) = &input {
            pipe.take();
        }
        pending().await
    };
    tokio::select! {
        ended = outgoing => ended,
        gone = incoming => gone,
    }
}

enum Input {
    /// `None` once it is closed.
    Pipe(RefCell<Option<Rc<Fd>>>),
    Terminal(Rc<Fd>),
}

impl Input {
    /// No bytes end the input. What a command no longer reads is dropped.
    async fn give(&self, bytes: Bytes) {
        let _ = match self {
            Self::Terminal(master) if bytes.is_empty() => terminal::end_input(master).await,
            Self::Terminal(master) => master.write_all(bytes).await,
            Self::Pipe(pipe) if bytes.is_empty() => return drop(pipe.take()),
            Self::Pipe(pipe) => {
                let Some(pipe) = pipe.borrow().clone() else {
                    return;
                };
                pipe.write_all(bytes).await
            }
        };
    }
}

/// Ends only with the connection.
async fn listen(
    mut reader: ReadHalf<'_>,
    command: &Command,
    input: &Input,
    queue: mpsc::Sender<Bytes>,
    is_input_whole: &Cell<bool>,
) -> io::Result<()> {
    loop {
        match (Frame::read(&mut reader).await?, input) {
            (Frame::Stdin(bytes), _) => {
                is_input_whole.update(|was| was || bytes.is_empty());
                queue.send(bytes).await.map_err(io::Error::other)?;
            }
            (
                Frame::Control(Control::Signal {
                    signal: Signal::KILL,
                }),
                _,
            ) => command.kill().await,
            (Frame::Control(Control::Signal { signal }), _) => command.child.signal(signal)?,
            (Frame::Control(Control::Resize(size)), Input::Terminal(master)) => {
                resize(master, size)
            }
            _ => {}
        }
    }
}

/// Ends only with the connection.
async fn feed(
    input: &Input,

    mut queued: mpsc::Receiver<Bytes>,
    client: &Client<'_>,
) -> io::Result<()> {
    while let Some(bytes) = queued.recv().await {
        input.give(bytes).await;
        client.tell(Control::Taken).await?;
    }
    Ok(())
}

async fn pump(
    stream: Option<&Fd>,
    frame: fn(Bytes) -> Frame,
    child: &Child,
    client: &Client<'_>,
) -> io::Result<()> {
    let Some(stream) = stream else {
        return Ok(());
    };
    let mut output = child.output(stream);
    while let Some(bytes) = output.next().await? {
        client.send(frame(bytes)).await?;
    }
    Ok(())
}
