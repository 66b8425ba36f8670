//! The first two steps: from a spec to a blueprint, and then the files and streams behind that.

use std::{os::fd::OwnedFd, sync::Arc, time::Duration};

use rustix::process::{Gid, Uid, getegid, geteuid};
use tokio::sync::oneshot;

use super::{Acquired, Launcher, Observer, Resources, SharedNetwork, bundle::Extras, volumes};
use crate::{
    cgroup::Controller,
    files::Progress,
    image::Image,
    lease::{Lease, Subject},
    output::{Caller, Capture, Destination, FifoPlace, Fifos},
    rootfs::{self, ImageRoot, Layout, Request, SANDBOX, SHIFTED_ROOT},
    spawn::{self, Keyring, Options, Plan, Shared},
    spec::{
        Failure, Mount, Network, Recycled, Spec, Stage,
        blueprint::{IdMap, TerminalSize},
        resources,
    },
};

const MAX_SURVEYED: usize = 256;

/// The caller of a foreground container.
pub struct Attached {
    /// Used unless the spec has its own.
    pub stdin: Option<OwnedFd>,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
    /// For a spec with `tty`.
    pub terminal: Option<AttachedTerminal>,
    /// The output goes into logs as well.
    pub keeps_logs: bool,
}

pub struct AttachedTerminal {
    pub size: TerminalSize,
    /// Gets a copy of the master, to change its size. The engine does the reading and typing.
    pub master: oneshot::Sender<OwnedFd>,
}

/// All that the kernel will be asked for, with no default left open.
pub struct Resolved {
    pub(super) layout: Layout,
    pub(super) limits: resources::Resources,
    pub(super) options: Options,
    pub(super) shared_network: Option<SharedNetwork>,
}

/// Its root's folders, its sandbox and its streams exist.
pub struct Provisioned(pub(super) Resolved);

impl Launcher {
    /// Pulls the image if it is missing. A path that hangs holds up only this launch.
    pub async fn resolve(
        &self,
        shared_network: Option<SharedNetwork>,
        it: &Resources,
        observer: &impl Observer,
    ) -> Result<Resolved, Failure> {
        let spec = &it.spec;
        // The logs come first, so that they exist however the launch ends. Only a bundle's own file
        // says whether they come from a terminal.
        let make_logs = |has_terminal: bool| match it.has_logs() && !has_terminal {
            true => Capture::make_logs(&it.folder),
            false => Ok(()),
        };
        if spec.bundle.is_none() {
            make_logs(spec.tty)?;
        }
        let resolved = self.resolve_spec(shared_network, it, observer).await;
        if spec.bundle.is_some() {
            make_logs(resolved.as_ref().map_or(spec.tty, |it| {
                it.layout.blueprint.process.terminal.is_some()
            }))?;
        }
        resolved
    }

