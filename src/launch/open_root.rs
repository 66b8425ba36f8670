//! The files of a container that is not running, mounted as its next start would mount them.
//!
//! The mounts are in a namespace that only this process holds, and the overlay writes to the kept layer
//! in its place. So the death of this process unmounts everything, and loses no file.

use std::{
    fs::{self, DirBuilder},
    os::{
        fd::OwnedFd,
        unix::{fs::DirBuilderExt, net::UnixStream},
    },
    path::PathBuf,
    sync::Arc,
};

use tokio::sync::oneshot;

use super::{provision::image_root, volumes};
use crate::{
    files::{archive::IdMaps, root::Root},
    image::{self, Base, Changes},
    journal::Directory,
    rootfs::{self, KeptLayer, Layout, Request, Roots},
    spawn::{self, Options, Plan},
    spec::{
        Digest, Failure, HostNamespace, Id, Spec, Stage,
        blueprint::{self, Blueprint, Namespace, Source, UPPER},
    },
    sys::claim::Claim,
    volume::Volumes,
};

/// In sortie's directory: the scratch folders of the open roots.
const SCRATCH: &str = "layers/+open";

/// While it lives, no container can start with the same layer.
pub struct OpenRoot {
    root: Root,
    image: Digest,
    spec: Arc<Spec>,
    upper: PathBuf,
    lent: Lent,
}

/// Releases its parts on another thread when it is dropped.
struct Lent(Option<Parts>);

struct Parts {
    /// The mount namespace and the root in it.
    mounts: Option<(OwnedFd, Arc<OwnedFd>)>,
    scratch: PathBuf,
    upper: PathBuf,
    _claim: Claim,
}

impl Parts {
    fn release(self) {
        drop(self.mounts);
        // Only an empty layer goes. What is left of the scratch folder goes at the next start of a server.
        let _ = fs::remove_dir(&self.upper);
        let _ = rootfs::remove(&self.scratch);
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some(parts) = self.0.take() {
            let _ = std::thread::Builder::new().spawn(|| parts.release());
        }
    }
}

fn no_thread(error: std::io::Error) -> Failure {
    Stage::Provisioning.cannot("start a thread")(error)
}

impl OpenRoot {
    /// Call it on a ring's thread, while the image and the volumes of `spec` have leases. `spec` has an
    /// `image` and a `layer`. Without `with_mounts`, the root is read-only and no host path is touched.
    pub async fn open(
        directory: &Directory,
        spec: Arc<Spec>,
        with_mounts: bool,
        settings: &image::Settings,
    ) -> Result<Self, Failure> {
        let (Some(reference), Some(name)) = (spec.image.clone(), &spec.layer) else {
            return Err(Failure::new(
                Stage::Provisioning,
                "only a container with an image and a layer keeps its files",
            ));
        };
        let store = image::Store::new(directory.path(), settings.clone());
        let image = spawn::off_thread(move || store.read_image(&reference))
            .await
            .map_err(no_thread)??;
        let reduced = files_only(&spec, with_mounts);
        let bound = settings.size_bound();
        let request = Request {
            id: spec.id.as_ref().unwrap_or(name).clone(),
            folder: directory.path().join(SCRATCH).join(Id::generate().as_str()),
            image: Some(Arc::new(image_root(&image))),
            network: spec.network.clone(),
            hostname: None,
            volumes: volumes::prepare(&Volumes::new(directory), &reduced, Some(&image), bound)
                .await?,
            parent: None,
            is_durable: true,
            joins_hosts_root: false,
            terminal_size: None,
            spec: reduced.into(),
        };
        let layer = KeptLayer::new(directory.path(), name);
        let directory = directory.clone();
        let paths = request.spec.host_paths().cloned().collect();
        let work = move || prepare(&Roots::new(directory.path()), request, &layer, with_mounts);
        let (blueprint, options, lent) = spawn::on_host_paths(paths, work)
            .await
            .map_err(no_thread)??;

        let ids = IdMaps {
            users: blueprint.uid_map.clone(),
            groups: blueprint.gid_map.clone(),
        };
        // A spawn uses the ring, whose operations cannot move between threads.
        let (mut sender, mounted) = oneshot::channel();
        tokio::task::spawn_local(async move {
            let mut lent = lent;
            let mounts = tokio::select! {
                mounts = mount(&blueprint, options) => mounts,
                () = sender.closed() => return,
            };
            let _ = sender.send(mounts.map(|(namespace, root)| {
                let parts = lent.0.as_mut().expect("only a release takes the parts");
                parts.mounts = Some((namespace, root.clone()));
                (root, parts.upper.clone(), lent)
            }));
        });
        let ending = |_| Failure::new(Stage::Provisioning, "sortie is shutting down");
        let (fd, upper, lent) = mounted.await.map_err(ending)??;
        Ok(Self {
            root: Root { fd, ids },
            image: image.id,
            spec,
            upper,
            lent,
        })
    }

