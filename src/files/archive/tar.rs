//! Reads ustar, GNU and PAX archives.
//!
//! The tar crate decodes the headers. Its iterator is not used: it reads extension headers of any
//! size into memory, splits binary attributes at newlines, and rejects umoci's unpadded last file.

use std::{
    ffi::OsStr,
    io::{self, Read, Take},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use rustix::fs::Timespec;
use tar::{EntryType, Header};

use super::{Attributes, Entry, Kind, Owner, Tree, damaged, sparse::Map, truncated};
use crate::files::error::{Result, failure};

pub const BLOCK: usize = 512;
/// Of all the extension headers before one entry.
const MAX_EXTENSION_BYTES: u64 = 1 << 20;

/// How it is known that an archive is whole.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// By the block of zeros at its end.
    Marked,
    /// By a digest or the checksum of its compression, so it may stop after any file.
    Checked,
}

impl Ending {
    pub fn of(compressed: bool) -> Self {
        if compressed {
            Self::Checked
        } else {
            Self::Marked
        }
    }
}

/// Whether `block` is a header with the right checksum.
pub fn is_tar(block: &[u8]) -> bool {
    block.len() == BLOCK && {
        let header = Header::from_byte_slice(block);
        let mut summed = header.clone();
        summed.set_cksum();
        matches!((header.cksum(), summed.cksum()), (Ok(a), Ok(b)) if a == b)
    }
}

/// Reads `input` to its very end, where checksums are.
pub fn unpack_tar(input: &mut impl Read, ending: Ending, mut tree: Tree) -> Result<()> {
    add_tar(input, ending, &mut tree)?;
    tree.finish()
}

/// As [`unpack_tar`], into a tree that may get more.
pub fn add_tar(input: &mut impl Read, ending: Ending, tree: &mut Tree) -> Result<()> {
    let mut extensions = Extensions::default();
    let mut first = true;
    while let Some(header) = next_header(input, ending, std::mem::take(&mut first))? {
        let size = header.entry_size().map_err(damaged)?;
        let used = match header.entry_type() {
            kind @ (EntryType::XHeader
            | EntryType::XGlobalHeader
            | EntryType::GNULongName
            | EntryType::GNULongLink) => {
                extensions.read(kind, size, input)?;
                tree.budget.spend(size + BLOCK as u64)?;
                size
            }
            _ => {
                let (entry, size) = std::mem::take(&mut extensions).entry(&header, input)?;
                let mut content = input.by_ref().take(size);
                tree.add(entry, &mut content)?;
                discard(&mut content, tree)?;
                size
            }
        };
        let padding = used.wrapping_neg() % BLOCK as u64;
        io::copy(&mut input.by_ref().take(padding), &mut io::sink()).map_err(damaged)?;
    }
    if extensions.bytes > 0 {
        return Err(truncated());
    }
    discard(input, tree)
}

fn discard(input: &mut impl Read, tree: &mut Tree) -> Result<()> {
    loop {
        match input.read(&mut [0; 4096]).map_err(damaged)? {
            0 => return Ok(()),
            read => tree.budget.spend(read as u64)?,
        }
    }
}

fn next_header(input: &mut impl Read, ending: Ending, first: bool) -> Result<Option<Header>> {
    let mut block = Vec::with_capacity(BLOCK);
    let mut input = input.take(BLOCK as u64);
    input.read_to_end(&mut block).map_err(damaged)?;
    let zeros = block.iter().all(|byte| *byte == 0);
    match block.len() {
        BLOCK if zeros => Ok(None),
        BLOCK if is_tar(&block) => Ok(Some(Header::from_byte_slice(&block).clone())),
        _ if zeros && ending == Ending::Checked => Ok(None),
        _ if first => Err(failure("it is not a tar archive")),
        BLOCK => Err(damaged(io::Error::other("a header has a wrong checksum"))),
        _ => Err(truncated()),
    }
}

