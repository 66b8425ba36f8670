//! From a spec to a layout, with what is the same for all containers worked out once.
//!
//! Nothing is made for the container here, so a resolve that hangs on a dead file system can be
//! left behind.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::Timespec,
};

use super::{
    ImageRoot, KeptLayer, Layout, Privilege,
    account::Accounts,
    bundles::Bundles,
    devices, etc, failure,
    host::HostRoot,
    ids::{self, Owner},
    image::Survey,
    layout::Origin,
    locked,
    mounts::{self, IDMAP, NODEV, NOSUID, READ_ONLY},
    process, refusal,
    scratch::{self, Directory, SANDBOX, Scratch, TMP},
    standard,
};
use crate::{
    spawn::{Shared, seccomp},
    spec::{
        Failure, HostNamespace, Id, Name, Network, Spec,
        blueprint::{Blueprint, Filter, Namespace, Overlay, Root, Source, TerminalSize},
    },
};

/// How long a default root may lag behind the host's packages.
const SURVEY_INTERVAL: Duration = Duration::from_secs(5);
/// What one label of a DNS name holds.
const MAX_HOSTNAME: usize = 63;
/// In a container's folder, where its network has them written.
pub const NAME_FILES: [&str; 3] = ["hosts", "hostname", "resolv.conf"];

pub struct Request {
    pub id: Id,
    pub spec: Arc<Spec>,
    /// The container's own.
    pub folder: PathBuf,
    pub image: Option<Arc<ImageRoot>>,
    /// For a child, that of its pod. `Host` also if it shares the network of a container that is there.
    pub network: Network,
    /// The name that it takes from the container whose network it shares.
    pub hostname: Option<String>,
    /// The folder of each volume that the spec mounts.
    pub volumes: BTreeMap<Name, VolumeFolder>,
    pub parent: Option<Parent>,
    /// What it syncs in its root has to outlast a power cut.
    pub is_durable: bool,
    /// It joins a namespace of a container whose root is not [shifted](Layout::is_shifted).
    pub joins_hosts_root: bool,
    /// The first size of its terminal, if it has one and the caller knows better than the spec.
    pub terminal_size: Option<TerminalSize>,
}

pub struct VolumeFolder {
    pub path: PathBuf,
    pub is_read_only: bool,
}

/// What a child's layout depends on.
pub struct Parent {
    pub spec: Arc<Spec>,
    pub sandbox: Option<PathBuf>,
    pub is_shifted: bool,
}

/// One for each engine.
pub struct Roots {
    /// Sortie's directory.
    pub(super) directory: PathBuf,
    pub(super) launcher: Owner,
    cgroup2: bool,
    upper_on_disk: bool,
    /// `None` where no such namespace can be made, or sortie's directory cannot be id-mapped.
    pub(super) shifted: OnceLock<Option<Shared>>,
    host: Mutex<Option<(Instant, Arc<HostRoot>)>>,
    bundles: Bundles,
    /// The host's mount table, and how often it was seen to change.
    mount_table: Mutex<(Option<File>, u64)>,
}

impl Roots {
    /// `directory` is sortie's, absolute and free of links.
    pub fn new(directory: &Path) -> Self {
        Self {
            directory: directory.into(),
            launcher: Owner::of_this_process(),
            cgroup2: standard::host_has_only_cgroup2(),
            upper_on_disk: scratch::holds_upper(directory),
            shifted: OnceLock::new(),
            host: Mutex::default(),
            bundles: Bundles::default(),
            mount_table: Mutex::default(),
        }
    }

    /// Whether [`resolve`](Self::resolve) will touch no path outside sortie's directory, and start
    /// no process.
    pub fn is_quick(&self, spec: &Spec) -> bool {
        let is_fresh = |(at, _): &(Instant, _)| at.elapsed() < SURVEY_INTERVAL * 9 / 10;
        let names_paths = spec.rootfs.is_some()
            || spec.bundle.is_some()
            || spec.seccomp.is_some()
            || spec.privileged
            || !spec.mounts.is_empty()
            || !spec.devices.is_empty();
        let on_known_host =
            spec.tmpfs.is_empty() && locked(&self.host).as_ref().is_some_and(is_fresh);
        self.shifted.get().is_some()
            && spec.userns.is_none()
            && !names_paths
            && (spec.image.is_some() || on_known_host)
    }

