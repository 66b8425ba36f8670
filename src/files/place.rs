//! Puts a spec's `fetch` and `files` into its container, in that order.
//!
//! What belongs in the sandbox is written there from the host. What belongs elsewhere waits until
//! the container has its mounts, and is written through its root just before the command starts.

use std::{
    io::Write,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Blobs, Files, Owner, Progress,
    archive::{Budget, Tree},
    error::{Context, Result, within},
    fetch::Obtained,
    http::Bound,
    job::{COPIES, Job},
    root::Root,
};
use crate::spec::{self, SANDBOX, Size, Spec, in_sandbox};

/// A larger blob is mounted instead, which takes the same time whatever its size.
const MAX_COPIED_BYTES: u64 = 1 << 20;
/// So few and small files are written sooner than a thread is started for them.
const QUICK: (usize, u64) = (8, 128 << 10);

/// Where files are put, and whose they are there.
#[derive(Clone)]
pub enum Target {
    /// With the owner as the host counts.
    Sandbox(PathBuf, Owner),
    /// With the owner as the container counts.
    Root(Root, Owner),
}

impl Target {
    /// `path` as the spec has it, from the top of this target.
    pub(super) fn locate(&self, path: &Path) -> PathBuf {
        match self {
            Self::Sandbox(..) => in_sandbox(path).unwrap_or(path).into(),
            Self::Root(..) => Path::new(SANDBOX).join(path),
        }
    }

    pub(super) fn tree<'a>(
        &self,
        inside: &Path,
        budget: &'a mut Budget,
        job: &'a Job,
    ) -> Result<Tree<'a>> {
        match self {
            Self::Sandbox(path, owner) => Tree::sandbox(path, inside, *owner, budget, job),
            Self::Root(root, owner) => {
                Tree::live(&root.fd, &root.ids, Some(*owner), budget, job)?.inside(inside)
            }
        }
    }
}

/// A blob that the container is to see through a read-only mount.
pub struct Mounted {
    pub source: PathBuf,
    pub target: PathBuf,
    pub executable: bool,
}

/// What is left to do once the sandbox is filled.
#[derive(Default)]
pub struct Remainder {
    pub mounts: Vec<Mounted>,
    fetches: Vec<Obtained>,
    files: Selection,
}

impl Remainder {
    /// Whether [`Files::fill_root`] has anything to do.
    pub fn needs_root(&self) -> bool {
        !(self.fetches.is_empty() && self.files.indexes.is_empty())
    }
}

/// Some of a spec's `files`.
#[derive(Default)]
struct Selection {
    /// With whether only a mount point is made.
    indexes: Vec<(usize, bool)>,
    bytes: u64,
}

impl Files {
    /// Fills the fresh directory `sandbox`, and downloads what belongs elsewhere. `report` is
    /// called a few times a second while something takes long. Without `may_mount`, for a job that
    /// could make a mount writable, every blob is copied.
    pub async fn fill_sandbox(
        &self,
        spec: &Arc<Spec>,
        sandbox: &Path,
        owner: Owner,
        may_mount: bool,
        mut report: impl FnMut(&Progress),
    ) -> Result<Remainder> {
        let mut rest = Remainder::default();
        let mut now = Selection::default();
        rest.fetches = self.fetch(&spec.fetch, sandbox, owner, &mut report).await?;
        for (index, file) in spec.files.iter().enumerate() {
            let target = Path::new(SANDBOX).join(&file.path);
            let mut mounts = (spec.mounts.iter().map(|mount| &mount.target))
                .chain(spec.tmpfs.iter().map(|tmpfs| &tmpfs.target));
            let is_here =
                target.starts_with(SANDBOX) && !mounts.any(|mount| target.starts_with(mount));
            let size = match file.content.inline() {
                Ok(bytes) => bytes.len() as u64,
                Err(digest) => {
                    let blob = self
                        .blobs
                        .open(digest)
                        .map_err(|error| cannot_place(file, error))?;
                    if may_mount && blob.size > MAX_COPIED_BYTES && !digest.is_temporary() {
                        let source = blob.path;
                        let executable = file.executable;
                        rest.mounts.push(Mounted {
                            source,
                            target,
                            executable,
                        });
                        now.indexes.extend(is_here.then_some((index, true)));
                        continue;
                    }
                    blob.size
                }
            };
            let selection = if is_here { &mut now } else { &mut rest.files };
            selection.indexes.push((index, false));
            selection.bytes += size;
        }
        let is_quick = now.indexes.len() <= QUICK.0 && now.bytes <= QUICK.1;
        let work = self.writing(spec, now, Target::Sandbox(sandbox.into(), owner));
        if is_quick {
            work(&Job::default())?;
        } else {
            let visit = self.visits.begin(sandbox);
            COPIES.run(move |job| (work(job), visit).0, report).await?;
        }
        Ok(rest)
    }

    /// `owner` is the job's user, as the container counts.
    pub async fn fill_root(
        &self,
        spec: &Arc<Spec>,
        rest: Remainder,
        root: Root,
        owner: Owner,
        sandbox: &Path,
    ) -> Result<()> {
        let target = Target::Root(root, owner);
        for fetch in rest.fetches {
            self.place(fetch, target.clone(), sandbox, |_| {}).await?;
        }
        let work = self.writing(spec, rest.files, target);
        let visit = self.visits.begin(sandbox);
        COPIES.run(move |job| (work(job), visit).0, |_| {}).await
    }

    fn writing(
        &self,
        spec: &Arc<Spec>,
        selection: Selection,
        target: Target,
    ) -> impl FnOnce(&Job) -> Result<()> + use<> {
        let spec = spec.clone();
        let blobs = self.blobs.clone();
        let bound = self.settings.fetch_bound();
        move |job| write_all(&spec.files, &selection, &target, &blobs, bound, job)
    }
}

fn cannot_place(file: &spec::File, error: spec::Failure) -> spec::Failure {
    within(format!("cannot place {:?}", file.path), error)
}

fn write_all(
    files: &[spec::File],
    selection: &Selection,
    target: &Target,
    blobs: &Blobs,
    bound: Bound<Size>,
    job: &Job,
) -> Result<()> {
    if selection.indexes.is_empty() {
        return Ok(());
    }
    let mut budget = Budget::new(bound);
    let mut tree = target.tree(Path::new(""), &mut budget, job)?;
    selection
        .indexes
        .iter()
        .try_for_each(|&(index, is_mount_point)| {
            let file = &files[index];
            let path = target.locate(&files[index].path);
            let mode = if file.executable { 0o755 } else { 0o644 };
            let written = tree.add_file(&path, mode, |tree, mut to| match file.content.inline() {
                _ if is_mount_point => Ok(()),
                Ok(bytes) => to.write_all(bytes).cannot("write", &path),
                Err(digest) => blobs
                    .open(digest)
                    .and_then(|blob| tree.copy(&blob.file, to, blob.size, &path)),
            });
            written.map_err(|error| cannot_place(file, error))
        })
}
