//! Reads and follows logs on a thread of their own, so that a slow disk delays no engine or client.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
    time::Duration,
};

use bytes::Bytes;
use tokio::sync::mpsc;

use super::{Stream, segments};

const CHUNK_BYTES: u64 = 256 << 10;
/// A follower polls, because inotify instances are few. It slows down while nothing comes.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Says whether the container may still write.
type IsLive = Box<dyn Fn() -> bool + Send>;

/// The bytes of one stream from an offset on. Dropping it stops the reading.
pub struct Tail {
    start: u64,
    chunks: mpsc::Receiver<io::Result<Bytes>>,
}

impl Tail {
    /// Offsets count from the stream's first byte, whatever was rotated since. With `follow`, it
    /// waits at the end for as long as that says true.
    pub fn open(
        dir: &Path,
        stream: Stream,
        offset: u64,
        follow: Option<IsLive>,
    ) -> io::Result<Self> {
        let log = stream.path(dir);
        let first = Piece::find(&log, offset)?;
        let start = first
            .as_ref()
            .map_or(offset, |piece| piece.start.max(offset));
        let (sender, chunks) = mpsc::channel(1);
        submit(Job {
            log,
            first,
            offset: start,
            follow,
            sender,
        })?;
        Ok(Self { start, chunks })
    }

    /// The offset of the first byte: later than was asked for if rotation has removed that.
    pub fn start(&self) -> u64 {
        self.start
    }

    pub async fn next(&mut self) -> Option<io::Result<Bytes>> {
        self.chunks.recv().await
    }

    /// For a thread that runs no async runtime.
    pub fn blocking_next(&mut self) -> Option<io::Result<Bytes>> {
        self.chunks.blocking_recv()
    }
}

/// One file of a log.
struct Piece {
    file: File,
    /// The stream's offset at its first byte.
    start: u64,
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Whether `log` names `file`, or nothing if there is none.
fn is_current(log: &Path, file: Option<&File>) -> io::Result<bool> {
    let held = file.map(File::metadata).transpose()?;
    let named = unless_missing(fs::metadata(log))?;
    Ok(held.map(|file| file.ino()) == named.map(|file| file.ino()))
}

impl Piece {
    /// The file that holds `offset`, else the first one after it, else the current one.
    fn find(log: &Path, offset: u64) -> io::Result<Option<Self>> {
        loop {
            let current = unless_missing(File::open(log))?;
            let ends = segments::ends(log)?;
            for &end in ends.iter().filter(|&&end| end > offset) {
                if let Some(file) = unless_missing(File::open(segments::path(log, end)))? {
                    let start = end.saturating_sub(file.metadata()?.len());
                    if start < end {
                        return Ok(Some(Self { file, start }));
                    }
                }
            }
            // After a rotation in between, the list would not say where this file starts.
            if is_current(log, current.as_ref())? {
                let start = ends.last().copied().unwrap_or(0);
                return Ok(current.map(|file| Self { file, start }));
            }
        }
    }

    /// Sends what it holds from `offset` on, and returns the offset after that.
    async fn send(self, mut offset: u64, sender: &Sender) -> io::Result<u64> {
        let end = self.start + self.file.metadata()?.len();
        let file = tokio_uring::fs::File::from_std(self.file);
        offset = offset.max(self.start);
        while offset < end {
            let Ok(permit) = sender.reserve().await else {
                break;
            };
            let buffer = Vec::with_capacity((end - offset).min(CHUNK_BYTES) as usize);
            let (count, buffer) = file.read_at(buffer, offset - self.start).await;
            if count? == 0 {
                break;
            }
            offset += buffer.len() as u64;
            permit.send(Ok(buffer.into()));
        }
        Ok(offset)
    }
}

type Sender = mpsc::Sender<io::Result<Bytes>>;

struct Job {
    log: PathBuf,
    first: Option<Piece>,
    offset: u64,
    follow: Option<IsLive>,
    sender: Sender,
}

impl Job {
    async fn run(mut self) {
        // A container that was removed meanwhile has no more to say.
        if let Err(error) = unless_missing(self.read().await) {
            let _ = self.sender.send(Err(error)).await;
        }
    }

    async fn read(&mut self) -> io::Result<()> {
        if let Some(first) = self.first.take() {
            self.offset = first.send(self.offset, &self.sender).await?;
        }
        let mut pause = FIRST_PAUSE;
        while !self.sender.is_closed() {
            // Asked first, so that the last look comes after the last write.
            let live = self.follow.as_ref().is_some_and(|is_live| is_live());
            let before = self.offset;
            if let Some(piece) = Piece::find(&self.log, before)? {
                self.offset = piece.send(before, &self.sender).await?;
            }
            if self.offset > before {
                pause = FIRST_PAUSE;
            } else if live {
                tokio::time::sleep(pause).await;
                pause = (pause * 2).min(LONGEST_PAUSE);
            } else {
                break;
            }
        }
        Ok(())
    }
}

/// Hands `job` to the reading thread, which starts with the first and never ends: tokio-uring frees
/// buffers that are still in flight when its runtime is dropped.
fn submit(job: Job) -> io::Result<()> {
    static JOBS: Mutex<Option<mpsc::UnboundedSender<Job>>> = Mutex::new(None);
    let mut jobs = JOBS.lock().unwrap_or_else(PoisonError::into_inner);
    let jobs = match &mut *jobs {
        Some(jobs) => jobs,
        none => none.insert(start_thread()?),
    };
    jobs.send(job).map_err(|_| thread_gone())
}

fn start_thread() -> io::Result<mpsc::UnboundedSender<Job>> {
    let (jobs, mut queue) = mpsc::unbounded_channel::<Job>();
    let (started, outcome) = std::sync::mpsc::channel();
    let serve = async move {
        while let Some(job) = queue.recv().await {
            tokio_uring::spawn(job.run());
        }
    };
    let thread = std::thread::Builder::new().name("logs".into());
    thread.spawn(
        move || match tokio_uring::Runtime::new(&tokio_uring::builder()) {
            Ok(runtime) => {
                let _ = started.send(Ok(()));
                runtime.block_on(serve);
            }
            Err(error) => drop(started.send(Err(error))),
        },
    )?;
    let outcome = outcome.recv().map_err(|_| thread_gone())?;
    outcome.map_err(|error| io::Error::other(crate::ring::Unavailable::from(error)))?;
    Ok(jobs)
}

fn thread_gone() -> io::Error {
    io::Error::other("the thread that reads logs has ended")
}
