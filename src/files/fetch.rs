//! Puts downloads and host files into a sandbox before its container starts.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    os::unix::{
        ffi::OsStringExt,
        fs::{FileExt, MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use ureq::http::Uri;

use super::{
    Files, Owner, Progress,
    archive::{self, Budget, Ending, Tree},
    digest::{Digest, Hashing},
    error::{Context, Result, failure, printable, within},
    http::{Bound, verify},
    in_sandbox,
    job::{COPIES, Job, Meter},
    progress::Action,
};
use crate::{
    ring::bulk,
    spec::{Fetch, Size},
};

impl Files {
    /// Fetches in order into the fresh directory `sandbox`, which a failure leaves empty.
    /// `report` is called a few times a second while something takes long.
    pub async fn fetch(
        &self,
        fetches: &[Fetch],
        sandbox: &Path,
        owner: Owner,
        mut report: impl FnMut(&Progress),
    ) -> Result<()> {
        for fetch in fetches {
            if let Err(error) = self.fetch_one(fetch, sandbox, owner, &mut report).await {
                let (visit, sandbox) = (self.visit(sandbox), sandbox.to_owned());
                let work = move |_: &Job| {
                    let _visit = visit;
                    empty(&sandbox).cannot("empty", &sandbox)
                };
                drop(COPIES.run(work, |_| {}).await);
                return Err(within(format!("cannot fetch {}", shown(&fetch.url)), error));
            }
        }
        Ok(())
    }

    async fn fetch_one(
        &self,
        fetch: &Fetch,
        sandbox: &Path,
        owner: Owner,
        mut report: impl FnMut(&Progress),
    ) -> Result<()> {
        let digest = fetch.sha256.as_deref().map(str::parse::<Digest>);
        let digest = digest.transpose().map_err(failure)?;
        let (origin, name) = origin(&fetch.url)?;
        let to = fetch.to.as_deref().unwrap_or(Path::new(""));
        let placing = Placing {
            sandbox: sandbox.to_owned(),
            to: in_sandbox(to)?.to_owned(),
            to_is_directory: super::names_directory(to),
            name,
            owner,
            extract: fetch.extract,
            bound: self.settings.fetch_bound(),
        };
        let content = match origin {
            Origin::Web(url) => Origin::Web(self.cache.get(url, digest, &mut report).await?),
            Origin::Host(path) => Origin::Host(path),
        };
        let visit = self.visit(sandbox);
        let work = move |job: &Job| {
            let _visit = visit;
            let meter = job.meter(printable(&placing.name.to_string_lossy()));
            let source = match content {
                Origin::Web(file) => Source::downloaded(file),
                Origin::Host(path) => Source::on_host(&path, digest, placing.bound, &meter),
            };
            placing.place(source?, &meter)
        };
        COPIES.run(work, report).await
    }
}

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
        scheme @ ("http" | "https") => {
            let url = format!("{scheme}://{}", escape(rest)).parse::<Uri>();
            let url = url.map_err(|error| failure(format!("the URL is not valid: {error}")))?;
            let name = last(&unescape(url.path()));
            Ok((Origin::Web(url), name))
        }
        _ => Err(failure("use http://, https://, file:// or a path")),
    }
}

/// Encodes spaces and letters outside ASCII, as a browser does with a pasted address.
fn escape(text: &str) -> String {
    let encode = |byte: u8| match byte.is_ascii_graphic() {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    text.bytes().map(encode).collect()
}

fn unescape(text: &str) -> PathBuf {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        match piece.get(..2).and_then(|digits| hex::decode(digits).ok()) {
            Some(byte) => bytes.extend(byte.into_iter().chain(piece[2..].bytes())),
            None => bytes.extend([b'%'].into_iter().chain(piece.bytes())),
        }
    }
    OsString::from_vec(bytes).into()
}

/// A URL without its password and query, which often are secrets.
pub fn shown(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else {
        return printable(url);
    };
    let rest = rest.split(['?', '#']).next().unwrap_or_default();
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let host = authority.rsplit('@').next().unwrap_or_default();
    printable(&format!("{scheme}://{host}{path}"))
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

/// A regular file that others may be reading too, so it has an offset of its own.
#[derive(Clone)]
struct Source {
    file: Arc<File>,
    offset: u64,
    size: u64,
    mode: u32,
}

impl Source {
    fn downloaded(file: Arc<File>) -> Result<Self> {
        let mut start = [0; 4];
        file.read_at(&mut start, 0).map_err(archive::damaged)?;
        let is_program = start.starts_with(b"#!") || start == *b"\x7fELF";
        Ok(Self {
            size: file.metadata().map_err(archive::damaged)?.len(),
            file,
            offset: 0,
            mode: if is_program { 0o755 } else { 0o644 },
        })
    }

    fn on_host(
        path: &Path,
        sum: Option<Digest>,
        bound: Bound<Size>,
        meter: &Meter,
    ) -> Result<Self> {
        // Opening a device can have effects, and opening a FIFO can block.
        let metadata = fs::metadata(path).cannot("open", path)?;
        if !metadata.is_file() {
            return Err(failure("it is not a regular file (use a mount instead)"));
        }
        if metadata.len() > bound.value.0 {
            return Err(bound.exceeded());
        }
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path);
        let file = file.cannot("open", path)?;
        rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::empty()).cannot("open", path)?;
        let source = Self {
            size: file.metadata().cannot("open", path)?.len(),
            file: Arc::new(file),
            offset: 0,
            mode: metadata.mode(),
        };
        if let Some(expected) = sum {
            meter.begin(Action::Checking, Some(source.size));
            let actual = Hashing::new(meter.reader(source.clone())).finish();
            verify(expected, actual.cannot("read", path)?)?;
        }
        Ok(source)
    }
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.file.read_at(buffer, self.offset)?;
        self.offset += read as u64;
        Ok(read)
    }
}

impl Seek for Source {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let offset = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(step) => self.size.checked_add_signed(step),
            SeekFrom::Current(step) => self.offset.checked_add_signed(step),
        };
        self.offset = offset.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.offset)
    }
}

struct Placing {
    sandbox: PathBuf,
    to: PathBuf,
    to_is_directory: bool,
    /// The last part of the URL.
    name: PathBuf,
    owner: Owner,
    extract: bool,
    bound: Bound<Size>,
}

impl Placing {
    fn place(&self, source: Source, meter: &Meter) -> Result<()> {
        let budget = &mut Budget::new(self.bound);
        let (root, job) = (Path::new(""), &meter.job);
        let tree = |inside, budget| Tree::sandbox(&self.sandbox, inside, self.owner, budget, job);
        if !self.extract {
            meter.begin(Action::Copying, Some(source.size));
            let (path, meter) = (self.file_path(&self.name)?, meter.clone());
            return tree(root, budget)?.add_file(&path, source.mode, |_, file| {
                bulk::copy(&source.file, file, source.size, move |done| {
                    meter.reach(done)
                })
                .cannot("write", &path)
            });
        }
        meter.begin(Action::Unpacking, Some(source.size));
        let directory = &*self.to;
        let (content, compressed) = archive::decompress(meter.reader(source.clone()))?;
        let (start, mut content) = archive::peek(content)?;
        let stem = Path::new(self.name.file_stem().unwrap_or_default());
        let named_tar = [&self.name, stem].iter().any(|name| {
            (name.extension()).is_some_and(|end| end == "tar" || end == "tgz" || end == "tzst")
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
                "it is not tar, zip, gzip or zstd (leave out extract)",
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