    async fn resolve_spec(
        &self,
        shared_network: Option<SharedNetwork>,
        it: &Resources,
        observer: &impl Observer,
    ) -> Result<Resolved, Failure> {
        let spec = &it.spec;
        if let Some(layer) = self.roots.layer(spec) {
            it.layer.set(layer.claim()?);
        }
        let explain = |progress: &Progress| observer.blocked_on(&progress.to_string());
        let image = match &spec.image {
            Some(name) => Some(
                self.images
                    .acquire(name, &it.id, &self.leases, explain)
                    .await?,
            ),
            None => None,
        };
        it.inventory.borrow_mut().stop_signal = image.as_ref().and_then(|it| it.stop_signal);
        for (name, _) in spec.mounts.iter().filter_map(Mount::volume) {
            let lease = Lease {
                subject: Subject::volume(&name),
                holder: it.id.clone(),
            };
            self.leases
                .take(lease)
                .map_err(Stage::Provisioning.cannot("lease a volume"))?;
        }
        let request = Request {
            volumes: volumes::prepare(&self.volumes, spec, image.as_deref(), self.image_bound)
                .await?,
            id: spec.id.as_ref().unwrap_or(&it.id).clone(),
            spec: spec.clone(),
            folder: it.folder.clone(),
            image: image.map(|image| self.root_of(image)),
            network: match &shared_network {
                Some(shared) if shared.is_hosts() => Network::Host,
                _ => it.top().spec.network.clone(),
            },
            hostname: shared_network
                .as_ref()
                .map(|shared| shared.hostname.clone()),
            parent: it.parent.get().map(|parent| rootfs::Parent {
                spec: parent.spec.clone(),
                sandbox: Some(parent.folder.join(SANDBOX)).filter(|path| path.exists()),
                is_shifted: parent.inventory().is_shifted,
            }),
            terminal_size: (it.attached.borrow().as_ref())
                .and_then(|it| Some(it.terminal.as_ref()?.size)),
        };
        let roots = self.roots.clone();
        let resolve = move || {
            let layout = roots.resolve(&request)?;
            Ok::<_, Failure>((spawn::mapped_trees(&layout.blueprint)?, layout))
        };
        let (trees, layout) = match self.roots.is_quick(spec) {
            true => resolve(),
            false => spawn::on_host_paths(spec.host_paths().cloned().collect(), resolve)
                .await
                .map_err(Stage::Provisioning.cannot("start a thread"))?,
        }?;
        self.check_watched_limits(spec)?;
        let has_default_filter = spec.has_default_filter();
        let options = Options {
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
                .map(super::bundle::gates)
                .unwrap_or_default(),
            ..Options::default()
        };
        let mut inventory = it.inventory.borrow_mut();
        inventory.is_shifted = layout.is_shifted;
        inventory.extras =
            (layout.bundle.as_ref()).and_then(|bundle| Extras::of(it.id.as_str(), bundle));
        Ok(Resolved {
            limits: self.limits(spec, &layout)?,
            layout,
            options,
            shared_network,
        })
    }

    /// The same for as long as the store gives the same image.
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
        mut resolved: Resolved,
        it: &Resources,
        observer: &impl Observer,
    ) -> Result<Provisioned, Failure> {
        let (
            spec,
            Resolved {
                layout, options, ..
            },
        ) = (&it.spec, &mut resolved);
        let sandbox = it.folder.join(SANDBOX);
        if let Some(owner) = layout.sandbox {
            rootfs::make_sandbox(&it.folder, owner)?;
            observer.acquired(Acquired::Sandbox(sandbox.clone()));
        }
        let project =
            (spec.limits.disk).and_then(|limit| rootfs::quota::limit(&it.folder, Some(limit.0)));
        let recyclable = self.recycles && !it.is_unrecyclable.get() && project.is_none();
        let layer = self.roots.layer(spec).filter(|it| it.find().is_some());
        let prepared = layer.is_none()
            && recyclable
            && layout.may_share_base()
            && Plan::can_take_base(&layout.blueprint, options);
        let reserved = self.bases.reserve(layout, prepared);
        it.inventory.borrow_mut().scratch = Some(reserved.number);
        self.bases.fill(reserved.number, layout)?;
        if let Some(layer) = self.roots.layer(spec) {
            layer.mark(&self.bases.path(reserved.number), layout.is_shifted)?;
        }
        if let Some(layer) = layer {
            // After a power cut the marker may be missing, and only the record says where the layer is.
            observer.record().await?;
            layer.lend(&self.bases.path(reserved.number), layout.is_shifted)?;
        }
        if reserved.recycled {
            observer.acquired(Acquired::Recycled(Recycled::Root));
        }
        (options.scratch, options.base) = (self.bases.path(reserved.number), reserved.base);
        let has_fifos = it.has_logs() && layout.blueprint.process.terminal.is_none();
        if has_fifos {
            // A base goes to the next container on the same terms as the FIFOs may.
            let fifos = match options.base {
                Some(_) => FifoPlace::Spares(&options.scratch),
                None => FifoPlace::BesideLogs,
            };
            let [stdout, stderr] = it.capture_logs(fifos, observer.pace())?;
            options.stdio = [None, Some(stdout), Some(stderr)];
        }
        if let Some(project) = project {
            rootfs::quota::assign(&it.folder, &options.scratch, project);
        }
        self.place_files(layout, options, it, observer).await?;
        let idmap = layout.user_namespace.clone().filter(|_| layout.is_shifted);
        let stdin = rootfs::stdin(spec, self.blob_for_stdin(spec)?, &it.folder, idmap).await?;
        let process = &layout.blueprint.process;
        match it
            .attached
            .borrow_mut()
            .take_if(|_| process.terminal.is_none())
        {
            Some(attached) => {
                let map = if layout.is_shifted {
                    &[][..]
                } else {
                    &layout.blueprint.uid_map
                };
                let is_callers = stdin.is_none();
                options.stdio = it
                    .attach(*attached, stdin, IdMap::to_host(map, process.uid))?
                    .map(|fd| fd.map(Arc::new));
                it.give_to_root(options.stdio[0].iter().filter(|_| is_callers));
            }
            None => match it.gathered.get().filter(|_| process.terminal.is_none()) {
                Some(gathered) => {
                    options.stdio = it
                        .connect_gathered(gathered, stdin)?
                        .map(|fd| fd.map(Arc::new))
                }
                None if spec.open_stdin.is_some() && process.terminal.is_none() => {
                    let opened = it
                        .open_input()
                        .map_err(Stage::Provisioning.cannot("set up the input"))?;
                    it.give_to_root([&*options.stdio[0].insert(opened.into())].into_iter());
                }
                None => options.stdio[0] = stdin.map(Arc::new),
            },
        }
        if !has_fifos {
            it.give_to_root(options.stdio[1..].iter().flatten());
        }
        Ok(Provisioned(resolved))
    }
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

