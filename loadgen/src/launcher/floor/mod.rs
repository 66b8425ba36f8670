//! The floor: the kernel's own price for a container, with no parsing, init, logs or records.
//!
//! It makes the namespaces, mounts, masks and limits, and gives up its privileges.
//! It leaves out the device rules and does not bring loopback up, so it errs on the fast side.

mod bundle;
mod image;
mod layer;
mod mounts;

use std::{
    cell::{Cell, RefCell},
    ffi::{CStr, CString},
    fs::File,
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::{ffi::OsStrExt, process::ExitStatusExt},
    },
    path::{Path, PathBuf},
    process::ExitStatus,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::{
    io::Errno,
    pipe::{PipeFlags, pipe_with},
    process::{Pid, Signal, WaitOptions, kill_process, waitpid},
    thread::{self, CapabilitySet, CapabilitySets, LinkNameSpaceType},
};
use tokio::runtime::{Builder, Runtime};

use self::{image::Template, layer::Layer};
use crate::{
    case::{self, Case},
    host::cgroups,
    options::MAX_CONCURRENCY,
    raw,
    status::Status,
    task::Task,
    work::Work,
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

/// More than a job of the floor prints.
const OUTPUT_BYTES: usize = 256;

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
    work: Work,
}

/// What one launch at a time needs, and what it leaves to the next if it may.
struct Slot {
    name: String,
    stack: Box<[u128; 4096]>,
    cgroups: Option<Cgroups>,
    network: Option<File>,
    layer: Option<Layer>,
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
            work: case.work,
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

    pub async fn run(&self, task: &Task) -> Result<Status> {
        let words = task.command().into_iter().map(CString::new);
        let command = words.collect::<Result<Vec<_>, _>>()?;
        let slot = self.slot();
        let id = task.id.clone();
        let run = move |common: &Common| common.run(slot, &id, &command);
        let (status, slot) = self.on_thread(run).await?;
        self.idle.borrow_mut().push(slot);
        Ok(status)
    }

    /// Starts a container that shares no kernel object with another, and sleeps for an hour.
    pub async fn start_sleeper(&self) -> Result<Live> {
        let slot = self.slot();
        let start = |common: &Common| common.start(slot, &[c"/bin/sleep", c"3600"], None, false);
        self.on_thread(start).await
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
                layer: None,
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
        if !recycle {
            self.slot.cgroups = None;
            self.slot.layer = None;
        }
        Ok((ExitStatus::from_raw(exit.as_raw()), self.slot))
    }
}

impl Common {
    /// Runs a job to its end, and leaves the slot ready for the next.
    fn run(&self, slot: Slot, id: &str, command: &[CString]) -> Result<(Status, Slot)> {
        let command: Vec<_> = command.iter().map(CString::as_c_str).collect();
        let (output, stdout) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let live = self.start(slot, &command, Some(stdout.as_fd()), self.recycle)?;
        let (exit, mut slot) = live.reap(self.recycle)?;
        let mut printed = [0; OUTPUT_BYTES];
        let length = match rustix::io::read(output, &mut printed) {
            Err(Errno::AGAIN) => 0,
            other => other?,
        };
        if !exit.success() {
            // What it wrote is not known.
            slot.layer = None;
        }
        if let Some(layer) = &slot.layer {
            layer
                .undo(self.work)
                .context("cannot undo a job's writes")?;
        }
        Ok((
            Status::of_process(id, exit).with_stdout(&printed[..length]),
            slot,
        ))
    }

    fn start(
        &self,
        mut slot: Slot,
        command: &[&CStr],
        stdout: Option<BorrowedFd>,
        recycle: bool,
    ) -> Result<Live> {
        let cgroups = (slot.cgroups.take()).map_or_else(|| self.cgroups(&slot.name), Ok)?;
        if recycle && slot.network.is_none() {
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
                setup: &|| isolate(tasks, network, stdout, enter_root),
                command,
            };
            raw::spawn(&child, &mut slot.stack).context("clone3")
        };
        let pid = match &self.root {
            Root::Bundle(root) => spawn(libc::CLONE_NEWNS, &|| bundle::enter(root))?,
            Root::Image(template) => {
                image::filter_this_thread()?;
                let layer = match slot.layer.take() {
                    Some(layer) => layer,
                    // Only a new overlay forgets that a file of the image was copied up.
                    None if recycle && self.work != Work::Changes => template.new_kept_layer()?,
                    None => template.new_layer()?,
                };
                let pid = spawn(0, &|| template.enter(&layer, network.is_none()))?;
                slot.layer = Some(layer);
                pid
            }
        };
        slot.cgroups = Some(cgroups);
        Ok(Live { pid, slot })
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
fn new_namespace<T: Send>(make: impl FnOnce() -> io::Result<T> + Send) -> Result<T> {
    let made = std::thread::scope(|scope| scope.spawn(make).join());
    Ok(made.map_err(|_| anyhow!("a thread panicked"))??)
}

/// Runs in the child, so it must not allocate.
fn isolate(
    tasks: &[File],
    network: Option<&File>,
    stdout: Option<BorrowedFd>,
    enter_root: &dyn Fn() -> rustix::io::Result<()>,
) -> rustix::io::Result<()> {
    if let Some(stdout) = stdout {
        rustix::stdio::dup2_stdout(stdout)?;
    }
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
