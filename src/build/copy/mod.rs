//! Turns a `COPY` or an `ADD` into the entries that it writes. Nothing is mounted for it: the layers of
//! both sides are read as overlayfs would read them, so no link leads out of either.

mod chmod;
mod select;
mod target;

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File, Metadata},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use self::select::{Found, follow};
pub use self::{
    chmod::Chmod,
    target::{Fingerprint, Target},
};
use super::{
    context::{Files, is_archive},
    error::{Fault, Result},
    pattern::cleaned,
    plan::{Copy, CopySource},
};
use crate::{
    files::{
        archive::{Attributes, Entry, Kind, MAX_DEPTH, Owner},
        error::Context,
        job::Job,
        layers::Layers,
    },
    rootfs::Accounts,
};

/// A copy with all that it reads.
#[derive(Clone)]
pub struct Copying {
    pub copy: Copy,
    pub from: Files,
    /// A file for each source that is no path, in their order.
    pub written: Vec<PathBuf>,
    /// The layers of the stage, topmost first.
    pub onto: Vec<PathBuf>,
}

/// The ids of `USER[:GROUP]` in these layers. As in Docker, a number alone is also the group.
pub fn owner_in(layers: &[PathBuf], user: &str) -> Result<Owner> {
    if let Ok(id) = user.parse() {
        return Ok(Owner { uid: id, gid: id });
    }
    let account = Accounts::read(layers)?.find(user)?;
    Ok(Owner {
        uid: account.uid,
        gid: account.gid,
    })
}

/// The longest start of `path` that is there, without links, and the rest.
pub fn split_at_missing(layers: &Layers, path: &Path) -> Result<(PathBuf, PathBuf)> {
    let path = cleaned(path);
    for start in path.ancestors() {
        if let Some((_, real)) = follow(layers, start)? {
            return Ok((real, path.strip_prefix(start).unwrap_or(&path).into()));
        }
    }
    Ok((PathBuf::new(), path))
}

/// Writes entries on top of some layers.
pub struct Writer<'a> {
    target: &'a mut dyn Target,
    onto: Layers,
    owner: Option<Owner>,
    chmod: Option<&'a Chmod>,
    /// The directories that it has added, or has found to be there.
    directories: HashSet<PathBuf>,
    /// The first name of each file that has several.
    links: HashMap<(u64, u64), PathBuf>,
}

/// A file that a copy reads.
struct Original<'a> {
    on_host: &'a Path,
    metadata: &'a Metadata,
    is_context: bool,
}

impl<'a> Writer<'a> {
    pub fn new(target: &'a mut dyn Target, onto: &[PathBuf], owner: Option<Owner>) -> Self {
        Self {
            target,
            onto: Layers(onto.into()),
            owner,
            chmod: None,
            directories: HashSet::new(),
            links: HashMap::new(),
        }
    }

    /// Makes those of the directories on the way that are missing.
    pub fn make_directory(&mut self, path: &Path) -> Result<()> {
        let (mut here, missing) = split_at_missing(&self.onto, path)?;
        let Some((Found::Directory(below, _), _)) = follow(&self.onto, &here)? else {
            return Err(Fault::invalid(format!(
                "/{} is not a directory",
                here.display()
            )));
        };
        // A link that leads nowhere yet is left for the tree to follow.
        let is_behind_link = missing
            .iter()
            .next()
            .is_some_and(|name| below.find(name).is_some());
        for name in missing.iter().filter(|_| !is_behind_link) {
            here.push(name);
            if self.directories.insert(here.clone()) {
                let attributes = Attributes {
                    owner: self.owner.unwrap_or_default(),
                    ..Attributes::with_mode(0o755)
                };
                self.target.put(
                    Entry {
                        path: here.clone(),
                        kind: Kind::Directory,
                        attributes,
                    },
                    None,
                )?;
            }
        }
        Ok(())
    }

    /// What the layers have in the directory `path`.
    fn below(&self, path: &Path) -> Result<Option<Layers>> {
        Ok(match follow(&self.onto, path)? {
            Some((Found::Directory(below, _), _)) => Some(below),
            _ => None,
        })
    }