/// What the headers before an entry said about it.
#[derive(Default)]
struct Extensions {
    bytes: u64,
    records: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Extensions {
    fn read(&mut self, kind: EntryType, size: u64, input: &mut impl Read) -> Result<()> {
        if self.bytes.saturating_add(size) > MAX_EXTENSION_BYTES {
            return Err(failure("an entry has over 1 MiB of extended headers"));
        }
        let mut data = vec![0; size as usize];
        input.read_exact(&mut data).map_err(damaged)?;
        let text = data.split(|byte| *byte == 0).next().unwrap_or_default();
        match kind {
            EntryType::GNULongName => self.records.push(("path".into(), text.into())),
            EntryType::GNULongLink => self.records.push(("linkpath".into(), text.into())),
            EntryType::XHeader => {
                let mut rest = &data[..];
                while !rest.is_empty() {
                    let record = pax_record(&mut rest).ok_or_else(|| malformed("PAX"))?;
                    self.records.push(record);
                }
            }
            _ => return Ok(()),
        }
        self.bytes += size + BLOCK as u64;
        Ok(())
    }

    fn get(&self, key: &str) -> Option<&[u8]> {
        let record = self.records.iter().rfind(|(k, _)| k == key.as_bytes());
        record.map(|(_, value)| &value[..])
    }

    /// The record `key`, or else the header's `field`, which some writers leave blank for zero.
    fn number<T: TryFrom<u64>>(&self, key: &str, field: io::Result<u64>) -> Result<T> {
        let number = match self.get(key) {
            Some(text) => decimal(text),
            None => Some(field.unwrap_or(0)),
        };
        let number = number.and_then(|number| T::try_from(number).ok());
        number.ok_or_else(|| malformed(key))
    }

    /// Also gives how many bytes of content are next in `input`.
    fn entry(self, header: &Header, input: &mut impl Read) -> Result<(Entry, u64)> {
        let as_path = |bytes: &[u8]| PathBuf::from(OsStr::from_bytes(bytes));
        let path = self.get("GNU.sparse.name").or(self.get("path"));
        let path = as_path(path.unwrap_or(&header.path_bytes()));
        let link = header.link_name_bytes().unwrap_or_default();
        let link = as_path(self.get("linkpath").unwrap_or(&link));
        let mut content = input.take(0);
        let kind = match header.entry_type() {
            EntryType::Regular if path.as_os_str().as_bytes().ends_with(b"/") => Kind::Directory,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let size = self.number("size", header.entry_size())?;
                content.set_limit(size);
                match self.sparse_map(header, &mut content)? {
                    Some(map) => Kind::Sparse(map.holding(content.limit())?),
                    None => Kind::File { size },
                }
            }
            EntryType::Directory => Kind::Directory,
            EntryType::Symlink => Kind::Symlink(link),
            EntryType::Link => Kind::HardLink(link),
            EntryType::Fifo => Kind::Fifo,
            EntryType::Char | EntryType::Block => Kind::Device,
            other => {
                let code = char::from(other.as_byte());
                return Err(failure(format!("{path:?} has the unknown type {code:?}")));
            }
        };
        let entry = Entry {
            path,
            kind,
            attributes: self.attributes(header)?,
        };
        Ok((entry, content.limit()))
    }

    fn sparse_map(&self, header: &Header, content: &mut Take<impl Read>) -> Result<Option<Map>> {
        if header.entry_type().is_gnu_sparse() {
            let header = header.as_gnu().ok_or_else(|| malformed("sparse"))?;
            // The blocks of this form do not count as content.
            return Map::of_gnu(header, content.get_mut()).map(Some);
        }
        if !(self.records.iter()).any(|(key, _)| key.starts_with(b"GNU.sparse.")) {
            return Ok(None);
        }
        let size = (self.get("GNU.sparse.realsize")).or(self.get("GNU.sparse.size"));
        let size = size.and_then(decimal).ok_or_else(|| malformed("sparse"))?;
        let single = self.records.iter().filter_map(|(key, value)| {
            matches!(&key[..], b"GNU.sparse.offset" | b"GNU.sparse.numbytes").then_some(&value[..])
        });
        match (self.get("GNU.sparse.major"), self.get("GNU.sparse.map")) {
            (Some(b"1"), _) => Map::of_lines(size, content),
            (Some(b"0") | None, None | Some(b"")) => Map::of_numbers(size, single),
            (Some(b"0") | None, Some(list)) => {
                Map::of_numbers(size, list.split(|byte| *byte == b','))
            }
            _ => Err(malformed("sparse")),
        }
        .map(Some)
    }

    fn attributes(self, header: &Header) -> Result<Attributes> {
        let owner = Owner {
            uid: self.number("uid", header.uid())?,
            gid: self.number("gid", header.gid())?,
        };
        let whole_seconds = Timespec {
            tv_sec: header.mtime().unwrap_or(0) as i64,
            tv_nsec: 0,
        };
        let modified = self.get("mtime").and_then(pax_time).or(Some(whole_seconds));
        let xattrs = self.records.into_iter().filter_map(|(key, value)| {
            let name = key.strip_prefix(b"SCHILY.xattr.")?;
            Some((OsStr::from_bytes(name).to_owned(), value))
        });
        Ok(Attributes {
            owner,
            mode: header.mode().map_err(damaged)?,
            modified,
            xattrs: xattrs.collect(),
        })
    }
}

pub(super) fn decimal(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.parse().ok()
}

pub(super) fn malformed(what: &str) -> crate::spec::Failure {
    damaged(io::Error::other(format!("a {what} field is malformed")))
}

/// Takes `LENGTH KEY=VALUE\n` off the front. The length counts the whole record.
fn pax_record(rest: &mut &[u8]) -> Option<(Vec<u8>, Vec<u8>)> {
    let space = rest.iter().position(|byte| *byte == b' ')?;
    let length = str::from_utf8(&rest[..space]).ok()?.parse().ok()?;
    let record = rest.split_off(..length)?.get(space + 1..)?;
    let record = record.strip_suffix(b"\n")?;
    let equals = record.iter().position(|byte| *byte == b'=')?;
    Some((record[..equals].into(), record[equals + 1..].into()))
}

fn pax_time(text: &[u8]) -> Option<Timespec> {
    let text = str::from_utf8(text).ok()?;
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    Some(Timespec {
        tv_sec: seconds.parse().ok()?,
        tv_nsec: format!("{fraction:0<9.9}").parse::<u32>().ok()?.into(),
    })
}
