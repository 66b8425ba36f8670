//! An archive without the contents of its files. Together with the unpacked files it gives the archive
//! again, byte for byte, so a layer keeps its digest and is stored only once.
//!
//! On disk it is a zstd stream of parts. `B`, a length and so many bytes are a piece of the archive.
//! `F`, a length, the length of a path and that path stand for a file's content. Each length has
//! eight bytes, the lowest first.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    ffi::OsString,
    fs::File,
    io::{self, BufWriter, Read, Seek, SeekFrom, Write},
    ops::Range,
    os::{
        fd::OwnedFd,
        unix::ffi::{OsStrExt, OsStringExt},
    },
    path::{Path, PathBuf},
};

use rustix::fs::{OFlags, ResolveFlags};
use tempfile::SpooledTempFile;

use super::{Entry, IdMaps, Kind, Packer, Sink, Walk};
use crate::files::{
    digest::{Digest, Hashing},
    error::{Context, Result},
    job::Job,
    root::open_in_root_with,
};

const IN_MEMORY_BYTES: usize = 4 << 20;
const MAX_PATH_BYTES: u64 = 4096;

enum Part {
    /// These bytes of the spool.
    Bytes(Range<u64>),
    File {
        path: PathBuf,
        size: u64,
    },
}

/// It is told of every byte of an archive, and of each file just before that file's content.
pub struct Outline(RefCell<Draft>);

struct Draft {
    parts: Vec<Part>,
    spool: BufWriter<SpooledTempFile>,
    spooled: u64,
    /// Where each file is among the parts.
    files: BTreeMap<PathBuf, usize>,
    /// How much of a file's content has yet to pass.
    pending: u64,
}

/// A reader or writer that tells an outline what passes through it.
pub struct Outlined<'a, T>(pub T, pub &'a Outline);

impl Outline {
    /// A large one waits in `folder`.
    pub fn new(folder: &Path) -> Self {
        Self(RefCell::new(Draft {
            parts: Vec::new(),
            spool: BufWriter::new(tempfile::spooled_tempfile_in(IN_MEMORY_BYTES, folder)),
            spooled: 0,
            files: BTreeMap::new(),
            pending: 0,
        }))
    }

    /// Packs the stored layer `directory`, and gives the digest of that archive.
    pub fn pack(&self, directory: &Path, job: &Job) -> Result<Digest> {
        let mut sink = Packing(Packer::new(Outlined(Hashing::new(io::sink()), self)), self);
        Walk::new(&mut sink, &IdMaps::own_as_root(), job).layer(directory, &[], false)?;
        Ok(sink.0.finish().cannot("pack", directory)?.0.digest())
    }

    fn see(&self, bytes: &[u8]) -> io::Result<()> {
        let draft = &mut *self.0.borrow_mut();
        let content = draft.pending.min(bytes.len() as u64);
        draft.pending -= content;
        let (start, rest) = (draft.spooled, &bytes[content as usize..]);
        draft.spool.write_all(rest)?;
        draft.spooled += rest.len() as u64;
        match draft.parts.last_mut() {
            _ if rest.is_empty() => {}
            Some(Part::Bytes(last)) if last.end == start => last.end = draft.spooled,
            _ => draft.parts.push(Part::Bytes(start..draft.spooled)),
        }
        Ok(())
    }

    /// The next `size` bytes are those of the unpacked file `path`.
    pub(super) fn expect_file(&self, path: PathBuf, size: u64) {
        let draft = &mut *self.0.borrow_mut();
        if size > 0 {
            draft.files.insert(path.clone(), draft.parts.len());
            draft.parts.push(Part::File { path, size });
            draft.pending = size;
        }
    }

    /// Takes in the files at or below `path` of `root`, which a later entry is about to replace.
    pub(super) fn rescue(&self, root: &OwnedFd, path: &Path) -> io::Result<()> {
        let draft = &mut *self.0.borrow_mut();
        let later = draft.files.range(path.to_owned()..).map(|(file, _)| file);
        let doomed = Vec::from_iter(later.take_while(|file| file.starts_with(path)).cloned());
        for (file, index) in doomed
            .iter()
            .filter_map(|file| draft.files.remove_entry(file))
        {
            let start = draft.spooled;
            draft.spooled += io::copy(&mut open(root, &file)?, &mut draft.spool)?;
            draft.parts[index] = Part::Bytes(start..draft.spooled);
        }
        Ok(())
    }

    pub fn write_to(self, output: impl Write) -> io::Result<()> {
        let draft = self.0.into_inner();
        let mut spool = draft.spool.into_inner()?;
        let mut output = zstd::Encoder::new(output, 1)?;
        for part in draft.parts {
            match part {
                Part::Bytes(Range { start, end }) => {
                    output.write_all(&[&b"B"[..], &(end - start).to_le_bytes()].concat())?;
                    spool.seek(SeekFrom::Start(start))?;
                    io::copy(&mut Read::take(&mut spool, end - start), &mut output)?;
                }
                Part::File { path, size } => {
                    let path = path.as_os_str().as_bytes();
                    let lengths = [size, path.len() as u64].map(u64::to_le_bytes);
                    output.write_all(&[b"F", lengths.as_flattened(), path].concat())?;
                }
            }
        }
        output.finish()?.flush()
    }

    /// Writes the archive of which `outline` was stored and whose files are in `root`.
    pub fn fill(outline: File, root: &OwnedFd, output: &mut impl Write) -> io::Result<()> {
        let mut parts = zstd::Decoder::new(outline)?;
        let mut kind = [0];
        while parts.read(&mut kind)? > 0 {
            let length = read_length(&mut parts)?;
            let copied = match &kind {
                b"B" => io::copy(&mut Read::take(&mut parts, length), output)?,
                _ => {
                    let mut path = vec![0; read_length(&mut parts)?.min(MAX_PATH_BYTES) as usize];
                    parts.read_exact(&mut path)?;
                    let file = open(root, OsString::from_vec(path).as_ref())?;
                    io::copy(&mut file.take(length), output)?
                }
            };
            if copied < length {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }
}

fn read_length(input: &mut impl Read) -> io::Result<u64> {
    let mut bytes = [0; 8];
    input.read_exact(&mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}

fn open(root: &OwnedFd, path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK;
    Ok(open_in_root_with(root, path, flags, ResolveFlags::NO_SYMLINKS)?.into())
}

impl<R: Read> Read for Outlined<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(buffer)?;
        self.1.see(&buffer[..read]).map(|()| read)
    }
}

impl<W: Write> Write for Outlined<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.write(bytes)?;
        self.1.see(&bytes[..written]).map(|()| written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

struct Packing<'a, W: Write>(Packer<W>, &'a Outline);

impl<W: Write> Sink for Packing<'_, W> {
    fn put(&mut self, entry: Entry, content: Option<&File>) -> Result<()> {
        let (&Kind::File { size }, Some(file)) = (&entry.kind, content) else {
            return self.0.put(entry, None);
        };
        // The packer has written the header when it first asks for the content.
        let announcement = OnRead(Some(|| self.1.expect_file(entry.path.clone(), size)));
        let content = io::BufReader::with_capacity(size.min(128 << 10) as usize, file);
        self.0.add(&entry, announcement.chain(content))
    }
}

/// Has no bytes, and calls its function when it is read.
struct OnRead<F>(Option<F>);

impl<F: FnOnce()> Read for OnRead<F> {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.take().into_iter().for_each(|call| call());
        Ok(0)
    }
}
