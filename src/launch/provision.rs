//! The first two steps: from a spec to a blueprint, and then the files and streams behind that.

use std::{fs, path::Path, sync::Arc};

use super::{
    Acquired, Launcher, Neighbours, Observer, Resources, SharedNetwork,
    bundle::{self, Extras},
    storage::Storage,
    transfer::Unplaced,
    volumes,
};
use crate::{
    cgroup::Controller,
    files::Progress,
    image::Image,
    lease::{Lease, Subject},
    output::{Capture, FifoPlace},
    rootfs::{self, ImageRoot, KeptLayer, Layout, Request, SANDBOX},
    spawn::{self, Keyring, Options, Plan},
    spec::{Failure, Mount, Network, Recycled, Signal, Spec, Stage, bundle::Bundle, resources},
    sys::claim::Claim,
};

const MAX_SURVEYED: usize = 256;

/// All that the kernel will be asked for, with no default left open.
pub struct Resolved {
    layout: Layout,
    limits: resources::Resources,
    options: Options,
    shared_network: Option<SharedNetwork>,
    /// On its kept layer.
    claim: Option<Claim>,
    stop_signal: Option<Signal>,
}

/// Its root's folders, its sandbox and its streams exist.
pub struct Provisioned {
    pub(super) layout: Layout,
    pub(super) limits: resources::Resources,
    pub(super) options: Options,
    pub(super) shared_network: Option<SharedNetwork>,
    pub(super) unplaced: Option<Box<Unplaced>>,
}

impl Launcher {
    /// Pulls the image if it is missing. A path that hangs holds up only this launch.
    pub async fn resolve(
        &self,
        neighbours: Neighbours,
        resources: &Resources,
        observer: &impl Observer,
    ) -> Result<Resolved, Failure> {
        let spec = &resources.spec;
        // The logs come first, so that they exist however the launch ends. Only a bundle's own file
        // says whether they come from a terminal.
        let make_logs =
            |has_terminal: bool| match resources.streams.has_logs_alone() && !has_terminal {
                true => Capture::make_logs(&resources.folder),
                false => Ok(()),
            };
        if spec.bundle.is_none() {
            make_logs(spec.tty)?;
        }
        let resolved = self.resolve_spec(neighbours, resources, observer).await;
        if spec.bundle.is_some() {
            let has_terminal =
                |resolved: &Resolved| resolved.layout.blueprint.process.terminal.is_some();
            make_logs(resolved.as_ref().map_or(spec.tty, has_terminal))?;
        }
        resolved
    }

