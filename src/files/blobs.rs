//! The blob store, under `DIR/blobs/v1`: files by the digest of their content, of which the least
//! recently used go when it is full.
//!
//! | | |
//! |---|---|
//! | `HEX` | a blob. It gets that name when it is whole and on disk. Its access time is its last use |
//! | `usage` | at least the store's bytes and files, locked by whoever adds one |
//! | `drafts/NAME` | a blob that is being written, locked by its writer |
//! | `tmp/HEX` | a [temporary](Digest::temporary) blob, which does not count |

use std::{
    fs::{self, DirBuilder, File, FileTimes, Permissions},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use super::{
    Settings,
    digest::{Digest, Hashing},
    error::{Context, Result, failure},
    job::Job,
    lock::{self, Claim},
    reserve::Guarded,
};
use crate::spec::{Failure, FailureKind, Size};

const MAX_BLOBS: u64 = 100_000;
/// The mount through which a job sees a blob says whether it can be executed.
const BLOB_MODE: u32 = 0o555;
const BLOCK_BYTES: u64 = 4096;
/// A use is noted only this often, since that is a write.
const USE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Blobs {
    path: PathBuf,
    capacity: Size,
    max_each: Size,
}

pub struct Blob {
    pub file: File,
    pub path: PathBuf,
    pub size: u64,
}

#[derive(Clone, Copy, Default)]
struct Usage {
    bytes: u64,
    files: u64,
}

impl Usage {
    fn with(self, size: u64) -> Self {
        Self {
            bytes: self
                .bytes
                .saturating_add(size.max(1).next_multiple_of(BLOCK_BYTES)),
            files: self.files.saturating_add(1),
        }
    }
}

fn missing(digest: Digest) -> Failure {
    failure(format!("there is no blob {digest} (upload it again)")).of_kind(FailureKind::Missing)
}

impl Blobs {
    /// For sortie's directory `dir`. Touches nothing until it is used.
    pub fn new(dir: &Path, settings: &Settings) -> Self {
        Self {
            path: dir.join("blobs/v1"),
            capacity: settings.blob_store_size,
            max_each: settings.max_blob_size.min(settings.blob_store_size),
        }
    }

    fn path_of(&self, digest: Digest) -> PathBuf {
        match digest.is_temporary() {
            true => self.path.join("tmp").join(digest.hex()),
            false => self.path.join(digest.hex()),
        }
    }

    /// Counts as a use. A missing one fails as [`FailureKind::Missing`].
    pub fn open(&self, digest: Digest) -> Result<Blob> {
        let path = self.path_of(digest);
        let file = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(missing(digest)),
            file => file.cannot("open", &path)?,
        };
        let metadata = file.metadata().cannot("open", &path)?;
        let now = SystemTime::now();
        if metadata
            .accessed()
            .is_ok_and(|used| used + USE_INTERVAL < now)
        {
            let _ = file.set_times(FileTimes::new().set_accessed(now));
        }
        let size = metadata.len();
        Ok(Blob { file, path, size })
    }

    /// Fails as [`FailureKind::TooLarge`] if a blob of this size would be refused.
    pub fn check_size(&self, bytes: u64) -> Result<()> {
        if bytes <= self.max_each.0 {
            return Ok(());
        }
        let flag = if self.max_each == self.capacity {
            "--blob-store-size"
        } else {
            "--max-blob-size"
        };
        let message = format!("a blob can have {} at most (raise {flag})", self.max_each);
        Err(failure(message).of_kind(FailureKind::TooLarge))
    }

    /// Gives the digest and the size of `content`. Blocks.
    pub fn add(&self, content: impl Read, job: &Job) -> Result<(Digest, u64)> {
        let mut content = Hashing::new(
            job.meter("a blob")
                .reader(content)
                .take(self.max_each.0 + 1),
        );
        let draft = self.draft()?;
        let mut writer = io::BufWriter::with_capacity(256 << 10, Guarded(&draft.file));
        let copied =
            io::copy(&mut content, &mut writer).and_then(|size| writer.flush().map(|()| size));
        let size = copied.cannot("write a blob in", &self.path)?;
        self.check_size(size)?;
        let digest = content.digest();
        if self.open(digest).is_err() {
            draft
                .file
                .sync_data()
                .cannot("write a blob in", &self.path)?;
            let _locked = self.make_room(size).cannot("make room in", &self.path)?;
            self.name(&draft, digest)?;
        }
        Ok((digest, size))
    }

    /// For one request, whose server removes it. It is neither hashed nor synced. Blocks.
    pub fn add_temporary(&self, content: &[u8]) -> Result<Digest> {
        self.make_folder("tmp")?;
        let digest = Digest::temporary();
        let path = self.path_of(digest);
        let write = || {
            let file = File::create_new(&path)?;
            Guarded(&file).write_all(content)?;
            file.set_permissions(Permissions::from_mode(BLOB_MODE))
        };
        write()
            .inspect_err(|_| drop(fs::remove_file(&path)))
            .cannot("write a blob in", &self.path)?;
        Ok(digest)
    }

    fn make_folder(&self, name: &str) -> Result<PathBuf> {
        let folder = self.path.join(name);
        let made = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&folder);
        made.cannot("create", &folder).map(|()| folder)
    }

    /// It has a name, since an overlay before Linux 6.10 makes no file without one.
    fn draft(&self) -> Result<Claim> {
        let folder = self.make_folder("drafts")?;
        self.remove_abandoned_drafts();
        loop {
            // Another writer may take the new file for an abandoned one before it is locked.
            if let Some(draft) = Claim::try_take(&folder.join(Digest::temporary().hex()))? {
                return Ok(draft);
            }
        }
    }

    fn remove_abandoned_drafts(&self) {
        self.files_in("drafts")
            .for_each(|path| drop(Claim::try_take(&path)));
    }

    fn files_in(&self, folder: &str) -> impl Iterator<Item = PathBuf> {
        let entries = fs::read_dir(self.path.join(folder)).into_iter().flatten();
        entries.flatten().map(|entry| entry.path())
    }

    fn name(&self, draft: &Claim, digest: Digest) -> Result<()> {
        let path = self.path_of(digest);
        let _ = (draft.file).set_times(FileTimes::new().set_accessed(SystemTime::now()));
        let mode = Permissions::from_mode(BLOB_MODE);
        (draft.file.set_permissions(mode)).cannot("create", &path)?;
        match fs::hard_link(&draft.path, &path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            linked => linked.cannot("create", &path),
        }
    }

    /// Counts a new blob in, and gives the lock under which to name it.
    fn make_room(&self, size: u64) -> io::Result<File> {
        let file = lock::open(&self.path.join("usage")).map_err(io::Error::other)?;
        file.lock()?;
        let mut numbers = [[0; 8]; 2];
        let is_known = file.read_exact_at(numbers.as_flattened_mut(), 0).is_ok();
        let [bytes, files] = numbers.map(u64::from_le_bytes);
        let mut usage = Usage { bytes, files }.with(size);
        if !is_known || usage.bytes > self.capacity.0 || usage.files > MAX_BLOBS {
            usage = self.evict(Usage::default().with(size))?;
        }
        file.write_all_at(
            [usage.bytes, usage.files]
                .map(u64::to_le_bytes)
                .as_flattened(),
            0,
        )?;
        Ok(file)
    }

    /// Keeps the latest that fit beside `kept`, with a sixteenth to spare so that the next few
    /// additions need no listing. A job that has a blob open or mounted can still read it.
    fn evict(&self, mut kept: Usage) -> io::Result<Usage> {
        let mut blobs = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            if let (Ok(_), Ok(found)) = (
                entry.file_name().to_string_lossy().parse::<Digest>(),
                entry.metadata(),
            ) {
                blobs.push((
                    (found.atime(), found.atime_nsec()),
                    found.len(),
                    entry.path(),
                ));
            }
        }
        blobs.sort();
        let fits = |usage: Usage, sixteenths: u64| {
            usage.bytes <= self.capacity.0 / 16 * sixteenths
                && usage.files <= MAX_BLOBS / 16 * sixteenths
        };
        let all = blobs
            .iter()
            .fold(kept, |usage, (_, size, _)| usage.with(*size));
        if fits(all, 16) {
            return Ok(all);
        }
        while let Some((_, size, _)) = blobs.pop_if(|(_, size, _)| fits(kept.with(*size), 15)) {
            kept = kept.with(size);
        }
        blobs
            .into_iter()
            .for_each(|(_, _, path)| drop(fs::remove_file(path)));
        Ok(kept)
    }

    /// A missing one fails as [`FailureKind::Missing`]. Blocks.
    pub fn remove(&self, digest: Digest) -> Result<()> {
        let path = self.path_of(digest);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Err(missing(digest)),
            removed => removed.cannot("remove", path),
        }
    }

    /// Removes what a server that was killed has left. Blocks.
    pub fn remove_temporary(&self) {
        self.remove_abandoned_drafts();
        self.files_in("tmp")
            .for_each(|path| drop(fs::remove_file(path)));
    }
}
