//! The floor: the kernel's own price for a container, with no parsing, init, logs or records.
//!
//! It makes the namespaces, mounts, masks and limits, and gives up its privileges.
//! It leaves out the device rules and does not bring loopback up, so it errs on the fast side.

mod bundle;
mod image;
mod mounts;

use std::{
    cell::{Cell, RefCell},
    ffi::{CStr, CString},
    fs::File,
    io,
    os::{
        fd::AsFd,
        unix::{ffi::OsStrExt, process::ExitStatusExt},
    },
    path::{Path, PathBuf},
    process::ExitStatus,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::{
    process::{Pid, Signal, WaitOptions, kill_process, waitpid},
    thread::{self, CapabilitySet, CapabilitySets, LinkNameSpaceType},
};
use tokio::runtime::{Builder, Runtime};

use self::image::{Layer, Template};
use crate::{
    case::{self, Case},
    host::cgroups,
    options::MAX_CONCURRENCY,
    raw,
    status::Status,
};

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
    /// Threads of its own, since they get a seccomp filter that no other launcher may inherit.
    threads: Option<Runtime>,
}

enum Root {
    Bundle(CString),
    Image(Template),
}

struct Common {
    root: Root,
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

/// A container whose process is not yet reaped.
pub struct Live {
    pid: Pid,
    slot: Slot,
    _layer: Option<Layer>,
}

impl Floor {
    pub fn new(rootfs: &Path, case: &Case, trial_dir: &Path) -> Result<Self> {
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
            root: match case.jobs[0].root {
                case::Root::Bundle => Root::Bundle(CString::new(rootfs.as_os_str().as_bytes())?),
                _ => Root::Image(Template::new(rootfs, trial_dir)?),
            },
            hierarchies,
            v2,
            recycle: !case.no_recycle,
        };
        let threads = Builder::new_current_thread()
            .max_blocking_threads(MAX_CONCURRENCY as usize)
            .build()?;
        Ok(Self {
            common: Arc::new(common),
            idle: RefCell::default(),
            slots_made: Cell::new(0),
            threads: Some(threads),
        })
    }

    pub async fn run(&self, id: &str) -> Result<Status> {
        let slot = self.slot();
        let run = |it: &Common| {
            it.start(slot, &[c"/bin/true"], it.recycle)?
                .reap(it.recycle)
        };
        let (exit, slot) = self.on_thread(run).await?;
        self.idle.borrow_mut().push(slot);
        Ok(Status::of_process(id, exit))
    }

    /// Starts a container that shares no kernel object with another, and sleeps for an hour.
    pub async fn start_sleeper(&self) -> Result<Live> {
        let slot = self.slot();
        (self.on_thread(|it| it.start(slot, &[c"/bin/sleep", c"3600"], false))).await
    }

    /// Waits for the container's end, and removes all that it had.
    pub async fn remove(&self, id: &str, live: Live) -> Result<Status> {
        let exit = self.on_thread(|_| Ok(live.reap(false)?.0)).await?;
        Ok(Status::of_process(id, exit))
    }

    pub fn stop(&self) {
        self.idle.borrow_mut().clear();
    }

    fn slot(&self) -> Slot {
        self.idle.borrow_mut().pop().unwrap_or_else(|| {
            let number = self.slots_made.replace(self.slots_made.get() + 1);
            Slot {
                name: format!("loadgen-{}-{number}", std::process::id()),
                stack: Box::new([0; _]),
                cgroups: None,
                network: None,
            }
        })
    }

    async fn on_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Common) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let common = Arc::clone(&self.common);
        let threads = self.threads.as_ref().context("the floor has ended")?;
        threads.spawn_blocking(move || work(&common)).await?
    }
}

impl Drop for Floor {
    fn drop(&mut self) {
        if let Some(threads) = self.threads.take() {
            threads.shutdown_background();
        }
    }
}

impl Live {
    pub fn kill(&self) -> Result<()> {
        Ok(kill_process(self.pid, Signal::KILL)?)
    }

    fn reap(mut self, recycle: bool) -> Result<(ExitStatus, Slot)> {
        let wait = || waitpid(Some(self.pid), WaitOptions::empty());
        let (_, exit) = rustix::io::retry_on_intr(wait)?.context("the child vanished")?;
        ensure!(
            exit.exit_status() != Some(raw::SETUP_FAILED),
            "the kernel refused a step of the floor"
        );
        self.slot.cgroups.take_if(|_| !recycle);
        Ok((ExitStatus::from_raw(exit.as_raw()), self.slot))
    }
}

impl Common {
    fn start(&self, mut slot: Slot, command: &[&CStr], keep_network: bool) -> Result<Live> {
        let cgroups = (slot.cgroups.take()).map_or_else(|| self.cgroups(&slot.name), Ok)?;
        if keep_network && slot.network.is_none() {
            let make =
                || raw::unshare_network().and_then(|()| File::open("/proc/thread-self/ns/net"));
            slot.network = Some(new_namespace(make).context("cannot make a network namespace")?);
        }
        let (tasks, born_in) = match self.v2 {
            true => (&[][..], cgroups.entrances.first().map(File::as_fd)),
            false => (&cgroups.entrances[..], None),
        };
        let network = slot.network.as_ref();
        let always = libc::CLONE_NEWPID | libc::CLONE_NEWUTS | libc::CLONE_NEWIPC;
        let mut spawn = |namespaces: i32, enter_root: &dyn Fn() -> rustix::io::Result<()>| {
            let child = raw::Child {
                namespaces: always | namespaces | network.map_or(libc::CLONE_NEWNET, |_| 0),
                cgroup: born_in,
                setup: &|| isolate(tasks, network, enter_root),
                command,
            };
            raw::spawn(&child, &mut slot.stack).context("clone3")
        };
        let (pid, _layer) = match &self.root {
            Root::Bundle(root) => (spawn(libc::CLONE_NEWNS, &|| bundle::enter(root))?, None),
            Root::Image(template) => {
                let layer = template.prepare(&slot.name)?;
                let pid = spawn(0, &|| template.enter(&layer, network.is_none()))?;
                (pid, Some(layer))
            }
        };
        slot.cgroups = Some(cgroups);
        Ok(Live { pid, slot, _layer })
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

/// Runs `make`, which leaves its thread in another namespace, on a thread of its own.
fn new_namespace(make: impl FnOnce() -> io::Result<File> + Send) -> Result<File> {
    let made = std::thread::scope(|scope| scope.spawn(make).join());
    Ok(made.map_err(|_| anyhow!("a thread panicked"))??)
}

/// Runs in the child, so it must not allocate.
fn isolate(
    tasks: &[File],
    network: Option<&File>,
    enter_root: &dyn Fn() -> rustix::io::Result<()>,
) -> rustix::io::Result<()> {
    for file in tasks {
        rustix::io::write(file, b"0")?;
    }
    if let Some(network) = network {
        thread::move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?;
    }
    enter_root()?;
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