    /// Adds one entry. `below` is what the layers have in the directory of `path`. For a directory it
    /// gives what they have in that.
    fn put(&mut self, original: Original, path: &Path, below: &Layers) -> Result<Layers> {
        let Original {
            on_host, metadata, ..
        } = original;
        let name = path.file_name().unwrap_or_default();
        let refuse = |why| {
            Err(Fault::invalid(format!(
                "cannot copy to /{}: {why}",
                path.display()
            )))
        };
        if name.as_bytes().starts_with(b".wh.") {
            return refuse("in an image such a name marks a deletion");
        }
        match below.find(name).map(|(_, there)| there.file_type()) {
            // A link such as `/lib` takes the directory's entries.
            Some(there) if there.is_symlink() && metadata.is_dir() => match self.below(path)? {
                Some(behind) => return Ok(behind),
                None => return refuse("it is a link to no directory"),
            },
            Some(there) if there.is_dir() && !metadata.is_dir() => {
                return refuse("it is a directory");
            }
            Some(there) if !there.is_dir() && metadata.is_dir() => {
                return refuse("it is not a directory");
            }
            _ => {}
        }
        let mut attributes = Attributes::of(on_host, metadata);
        let own = if original.is_context {
            Owner::default()
        } else {
            attributes.owner
        };
        attributes.owner = self.owner.unwrap_or(own);
        if let Some(chmod) = self.chmod {
            attributes.mode = chmod.apply(attributes.mode, metadata.is_dir());
        }
        let (key, mut content) = ((metadata.dev(), metadata.ino()), None);
        let kind = if metadata.is_dir() {
            self.directories.insert(path.into());
            Kind::Directory
        } else if let Some(first) = self.links.get(&key).filter(|first| *first != path) {
            Kind::HardLink(first.clone())
        } else if metadata.is_symlink() {
            Kind::Symlink(fs::read_link(on_host).cannot("read", on_host)?)
        } else if metadata.is_file() {
            let file = content.insert(open(on_host)?);
            self.links
                .extend((metadata.nlink() > 1).then(|| (key, path.into())));
            Kind::File {
                size: file.metadata().cannot("read", on_host)?.len(),
            }
        } else if metadata.file_type().is_fifo() {
            Kind::Fifo
        } else {
            return Ok(Layers::default());
        };
        self.target.put(
            Entry {
                path: path.into(),
                kind,
                attributes,
            },
            content.as_ref(),
        )?;
        Ok(if metadata.is_dir() {
            below.enter(name)
        } else {
            Layers::default()
        })
    }
}

fn open(path: &Path) -> Result<File> {
    let mut options = File::options();
    Ok(options
        .read(true)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(path)
        .cannot("open", path)?)
}

/// A directory of the source on the way down, which is written once something in it is wanted.
struct Level {
    on_host: PathBuf,
    metadata: Metadata,
    path: PathBuf,
    /// What the layers have there, once it is written.
    below: Option<Layers>,
}

/// The walk through one directory of the source.
struct Descent<'a, 'b> {
    copying: &'a Copying,
    writer: &'a mut Writer<'b>,
    /// That directory from the root of the source, and where its entries go.
    from: &'a Path,
    to: &'a Path,
    top: Layers,
    levels: Vec<Level>,
    job: &'a Job,
}

impl Descent<'_, '_> {
    /// Writes the directories that have waited, and gives what the layers have in the last.
    fn arrive(&mut self) -> Result<Layers> {
        let mut below = &self.top;
        for level in &mut self.levels {
            if level.below.is_none() {
                let original = self.copying.original(&level.on_host, &level.metadata);
                level.below = Some(self.writer.put(original, &level.path, below)?);
            }
            below = level.below.as_ref().unwrap_or(below);
        }
        Ok(below.clone())
    }

    fn walk(&mut self, here: &Layers, at: &Path) -> Result<()> {
        if self.levels.len() > MAX_DEPTH {
            return Err(Fault::invalid(format!(
                "{at:?} is over {MAX_DEPTH} levels deep"
            )));
        }
        let Copying { copy, from, .. } = self.copying;
        for name in here.names().cannot("list", self.from.join(at))? {
            self.job.check()?;
            let inner = at.join(&name);
            let Some((on_host, metadata)) = here.entry(&name).cannot("read", &inner)? else {
                continue;
            };
            let rules = [
                (&*from.ignore, self.from.join(&inner)),
                (&copy.excludes, inner.clone()),
            ];
            let against = Vec::from_iter(rules.iter().filter(|(rules, path)| rules.excludes(path)));
            let path = self.to.join(&inner);
            if metadata.is_dir()
                && against
                    .iter()
                    .all(|(rules, path)| rules.may_include_below(path))
            {
                self.levels.push(Level {
                    on_host,
                    metadata,
                    path,
                    below: None,
                });
                if against.is_empty() {
                    self.arrive()?;
                }
                self.walk(&here.enter(&name), &inner)?;
                self.levels.pop();
            } else if against.is_empty() {
                let below = self.arrive()?;
                self.writer
                    .put(self.copying.original(&on_host, &metadata), &path, &below)?;
            }
        }
        Ok(())
    }
}

impl Copying {
    fn original<'a>(&self, on_host: &'a Path, metadata: &'a Metadata) -> Original<'a> {
        Original {
            on_host,
            metadata,
            is_context: self.from.is_context,
        }
    }

