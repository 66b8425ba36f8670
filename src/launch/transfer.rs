//! The files that a spec puts into its container and takes out.

use std::{
    collections::BTreeMap,
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::fs::{Mode, OFlags};

use super::{Launcher, Observer, Resources, Route};
use crate::{
    files::{Origin, Owner, Progress, Remainder, root::Root},
    output::Spool,
    rootfs,
    spawn::{Child, Gate, Options, receive_descriptor},
    spec::{Content, Failure, SANDBOX, Spec, Stage, Stdin, in_sandbox},
};

/// The files that wait for the container's root to be mounted.
pub(super) struct Unplaced {
    files: Remainder,
    owner: Owner,
}

/// A container's mount namespace, which keeps its mounts past its end, and its root in there.
pub(super) struct View {
    _namespace: OwnedFd,
    pub root: Arc<OwnedFd>,
}

impl View {
    /// Whether `collect` may find other files than the host sees in the sandbox.
    pub fn is_needed(spec: &Spec) -> bool {
        spec.collect
            .iter()
            .any(|collect| Self::is_needed_for(&collect.path, spec))
    }

    fn is_needed_for(path: &Path, spec: &Spec) -> bool {
        let mut blobs = spec
            .files
            .iter()
            .filter(|file| file.content.inline().is_err());
        in_sandbox(path).is_none()
            || spec
                .mount_targets()
                .any(|target| target.starts_with(SANDBOX))
            || blobs.any(|file| may_cover(path, &file.path))
    }

    /// As a child [exposes](crate::spawn::Options::expose) it.
    pub fn receive(socket: &UnixStream) -> io::Result<Self> {
        let namespace = receive_descriptor(socket)?;
        Ok(Self::new(namespace, receive_descriptor(socket)?))
    }

    fn new(namespace: OwnedFd, root: OwnedFd) -> Self {
        Self {
            _namespace: namespace,
            root: root.into(),
        }
    }

    /// A job with `CAP_SYS_CHROOT` can pick another root, but none that it could not read itself.
    pub fn of(child: &Child) -> io::Result<Self> {
        let open = |name, flags| {
            rustix::fs::open(
                format!("/proc/{}/{name}", child.pid()),
                flags | OFlags::CLOEXEC,
                Mode::empty(),
            )
        };
        let view = Self::new(open("ns/mnt", OFlags::RDONLY)?, open("root", OFlags::PATH)?);
        (!child.has_ended())
            .then_some(view)
            .ok_or(io::ErrorKind::NotFound.into())
    }
}

/// Whether the path or pattern `collected` may take in `file`.
fn may_cover(collected: &Path, file: &Path) -> bool {
    let [collected, file] = [collected, file].map(|path| Path::new(SANDBOX).join(path));
    file.starts_with(&collected) || collected.to_string_lossy().contains(['*', '?', '['])
}

impl Launcher {
    /// Fills the sandbox, and arranges for the files that belong elsewhere.
    pub(super) async fn place_files(
        &self,
        layout: &mut rootfs::Layout,
        options: &mut Options,
        resources: &Resources,
        observer: &impl Observer,
    ) -> Result<Option<Box<Unplaced>>, Failure> {
        let spec = &resources.spec;
        let Some(owner) = layout
            .sandbox
            .filter(|_| !(spec.files.is_empty() && spec.fetch.is_empty()))
        else {
            return Ok(None);
        };
        let may_mount = layout.privilege.spares_read_only_files;
        let sandbox = resources.folder.join(rootfs::SANDBOX);
        let explain = |progress: &Progress| observer.blocked_on(&progress.to_string());
        let mut files = self
            .files
            .fill_sandbox(spec, &sandbox, owner, may_mount, explain)
            .await?;
        for blob in files.mounts.drain(..) {
            layout.mount_file(blob.source, blob.target, blob.executable);
        }
        if !files.needs_root() {
            return Ok(None);
        }
        if !options.gates.contains(&Gate::Ready) {
            options.gates.push(Gate::Ready);
        }
        let process = &layout.blueprint.process;
        let owner = Owner {
            uid: process.uid,
            gid: process.gid,
        };
        Ok(Some(Unplaced { files, owner }.into()))
    }

    /// For a `child` that has only its exec left to do, and has sent its view through `socket`.
    /// Only root could open that view through `/proc`.
    pub(super) async fn place_the_rest(
        &self,
        unplaced: Unplaced,
        resources: &Resources,
        child: &Child,
        socket: &UnixStream,
    ) -> Result<View, Failure> {
        let unopened = Stage::Provisioning.cannot("open the root");
        let view = View::receive(socket).map_err(unopened)?;
        resources.pin_root(&view);
        let root = Root::at(view.root.clone(), child.pid())
            .await
            .map_err(unopened)?;
        let sandbox = resources.folder.join(rootfs::SANDBOX);
        self.files
            .fill_root(
                &resources.spec,
                unplaced.files,
                root,
                unplaced.owner,
                &sandbox,
            )
            .await?;
        Ok(view)
    }

    /// Gives the blobs that it has made, and the first failure.
    pub async fn collect(
        &self,
        resources: &Resources,
    ) -> Result<(BTreeMap<String, Content>, Option<Failure>), Failure> {
        let Resources { spec, folder, .. } = resources;
        let root = resources
            .spawned
            .get()
            .and_then(|spawned| Some(spawned.view.borrow().as_ref()?.root.clone()));
        let (lost, collects): (Vec<_>, Vec<_>) = spec
            .collect
            .iter()
            .cloned()
            .partition(|one| root.is_none() && View::is_needed_for(&one.path, spec));
        let lost = lost.first().map(|one| {
            let message = format!(
                "cannot collect {:?}: its mounts went while no engine watched it",
                one.path
            );
            Failure::new(Stage::Collecting, message)
        });
        let origin = root.map_or_else(
            || Origin::Sandbox(folder.join(rootfs::SANDBOX)),
            Origin::Root,
        );
        let done = self
            .files
            .collect(&collects, origin, Spool::new(folder.as_path().into()))
            .await?;
        if let Route::Run(output) = &resources.streams.route {
            output.files.replace(Some((done.inline, done.bytes)));
        }
        Ok((done.blobs, lost.or(done.failure)))
    }

    /// The file whose bytes the spec's stdin is, if that is a blob.
    pub(super) fn blob_for_stdin(&self, spec: &Spec) -> Result<Option<PathBuf>, Failure> {
        match &spec.stdin {
            Some(Stdin::Content(Content::Blob(digest))) => {
                Ok(Some(self.files.blobs.open(*digest)?.path))
            }
            _ => Ok(None),
        }
    }
}