    /// It may block, unless it [is quick](Self::is_quick).
    pub fn resolve(&self, request: &Request) -> Result<Layout, Failure> {
        let spec = &*request.spec;
        mounts::create_sources(spec)?;
        let mut layout = match &spec.bundle {
            Some(bundle) => self.bundle(bundle, request)?,
            None => self.standard(request)?,
        };
        let blueprint = &mut layout.blueprint;
        if spec.bundle.is_none() || spec.seccomp.is_some() {
            blueprint.process.seccomp = filter(spec)?;
        }
        if let Some(size) = &mut blueprint.process.terminal {
            *size = request
                .terminal_size
                .or(spec.terminal_size)
                .unwrap_or(*size);
        }
        blueprint.root_read_only |= spec.read_only;
        ids::keep_mapped_groups(blueprint, self.launcher);
        let uid = blueprint.process.uid;
        let gid = blueprint.process.gid;
        let user = ids::owner(blueprint, uid, gid)?;
        let idmap = if layout.is_shifted { IDMAP } else { 0 };
        if spec.has_sandbox() {
            layout.sandbox = Some(if layout.is_shifted {
                Owner { uid, gid }
            } else {
                user
            });
            let sandbox = mounts::bind(
                request.folder.join(SANDBOX),
                "/sandbox",
                NOSUID | NODEV | idmap,
            );
            blueprint.mounts.push(sandbox);
        }
        // Before the job's own mounts below `/etc`, which may cover them.
        if spec.bundle.is_none() && (request.network != Network::None || spec.sets_names()) {
            let access = if spec.writable_names { 0 } else { READ_ONLY };
            let bind = |name| {
                let target = Path::new("/etc").join(name);
                mounts::bind(request.folder.join(name), target, access | idmap)
            };
            blueprint.mounts.extend(NAME_FILES.map(bind));
        }
        mounts::add(blueprint, request, idmap)?;
        devices::add(&mut layout, spec)?;
        layout.privilege = Privilege::of(&layout, request);
        layout.origin.take_if(|_| !layout.privilege.spares_root);
        Ok(layout)
    }

    /// For every container that is no bundle.
    fn standard(&self, request: &Request) -> Result<Layout, Failure> {
        let spec = &*request.spec;
        let image = match (&request.image, &spec.rootfs) {
            (Some(image), _) => Some(image.clone()),
            (None, Some(rootfs)) => Some(Arc::new(ImageRoot {
                lower: vec![existing_directory(rootfs)?],
                ..ImageRoot::default()
            })),
            (None, None) => None,
        };
        let survey = image.as_deref().map(ImageRoot::survey).transpose()?;
        let user = spec
            .user
            .as_deref()
            .or(image.as_ref().and_then(|image| image.user.as_deref()));
        let accounts = match survey {
            Some(survey) => &survey.accounts,
            None => &HostRoot::accounts(),
        };
        let mut account = accounts.find(user.unwrap_or(""))?;
        for name in &spec.groups {
            account.groups.push(accounts.gid(name)?);
        }
        if spec.layer.is_some() && !self.upper_on_disk {
            return Err(refusal(
                "this file system cannot keep a writable layer (put --dir on ext4, XFS, Btrfs or tmpfs)",
            ));
        }
        let hostname = match &request.hostname {
            Some(shared) if spec.hostname.is_none() => shared.clone(),
            _ => hostname(spec, &request.id),
        };
        let mut etc = Vec::from(etc::names(&hostname));
        // What the network's own file is mounted on. An image may have a dangling link there.
        let has_names = spec.parent.is_some() || spec.sets_names() || spec.docker_files;
        if request.network != Network::None || has_names {
            etc.push(("resolv.conf", String::new()));
        }
        let mut layout = Layout {
            blueprint: Blueprint {
                process: process::standard(spec, request.image.as_deref(), &account)?,
                hostname: Some(hostname),
                domainname: spec.domainname.clone(),
                owns_cwd: true,
                ..Blueprint::default()
            },
            device_rules: standard::device_rules(),
            ..Layout::default()
        };
        let host = survey.is_none().then(|| self.host_root()).transpose()?;
        self.choose_users(&mut layout, request, host.as_deref())?;
        standard::isolate(&mut layout.blueprint, request, self.launcher, self.cgroup2);
        if let Some(host) = host {
            HostRoot::check_targets(spec)?;
            host.furnish(&mut layout.blueprint, &account, etc, layout.is_shifted);
            self.add_tmp(&mut layout, host)?;
        } else if let Some(survey) = survey {
            self.add_overlay(&mut layout, request, survey, etc)?;
        }
        Ok(layout)
    }

