//! Copies files, links and directories out of a container, trusting nothing that the job left there.

mod destination;
mod listing;
mod pattern;

use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
    ops::Range,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::{
    fs::{AtFlags, CWD, OFlags, statat},
    io::Errno,
};

use self::{
    destination::Destination,
    listing::{Entry, Kind, Listing},
};
use super::{
    Blobs, Files,
    archive::{Budget, is_kernel_file, open_directory},
    error::{Context, Result, failure, within},
    http::Bound,
    job::{COPIES, Job},
    root::open_in_root,
};
use crate::spec::{
    Collect, CollectInto, Content, Failure, Form, Run, SANDBOX, Size, Stage, in_sandbox,
};

/// Of the files in one status.
const MAX_NAMED: usize = 1024;

/// Where the job has left its files.
pub enum Origin {
    /// Only its sandbox, at this path of the host.
    Sandbox(PathBuf),
    /// Its root, with its mounts. An `O_PATH` descriptor will do.
    Root(Arc<OwnedFd>),
}

/// What came of all of a spec's `collect`.
pub struct Collection<W> {
    pub blobs: BTreeMap<String, Content>,
    /// Where in `bytes` each inline file is.
    pub inline: BTreeMap<String, Range<u64>>,
    pub bytes: W,
    /// Of the first that failed. The others were still tried.
    pub failure: Option<Failure>,
}

impl Files {
    /// Inline files are written to `bytes`. Like all else that touches a file, that is done on
    /// another thread, which [`Self::settled`] does not wait for.
    pub async fn collect<W: Write + Send + 'static>(
        &self,
        collects: &[Collect],
        origin: Origin,
        bytes: W,
    ) -> Result<Collection<W>> {
        let collects = collects.to_vec();
        let blobs = self.blobs.clone();
        let default = self.settings.max_collect_size;
        let work = move |job: &Job| {
            let done = Collection {
                blobs: BTreeMap::new(),
                inline: BTreeMap::new(),
                bytes,
                failure: None,
            };
            let mut collector = Collector {
                origin,
                blobs: &blobs,
                default,
                job,
                done,
                inline_bytes: 0,
            };
            collector.done.failure = collector.all(&collects).err().map(staged);
            Ok(collector.done)
        };
        COPIES.run(work, |_| {}).await.map_err(staged)
    }
}

fn staged(failure: Failure) -> Failure {
    let stage = Stage::Collecting;
    Failure { stage, ..failure }
}

/// Paths below an open directory.
struct Selected {
    directory: OwnedFd,
    /// What the spec calls that directory.
    named: PathBuf,
    paths: Vec<PathBuf>,
    by_pattern: bool,
}

struct Collector<'a, W> {
    origin: Origin,
    blobs: &'a Blobs,
    default: Size,
    job: &'a Job,
    done: Collection<W>,
    inline_bytes: u64,
}