    async fn resolve_spec(
        &self,
        neighbours: Neighbours,
        resources: &Resources,
        observer: &impl Observer,
    ) -> Result<Resolved, Failure> {
        let Resources { id, spec, .. } = resources;
        let given = resources.streams.given_root();
        let claim = self
            .layer_of(resources)
            .map(|layer| layer.claim())
            .transpose()?;
        let explain = |progress: &Progress| observer.blocked_on(&progress.to_string());
        let image = match (&given, &spec.image) {
            (Some(given), _) => Some(given.image.clone()),
            (None, Some(name)) => Some(self.images.acquire(name, id, &self.leases, explain).await?),
            (None, None) => None,
        };
        for (name, _) in spec.mounts.iter().filter_map(Mount::volume) {
            let lease = Lease {
                subject: Subject::volume(&name),
                holder: id.clone(),
            };
            self.leases
                .take(lease)
                .map_err(Stage::Provisioning.cannot("lease a volume"))?;
        }
        let stop_signal = image.as_ref().and_then(|image| image.stop_signal);
        let request = Request {
            volumes: volumes::prepare(&self.volumes, spec, image.as_deref(), self.image_bound)
                .await?,
            id: spec.id.as_ref().unwrap_or(id).clone(),
            spec: spec.clone(),
            folder: resources.folder.clone(),
            image: image.map(|image| self.root_of(image)),
            is_durable: spec.layer.is_some() && given.is_none(),
            joins_hosts_root: neighbours.has_hosts_root,
            network: match &neighbours.network {
                Some(shared) if shared.is_hosts() => Network::Host,
                _ => resources.top().spec.network.clone(),
            },
            hostname: neighbours
                .network
                .as_ref()
                .map(|shared| shared.hostname.clone()),
            parent: resources.parent.get().map(|parent| rootfs::Parent {
                spec: parent.spec.clone(),
                sandbox: Some(parent.folder.join(SANDBOX)).filter(|path| path.exists()),
                is_shifted: parent.is_shifted(),
            }),
            terminal_size: resources.streams.terminal_size(),
        };
        let roots = self.roots.clone();
        let volumes = request.volumes.values().map(|folder| &folder.path);
        let host_paths = spec.host_paths().chain(volumes).cloned().collect();
        let resolve = move || {
            let layout = roots.resolve(&request)?;
            Ok::<_, Failure>((spawn::mapped_trees(&layout.blueprint)?, layout))
        };
        let (trees, mut layout) = match self.roots.is_quick(spec) {
            true => resolve(),
            false => spawn::on_host_paths(host_paths, resolve)
                .await
                .map_err(Stage::Provisioning.cannot("start a thread"))?,
        }?;
        self.check_watched_limits(spec)?;
        let has_default_filter = spec.has_default_filter();
        resources.privilege.set(layout.privilege);
        let mut options = Options {
            trees,
            user_namespace: layout.user_namespace.clone(),
            spare_the_init: !has_default_filter,
            inherit_filter: has_default_filter,
            keyring: if has_default_filter {
                Keyring::Empty
            } else {
                Keyring::Own
            },
            gates: layout
                .bundle
                .as_deref()
                .map(bundle::gates)
                .unwrap_or_default(),
            ..Options::default()
        };
        let shared_network = neighbours.apply(spec, &mut layout, &mut options);
        Ok(Resolved {
            limits: self.limits(spec, &layout)?,
            layout,
            options,
            shared_network,
            claim,
            stop_signal,
        })
    }

    fn layer_of(&self, resources: &Resources) -> Option<KeptLayer> {
        let given = resources.streams.given_root().map(|root| root.layer);
        given.or_else(|| self.roots.layer(&resources.spec))
    }

    /// Gives the same value for as long as the store gives the same image.
    fn root_of(&self, image: Arc<Image>) -> Arc<ImageRoot> {
        let mut surveyed = self.surveyed.borrow_mut();
        if let Some((_, root)) = surveyed
            .iter()
            .find(|(known, _)| Arc::ptr_eq(known, &image))
        {
            return root.clone();
        }
        let root = Arc::new(image_root(&image));
        surveyed.truncate(MAX_SURVEYED - 1);
        surveyed.insert(0, (image, root.clone()));
        root
    }

    fn limits(&self, spec: &Spec, layout: &Layout) -> Result<resources::Resources, Failure> {
        let rules = layout.device_rules.iter().cloned();
        let mut limits = match layout
            .bundle
            .as_ref()
            .map(|bundle| bundle.resources.clone())
        {
            Some(mut limits) => {
                if let Some(devices) = &mut limits.devices {
                    devices.extend(rules);
                }
                limits.overlaid(&spec.limits)?
            }
            None => {
                let mut limits = resources::Resources::from_limits(&spec.limits)?;
                self.cgroups().add_defaults(&mut limits, rules);
                limits
            }
        };
        limits.is_delegated = spec.privileged;
        if spec.has_init() {
            limits.allow_for_init();
        }
        Ok(limits)
    }

    /// Refuses a limit that the engine enforces itself, if it cannot see what it limits.
    pub fn check_watched_limits(&self, spec: &Spec) -> Result<(), Failure> {
        match spec.limits.cpu_time {
            Some(_) => self
                .cgroups()
                .require(Controller::Cpuacct, "limits.cpu_time"),
            None => Ok(()),
        }
    }

