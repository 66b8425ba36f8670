//! Stays with a process until it ends: passes signals on, and serves its terminal.

use std::{
    future::pending,
    io::{self, Write},
    os::fd::OwnedFd,
    time::Duration,
};

use rustix::{
    event::PollFlags,
    stdio::{stdin, stdout},
    termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize},
};

use super::{Result, cannot, refuse, streams::Streams};
use crate::{
    ring::Fd,
    spawn::{Abort, Child, Signals},
    spec::blueprint::TerminalSize,
};

const CHUNK_BYTES: usize = 16 << 10;
const LEEWAY: Duration = Duration::from_millis(250);

pub const ENDING_SIGNALS: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

/// Gives up on `work` at a signal that would have ended this process, once it has had a moment to
/// kill the child that it is starting. If the command has begun by then, the signal is kept for it.
pub async fn unless_interrupted<T>(
    work: impl Future<Output = Result<T>>,
    abort: &Abort,
    signals: &Signals,
) -> Result<T> {
    let mut work = std::pin::pin!(work);
    let signal = loop {
        tokio::select! {
            biased;
            result = &mut work => return result,
            signal = signals.next() => if ENDING_SIGNALS.contains(&signal.number()) {
                break signal;
            },
        }
    };
    abort.withdraw();
    match tokio::time::timeout(LEEWAY, &mut work).await {
        Ok(Ok(begun)) => {
            let again = rustix::process::Signal::from_named_raw(signal.number());
            again.map(|it| rustix::process::kill_process(rustix::process::getpid(), it));
            return Ok(begun);
        }
        Ok(Err(_)) => {}
        Err(_) => {
            abort.abort();
            let _ = tokio::time::timeout(LEEWAY, work).await;
        }
    }
    refuse(format!("interrupted by SIG{signal}"))
}

/// Of the terminal that this process was started on.
pub fn own_size() -> Option<TerminalSize> {
    let size = tcgetwinsize(stdin())
        .or_else(|_| tcgetwinsize(stdout()))
        .ok()?;
    Some(TerminalSize {
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

/// Gives the exit code that a shell would.
pub async fn attend(child: &Child, streams: &Streams, signals: &Signals) -> Result<u8> {
    let terminal = streams.terminal()?.map(Terminal::new).transpose();
    let terminal = terminal.map_err(cannot("set up the terminal"))?;
    let forward = async {
        loop {
            let signal = signals.next().await;
            match (signal.number(), &terminal) {
                (libc::SIGWINCH, Some(terminal)) => terminal.resize(),
                (libc::SIGCHLD | libc::SIGPIPE, _) => {}
                _ => drop(child.signal(signal)),
            }
        }
    };
    let typing = async {
        if let Some(terminal) = &terminal {
            let _ = terminal.copy_input().await;
        }
        pending().await
    };
    let ending = async {
        if let Some(terminal) = &terminal {
            let _ = terminal.copy_output(child).await;
        }
        child.wait().await
    };
    let exit = tokio::select! {
        exit = ending => exit.map_err(cannot("wait for the process"))?,
        never = forward => never,
        never = typing => never,
    };
    Ok(exit.shell_code() as u8)
}

struct Terminal {
    /// It never blocks.
    master: Fd,
    /// Of stdin, which is raw meanwhile if it is a terminal.
    settings: Option<Termios>,
}

impl Terminal {
    fn new(master: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&master, true)?;
        let settings = tcgetattr(stdin()).ok();
        if let Some(mut raw) = settings.clone() {
            raw.make_raw();
            tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        }
        Ok(Self {
            master: master.into(),
            settings,
        })
    }

    fn resize(&self) {
        if let Ok(size) = tcgetwinsize(stdin()).or_else(|_| tcgetwinsize(stdout())) {
            let _ = tcsetwinsize(&self.master, size);
        }
    }

    async fn copy_input(&self) -> io::Result<()> {
        let input = Fd::from(stdin().try_clone_to_owned()?);
        loop {
            input.poll(PollFlags::IN).await?;
            match input.read(CHUNK_BYTES).await? {
                // Ctrl-D, or a shell with no more input would wait for good.
                chunk if chunk.is_empty() => return self.master.write_all("\x04".into()).await,
                chunk => self.master.write_all(chunk).await?,
            }
            tokio::task::yield_now().await;
        }
    }

    /// What nobody reads any more is dropped, so that the process is not held up.
    async fn copy_output(&self, child: &Child) -> io::Result<()> {
        let mut output = child.output(&self.master);
        while let Some(chunk) = output.next().await? {
            let _ = io::stdout()
                .write_all(&chunk)
                .and_then(|()| io::stdout().flush());
        }
        Ok(())
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if let Some(settings) = &self.settings {
            let _ = tcsetattr(stdin(), OptionalActions::Drain, settings);
        }
    }
}
