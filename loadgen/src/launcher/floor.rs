//! The floor: the kernel's own price for the built-in bundle, with no parsing and no state.
//!
//! It makes the bundle's namespaces, mounts, masks and limits, and gives up its privileges.
//! It leaves out the device rules and does not bring loopback up, so it errs on the fast side.

use std::{
    cell::{Cell, RefCell},
    ffi::{CStr, CString},
    fs::File,
    os::{
        fd::AsFd,
        unix::{ffi::OsStrExt, process::ExitStatusExt},
    },
    path::{Path, PathBuf},
    process::ExitStatus,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use rustix::{
    fs::{CWD, FileType, Mode, makedev, mkdir, mknodat},
    io::Result as Raw,
    mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_remount, unmount},
    process::{WaitOptions, chdir, pivot_root, waitpid},
    thread::{self, CapabilitySet, CapabilitySets, LinkNameSpaceType},
};

use crate::{host::cgroups, raw, status::Status};

const V1_CONTROLLERS: [&str; 6] = ["memory", "cpu", "cpuacct", "pids", "freezer", "devices"];
const V1_LIMITS: [(&str, &str); 4] = [
    ("memory.limit_in_bytes", "67108864"),
    ("pids.max", "64"),
    ("cpu.shares", "1024"),
    ("cpu.cfs_quota_us", "100000"),
];
const V2_LIMITS: [(&str, &str); 3] = [
    ("memory.max", "67108864"),
    ("pids.max", "64"),
    ("cpu.max", "100000 100000"),
];

pub struct Floor {
    common: Arc<Common>,
    idle: RefCell<Vec<Slot>>,
    slots_made: Cell<u32>,
}

struct Common {
    root: CString,
    /// The directory to make cgroups in, and the limits to set there, for each hierarchy.
    hierarchies: Vec<(PathBuf, Vec<(&'static str, &'static str)>)>,
    v2: bool,
    recycle: bool,
}

/// What one launch at a time needs, and what it leaves to the next if it may.
struct Slot {
    name: String,
    stack: Box<[u128; 4096]>,
    cgroups: Option<Cgroups>,
    network: Option<File>,
}

struct Cgroups {
    /// On v1 each `tasks` file, on v2 the directory.
    entrances: Vec<File>,
    _dirs: Vec<cgroups::Owned>,
}

impl Floor {
    pub fn new(root: &Path, recycle: bool) -> Result<Self> {
        let v2 = cgroups::is_v2();
        let mut hierarchies: Vec<(PathBuf, Vec<_>)> = Vec::new();
        if v2 {
            hierarchies.push((cgroups::parent_for("cpu")?, V2_LIMITS.into()));
        }
        for controller in V1_CONTROLLERS.into_iter().filter(|_| !v2) {
            let parent = cgroups::parent_for(controller)?;
            let own = |(file, _): &(&str, &str)| file.split('.').next() == Some(controller);
            let limits = V1_LIMITS.into_iter().filter(own);
            match hierarchies.iter_mut().find(|(known, _)| *known == parent) {
                Some((_, shared)) => shared.extend(limits),
                None => hierarchies.push((parent, limits.collect())),
            }
        }
        let common = Common {
            root: CString::new(root.as_os_str().as_bytes())?,
            hierarchies,
            v2,
            recycle,
        };
        Ok(Self {
            common: Arc::new(common),
            idle: RefCell::default(),
            slots_made: Cell::new(0),
        })
    }

    pub async fn run(&self, id: &str) -> Result<Status> {
        let idle = self.idle.borrow_mut().pop();
        let mut slot = idle.unwrap_or_else(|| {
            let number = self.slots_made.replace(self.slots_made.get() + 1);
            Slot {
                name: format!("loadgen-{}-{number}", std::process::id()),
                stack: Box::new([0; _]),
                cgroups: None,
                network: None,
            }
        });
        let common = Arc::clone(&self.common);
        let launch = move || (common.launch(&mut slot), slot);
        let (exit, slot) = tokio::task::spawn_blocking(launch).await?;
        self.idle.borrow_mut().push(slot);
        Ok(Status::of_process(id, exit?))
    }

    pub fn stop(&self) {
        self.idle.borrow_mut().clear();
    }
}

