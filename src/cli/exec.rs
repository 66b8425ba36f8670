//! `sortie exec`: a further command in a running container.

use std::{future::pending, io, os::fd::BorrowedFd, path::PathBuf, process::ExitCode};

use bytes::Bytes;
use clap::Args;
use http_body_util::Full;
use hyper::{Request, header};
use hyper_util::rt::TokioIo;
use rustix::{event::PollFlags, stdio};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::{Notify, mpsc},
};

use super::{
    Error, Global, Result,
    client::http::{Retry, Server, Trouble},
    error::warn,
    flags::EnvFlags,
    outcome,
    signals::Signals,
    terminal::{self, Raw},
};
use crate::{
    engine::exec::{CHUNK_BYTES, Control, EXEC_ID, Ending, Frame, UPGRADE},
    ring::{self, Fd},
    spec::{ExecSpec, Id, Signal, Span},
};

const EXAMPLES: &str = "\
Examples:
  sortie exec web cat /etc/hosts
  sortie exec -it web sh
  sortie exec -d --timeout 1h web ./reindex
  sortie exec -i -u nobody db psql";
const FORWARDED: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Exec {
    /// Pass standard input to the command
    #[arg(short, long)]
    interactive: bool,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// Return as soon as the command runs; it has no input, and its output is dropped
    #[arg(short, long, conflicts_with_all = ["interactive", "tty"])]
    detach: bool,
    /// Kill the command after this long, with all that it has started, and exit 124
    #[arg(long, value_name = "TIME")]
    timeout: Option<Span>,
    #[command(flatten)]
    env: EnvFlags,
    /// The working directory [default: the container's]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Who runs the command [default: the container's user]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Give the command all capabilities
    #[arg(long)]
    privileged: bool,
    /// A running container
    id: Id,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Exec {
    pub fn run(self, global: &Global) -> Result<ExitCode> {
        let spec = ExecSpec {
            command: self.command,
            env: self.env.into_variables()?,
            cwd: self.workdir,
            user: self.user,
            tty: self.tty,
            terminal_size: terminal::size().filter(|_| self.tty),
            stdin: None,
            timeout: self.timeout,
            detach: self.detach,
            privileged: self.privileged,
        };
        spec.validate()?;
        let server = Server::new(global.path()?);
        let ending = ring::block_on(async {
            let (exec, connection) = connect(&server, &self.id, &spec).await?;
            let raw = (self.tty && self.interactive).then(Raw::enter);
            let ending = converse(connection, self.interactive, self.tty).await?;
            drop(raw);
            if let Some(ending) = ending {
                return Ok(ending);
            }
            warn("lost the server; the command runs on, and its output is dropped from here");
            Result::<Ending>::Ok(server.get(&format!("/v1/execs/{exec}?wait=true")).await?)
        })??;
        if let Some(limit) = self.timeout.filter(|_| ending.timed_out) {
            warn(format_args!(
                "{}: the command was killed at its time limit of {limit}",
                self.id
            ));
            return Ok(outcome::TIME_LIMIT.into());
        }
        if self.detach && ending.error.is_none() {
            return Ok(ExitCode::SUCCESS);
        }
        Ok(ExitCode::from(conclude(&self.id, &ending)))
    }
}

fn conclude(id: &Id, ending: &Ending) -> u8 {
    if let Some(error) = &ending.error {
        warn(format_args!("{id}: {error}"));
        return outcome::start_failure_code(error);
    }
    if ending.out_of_memory {
        warn(format_args!(
            "{id}: the command was killed for memory (raise the container's limit)"
        ));
    }
    let code = ending
        .exit_code
        .or(ending.signal.map(|signal| 128 + signal));
    code.map_or(outcome::OWN_FAILURE, |code| code as u8)
}

/// Gives the id of the exec, and its connection. It tries again only after a refusal, when the command is known not to have run.
async fn connect(
    server: &Server,
    id: &Id,
    spec: &ExecSpec,
) -> Result<(String, impl AsyncRead + AsyncWrite + use<>)> {
    let body = Bytes::from(serde_json::to_vec(spec).map_err(|error| error.to_string())?);
    let mut retry = Retry::default();
    let response = loop {
        let request = Request::post(format!("/v1/containers/{id}/exec"))
            .header(header::CONNECTION, "upgrade")
            .header(header::UPGRADE, UPGRADE)
            .body(Full::new(body.clone()));
        match server.send(request.map_err(|it| it.to_string())?).await {
            Err(refused @ Trouble::Refused(_)) => retry.after(server, refused).await?,
            response => break response?,
        }
    };
    let exec = response
        .headers()
        .get(EXEC_ID)
        .and_then(|id| id.to_str().ok());
    let exec = exec.unwrap_or_default().to_owned();
    let upgraded = hyper::upgrade::on(response).await;
    Ok((exec, TokioIo::new(upgraded.map_err(Trouble::from)?)))
}

/// `None` if the connection breaks before the end.
async fn converse(
    connection: impl AsyncRead + AsyncWrite,
    interactive: bool,
    tty: bool,
) -> Result<Option<Ending>> {
    let (reader, mut writer) = tokio::io::split(connection);
    let (queue, mut queued) = mpsc::unbounded_channel::<Frame>();
    let send = |frame| drop(queue.send(frame));
    let (taken, signals) = (Notify::new(), Signals::catch(&FORWARDED)?);
    let write = async {
        while let Some(frame) = queued.recv().await {
            // The reader tells whether the command has ended or the server has gone.
            let _ = frame.write(&mut writer).await;
        }
    };
    let input = async {
        match (interactive, tty) {
            (true, _) => pass_input(&send, &taken).await,
            (false, false) => send(Frame::Stdin(Bytes::new())),
            (false, true) => {}
        }
    };
    let resize = async |size| send(Frame::Control(Control::Resize(size)));
    let outgoing = async {
        tokio::join!(
            write,
            input,
            pass_signals(signals, &send),
            terminal::follow_size(resize)
        );
        pending().await
    };
    tokio::select! {
        biased;
        never = outgoing => never,
        ending = print(reader, &taken) => ending,
    }
}

fn stream(fd: BorrowedFd) -> io::Result<Fd> {
    Ok(fd.try_clone_to_owned()?.into())
}

async fn print(mut reader: impl AsyncRead + Unpin, taken: &Notify) -> Result<Option<Ending>> {
    let stdout = stream(stdio::stdout()).map_err(Error::output)?;
    let stderr = stream(stdio::stderr()).map_err(Error::output)?;
    while let Ok(frame) = Frame::read(&mut reader).await {
        match frame {
            Frame::Stdout(bytes) => stdout.write_all(bytes).await.map_err(Error::output)?,
            Frame::Stderr(bytes) => stderr.write_all(bytes).await.map_err(Error::output)?,
            Frame::Control(Control::Taken) => taken.notify_one(),
            Frame::Control(Control::Ended(ending)) => return Ok(Some(ending)),
            _ => {}
        }
    }
    Ok(None)
}

async fn pass_input(send: &impl Fn(Frame), taken: &Notify) {
    let stdin = stream(stdio::stdin());
    // It waits in a poll, not a read, so that keys typed after the end are left for the shell.
    let next = async || {
        let stdin = stdin.as_ref().ok()?;
        stdin.poll(PollFlags::IN).await.ok()?;
        stdin.read(CHUNK_BYTES).await.ok()
    };
    while let Some(bytes) = next().await.filter(|bytes| !bytes.is_empty()) {
        send(Frame::Stdin(bytes));
        taken.notified().await;
    }
    send(Frame::Stdin(Bytes::new()));
}

/// A second Ctrl-C kills the command.
async fn pass_signals(mut signals: Signals, send: &impl Fn(Frame)) {
    let mut interrupted = false;
    loop {
        let mut signal = signals.next().await;
        if signal.number() == libc::SIGINT && std::mem::replace(&mut interrupted, true) {
            signal = Signal::KILL;
        }
        send(Frame::Control(Control::Signal { signal }));
    }
}
