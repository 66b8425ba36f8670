//! The scratch directory with the roots that jobs run in, and the spec or bundle for a task.

use std::{
    cell::RefCell,
    collections::HashMap,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use syscalls::Sysno;
use tempfile::TempDir;

use crate::{case::Root, host::processes::output_of, settings::Settings, task::Task};

const BUSYBOX: &str = "/bin/busybox";
const BUNDLE: &str = include_str!("../bundle.json");
const IMAGE: &str = "loadgen-busybox";
/// What the profile of `bundle:seccomp` leaves out of the kernel's list, by prefix.
const DENIED_CALLS: [&str; 12] = [
    "acct",
    "add_key",
    "bpf",
    "io_uring",
    "kexec",
    "keyctl",
    "mount",
    "perf_event",
    "pivot_root",
    "reboot",
    "swap",
    "umount",
];

pub struct Roots {
    scratch: TempDir,
    rootfs: PathBuf,
    given_bundle: Option<PathBuf>,
    /// By script and whether there is a seccomp profile.
    bundles: RefCell<HashMap<(Option<String>, bool), PathBuf>>,
}

impl Roots {
    pub fn build(settings: &Settings) -> Result<Self> {
        let parent = &settings.common.scratch;
        let scratch = fs::canonicalize(parent)
            .and_then(|parent| TempDir::with_prefix_in("loadgen-", parent))
            .with_context(|| format!("cannot use --scratch {}", parent.display()))?;
        let rootfs = scratch.path().join("rootfs");
        install_busybox(&rootfs)
            .with_context(|| format!("cannot use {BUSYBOX} (install busybox-static)"))?;
        let given_bundle = settings.common.bundle.as_ref().map(|bundle| {
            let config = bundle.join("config.json");
            ensure!(config.is_file(), "there is no {}", config.display());
            Ok(fs::canonicalize(bundle)?)
        });
        Ok(Self {
            scratch,
            rootfs,
            given_bundle: given_bundle.transpose()?,
            bundles: RefCell::default(),
        })
    }

    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    pub fn rootfs(&self) -> &Path {
        &self.rootfs
    }

    /// Puts the root into the image store of a sortie directory.
    pub async fn import_image(&self, sortie: &Path, dir: &Path) -> Result<()> {
        let archive = self.scratch().join("rootfs.tar");
        let mut tar = Command::new("tar");
        tar.arg("-cf")
            .arg(&archive)
            .arg("-C")
            .arg(&self.rootfs)
            .arg(".");
        output_of(tar).await?;
        let mut import = Command::new(sortie);
        import.env("SORTIE_DIR", dir);
        import.args(["image", "import"]).arg(archive).arg(IMAGE);
        output_of(import).await.map(drop)
    }

    /// The task as a line for `sortie batch` or a body for the API.
    pub fn spec(&self, task: &Task) -> Result<Vec<u8>> {
        let mut spec = task.fields.clone();
        let mut set = |field: &str, value: Value| drop(spec.insert(field.into(), value));
        set("id", json!(task.id));
        match task.job.root {
            Root::Bundle => set("bundle", serde_json::to_value(self.bundle(task)?)?),
            Root::Host => {}
            Root::Rootfs => set("rootfs", serde_json::to_value(&self.rootfs)?),
            Root::Image => set("image", json!(IMAGE)),
        }
        if task.job.root != Root::Bundle && !task.fields.contains_key("pod") {
            set("command", json!(task.command()));
            if !task.job.seccomp {
                set("seccomp", json!("unconfined"));
            }
        }
        Ok(serde_json::to_vec(&spec)?)
    }

    /// The directory of a bundle that runs the task's command.
    pub fn bundle(&self, task: &Task) -> Result<PathBuf> {
        if let Some(given) = &self.given_bundle {
            return Ok(given.clone());
        }
        let key = (task.script.clone(), task.job.seccomp);
        let mut bundles = self.bundles.borrow_mut();
        if let Some(known) = bundles.get(&key) {
            return Ok(known.clone());
        }
        let mut config: Value = serde_json::from_str(BUNDLE)?;
        config["root"]["path"] = serde_json::to_value(&self.rootfs)?;
        config["process"]["args"] = json!(task.command());
        if task.job.seccomp {
            config["linux"]["seccomp"] = allow_list();
        }
        let dir = self.scratch().join(format!("bundles/{}", bundles.len()));
        fs::create_dir_all(&dir)
            .and_then(|()| fs::write(dir.join("config.json"), config.to_string()))
            .with_context(|| format!("cannot write a bundle to {}", dir.display()))?;
        bundles.insert(key, dir.clone());
        Ok(dir)
    }
}

fn install_busybox(rootfs: &Path) -> Result<()> {
    for dir in ["bin", "dev", "etc", "proc", "sys", "tmp"] {
        fs::create_dir_all(rootfs.join(dir))?;
    }
    fs::copy(BUSYBOX, rootfs.join("bin/busybox"))?;
    for applet in ["dd", "sh", "sleep", "true", "yes"] {
        symlink("busybox", rootfs.join("bin").join(applet))?;
    }
    Ok(())
}

fn allow_list() -> Value {
    let names: Vec<_> = Sysno::iter()
        .map(|call| call.name())
        .filter(|name| !DENIED_CALLS.iter().any(|denied| name.starts_with(denied)))
        .collect();
    json!({
        "defaultAction": "SCMP_ACT_ERRNO",
        "architectures": ["SCMP_ARCH_X86_64"],
        "syscalls": [{"names": names, "action": "SCMP_ACT_ALLOW"}],
    })
}