impl Common {
    fn launch(&self, slot: &mut Slot) -> Result<ExitStatus> {
        let cgroups = slot
            .cgroups
            .take()
            .map_or_else(|| self.cgroups(&slot.name), Ok)?;
        if self.recycle && slot.network.is_none() {
            slot.network = Some(new_network()?);
        }
        let (tasks, born_in) = match self.v2 {
            true => (&[][..], cgroups.entrances.first().map(File::as_fd)),
            false => (&cgroups.entrances[..], None),
        };
        let network = slot.network.as_ref();
        let always =
            libc::CLONE_NEWPID | libc::CLONE_NEWUTS | libc::CLONE_NEWIPC | libc::CLONE_NEWNS;
        let child = raw::Child {
            namespaces: always | network.map_or(libc::CLONE_NEWNET, |_| 0),
            cgroup: born_in,
            setup: &|| isolate(&self.root, tasks, network),
            program: c"/bin/true",
        };
        let pid = raw::spawn(&child, &mut slot.stack).context("clone3")?;
        let (_, exit) = rustix::io::retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()))?
            .context("the child vanished")?;
        ensure!(
            exit.exit_status() != Some(raw::SETUP_FAILED),
            "the kernel refused a step of the floor"
        );
        slot.cgroups = self.recycle.then_some(cgroups);
        Ok(ExitStatus::from_raw(exit.as_raw()))
    }

    fn cgroups(&self, name: &str) -> Result<Cgroups> {
        let (mut entrances, mut dirs) = (Vec::new(), Vec::new());
        for (parent, limits) in &self.hierarchies {
            let dir = cgroups::Owned::create(parent.join(name))?;
            for (file, value) in limits {
                cgroups::write(dir.path(), file, value)?;
            }
            entrances.push(match self.v2 {
                true => File::open(dir.path())?,
                false => File::options().write(true).open(dir.path().join("tasks"))?,
            });
            dirs.push(dir);
        }
        Ok(Cgroups {
            entrances,
            _dirs: dirs,
        })
    }
}

fn new_network() -> Result<File> {
    let make = || raw::unshare_network().and_then(|()| File::open("/proc/thread-self/ns/net"));
    let made = std::thread::spawn(make).join().ok();
    Ok(made.context("cannot make a network namespace")??)
}

/// Runs in the child, so it must not allocate.
fn isolate(root: &CStr, tasks: &[File], network: Option<&File>) -> Raw<()> {
    for file in tasks {
        rustix::io::write(file, b"0")?;
    }
    if let Some(network) = network {
        thread::move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?;
    }
    mount_bind(root, root)?;
    chdir(root)?;
    mount_kernel_files()?;
    mask()?;
    mount_remount(c".", MountFlags::BIND | MountFlags::RDONLY, c"")?;
    pivot_root(c".", c".")?;
    unmount(c".", UnmountFlags::DETACH)?;
    rustix::system::sethostname(b"bench")?;
    let kept = CapabilitySet::AUDIT_WRITE | CapabilitySet::KILL | CapabilitySet::NET_BIND_SERVICE;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    thread::set_capabilities(None, sets)?;
    thread::set_no_new_privs(true)
}

fn mount_kernel_files() -> Raw<()> {
    let none = MountFlags::empty();
    mount(c"proc", c"proc", c"proc", none, None)?;
    mount(c"tmpfs", c"dev", c"tmpfs", MountFlags::NOSUID, c"mode=755")?;
    let nodes = [
        c"dev/null",
        c"dev/zero",
        c"dev/full",
        c"dev/random",
        c"dev/urandom",
    ];
    for (node, minor) in nodes.into_iter().zip([3, 5, 7, 8, 9]) {
        let mode = Mode::from_raw_mode(0o666);
        mknodat(
            CWD,
            node,
            FileType::CharacterDevice,
            mode,
            makedev(1, minor),
        )?;
    }
    for (kind, dir, options) in [
        (c"devpts", c"dev/pts", c"newinstance"),
        (c"tmpfs", c"dev/shm", c"mode=1777"),
        (c"mqueue", c"dev/mqueue", c""),
    ] {
        mkdir(dir, Mode::from_raw_mode(0o755))?;
        mount(kind, dir, kind, none, options)?;
    }
    mount(c"sysfs", c"sys", c"sysfs", MountFlags::RDONLY, None)
}

fn mask() -> Raw<()> {
    let if_there = |result: Raw<()>| match result {
        Err(rustix::io::Errno::NOENT) => Ok(()),
        other => other,
    };
    for file in [c"proc/kcore", c"proc/keys", c"proc/timer_list"] {
        if_there(mount_bind(c"dev/null", file))?;
    }
    for dir in [c"proc/acpi", c"proc/scsi", c"sys/firmware"] {
        if_there(mount(c"tmpfs", dir, c"tmpfs", MountFlags::RDONLY, None))?;
    }
    for path in [
        c"proc/bus",
        c"proc/fs",
        c"proc/irq",
        c"proc/sys",
        c"proc/sysrq-trigger",
    ] {
        let seal = |()| mount_remount(path, MountFlags::BIND | MountFlags::RDONLY, c"");
        if_there(mount_bind(path, path).and_then(seal))?;
    }
    Ok(())
}
