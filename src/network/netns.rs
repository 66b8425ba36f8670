//! A network namespace, held by a descriptor. It is never bind-mounted, so it cannot outlive both
//! its engine and its container.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::PathBuf,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::{
    sync::{Semaphore, oneshot},
    task::{JoinHandle, spawn_local},
};

use super::{bridge::Link, pool::KeptSysfs};
use crate::{
    spec::{
        Failure, Stage,
        blueprint::{Blueprint, Namespace},
    },
    sys::net,
};

/// The kernel sets namespaces up largely one at a time, so more threads would only wait.
static MAKERS: Semaphore = Semaphore::const_new(4);
const STACK_BYTES: usize = 256 << 10;

#[derive(Clone, Debug)]
pub struct Netns {
    pub(super) fd: Arc<OwnedFd>,
    /// Owned by the pool, which bounds how many there are.
    pub(super) kept_sysfs: Weak<KeptSysfs>,
    /// Of one that was put on the default network ahead of its container.
    pub(super) link: Option<Arc<Link>>,
    /// Whether a container has had such a one.
    pub(super) is_used: bool,
    has_open_ports: Arc<AtomicBool>,
}

impl From<OwnedFd> for Netns {
    fn from(fd: OwnedFd) -> Self {
        Self {
            fd: fd.into(),
            kept_sysfs: Weak::new(),
            link: None,
            is_used: false,
            has_open_ports: Arc::default(),
        }
    }
}

impl Netns {
    /// Whether an earlier container has opened its low ports to every user.
    pub fn has_open_ports(&self) -> bool {
        self.has_open_ports.load(Relaxed)
    }

    pub fn note_open_ports(&self) {
        self.has_open_ports.store(true, Relaxed);
    }

    /// A new one with loopback up, for use by one container.
    pub async fn create() -> Result<Self, Failure> {
        Ok(Self::create_with(|| ()).await?.0)
    }

    /// Also runs `inside` on a thread that is in the new namespace. Each namespace gets its own
    /// thread, because one in a user namespace has no right to go back to where it came from.
    pub(super) async fn create_with<T: Send + 'static>(
        inside: fn() -> T,
    ) -> Result<(Self, T), Failure> {
        let turn = MAKERS.acquire().await;
        let (sender, made) = oneshot::channel();
        let make = move || {
            net::enter_new_namespace()?;
            net::raise_loopback()?;
            io::Result::Ok((Self::current()?, inside()))
        };
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
        let started = thread.spawn(move || {
            let _ = sender.send(make());
            drop(turn);
        });
        started.map_err(cannot_create)?;
        let made = made
            .await
            .unwrap_or_else(|lost| Err(io::Error::other(lost)));
        made.map_err(cannot_create)
    }

    /// That of the calling thread.
    pub(super) fn current() -> io::Result<Self> {
        Ok(OwnedFd::from(File::open("/proc/thread-self/ns/net")?).into())
    }

    /// The namespace that a process is in. The caller checks afterwards that its pidfd is still
    /// of a live process: only then was the number not another's.
    pub fn of_process(pid: i32) -> io::Result<Self> {
        let file = File::open(format!("/proc/{pid}/ns/net"))?;
        Ok(OwnedFd::from(file).into())
    }

    /// Runs `work` with the calling thread in the namespace. The thread has to have the right to come
    /// back, which one in a user namespace may lack.
    pub fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let home = Self::current()?;
        home.join()?;
        let _way_back = WayBack(home);
        self.join()?;
        work()
    }

    fn join(&self) -> io::Result<()> {
        let kind = Some(LinkNameSpaceType::Network);
        Ok(move_into_link_name_space(self.fd.as_fd(), kind)?)
    }

    /// For `setns`.
    pub fn fd(&self) -> &Arc<OwnedFd> {
        &self.fd
    }

    /// A name that other processes can open for as long as `self` lives.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.fd.as_raw_fd()).into()
    }

    /// A detached mount of this namespace's sysfs (read-only, `nosuid`, `nodev`, `noexec`), if it
    /// came from the pool a moment ago. While it lives, mounting sysfs needs no new superblock.
    #[cfg(test)]
    pub fn sysfs(&self) -> Option<Arc<OwnedFd>> {
        self.kept_sysfs.upgrade()?.sysfs.clone()
    }
}

/// Takes its thread back to a namespace when it is dropped.
struct WayBack(Netns);

impl Drop for WayBack {
    fn drop(&mut self) {
        if let Err(error) = self.0.join() {
            // The thread's next child would start on a container's network.
            tracing::error!("cannot leave a container's network namespace: {error}");
            std::process::abort();
        }
    }
}

/// A namespace that is being made on another core, while its launch does the steps before it.
pub struct NetnsAhead(JoinHandle<Result<Netns, Failure>>);

impl NetnsAhead {
    /// The work starts when the calling task next waits.
    pub fn begin() -> Self {
        Self(spawn_local(Netns::create()))
    }

    /// `None` unless the blueprint [can take](Self::suits) such a namespace.
    pub fn begin_for(blueprint: &Blueprint) -> Option<Self> {
        Self::suits(blueprint).then(Self::begin)
    }

    /// A container's own user namespace must own its network namespace, and so has to come first.
    pub fn suits(blueprint: &Blueprint) -> bool {
        blueprint.makes(Namespace::Network) && !blueprint.namespaces.contains_key(&Namespace::User)
    }

    /// `None` if it could not be made. The clone then makes its own, or says why it cannot.
    pub async fn finish(self) -> Option<Netns> {
        self.0.await.ok()?.ok()
    }
}

fn cannot_create(error: io::Error) -> Failure {
    let failure = Failure::io(Stage::Isolating, "cannot create a network namespace", error);
    let remedy = match failure.errno {
        Some(libc::ENOSPC) => "raise the sysctl user.max_net_namespaces",
        Some(libc::EPERM) => "it takes CAP_SYS_ADMIN and CAP_NET_ADMIN; or use --network host",
        Some(libc::EMFILE) => "raise the limit on descriptors with ulimit -n",
        _ => return failure,
    };
    failure.with_remedy(remedy)
}
