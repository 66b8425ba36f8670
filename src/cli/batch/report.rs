//! Prints statuses and progress, and keeps the score.

use std::{
    io::{self, IsTerminal},
    path::Path,
    process::ExitCode,
    sync::mpsc,
    thread,
    time::Duration,
};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use tokio::sync::oneshot;

use super::writer::{Format, Message, Writer};
use crate::{
    batch::Slot,
    cli::{Error, Result, error::warn, outcome},
    spec::{Outcome, Status, Stopper},
};

/// Each is also in its status; a file of the wrong kind would repeat it for every line.
const MOST_WARNINGS: u64 = 10;

pub struct Report {
    pub bar: ProgressBar,
    lines: mpsc::Sender<Message>,
    keeps_order: bool,
    failed: u64,
    invalid: u64,
    warnings: u64,
}

impl Report {
    /// The writer ends after the report is dropped, or at its first error. It has a thread, so
    /// that a reader who has stopped reading cannot keep a signal from being handled.
    pub fn start(
        quiet: bool,
        format: Format,
        directory: &Path,
    ) -> Result<(Self, oneshot::Receiver<Result>)> {
        let bar = progress_bar(quiet);
        let (lines, queue) = mpsc::channel();
        let writer = Writer::new(format, bar.clone(), directory);
        let report = Self {
            bar,
            lines,
            keeps_order: format.keep_order,
            failed: 0,
            invalid: 0,
            warnings: 0,
        };
        let (done, written) = oneshot::channel();
        let write = move || done.send(writer.run(&queue).map_err(Error::output));
        thread::Builder::new().spawn(write).map_err(Error::thread)?;
        Ok((report, written))
    }

    /// For each line as it is read.
    pub fn expect(&self, line: u64) {
        if self.keeps_order {
            let _ = self.lines.send(Message::Expected(line));
        }
    }

    pub fn failures(&self) -> u64 {
        self.failed
    }

    /// The job keeps its slot until its status is written, so that a slow reader holds the batch back
    /// instead of filling its memory.
    pub fn status(&mut self, line: u64, status: Box<Status>, slot: Option<Slot>) {
        self.failed += u64::from(!succeeded(&status));
        let _ = self.lines.send(Message::Result(line, status, slot));
        self.bar.inc(1);
        if self.failed > 0 && !self.bar.is_hidden() {
            self.bar.set_message(format!(", {} failed", self.failed));
        }
    }

    pub fn count_invalid(&mut self, message: &str) {
        self.invalid += 1;
        self.warn(message);
    }

    pub fn warn(&mut self, message: &str) {
        self.warnings += 1;
        match self.warnings {
            ..=MOST_WARNINGS => self.bar.suspend(|| warn(message)),
            next if next == MOST_WARNINGS + 1 => self.bar.suspend(|| warn("and more like these")),
            _ => {}
        }
    }

    pub fn finish(self, interrupted: bool) -> ExitCode {
        match (self.invalid, self.failed) {
            (0, 0) if !interrupted => ExitCode::SUCCESS,
            (0, _) => ExitCode::FAILURE,
            _ => outcome::OWN_FAILURE.into(),
        }
    }
}

/// A pod has no command, and being stopped is how it ends. Where one member of a family ends the
/// others, its own status tells how that went.
fn succeeded(status: &Status) -> bool {
    match status.outcome {
        Some(Outcome::Exited) => outcome::exit_code(status) == 0,
        Some(Outcome::Stopped) => {
            let is_planned = status.spec.pod || status.stopper() != Some(Stopper::Client);
            is_planned && status.error.is_none()
        }
        _ => false,
    }
}

fn progress_bar(quiet: bool) -> ProgressBar {
    if quiet || !io::stderr().is_terminal() {
        return ProgressBar::hidden();
    }
    let template = "{wide_bar} {human_pos}/{human_len} done{msg}, {elapsed}";
    let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
    let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr_with_hz(5));
    let ticking = bar.downgrade();
    tokio::task::spawn_local(async move {
        while ticking.upgrade().inspect(ProgressBar::tick).is_some() {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    });
    bar.with_style(style).with_finish(ProgressFinish::Abandon)
}