    pub async fn provision(
        &self,
        resolved: Resolved,
        resources: &Resources,
        observer: &impl Observer,
    ) -> Result<Provisioned, Failure> {
        let Resolved {
            mut layout,
            limits,
            mut options,
            shared_network,
            claim,
            stop_signal,
        } = resolved;
        let Resources {
            id, spec, folder, ..
        } = resources;
        if let Some(owner) = layout.sandbox {
            rootfs::make_sandbox(folder, owner)?;
            observer.acquired(Acquired::Sandbox(folder.join(SANDBOX)));
        }
        let project = spec
            .limits
            .disk
            .and_then(|limit| rootfs::quota::limit(folder, Some(limit.0)));
        let layer = self.layer_of(resources);
        let has_kept_files = layer.as_ref().is_some_and(|layer| layer.find().is_some());
        let takes_base = self.recycles
            && !resources.is_unrecyclable.get()
            && project.is_none()
            && !has_kept_files
            && layer.as_ref().is_none_or(|layer| layer.is_durable)
            && layout.may_share_base()
            && Plan::can_take_base(&layout.blueprint, &options);
        let reserved = self.bases.reserve(&layout, takes_base);
        options.scratch = self.bases.path(reserved.number);
        let config = prepare_hooks(&mut layout, &mut options, folder);
        let storage = resources.storage.set(Storage {
            scratch: reserved.number,
            is_shifted: layout.is_shifted,
            layer,
            claim: claim.into(),
            pin: reserved.pin.into(),
            has_quota: spec.limits.disk.is_some().into(),
            stop_signal,
            extras: layout
                .bundle
                .as_ref()
                .and_then(|bundle| Extras::of(id.as_str(), bundle)),
        });
        options.base = reserved.base;
        if let Some(config) = config {
            fs::write(folder.join("config.json"), config)
                .map_err(Stage::Provisioning.cannot("write a file for the hooks"))?;
        }
        self.bases.fill(reserved.number, &layout)?;
        if let Some(layer) = &storage.layer {
            if layer.is_durable {
                layer.mark(&options.scratch, layout.is_shifted)?;
            }
            if has_kept_files {
                // After a power cut the marker may be missing, and only the record says where the layer is.
                observer.record().await?;
                layer.lend(&options.scratch, layout.is_shifted)?;
            }
            if layer.is_durable {
                self.bases.order_entries(&options.scratch).await?;
            }
        }
        if reserved.recycled {
            observer.acquired(Acquired::Recycled(Recycled::Root));
        }

        let has_terminal = layout.blueprint.process.terminal.is_some();
        if resources.streams.has_logs_alone() && !has_terminal {
            // A base goes to the next container on the same terms as the FIFOs may.
            let fifos = match options.base {
                Some(_) => FifoPlace::Spares(&options.scratch),
                None => FifoPlace::BesideLogs,
            };
            let [stdout, stderr] = resources.capture_logs(fifos, observer.pace())?;
            options.stdio = [None, Some(stdout), Some(stderr)];
        }
        if let Some(project) = project {
            rootfs::quota::assign(folder, &options.scratch, project);
        }
        let unplaced = self
            .place_files(&mut layout, &mut options, resources, observer)
            .await?;
        let idmap = layout.user_namespace.clone().filter(|_| layout.is_shifted);
        let stdin = rootfs::stdin(spec, self.blob_for_stdin(spec)?, folder, idmap).await?;
        match has_terminal {
            true => options.stdio[0] = stdin.map(Arc::new),
            false => resources.connect_streams(&mut options.stdio, stdin, &layout)?,
        }
        Ok(Provisioned {
            layout,
            limits,
            options,
            shared_network,
            unplaced,
        })
    }
}

/// The hooks of a container that is no bundle run as a bundle's do, with the container's `folder` for
/// the bundle. Gives the `config.json` that belongs there, if there are any.
fn prepare_hooks(layout: &mut Layout, options: &mut Options, folder: &Path) -> Option<String> {
    if layout.hooks.is_empty() {
        return None;
    }
    let hooks = std::mem::take(&mut layout.hooks);
    let root = options.scratch.clone();
    let (bundle, config) = Bundle::of_hooks(folder.into(), root, layout.blueprint.clone(), hooks);
    options.gates = bundle::gates(&bundle);
    options.copy_mounts = true;
    options.root_on_scratch = true;
    layout.bundle = Some(bundle.into());
    Some(config)
}

pub(super) fn image_root(image: &Image) -> ImageRoot {
    ImageRoot {
        lower: image.lower.clone(),
        entrypoint: image.entrypoint.clone(),
        cmd: image.cmd.clone(),
        env: image
            .env
            .iter()
            .map(|(key, value)| format!("{key}={value}"))
            .collect(),
        user: image.user.clone(),
        cwd: image.cwd.clone(),
        ..ImageRoot::default()
    }
}
