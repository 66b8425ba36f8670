//! Turns files on disk into entries: a plain tree, or a layer with its deletions.
//!
//! The kernel is given one name at a time and follows no link, so a job that changes the tree
//! meanwhile can lead the walk nowhere else.

use std::{
    collections::{BTreeSet, HashMap},
    ffi::{OsStr, OsString},
    fs::{File, Metadata},
    io,
    os::{
        fd::AsFd,
        unix::{
            ffi::{OsStrExt, OsStringExt},
            fs::{FileTypeExt, MetadataExt},
        },
    },
    path::{Path, PathBuf},
};

use rustix::fs::{self, CWD, Mode, OFlags};

use super::{Attributes, Entry, IdMaps, Kind, MAX_DEPTH, attributes};
use crate::files::{
    error::{Context, Result, failure},
    job::Job,
    layers::{Layers, is_whiteout},
    tree::{self, by_descriptor},
};

const WHITEOUT: &str = ".wh.";
const OPAQUE: &str = ".wh..wh..opq";

/// Takes each directory before what it holds.
pub trait Sink {
    /// `content` is that of a regular file.
    fn put(&mut self, entry: Entry, content: Option<&File>) -> Result<()>;
}

pub struct Walk<'a> {
    sink: &'a mut dyn Sink,
    ids: &'a IdMaps,
    job: &'a Job,
    /// The first name of each file that has several.
    links: HashMap<(u64, u64), PathBuf>,
}

/// A file of any kind. Only a regular file or a directory is really open.
struct Node {
    file: File,
    metadata: Metadata,
}

/// Whether it is in `/proc`, `/sys` or a cgroup, where the host's root may do more than a job.
pub fn is_kernel_file(fd: impl AsFd) -> io::Result<bool> {
    use libc::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, PROC_SUPER_MAGIC, SYSFS_MAGIC};
    let kinds = [
        PROC_SUPER_MAGIC,
        SYSFS_MAGIC,
        CGROUP_SUPER_MAGIC,
        CGROUP2_SUPER_MAGIC,
    ];
    Ok(kinds.contains(&fs::fstatfs(fd)?.f_type))
}

impl Node {
    fn open(directory: impl AsFd, name: &OsStr) -> io::Result<Option<Self>> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        match fs::openat(directory, name, flags, Mode::empty()) {
            Err(rustix::io::Errno::NOENT) => Ok(None),
            found => Self::of(found?.into()).map(Some),
        }
    }

    fn of(mut file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        if metadata.is_file() || metadata.is_dir() {
            file = File::open(by_descriptor(&file))?;
        }
        Ok(Self { file, metadata })
    }

    fn names(&self) -> io::Result<BTreeSet<OsString>> {
        let names = tree::names(&self.file, usize::MAX)?.into_iter();
        Ok(names
            .map(|name| OsString::from_vec(name.into_bytes()))
            .collect())
    }

    fn attributes(&self) -> Attributes {
        Attributes::of(&by_descriptor(&self.file), &self.metadata)
    }
}

/// What overlayfs has noted on a file of its upper directory.
fn overlay_attribute<'a>(attributes: &'a Attributes, name: &str) -> Option<&'a [u8]> {
    // Where the trusted attributes are in use, a job can set the user's itself.
    let prefix = if *attributes::PRIVILEGED {
        "trusted"
    } else {
        "user"
    };
    let is_wanted = |key: &OsStr| {
        let rest = key.to_str().and_then(|key| key.split_once(".overlay."));
        rest == Some((prefix, name)) || rest == Some(("user", "opaque")) && name == "opaque"
    };
    let found = attributes.xattrs.iter().find(|(key, _)| is_wanted(key));
    found.map(|(_, value)| &value[..])
}

/// What shows through one directory of a layer.
struct Below {
    lower: Layers,
    /// Those files will not be below the new layer at this path, so it needs copies of them.
    is_copied: bool,
}

impl<'a> Walk<'a> {
    /// Owners are given as a container with `ids` sees them.
    pub fn new(sink: &'a mut dyn Sink, ids: &'a IdMaps, job: &'a Job) -> Self {
        let links = HashMap::new();
        Self {
            sink,
            ids,
            job,
            links,
        }
    }

    /// The file `top`, which may be opened with `O_PATH`, and all below it, under the name `path`.
    /// Devices, sockets and the contents of `/proc` and `/sys` are left out.
    pub fn tree(&mut self, top: File, path: &Path) -> Result<()> {
        self.subtree(&Node::of(top).cannot("open", path)?, path)
    }

    fn subtree(&mut self, node: &Node, path: &Path) -> Result<()> {
        let is_kernels = is_kernel_file(&node.file).cannot("open", path)?;
        if is_kernels && !node.metadata.is_dir() {
            return Ok(());
        }
        self.put(node, node.attributes(), path)?;
        if node.metadata.is_dir() && !is_kernels {
            for name in node.names().cannot("list", path)? {
                let path = path.join(&name);
                if let Some(node) = Node::open(&node.file, &name).cannot("open", &path)? {
                    self.subtree(&node, &path)?;
                }
            }
        }
        Ok(())
    }

