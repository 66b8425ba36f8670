//! An engine as a process of its own: its side of the connections.

use std::{
    cell::RefCell,
    ffi::CString,
    fs::File,
    io,
    os::{fd::AsFd, unix::ffi::OsStringExt},
    path::PathBuf,
    process::ExitCode,
    rc::Rc,
    time::Duration,
};

use futures_util::FutureExt;
use serde::{Deserialize, de::IgnoredAny};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::watch,
    task::{JoinHandle, spawn_local},
    time::timeout,
};

use super::{
    Engine, Setup,
    boot::{Orders, into_async},
    exec,
    outbox::Outbox,
    protocol::{Command, Greeting, Message, Reason, Request, SOCKET},
    wire,
};
use crate::{
    files,
    journal::{Directory, Role},
    ring,
    spawn::{self, Keeper},
    spec::{Failure, Span, Stage, cause},
};

/// For a peer to greet, or to take the last messages.
const PEER_TIMEOUT: Duration = Duration::from_secs(5);
/// Before a keeper that has died, or could not be started, is tried again.
const KEEPER_PAUSE: Duration = Duration::from_secs(1);

/// The hidden command `__engine`.
pub fn process_main() -> ExitCode {
    // A task that panicked would leave its container stuck. A dead engine is recovered.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));

    let _ = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        // The report of a failed write would panic, and so end the engine when its disk is full.
        .log_internal_errors(false)
        .try_init();
    let protected =
        spawn::protect_executable(c"sortie-engine").and_then(|()| spawn::keep_a_thread());
    match protected.and_then(|()| ring::block_on(serve()).map_err(io::Error::other)?) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::from(125)
        }
    }
}

/// The connection in control.
struct Control {
    outbox: Rc<Outbox>,
    /// Each reply that is still being worked on holds a receiver.
    replies: watch::Sender<()>,
    reader: JoinHandle<()>,
    writer: JoinHandle<io::Result<()>>,
}

type Current = Rc<RefCell<Option<Control>>>;

/// Reads a line and nothing behind it, which holds because the peer waits for an answer.
async fn first_line<T: for<'a> Deserialize<'a>>(socket: &mut UnixStream) -> io::Result<T> {
    let mut line = Vec::new();
    timeout(
        PEER_TIMEOUT,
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
        outbox,
        replies,
        reader,
        writer,
    }) = current.take()
    {
        reader.abort();
        let _ = timeout(PEER_TIMEOUT, replies.closed()).await;
        outbox.close();
        let _ = timeout(PEER_TIMEOUT, writer).await;
    }
    let _ = timeout(PEER_TIMEOUT, files::idle()).await;
    Ok(())
}

async fn open(orders: Orders, current: Current) -> Result<Engine, Failure> {
    let setup = Setup {
        directory: Directory::open(&orders.directory)?,
        name: orders.name,
        settings: orders.settings,
        cgroups: orders.cgroups,
    };
    files::reserve::keep_in(orders.directory);
    if setup.name.role() == Role::Server {
        // Before the recovery, while there is little memory to copy.
        keep_a_keeper(setup.directory.engine(&setup.name).join(SOCKET));
    }
    let listeners = current.clone();
    let engine = Engine::open(setup, move |record| {
        if let Some(control) = &*listeners.borrow() {
            control.outbox.report(&record);
        }
    });
    let engine = engine.await?;
    engine.binary.replace(orders.binary);
    if engine.serves() {
        // This also tells the keeper of a dead engine that its FIFOs are taken over.
        let _ = std::fs::remove_file(engine.home.path().join(SOCKET));
        let listener = UnixListener::bind(wire::socket_in(&engine.home.folder()));
        let listener = listener.map_err(|it| Failure::io(Stage::Queued, "cannot listen", it))?;
        spawn_local(accept(listener, engine.clone(), current));
    }
    Ok(engine)
}

fn keep_a_keeper(socket: PathBuf) {
    let socket = CString::new(socket.into_os_string().into_vec()).unwrap_or_default();
    let warn = |error: &io::Error| tracing::warn!("cannot start a keeper: {}", cause(error));
    let mut keeper = Keeper::start(&socket).inspect_err(warn);
    spawn_local(async move {
        loop {
            if let Ok(keeper) = keeper {
                keeper.ended().await;
            }
            tokio::time::sleep(KEEPER_PAUSE).await;
            keeper = Keeper::start(&socket);
        }
    });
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
                Ok(Greeting::Exec {
                    id,
                    spec,
                    name,
                    needs_all_input,
                }) => {
                    let order = exec::Order {
                        container: id,
                        spec: *spec,
                        name,
                        needs_all_input,
                    };
                    exec::serve(&engine, socket, order).await;
                }
                // An error means that the front has gone, or its client.
                Ok(Greeting::Run) => drop(super::run::serve(&engine, socket).await),
                Ok(Greeting::Namespaces { id }) => {
                    drop(super::neighbours::offer(&engine, socket, &id).await)
                }
                Err(_) => {}
            }
        });
    }
}

fn take_control(engine: &Engine, current: &Current, socket: UnixStream) {
    let (reader, writer) = socket.into_split();
    let outbox = Rc::new(Outbox::default());
    outbox.send(&Message::Hello(engine.hello()));
    let replies = watch::Sender::new(());
    let written = outbox.clone();
    let control = Control {
        reader: spawn_local(obey(
            engine.clone(),
            reader,
            outbox.clone(),
            replies.subscribe(),
        )),
        writer: spawn_local(async move { written.write_to(writer).await }),
        outbox,
        replies,
    };
    if let Some(earlier) = current.replace(Some(control)) {
        earlier.reader.abort();
        earlier.writer.abort();
        earlier.outbox.close();
    }
}

async fn obey(
    engine: Engine,
    socket: impl tokio::io::AsyncRead + Unpin,
    outbox: Rc<Outbox>,
    unanswered: watch::Receiver<()>,
) {
    let mut lines = BufReader::with_capacity(64 << 10, socket).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        let request = match serde_json::from_str::<Request>(&line) {
            Ok(request) => request,
            Err(error) => {
                let Ok(unknown) = serde_json::from_str::<Request<IgnoredAny>>(&line) else {
                    break;
                };
                let message = format!("an engine of an earlier release cannot do it: {error}");
                outbox.reply(unknown.number, Err(Reason::Invalid.because(message)), None);
                continue;
            }
        };
        let launched = match (&request.command, request.awaits) {
            (Command::Launch { id, .. } | Command::Create { id, .. }, Some(state)) => {
                outbox.hold_back_until(id.clone(), state);
                Some(id.clone())
            }
            _ => None,
        };
        let mut reply = engine.call_before(request.command, request.expires);
        if let Some(reply) = (&mut reply).now_or_never() {
            outbox.reply(request.number, reply, launched.as_ref());
            continue;
        }
        let outbox = outbox.clone();
        let unanswered = unanswered.clone();
        spawn_local(async move {
            outbox.reply(request.number, reply.await, launched.as_ref());
            drop(unanswered);
        });
    }
    if !engine.serves() {
        let grace = Some(Span(Duration::ZERO));
        let _ = engine.call(Command::Shutdown { grace }).await;
    }
}
