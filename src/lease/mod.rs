//! Leases: what is in use, and who uses it. Only what has no lease may be deleted.
//!
//! A lease is a directory entry named `lease=KIND=KEY=HOLDER`, in the folder of the process that
//! answers for the holder: an engine's, or the service's. So it is seen by every process, and outlasts
//! the one that took it. The entry is a hard link to the empty file `leases` beside it, and needs no
//! inode of its own. A folder also has the entry `lease=KIND=KEY` while any of its holders uses that
//! subject, so it takes no listing to learn that a thing is free.
//!
//! Nobody takes a lock. A user takes its lease and then checks that the thing can still be found.
//! A remover makes the thing impossible to find and then reads the leases. One of the two always
//! sees the other.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use rustix::{
    fs::{AtFlags, FileType, Mode},
    io::Errno,
};

use crate::spec::{Digest, Id, Name};

/// The file that every lease of a folder is a link to.
const ANCHOR: &str = "leases";

/// In sortie's directory: the folders that have leases.
pub const SERVICE_FOLDER: &str = "service";
const ENGINES_FOLDER: &str = "engines";

/// A thing that can be leased. A name is kept as its digest, so that it fits into a file name beside
/// the holder's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    Image(Digest),
    Layer(Digest),
    Volume(Digest),
}

impl Subject {
    pub fn layer(name: &Id) -> Self {
        Self::Layer(Digest::of(name.as_str()))
    }

    pub fn volume(name: &Name) -> Self {
        Self::Volume(Digest::of(name.as_str()))
    }

    fn from_name(name: &str) -> Option<Self> {
        let (kind, key) = name.strip_prefix("lease=")?.split_once('=')?;
        match kind {
            "image" => key.parse().ok().map(Self::Image),
            "layer" => key.parse().ok().map(Self::Layer),
            "volume" => key.parse().ok().map(Self::Volume),
            _ => None,
        }
    }
}

/// The name of its entry, which is a stored format.
impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (kind, key) = match self {
            Self::Image(id) => ("image", id),
            Self::Layer(name) => ("layer", name),
            Self::Volume(name) => ("volume", name),
        };
        write!(f, "lease={kind}={}", key.hex())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Lease {
    pub subject: Subject,
    /// The container that uses the subject.
    pub holder: Id,
}

impl Lease {
    /// `None` for any other entry of a folder, and for a kind that a later release has added.
    fn from_name(name: &str) -> Option<Self> {
        let (subject, holder) = name.rsplit_once('=')?;
        Some(Self {
            subject: Subject::from_name(subject)?,
            holder: holder.parse().ok()?,
        })
    }
}

/// The name of its entry, which is a stored format.
impl fmt::Display for Lease {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}={}", self.subject, self.holder)
    }
}

/// The names in a folder. One that has gone has none.
fn names(folder: &Path) -> io::Result<Vec<String>> {
    match fs::read_dir(folder) {
        Err(error) if is_missing(&error) => Ok(Vec::new()),
        entries => entries?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into()))
            .collect(),
    }
}

fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// The folders of sortie's `directory` that can have leases.
fn folders(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let engines = directory.join(ENGINES_FOLDER);
    let mut folders = vec![directory.join(SERVICE_FOLDER)];
    folders.extend(names(&engines)?.iter().map(|name| engines.join(name)));
    Ok(folders)
}

/// Every lease in sortie's `directory`.
pub fn all(directory: &Path) -> io::Result<Vec<Lease>> {
    let mut leases = Vec::new();
    for folder in folders(directory)? {
        leases.extend(in_folder(&folder)?);
    }
    Ok(leases)
}

/// The containers that use `subject`.
pub fn holders(directory: &Path, subject: &Subject) -> io::Result<BTreeSet<Id>> {
    let mut holders = BTreeSet::new();
    for folder in folders(directory)? {
        match folder.join(subject.to_string()).symlink_metadata() {
            Err(error) if is_missing(&error) => continue,
            entry => entry?,
        };
        let leases = in_folder(&folder)?.into_iter();
        let fitting = leases.filter(|lease| lease.subject == *subject);
        holders.extend(fitting.map(|lease| lease.holder));
    }
    Ok(holders)
}

/// The leases in one folder, whoever has it.
pub fn in_folder(folder: &Path) -> io::Result<Vec<Lease>> {
    let names = names(folder)?;
    Ok(Vec::from_iter(
        names.iter().filter_map(|name| Lease::from_name(name)),
    ))
}