    /// Drop it, and whatever was found through it, before [`close`](Self::close).
    pub fn root(&self) -> Root {
        self.root.clone()
    }

    /// What a commit of the container copies.
    pub fn changes(&self) -> Result<Changes, Failure> {
        Ok(Changes {
            upper: self.upper.clone(),
            base: Base::Image(self.image),
            root: self.root(),
            spec: self.spec.clone(),
        })
    }

    /// Returns when a container can start with the layer. A drop does the same in the background.
    pub async fn close(self) {
        let Self { root, mut lent, .. } = self;
        drop(root);
        let _ = spawn::off_thread(move || lent.0.take().map(Parts::release)).await;
    }

    /// Removes the scratch folders that a killed process has left. It blocks, and no root may be open.
    pub fn remove_leftovers(directory: &Directory) -> Result<(), Failure> {
        let leftovers = directory.path().join(SCRATCH);
        for scratch in fs::read_dir(&leftovers).into_iter().flatten().flatten() {
            // Only an empty layer goes.
            let _ = fs::read_link(scratch.path().join(UPPER)).and_then(fs::remove_dir);
        }
        rootfs::remove(&leftovers)
    }
}

/// `spec` without what only a process needs. All stays that decides who its root user is on the host.
fn files_only(spec: &Spec, with_mounts: bool) -> Spec {
    let has_cdi_device = (spec.devices.iter()).any(|device| device.cdi_name().is_some());
    let mut spec = Spec {
        tmpfs: Vec::new(),
        devices: Vec::new(),
        seccomp: Some(Spec::UNCONFINED.into()),
        sysctls: Default::default(),
        tty: false,
        ..spec.clone()
    };
    if has_cdi_device {
        spec.host_namespaces.push(HostNamespace::User);
    }
    spec.mounts.retain(|_| with_mounts);
    spec
}

/// Makes the scratch folder, and gives what a child needs to mount the root on it. It blocks.
fn prepare(
    roots: &Roots,
    mut request: Request,
    layer: &KeptLayer,
    with_mounts: bool,
) -> Result<(Blueprint, Options, Lent), Failure> {
    let claim = layer.claim()?;
    let layout = roots.resolve(&request).or_else(|_| {
        // A user that the image lacks fails the start, and must not keep anybody from the files.
        let spec = Arc::make_mut(&mut request.spec);
        spec.user = Some("0".into());
        spec.groups.clear();
        roots.resolve(&request)
    });
    let Layout {
        mut blueprint,
        scratch,
        user_namespace,
        is_shifted,
        ..
    } = layout?;
    let lent = Lent(Some(Parts {
        mounts: None,
        scratch: request.folder.clone(),
        upper: layer.place(is_shifted),
        _claim: claim,
    }));
    let above = request.folder.parent().unwrap_or(&request.folder);
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(above)
        .map_err(Stage::Provisioning.cannot("create a scratch folder"))?;
    scratch
        .iter()
        .try_for_each(|scratch| scratch.make(&request.folder))?;
    layer.link_into(&request.folder, is_shifted)?;

    blueprint
        .namespaces
        .retain(|kind, _| matches!(kind, Namespace::User | Namespace::Mount));
    blueprint.mounts.retain(|mount| match &mount.source {
        Source::Bind { path, .. } => !path.starts_with(&request.folder),
        Source::Filesystem { .. } => false,
        _ => with_mounts,
    });
    // A shared mount would reach the host.
    blueprint.root_propagation = None;
    for mount in &mut blueprint.mounts {
        mount.propagation = None;
    }
    if let blueprint::Root::Overlay(overlay) = &mut blueprint.base.root {
        // No job is there to sync a file, and the unmount should not wait for the disk.
        overlay.is_durable = false;
    }
    blueprint.base.mounts.clear();
    blueprint.base.nodes.clear();
    blueprint.masked_paths.clear();
    blueprint.read_only_paths.clear();
    blueprint.guards_proc = false;
    blueprint.open_network = false;
    if !with_mounts {
        // The mounts have a say in who owns the files, so without them nothing may be written.
        blueprint.root_read_only = true;
        blueprint.process.cwd = "/".into();
    }
    let options = Options {
        trees: spawn::mapped_trees(&blueprint)?,
        user_namespace,
        scratch: request.folder,
        // The link to the layer leads nowhere in a namespace that lacks the host's mounts.
        copy_mounts: true,
        ..Options::default()
    };
    Ok((blueprint, options, lent))
}

