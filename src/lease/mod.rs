//! Leases: what is in use, and who uses it. Only what has no lease may be deleted.
//!
//! A lease is a directory entry named `lease=KIND=KEY=HOLDER`, in the folder of the process that
//! answers for the holder: an engine's, or the service's. So it is seen by every process, and outlasts
//! the one that took it. The entry is a hard link to the empty file `leases` beside it, and needs no
//! inode of its own.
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
    path::Path,
    sync::{Mutex, MutexGuard, PoisonError},
};

use rustix::{
    fs::{AtFlags, FileType, Mode},
    io::Errno,
};

use crate::spec::{Digest, Id};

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

    pub fn volume(name: &Id) -> Self {
        Self::Volume(Digest::of(name.as_str()))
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
        let (kind, rest) = name.strip_prefix("lease=")?.split_once('=')?;
        let (key, holder) = rest.split_once('=')?;
        let subject = match kind {
            "image" => Subject::Image(key.parse().ok()?),
            "layer" => Subject::Layer(key.parse().ok()?),
            "volume" => Subject::Volume(key.parse().ok()?),
            _ => return None,
        };
        let holder = holder.parse().ok()?;
        Some(Self { subject, holder })
    }
}

/// The name of its entry, which is a stored format.
impl fmt::Display for Lease {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (kind, key) = match &self.subject {
            Subject::Image(id) => ("image", id),
            Subject::Layer(name) => ("layer", name),
            Subject::Volume(name) => ("volume", name),
        };
        write!(f, "lease={kind}={}={}", key.hex(), self.holder)
    }
}

/// Every lease in sortie's `directory`.
pub fn all(directory: &Path) -> io::Result<Vec<Lease>> {
    let mut leases = in_folder(&directory.join(SERVICE_FOLDER))?;
    let engines = match fs::read_dir(directory.join(ENGINES_FOLDER)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(leases),
        engines => engines?,
    };
    for engine in engines {
        leases.extend(in_folder(&engine?.path())?);
    }
    Ok(leases)
}

/// The containers that use `subject`.
pub fn holders(directory: &Path, subject: &Subject) -> io::Result<BTreeSet<Id>> {
    let leases = all(directory)?.into_iter();
    let fitting = leases.filter(|lease| lease.subject == *subject);
    Ok(fitting.map(|lease| lease.holder).collect())
}

/// The leases in one folder, whoever has it. A folder that has gone has none.
pub fn in_folder(folder: &Path) -> io::Result<Vec<Lease>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(Vec::new());
        }
        entries => entries?,
    };
    let mut leases = Vec::new();
    for entry in entries {
        leases.extend(entry?.file_name().to_str().and_then(Lease::from_name));
    }
    Ok(leases)
}

/// Whether all that the owner of `folder` uses has a lease. Engines of earlier releases took none.
pub fn is_complete(folder: &Path) -> bool {
    folder.join(ANCHOR).exists()
}

/// The leases of one folder, for the one process that has locked it.
pub struct Leases {
    folder: File,
    by_holder: Mutex<HashMap<Id, Vec<Subject>>>,
}

impl Leases {
    /// Takes over the leases that a dead process has left in `folder`.
    pub fn open(folder: &Path) -> io::Result<Self> {
        let mut by_holder = HashMap::<Id, Vec<Subject>>::new();
        for Lease { subject, holder } in in_folder(folder)? {
            by_holder.entry(holder).or_default().push(subject);
        }
        Ok(Self {
            folder: File::open(folder)?,
            by_holder: by_holder.into(),
        })
    }

    fn by_holder(&self) -> MutexGuard<'_, HashMap<Id, Vec<Subject>>> {
        self.by_holder
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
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

    /// Taking a lease twice is the same as taking it once.
    pub fn take(&self, lease: Lease) -> io::Result<()> {
        let name = lease.to_string();
        match rustix::fs::linkat(&self.folder, ANCHOR, &self.folder, &name, AtFlags::empty()) {
            Ok(()) | Err(Errno::EXIST) => {}
            // The anchor is not made yet, or has all the links that its file system allows.
            Err(_) => self.make_empty_file(&name)?,
        }
        let mut by_holder = self.by_holder();
        let subjects = by_holder.entry(lease.holder).or_default();
        if !subjects.contains(&lease.subject) {
            subjects.push(lease.subject);
        }
        Ok(())
    }

    pub fn held_by(&self, holder: &Id) -> Vec<Subject> {
        let by_holder = self.by_holder();
        by_holder.get(holder).cloned().unwrap_or_default()
    }

    pub fn holders(&self) -> Vec<Id> {
        self.by_holder().keys().cloned().collect()
    }

    /// Gives up one lease. It may be repeated.
    pub fn release(&self, lease: &Lease) -> io::Result<()> {
        match rustix::fs::unlinkat(&self.folder, lease.to_string(), AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(error) => return Err(error.into()),
        }
        let mut by_holder = self.by_holder();
        if let Some(subjects) = by_holder.get_mut(&lease.holder) {
            subjects.retain(|subject| *subject != lease.subject);
            if subjects.is_empty() {
                by_holder.remove(&lease.holder);
            }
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
