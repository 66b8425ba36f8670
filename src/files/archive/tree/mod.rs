//! Writes entries below one directory, and resolves every path as if that were the root.
//!
//! The kernel is given one name at a time, relative to an open directory, and never follows a link.

mod copy;
mod resolve;

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs::File,
    io::{Read, Seek, SeekFrom, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
    rc::Rc,
};

use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Timespec},
    io::Errno,
};

use self::resolve::{contained, split};
pub use self::{copy::copy_extents, resolve::MAX_DEPTH};
use super::{
    Attributes, Budget, Entry, IdMaps, Kind, Outline, Owner, attributes, by_descriptor, damaged,
    sparse, truncated,
};
use crate::files::layers::Layers;
use crate::files::{
    error::{Context, Result, failure},
    job::Job,
    reserve::{self, Guarded},
    root::open_in_root,
};

const DISK_BLOCK: u64 = 4096;
const DIRECTORY: OFlags = (OFlags::RDONLY.union(OFlags::DIRECTORY))
    .union(OFlags::NOFOLLOW)
    .union(OFlags::CLOEXEC);

pub fn open_directory(parent: impl AsFd, name: &OsStr) -> rustix::io::Result<OwnedFd> {
    fs::openat(parent, name, DIRECTORY, Mode::empty())
}

struct Directory {
    /// From the root, with no link in it.
    path: PathBuf,
    fd: OwnedFd,
    lower: Layers,
}

pub struct Tree<'a> {
    /// Unset where others are at work, so that no path can be trusted.
    path: Option<PathBuf>,
    /// Where the entries go.
    prefix: PathBuf,
    /// What entries start with, and what takes the place of that.
    renamed: Option<(PathBuf, PathBuf)>,
    root: Rc<Directory>,
    /// Whether entries can delete.
    is_layer: bool,
    ids: IdMaps,
    /// Set for a sandbox, whose files are all the job's and carry no privilege.
    owner: Option<Owner>,
    pub budget: &'a mut Budget,
    job: &'a Job,
    /// Most entries are in the same directory as the one before.
    recent: Option<(PathBuf, Rc<Directory>)>,
    /// What the layer deletes. That applies only to the layers below, wherever it is said.
    deleted: BTreeSet<PathBuf>,
    /// Of directories, which are set last since every new entry changes them.
    times: Vec<(PathBuf, Timespec)>,
    buffer: Vec<u8>,
    outline: Option<&'a Outline>,
}

impl<'a> Tree<'a> {
    /// An image layer in `path`, to be mounted over `lower` (topmost first).
    pub fn layer(
        path: &Path,
        lower: &[PathBuf],
        budget: &'a mut Budget,
        job: &'a Job,
    ) -> Result<Self> {
        let root = open_directory(fs::CWD, path.as_os_str()).cannot("open", path)?;
        let mut tree = Self::new(root, Layers(lower.to_vec()), budget, job);
        (tree.path, tree.is_layer) = (Some(path.to_owned()), true);
        Ok(tree)
    }

    /// A directory that is no layer, so a name that starts with `.wh.` is like any other.
    pub fn plain(path: &Path, budget: &'a mut Budget, job: &'a Job) -> Result<Self> {
        let mut tree = Self::layer(path, &[], budget, job)?;
        tree.is_layer = false;
        Ok(tree)
    }

    /// Tells `outline` which bytes of the archive go into which file.
    pub fn outlined(self, outline: &'a Outline) -> Self {
        Self {
            outline: Some(outline),
            ..self
        }
    }

    fn new(fd: OwnedFd, lower: Layers, budget: &'a mut Budget, job: &'a Job) -> Self {
        let path = PathBuf::new();
        let root = Rc::new(Directory { path, fd, lower });
        Self {
            path: None,
            prefix: PathBuf::new(),
            renamed: None,
            root,
            is_layer: false,
            owner: None,
            ids: IdMaps::default(),
            budget,
            job,
            recent: None,
            deleted: BTreeSet::new(),
            times: Vec::new(),
            buffer: Vec::new(),
            outline: None,
        }
    }

