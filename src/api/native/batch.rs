//! Specs in and final statuses out, both as JSON Lines and both streamed.

use std::{
    collections::{HashMap, VecDeque},
    convert::Infallible,
    num::NonZeroU16,
    sync::Arc,
    time::Duration,
};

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
    engine::protocol::Command,
    service::{ApiError, Code, Permit, Service, launch::Mode, view::to_json},
    spec::{
        self, Failure, Id, Spec, SpecError, Stage, Status,
        text::{Line, Splitter},
    },
};

const DEFAULT_JOBS: usize = 64;
/// How far past a line that waits the batch looks for an essential child.
const LOOKAHEAD_LINES: usize = 1024;
/// No more lines are read while those that wait or run have this much text.
const WINDOW_BYTES: usize = 16 << 20;
const RETRY: Duration = Duration::from_millis(100);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    jobs: Option<NonZeroU16>,
}

struct Job {
    number: u64,
    bytes: usize,
    spec: Result<Box<Spec>, SpecError>,
    /// These are also read from a line that is invalid, since other lines may be waiting for it.
    parent: Option<Id>,
    is_essential: bool,
}

impl Job {
    fn parent(&self) -> Option<&Id> {
        self.parent.as_ref()
    }
}

struct Batch {
    service: Arc<Service>,
    jobs: usize,
    /// None after its end.
    body: Option<Body>,
    lines: Splitter,
    waiting: VecDeque<Job>,
    waiting_children: usize,
    /// Each gives its answer, the length of its line and its id. Dropping them abandons only the
    /// waits.
    running: JoinSet<(Bytes, usize, Option<Id>)>,
    /// The running lines that have an id, and whether their children start out of turn. Those of a
    /// parent with an essential child do, since they wait for each other.
    parents: HashMap<Id, bool>,
    window_bytes: usize,
    /// Shared by the lines that are not yet recorded, so that a child can wait for its parent's.
    unrecorded: Arc<RwLock<()>>,
    /// For the line that is being read.
    _memory: Permit,
}

