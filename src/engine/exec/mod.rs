//! Runs a further command in a running container, for the client of one connection.

mod frame;
mod start;
mod terminal;

use std::{
    cell::{Cell, RefCell},
    io,
    rc::Rc,
    sync::Arc,
};

use bytes::Bytes;

use futures_util::future::{FusedFuture, FutureExt};
use tokio::{
    io::AsyncWriteExt,
    net::{
        UnixStream,
        unix::{ReadHalf, WriteHalf},
    },
    sync::{Mutex, Semaphore, mpsc},
};

use self::start::{Command, Streams};
pub use self::{
    frame::{CHUNK_BYTES, Control, Ending, Frame, UPGRADE},
    terminal::resize,
};
use super::protocol::{Reason, Refusal};
use crate::{
    cgroup::Cgroup,
    launch::{Resources, Running},
    ring::Fd,
    spawn::Child,
    spec::{ExecSpec, Exit, Signal, Spec, blueprint::Process},
};

/// How many commands an engine runs at once. Each takes five descriptors.
const MAX_COMMANDS: usize = 256;
static COMMANDS: Semaphore = Semaphore::const_new(MAX_COMMANDS);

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

/// Serves the connection to its end. If the client goes first, or sends KILL, the command is killed
/// with all that it has started.
pub async fn serve(mut socket: UnixStream, target: Result<Target, Refusal>, spec: ExecSpec) {
    let (reader, writer) = socket.split();
    let client = Client(Mutex::new(writer));
    let full = |_| {
        let message = format!("this engine already runs {MAX_COMMANDS} commands; let some end");
        Reason::Ceiling.because(message)
    };
    let admitted = target.and_then(|target| Ok((target, COMMANDS.try_acquire().map_err(full)?)));
    // An error means that the client has gone, so there is nobody to tell.
    let _ = match admitted {
        Ok((target, _place)) => run(target, spec, reader, &client).await,
        Err(refusal) => client.tell(Control::Refused(refusal)).await,
    };
}

struct Client<'a>(Mutex<WriteHalf<'a>>);

impl Client<'_> {
    async fn send(&self, frame: Frame) -> io::Result<()> {
        frame.write(&mut *self.0.lock().await).await
    }

    async fn tell(&self, control: Control) -> io::Result<()> {
        self.send(Frame::Control(control)).await
    }
}

async fn run(
    target: Target,
    spec: ExecSpec,
    reader: ReadHalf<'_>,
    client: &Client<'_>,
) -> io::Result<()> {
    client.tell(Control::Accepted).await?;
    let arrival = target.arrival.clone();
    let started = start::start(target, &spec).await;
    drop(arrival);
    let (running, streams) = match started {
        Ok(started) => started,
        Err(failure) => {
            let error = Some(failure);
            let ending = Ending {
                error,
                ..Ending::default()
            };
            return client.tell(Control::Ended(ending)).await;
        }
    };
    let child = &*running.child;
    let timed_out = Cell::new(false);
    let timeout = async {
        if let Some(limit) = spec.timeout {
            tokio::time::sleep(limit.0).await;
            timed_out.set(!child.has_ended());
            if timed_out.get() {
                running.kill().await;
            }
        }
    };
    let (input, stdout, stderr) = match streams {
        Streams::Detached => {
            let _ = client.tell(Control::Ended(Ending::default())).await;
            let _ = client.0.lock().await.shutdown().await;
            let mut timeout = std::pin::pin!(timeout);
            tokio::select! {
                _ = child.wait() => {}
                () = &mut timeout => return child.wait().await.map(drop),
            }
            // A kill that has begun goes on to the processes that the command has started.
            if timed_out.get() {
                timeout.await;
            }
            return Ok(());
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
    let (queue, queued) = mpsc::channel(1);
    let follow = async {
        tokio::try_join!(
            pump(Some(&stdout), Frame::Stdout, child, client),
            pump(stderr.as_ref(), Frame::Stderr, child, client),
        )?;
        let mut ending = Ending::default();
        match child.wait().await? {
            Exit::Code(code) => ending.exit_code = Some(code),
            Exit::Signal(signal) => ending.signal = Some(signal),
        }
        ending.out_of_memory = ending.signal == Some(libc::SIGKILL) && running.saw_oom_kill().await;
        ending.timed_out = timed_out.get();
        io::Result::Ok(ending)
    };
    let conclude = async {
        let mut timeout = std::pin::pin!(timeout.fuse());
        let mut follow = std::pin::pin!(follow);
        let ending = tokio::select! {
            ending = &mut follow => ending,
            () = &mut timeout => follow.await,
        };
        if timed_out.get() && !timeout.is_terminated() {
            timeout.await;
        }
        client.tell(Control::Ended(ending?)).await
    };
    let served = tokio::select! {
        ended = conclude => ended,
        gone = listen(reader, &running, &input, queue) => gone,
        gone = feed(&input, spec.stdin, queued, client) => gone,
    };
    if !child.has_ended() {
        running.kill().await;
    }
    served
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
) -> io::Result<()> {
    loop {
        match (Frame::read(&mut reader).await?, input) {
            (Frame::Stdin(bytes), _) => queue.send(bytes).await.map_err(io::Error::other)?,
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
    text: Option<String>,
    mut queued: mpsc::Receiver<Bytes>,
    client: &Client<'_>,
) -> io::Result<()> {
    if let Some(text) = text.filter(|text| !text.is_empty()) {
        input.give(text.into()).await;
    }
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