impl<W: Write> Collector<'_, W> {
    fn all(&mut self, collects: &[Collect]) -> Result<()> {
        // All are opened first, so that no link that one collect brings can lead a later one astray.
        let open = |collect| self.job.check().and_then(|()| Destination::of(collect));
        let destinations = Vec::from_iter(collects.iter().map(open));
        let mut failures = collects.iter().zip(destinations).filter_map(|(one, to)| {
            let error = to.and_then(|to| self.one(one, to)).err()?;
            Some(within(format!("cannot collect {:?}", one.path), error))
        });
        let Some(first) = failures.next() else {
            return Ok(());
        };
        Err(match failures.count() {
            0 => first,
            more => Failure {
                message: format!("{}; {more} more failed", first.message),
                ..first
            },
        })
    }

    fn one(&mut self, collect: &Collect, destination: Option<Destination>) -> Result<()> {
        let selected = match self.select(&collect.path)? {
            Some(selected) if !selected.paths.is_empty() => selected,
            _ if collect.optional => return Ok(()),
            _ if in_sandbox(&collect.path).is_some() => {
                return Err(failure("the job left no such file in /sandbox"));
            }
            _ => return Err(failure("the job left no such file")),
        };
        let (value, flag) = match collect.max_bytes {
            Some(max_bytes) => (max_bytes, "max_bytes"),
            None => (self.default, "--max-collect-size"),
        };
        // Everything is measured first, so that too much leaves nothing behind.
        let mut budget = Budget::new(Bound { value, flag });
        let listings =
            Listing::of_all(&selected.directory, &selected.paths, &mut budget, self.job)?;
        let is_link = |entry: &&Entry| matches!(entry.kind, Kind::Link(_));
        if !selected.by_pattern && listings.iter().any(|listing| is_link(&&listing.top)) {
            return Err(listing::not_regular());
        }
        listings
            .iter()
            .try_for_each(|listing| match (&destination, &collect.into) {
                (Some(to), _) if selected.by_pattern => {
                    to.below(&listing.top.path)?.fill(listing, self.job)
                }
                (Some(to), _) => to.fill(listing, self.job),
                (None, into) => self.name(
                    listing,
                    &selected.named,
                    *into == CollectInto::Status(Form::Inline),
                ),
            })?;
        let mut entries = listings
            .iter()
            .flat_map(|listing| [&listing.top].into_iter().chain(&listing.below));
        match entries.find(is_link).filter(|_| destination.is_none()) {
            Some(link) => Err(failure(format!(
                "a status cannot hold the link {:?} (give `to`, or pack it in the job)",
                link.path
            ))),
            None => Ok(()),
        }
    }

    /// A file whose name only looks like a pattern goes before the matches of that pattern.
    fn select(&self, given: &Path) -> Result<Option<Selected>> {
        let above = given.file_name().and(given.parent());
        let name = given.file_name();
        let (named, last) = match above.zip(name).filter(|_| given != Path::new(SANDBOX)) {
            Some((above, name)) => (above.to_owned(), PathBuf::from(name)),
            None => (given.to_owned(), PathBuf::new()),
        };
        let is_there = |directory: &OwnedFd| {
            let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
            !matches!(statat(directory, &last, flags), Err(Errno::NOENT))
        };
        if let Some(directory) = self.enter(&named)?.filter(is_there) {
            return Ok(Some(Selected {
                directory,
                named,
                paths: vec![last],
                by_pattern: false,
            }));
        }
        let Some((named, wild)) = pattern::split(given) else {
            return Ok(None);
        };
        let Some(directory) = self.enter(&named)? else {
            return Ok(None);
        };
        let paths = pattern::find(&directory, &wild, self.job)?;
        Ok(Some(Selected {
            directory,
            named,
            paths,
            by_pattern: true,
        }))
    }

    /// In the sandbox no link is followed. Elsewhere those of the image have to be, such as `/lib`,
    /// and they stay in the container.
    fn enter(&self, path: &Path) -> Result<Option<OwnedFd>> {
        let flags = OFlags::PATH | OFlags::DIRECTORY;
        let entered = match (&self.origin, in_sandbox(path)) {
            (Origin::Sandbox(sandbox), Some(inside)) => listing::enter(
                &open_directory(CWD, sandbox.as_ref()).cannot("open", sandbox)?,
                inside,
            ),
            (Origin::Root(root), Some(inside)) => {
                listing::enter(root, &Path::new(&SANDBOX[1..]).join(inside))
            }
            (Origin::Root(root), None) => open_in_root(root, path, flags),
            (Origin::Sandbox(_), None) => {
                return Err(failure("it is outside the sandbox"));
            }
        };
        match entered {
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            Err(Errno::LOOP) => Err(listing::not_regular()),
            Err(Errno::XDEV) => Err(failure("it leads out of the sandbox")),
            Ok(directory) if is_kernel_file(&directory).cannot("open", path)? => {
                Err(failure("it is the kernel's"))
            }
            entered => entered.cannot("open", path).map(Some),
        }
    }

    /// Enters each regular file in the status, under the path by which the spec would name it.
    fn name(&mut self, listing: &Listing, directory: &Path, is_inline: bool) -> Result<()> {
        let files = [&listing.top].into_iter().chain(&listing.below);
        for entry in files.filter(|entry| matches!(entry.kind, Kind::File)) {
            if self.done.blobs.len() + self.done.inline.len() == MAX_NAMED {
                return Err(failure(format!(
                    "a status names {MAX_NAMED} files at most (pack them in the job)"
                )));
            }
            let name = directory.join(entry.path.strip_prefix(".").unwrap_or(&entry.path));
            let name = name.into_os_string().into_string().map_err(|name| {
                failure(format!(
                    "a status cannot name {name:?}, which is not UTF-8 (pack it in the job)"
                ))
            })?;
            let size = entry.metadata.len();
            let mut content = listing.open(entry)?.take(size);
            if !is_inline {
                self.blobs.check_size(size)?;
                self.done
                    .blobs
                    .insert(name, Content::Blob(self.blobs.add(content, self.job)?.0));
                continue;
            }
            let start = self.inline_bytes;
            if start + size > Run::MAX_INLINE.0 {
                return Err(failure(format!(
                    "an answer holds {} of files at most (collect it as a blob)",
                    Run::MAX_INLINE
                )));
            }
            let copied = io::copy(&mut content, &mut self.done.bytes);
            // After a failure it is unknown where the next would begin.
            self.inline_bytes = copied
                .as_ref()
                .map_or(Run::MAX_INLINE.0, |copied| start + copied);
            copied.cannot("copy", &name)?;
            self.done.inline.insert(name, start..self.inline_bytes);
        }
        Ok(())
    }
}
