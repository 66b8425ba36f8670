//! Logs and attach. Both read the files that the engines write, so a client that stops reading holds
//! up neither the container nor another client.

use std::{future::pending, io, ops::RangeInclusive, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::sleep,
};

use super::runs::RUNS_KEPT;
use crate::{
    api::docker::{
        Docker, Error, Result,
        http::{self, Call, DetachKeys, Input, Output, Typed},
        records::Phase,
        registry::{Container, Held},
    },
    output::{Chunk, Stream, Transcript},
    spec::{OpenStdin, Timestamp},
};

/// A follower polls, and slows down while nothing comes.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// The output of some runs of a container.
struct Reader<'a> {
    docker: &'a Docker,
    it: &'a Container,
    runs: RangeInclusive<u32>,
    current: Option<Transcript>,
    /// Set to wait for the last run's end. It tells of input, which output is likely to follow.
    follow: Option<&'a Notify>,
    /// Keeps a removal waiting.
    _reading: watch::Receiver<()>,
}

impl<'a> Reader<'a> {
    /// All that is kept, up to the run `last`.
    fn new(docker: &'a Docker, it: &'a Container, last: u32, follow: Option<&'a Notify>) -> Self {
        Self {
            docker,
            it,
            runs: last.saturating_sub(RUNS_KEPT) + 1..=last,
            current: None,
            follow,
            _reading: it.readers.subscribe(),
        }
    }

    fn open(&self, run: u32, is_live: bool) -> Transcript {
        let folder = self.docker.core.directory().container(&self.it.run_id(run));
        match is_live || self.it.definition().spec.log_rotate.is_some() {
            true => Transcript::new(&folder),
            false => Transcript::of_final_files(&folder),
        }
    }

    async fn next(&mut self) -> io::Result<Option<Chunk>> {
        let (mut pause, mut states) = (FIRST_PAUSE, self.it.state.subscribe());
        while !self.runs.is_empty() {
            let run = *self.runs.start();
            // Asked first, so that the last look comes after the last write.
            let is_live = states.borrow_and_update().is_in(run);
            let transcript = match self.current {
                Some(ref mut transcript) => transcript,
                None => self.current.insert(self.open(run, is_live)),
            };
            match (
                transcript.next(!is_live).await?,
                self.follow.filter(|_| is_live),
            ) {
                (Some(chunk), _) => return Ok(Some(chunk)),
                (None, None) => (self.current, _) = (None, self.runs.next()),
                (None, Some(typed)) => {
                    pause = tokio::select! {
                        () = sleep(pause) => (pause * 2).min(LONGEST_PAUSE),
                        () = typed.notified() => FIRST_PAUSE,
                        _ = states.changed() => FIRST_PAUSE,
                    }
                }
            }
        }
        Ok(None)
    }
}

/// Which lines a client wants, and in what form.
#[derive(Clone, Default)]
struct Lines {
    streams: [bool; 2],
    since: Option<Timestamp>,
    until: Option<Timestamp>,
    timestamps: bool,
    tty: bool,
    /// So many are yet to be left out.
    skip: u64,
    count: u64,
    /// For each stream that is in the middle of a line: whether that line is shown.
    open: [Option<bool>; 2],
}

impl Lines {
    fn render(&mut self, chunk: &Chunk) -> Vec<u8> {
        let (stream, mut frames) = (usize::from(chunk.stream == Stream::Stderr), Vec::new());
        let is_wanted = self.streams[stream]
            && self.since <= Some(chunk.time)
            && self.until.is_none_or(|until| chunk.time <= until);
        for piece in chunk
            .bytes
            .split_inclusive(|byte| *byte == b'\n')
            .filter(|_| is_wanted)
        {
            let begins = self.open[stream].is_none();
            self.count += u64::from(begins);
            let is_shown = self.open[stream].unwrap_or(self.count > self.skip);
            self.open[stream] = (!piece.ends_with(b"\n")).then_some(is_shown);
            if is_shown {
                let time = (begins && self.timestamps).then(|| http::time(Some(chunk.time)) + " ");
                http::frame(
                    &mut frames,
                    self.tty,
                    chunk.stream,
                    &[time.unwrap_or_default().as_bytes(), piece],
                );
            }
        }
        frames
    }
}

