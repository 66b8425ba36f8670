//! From a spec to a blueprint, with what is the same for all containers worked out once.

use std::{
    cell::{OnceCell, RefCell},
    fs,
    path::{Path, PathBuf},
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    account::Accounts,
    bundles::Bundles,
    etc, failure,
    files::{self, Folder, SANDBOX, TMP},
    host::HostRoot,
    ids::{self, Owner},
    mounts::{self, NODEV, NOSUID},
    process, quota, standard,
};
use crate::spec::{
    Failure, Id, Network, Spec,
    blueprint::{Blueprint, Filter, Namespace, Root},
    resources::{DeviceRule, Resources},
};

/// How long a default root may lag behind the host's packages.
const SURVEY_INTERVAL: Duration = Duration::from_secs(5);
/// What one label of a DNS name holds.
const MAX_HOSTNAME: usize = 63;

/// What an image contributes.
#[derive(Clone, Debug, Default)]
pub struct ImageRoot {
    /// Topmost first.
    pub lower: Vec<PathBuf>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// As `KEY=VALUE`.
    pub env: Vec<String>,
    pub user: Option<String>,
    pub cwd: Option<PathBuf>,
}

pub struct Request<'a> {
    pub id: &'a Id,
    pub spec: &'a Spec,
    /// The container's directory, which exists.
    pub dir: &'a Path,
    pub image: Option<ImageRoot>,
    pub parent_sandbox: Option<&'a Path>,
    /// A bundle keeps its own unless the spec names one.
    pub seccomp: Option<Arc<Filter>>,
}

#[derive(Debug)]
pub struct Prepared {
    pub blueprint: Blueprint,
    /// The standard devices and the spec's. For a bundle only the spec's, to follow its own rules.
    pub device_rules: Vec<DeviceRule>,
    pub bundle_resources: Option<Resources>,
    /// A bundle has none, unless the spec fetches or collects.
    pub sandbox_path: Option<PathBuf>,
    /// The command's uid and gid on the host.
    pub owner: (u32, u32),
}

/// One for each engine.
pub struct Roots {
    /// Sortie's directory.
    directory: PathBuf,
    launcher: Owner,
    cgroup2: bool,
    upper_on_disk: OnceCell<bool>,
    host: RefCell<Option<(Instant, Rc<HostRoot>)>>,
    bundles: Bundles,
}

impl Roots {
    /// `directory` is sortie's, absolute and free of links.
    pub fn new(directory: &Path) -> Self {
        Self {
            directory: directory.into(),
            launcher: Owner::of_this_process(),
            cgroup2: standard::host_has_only_cgroup2(),
            upper_on_disk: OnceCell::new(),
            host: RefCell::default(),
            bundles: Bundles::default(),
        }
    }

    /// After a failure, [`release`](super::release) removes what was made so far.
    pub fn prepare(&self, mut request: Request) -> Result<Prepared, Failure> {
        let spec = request.spec;
        let folder = Folder::open(request.dir, self.launcher)?;
        let (mut blueprint, bundle_resources) = match &spec.bundle {
            Some(bundle) => self.bundle(bundle, spec)?,
            None => (self.standard(&mut request, &folder)?, None),
        };
        let is_bundle = spec.bundle.is_some();
        if !is_bundle || spec.seccomp.is_some() {
            blueprint.process.seccomp = request.seccomp;
        }
        blueprint.root_read_only |= spec.read_only;
        ids::keep_mapped_groups(&mut blueprint, self.launcher);
        let user = ids::owner(&blueprint, blueprint.process.uid, blueprint.process.gid)?;
        let mut writable = |name, mode, owner| {
            let path = folder.directory(name, mode, owner)?;
            let mount = mounts::bind(path.clone(), Path::new("/").join(name), NOSUID | NODEV);
            blueprint.mounts.push(mount);
            Ok::<_, Failure>(path)
        };
        let has_sandbox = !is_bundle || !spec.fetch.is_empty() || !spec.collect.is_empty();
        let sandbox_path = has_sandbox
            .then(|| writable(SANDBOX, 0o755, user))
            .transpose()?;
        let mut device_rules = Vec::new();
        if !is_bundle {
            writable(TMP, 0o1777, user)?;
            device_rules.extend(DeviceRule::standard());
        }
        device_rules.extend(mounts::add(&mut blueprint, spec, request.parent_sandbox)?);
        if let Some(limit) = spec.limits.disk {
            quota::start(request.dir, limit.0);
        }
        Ok(Prepared {
            blueprint,
            device_rules,
            bundle_resources,
            sandbox_path,
            owner: (user.uid, user.gid),
        })
    }

