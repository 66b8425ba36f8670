//! Where the entries of a copy go: into the digest that is its key in the cache, or into a tree.

use std::{fs::File, io, path::Path};

use crate::files::{
    archive::{self, Attributes, Ending, Entry, Kind, Owner, Sink, Tree},
    digest::{Digest, Hashing},
    error::{Context, Result},
    job::Job,
};

pub trait Target: Sink {
    fn unpack(&mut self, archive: File, directory: &Path, owner: Option<Owner>) -> Result<()>;
}

impl Target for Tree<'_> {
    fn unpack(&mut self, archive: File, directory: &Path, owner: Option<Owner>) -> Result<()> {
        let (mut content, is_compressed) = archive::decompress(archive)?;
        self.within(directory, owner, |tree| {
            archive::add_tar(&mut content, Ending::of(is_compressed), tree)
        })
    }
}

/// Takes in all of each entry but its time.
pub struct Fingerprint<'a> {
    hash: Hashing<io::Sink>,
    job: &'a Job,
}

impl<'a> Fingerprint<'a> {
    pub fn new(job: &'a Job) -> Self {
        Self {
            hash: Hashing::new(io::sink()),
            job,
        }
    }

    pub fn digest(self) -> Digest {
        self.hash.digest()
    }

    fn add(
        &mut self,
        path: &Path,
        facts: impl std::fmt::Debug,
        content: Option<&File>,
    ) -> Result<()> {
        use io::{Read, Write};
        const PIECE_BYTES: u64 = 8 << 20;
        let mut own = Hashing::new(io::sink());
        if let Some(file) = content {
            let mut file = io::BufReader::with_capacity(64 << 10, file);
            while io::copy(&mut file.by_ref().take(PIECE_BYTES), &mut own).cannot("read", path)? > 0
            {
                self.job.check()?;
            }
        }
        writeln!(self.hash, "{path:?} {facts:?} {}", own.digest()).cannot("read", path)
    }
}

impl Sink for Fingerprint<'_> {
    fn put(&mut self, entry: Entry, content: Option<&File>) -> Result<()> {
        let Attributes {
            owner,
            mode,
            xattrs,
            ..
        } = entry.attributes;
        let kind = match &entry.kind {
            Kind::Symlink(target) => ("link", Some(target)),
            Kind::HardLink(target) => ("name", Some(target)),
            Kind::Directory => ("directory", None),
            Kind::Fifo => ("fifo", None),
            _ => ("file", None),
        };
        self.add(&entry.path, (kind, owner, mode & 0o7777, xattrs), content)
    }
}

impl Target for Fingerprint<'_> {
    fn unpack(&mut self, archive: File, directory: &Path, owner: Option<Owner>) -> Result<()> {
        self.add(directory, ("archive", owner), Some(&archive))
    }
}
