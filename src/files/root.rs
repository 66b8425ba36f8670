//! The root of a container as its processes see it, and archives into and out of that.
//!
//! Every path is resolved as if it were the root of the host, so no link leads outside.

use std::{
    ffi::{OsStr, OsString},
    fs::{File, Metadata},
    io::{self, BufWriter, Read, Write},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::{
    fs::{self, Mode, OFlags, ResolveFlags},
    io::Errno,
};

use super::{
    Owner,
    archive::{self, Budget, Ending, IdMaps, Packer, Tree, Walk},
    error::{Context, Result, failure},
    http::Bound,
    job::{COPIES, Job},
};
use crate::spec::Size;

/// A rename anywhere on the host makes the kernel give up on a path with `..` in it.
const ATTEMPTS: usize = 100;
/// As in the kernel.
pub const MAX_LINKS_FOLLOWED: u32 = 40;

/// Opens `path` as if `root` were the root of the host.
pub fn open_in_root(root: &OwnedFd, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    open_in_root_with(root, path, flags, ResolveFlags::empty())
}

pub fn open_in_root_with(
    root: &OwnedFd,
    path: &Path,
    flags: OFlags,
    how: ResolveFlags,
) -> rustix::io::Result<OwnedFd> {
    let how = how | ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let open = || fs::openat2(root, path, flags | OFlags::CLOEXEC, Mode::empty(), how);
    let mut attempts = (0..ATTEMPTS).map(|_| open());
    (attempts.find(|opened| !matches!(opened, Err(Errno::AGAIN)))).unwrap_or_else(open)
}

#[derive(Clone)]
pub struct Root {
    pub fd: Arc<OwnedFd>,
    pub ids: IdMaps,
}

/// A file of a container, found and not yet read.
pub struct Found {
    file: File,
    pub metadata: Metadata,
    /// If it is a link: where that leads in the end, from the root.
    pub link: Option<PathBuf>,
    /// What it is called in an archive.
    pub name: PathBuf,
    ids: IdMaps,
}

impl Root {
    /// The caller makes sure afterwards that `pid` was still the container's.
    pub async fn of_process(pid: i32) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let process = fs::open(format!("/proc/{pid}"), flags, Mode::empty())?;
        Ok(Self {
            fd: fs::openat(&process, "root", flags, Mode::empty())?.into(),
            ids: IdMaps::of_process(&process).await?,
        })
    }

    /// For the open root `fd` of a process that cannot end meanwhile.
    pub async fn at(fd: Arc<OwnedFd>, pid: i32) -> io::Result<Self> {
        let ids = IdMaps::of_process(File::open(format!("/proc/{pid}"))?).await?;
        Ok(Self { fd, ids })
    }

    /// As in Docker, a link at the end is followed only before a final `/` or `/.`, and the latter
    /// stands for a directory's contents. A missing file fails with `ENOENT` or `ENOTDIR`.
    pub async fn find(&self, path: &Path) -> Result<Found> {
        let (Self { fd, ids }, path) = (self.clone(), path.to_owned());
        let work = move |_: &Job| {
            let file = open_in_root(&fd, &path, OFlags::PATH | OFlags::NOFOLLOW);
            let file = File::from(file.cannot("open", &path)?);
            let metadata = file.metadata().cannot("open", &path)?;
            if !metadata.is_dir() && archive::is_kernel_file(&file).cannot("open", &path)? {
                return Err(failure(format!(
                    "{path:?} is the kernel's (read it with exec)"
                )));
            }
            let link = metadata.is_symlink().then(|| follow_links(&fd, &path));
            let link = link.transpose().cannot("follow", &path)?;
            Ok(Found {
                link: link.map(|end| end.to_string_lossy().into_owned().into()),
                name: name_in_archive(&path).into(),
                file,
                metadata,
                ids,
            })
        };
        COPIES.run(work, |_| {}).await
    }

    /// Unpacks a tar archive, plain or compressed, into the existing `directory`. Owners are those
    /// of the archive, as the container counts them, unless there is an `owner`. Nothing takes the place of a directory.
    pub async fn unpack(
        &self,
        directory: &Path,
        input: impl Read + Send + 'static,
        owner: Option<Owner>,
        bound: Bound<Size>,
    ) -> Result<()> {
        let root = self.clone();
        let directory = directory.to_owned();
        let work = move |job: &Job| {
            open_in_root(&root.fd, &directory, OFlags::PATH | OFlags::DIRECTORY)
                .cannot("enter", &directory)?;
            let (mut content, compressed) = archive::decompress(input)?;
            let mut budget = Budget::new(bound);
            let tree = Tree::live(&root.fd, &root.ids, owner, &mut budget, job)?;
            archive::unpack_tar(
                &mut content,
                Ending::of(compressed),
                tree.inside(&directory)?,
            )
        };
        COPIES.run(work, |_| {}).await
    }
}

/// `path` with every link in it followed, also one whose target does not exist. Docker's client
/// follows only what it is told, and would put its file in the place of a second link.
fn follow_links(root: &OwnedFd, path: &Path) -> rustix::io::Result<PathBuf> {
    let mut ahead: Vec<OsString> = path.iter().rev().map(Into::into).collect();
    let mut here = PathBuf::from("/");
    let mut followed = 0;
    while let Some(name) = ahead.pop() {
        if name == ".." {
            here.pop();
        } else if name != "." {
            // An absolute name starts again at the root.
            here.push(name);
            let link = open_in_root(root, &here, OFlags::PATH | OFlags::NOFOLLOW);
            if let Ok(target) = link.and_then(|link| fs::readlinkat(link, "", [])) {
                followed += 1;
                if followed > MAX_LINKS_FOLLOWED {
                    return Err(Errno::LOOP);
                }
                here.pop();
                let target = Path::new(OsStr::from_bytes(target.as_bytes()));
                ahead.extend(target.iter().rev().map(Into::into));
            }
        }
    }
    Ok(here)
}

/// What the file at `path` is called in an archive of it.
pub fn name_in_archive(path: &Path) -> &Path {
    let is_contents = path.as_os_str().as_encoded_bytes().ends_with(b"/.");
    let name = path.file_name().filter(|_| !is_contents);
    name.map_or(Path::new("."), Path::new)
}

impl Found {
    /// Writes it, and all below it, as a tar archive.
    pub async fn pack(self, output: impl Write + Send + 'static) -> Result<()> {
        let work = move |job: &Job| {
            let mut packer = Packer::new(BufWriter::with_capacity(64 << 10, output));
            Walk::new(&mut packer, &self.ids, job).tree(self.file, &self.name)?;
            packer.finish().cannot("pack", &self.name).map(drop)
        };
        COPIES.run(work, |_| {}).await
    }
}
