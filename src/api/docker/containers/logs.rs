//! Logs and attach. Both read the files that the engines write, so a client that stops reading holds
//! up neither the container nor another client.

use std::{future::pending, sync::Arc, time::Duration};

use hyper::StatusCode;
use tokio::time::{sleep, timeout};

use crate::{
    api::docker::{
        Error, Result,
        details::Details,
        http::{self, Call, DetachKeys, Input, Output, Typed},
    },
    output::{Chunk, Stream, Transcript},
    service::{
        Service,
        logs::LogReader,
        workload::{Phase, State, Workload},
    },
    spec::{OpenStdin, Span, Stage, Timestamp},
};

/// How long input that a client has left behind, and its end, are still passed on.
const LAST_INPUT: Duration = Duration::from_secs(1);

/// Turns chunks into frames.
#[derive(Default)]
struct Framing {
    tty: bool,
    /// Each line gets a frame of its own, as in Docker's logs.
    by_line: bool,
    timestamps: bool,
    until: Option<Timestamp>,
    /// For each stream: its last chunk has ended within a line.
    is_in_line: [bool; 2],
}

impl Framing {
    fn add(&mut self, frames: &mut Vec<u8>, chunk: &Chunk) {
        let is_in_line = &mut self.is_in_line[chunk.stream as usize];
        for piece in chunk
            .bytes
            .split_inclusive(|byte| self.by_line && *byte == b'\n')
        {
            let time =
                (self.timestamps && !*is_in_line).then(|| http::time(Some(chunk.time)) + " ");
            let parts = [time.as_deref().unwrap_or_default().as_bytes(), piece];
            http::frame(frames, self.tty, chunk.stream, &parts);
            *is_in_line = !piece.ends_with(b"\n");
        }
    }

    /// Returns at the end of the logs, or when the client has gone.
    async fn copy(mut self, mut reader: LogReader, output: &Output) {
        let left = self
            .until
            .map_or(Span::MAX, |until| until.since(Timestamp::now()));
        let mut time_up = std::pin::pin!(sleep(left));
        loop {
            let follows = reader.follows;
            let read = tokio::select! {
                biased;
                () = &mut time_up, if follows && self.until.is_some() => {
                    reader.follows = false;
                    continue;
                }
                read = reader.next() => read,
            };
            let chunks = match read {
                Ok(chunks) => chunks,
                Err(error) => return output.fail(self.tty, error.into()).await,
            };
            let until = self.until;
            let mut frames = Vec::new();
            for chunk in chunks
                .iter()
                .filter(|chunk| until.is_none_or(|until| chunk.time <= until))
            {
                self.add(&mut frames, chunk);
            }
            if frames.is_empty() || output.send(frames).await.is_err() {
                return;
            }
        }
    }
}

pub async fn logs(call: Call, container: Arc<Workload>) -> Result {
    let definition = container.definition();
    if Details::of(&definition).hides_logs {
        let message = "configured logging driver does not support reading";
        return Err(Error::new(StatusCode::NOT_IMPLEMENTED, message));
    }
    let streams = [call.flag("stdout"), call.flag("stderr")];
    if streams == [false; 2] {
        return Err(Error::invalid(
            "Bad parameters: you must choose at least one stream",
        ));
    }
    let framing = Framing {
        tty: definition.spec.tty,
        by_line: true,
        timestamps: call.flag("timestamps"),
        until: call.moment("until")?,
        ..Framing::default()
    };
    let transcript = Transcript::new(&definition.spec, streams, call.moment("since")?);
    let attempts = container.logged_attempts()?;
    let mut reader = LogReader::new(&call.service, attempts, &transcript, call.flag("follow"));
    if !container.state().progress.is_live() {
        reader.mark_ended();
    } else if reader.follows {
        container.await_brief_start().await;
    }
    // As in Docker, anything but a count means all.
    if let Ok(Some(lines)) = call.parsed("tail") {
        let earlier = reader.skip_to_last(lines).await?;
        reader.drop_parts(earlier);
    }
    let content_type = http::content_type(framing.tty, call.version);
    Ok(http::stream(content_type, async move |output| {
        let tty = framing.tty;
        framing.copy(reader, &output).await;
        // Docker's API has no word for a gap in a log.
        let error = container.state().progress.error;
        if let Some(gap) = error.filter(|error| error.stage == Stage::Output && streams[1]) {
            let line = format!("sortie: {}\n", gap.message);
            let mut frame = Vec::new();
            http::frame(&mut frame, tty, Stream::Stderr, &[line.as_bytes()]);
            let _ = output.send(frame).await;
        }
    }))
}