/// Gives the mount namespace, and the root in it.
async fn mount(
    blueprint: &Blueprint,
    mut options: Options,
) -> Result<(OwnedFd, Arc<OwnedFd>), Failure> {
    let unopened = Stage::Provisioning.cannot("open the root");
    let (ours, theirs) = UnixStream::pair().map_err(unopened)?;
    options.expose = Some((Arc::new(theirs.into()), &[c"/"]));
    let plan = Plan::mounts_only(blueprint, &options)?;
    drop(options);
    // The front's sweeper may take the status first. The descriptors tell whether the child succeeded.
    let _ = spawn::spawn(plan).await?.wait().await;
    let namespace = spawn::receive_descriptor(&ours).map_err(unopened)?;
    Ok((
        namespace,
        spawn::receive_descriptor(&ours).map_err(unopened)?.into(),
    ))
}

#[cfg(test)]
mod tests {
    use std::{os::unix::fs::MetadataExt, path::Path};

    use serde_json::{Value, json};

    use super::*;
    use crate::{image::Import, ring};

    fn archive_of(path: &str) -> Vec<u8> {
        let mut header = tar::Header::new_gnu();
        header.set_size(2);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        let mut archive = tar::Builder::new(Vec::new());
        archive.append_data(&mut header, path, &b"hi"[..]).unwrap();
        archive.into_inner().unwrap()
    }

    async fn directory_with_image(top: &Path) -> Directory {
        let directory = Directory::open(&top.join("dir")).unwrap();
        let path = top.join("image.tar");
        fs::write(&path, archive_of("data/seed")).unwrap();
        let store = image::Store::new(directory.path(), Default::default());
        let name = "base".parse().unwrap();
        store
            .import(Import { path, select: None }, &name, |_| {})
            .await
            .unwrap();
        directory
    }

    async fn open(
        directory: &Directory,
        mut spec: Value,
        with_mounts: bool,
    ) -> Result<OpenRoot, Failure> {
        spec["image"] = "base".into();
        spec["layer"] = "work".into();
        spec["command"] = json!(["true"]);
        let spec = Arc::new(serde_json::from_value(spec).unwrap());
        let directory = directory.clone();
        // A task of `tokio::spawn` has to be `Send`.
        let opening =
            async move { OpenRoot::open(&directory, spec, with_mounts, &Default::default()).await };
        tokio::spawn(opening).await.unwrap()
    }

    async fn put(root: &OpenRoot, path: &str) -> Result<(), Failure> {
        let archive = std::io::Cursor::new(archive_of(path));
        let bound = image::Settings::default().size_bound();
        root.root().unpack("/".as_ref(), archive, None, bound).await
    }

    #[test]
    fn files_go_to_the_kept_layer_and_the_volumes_with_the_owners_of_the_next_start() {
        let own = rustix::process::geteuid().as_raw();
        let default = if own == 0 {
            (true, rootfs::SHIFTED_ROOT)
        } else {
            (false, own)
        };
        for (network, (is_shifted, owner)) in [("bridge", default), ("host", (false, own))] {
            let top = tempfile::tempdir().unwrap();
            ring::block_on(async {
                let directory = directory_with_image(top.path()).await;
                let layer = KeptLayer::new(directory.path(), &"work".parse().unwrap());
                let volume = json!({"from": "volume", "source": "v", "target": "/data"});
                let spec = json!({"network": network, "user": "unknown", "mounts": [volume]});

                let root = open(&directory, spec.clone(), false).await.unwrap();
                assert_eq!(
                    put(&root, "new").await.unwrap_err().errno,
                    Some(libc::EROFS)
                );
                root.close().await;
                assert_eq!(layer.find(), None);

                let root = open(&directory, spec.clone(), true).await.unwrap();
                put(&root, "new").await.unwrap();
                put(&root, "data/more").await.unwrap();
                // The file is in its place already, so the death of this process would not lose it.
                assert_eq!(
                    layer
                        .place(is_shifted)
                        .join("new")
                        .metadata()
                        .unwrap()
                        .uid(),
                    owner
                );
                assert_eq!(root.changes().unwrap().upper, layer.place(is_shifted));
                for name in ["seed", "more"] {
                    let file = directory.path().join("volumes/v/_data").join(name);
                    assert_eq!(file.metadata().unwrap().uid(), own);
                }
                assert!(layer.claim().is_err());
                root.close().await;

                let root = open(&directory, spec, false).await.unwrap();
                root.root().find("/new".as_ref()).await.unwrap();
                assert!(root.root().find("/data/more".as_ref()).await.is_err());
                root.close().await;
                assert_eq!(
                    fs::read_dir(directory.path().join(SCRATCH))
                        .unwrap()
                        .count(),
                    0
                );
            })
            .unwrap();
        }
    }
}