impl Resources {
    /// Lets the job's root hand these pipes on to another user, as many an entrypoint does.
    pub fn give_to_root<'a>(&self, pipes: impl Iterator<Item = &'a Shared>) {
        let id = SHIFTED_ROOT;
        for pipe in pipes.filter(|_| self.inventory().is_shifted) {
            let _ = std::os::unix::fs::fchown(pipe, Some(id), Some(id));
        }
    }
    pub(super) fn destination(&self, keeps_logs: bool) -> Destination<'_> {
        Destination {
            logs: keeps_logs.then_some(&self.folder),
            limit: self.spec.limits.output.map(|size| size.0),
            rotate: self.spec.log_rotate,
        }
    }

    /// Whether its output goes to logs alone.
    fn has_logs(&self) -> bool {
        self.attached.borrow().is_none() && self.gathered.get().is_none()
    }

    fn capture_logs(&self, place: FifoPlace, delay: Duration) -> Result<[Shared; 2], Failure> {
        let to = self.destination(true);
        let owner = match self.inventory().is_shifted {
            true => (Uid::from_raw(SHIFTED_ROOT), Gid::from_raw(SHIFTED_ROOT)),
            false => (geteuid(), getegid()),
        };
        let fifos = Fifos {
            place,
            owner,
            delay,
        };
        let (capture, ends) = Capture::create(&self.folder, fifos, to.limit, to.rotate)?;
        self.note_times(&self.capture.set(capture), false);
        Ok(ends)
    }

    /// For a capture that has just been made, or `reopened`.
    pub(super) fn note_times(&self, capture: &Capture, reopened: bool) {
        if self.spec.log_times {
            capture.note_times(&self.folder, self.spec.log_rotate, reopened);
        }
    }

    /// `uid` is the job's, as it shows on the files that it makes.
    fn attach(
        &self,
        to: Attached,
        own_stdin: Option<OwnedFd>,
        uid: Option<u32>,
    ) -> Result<[Option<OwnedFd>; 3], Failure> {
        let same_user = uid == Some(geteuid().as_raw());
        let caller = Caller {
            stdout: to.stdout,
            stderr: to.stderr,
            same_user,
        };
        let (capture, [stdout, stderr]) =
            Capture::foreground(caller, self.destination(to.keeps_logs))?;
        let capture = self.capture.set(capture);
        let stdin = match (own_stdin, to.stdin) {
            (None, Some(callers)) => Some(capture.feed(callers)?),
            (own, _) => own,
        };
        Ok([stdin, Some(stdout), Some(stderr)])
    }
}