/// Whether all that the owner of `folder` uses has a lease. Engines of earlier releases took none.
pub fn is_complete(folder: &Path) -> bool {
    folder.join(ANCHOR).exists()
}

/// The leases of one folder, for the one process that has locked it.
pub struct Leases {
    folder: File,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    by_holder: HashMap<Id, Vec<Subject>>,
    /// How many holders each subject has.
    counts: HashMap<Subject, usize>,
}

impl Held {
    fn has(&self, lease: &Lease) -> bool {
        let subjects = self.by_holder.get(&lease.holder);
        subjects.is_some_and(|subjects| subjects.contains(&lease.subject))
    }

    fn add(&mut self, Lease { subject, holder }: Lease) {
        *self.counts.entry(subject.clone()).or_default() += 1;
        self.by_holder.entry(holder).or_default().push(subject);
    }

    fn remove(&mut self, Lease { subject, holder }: &Lease) {
        if let Some(subjects) = self.by_holder.get_mut(holder) {
            subjects.retain(|other| other != subject);
            if subjects.is_empty() {
                self.by_holder.remove(holder);
            }
        }
        match self.counts.get_mut(subject) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.counts.remove(subject)),
        }
    }
}

impl Leases {
    /// Takes over the leases that a dead process has left in `folder`.
    pub fn open(folder: &Path) -> io::Result<Self> {
        let leases = Self {
            folder: File::open(folder)?,
            held: Mutex::default(),
        };
        let mut held = leases.held();
        let names = names(folder)?;
        for lease in names.iter().filter_map(|name| Lease::from_name(name)) {
            if !held.counts.contains_key(&lease.subject) {
                leases.link(&lease.subject)?;
            }
            held.add(lease);
        }
        for subject in names.iter().filter_map(|name| Subject::from_name(name)) {
            if !held.counts.contains_key(&subject) {
                leases.unlink(&subject)?;
            }
        }
        drop(held);
        Ok(leases)
    }

    fn held(&self) -> MutexGuard<'_, Held> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes [`is_complete`] true for this folder.
    pub fn mark_complete(&self) -> io::Result<()> {
        self.make_empty_file(ANCHOR)
    }

    fn make_empty_file(&self, name: &str) -> io::Result<()> {
        let mode = Mode::from_raw_mode(0o600);
        match rustix::fs::mknodat(&self.folder, name, FileType::RegularFile, mode, 0) {
            Ok(()) | Err(Errno::EXIST) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    fn link(&self, entry: impl ToString) -> io::Result<()> {
        let name = entry.to_string();
        match rustix::fs::linkat(&self.folder, ANCHOR, &self.folder, &name, AtFlags::empty()) {
            Ok(()) | Err(Errno::EXIST) => Ok(()),
            // The anchor is not made yet, or has all the links that its file system allows.
            Err(_) => self.make_empty_file(&name),
        }
    }

    fn unlink(&self, entry: impl ToString) -> io::Result<()> {
        match rustix::fs::unlinkat(&self.folder, entry.to_string(), AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Taking a lease twice is the same as taking it once.
    pub fn take(&self, lease: Lease) -> io::Result<()> {
        let mut held = self.held();
        if held.has(&lease) {
            return Ok(());
        }
        let is_first = !held.counts.contains_key(&lease.subject);
        if is_first {
            self.link(&lease.subject)?;
        }
        let linked = self.link(&lease);
        match linked {
            Ok(()) => held.add(lease),
            Err(_) if is_first => self.unlink(&lease.subject)?,
            Err(_) => {}
        }
        linked
    }

    pub fn held_by(&self, holder: &Id) -> Vec<Subject> {
        let held = self.held();
        held.by_holder.get(holder).cloned().unwrap_or_default()
    }

    pub fn holders(&self) -> Vec<Id> {
        self.held().by_holder.keys().cloned().collect()
    }

    /// Gives up one lease. It may be repeated.
    pub fn release(&self, lease: &Lease) -> io::Result<()> {
        let mut held = self.held();
        if held.has(lease) {
            self.unlink(lease)?;
            if held.counts[&lease.subject] == 1 {
                self.unlink(&lease.subject)?;
            }
            held.remove(lease);
        }
        Ok(())
    }

    /// Gives up every lease of `holder`. It may be repeated.
    pub fn release_all(&self, holder: &Id) -> io::Result<()> {
        for subject in self.held_by(holder) {
            let holder = holder.clone();
            self.release(&Lease { subject, holder })?;
        }
        Ok(())
    }
}
