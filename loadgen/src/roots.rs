//! The scratch directory with the roots that jobs run in, and the spec or bundle for a task.

use std::{
    cell::RefCell,
    collections::HashMap,
    ffi::OsString,
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use syscalls::Sysno;
use tempfile::TempDir;

use crate::{
    case::Root,
    host::processes::output_of,
    settings::Settings,
    task::{Task, Variant},
    work::{CHANGED_FILE, ORIGINAL_LINE},
};

const BUSYBOX: &str = "/bin/busybox";
const BUNDLE: &str = include_str!("../bundle.json");
/// The file in each image that holds its number.
pub const IMAGE_NUMBER: &str = "number";
/// What a seccomp profile of loadgen's own leaves out of the kernel's list, by prefix.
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

    /// The root, marked with `number`, as a tar archive.
    pub async fn archive(&self, number: u64) -> Result<PathBuf> {
        fs::write(self.rootfs.join(IMAGE_NUMBER), format!("{number}\n"))?;
        let archive = self.scratch().join("rootfs.tar");
        let mut tar = Command::new("tar");
        tar.arg("-cf")
            .arg(&archive)
            .arg("-C")
            .arg(&self.rootfs)
            .arg(".");
        output_of(tar).await.map(|_| archive)
    }

    /// Puts that into the image store of a sortie directory.
    pub async fn import_image(&self, number: u64, sortie: &Path, dir: &Path) -> Result<()> {
        let archive = self.archive(number).await?;
        let mut import = Command::new(sortie);
        import.env("SORTIE_DIR", dir);
        import
            .args(["image", "import"])
            .arg(archive)
            .arg(image_name(number));
        output_of(import).await.map(drop)
    }

    /// The task as a line for `sortie batch` or a body for the API.
    pub fn spec(&self, task: &Task) -> Result<Vec<u8>> {
        let mut spec = serde_json::Map::new();
        let mut set = |field: &str, value: Value| drop(spec.insert(field.into(), value));
        set("id", json!(task.id));
        if task.job.root == Root::Bridged {
            set("network", json!("bridge"));
        }
        if let Some((field, root)) = self.root(task)? {
            set(field, serde_json::to_value(root)?);
        }
        if let Some(variant) = task.variant {
            let (name, value) = variant.variable();
            set("env", json!({ name: value }));
            set("limits", json!({"memory": variant.memory_bytes()}));
        }
        if task.job.root != Root::Bundle && !task.fields.contains_key("pod") {
            set("command", json!(task.command()));
            if !task.job.seccomp {
                set("seccomp", json!("unconfined"));
            }
        }
        spec.extend(task.fields.clone());
        Ok(serde_json::to_vec(&spec)?)
    }

    /// The task as the arguments of `sortie run`.
    pub fn arguments(&self, task: &Task) -> Result<Vec<OsString>> {
        let mut words = Vec::from_iter(
            (task.job.root == Root::Bridged).then(|| OsString::from("--network=bridge")),
        );
        if let Some((flag, root)) = self.root(task)? {
            words.extend([format!("--{flag}").into(), root.into()]);
        }
        if let Some(variant) = task.variant {
            let (name, value) = variant.variable();
            words.push(format!("--env={name}={value}").into());
            words.push(format!("--memory={}", variant.memory_bytes()).into());
        }
        if task.job.root != Root::Bundle {
            words.extend((!task.job.seccomp).then(|| "--seccomp=unconfined".into()));
            words.extend(task.command().into_iter().map(OsString::from));
        }
        Ok(words)
    }

    /// The field or flag that names the task's root, with its value.
    fn root(&self, task: &Task) -> Result<Option<(&'static str, PathBuf)>> {
        let image = task.variant.map_or(0, Variant::image);
        Ok(match task.job.root {
            Root::Bundle => Some(("bundle", self.bundle(task)?)),
            Root::Host => None,
            Root::Rootfs => Some(("rootfs", self.rootfs.clone())),
            Root::Image | Root::Bridged | Root::Images => Some(("image", image_name(image).into())),
        })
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
    fs::set_permissions(rootfs.join("tmp"), fs::Permissions::from_mode(0o1777))?;
    fs::write(rootfs.join(CHANGED_FILE), format!("{ORIGINAL_LINE}\n"))?;
    fs::copy(BUSYBOX, rootfs.join("bin/busybox"))?;
    for applet in ["cat", "cp", "dd", "sh", "sleep", "tail", "true", "yes"] {
        symlink("busybox", rootfs.join("bin").join(applet))?;
    }
    Ok(())
}

pub fn image_name(number: u64) -> String {
    format!("loadgen-busybox:{number}")
}

pub fn is_denied(call: Sysno) -> bool {
    DENIED_CALLS
        .iter()
        .any(|denied| call.name().starts_with(denied))
}

fn allow_list() -> Value {
    let names: Vec<_> = Sysno::iter()
        .filter(|call| !is_denied(*call))
        // The table of arm64 has a name of its own for this call.
        .map(|call| match call.name() {
            "fstatat" => "newfstatat",
            name => name,
        })
        .collect();
    json!({
        "defaultAction": "SCMP_ACT_ERRNO",
        "architectures": [format!("SCMP_ARCH_{}", std::env::consts::ARCH.to_uppercase())],
        "syscalls": [{"names": names, "action": "SCMP_ACT_ALLOW"}],
    })
}
