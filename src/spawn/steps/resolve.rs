//! Finds and makes paths inside a root whose content is not trusted.

use std::{
    ffi::CStr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    fs::{FileType, Mode, OFlags, ResolveFlags, mkdirat, mknodat, openat2, readlinkat_raw},
    io::{Errno, Result},
};

const PATH_BYTES: usize = 4096;
/// Dangling links in a row. Each takes three buffers of the stack.
const MAX_LINKS: usize = 8;
/// A rename or mount anywhere on the host can fail a lookup that meets `..`.
const ATTEMPTS: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Directory,
    File,
}

/// No link leads out of `root`, and none of `/proc` is followed at all.
pub fn open_with(
    root: impl AsFd,
    path: &CStr,
    flags: OFlags,
    resolve: ResolveFlags,
) -> Result<OwnedFd> {
    let resolve = resolve | ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let open = |_| openat2(&root, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve);
    let mut attempts = (0..ATTEMPTS).map(open);
    (attempts.find(|result| !matches!(result, Err(Errno::AGAIN)))).unwrap_or(Err(Errno::AGAIN))
}

pub fn open(root: impl AsFd, path: &CStr) -> Result<OwnedFd> {
    open_with(root, path, OFlags::PATH, ResolveFlags::empty())
}

/// `None` if it does not exist.
pub fn find(root: impl AsFd, path: &CStr) -> Result<Option<OwnedFd>> {
    match open(root, path) {
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
        found => found.map(Some),
    }
}

pub fn kind_of(fd: impl AsFd) -> Result<Kind> {
    Ok(
        match FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode) {
            FileType::Directory => Kind::Directory,
            _ => Kind::File,
        },
    )
}

/// Makes what is missing, also where a dangling link points.
pub fn open_or_make(root: BorrowedFd, path: &CStr, kind: Kind) -> Result<OwnedFd> {
    open_or_make_with(root, path, kind, ResolveFlags::empty())
}

pub fn open_or_make_with(
    root: BorrowedFd,
    path: &CStr,
    kind: Kind,
    resolve: ResolveFlags,
) -> Result<OwnedFd> {
    let open = || open_with(root, path, OFlags::PATH, resolve);
    match open() {
        Err(Errno::NOENT) => make(root, path.to_bytes(), kind, MAX_LINKS)?,
        found => return found,
    }
    open()
}

/// A C string on the stack.
struct Buffer([u8; PATH_BYTES]);

impl Buffer {
    fn hold(&mut self, parts: &[&[u8]]) -> Result<&CStr> {
        let mut length = 0;
        for part in parts.iter().chain([&&b"\0"[..]]) {
            let place = self.0.get_mut(length..length + part.len());
            place.ok_or(Errno::NAMETOOLONG)?.copy_from_slice(part);
            length += part.len();
        }
        CStr::from_bytes_with_nul(&self.0[..length]).map_err(|_| Errno::INVAL)
    }
}

fn make(root: BorrowedFd, path: &[u8], kind: Kind, links: usize) -> Result<()> {
    let mut buffer = Buffer([0; PATH_BYTES]);
    // Mostly just the last part is missing.
    let last = path
        .iter()
        .rposition(|&byte| byte == b'/')
        .map_or(0, |slash| slash + 1);
    let mut parent = open(root, buffer.hold(&[&path[..last]])?).ok();
    let mut end = if parent.is_some() { last } else { 0 };
    for name in path[end..].split(|&byte| byte == b'/') {
        let start = end;
        let stop = end + name.len();
        end = stop + 1;
        if name.is_empty() {
            continue;
        }
        let last = path[stop..].iter().all(|&byte| byte == b'/');
        let kind = if last { kind } else { Kind::Directory };
        match open(root, buffer.hold(&[&path[..stop]])?) {
            Err(Errno::NOENT) => {}
            found => {
                parent = Some(found?);
                continue;
            }
        }
        let directory = parent.as_ref().map_or(root, AsFd::as_fd);
        let name = buffer.hold(&[name])?;
        let made = match kind {
            Kind::Directory => mkdirat(directory, name, Mode::from_raw_mode(0o755)),
            Kind::File => mknodat(directory, name, FileType::RegularFile, 0o644.into(), 0),
        };
        match made {
            Err(Errno::EXIST) => {
                make_behind_link(root, &path[..start], directory, name, kind, links)?
            }
            made => made?,
        }
        if !last {
            parent = Some(open(root, buffer.hold(&[&path[..stop]])?)?);
        }
    }
    Ok(())
}

/// `directory` is open at the path `above`.
fn make_behind_link(
    root: BorrowedFd,
    above: &[u8],
    directory: BorrowedFd,
    name: &CStr,
    kind: Kind,
    links: usize,
) -> Result<()> {
    let mut target = [0; PATH_BYTES];
    let length = match readlinkat_raw(directory, name, &mut target[..]) {
        // No link: another container made it in a root that they share.
        Err(Errno::INVAL) => return Ok(()),
        length => length?,
    };
    let target = &target[..length];
    let above = if target.starts_with(b"/") { b"" } else { above };
    let mut buffer = Buffer([0; PATH_BYTES]);
    let path = buffer.hold(&[above, target])?.to_bytes();
    make(root, path, kind, links.checked_sub(1).ok_or(Errno::LOOP)?)
}
