//! Writes entries as a PAX archive.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::unix::ffi::OsStrExt,
};

use tar::{Builder, EntryType, Header};

use super::{Entry, Kind, Sink};
use crate::files::error::{Context, Result};

pub struct Packer<W: Write>(Option<Builder<Gate<W>>>);

/// The tar crate ends an archive also when it is dropped, which would make a broken one look whole.
struct Gate<W> {
    output: W,
    is_open: bool,
}

impl<W: Write> Write for Gate<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.is_open {
            true => self.output.write(bytes),
            false => Ok(bytes.len()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

impl<W: Write> Packer<W> {
    pub fn new(output: W) -> Self {
        let is_open = true;
        Self(Some(Builder::new(Gate { output, is_open })))
    }

    /// A file that has shrunk since it was measured is filled up with zeros.
    pub fn add(&mut self, entry: &Entry, content: impl Read) -> Result<()> {
        let (kind, size, link) = match &entry.kind {
            Kind::File { size } => (EntryType::Regular, *size, None),
            Kind::Directory => (EntryType::Directory, 0, None),
            Kind::Symlink(target) => (EntryType::Symlink, 0, Some(target)),
            Kind::HardLink(target) => (EntryType::Link, 0, Some(target)),
            Kind::Fifo => (EntryType::Fifo, 0, None),
            Kind::Sparse(_) | Kind::Device => return Ok(()),
        };
        let mut header = Header::new_ustar();
        let attributes = &entry.attributes;
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(attributes.mode & 0o7777);
        header.set_uid(attributes.owner.uid.into());
        header.set_gid(attributes.owner.gid.into());
        let mut records: Vec<(String, Vec<u8>)> = Vec::new();
        if let Some(time) = attributes.modified {
            header.set_mtime(time.tv_sec.max(0) as u64);
            let exact = format!("{}.{:09}", time.tv_sec, time.tv_nsec);
            records.extend((time.tv_nsec != 0).then(|| ("mtime".into(), exact.into())));
        }
        let mut name = entry.path.as_os_str().as_bytes().to_vec();
        name.extend(kind.is_dir().then_some(b'/'));
        let link = link.map_or(&[][..], |link| link.as_os_str().as_bytes());
        let fields = header.as_old_mut();
        for (key, text, field) in [
            ("path", &name[..], &mut fields.name),
            ("linkpath", link, &mut fields.linkname),
        ] {
            let fitting = text.len().min(field.len());
            field[..fitting].copy_from_slice(&text[..fitting]);
            records.extend((fitting < text.len()).then(|| (key.into(), text.into())));
        }
        header.set_cksum();
        let xattrs = attributes.xattrs.iter();
        records.extend(
            xattrs.map(|(name, value)| (format!("SCHILY.xattr.{}", name.display()), value.clone())),
        );
        let records = records.iter().map(|(key, value)| (&key[..], &value[..]));
        let written = self.0.as_mut().map_or(Ok(()), |builder| {
            builder.append_pax_extensions(records)?;
            builder.append(&header, content.chain(io::repeat(0)).take(size))
        });
        written.cannot("pack", &entry.path)
    }

    /// Marks the end, and gives the output back, flushed.
    pub fn finish(mut self) -> io::Result<W> {
        let builder = self.0.take().ok_or(io::ErrorKind::InvalidInput)?;
        let mut output = builder.into_inner()?.output;
        output.flush().map(|()| output)
    }
}

impl<W: Write> Drop for Packer<W> {
    fn drop(&mut self) {
        if let Some(builder) = &mut self.0 {
            builder.get_mut().is_open = false;
        }
    }
}

impl<W: Write> Sink for Packer<W> {
    fn put(&mut self, entry: Entry, content: Option<&File>) -> Result<()> {
        match content {
            Some(file) => self.add(&entry, io::BufReader::with_capacity(64 << 10, file)),
            None => self.add(&entry, io::empty()),
        }
    }
}
