//! Used network namespaces, kept for the next container.
//!
//! A process without the spoiling capabilities can leave three things in a namespace: sockets,
//! what the kernel learns from traffic (TIME_WAIT, TCP metrics, route exceptions), and IPv6 flow
//! labels, which outlive their socket. The host's root can also change the modes and owners of the
//! files in `/proc/net`. A namespace is kept only if it has none of these.

use std::{
    cell::RefCell,
    collections::VecDeque,
    io,
    os::fd::OwnedFd,
    sync::{Arc, Weak},
};

use futures_util::future::try_join3;
use rustix::{
    fs::{Mode, OFlags},
    mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen},
};

use super::{Netns, modes::Modes};
use crate::{ring::Fd, spawn, spec::Failure};

/// Bounds both the idle namespaces and the kept_mounts of those in use.
const CAPACITY: usize = 128;

/// What can be opened only from inside a namespace.
#[derive(Debug)]
pub(super) struct KeptSysfs {
    #[cfg_attr(not(test), expect(dead_code, reason = "held for its superblock"))]
    pub sysfs: Option<Arc<OwnedFd>>,
}

/// The procfs files that show what is left in one namespace.
struct Gauges {
    sockets: Fd,
    devices: Fd,
    /// Absent without IPv6.
    flow_labels: Option<Fd>,
    /// From the first container on that can change them.
    modes: Option<Modes>,
}

struct Entry {
    kept_sysfs: Arc<KeptSysfs>,
    gauges: Gauges,
}

#[derive(Default)]
pub struct Pool {
    idle: RefCell<Vec<(Netns, Entry)>>,
    /// Oldest first. The namespace of a long-lived container drops out, and then costs one
    /// descriptor and is not reused.
    lent: RefCell<VecDeque<Entry>>,
}

impl Pool {
    /// The most descriptors that a pool holds.
    pub const DESCRIPTORS: usize = CAPACITY * Self::DESCRIPTORS_EACH;
    pub const DESCRIPTORS_EACH: usize = 5 + 4;

    /// A namespace that an earlier container has used. It makes no system call.
    pub fn take(&self) -> Option<Netns> {
        let (netns, entry) = self.idle.borrow_mut().pop()?;
        self.lend(entry);
        Some(netns)
    }

    pub(super) fn drop_idle(&self) {
        self.idle.take();
    }

    pub(super) fn idle(&self) -> usize {
        self.idle.borrow().len()
    }

    /// A new namespace that can be given back.
    pub async fn make(&self) -> Result<Netns, Failure> {
        let open = || (mount_sysfs().ok(), open_gauges().ok());
        let (mut netns, (sysfs, files)) = Netns::create_with(open).await?;
        if let Some((sockets, devices, flow_labels)) = files {
            let kept_sysfs = Arc::new(KeptSysfs {
                sysfs: sysfs.map(Arc::new),
            });
            netns.kept_sysfs = Arc::downgrade(&kept_sysfs);
            let gauges = Gauges {
                sockets: sockets.into(),
                devices: devices.into(),
                flow_labels: flow_labels.map(Fd::from),
                modes: None,
            };
            self.lend(Entry { kept_sysfs, gauges });
        }
        Ok(netns)
    }

    /// For a namespace that is lent to a container whose root is the host's. From now on it is kept
    /// only while the modes of its files in `/proc/net` stay as they are.
    pub async fn watch_modes(&self, netns: &Netns) {
        let Some(mut entry) = self.reclaim(&netns.kept_sysfs) else {
            return;
        };
        if entry.gauges.modes.is_none() {
            entry.gauges.modes = modes_of(netns).await.ok();
        }
        if entry.gauges.modes.is_some() {
            self.lend(entry);
        }
    }

    fn lend(&self, entry: Entry) {
        let mut lent = self.lent.borrow_mut();
        if lent.len() == CAPACITY {
            lent.pop_front();
        }
        lent.push_back(entry);
    }

    fn reclaim(&self, kept_sysfs: &Weak<KeptSysfs>) -> Option<Entry> {
        let mut lent = self.lent.borrow_mut();
        let is_it = |entry: &Entry| Arc::as_ptr(&entry.kept_sysfs) == kept_sysfs.as_ptr();
        let index = lent.iter().rposition(is_it)?;
        lent.remove(index)
    }

    /// Keeps the namespace if nothing is left in it, and says whether it did. Every process that
    /// was in it must have ended, and have lacked the means to change its settings.
    pub async fn give_back(&self, netns: Netns) -> bool {
        let Some(entry) = self.reclaim(&netns.kept_sysfs) else {
            return false;
        };
        let has_same_modes = async || match &entry.gauges.modes {
            Some(before) => modes_of(&netns).await.is_ok_and(|now| now == *before),
            None => true,
        };
        let keep = entry.gauges.read_clean().await.unwrap_or(false)
            && has_same_modes().await
            && self.idle.borrow().len() < CAPACITY;
        if keep {
            self.idle.borrow_mut().push((netns, entry));
        }
        keep
    }

    /// Lets go of a namespace from the pool that must not be used again.
    pub fn discard(&self, netns: Netns) {
        self.reclaim(&netns.kept_sysfs);
    }
}

async fn modes_of(netns: &Netns) -> io::Result<Modes> {
    let netns = netns.clone();
    spawn::off_thread(move || netns.enter(|| Ok(Modes::of_this_thread()?))).await?
}

fn mount_sysfs() -> io::Result<OwnedFd> {
    let context = fsopen("sysfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_RDONLY
        | MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    Ok(fsmount(context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

fn open_gauges() -> io::Result<(OwnedFd, OwnedFd, Option<OwnedFd>)> {
    // Without `O_NONBLOCK` the ring would hand each read to a worker thread.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    let folder = rustix::fs::open("/proc/thread-self/net", flags, Mode::empty())?;
    let open = |name| rustix::fs::openat(&folder, name, flags, Mode::empty());
    let flow_labels = match open("ip6_flowlabel") {
        Err(rustix::io::Errno::NOENT) => None,
        opened => Some(opened?),
    };
    Ok((open("sockstat")?, open("dev")?, flow_labels))
}

impl Gauges {
    async fn read_clean(&self) -> io::Result<bool> {
        let flow_labels = async {
            match &self.flow_labels {
                Some(file) => file.read_control().await,
                None => Ok(String::new()),
            }
        };
        let sockets = self.sockets.read_control();
        let devices = self.devices.read_control();
        let (sockets, devices, flow_labels) = try_join3(sockets, devices, flow_labels).await?;
        // The count covers every family, and also sockets that are orphaned or in flight.
        Ok(sockets.starts_with("sockets: used 0\n")
            && sent_nothing(&devices)
            && flow_labels.lines().count() <= 1)
    }
}

/// `/proc/net/dev` has two lines of headings, then `name: counters` for each device: eight of what it has
/// received, and eight of what it has sent. The kernel learns nothing from a broadcast that it does
/// not answer.
fn sent_nothing(devices: &str) -> bool {
    let idle = |line: &str| {
        let counters = line.split_once(':').map(|(_, counters)| counters);
        counters.is_some_and(|counters| {
            counters
                .split_whitespace()
                .skip(8)
                .all(|counter| counter == "0")
        })
    };
    devices.contains("lo:") && devices.lines().skip(2).all(idle)
}
