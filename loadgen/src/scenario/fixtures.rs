//! What storms and soaks set up around the server: networks, a disk to fill and a pids limit.

use std::{
    fs,
    net::IpAddr,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use serde_json::{Value, json};

use super::{Fault, Scenario};
use crate::{
    host::{cgroups, leaks},
    launcher::Sortie,
    settings::Settings,
};

pub const BRIDGE: &str = "loadgen0";
/// The names of the networks: one that works, and two whose last plugin hangs or crashes in ADD.
pub const WORKING: &str = "loadgen";
pub const HANGING: &str = "loadgen-hang";
pub const CRASHING: &str = "loadgen-crash";
pub const SUBNET_PREFIX: &str = "10.213.";
pub const DISK_OPTIONS: &std::ffi::CStr = c"size=25%";
const PLUGIN_DIRS: [&str; 3] = ["/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"];

#[derive(Default)]
pub struct Fixtures {
    leases: Option<PathBuf>,
    pub disk: Option<Tmpfs>,
    /// A cgroup that holds all of sortie's containers.
    pub pids: Option<cgroups::Owned>,
}

impl Fixtures {
    pub fn new(settings: &Settings, dir: &Path, sortie: &mut Sortie) -> Result<Self> {
        let mut fixtures = Self::default();
        if matches!(settings.scenario, Scenario::Storm | Scenario::Soak) {
            let (conf, bin, leases) = (dir.join("conf"), dir.join("bin"), dir.join("leases"));
            install_plugins(&bin)?;
            write_networks(&conf, &leases)?;
            let flags = [
                "--cni-conf-dir".into(),
                conf.into(),
                "--cni-bin-dir".into(),
                bin.into(),
            ];
            sortie.flags.extend(flags);
            sortie.flags.push("--ports-interval=100ms".into());
            fixtures.leases = Some(leases);
        }
        if settings.faults.contains(&Fault::Disk) {
            fs::create_dir(&sortie.dir)?;
            fixtures.disk = Some(Tmpfs::mount(&sortie.dir)?);
        }
        if settings.faults.contains(&Fault::Pids) {
            let name = format!("loadgen-{}", std::process::id());
            let cgroup = cgroups::Owned::create(cgroups::parent_for("pids")?.join(name))?;
            if cgroups::is_v2() {
                // A restarted front could not join a cgroup that has children with controllers.
                let path = Path::new("/").join(cgroup.path().strip_prefix(cgroups::MOUNT)?);
                sortie.flags.extend(["--cgroup-parent".into(), path.into()]);
            } else {
                sortie.cgroup = Some(cgroup.path().into());
            }
            fixtures.pids = Some(cgroup);
        }
        Ok(fixtures)
    }

    /// Address leases and firewall rules of containers. The chains that portmap shares may stay.
    pub async fn leaks(&self) -> Vec<String> {
        let Some(leases) = &self.leases else {
            return Vec::new();
        };
        let mut found = leaks::firewall_rules(&["CNI-DN-", SUBNET_PREFIX]).await;
        let files = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
        for file in files(leases).flat_map(|network| files(&network.path())) {
            if let Ok(address) = file.file_name().to_string_lossy().parse::<IpAddr>() {
                let holder = fs::read_to_string(file.path()).unwrap_or_default();
                let holder = holder.lines().next().unwrap_or("nobody");
                found.push(format!("lease of {address} for {holder}"));
            }
        }
        found
    }
}

fn install_plugins(bin: &Path) -> Result<()> {
    let source = PLUGIN_DIRS
        .iter()
        .map(Path::new)
        .find(|dir| dir.join("bridge").exists());
    let source = source.context("there are no CNI plugins: install containernetworking-plugins")?;
    fs::create_dir(bin)?;
    for plugin in ["bridge", "host-local", "portmap"] {
        symlink(source.join(plugin), bin.join(plugin))?;
    }
    for (name, misdeed) in [(HANGING, "exec sleep 3600"), (CRASHING, "kill -SEGV $$")] {
        let script = format!("#!/bin/sh\ncat >/dev/null\n[ $CNI_COMMAND != ADD ] || {misdeed}\n");
        fs::write(bin.join(name), script)?;
        fs::set_permissions(bin.join(name), fs::Permissions::from_mode(0o755))?;
    }
    Ok(())
}

fn write_networks(conf: &Path, leases: &Path) -> Result<()> {
    fs::create_dir(conf)?;
    let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
    let last_plugins: [(_, Value); 3] = [
        (WORKING, portmap),
        (HANGING, json!({"type": HANGING})),
        (CRASHING, json!({"type": CRASHING})),
    ];
    for (index, (name, last)) in last_plugins.into_iter().enumerate() {
        let subnet = format!("{SUBNET_PREFIX}{}.0/18", index * 64);
        let ipam = json!({"type": "host-local", "subnet": subnet, "dataDir": leases.to_str()});
        let bridge = json!({"type": "bridge", "bridge": BRIDGE, "ipam": ipam});
        let network = json!({"cniVersion": "1.0.0", "name": name, "plugins": [bridge, last]});
        fs::write(conf.join(format!("{name}.conflist")), network.to_string())?;
    }
    Ok(())
}

/// A tmpfs that is unmounted when dropped.
pub struct Tmpfs(pub PathBuf);

impl Tmpfs {
    pub fn mount(dir: &Path) -> Result<Self> {
        mount("loadgen", dir, "tmpfs", MountFlags::empty(), DISK_OPTIONS)
            .with_context(|| format!("cannot mount a tmpfs on {}", dir.display()))?;
        Ok(Self(dir.into()))
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        // At the latest it goes with loadgen's mount namespace.
        let _ = unmount(&self.0, UnmountFlags::DETACH);
    }
}
