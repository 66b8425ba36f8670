//! Reads and follows logs, only as fast as a client takes them.
//!
//! A reader holds no file between two reads. It has a [lease](leases) on each folder that it will
//! read, so a removal takes nothing from it. An idle one waits for the engine to say that there is
//! more.

mod activity;
mod leases;

use std::{
    collections::VecDeque,
    io::{self, ErrorKind},
    path::Path,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use tokio::sync::watch;

pub use self::leases::LogLease;
use self::{activity::Activities, leases::Leases};
use super::{ApiError, Code, Service, workload::Workload};
use crate::{
    output::{Access, Chunk, Transcript},
    ring::shortage,
    spec::{Id, cause},
};

/// A lack of descriptors is waited out for this long.
const SHORTAGE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Logs {
    pub leases: Leases,
    activities: Activities,
}

/// The logs of one container, or of one attempt of a workload.
struct Part {
    lease: LogLease,
    transcript: Transcript,
    /// Unknown until it is first read. The value says whether the container may still write.
    is_live: Option<watch::Receiver<bool>>,
}

pub struct LogReader {
    service: Arc<Service>,
    /// The oldest first.
    parts: VecDeque<Part>,
    /// It waits at the end of a live container's logs.
    pub follows: bool,
    /// The bytes that the parts before the first have had in the one stream that is read.
    pub passed_bytes: u64,
}

impl LogReader {
    /// Of the containers `ids`, in that order, each from the position of `transcript`.
    pub fn new(
        service: &Arc<Service>,
        ids: impl IntoIterator<Item = Id>,
        transcript: &Transcript,
        follows: bool,
    ) -> Self {
        let part = |id| Part {
            lease: service.lease_logs(id),
            transcript: transcript.clone(),
            is_live: None,
        };
        Self {
            service: service.clone(),
            parts: ids.into_iter().map(part).collect(),
            follows,
            passed_bytes: 0,
        }
    }

    /// Says that the last container is known to have ended, which saves asking.
    pub fn mark_ended(&mut self) {
        for part in &mut self.parts {
            part.is_live = Some(watch::channel(false).1);
        }
    }

    /// Runs `job` on the transcript of a part and its folder, beside the front's thread.
    async fn on_part<T: Send + 'static>(
        &mut self,
        index: usize,
        job: impl Fn(&mut Transcript, &Path) -> io::Result<T> + Clone + Send + 'static,
    ) -> Result<T, ApiError> {
        let part = &mut self.parts[index];
        let attempt = || {
            let lease = part.lease.clone();
            let mut transcript = part.transcript.clone();
            let job = job.clone();
            self.service.on_disk(move |_| {
                let done = job(&mut transcript, &lease.folder())?;
                Ok((transcript, done))
            })
        };
        let (transcript, done) =
            shortage::retry(SHORTAGE_TIMEOUT, attempt)
                .await
                .map_err(|error| {
                    let id = part.lease.id();
                    Code::Internal.because(format!("{id}: cannot read its log: {}", cause(&error)))
                })?;
        part.transcript = transcript;
        Ok(done)
    }

    /// Passes over all but the last so many `lines`. Gives how many containers have none of them.
    pub async fn skip_to_last(&mut self, mut lines: u64) -> Result<usize, ApiError> {
        for index in (0..self.parts.len()).rev() {
            let skip = move |transcript: &mut Transcript, folder: &_| {
                transcript.skip_to_last(folder, lines)
            };
            match self.on_part(index, skip).await? {
                Some(missing) => lines = missing,
                None => return Ok(index),
            }
        }
        Ok(0)
    }

    /// Leaves out the first `count` containers.
    pub fn drop_parts(&mut self, count: usize) {
        self.parts.drain(..count);
    }

    /// Passes over all that has been written so far.
    pub async fn skip_to_end(&mut self) -> Result<(), ApiError> {
        self.drop_parts(self.parts.len().saturating_sub(1));
        match self.parts.is_empty() {
            true => Ok(()),
            false => self.on_part(0, Transcript::skip_to_end).await,
        }
    }

    /// For a reader of one stream, in which the containers follow one another: moves to `offset`,
    /// or to the last so many `lines` if that is later. Gives the offset at which it really is.
    pub async fn seek(&mut self, offset: u64, lines: Option<u64>) -> Result<u64, ApiError> {
        let mut earlier = match lines {
            Some(lines) => self.skip_to_last(lines).await?,
            None => 0,
        };
        while self.parts.len() > 1 {
            let length = self
                .on_part(0, |transcript, folder| transcript.length(folder))
                .await?;
            if earlier == 0 && offset < self.passed_bytes + length {
                break;
            }
            earlier = earlier.saturating_sub(1);
            self.passed_bytes += length;
            self.parts.pop_front();
        }
        let Some(part) = self.parts.front_mut() else {
            return Ok(offset);
        };
        let mut within = part
            .transcript
            .skip_to(offset.saturating_sub(self.passed_bytes));
        if part.transcript.is_rotated() {
            within = self.on_part(0, Transcript::skip_what_is_gone).await?;
        }
        Ok(self.passed_bytes + within)
    }

    /// All that is left of one stream, if its one container has ended and the kernel's cache has it.
    pub fn read_if_small(&mut self) -> Option<Bytes> {
        let [part] = self.parts.make_contiguous() else {
            return None;
        };
        if *part.is_live.as_ref()?.borrow() {
            return None;
        }
        let mut chunks = (part
            .transcript
            .read(&part.lease.try_folder()?, true, Access::Cached))
        .ok()?;
        Some(chunks.pop().map(|chunk| chunk.bytes).unwrap_or_default())
    }

    /// The next chunks, or none at the end. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Vec<Chunk>, ApiError> {
        while let Some(part) = self.parts.front_mut() {
            let activity = match &mut part.is_live {
                Some(activity) => activity,
                unknown => unknown.insert(self.service.activity(&part.lease, self.follows).await?),
            };
            // Asked first, so that the last look comes after the last write.
            let is_live = *activity.borrow_and_update();
            let chunks = self.read(!is_live).await?;
            if !chunks.is_empty() {
                return Ok(chunks);
            }
            match &mut self.parts[0].is_live {
                Some(activity) if is_live && self.follows => drop(activity.changed().await),
                _ => {
                    self.passed_bytes += self
                        .parts
                        .pop_front()
                        .map_or(0, |part| part.transcript.position())
                }
            }
        }
        Ok(Vec::new())
    }

    async fn read(&mut self, has_ended: bool) -> Result<Vec<Chunk>, ApiError> {
        let part = &mut self.parts[0];
        let cached = match part.lease.try_folder() {
            Some(folder) => part.transcript.read(&folder, has_ended, Access::Cached),
            None => Err(ErrorKind::WouldBlock.into()),
        };
        if let Ok(chunks) = cached {
            tokio::task::consume_budget().await;
            return Ok(chunks);
        }
        let read = move |transcript: &mut Transcript, folder: &_| {
            transcript.read(folder, has_ended, Access::Blocking)
        };
        self.on_part(0, read).await
    }
}

impl Workload {
    /// The ids of the attempts whose logs are kept, for a reader that takes its leases at once.
    pub fn logged_attempts(&self) -> Result<Vec<Id>, ApiError> {
        let progress = self.state().progress;
        if progress.is_removing && !progress.is_live() {
            let message = "can not get logs from container which is dead or marked for removal";
            return Err(Code::WrongState.because(message));
        }
        Ok(self.definition().kept_attempts(progress.attempt).collect())
    }
}

impl Service {
    /// For a caller that has yet to find out how the logs of `id` are to be read.
    pub fn lease_logs(&self, id: Id) -> LogLease {
        self.logs.leases.take(self.directory(), id)
    }
}
