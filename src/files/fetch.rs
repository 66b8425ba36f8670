//! Puts downloads and host files into a container before it starts.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::{self, Read},
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use ureq::http::Uri;

use super::{
    Files, Owner, Progress,
    archive::{self, Budget, Ending, Tree},
    digest::Digest,
    error::{Context, Result, failure, failure_of, printable, within},
    http::{
        Bound,
        url::{self, shown},
    },
    job::{COPIES, Job, Meter},
    place::Target,
    progress::Action,
    reserve,
    source::{Source, open_on_host},
};
use crate::{
    ring::bulk,
    spec::{Failure, Fetch, Size, in_sandbox},
};

/// A fetch whose download, if it needs one, is done.
#[derive(Debug)]
pub(super) struct Obtained {
    fetch: Fetch,
    digest: Option<Digest>,
    content: Origin<Arc<File>>,
    /// The last part of the URL.
    name: PathBuf,
}

fn cannot_fetch(fetch: &Fetch) -> impl Fn(Failure) -> Failure + use<> {
    let what = format!("cannot fetch {}", shown(&fetch.url));
    move |error| within(&what, error)
}

impl Files {
    /// Fetches in order into the fresh directory `sandbox`, which a failure leaves empty. Gives
    /// those that belong elsewhere.
    pub(super) async fn fetch(
        &self,
        fetches: &[Fetch],
        sandbox: &Path,
        owner: Owner,
        mut report: impl FnMut(&Progress),
    ) -> Result<Vec<Obtained>> {
        let mut elsewhere = Vec::new();
        for fetch in fetches {
            let done = match self
                .obtain(fetch, &mut report)
                .await
                .map_err(cannot_fetch(fetch))
            {
                Ok(obtained)
                    if fetch
                        .to
                        .as_deref()
                        .is_some_and(|to| in_sandbox(to).is_none()) =>
                {
                    elsewhere.push(obtained);
                    continue;
                }
                Ok(obtained) => {
                    self.place(
                        obtained,
                        Target::Sandbox(sandbox.into(), owner),
                        sandbox,
                        &mut report,
                    )
                    .await
                }
                Err(error) => Err(error),
            };
            if let Err(error) = done {
                let visit = self.visits.begin(sandbox);
                let sandbox = sandbox.to_owned();
                let work = move |_: &Job| {
                    let _visit = visit;
                    empty(&sandbox).cannot("empty", &sandbox)
                };
                drop(COPIES.run(work, |_| {}).await);
                return Err(error);
            }
        }
        Ok(elsewhere)
    }

    async fn obtain(&self, fetch: &Fetch, report: impl FnMut(&Progress)) -> Result<Obtained> {
        let digest = fetch.sha256.as_deref().map(str::parse::<Digest>);
        let digest = digest.transpose().map_err(failure_of)?;
        let (origin, name) = origin(&fetch.url)?;
        let content = match origin {
            Origin::Web(url) => Origin::Web(self.cache.get(url, digest, report).await?),
            Origin::Host(path) => Origin::Host(path),
        };
        let fetch = fetch.clone();
        Ok(Obtained {
            fetch,
            digest,
            content,
            name,
        })
    }

    /// The work counts as a visit to `sandbox`, wherever the target is.
    pub(super) async fn place(
        &self,
        obtained: Obtained,
        target: Target,
        sandbox: &Path,
        report: impl FnMut(&Progress),
    ) -> Result<()> {
        let Obtained {
            fetch,
            digest,
            content,
            name,
        } = obtained;
        let to = fetch.to.as_deref().unwrap_or(Path::new(""));
        let placing = Placing {
            to: target.locate(to),
            to_is_directory: super::names_directory(to),
            target,
            name,
            extract: fetch.extract,
            bound: self.settings.fetch_bound(),
        };
        let visit = self.visits.begin(sandbox);
        let work = move |job: &Job| {
            let meter = job.meter(printable(&placing.name.to_string_lossy()));
            match content {
                Origin::Web(file) => placing.place(Source::downloaded(&file)?, &meter),
                Origin::Host(path) => {
                    let file = visit.away(job, || open_on_host(&path)).flatten()?;
                    let placed = Source::on_host(&file, digest, placing.bound, &visit, &meter)
                        .and_then(|source| placing.place(source, &meter));
                    // Closing the file can hang too.
                    drop(visit);
                    placed
                }
            }
        };
        COPIES.run(work, report).await.map_err(cannot_fetch(&fetch))
    }
}

#[derive(Debug)]
enum Origin<T> {
    /// A URL, and then its download.
    Web(T),
    Host(PathBuf),
}

