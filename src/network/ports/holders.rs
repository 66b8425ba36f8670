//! Finds the sockets that processes hold.

use std::{collections::HashSet, mem::MaybeUninit, path::Path};

use rustix::fs::{Mode, OFlags, RawDir};

/// The inodes of the sockets that these processes hold. It blocks.
pub fn sockets(pids: &[i32]) -> HashSet<u32> {
    let mut inodes = HashSet::new();
    for pid in pids {
        // A process whose first thread has ended shows its descriptors only through the others.
        if !read_table(Path::new(&format!("/proc/{pid}/fd")), &mut inodes)
            && let Ok(threads) = std::fs::read_dir(format!("/proc/{pid}/task"))
        {
            (threads.flatten()).any(|thread| read_table(&thread.path().join("fd"), &mut inodes));
        }
    }
    inodes
}

/// Returns whether the table has any descriptor.
fn read_table(path: &Path, inodes: &mut HashSet<u32>) -> bool {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let Ok(table) = rustix::fs::open(path, flags, Mode::empty()) else {
        return false;
    };
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(&table, &mut buffer);
    let mut any = false;
    while let Some(Ok(entry)) = entries.next() {
        if entry.file_name().to_bytes().starts_with(b".") {
            continue;
        }
        any = true;
        // The link is read, not followed, which could wait for a dead file system.
        let mut link = [0; 32];
        if let Ok(length) = rustix::fs::readlinkat_raw(&table, entry.file_name(), &mut link[..]) {
            inodes.extend(socket_inode(&link[..length]));
        }
    }
    any
}

fn socket_inode(link: &[u8]) -> Option<u32> {
    let digits = link.strip_prefix(b"socket:[")?.strip_suffix(b"]")?;
    str::from_utf8(digits).ok()?.parse().ok()
}