    /// The layers that the copy lies on, as far as it may depend on them.
    pub fn lower(&self) -> &[PathBuf] {
        if self.copy.is_linked { &[] } else { &self.onto }
    }

    pub fn write(&self, target: &mut dyn Target, job: &Job) -> Result<()> {
        let copy = &self.copy;
        let owner = copy
            .owner
            .as_ref()
            .map(|user| owner_in(&self.onto, user))
            .transpose()?;
        let mut writer = Writer::new(target, self.lower(), owner);
        writer.chmod = copy.chmod.as_ref();
        let mut written = self.written.iter();
        // Each has its path, what of that is kept, and whether it is unpacked if it is an archive.
        let mut selected = Vec::new();
        for source in &copy.sources {
            let (name, unpacks) = match source {
                CopySource::Path(pattern) => {
                    let skipped = pattern
                        .split_once("/./")
                        .map_or(0, |(start, _)| cleaned(start).iter().count());
                    for (path, found) in self.from.select(pattern, copy.keeps_parents, job)? {
                        selected.push((
                            path,
                            found,
                            copy.keeps_parents.then_some(skipped),
                            copy.unpacks.unwrap_or(true),
                        ));
                    }
                    continue;
                }
                CopySource::Text { name, .. } => (name.clone(), false),
                CopySource::Url { url, .. } => (name_in(url), copy.unpacks.unwrap_or(false)),
            };
            if let Some(file) = written.next() {
                let found = Found::File(file.clone(), file.metadata().cannot("read", file)?);
                selected.push((cleaned(name), found, None, unpacks));
            }
        }
        let destination = cleaned(&copy.destination);
        let is_directory =
            copy.is_directory || selected.len() > 1 || writer.below(&destination)?.is_some();
        for (path, found, skipped, unpacks) in selected {
            let name = Path::new(path.file_name().unwrap_or_default());
            let kept = PathBuf::from_iter(path.iter().skip(skipped.unwrap_or(usize::MAX)));
            if matches!(found, Found::File(..))
                && copy
                    .excludes
                    .excludes(if skipped.is_some() { &kept } else { name })
            {
                continue;
            }
            let directory = match skipped {
                Some(skipped) => self.write_parents(&mut writer, &path, skipped, &destination)?,
                None => destination.clone(),
            };
            match found {
                Found::Directory(here, from) => {
                    writer.make_directory(&directory)?;
                    let top = writer.below(&directory)?.unwrap_or_default();
                    let (writer, levels) = (&mut writer, Vec::new());
                    Descent {
                        copying: self,
                        writer,
                        from: &from,
                        to: &directory,
                        top,
                        levels,
                        job,
                    }
                    .walk(&here, Path::new(""))?;
                }
                Found::File(on_host, metadata)
                    if unpacks && metadata.is_file() && is_archive(&on_host) =>
                {
                    writer.make_directory(&directory)?;
                    writer.target.unpack(open(&on_host)?, &directory, owner)?;
                }
                Found::File(on_host, metadata) => {
                    let to = if is_directory || skipped.is_some() {
                        directory.join(name)
                    } else {
                        directory
                    };
                    let above = to.parent().unwrap_or(&to);
                    writer.make_directory(above)?;
                    let below = writer.below(above)?.unwrap_or_default();
                    writer.put(self.original(&on_host, &metadata), &to, &below)?;
                }
            }
        }
        Ok(())
    }

    /// Copies the directories of `path` but the first so many, and gives the last of the copies.
    fn write_parents(
        &self,
        writer: &mut Writer,
        path: &Path,
        skipped: usize,
        destination: &Path,
    ) -> Result<PathBuf> {
        writer.make_directory(destination)?;
        let mut from = PathBuf::from_iter(path.iter().take(skipped));
        let mut to = destination.to_owned();
        for name in path.iter().skip(skipped) {
            from.push(name);
            let found = self
                .from
                .layers
                .clone()
                .follow(&from)
                .cannot("read", &from)?;
            if let Some(directory) = found.filter(|found| found.metadata.is_dir()) {
                let below = writer.below(&to)?.unwrap_or_default();
                to.push(name);
                writer.put(
                    self.original(&directory.on_host, &directory.metadata),
                    &to,
                    &below,
                )?;
            }
        }
        Ok(to)
    }
}

/// The last part of a URL's path.
fn name_in(url: &str) -> String {
    let address = url.split(['?', '#']).next().unwrap_or(url);
    let last = address
        .splitn(4, '/')
        .nth(3)
        .and_then(|path| path.rsplit('/').next());
    let name = cleaned(
        &*percent_encoding::percent_decode_str(last.unwrap_or_default()).decode_utf8_lossy(),
    );
    name.file_name()
        .map_or("download".into(), |name| name.to_string_lossy().into())
}