pub async fn run(
    State(service): State<Arc<Service>>,
    Params(options): Params<Options>,
    body: Body,
) -> Result<Response, ApiError> {
    let mut batch = Batch {
        _memory: service.admission.reserve_body(Spec::MAX_BYTES as u32)?,
        service,
        jobs: options.jobs.map_or(DEFAULT_JOBS, |jobs| jobs.get().into()),
        body: Some(body),
        lines: Splitter::new(Spec::MAX_BYTES),
        waiting: VecDeque::new(),
        waiting_children: 0,
        running: JoinSet::new(),
        parents: HashMap::new(),
        window_bytes: 0,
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
        self.waiting.len() < LOOKAHEAD_LINES && self.window_bytes < WINDOW_BYTES
    }

    async fn next(&mut self) -> Result<Option<Bytes>, ApiError> {
        loop {
            loop {
                if let Some(job) = self.next_to_start() {
                    self.start(job).await;
                } else if self.has_room()
                    && let Some(line) = self.lines.next_line()
                {
                    self.enqueue(line);
                } else {
                    break;
                }
            }
            let wants_more = self.has_room() && self.body.is_some();
            tokio::select! {
                Some(done) = self.running.join_next() => {
                    let (answer, bytes, id) = done.map_err(|it| Code::Internal.because(it.to_string()))?;
                    self.window_bytes -= bytes;
                    id.and_then(|id| self.parents.remove(&id));
                    return Ok(Some(answer));
                }
                read = read_more(&mut self.body, &mut self.lines), if wants_more => read?,
                else => return Ok(None),
            }
        }
    }

    fn enqueue(&mut self, Line { number, text }: Line) {
        let bytes = text.as_ref().map_or(0, String::len);
        let spec = text
            .clone()
            .and_then(|text| spec::from_json::<Box<Spec>>(text.as_bytes()));
        let (parent, is_essential) = match &spec {
            Ok(spec) => (spec.parent.clone(), spec.essential),
            Err(_) => {
                let outline = Spec::outline(&text.unwrap_or_default());
                (outline.parent, outline.essential)
            }
        };
        self.window_bytes += bytes;
        let job = Job {
            number,
            bytes,
            spec,
            parent,
            is_essential,
        };
        self.waiting_children += usize::from(job.parent().is_some());
        self.waiting.push_back(job);
    }

    fn is_out_of_turn(&self, job: &Job) -> bool {
        job.parent().and_then(|id| self.parents.get(id)) == Some(&true)
    }

    fn next_to_start(&mut self) -> Option<Job> {
        let mut index = (self.running.len() < self.jobs).then_some(0);
        if self.waiting_children > 0 {
            for id in self
                .waiting
                .iter()
                .filter(|it| it.is_essential)
                .flat_map(|it| &it.parent)
            {
                self.parents.entry(id.clone()).and_modify(|it| *it = true);
            }
            index = index.or(self.waiting.iter().position(|it| self.is_out_of_turn(it)));
        }
        let job = self.waiting.remove(index?)?;
        self.waiting_children -= usize::from(job.parent().is_some());
        Some(job)
    }

    async fn start(&mut self, job: Job) {
        let is_out_of_turn = self.is_out_of_turn(&job);
        if job.parent().is_some() {
            drop(self.unrecorded.write().await);
        }
        let Job {
            number,
            bytes,
            spec,
            parent,
            is_essential,
        } = job;
        // Only a parent of this batch is stopped, and not for a line that repeats a live one's id.
        let is_repeat = spec.as_ref().is_ok_and(|it| {
            it.id
                .as_ref()
                .is_some_and(|id| self.parents.contains_key(id))
        });
        let dependent =
            parent.filter(|id| is_essential && !is_repeat && self.parents.contains_key(id));
        let id = spec.as_ref().ok().and_then(|spec| spec.id.clone());
        (self.parents).extend(id.clone().map(|id| (id, is_out_of_turn)));
        let unrecorded = self.unrecorded.clone().read_owned().await;
        let service = self.service.clone();
        self.running.spawn(async move {
            let status = match spec {
                Ok(spec) => run_line(&service, *spec, number, dependent, unrecorded).await,
                Err(error) => {
                    end_parent(&service, dependent).await;
                    Ok(refused(Spec::default(), number, error.into()))
                }
            };
            let json = status.unwrap_or_else(error_line);
            let field = format!(",\"line\":{number}}}\n");
            let open = json.trim_ascii_end().strip_suffix(b"}").unwrap_or_default();
            ([open, field.as_bytes()].concat().into(), bytes, id)
        });
    }
}

/// An error means that the container was recorded, and its result cannot be had.
async fn run_line(
    service: &Arc<Service>,
    mut spec: Spec,
    number: u64,
    dependent: Option<Id>,
    unrecorded: OwnedRwLockReadGuard<()>,
) -> Result<Bytes, ApiError> {
    spec.id.get_or_insert_with(Id::generate);
    // The lines of a pod wait until those before them are recorded.
    let is_alone = !spec.pod && spec.parent.is_none();
    let mode = Mode::start(is_alone.then_some(spec::State::Finished));
    let mut found = loop {
        match service.launch(spec.clone(), mode).await {
            Ok(launched) => break launched.found,
            Err(error) if error.code.is_transient() => sleep(RETRY).await,
            Err(error) => {
                end_parent(service, dependent).await;
                return Ok(refused(spec, number, error));
            }
        }
    };
    drop((spec, unrecorded));
    service.follow(&mut found, |_| false).await?;
    Ok(found.view.redacted_json_now().into_owned().into())
}

/// For the parent of an essential line that does not run. Its other children would wait for ever.
async fn end_parent(service: &Service, parent: Option<Id>) {
    if let Some(id) = parent {
        let (signal, grace) = (None, None);
        // It may have ended by itself.
        let _ = service
            .order(&id.clone(), Command::Stop { id, signal, grace })
            .await;
    }
}

/// The status of a line for which nothing was recorded.
fn refused(spec: Spec, number: u64, error: ApiError) -> Bytes {
    let stage = match error.code {
        Code::InvalidSpec | Code::SpecConflict => Stage::Validating,
        _ => Stage::Queued,
    };
    let id = spec.id.clone().unwrap_or_else(Id::generate);
    let failure = Failure::new(stage, format!("line {number}: {error}"));
    to_json(&Status::refused(id, spec.into(), failure).redacted()).into()
}
