//! The mount at the bottom of a container's tree: a tmpfs, a host directory or an overlay.

use std::{
    ffi::{CStr, CString},
    os::fd::{IntoRawFd, OwnedFd, RawFd},
    path::Path,
};

use rustix::{
    fs::{CWD, Mode, OFlags, mkdir, openat},
    io::{Errno, Result, fcntl_dupfd_cloexec},
    mount::MountFlags,
    process::{chdir, fchdir},
};

use super::{Passed, mounts};
use crate::{
    spawn::{
        Options, Plan,
        context::Slot,
        plan::{Compiled, text},
        raw::{self, MountChange},
        template,
    },
    spec::blueprint::{Overlay, Root, TOP, UPPER, WORK},
};

pub struct RootSource<'a> {
    root: &'a Root,
    /// A directory's copy, or an overlay's store of layers.
    source: Slot,
    scratch: Slot,
    on_template: bool,
    /// See [`Options::root_on_scratch`].
    place: Option<CString>,
    /// The child's number for an overlay's scratch folder. The layers follow it.
    first: RawFd,
}

pub fn open_directory(from: impl std::os::fd::AsFd, path: &CStr) -> Result<OwnedFd> {
    openat(
        from,
        path,
        OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    )
}

impl<'a> RootSource<'a> {
    /// Without a mount namespace to build in: a directory is entered with `chroot`, and otherwise
    /// the root is that of the namespace that the child is in.
    pub fn enter_as_it_is(plan: &mut Plan, root: &Root) -> Compiled<Slot> {
        if let Root::Directory(path) = root {
            let name = text(path)?;
            plan.step(format!("use {path:?} as the root"), move |_| {
                raw::chroot(&name)
            });
        }
        Ok(open_root(plan, c"/"))
    }

    /// Takes what it needs from the host.
    pub fn gather(
        plan: &mut Plan,
        root: &'a Root,
        options: &Options,
        passed: &Passed,
    ) -> Compiled<Self> {
        let source = passed.layers.unwrap_or_else(|| plan.slot());
        let scratch = plan.slot();
        let on_template = passed.template.is_some();
        match root {
            Root::Empty => {}
            Root::Directory(path) => {
                let name = text(path)?;
                plan.step(format!("use {path:?} as the root"), move |context| {
                    let tree = raw::copy_tree(open_directory(CWD, &name)?, c"", true)?;
                    // What is mounted in the root must never reach the host.
                    mounts::propagate(
                        &tree,
                        if on_template {
                            mounts::PRIVATE
                        } else {
                            mounts::SLAVE
                        },
                    )?;
                    context.put(source, tree)
                });
            }
            Root::Overlay(overlay) => {
                let maps = passed.user_namespace.filter(|_| overlay.idmapped);
                if passed.layers.is_none() {
                    take_folder(
                        plan,
                        &overlay.store,
                        source,
                        on_template || maps.is_some(),
                        maps,
                    )?;
                }
                take_folder(plan, &options.scratch, scratch, on_template, None)?;
            }
        }
        Ok(Self {
            root,
            source,
            scratch,
            on_template,
            place: (options.root_on_scratch.then(|| text(&options.scratch))).transpose()?,
            first: 0,
        })
    }

    /// In the child's own mount namespace, while it still has its launcher's ids.
    pub fn hold_layers(&mut self, plan: &mut Plan) -> Compiled {
        let Root::Overlay(overlay) = self.root else {
            return Ok(());
        };
        // The child has opened at most one descriptor for each slot.
        self.first = plan.start.table.end() + plan.script.slots.len() as RawFd + 1;
        let store = self.source;
        let scratch = self.scratch;
        let first = self.first;
        let on_template = self.on_template;
        // Only now, since a bind that had this mount below it could not have its own ids mapped.
        if !on_template && overlay.idmapped {
            let place = text(&overlay.store)?;
            plan.step("attach the layers", move |context| {
                raw::attach(context.get(store), CWD, &place)
            });
        }
        let layers = overlay
            .layers
            .iter()
            .map(text)
            .collect::<Compiled<Vec<_>>>()?;
        plan.step(
            format!("use {:?} for the root", overlay.store),
            move |context| {
                let store = context.get(store);
                let scratch = context.get(scratch);
                if on_template {
                    raw::attach(store, CWD, template::LAYERS)?;
                    raw::attach(scratch, CWD, template::SCRATCH)?;
                }
                let folders = [(scratch, c".")]
                    .into_iter()
                    .chain(layers.iter().map(|name| (store, &**name)));
                (first..)
                    .zip(folders)
                    .try_for_each(|(number, (from, name))| {
                        let held =
                            fcntl_dupfd_cloexec(open_directory(from, name)?, number)?.into_raw_fd();
                        (held == number).then_some(()).ok_or(Errno::BADF)
                    })
            },
        );
        Ok(())
    }

