//! The root and seccomp filter of a default container, with all that no job can change made once.

use std::{
    cell::Cell,
    fs::{self, File},
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use libc::sock_filter;
use rustix::{
    fs::{Mode, OFlags, openat},
    mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_bind_recursive, unmount},
    process::{chdir, chroot, pivot_root},
    thread::{LinkNameSpaceType, move_into_link_name_space},
};
use syscalls::Sysno;

use super::{
    layer::{KeptOverlay, Layer},
    mounts, new_namespace,
};
use crate::{raw, roots::is_denied};

/// What a child needs to make its root, and its program may not use.
const SETUP_CALLS: [Sysno; 5] = [
    Sysno::mount,
    Sysno::umount2,
    Sysno::pivot_root,
    Sysno::setns,
    Sysno::unshare,
];

/// A small mount namespace, already pivoted, of which each container gets a copy.
pub struct Template {
    namespace: File,
    /// Holds a [`Layer`] for each container.
    layers: PathBuf,
    last_filter: Vec<sock_filter>,
}

impl Template {
    pub fn new(image: &Path, dir: &Path) -> Result<Self> {
        let (top, layers) = (dir.join("template"), dir.join("layers"));
        fs::create_dir(&top).and_then(|()| fs::create_dir(&layers))?;
        let furnish = || {
            raw::unshare_mounts()?;
            mount("tmpfs", &top, "tmpfs", MountFlags::empty(), None)?;
            chdir(&top)?;
            for name in ["image", "layers", "dev", "sys", "root"] {
                fs::create_dir(name)?;
            }
            mount_bind(image, "image")?;
            mount_bind(&layers, "layers")?;
            mounts::fill_dev()?;
            mounts::mount_sys()?;
            let namespace = File::open("/proc/thread-self/ns/mnt")?;
            pivot_root(".", ".")?;
            unmount(".", UnmountFlags::DETACH)?;
            Ok(namespace)
        };
        Ok(Self {
            namespace: new_namespace(furnish).context("cannot make the template")?,
            layers,
            last_filter: denying(SETUP_CALLS),
        })
    }

    /// A layer on whose folders each container mounts an overlay of its own.
    pub fn new_layer(&self) -> Result<Layer> {
        Layer::create(&self.layers)
    }

    /// A layer whose overlay is mounted once, in a copy of the template.
    pub fn new_kept_layer(&self) -> Result<Layer> {
        let mut layer = self.new_layer()?;
        let keep = || {
            // The template has no /proc.
            let thread = File::open("/proc/thread-self")?;
            // A thread cannot change its namespace while it shares its root with others.
            raw::unshare_mounts()?;
            self.mount_root(&layer, false)?;
            let namespace = openat(thread, "ns/mnt", OFlags::CLOEXEC, Mode::empty())?;
            Ok(KeptOverlay {
                namespace: namespace.into(),
                root: File::open(".")?,
            })
        };
        layer.kept = Some(new_namespace(keep).context("cannot mount an overlay")?);
        Ok(layer)
    }

    /// Runs in the child, so it must not allocate.
    pub fn enter(&self, layer: &Layer, new_network: bool) -> rustix::io::Result<()> {
        match &layer.kept {
            Some(overlay) => {
                enter_copy_of(&overlay.namespace)?;
                chdir(c"root")?;
            }
            None => self.mount_root(layer, new_network)?,
        }
        mounts::mount_private()?;
        chroot(c".")?;
        raw::add_filter(&self.last_filter)
    }

    /// Mounts the overlay with `/dev` and `/sys` in a copy of the template, and changes into it.
    /// A new network namespace needs a sysfs of its own.
    fn mount_root(&self, layer: &Layer, new_network: bool) -> rustix::io::Result<()> {
        enter_copy_of(&self.namespace)?;
        let options = layer.overlay_options();
        mount(
            c"overlay",
            c"root",
            c"overlay",
            MountFlags::empty(),
            options,
        )?;
        chdir(c"root")?;
        mount_bind(c"/dev", c"dev")?;
        match new_network {
            true => mounts::mount_sys(),
            false => mount_bind_recursive(c"/sys", c"sys"),
        }
    }
}

fn enter_copy_of(namespace: &File) -> rustix::io::Result<()> {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
    raw::unshare_mounts()
}

/// Gives the calling thread, once and for good, the filter that its children inherit.
pub fn filter_this_thread() -> Result<()> {
    thread_local!(static FILTERED: Cell<bool> = const { Cell::new(false) });
    if !FILTERED.get() {
        let denied = |call: &Sysno| is_denied(*call) && !SETUP_CALLS.contains(call);
        raw::add_filter(&denying(Sysno::iter().filter(denied))).context("seccomp")?;
        FILTERED.set(true);
    }
    Ok(())
}

/// A seccomp filter that answers `calls` with `EPERM`, and allows the rest.
fn denying(calls: impl IntoIterator<Item = Sysno>) -> Vec<sock_filter> {
    let instruction = |code: u32, k: u32, jf: u8| sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let answer = |verdict| instruction(libc::BPF_RET | libc::BPF_K, verdict, 0);
    let mut filter = vec![instruction(
        libc::BPF_LD | libc::BPF_W | libc::BPF_ABS,
        0,
        0,
    )];
    for call in calls {
        filter.push(instruction(
            libc::BPF_JMP | libc::BPF_JEQ,
            call.id() as u32,
            1,
        ));
        filter.push(answer(libc::SECCOMP_RET_ERRNO | libc::EPERM as u32));
    }
    filter.push(answer(libc::SECCOMP_RET_ALLOW));
    filter
}
