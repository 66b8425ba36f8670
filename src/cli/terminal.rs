//! The caller's terminal, for a command that has a terminal in a container.

use std::{future::pending, os::fd::OwnedFd};

use rustix::{
    stdio::{stderr, stdin, stdout},
    termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr},
};
use tokio::signal::unix::{SignalKind, signal};

use crate::{engine::exec::resize, spec::blueprint::TerminalSize};

/// That of the first standard stream that is a terminal.
pub fn size() -> Option<TerminalSize> {
    let size = ([stdout(), stdin(), stderr()].into_iter()).find_map(|it| tcgetwinsize(it).ok())?;
    Some(TerminalSize {
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

/// Calls `changed` whenever the size may have changed, and once at first. It never returns.
pub async fn follow_size(mut changed: impl AsyncFnMut(TerminalSize)) {
    let mut resized = signal(SignalKind::window_change()).ok();
    while let Some(resized) = &mut resized {
        if let Some(size) = size() {
            changed(size).await;
        }
        resized.recv().await;
    }
    pending().await
}

/// While it lives, keys such as Ctrl-C pass through the caller's terminal as they are.
pub struct Raw(Termios);

impl Raw {
    /// `None` if stdin is no terminal.
    pub fn enter() -> Option<Self> {
        let before = tcgetattr(stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).ok()?;
        Some(Self(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

/// Passes keys and sizes on to a container's terminal, until it is dropped.
pub async fn attend(master: OwnedFd) {
    let _raw = Raw::enter();
    follow_size(async |size| resize(&master, size)).await
}
