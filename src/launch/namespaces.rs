//! Tells the namespaces of a process from the launcher's.

use std::{cell::OnceCell, collections::BTreeMap, fs, io, os::unix::fs::MetadataExt, rc::Rc};

use rustix::fs::{Mode, OFlags, fstat, open, openat};

use crate::{spawn::Shared, spec::blueprint::Namespace};

/// The inode of each kind that the kernel has.
type Inodes = Rc<BTreeMap<Namespace, u64>>;

/// The calling thread's, read once: a thread that launches stays in its namespaces.
pub fn own() -> io::Result<Inodes> {
    thread_local!(static OWN: OnceCell<Inodes> = const { OnceCell::new() });
    OWN.with(|own| {
        if let Some(known) = own.get() {
            return Ok(known.clone());
        }
        let mut inodes = BTreeMap::new();
        for (kind, name) in Namespace::FILES {
            match fs::metadata(format!("/proc/thread-self/ns/{name}")) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                found => _ = inodes.insert(kind, found?.ino()),
            }
        }
        Ok(own.get_or_init(|| inodes.into()).clone())
    })
}

/// Those that differ from the launcher's, since joining one's own user namespace is an error.
pub fn to_join(pid: i32) -> io::Result<BTreeMap<Namespace, Shared>> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let folder = open(format!("/proc/{pid}/ns"), flags, Mode::empty())?;
    let own = own()?;
    let mut joins = BTreeMap::new();
    for (kind, name) in Namespace::FILES {
        let Some(&own) = own.get(&kind) else { continue };
        let theirs = openat(&folder, name, OFlags::CLOEXEC, Mode::empty())?;
        if fstat(&theirs)?.st_ino != own {
            joins.insert(kind, theirs.into());
        }
    }
    Ok(joins)
}