    fn standard(&self, request: &mut Request, folder: &Folder) -> Result<Blueprint, Failure> {
        let spec = request.spec;
        let mut image = request.image.take().unwrap_or_default();
        image.cwd.take_if(|cwd| cwd.as_os_str().is_empty());
        if let Some(rootfs) = &spec.rootfs {
            image.lower = vec![existing_directory(rootfs)?];
        }
        let on_host = image.lower.is_empty() && spec.image.is_none();
        let accounts = match on_host {
            true => HostRoot::accounts(),
            false => Accounts::read(&image.lower)?,
        };
        let account =
            accounts.find(spec.user.as_deref().or(image.user.as_deref()).unwrap_or(""))?;
        let id = request.id.as_str();
        let hostname = spec
            .hostname
            .as_deref()
            .unwrap_or(&id[..id.len().min(MAX_HOSTNAME)]);
        let mut blueprint = Blueprint {
            process: process::standard(spec, &image, &account)?,
            hostname: Some(hostname.into()),
            ..Blueprint::default()
        };
        ids::map(&mut blueprint, spec, self.launcher)?;
        standard::isolate(&mut blueprint, spec, self.cgroup2);

        let mut etc = Vec::from(etc::names(hostname));
        // What the network's own file is mounted on. An image may have a dangling link there.
        if spec.network != Network::None || spec.parent.is_some() {
            etc.push(("resolv.conf", String::new()));
        }
        let shown = if on_host {
            HostRoot::check_targets(spec)?;
            let host = self.host_root()?;
            host.furnish(&mut blueprint, &account, &etc);
            host.shows(&self.directory).then_some(&*self.directory)
        } else {
            let shown = self
                .directory
                .strip_prefix(image.lower.first().unwrap_or(&self.directory));
            let root = ids::owner(&blueprint, 0, 0)
                .or_else(|_| ids::owner(&blueprint, account.uid, account.gid))?;
            let on_disk = *self
                .upper_on_disk
                .get_or_init(|| files::holds_upper(request.dir));
            blueprint.root = folder.overlay(image.lower, &etc, root, on_disk)?;
            shown.ok().filter(|_| spec.rootfs.is_some())
        };
        // A root that happens to hold sortie's directory must not show the other containers.
        let shown = shown.filter(|path| !path.as_os_str().is_empty());
        blueprint
            .masked_paths
            .extend(shown.map(|path| Path::new("/").join(path)));
        Ok(blueprint)
    }

    fn bundle(&self, path: &Path, spec: &Spec) -> Result<(Blueprint, Option<Resources>), Failure> {
        let (mut blueprint, resources) = self.bundles.load(path)?;
        let named = spec.user.as_deref().map(|user| match &blueprint.root {
            Root::Directory(root) => Accounts::read(std::slice::from_ref(root))?.find(user),
            _ => Accounts::default().find(user),
        });
        process::over_bundle(&mut blueprint.process, spec, named.transpose()?.as_ref())?;
        if spec.userns.is_some() || !blueprint.namespaces.contains_key(&Namespace::User) {
            ids::map(&mut blueprint, spec, self.launcher)?;
        }
        if spec.network == Network::Host {
            blueprint.namespaces.remove(&Namespace::Network);
        }
        blueprint.hostname = spec.hostname.clone().or(blueprint.hostname);
        Ok((blueprint, Some(resources)))
    }

    fn host_root(&self) -> Result<Rc<HostRoot>, Failure> {
        let mut cached = self.host.borrow_mut();
        if let Some((_, host)) = cached
            .as_ref()
            .filter(|(at, _)| at.elapsed() < SURVEY_INTERVAL)
        {
            return Ok(host.clone());
        }
        let store = self.directory.join("etc");
        let host = HostRoot::survey(&store).map_err(|error| {
            failure(
                format!("cannot set up the default root in {store:?}"),
                error,
            )
        })?;
        Ok(cached.insert((Instant::now(), host.into())).1.clone())
    }
}

fn existing_directory(rootfs: &Path) -> Result<PathBuf, Failure> {
    // The slash makes anything but a directory an error.
    fs::canonicalize(rootfs.join(""))
        .map_err(|error| failure(format!("cannot use {rootfs:?} as the root"), error))
}
