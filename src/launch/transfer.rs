//! The files that a spec puts into its container and takes out, and the streams of a run.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    io,
    ops::Range,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
    rc::Rc,
    sync::Arc,
};

use rustix::fs::{Mode, OFlags};

use super::{Launcher, Observer, Resources};
use crate::{
    files::{Origin, Owner, Progress, root::Root},
    output::{Capture, Spool},
    rootfs,
    spawn::{Child, Gate, Options, receive_descriptor},
    spec::{Content, Failure, SANDBOX, Spec, Stage, capability, in_sandbox},
};

/// Where the output and the inline files of a run go.
pub struct Gathered {
    /// The ends of pipes that are its stdin and its stdout, until it has them.
    pub pipes: RefCell<[Option<OwnedFd>; 2]>,
    pub streams: [Rc<RefCell<Spool>>; 2],
    pub files: RefCell<Option<(Places, Spool)>>,
}

/// Where in a spool each file is, by its name.
type Places = BTreeMap<String, Range<u64>>;

/// A container's mount namespace, which keeps its mounts past its end, and its root in there.
pub(super) struct View {
    _namespace: OwnedFd,
    root: Arc<OwnedFd>,
}

impl View {
    /// Whether `collect` may find other files than the host sees in the sandbox.
    pub fn is_needed(spec: &Spec) -> bool {
        spec.collect
            .iter()
            .any(|it| Self::is_needed_for(&it.path, spec))
    }

    fn is_needed_for(path: &Path, spec: &Spec) -> bool {
        let mut targets =
            (spec.mounts.iter().map(|it| &it.target)).chain(spec.tmpfs.iter().map(|it| &it.target));
        let mut blobs = spec.files.iter().filter(|it| it.content.inline().is_err());
        in_sandbox(path).is_none()
            || targets.any(|target| target.starts_with(SANDBOX))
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
        it: &Resources,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        let spec = &it.spec;
        let Some(owner) = layout
            .sandbox
            .filter(|_| !(spec.files.is_empty() && spec.fetch.is_empty()))
        else {
            return Ok(());
        };
        const REMOUNTING: u64 = capability::known(&["SYS_ADMIN", "DAC_READ_SEARCH"]);
        let may_mount = layout.blueprint.process.attainable_capabilities() & REMOUNTING == 0;
        let sandbox = it.folder.join(rootfs::SANDBOX);
        let owner = Owner {
            uid: owner.uid,
            gid: owner.gid,
        };
        let explain = |progress: &Progress| observer.blocked_on(&progress.to_string());
        let mut rest = self
            .files
            .fill_sandbox(spec, &sandbox, owner, may_mount, explain)
            .await?;
        for blob in rest.mounts.drain(..) {
            layout.mount_file(blob.source, blob.target, blob.executable);
        }
        if rest.needs_root() {
            if !options.gates.contains(&Gate::Ready) {
                options.gates.push(Gate::Ready);
            }
            let (uid, gid) = (layout.blueprint.process.uid, layout.blueprint.process.gid);
            it.unplaced
                .replace(Some(Box::new((rest, Owner { uid, gid }))));
        }
        Ok(())
    }

    /// For a `child` that has only its exec left to do, and has sent its view through `socket`.
    /// Only root could open that through `/proc`.
    pub(super) async fn place_the_rest(
        &self,
        it: &Resources,
        child: &Child,
        socket: &UnixStream,
    ) -> Result<(), Failure> {
        let Some((rest, owner)) = it.unplaced.take().map(|it| *it) else {
            return Ok(());
        };
        let unopened = || Stage::Provisioning.cannot("open the root");
        let view = View::receive(socket).map_err(unopened())?;
        let root = Root::at(view.root.clone(), child.pid())
            .await
            .map_err(unopened())?;
        it.view.replace(View::is_needed(&it.spec).then_some(view));
        let sandbox = it.folder.join(rootfs::SANDBOX);
        self.files
            .fill_root(&it.spec, rest, root, owner, &sandbox)
            .await
    }

    /// Gives the blobs that it has made, and the first failure.
    pub async fn collect(
        &self,
        it: &Resources,
    ) -> Result<(BTreeMap<String, Content>, Option<Failure>), Failure> {
        let root = it.view.borrow().as_ref().map(|view| view.root.clone());
        let (lost, collects): (Vec<_>, Vec<_>) = (it.spec.collect.iter().cloned())
            .partition(|one| root.is_none() && View::is_needed_for(&one.path, &it.spec));
        let lost = lost.first().map(|one| {
            let message = format!(
                "cannot collect {:?}: its mounts went while no engine watched it",
                one.path
            );
            Failure::new(Stage::Collecting, message)
        });
        let origin = root.map_or_else(
            || Origin::Sandbox(it.folder.join(rootfs::SANDBOX)),
            Origin::Root,
        );
        let spool = Spool::new(it.folder.as_path().into());
        let done = self.files.collect(&collects, origin, spool).await?;
        if let Some(gathered) = it.gathered.get() {
            gathered.files.replace(Some((done.inline, done.bytes)));
        }
        Ok((done.blobs, lost.or(done.failure)))
    }

    /// The file whose bytes the spec's stdin is, if that is a blob.
    pub(super) fn blob_for_stdin(
        &self,
        spec: &Spec,
    ) -> Result<Option<std::path::PathBuf>, Failure> {
        match &spec.stdin {
            Some(crate::spec::Stdin::Content(Content::Blob(digest))) => {
                Ok(Some(self.files.blobs.open(*digest)?.path))
            }
            _ => Ok(None),
        }
    }
}

impl Resources {
    /// Makes it a run's. It must not have been provisioned yet.
    pub fn gather_into(&self, gathered: Rc<Gathered>) {
        let _ = self.gathered.set(gathered);
    }

    /// Of a run's output so far, which is in no file of its folder.
    pub(super) fn gathered_bytes(&self) -> u64 {
        let streams = self.gathered.get().into_iter().flat_map(|it| &it.streams);
        streams.map(|spool| spool.borrow().size()).sum()
    }

    /// Its three streams.
    pub(super) fn connect_gathered(
        &self,
        gathered: &Gathered,
        own_stdin: Option<OwnedFd>,
    ) -> Result<[Option<OwnedFd>; 3], Failure> {
        let [stdin, stdout] = gathered.pipes.take();
        let capture = self
            .capture
            .set(Capture::new(self.destination(false).limit));
        let stdout = stdout.map_or_else(|| capture.gather(gathered.streams[0].clone()), Ok)?;
        Ok([
            stdin.or(own_stdin),
            Some(stdout),
            Some(capture.gather(gathered.streams[1].clone())?),
        ])
    }
}
