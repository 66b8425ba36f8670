//! What is stored of Docker's containers: one file of checksummed lines, in which a later line
//! replaces an earlier one. Every name here is on disk.
//!
//! A line is written before its effect, so the front may be killed at any moment. The file is synced
//! a moment later.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, FileExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::{sync::Notify, time::sleep};

use super::{App, Error, Result, http::Object};
use crate::{
    files::digest::Digest,
    journal,
    service::Shared,
    spawn,
    spec::{Endpoint, Id, Propagation, Spec, Timestamp, cause},
};

const VERSION: u32 = 1;
const SYNC_DELAY: Duration = Duration::from_millis(200);
/// The file is started afresh when it has grown by this much, and to twice its size.
const COMPACT_BYTES: u64 = 4 << 20;

/// What a container was created as.
#[derive(Clone, Serialize, Deserialize)]
pub struct Definition {
    pub id: Id,
    pub name: String,
    pub created: Timestamp,
    pub image: Digest,
    /// These two are shown again, and otherwise not read.
    pub config: Object,
    pub host_config: Object,
    pub labels: BTreeMap<String, String>,
    /// Of each run, but for what depends on other containers.
    pub spec: Spec,
    pub mounts: Vec<MountPoint>,
    pub connections: Vec<Connection>,
    /// The container whose network it shares.
    pub network_of: Option<Id>,
    /// Containers on the default network, by the names that it knows them under.
    pub links: BTreeMap<String, Id>,
    /// Names for the host.
    pub gateway_names: Vec<String>,
    pub restart: Restart,
    pub auto_remove: bool,
    /// Its output is only for those who attach.
    #[serde(default)]
    pub hides_logs: bool,
    pub health: Option<HealthCheck>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MountPoint {
    /// None for a bind.
    pub volume: Option<String>,
    pub source: PathBuf,
    pub target: PathBuf,
    pub read_only: bool,
    /// The options as they were written.
    pub mode: String,
    pub propagation: Option<Propagation>,
    /// A folder of the volume.
    pub subpath: Option<PathBuf>,
    /// It is removed with the container, if that is asked for.
    pub anonymous: bool,
    /// A bind whose source is made at each start, if it is missing.
    #[serde(default)]
    pub makes_source: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Connection {
    pub network_id: String,
    pub endpoint: Endpoint,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Restart {
    #[default]
    No,
    Always,
    UnlessStopped,
    /// At most so many times, unless that is zero.
    OnFailure(u32),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct HealthCheck {
    pub command: Vec<String>,
    pub interval: Duration,
    pub timeout: Duration,
    pub retries: u32,
    pub start_period: Duration,
    pub start_interval: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Created,
    Running,
    /// It waits for its next run, by its restart policy.
    Restarting,
    Exited,
}

/// How far a container has come.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub phase: Phase,
    /// The number of its latest run, from 1.
    pub run: u32,
    /// That run may or may not have been launched.
    pub is_starting: bool,
    pub started: Option<Timestamp>,
    pub finished: Option<Timestamp>,
    pub exit_code: i32,
    pub oom_killed: bool,
    pub error: String,
    pub restarts: u32,
    /// A client has stopped it, so its restart policy rests.
    pub is_stopped: bool,
    pub is_removing: bool,
    /// Its anonymous volumes go with it.
    pub removes_volumes: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Version(u32),
    Defined(Arc<Definition>),
    Progressed(Id, Progress),
    Removed(Id),
}

pub type Stored = BTreeMap<Id, (Arc<Definition>, Progress)>;

pub struct Records {
    path: PathBuf,
    /// Opened at the first entry, so that a server starts on a full disk.
    log: Shared<Option<Log>>,
    written: Notify,
}

struct Log {
    file: Arc<File>,
    end: u64,
    compact_at: u64,
}

impl Log {
    fn new(file: File, end: u64) -> Self {
        Self {
            file: file.into(),
            end,
            compact_at: (2 * end).max(end + COMPACT_BYTES),
        }
    }
}

impl Records {
    pub fn open(directory: &Path) -> io::Result<(Self, Stored)> {
        let (path, mut stored, mut end) = (directory.join("docker/containers"), Stored::new(), 0);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            bytes => bytes?,
        };
        // A torn last line is written over.
        for line in bytes
            .split_inclusive(|byte| *byte == b'\n')
            .filter(|line| line.ends_with(b"\n"))
        {
            end += line.len() as u64;
            match journal::decode(line) {
                Ok(Entry::Version(VERSION)) => {}
                Ok(Entry::Version(newer)) => {
                    return Err(io::Error::other(format!(
                        "their format {newer} needs a newer sortie"
                    )));
                }
                Ok(Entry::Defined(it)) => {
                    stored
                        .entry(it.id.clone())
                        .or_insert((it.clone(), Progress::default()))
                        .0 = it.clone()
                }
                Ok(Entry::Progressed(id, progress)) => stored
                    .get_mut(&id)
                    .into_iter()
                    .for_each(|it| it.1 = progress.clone()),
                Ok(Entry::Removed(id)) => drop(stored.remove(&id)),
                Err(error) => {
                    let copy = path.with_extension("damaged");
                    tracing::warn!(
                        "{path:?} has an unreadable line ({error}); a copy is in {copy:?}"
                    );
                    let _ = fs::write(copy, &bytes);
                }
            }
        }
        let file = (end > 0)
            .then(|| File::options().write(true).open(&path))
            .transpose()?;
        let log = file.map(|file| Log {
            compact_at: COMPACT_BYTES,
            ..Log::new(file, end)
        });
        Ok((
            Self {
                path,
                log: Shared::new(log),
                written: Notify::new(),
            },
            stored,
        ))
    }

    fn write(&self, entry: &Entry) -> io::Result<()> {
        let (mut line, mut log) = (Vec::new(), self.log.lock());
        journal::encode(entry, &mut line)?;
        let log = match &mut *log {
            Some(log) => log,
            none => none.insert(self.begin([])?),
        };
        log.file.write_all_at(&line, log.end)?;
        log.end += line.len() as u64;
        self.written.notify_one();
        Ok(())
    }

    pub fn append(&self, entry: Entry) -> Result<()> {
        self.write(&entry).map_err(|error| {
            Error::internal(format_args!(
                "cannot write {:?}: {}",
                self.path,
                cause(&error)
            ))
        })
    }

    fn begin(&self, entries: impl IntoIterator<Item = Entry>) -> io::Result<Log> {
        let (folder, mut lines) = (self.path.parent().unwrap_or(&self.path), Vec::new());
        [Entry::Version(VERSION)]
            .into_iter()
            .chain(entries)
            .try_for_each(|entry| journal::encode(&entry, &mut lines))?;
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)?;
        let draft = self.path.with_extension("new");
        let mut file = File::create(&draft)?;
        file.write_all(&lines).and_then(|()| file.sync_data())?;
        fs::rename(draft, &self.path)?;
        Ok(Log::new(file, lines.len() as u64))
    }
}

/// Syncs what has been written, and drops what later lines have replaced.
pub async fn maintain(docker: App) {
    let records = &docker.records;
    loop {
        records.written.notified().await;
        sleep(SYNC_DELAY).await;
        let Some((file, is_due)) = records
            .log
            .lock()
            .as_ref()
            .map(|log| (log.file.clone(), log.end > log.compact_at))
        else {
            continue;
        };
        let done = match is_due {
            true => {
                let all = docker.registry.lock().all();
                let entries = all.iter().flat_map(|it| {
                    [
                        Entry::Defined(it.definition()),
                        Entry::Progressed(it.id.clone(), it.progress()),
                    ]
                });
                records
                    .begin(entries)
                    .map(|log| *records.log.lock() = Some(log))
            }
            false => spawn::off_thread(move || file.sync_data()).await.flatten(),
        };
        if let Err(error) = done {
            tracing::warn!("cannot write {:?}: {}", records.path, cause(&error));
        }
    }
}