    /// Completes a default root, in which only `/tmp` is writable.
    fn add_tmp(&self, layout: &mut Layout, host: Arc<HostRoot>) -> Result<(), Failure> {
        let blueprint = &mut layout.blueprint;
        blueprint.base.mounts.push(mounts::mount(
            Source::Scratch(TMP),
            "/tmp".into(),
            0,
            NOSUID | NODEV,
        ));
        let user = ids::owner(blueprint, blueprint.process.uid, blueprint.process.gid)?;
        layout.scratch = Some(Scratch::tmp(user));
        // A root that happens to hold sortie's directory must not show the other containers.
        if host.shows(&self.directory) {
            blueprint.masked_paths.push(self.directory.clone());
        }
        layout.origin = Some(Origin {
            source: host,
            state: [self.mount_changes(), 0, 0],
        });
        Ok(())
    }

    /// Makes the root an overlay on an image or a `rootfs`. `etc` has the files that it gets in `/etc`.
    fn add_overlay(
        &self,
        layout: &mut Layout,
        request: &Request,
        survey: &Survey,
        etc: Vec<(&str, String)>,
    ) -> Result<(), Failure> {
        let spec = &request.spec;
        let blueprint = &mut layout.blueprint;
        // A `rootfs` may have been given the owners of a `userns` already.
        let by_userns =
            spec.userns.is_some() && request.image.is_some() && self.shifted().is_some();
        // A root that happens to hold sortie's directory must not show the other containers.
        let shown = self
            .directory
            .strip_prefix(&survey.store)
            .ok()
            .filter(|_| spec.rootfs.is_some());
        let masked = shown.filter(|path| !path.as_os_str().is_empty());
        blueprint
            .masked_paths
            .extend(masked.map(|path| Path::new("/").join(path)));
        let has_top = shown.is_none() || !self.upper_on_disk;
        blueprint.base.root = Root::Overlay(Overlay {
            has_top,
            store: survey.store.clone(),
            layers: survey.names.clone(),
            idmapped: layout.is_shifted || by_userns,
            in_memory: !self.upper_on_disk,
            is_durable: request.is_durable,
        });
        if spec.read_only {
            blueprint.mounts.push(mounts::mount(
                Source::Itself,
                "/tmp".into(),
                0,
                NOSUID | NODEV,
            ));
        }
        let (uid, gid) = blueprint.owner();
        let owner = ids::owner(blueprint, uid, gid)?;
        // The files of a `rootfs` may change between two launches, under a mounted overlay.
        let source = request.image.clone().filter(|_| self.upper_on_disk);
        let added = survey
            .top
            .iter()
            .filter(|(name, _)| *name != SANDBOX || spec.has_sandbox());
        let mut top = Vec::from_iter(added.map(|&(name, mode)| Directory::new(name, mode, owner)));
        if source.is_some() && (layout.is_shifted || blueprint.uid_map.is_empty()) {
            for (path, found) in &survey.busy_folders {
                top.push(Directory {
                    path: path.clone(),
                    mode: found.mode() & 0o7777,
                    owner: ids::owner(blueprint, found.uid(), found.gid())?,
                    modified: Some(Timespec {
                        tv_sec: found.mtime(),
                        tv_nsec: found.mtime_nsec(),
                    }),
                });
            }
        }
        let mut scratch = Scratch::layer(owner, has_top, survey.root_mode, top, etc);
        if spec.docker_files {
            scratch.add_dockers_files(has_top);
        }
        layout.scratch = Some(scratch);
        layout.origin = source.map(|source| Origin {
            source,
            state: [0; 3],
        });
        Ok(())
    }

