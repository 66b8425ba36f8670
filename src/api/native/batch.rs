//! Specs in and final statuses out, both as JSON Lines and both streamed.

use std::{convert::Infallible, num::NonZeroU16, sync::Arc, time::Duration};

use axum::{body::Body, extract::State, response::Response};
use bytes::Bytes;
use futures_util::stream::unfold;
use serde::Deserialize;
use tokio::{
    sync::{OwnedRwLockReadGuard, RwLock},
    task::JoinSet,
    time::sleep,
};

use super::{extract::Params, reply, streams::error_line};
use crate::{
    api::body::next_piece,
    batch::{Job, LOOKAHEAD_BYTES, Schedule, Slot},
    engine::protocol::Command,
    service::{ApiError, Code, Permit, Service, launch::Mode, view::to_json},
    spec::{self, Failure, Id, Spec, Stage, Status, text::Splitter},
};

const DEFAULT_JOBS: usize = 64;
const RETRY: Duration = Duration::from_millis(100);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    jobs: Option<NonZeroU16>,
}

struct Batch {
    service: Arc<Service>,
    /// None after its end.
    body: Option<Body>,
    lines: Splitter,
    schedule: Schedule,
    /// Dropping these abandons only the waits.
    running: JoinSet<Finished>,
    /// The text of the lines that wait or run, which bounds the memory of their specs.
    open_bytes: usize,
    /// Shared by the lines that are not yet recorded, so that a child can wait for its parent's.
    unrecorded: Arc<RwLock<()>>,
    /// For the line that is being read.
    _memory: Permit,
}

/// What came of a line.
struct Finished {
    answer: Bytes,
    line_bytes: usize,
    /// Under which the schedule knows it. A line that repeats a live id has a slot instead.
    id: Option<Id>,
    _slot: Option<Slot>,
}

pub async fn run(
    State(service): State<Arc<Service>>,
    Params(options): Params<Options>,
    body: Body,
) -> Result<Response, ApiError> {
    let mut batch = Batch {
        _memory: service.admission.reserve_body(Spec::MAX_BYTES as u32)?,
        service,

        body: Some(body),
        lines: Splitter::new(Spec::MAX_BYTES),
        schedule: Schedule::new(options.jobs.map_or(DEFAULT_JOBS, |jobs| jobs.get().into())),
        running: JoinSet::new(),
        open_bytes: 0,
        unrecorded: Arc::default(),
    };
    // A client that expects `100 Continue` gets it only if the body is asked for before the answer.
    read_more(&mut batch.body, &mut batch.lines).await?;
    let answers = unfold(batch, async |mut batch| {
        let answer = batch.next().await.transpose()?.unwrap_or_else(error_line);
        Some((Ok::<_, Infallible>(answer), batch))
    });
    Ok(reply::typed(reply::JSON_LINES, Body::from_stream(answers)))
}

async fn read_more(body: &mut Option<Body>, lines: &mut Splitter) -> Result<(), ApiError> {
    let Some(source) = body else { return Ok(()) };
    match next_piece(source).await {
        Ok(Some(piece)) => lines.push(&piece),
        Ok(None) => {
            *body = None;
            lines.end();
        }
        Err(error) => {
            *body = None;
            return Err(error);
        }
    }
    Ok(())
}

impl Batch {
    fn has_room(&self) -> bool {
        self.schedule.has_room() && self.open_bytes < LOOKAHEAD_BYTES
    }

    async fn next(&mut self) -> Result<Option<Bytes>, ApiError> {
        loop {
            while self.has_room()
                && let Some(line) = self.lines.next_line()
            {
                let job = Job::new(line, true, |text| spec::from_json(text.as_bytes()));
                self.open_bytes += job.bytes;
                self.schedule.push(job);
            }
            let wants_more = self.has_room() && self.body.is_some();
            tokio::select! {
                biased;
                Some((job, slot)) = self.schedule.next() => self.start(job, slot).await,
                Some(finished) = self.running.join_next() => {
                    let finished = finished.map_err(|error| Code::Internal.because(error.to_string()))?;
                    self.open_bytes -= finished.line_bytes;
                    finished.id.and_then(|id| self.schedule.ended(&id));
                    return Ok(Some(finished.answer));
                }
                read = read_more(&mut self.body, &mut self.lines), if wants_more => read?,
                else => return Ok(None),
            }
        }
    }

    async fn start(&mut self, job: Job, mut slot: Option<Slot>) {
        // A pod has no slot, so only this wait keeps many from being launched at once.
        if job.spec.parent.is_some() || job.spec.pod {
            drop(self.unrecorded.write().await);
        }
        let is_repeat = self.schedule.is_live(&job.id);
        let dependent = self
            .schedule
            .dependent_parent(&job.spec)
            .filter(|_| !is_repeat);
        let id = (!is_repeat).then(|| job.id.clone());
        if let Some(id) = &id {
            self.schedule
                .started(job.line, id.clone(), &job.spec, slot.take());
        }
        let unrecorded = self.unrecorded.clone().read_owned().await;
        let service = self.service.clone();
        self.running.spawn(async move {
            let line_bytes = job.bytes;
            let last_field = format!(",\"line\":{}}}\n", job.line);
            let json = run_line(&service, job, dependent, unrecorded)
                .await
                .unwrap_or_else(error_line);
            let open = json.trim_ascii_end().strip_suffix(b"}").unwrap_or_default();
            let answer = [open, last_field.as_bytes()].concat().into();
            Finished {
                answer,
                line_bytes,
                id,
                _slot: slot,
            }
        });
    }
}

/// Gives the line's status. `dependent` is stopped if the line does not run. An error means that the
/// container was recorded, and its result cannot be had.
async fn run_line(
    service: &Arc<Service>,
    mut job: Job,
    dependent: Option<Id>,
    unrecorded: OwnedRwLockReadGuard<()>,
) -> Result<Bytes, ApiError> {
    Arc::make_mut(&mut job.spec).id = Some(job.id.clone());
    // The lines of a pod wait until those before them are recorded.
    let is_alone = !job.spec.pod && job.spec.parent.is_none();
    let mode = Mode::start(is_alone.then_some(spec::State::Finished));
    let mut found = loop {
        let launched = match job.mistake.take() {
            Some(mistake) => Err(mistake.into()),
            None => service.launch(Spec::clone(&job.spec), mode).await,
        };
        match launched {
            Ok(launched) => break launched.found,
            Err(error) if error.code.is_transient() => sleep(RETRY).await,
            Err(error) => {
                if let Some(id) = dependent {
                    let stop = Command::Stop {
                        id: id.clone(),
                        signal: None,
                        grace: None,
                    };
                    // The parent may have ended by itself.
                    let _ = service.order(&id, stop).await;
                }
                return Ok(refused(job, error));
            }
        }
    };
    drop((job, unrecorded));
    service.follow(&mut found, |_| false).await?;
    Ok(found.view.redacted_json_now().into_owned().into())
}

/// The status of a line for which nothing was recorded.
fn refused(job: Job, error: ApiError) -> Bytes {
    let stage = match error.code {
        Code::InvalidSpec | Code::SpecConflict => Stage::Validating,
        _ => Stage::Queued,
    };
    let failure = Failure::new(stage, format!("line {}: {error}", job.line));
    to_json(&Status::refused(job.id, job.spec, failure).redacted()).into()
}
