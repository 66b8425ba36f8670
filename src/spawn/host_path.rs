//! Blocking work on paths that a user has named. Such a path may be on a file system that never
//! answers, and a thread that asks that file system does not come back.
//!
//! So each file system has a **lane** with a few places, and a thread asks a file system only while it
//! has a place there. The other jobs wait without a thread. To learn which file systems a path leads
//! through, a worker follows it name by name.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError, Weak},
    time::Duration,
};

use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statfs, statx};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::threads::{Inheritance, Queue};

const PLACES_IN_A_LANE: usize = 4;
/// As in the kernel.
const MAX_LINKS: usize = 40;
/// The `f_type` of each file system that waits for a server: FUSE, NFS, CIFS, SMB2, Ceph and 9P.
const REMOTE: [i64; 6] = [
    0x6573_5546,
    0x6969,
    0xff53_4d42,
    0xfe53_4d42,
    0x00c3_6400,
    0x0102_1997,
];

/// The major and minor number that all mounts of one file system share.
type Device = (u32, u32);

fn lane_of(device: Device) -> Arc<Semaphore> {
    static LANES: Mutex<BTreeMap<Device, Weak<Semaphore>>> = Mutex::new(BTreeMap::new());
    let mut lanes = LANES.lock().unwrap_or_else(PoisonError::into_inner);
    lanes
        .get(&device)
        .and_then(Weak::upgrade)
        .unwrap_or_else(|| {
            let lane = Arc::new(Semaphore::new(PLACES_IN_A_LANE));
            lanes.retain(|_, other| other.strong_count() > 0);
            lanes.insert(device, Arc::downgrade(&lane));
            lane
        })
}

/// Runs `work` on another thread, once the file system of `path` has answered. `path` need not exist.
/// Dropping the future cancels work that has not begun. The error says that there is no thread.
pub fn on_host_path<T: Send + 'static, W: FnOnce() -> T + Send + 'static>(
    path: &Path,
    work: W,
) -> impl Future<Output = io::Result<T>> + Send + use<T, W> {
    on_host_paths(vec![path.into()], work)
}

/// As [`on_host_path`], for work that uses all of `paths`.
pub async fn on_host_paths<T: Send + 'static>(
    paths: Vec<PathBuf>,
    mut work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    static HOST_PATHS: Queue = Queue::new(Duration::from_millis(50));
    if paths.is_empty() {
        return super::off_thread(work).await;
    }
    let mut probe = Probe {
        paths,
        ..Probe::default()
    };
    let caller = Arc::new(());
    loop {
        let caller = Arc::downgrade(&caller);
        let attempt = move |_| match probe.advance() && caller.strong_count() > 0 {
            true => Ok(work()),
            false => Err((probe, work)),
        };
        (probe, work) = match HOST_PATHS
            .run(Inheritance::default(), attempt, async {})
            .await?
        {
            Ok(output) => return Ok(output),
            Err(interrupted) => interrupted,
        };
        probe.place = lane_of(probe.device).acquire_owned().await.ok();
    }
}

/// Follows paths, and asks the file system at the end of each for a sign of life.
#[derive(Default)]
struct Probe {
    /// The paths that are not yet begun.
    paths: Vec<PathBuf>,
    /// The names that are left of the present path, the next one last. `None` between two paths.
    names: Option<Vec<OsString>>,
    links_followed: usize,
    /// How far the present path has led. It has no link in it.
    reached: PathBuf,
    /// The file system of `reached`.
    device: Device,
    /// A place in the lane of `device`.
    place: Option<OwnedSemaphorePermit>,
}

fn names_last_first(path: &Path) -> impl Iterator<Item = OsString> {
    path.iter().rev().map(OsString::from)
}

impl Probe {
    /// False if it has to wait for a place in the lane of `device`.
    fn advance(&mut self) -> bool {
        loop {
            let Some(names) = &mut self.names else {
                let Some(path) = self.paths.pop() else {
                    return true;
                };
                self.names = Some(names_last_first(&path).collect());
                self.reached.clear();
                self.links_followed = 0;
                continue;
            };
            if self.place.is_none() {
                self.place = lane_of(self.device).try_acquire_owned().ok();
            }
            if self.place.is_none() {
                return false;
            }
            if names.pop().is_none_or(|name| self.follow(name).is_err()) {
                self.ask();
            }
        }
    }

    /// Only the file system of `reached` is asked, even if another is mounted on `name`.
    fn follow(&mut self, name: OsString) -> io::Result<()> {
        let next = self.reached.join(name);
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
        let file = statx(CWD, &next, flags, StatxFlags::TYPE)?;
        if FileType::from_raw_mode(file.stx_mode.into()).is_symlink() {
            self.links_followed += 1;
            if self.links_followed > MAX_LINKS {
                return Err(rustix::io::Errno::LOOP.into());
            }
            let target = next.read_link()?;
            self.names
                .get_or_insert_default()
                .extend(names_last_first(&target));
            return Ok(());
        }
        let device = (file.stx_dev_major, file.stx_dev_minor);
        if device != self.device {
            self.device = device;
            self.place = None;
        }
        self.reached = next;
        Ok(())
    }

    /// Ends the present path. No cache answers a `statfs`.
    fn ask(&mut self) {
        self.names = None;
        // On a local file system work can hang only for a reason of its own, such as a FIFO. It must
        // not keep a place then.
        if !statfs(&self.reached).is_ok_and(|found| REMOTE.contains(&found.f_type)) {
            self.place = None;
        }
    }
}
