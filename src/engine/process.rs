//! An engine as a process of its own: how it is started, and its side of the connections.

use std::{
    cell::RefCell,
    ffi::OsString,
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::OpenOptionsExt, net},
    },
    path::PathBuf,
    process::ExitCode,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::mpsc::{UnboundedSender, unbounded_channel},
    task::{JoinHandle, spawn_local},
    time::timeout,
};

use super::{
    Connection, Engine, Settings, Setup, exec,
    protocol::{Command, Greeting, Message, Reason, Request, SOCKET},
    wire,
};
use crate::{
    cgroup::Parent,
    files,
    journal::{Directory, EngineName, Role},
    ring,
    spawn::{self, Child, Options, Plan},
    spec::{Failure, Signal, Span, Stage},
};

/// In the directory. A server's engines outlive its stderr.
const LOG: &str = "engines.log";
const MAX_LOG_BYTES: u64 = 16 << 20;
/// For a peer to greet, or to take the last messages.
const PEER_PATIENCE: Duration = Duration::from_secs(5);
const RECOVERY_PATIENCE: Duration = Duration::from_secs(300);

/// The first line on a new engine's stdin, which is then its control connection. Both ends are the
/// same binary.
#[derive(Serialize, Deserialize)]
struct Orders {
    directory: PathBuf,
    name: EngineName,
    settings: Settings,
    cgroups: Parent,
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
    let connected = timeout(RECOVERY_PATIENCE, connect(setup, ours)).await;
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

fn into_async(socket: net::UnixStream) -> io::Result<UnixStream> {
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}

async fn connect(setup: &Setup, socket: net::UnixStream) -> io::Result<Connection> {
    let orders = Orders {
        directory: setup.directory.path().into(),
        name: setup.name.clone(),
        settings: setup.settings.clone(),
        cgroups: setup.cgroups.clone(),
    };
    let (mut socket, mut line) = (into_async(socket)?, Vec::new());
    wire::push_line(&mut line, &orders)?;
    socket.write_all(&line).await?;
    Connection::over(socket).await
}

/// The hidden command `__engine`.
pub fn process_main() -> ExitCode {
    // A task that panicked would leave its container stuck. A dead engine is recovered.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    let _ = rustix::thread::set_name(c"sortie-engine");
    let _ = tracing_subscriber::fmt().with_writer(io::stderr).try_init();
    match ring::block_on(serve()).map_err(io::Error::other).flatten() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::from(125)
        }
    }
}

/// The connection in control.
struct Control {
    messages: UnboundedSender<Message>,
    reader: JoinHandle<()>,
    writer: JoinHandle<io::Result<()>>,
}

type Current = Rc<RefCell<Option<Control>>>;

/// Reads a line and nothing behind it, which holds because the peer waits for an answer.
async fn first_line<T: for<'a> Deserialize<'a>>(socket: &mut UnixStream) -> io::Result<T> {
    let mut line = Vec::new();
    timeout(
        PEER_PATIENCE,
        BufReader::new(socket).read_until(b'\n', &mut line),
    )
    .await??;
    Ok(serde_json::from_slice(&line)?)
}

async fn serve() -> io::Result<()> {
    let mut socket = into_async(io::stdin().as_fd().try_clone_to_owned()?.into())?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    let current = Current::default();
    let engine = match open(first_line(&mut socket).await?, current.clone()).await {
        Ok(engine) => engine,
        Err(failure) => {
            let (reply, mut line) = (Err(Reason::Failed.because(failure.message)), Vec::new());
            wire::push_line(&mut line, &Message::Reply { number: 0, reply })?;
            return socket.write_all(&line).await;
        }
    };
    take_control(&engine, &current, socket);
    engine.until_done().await;
    engine.clone().close().await;
    if let Some(Control {
        messages,
        reader,
        writer,
    }) = current.take()
    {
        reader.abort();
        drop(messages);
        let _ = timeout(PEER_PATIENCE, writer).await;
    }
    let _ = timeout(PEER_PATIENCE, files::idle()).await;
    Ok(())
}

async fn open(orders: Orders, current: Current) -> Result<Engine, Failure> {
    let setup = Setup {
        directory: Directory::open(&orders.directory)?,
        name: orders.name,
        settings: orders.settings,
        cgroups: orders.cgroups,
    };
    let listeners = current.clone();
    let engine = Engine::open(setup, move |record| {
        if let Some(control) = &*listeners.borrow() {
            let _ = control.messages.send(Message::Changed(record.into()));
        }
    });
    let engine = engine.await?;
    if engine.serves() {
        let _ = std::fs::remove_file(engine.seat.path().join(SOCKET));
        let listener = UnixListener::bind(wire::socket_in(&engine.seat.folder()));
        let listener = listener.map_err(|it| Failure::io(Stage::Queued, "cannot listen", it))?;
        spawn_local(accept(listener, engine.clone(), current));
    }
    Ok(engine)
}

async fn accept(listener: UnixListener, engine: Engine, current: Current) {
    loop {
        let Ok((mut socket, _)) = listener.accept().await else {
            // Out of descriptors, for now.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (engine, current) = (engine.clone(), current.clone());
        spawn_local(async move {
            match first_line(&mut socket).await {
                Ok(Greeting::Control) => take_control(&engine, &current, socket),
                Ok(Greeting::Exec { id, spec }) => {
                    exec::serve(socket, engine.exec_target(&id).await, spec).await;
                }
                Err(_) => {}
            }
        });
    }
}

fn take_control(engine: &Engine, current: &Current, socket: UnixStream) {
    let (reader, writer) = socket.into_split();
    let (messages, queue) = unbounded_channel();
    let _ = messages.send(Message::Hello(engine.hello()));
    let control = Control {
        reader: spawn_local(obey(engine.clone(), reader, messages.clone())),
        writer: spawn_local(wire::write_lines(queue, writer)),
        messages,
    };
    if let Some(earlier) = current.replace(Some(control)) {
        earlier.reader.abort();
        earlier.writer.abort();
    }
}

async fn obey(
    engine: Engine,
    socket: impl tokio::io::AsyncRead + Unpin,
    to: UnboundedSender<Message>,
) {
    let mut lines = BufReader::with_capacity(64 << 10, socket).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        let (number, mut reply) = match serde_json::from_str::<Request>(&line) {
            Ok(request) => (request.number, engine.call(request.command)),
            Err(error) => match serde_json::from_str::<Request<serde::de::IgnoredAny>>(&line) {
                Ok(request) => {
                    let message = format!("an engine of an earlier release cannot do it: {error}");
                    (
                        request.number,
                        async { Err(Reason::Invalid.because(message)) }.boxed_local(),
                    )
                }
                Err(_) => break,
            },
        };
        let to = to.clone();
        let answer = move |reply| drop(to.send(Message::Reply { number, reply }));
        match (&mut reply).now_or_never() {
            Some(reply) => answer(reply),
            None => drop(spawn_local(reply.map(answer))),
        }
    }
    if !engine.serves() {
        let grace = Some(Span(Duration::ZERO));
        let _ = engine.call(Command::Shutdown { grace }).await;
    }
}