    pub fn layer(&self, spec: &Spec) -> Option<KeptLayer> {
        spec.layer
            .as_ref()
            .map(|name| KeptLayer::new(&self.directory, name))
    }

    fn bundle(&self, path: &Path, request: &Request) -> Result<Layout, Failure> {
        let spec = &*request.spec;
        let bundle = self.bundles.load(path)?;
        let mut blueprint = bundle.blueprint.clone();
        let root = bundle.root();
        let named = spec
            .user
            .as_deref()
            .map(|user| Accounts::read(&[root.into()])?.find(user));
        process::over_bundle(&mut blueprint.process, spec, named.transpose()?.as_ref())?;
        process::add_home(&mut blueprint.process, root);
        if spec.userns.is_some() || !blueprint.namespaces.contains_key(&Namespace::User) {
            ids::map(&mut blueprint, spec, self.launcher)?;
        }
        if request.network == Network::Host {
            blueprint.namespaces.remove(&Namespace::Network);
        }
        blueprint.hostname = spec.hostname.clone().or(blueprint.hostname);
        // Through a writable root, two containers can reach each other.
        let root = root
            .metadata()
            .ok()
            .filter(|_| blueprint.root_read_only && !blueprint.base.mounts.is_empty());
        let origin = root.map(|root| Origin {
            source: bundle.clone(),
            state: [self.mount_changes(), root.dev(), root.ino()],
        });
        Ok(Layout {
            blueprint,
            origin,
            bundle: Some(bundle),
            ..Layout::default()
        })
    }

    fn host_root(&self) -> Result<Arc<HostRoot>, Failure> {
        let cached = locked(&self.host).clone();
        if let Some((_, host)) = cached
            .as_ref()
            .filter(|(at, _)| at.elapsed() < SURVEY_INTERVAL)
        {
            return Ok(host.clone());
        }
        let store = self.directory.join("etc");
        let host = HostRoot::survey(&store, self.shifted()).map_err(|error| {
            failure(
                format!("cannot set up the default root in {store:?}"),
                error,
            )
        })?;
        // If nothing has changed, the bases that are made of it stay in use.
        let host = cached
            .map(|(_, known)| known)
            .filter(|known| **known == host)
            .unwrap_or_else(|| host.into());
        Ok(locked(&self.host).insert((Instant::now(), host)).1.clone())
    }

    /// Grows whenever the host's mounts may have changed.
    fn mount_changes(&self) -> u64 {
        let (table, changes) = &mut *locked(&self.mount_table);
        let is_unchanged = |table: &File| {
            poll(
                &mut [PollFd::new(table, PollFlags::PRI)],
                Some(&Default::default()),
            ) == Ok(0)
        };
        if !table.as_ref().is_some_and(is_unchanged) {
            *table = table
                .take()
                .or_else(|| File::open("/proc/self/mountinfo").ok());
            *changes += 1;
        }
        *changes
    }
}

/// The host name of a container that is no bundle.
pub fn hostname(spec: &Spec, id: &Id) -> String {
    match &spec.hostname {
        Some(given) => given.clone(),
        None if spec.host_namespaces.contains(&HostNamespace::Uts) => {
            rustix::system::uname().nodename().to_string_lossy().into()
        }
        None => format!("{id:.MAX_HOSTNAME$}"),
    }
}

fn filter(spec: &Spec) -> Result<Option<Arc<Filter>>, Failure> {
    // No lock, which a thread would keep while it hangs on a profile.
    thread_local!(static FILTERS: RefCell<seccomp::Cache> = RefCell::default());
    if spec.privileged && spec.seccomp.is_none() {
        return Ok(None);
    }
    let capabilities = spec.capabilities().map_err(refusal)?;
    FILTERS
        .with_borrow_mut(|cache| cache.filter(spec.seccomp.as_deref(), capabilities))
        .map_err(refusal)
}

fn existing_directory(rootfs: &Path) -> Result<PathBuf, Failure> {
    // The slash makes anything but a directory an error.
    fs::canonicalize(rootfs.join(""))
        .map_err(|error| failure(format!("cannot use {rootfs:?} as the root"), error))
}