/// Returns if the client detaches.
async fn feed(service: &Service, container: &Workload, mut input: Input) {
    let spec = &container.definition().spec;
    loop {
        let bytes = match input.next().await {
            Typed::Detach => return container.notice("detach"),
            Typed::Bytes(bytes) => bytes,
            Typed::End if spec.open_stdin == Some(OpenStdin::Once) && !spec.tty => {
                Default::default()
            }
            Typed::End => return pending().await,
        };
        // What a command no longer reads is dropped.
        if let Ok(attempt) = container.running() {
            let _ = service.write_input(&attempt, &bytes).await;
        }
        if bytes.is_empty() {
            return pending().await;
        }
    }
}

pub async fn attach(call: Call, container: Arc<Workload>) -> Result {
    let service = call.service.clone();
    let before = container.snapshot();
    let definition = before.definition.clone();
    let progress = &before.state.progress;
    if before.is_paused() {
        let id = &container.id;
        let message = format_args!("container {id} is paused, unpause the container before attach");
        return Err(Error::conflict(message));
    }
    if progress.phase == Phase::Restarting {
        container.running()?;
    }
    let tty = definition.spec.tty;
    let with_logs = call.flag("logs");
    let follows = call.flag("stream");
    let is_raw = tty || call.is_websocket();
    // Before API 1.42 a WebSocket has all three streams.
    let wants = |stream| call.flag(stream) || call.is_websocket() && call.version < 42;
    let feeds = wants("stdin") && definition.spec.open_stdin.is_some();
    let keys: DetachKeys = call.parsed("detachKeys")?.unwrap_or_default();
    let streams = [wants("stdout"), wants("stderr")];
    let transcript = Transcript::new(&definition.spec, streams, None);
    // A client that asks for the logs of a container that has exited is not waiting for its next start.
    let is_done = with_logs && progress.phase == Phase::Exited && !progress.is_starting;
    let awaits_start = follows && progress.phase != Phase::Running && !is_done;
    let mut present = None;
    if !awaits_start {
        let reader = present.insert(LogReader::new(
            &service,
            container.logged_attempts()?,
            &transcript,
            follows,
        ));
        if !with_logs {
            reader.skip_to_end().await?;
        }
    }
    container.notice("attach");
    let ends = before.state.ends;
    Ok(
        call.hijack(tty, feeds, async move |mut input: Input, output: Output| {
            let attached = async {
                let reader = match present {
                    Some(reader) => reader,
                    None => {
                        let has_begun = |state: &State| {
                            state.progress.phase == Phase::Running || state.ends > ends
                        };
                        let progress = container.until(has_begun).await.progress;
                        // This task runs before a removal that follows the end gets to the logs.
                        let mut attempts =
                            Vec::from_iter(definition.kept_attempts(progress.attempt));
                        if !with_logs {
                            let is_new = progress.started != before.state.progress.started;
                            attempts = Vec::from_iter(attempts.pop().filter(|_| is_new));
                        }
                        LogReader::new(&service, attempts, &transcript, true)
                    }
                };
                if tty {
                    input.detach_on(keys);
                }
                let framing = Framing {
                    tty: is_raw,
                    ..Framing::default()
                };
                tokio::select! {
                    () = framing.copy(reader, &output) => {}
                    () = feed(&service, &container, input), if feeds => {}
                }
            };
            tokio::pin!(attached);
            tokio::select! {
                () = &mut attached => {}
                () = output.gone() => drop(timeout(LAST_INPUT, attached).await),
            }
        }),
    )
}