/// Where a URL points, and the last part of its path.
fn origin(url: &str) -> Result<(Origin<Uri>, PathBuf)> {
    let last = |path: &Path| path.file_name().unwrap_or_default().into();
    let on_host = |path: PathBuf| Ok((Origin::Host(path.clone()), last(&path)));
    let Some((scheme, rest)) = url
        .trim()
        .split_once("://")
        .filter(|(s, _)| !s.contains('/'))
    else {
        return on_host(url.into());
    };
    match scheme.to_ascii_lowercase().as_str() {
        "file" => on_host(unescape(rest.strip_prefix("localhost").unwrap_or(rest))),
        "http" | "https" => {
            let url = url::parse(url)?;
            let name = last(&unescape(url.path()));
            Ok((Origin::Web(url), name))
        }
        _ => Err(failure("use http://, https://, file:// or a path")),
    }
}

fn unescape(text: &str) -> PathBuf {
    OsString::from_vec(percent_encoding::percent_decode_str(text).collect()).into()
}

fn empty(directory: &Path) -> io::Result<()> {
    fs::read_dir(directory)?.try_for_each(|entry| {
        let entry = entry?;
        match entry.file_type()?.is_dir() {
            true => fs::remove_dir_all(entry.path()),
            false => fs::remove_file(entry.path()),
        }
    })
}

/// A file of the host is not read through the ring: if its file system hung, it would use up the
/// worker threads that all other files share.
fn copy(source: &Source, tree: &mut Tree, to: &File, path: &Path, meter: &Meter) -> Result<()> {
    if let Some(download) = source.download() {
        let meter = meter.clone();
        let place = to.try_clone().cannot("write", path)?;
        let size = source.size;
        let before_chunk = move |done| reserve::admit(&place, size - done).and(meter.reach(done));
        return bulk::copy(download, to, size, before_chunk).cannot("write", path);
    }
    let content = meter.reader(source.clone()).take(source.size);
    match tree.write(to, content, path)? < source.size {
        true => Err(failure("the file shrank while it was copied")),
        false => Ok(()),
    }
}

struct Placing {
    target: Target,
    to: PathBuf,
    to_is_directory: bool,
    /// The last part of the URL.
    name: PathBuf,
    extract: bool,
    bound: Bound<Size>,
}

impl Placing {
    fn place(&self, source: Source, meter: &Meter) -> Result<()> {
        let budget = &mut Budget::new(self.bound);
        let root = Path::new("");
        let job = &meter.job;
        let tree = |inside, budget| self.target.tree(inside, budget, job);
        if !self.extract {
            meter.begin(Action::Copying, Some(source.size));
            let path = self.file_path(&self.name)?;
            let fill = |tree: &mut Tree, file: &_| copy(&source, tree, file, &path, meter);
            return tree(root, budget)?.add_file(&path, source.mode, fill);
        }
        meter.begin(Action::Unpacking, Some(source.size));
        let directory = &*self.to;
        let (content, compressed) = archive::decompress(meter.reader(source.clone()))?;
        let (start, mut content) = archive::peek(content)?;
        let stem = Path::new(self.name.file_stem().unwrap_or_default());
        let named_tar = [&self.name, stem].iter().any(|name| {
            (name.extension()).is_some_and(|end| {
                ["tar", "tgz", "tzst", "txz", "tbz2"]
                    .iter()
                    .any(|ending| end == *ending)
            })
        });
        if archive::is_tar(&start) || named_tar {
            archive::unpack_tar(
                &mut content,
                Ending::of(compressed),
                tree(directory, budget)?,
            )
        } else if compressed {
            let path = self.file_path(stem)?;
            tree(root, budget)?.add_file(&path, source.mode, |tree, file| {
                let size = tree.write(file, content.take(self.bound.value.0 + 1), &path)?;
                tree.budget.spend(size)
            })
        } else if start.starts_with(b"PK") {
            archive::unpack_zip(source, tree(directory, budget)?)
        } else {
            Err(failure(
                "it is not tar, zip, gzip, zstd, xz or bzip2 (leave out extract)",
            ))
        }
    }

    /// Where a single file goes: to `to`, or under its own `name` if that is a directory's.
    fn file_path(&self, name: &Path) -> Result<PathBuf> {
        match self.to.file_name() {
            Some(_) if !self.to_is_directory => Ok(self.to.clone()),
            _ if name.as_os_str().is_empty() => Err(failure("the URL names no file (give `to`)")),
            _ => Ok(self.to.join(name)),
        }
    }
}
