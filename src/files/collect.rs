//! Copies regular files out of a sandbox, trusting nothing that the job left there.

use std::{
    ffi::OsStr,
    fs::File,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat},
    io::Errno,
};

use super::{
    Files,
    archive::{Budget, MAX_DEPTH, open_directory},
    error::{Context, Result, failure, within},
    http::Bound,
    in_sandbox,
    job::{COPIES, Job},
    names_directory,
};
use crate::{
    ring::bulk,
    spec::{Collect, Size, Stage},
};

/// Of one collected directory.
const MAX_ENTRIES: usize = 100_000;

impl Files {
    /// Tries every one of `collects`, and tells of the first that failed.
    pub async fn collect(&self, collects: &[Collect], sandbox: &Path) -> Result<()> {
        if collects.is_empty() {
            return Ok(());
        }
        let (visit, default) = (self.visit(sandbox), self.settings.max_collect_size);
        let (collects, sandbox) = (collects.to_vec(), sandbox.to_owned());
        let work = move |job: &Job| {
            let _visit = visit;
            let mut failures = collects.iter().filter_map(|one| {
                let error = collect(one, &sandbox, default, job).err()?;
                Some(within(format!("cannot collect {:?}", one.path), error))
            });
            let Some(mut first) = failures.next() else {
                return Ok(());
            };
            if let more @ 1.. = failures.count() {
                first.message += &format!("; {more} more failed");
            }
            Err(first)
        };
        COPIES.run(work, |_| {}).await.map_err(|mut error| {
            error.stage = Stage::Collecting;
            error
        })
    }
}

fn collect(collect: &Collect, sandbox: &Path, default: Size, job: &Job) -> Result<()> {
    let (value, flag) = match collect.max_bytes {
        Some(max_bytes) => (max_bytes, "max_bytes"),
        None => (default, "--max-collect-size"),
    };
    let mut walk = Walk {
        sandbox: open_directory(fs::CWD, sandbox.as_os_str()).cannot("open", sandbox)?,
        budget: Budget::new(Bound { value, flag }),
        files: Vec::new(),
        entries: 0,
        job,
    };
    let path = Path::new(".").join(in_sandbox(&collect.path)?);
    // Everything is measured first, so that too much leaves nothing behind.
    let to = &collect.to;
    match walk.add(&path, 0)? {
        FileType::RegularFile => {
            let is_directory = to.symlink_metadata().is_ok_and(|found| found.is_dir());
            let (mut parent, mut name) = make_parent(to)?;
            if is_directory || names_directory(to) {
                parent = descend(&parent, Path::new(name))?;
                name = path.file_name().unwrap_or_default();
            }
            walk.copy(&walk.files[0], &parent, name)
        }
        FileType::Directory => {
            let (parent, name) = make_parent(to)?;
            let top = descend(&parent, Path::new(name))?;
            walk.files.iter().try_for_each(|file| {
                let inside = file.0.strip_prefix(&path).unwrap_or(&file.0);
                let parent = descend(&top, inside.parent().unwrap_or(inside))?;
                walk.copy(file, &parent, inside.file_name().unwrap_or_default())
            })
        }
        _ => Err(not_regular()),
    }
}

fn not_regular() -> crate::spec::Failure {
    failure("only regular files are collected, and no link is followed")
}

/// Opens the directory that will hold `to`, and gives the name in it.
fn make_parent(to: &Path) -> Result<(OwnedFd, &OsStr)> {
    let name = to.file_name().unwrap_or(OsStr::new("."));
    let parent = to.file_name().and(to.parent()).unwrap_or(to);
    let parent = Path::new(".").join(parent);
    std::fs::create_dir_all(&parent).cannot("create", &parent)?;
    Ok((File::open(&parent).cannot("open", &parent)?.into(), name))
}

/// Makes and opens directories without following a link: the job may have had them as a volume.
fn descend(top: &OwnedFd, path: &Path) -> Result<OwnedFd> {
    let top = top.try_clone().cannot("open", path)?;
    path.iter().try_fold(top, |parent, name| {
        match fs::mkdirat(&parent, name, Mode::from_raw_mode(0o777)) {
            Ok(()) | Err(Errno::EXIST) => open_directory(&parent, name),
            Err(error) => Err(error),
        }
        .cannot("create the directory", path)
    })
}

struct Walk<'a> {
    sandbox: OwnedFd,
    budget: Budget,
    /// With their sizes.
    files: Vec<(PathBuf, u64)>,
    entries: usize,
    job: &'a Job,
}

impl Walk<'_> {
    fn open(&self, path: &Path, flags: OFlags) -> Result<(OwnedFd, Stat)> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let how = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let fd = match fs::openat2(&self.sandbox, path, flags, Mode::empty(), how) {
            Err(Errno::LOOP) => return Err(not_regular()),
            Err(Errno::NOENT) => return Err(failure("the job left no such file in /sandbox")),
            opened => opened.cannot("open", path)?,
        };
        let stat = fs::fstat(&fd).cannot("measure", path)?;
        Ok((fd, stat))
    }

    /// Notes the regular files at or under `path`, and tells what `path` is.
    fn add(&mut self, path: &Path, depth: usize) -> Result<FileType> {
        self.job.check()?;
        self.entries += 1;
        if self.entries > MAX_ENTRIES || depth > MAX_DEPTH {
            return Err(failure(format!(
                "it has over {MAX_ENTRIES} entries or {MAX_DEPTH} levels (pack it in the job)"
            )));
        }
        let (_, stat) = self.open(path, OFlags::PATH)?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        if kind == FileType::RegularFile {
            self.budget.spend(stat.st_size as u64)?;
            self.files.push((path.to_owned(), stat.st_size as u64));
        } else if kind == FileType::Directory {
            let (directory, _) = self.open(path, OFlags::DIRECTORY)?;
            for entry in fs::Dir::new(directory).cannot("list", path)? {
                let entry = entry.cannot("list", path)?;
                let name = OsStr::from_bytes(entry.file_name().to_bytes());
                if name != "." && name != ".." {
                    self.add(&path.join(name), depth + 1)?;
                }
            }
        }
        Ok(kind)
    }

    /// The copy gets its name only when whole, which replaces a link and never writes through one.
    fn copy(&self, (path, size): &(PathBuf, u64), parent: &OwnedFd, name: &OsStr) -> Result<()> {
        self.job.check()?;
        let (from, stat) = self.open(path, OFlags::NONBLOCK | OFlags::NOCTTY)?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
            return Err(not_regular());
        }
        fs::fcntl_setfl(&from, OFlags::empty()).cannot("open", path)?;
        let mode = Mode::from_raw_mode(if stat.st_mode & 0o100 == 0 {
            0o666
        } else {
            0o777
        });
        let partial = format!(".sortie-{:016x}", fastrand::u64(..));
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let to = fs::openat(parent, &partial, flags, mode).cannot("create", name)?;
        let job = self.job.clone();
        let go_on = move |_| job.check().map_err(std::io::Error::other);
        let copied = bulk::copy(&from.into(), &to.into(), *size, go_on)
            .and_then(|()| Ok(fs::renameat(parent, &partial, parent, name)?));
        if copied.is_err() {
            let _ = fs::unlinkat(parent, &partial, AtFlags::empty());
        }
        copied.cannot("write", name)
    }
}