    /// Returns the slot of the attached root. `own` is that of the host's `/proc/self`.
    pub fn attach(self, plan: &mut Plan, own: Option<Slot>, user: bool) -> Compiled<Slot> {
        // Only a step out of the root and back reaches a mount on top of it.
        let (place, way_in) = match (&self.place, self.on_template) {
            (_, true) => (template::ROOT, template::ROOT),
            (Some(place), false) => (&**place, &**place),
            (None, false) => (c"/", c"/.."),
        };
        let place = CString::from(place);
        let way_in = CString::from(way_in);
        match self.root {
            Root::Empty => plan.step("make the root's tmpfs", move |_| tmpfs(&place)),
            Root::Directory(path) => {
                // Hooks expect the container's mounts at the root's own path.
                let place = if self.on_template { place } else { text(path)? };
                plan.step("attach the root", move |context| {
                    raw::attach(context.get(self.source), CWD, &place)
                });
                return Ok(self.source);
            }
            Root::Overlay(overlay) => self.overlay(plan, overlay, own, place, user)?,
        }
        Ok(open_root(plan, way_in))
    }

    /// The layers are named by descriptor, from within `/proc/self/fd`: such names are short, need
    /// no quoting, and show no host path in the container's mount table.
    fn overlay(
        &self,
        plan: &mut Plan,
        overlay: &Overlay,
        own: Option<Slot>,
        place: CString,
        user: bool,
    ) -> Compiled {
        let first = self.first;
        let on_template = self.on_template;
        let top = overlay.has_top.then(|| format!("{first}/{TOP}"));
        let layers = (first + 1..)
            .take(overlay.layers.len())
            .map(|number| number.to_string());
        let lower = Vec::from_iter(top.into_iter().chain(layers)).join(":");
        let writable = match overlay.in_memory {
            true => format!("{first}/{WORK}"),
            false => first.to_string(),
        };
        let [memory, upper, work] =
            ["", UPPER, WORK].map(|name| text(format!("{writable}/{name}")));
        let memory = overlay.in_memory.then_some(memory?);
        let upper = upper?;
        let work = work?;
        // Without `redirect_dir` a directory of a layer cannot be renamed. It needs trusted attributes.
        let attributes = if user { "userxattr" } else { "redirect_dir=on" };
        let volatile = if overlay.is_durable { "" } else { "volatile," };
        // With an index, a kept layer would be refused over any other top layer than its first.
        let options = text(format!(
            "lowerdir={lower},upperdir={writable}/{UPPER},workdir={writable}/{WORK},{volatile}index=off,{attributes}"
        ))?;
        plan.step("mount the root's overlay", move |context| {
            fchdir(context.get(own.ok_or(Errno::BADF)?)).and_then(|()| chdir(c"fd"))?;
            if let Some(memory) = &memory {
                tmpfs(memory)?;
                mkdir(&upper, 0o755.into()).and_then(|()| mkdir(&work, 0o755.into()))?;
            }
            raw::mount(
                c"overlay",
                &place,
                c"overlay",
                MountFlags::empty(),
                &options,
            )?;
            match on_template {
                true => raw::detach(template::LAYERS).and_then(|()| raw::detach(template::SCRATCH)),
                false => Ok(()),
            }
        });
        Ok(())
    }
}

fn tmpfs(place: &CStr) -> Result<()> {
    raw::mount(c"tmpfs", place, c"tmpfs", MountFlags::NOATIME, c"mode=755")
}

pub fn open_root(plan: &mut Plan, path: impl Into<CString>) -> Slot {
    let path = path.into();
    let slot = plan.slot();
    plan.step("open the root", move |context| {
        context.put(slot, open_directory(CWD, &path)?)
    });
    slot
}

/// Opens a host directory, or takes a `copy` of its mount, shown through `maps` if they are given.
fn take_folder(
    plan: &mut Plan,
    path: &Path,
    slot: Slot,
    copy: bool,
    maps: Option<Slot>,
) -> Compiled {
    let name = text(path)?;
    plan.step(format!("use {path:?} for the root"), move |context| {
        let folder = open_directory(CWD, &name)?;
        if !copy {
            return context.put(slot, folder);
        }
        let tree = raw::copy_tree(folder, c"", false)?;
        let change = maps.map_or(MountChange::default(), |maps| {
            MountChange::idmap(context.get(maps))
        });
        MountChange {
            propagation: libc::MS_PRIVATE,
            ..change
        }
        .apply(&tree, false)?;
        context.put(slot, tree)
    });
    Ok(())
}