    /// The directory `inside` of the sandbox at `path`, made if it is missing.
    pub fn sandbox(
        path: &Path,
        inside: &Path,
        owner: Owner,
        budget: &'a mut Budget,
        job: &'a Job,
    ) -> Result<Self> {
        let mut tree = Self::plain(path, budget, job)?;
        tree.owner = Some(owner);
        let inside = tree.resolve(&contained(inside)?)?;
        if inside.path.as_os_str().is_empty() {
            return Ok(tree);
        }
        let mut tree = Self::plain(&path.join(&inside.path), tree.budget, job)?;
        tree.owner = Some(owner);
        Ok(tree)
    }

    /// A directory that others use meanwhile, such as the root of a container with `ids`. With
    /// `owner`, all new files are that user's. The calling thread must end with the work.
    pub fn live(
        root: impl AsFd,
        ids: &IdMaps,
        owner: Option<Owner>,
        budget: &'a mut Budget,
        job: &'a Job,
    ) -> Result<Self> {
        let root = open_directory(root, OsStr::new(".")).cannot("open", "/")?;
        ids.assume().cannot("take on the ids of", "/")?;
        let mut tree = Self::new(root, Layers::default(), budget, job);
        (tree.owner, tree.ids) = (owner, ids.clone());
        Ok(tree)
    }

    /// Puts the entries below `directory`, which is made if it is missing. Links still start at
    /// the root.
    pub fn inside(mut self, directory: &Path) -> Result<Self> {
        self.prefix = self.resolve(directory)?.path.clone();
        Ok(self)
    }

    /// Puts what `add` adds below `directory`, and with an `owner` gives all that to this user.
    pub fn within(
        &mut self,
        directory: &Path,
        owner: Option<Owner>,
        add: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        (self.prefix, self.owner) = (self.resolve(directory)?.path.clone(), owner);
        let added = add(self);
        (self.prefix, self.owner) = (PathBuf::new(), None);
        added
    }

    /// For an archive of the one file or directory `from`, which is to be called `to`.
    pub fn renaming(mut self, from: PathBuf, to: PathBuf) -> Self {
        self.renamed = Some((contained(&from).unwrap_or(from), to));
        self
    }

    pub fn add(&mut self, entry: Entry, content: &mut impl Read) -> Result<()> {
        self.job.check()?;
        self.budget.count_entry()?;
        let path = &entry.path;
        let Some((parent, name)) = self.locate(path)? else {
            return Ok(());
        };
        if self.is_layer && self.record_deletion(&parent, &name, &entry.kind)? {
            return Ok(());
        }
        reserve::admit(&parent.fd, 0).cannot("create", path)?;
        let attributes = self.allowed(entry.attributes);
        let made = match &entry.kind {
            Kind::File { size } => {
                self.budget.spend(*size)?;
                let file = self.create(&parent, &name)?;
                if let Some(outline) = self.outline {
                    outline.expect_file(parent.path.join(&name), *size);
                }
                self.write_exactly(&file, content, *size, path)?;
                attributes.apply(&file, 0o400)
            }
            Kind::Sparse(map) => {
                let file = self.create(&parent, &name)?;
                self.write_sparse(&file, content, map, path)?;
                attributes.apply(&file, 0o400)
            }
            Kind::Directory if self.merges_through_link(&parent, &name)? => return Ok(()),
            Kind::Directory => return self.make_directory(&parent, &name, attributes).map(drop),
            Kind::HardLink(target) => return self.link(target, &parent, &name),
            Kind::Symlink(target) => {
                self.replace(&parent, &name, || fs::symlinkat(target, &parent.fd, &name))?;
                attributes.apply_at(&parent.fd, &name)
            }
            Kind::Fifo => {
                let mode = Mode::from_raw_mode(attributes.mode & 0o777);
                self.replace(&parent, &name, || fs::mkfifoat(&parent.fd, &name, mode))?;
                // A link may have taken its place, which `chmodat` would follow.
                let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                (fs::openat(&parent.fd, &name, flags, Mode::empty()))
                    .and_then(|fifo| fs::chmod(by_descriptor(&fifo), mode))
                    .and(attributes.apply_at(&parent.fd, &name))
            }
            Kind::Device => Ok(()),
        };
        made.cannot("set the attributes of", path)
    }