    /// What `upper` changes about `lower` (topmost first), in the form of an OCI layer. With
    /// `flatten`, all that the two show together.
    pub fn layer(&mut self, upper: &Path, lower: &[PathBuf], flatten: bool) -> Result<()> {
        let top = File::open(upper).and_then(Node::of).cannot("open", upper)?;
        let root = Layers(lower.to_vec());
        let below = Below {
            lower: root.clone(),
            is_copied: flatten,
        };
        self.changes(Some(&top), &below, &root, Path::new(""))
    }

    fn changes(
        &mut self,
        upper: Option<&Node>,
        below: &Below,
        root: &Layers,
        at: &Path,
    ) -> Result<()> {
        let names = upper.map(Node::names).transpose().cannot("list", at)?;
        let mut names = names.unwrap_or_default();
        if below.is_copied {
            names.extend(below.lower.names().cannot("list", at)?);
        }
        for name in names {
            let path = at.join(&name);
            let own = upper.map_or(Ok(None), |upper| Node::open(&upper.file, &name));
            let (node, is_own) = match own.cannot("open", &path)? {
                Some(own) => (Some(own), true),
                None => (
                    open_below(&below.lower, &name).cannot("open", &path)?,
                    false,
                ),
            };
            let Some(mut node) = node else { continue };
            if is_whiteout(&node.metadata) {
                let mut marker = OsString::from(WHITEOUT);
                marker.push(name);
                self.mark(at.join(marker), below)?;
                continue;
            }
            if name.as_bytes().starts_with(WHITEOUT.as_bytes()) {
                let reason = "in an image such a name marks a deletion (rename it)";
                return Err(failure(format!("cannot keep {path:?}: {reason}")));
            }
            let attributes = node.attributes();
            let noted = |name| overlay_attribute(&attributes, name).filter(|_| is_own);
            let is_opaque = noted("opaque") == Some(b"y");
            let redirect = noted("redirect");
            let is_cut_off = is_opaque || redirect.is_some();
            let (home, original) = origin(redirect, &name, &below.lower, root);
            if noted("metacopy").is_some() {
                let data = open_below(&home, &original).cannot("open", &path)?;
                node.file = data.map_or(node.file, |data| data.file);
            }
            self.put(&node, attributes, &path)?;
            if node.metadata.is_dir() {
                if is_cut_off {
                    self.mark(path.join(OPAQUE), below)?;
                }
                let below = Below {
                    lower: if is_opaque {
                        Layers::default()
                    } else {
                        home.enter(&original)
                    },
                    is_copied: below.is_copied || is_cut_off,
                };
                self.changes(is_own.then_some(&node), &below, root, &path)?;
            }
        }
        Ok(())
    }

    /// An entry that deletes, unless nothing is left below.
    fn mark(&mut self, path: PathBuf, below: &Below) -> Result<()> {
        let entry = Entry {
            path,
            kind: Kind::File { size: 0 },
            attributes: Attributes::default(),
        };
        match below.is_copied {
            true => Ok(()),
            false => self.sink.put(entry, None),
        }
    }

    fn put(&mut self, node: &Node, mut attributes: Attributes, path: &Path) -> Result<()> {
        self.job.check()?;
        if path.iter().count() > MAX_DEPTH {
            return Err(failure(format!("{path:?} is over {MAX_DEPTH} levels deep")));
        }
        let metadata = &node.metadata;
        let kind = node.metadata.file_type();
        let key = (metadata.dev(), metadata.ino());
        let kind = if kind.is_dir() {
            Kind::Directory
        } else if let Some(first) = self.links.get(&key) {
            Kind::HardLink(first.clone())
        } else if kind.is_file() {
            Kind::File {
                size: metadata.len(),
            }
        } else if kind.is_symlink() {
            let target = fs::readlinkat(&node.file, "", []).cannot("read", path)?;
            Kind::Symlink(OsString::from_vec(target.into_bytes()).into())
        } else if kind.is_fifo() {
            Kind::Fifo
        } else {
            return Ok(());
        };
        if metadata.nlink() > 1 && !metadata.is_dir() {
            self.links.entry(key).or_insert_with(|| path.to_owned());
        }
        (attributes.xattrs).retain(|(name, _)| attributes::is_kept(name));
        let content = matches!(kind, Kind::File { .. }).then_some(&node.file);
        let entry = Entry {
            path: path.to_owned(),
            kind,
            attributes: self.ids.to_container(attributes),
        };
        self.sink.put(entry, content)
    }
}

fn open_below(lower: &Layers, name: &OsStr) -> io::Result<Option<Node>> {
    let found = lower.find(name);
    found.map_or(Ok(None), |(path, _)| Node::open(CWD, path.as_os_str()))
}

/// The directory and the name that a file has in the lower layers. A `redirect` says where it was
/// before a rename: from the root, or in the same directory.
fn origin(
    redirect: Option<&[u8]>,
    name: &OsStr,
    here: &Layers,
    root: &Layers,
) -> (Layers, OsString) {
    let path = Path::new(redirect.map_or(name, OsStr::from_bytes));
    let start = if path.has_root() { root } else { here };
    let mut names = path.iter().filter(|name| *name != "/" && *name != "..");
    let last = names.next_back().unwrap_or(name).to_owned();
    (names.fold(start.clone(), |all, name| all.enter(name)), last)
}