pub fn logs(call: Call, it: Held) -> Result {
    if it.definition().hides_logs {
        return Err(Error::new(
            hyper::StatusCode::NOT_IMPLEMENTED,
            "configured logging driver does not support reading",
        ));
    }
    let streams = [call.flag("stdout"), call.flag("stderr")];
    if streams == [false; 2] {
        return Err(Error::invalid(
            "Bad parameters: you must choose at least one stream",
        ));
    }
    let (since, until, tty) = (
        call.moment("since")?,
        call.moment("until")?,
        it.definition().spec.tty,
    );
    let mut lines = Lines {
        streams,
        since,
        until,
        timestamps: call.flag("timestamps"),
        tty,
        ..Lines::default()
    };
    // As in Docker, anything but a count means all.
    let (tail, follow) = (
        call.parsed::<u64>("tail").unwrap_or(None),
        call.flag("follow"),
    );
    let (docker, last) = (call.docker, it.progress().run);
    Ok(http::stream(
        http::content_type(tty, call.version),
        async move |output| -> Option<()> {
            if let Some(tail) = tail {
                let (mut reader, mut counter) = (
                    Reader::new(&docker, &it, last, None),
                    Lines {
                        skip: u64::MAX,
                        ..lines.clone()
                    },
                );
                while let Some(chunk) = reader.next().await.ok()? {
                    counter.render(&chunk);
                }
                lines.skip = counter.count.saturating_sub(tail);
            }
            let never = Notify::new();
            let mut reader = Reader::new(&docker, &it, last, follow.then_some(&never));
            let is_over = || async {
                let Some(until) = until else {
                    return pending().await;
                };
                sleep(until.since(Timestamp::now())).await
            };
            loop {
                let chunk = tokio::select! {
                    chunk = reader.next() => chunk.ok()??,
                    () = is_over(), if reader.follow.is_some() => {
                        reader.follow = None;
                        continue;
                    }
                };
                if let frames = lines.render(&chunk)
                    && !frames.is_empty()
                {
                    output.send(frames).await.ok()?;
                }
            }
        },
    ))
}

/// Returns if the client detaches.
async fn feed(docker: &Docker, it: &Container, mut input: Input, typed: &Notify) {
    let spec = &it.definition().spec;
    loop {
        let command = match input.next().await {
            Typed::Detach => return docker.announce(it, "detach"),
            Typed::Bytes(bytes) => Some(bytes),
            Typed::End if spec.open_stdin == Some(OpenStdin::Once) && !spec.tty => None,
            Typed::End => return pending().await,
        };
        let is_last = command.is_none();
        it.until(|state| !state.progress.is_starting).await;
        // What a command no longer reads is dropped.
        if let Ok(id) = it.running() {
            let _ = docker
                .core
                .write_input(&id, &command.unwrap_or_default())
                .await;
        }
        typed.notify_one();
        if is_last {
            return pending().await;
        }
    }
}

pub fn attach(call: Call, it: Held) -> Result {
    let (docker, spec, now) = (
        call.docker.clone(),
        &it.definition().spec,
        it.state.borrow().clone(),
    );
    if docker.status(&it).is_some_and(|status| status.paused) {
        return Err(Error::conflict(format_args!(
            "container {} is paused, unpause the container before attach",
            it.id
        )));
    }
    if now.progress.phase == Phase::Restarting {
        it.running()?;
    }
    let (streams, with_logs, follows, tty) = (
        [call.flag("stdout"), call.flag("stderr")],
        call.flag("logs"),
        call.flag("stream"),
        spec.tty,
    );
    let (feeds, keys) = (
        call.flag("stdin") && spec.open_stdin.is_some(),
        call.parsed::<DetachKeys>("detachKeys")?.unwrap_or_default(),
    );
    // A client that asks for the logs of a container that has exited is not waiting for its next run.
    let awaits_start = follows
        && !now.is_in(now.progress.run)
        && !(with_logs && now.progress.phase == Phase::Exited);
    let run = now.progress.run + u32::from(awaits_start);
    let folder = docker.core.directory().container(&it.run_id(run));
    let from_now = (!with_logs && !awaits_start)
        .then(|| Transcript::from_end(&folder))
        .transpose()?;
    docker.announce(&it, "attach");
    Ok(call.hijack(tty, async move |mut input: Input, output: Output| {
        let typed = Notify::new();
        let attached = async {
            it.until(|state| state.progress.run >= run || state.ends > now.ends).await;
            let mut reader = Reader::new(&docker, &it, run, follows.then_some(&typed));
            if !with_logs {
                (reader.runs, reader.current) = (run..=run, from_now);
            }
            let copy = async {
                while let Ok(Some(Chunk { stream, bytes, .. })) = reader.next().await {
                    let mut frame = Vec::new();
                    http::frame(&mut frame, tty, stream, &[&bytes]);
                    if streams[usize::from(stream == Stream::Stderr)] && output.send(frame).await.is_err() {
                        return;
                    }
                }
            };
            if tty {
                input.detach_on(keys);
            }
            tokio::select! {
                () = copy => {}
                () = feed(&docker, &it, input, &typed), if feeds => {}
            }
        };
        tokio::pin!(attached);
        tokio::select! {
            () = &mut attached => {}
            // Input that the client has left behind, and its end, are still passed on.
            () = output.gone() => drop(tokio::time::timeout(Duration::from_secs(1), attached).await),
        }
    }))
}