    /// Adds one file, whose content `fill` writes.
    pub fn add_file(
        &mut self,
        path: &Path,
        mode: u32,
        fill: impl FnOnce(&mut Self, &File) -> Result<()>,
    ) -> Result<()> {
        self.add_with(path, Attributes::with_mode(mode), fill)
    }

    fn add_with(
        &mut self,
        path: &Path,
        attributes: Attributes,
        fill: impl FnOnce(&mut Self, &File) -> Result<()>,
    ) -> Result<()> {
        self.job.check()?;
        let unnamed = || failure(format!("{path:?} names no file"));
        let (parent, name) = self.locate(path)?.ok_or_else(unnamed)?;
        let file = self.create(&parent, &name)?;
        fill(self, &file)?;
        let attributes = self.allowed(attributes);
        (attributes.apply(&file, 0o400)).cannot("set the attributes of", path)
    }

    /// Writes all of `content`, and tells how much that was.
    pub fn write(&mut self, file: &File, mut content: impl Read, path: &Path) -> Result<u64> {
        self.buffer.resize(128 << 10, 0);
        let mut written = 0;
        loop {
            let read = content.read(&mut self.buffer).map_err(damaged)?;
            if read == 0 {
                return Ok(written);
            }
            self.job.check()?;
            Guarded(file)
                .write_all(&self.buffer[..read])
                .cannot("write", path)?;
            written += read as u64;
        }
    }

    fn write_exactly(
        &mut self,
        file: &File,
        content: impl Read,
        size: u64,
        path: &Path,
    ) -> Result<()> {
        match self.write(file, content.take(size), path)? < size {
            true => Err(truncated()),
            false => Ok(()),
        }
    }

    /// Holes stay holes, and so cost nothing.
    fn write_sparse(
        &mut self,
        mut file: &File,
        content: &mut impl Read,
        map: &sparse::Map,
        path: &Path,
    ) -> Result<()> {
        // First, since XFS fills the gap before a write that makes a file longer.
        file.set_len(map.size).cannot("write", path)?;
        for extent in &map.extents {
            self.budget.spend(extent.length.max(DISK_BLOCK))?;
            file.seek(SeekFrom::Start(extent.offset))
                .cannot("write", path)?;
            self.write_exactly(file, &mut *content, extent.length, path)?;
        }
        Ok(())
    }

