//! Keeps the unmount of a durable overlay off every path that somebody waits for.
//!
//! Whoever lets go of such an overlay last has to wait until its whole file system is synced. That
//! would be the container's last process, before its end can be seen. A pin outlasts that process.

use std::{
    os::fd::OwnedFd,
    sync::{
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use rustix::fs::{Mode, OFlags, openat};

use crate::{
    ring,
    spec::blueprint::{Blueprint, Root},
};

/// Unmounts that run at the same time share their writes to the disk.
const MAX_UNMOUNTING: usize = 64;
const BACKLOG_PAUSE: Duration = Duration::from_millis(5);

static UNMOUNTING: AtomicUsize = AtomicUsize::new(0);

/// Holds a root's file system. Drop it after all else that does: its drop never blocks.
pub struct RootPin(Option<OwnedFd>);

impl RootPin {
    pub fn is_needed(blueprint: &Blueprint) -> bool {
        matches!(&blueprint.base.root, Root::Overlay(overlay) if overlay.is_durable)
    }

    /// Without a descriptor to spare it holds nothing, and the unmount is only waited for.
    pub fn of(root: &OwnedFd) -> Self {
        Self(root.try_clone().ok())
    }

    /// Returns at once, unless the disk has fallen far behind the unmounts.
    pub async fn limit_backlog() {
        while UNMOUNTING.load(Relaxed) >= MAX_UNMOUNTING {
            tokio::time::sleep(BACKLOG_PAUSE).await;
        }
    }
}

impl Drop for RootPin {
    fn drop(&mut self) {
        static IS_FIRST: AtomicBool = AtomicBool::new(true);
        let Some(root) = self.0.take() else {
            return;
        };
        // A process with only one container is about to exit, and its exit would wait for a thread.
        // The kernel's own backlog cannot be seen, so it gets no more than that one.
        if IS_FIRST.swap(false, Relaxed) {
            return leave_to_kernel(root);
        }
        let (sender, receiver) = mpsc::channel();
        let unmount = move || {
            drop(receiver.recv());
            UNMOUNTING.fetch_sub(1, Relaxed);
        };
        match thread::Builder::new().name("unmount".into()).spawn(unmount) {
            Ok(_) => {
                UNMOUNTING.fetch_add(1, Relaxed);
                let _ = sender.send(root);
            }
            Err(_) => leave_to_kernel(root),
        }
    }
}

fn leave_to_kernel(root: OwnedFd) {
    // A ring takes no `O_PATH` descriptor.
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    if let Ok(opened) = openat(&root, c".", flags, Mode::empty()) {
        drop(root);
        ring::close_in_kernel(opened);
    }
}