    pub fn finish(&self) -> Result<()> {
        // Later entries may have put something else where a directory was.
        let open = |path: &Path| {
            let path = Path::new(".").join(path);
            let how = ResolveFlags::NO_SYMLINKS;
            fs::openat2(&self.root.fd, path, DIRECTORY, Mode::empty(), how)
        };
        for path in &self.deleted {
            self.job.check()?;
            let (parent, name) = split(path).unwrap_or((path, OsStr::new(".")));
            let lower = self.root.lower.descend(parent);
            let hidden = match open(parent) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => continue,
                upper => lower.hide(&upper.cannot("open", parent)?, name),
            };
            hidden
                .cannot("mark as deleted", path)
                .map_err(|failure| match failure.errno {
                    Some(libc::EPERM) => {
                        failure.with_remedy("an overlay cannot hold layers; put --dir on a disk")
                    }
                    _ => failure,
                })?;
        }
        for (path, time) in &self.times {
            if let Ok(directory) = open(path) {
                fs::futimens(directory, &attributes::both(*time)).cannot("date", path)?;
            }
        }
        Ok(())
    }

    fn allowed(&self, attributes: Attributes) -> Attributes {
        self.ids.to_host(match self.owner {
            None => attributes,
            Some(owner) => Attributes {
                owner,
                mode: attributes.mode & 0o777,
                modified: attributes.modified,
                xattrs: Vec::new(),
            },
        })
    }

    /// Whether the entry only deletes. A device does: it is left out, but covers what is below.
    fn record_deletion(&mut self, parent: &Directory, name: &OsStr, kind: &Kind) -> Result<bool> {
        let names = match name.as_bytes().strip_prefix(b".wh.") {
            Some(b".wh..opq") => parent.lower.names().cannot("list", &parent.path)?,
            Some(b"" | b"." | b"..") => return Err(failure(format!("{name:?} deletes nothing"))),
            Some(name) => [OsStr::from_bytes(name).to_owned()].into(),
            None if matches!(kind, Kind::Device) => [name.to_owned()].into(),
            None => return Ok(false),
        };
        let shown = names
            .iter()
            .filter(|name| parent.lower.find(name).is_some());
        self.deleted
            .extend(shown.map(|name| parent.path.join(name)));
        Ok(true)
    }

    /// In a live tree a directory replaces nothing: a link such as `/lib` takes its entries.
    fn merges_through_link(&self, parent: &Directory, name: &OsStr) -> Result<bool> {
        let found =
            (self.path.is_none()).then(|| fs::statat(&parent.fd, name, AtFlags::SYMLINK_NOFOLLOW));
        match found
            .and_then(|found| found.ok())
            .map(|file| FileType::from_raw_mode(file.st_mode))
        {
            None | Some(FileType::Directory) => Ok(false),
            Some(_) => {
                let path = parent.path.join(name);
                let opened = open_in_root(&self.root.fd, &path, OFlags::PATH | OFlags::DIRECTORY);
                let refusal = |_| {
                    failure(format!(
                        "cannot copy a directory onto the file {path:?} (remove that first)"
                    ))
                };
                opened.map(|_| true).map_err(refusal)
            }
        }
    }

    fn make_directory(
        &mut self,
        parent: &Directory,
        name: &OsStr,
        attributes: Attributes,
    ) -> Result<OwnedFd> {
        let path = parent.path.join(name);
        let fd = match open_directory(&parent.fd, name) {
            Ok(fd) => fd,
            Err(_) => self.replace(parent, name, || {
                fs::mkdirat(&parent.fd, name, Mode::RWXU)?;
                open_directory(&parent.fd, name)
            })?,
        };
        (attributes.apply(&fd, 0o700)).cannot("set the attributes of", &path)?;
        // A directory takes a block. Counting it also bounds the memory behind `times`.
        self.budget.spend(DISK_BLOCK)?;
        (self.times).extend(attributes.modified.map(|time| (path, time)));
        Ok(fd)
    }

    fn create(&self, parent: &Directory, name: &OsStr) -> Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let open = || fs::openat(&parent.fd, name, flags, Mode::RUSR | Mode::WUSR);
        self.replace(parent, name, open).map(File::from)
    }

    fn link(&mut self, target: &Path, parent: &Directory, name: &OsStr) -> Result<()> {
        let missing = || failure(format!("{name:?} is a hard link to the missing {target:?}"));
        let (home, original) = self.locate(target)?.ok_or_else(missing)?;
        if home.path == parent.path && original == name {
            return Ok(());
        }
        let source: PathBuf = match fs::statat(&home.fd, &original, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(_) => original.into(),
            Err(_) => home.lower.find(&original).ok_or_else(missing)?.0,
        };
        let link = || fs::linkat(&home.fd, &source, &parent.fd, name, AtFlags::empty());
        // The link may take the place of the target's directory.
        self.recent = None;
        self.replace(parent, name, link)
    }

    /// Calls `make`, and once more with the name freed if it is taken.
    fn replace<T>(
        &self,
        parent: &Directory,
        name: &OsStr,
        make: impl Fn() -> rustix::io::Result<T>,
    ) -> Result<T> {
        let path = parent.path.join(name);
        match make() {
            Err(Errno::EXIST) => {}
            made => return made.cannot("create", &path),
        }
        let old = fs::statat(&parent.fd, name, AtFlags::SYMLINK_NOFOLLOW).cannot("see", &path)?;
        if let Some(outline) = self.outline {
            outline.rescue(&self.root.fd, &path).cannot("read", &path)?;
        }
        let removed = match (FileType::from_raw_mode(old.st_mode), &self.path) {
            (FileType::Directory, Some(root)) => std::fs::remove_dir_all(root.join(&path)),
            _ => fs::unlinkat(&parent.fd, name, AtFlags::empty()).map_err(Into::into),
        };
        removed.cannot("replace", &path)?;
        make().cannot("create", &path)
    }
}
