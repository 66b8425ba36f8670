//! One test's own corner of the host.

use std::{
    ffi::OsStr,
    fs,
    ops::Deref,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::{Command, Stdio},
};

use rustix::{
    mount::{MountFlags, mount},
    thread::{UnshareFlags, unshare_unsafe},
};

use super::{Launch, Output, SORTIE, Value, cgroups, hierarchies};

/// A sortie directory, a cgroup parent and a scratch folder. The test's thread, and all that it
/// starts, also get mount and network namespaces of their own, so fixed ports and mounts are safe;
/// look at them through `/proc/thread-self`. Make the rig first, so that it is dropped last.
pub struct Rig {
    /// The scratch folder, in which commands start.
    pub root: String,
    /// `SORTIE_DIR`. Sortie makes it.
    pub dir: String,
    /// `SORTIE_CGROUP_PARENT`, as a path from the root of each hierarchy.
    pub cgroup_parent: String,
    /// Marks the test's processes. None in a sibling.
    pub(super) namespace: Option<PathBuf>,
}

/// What came of `sortie run`.
#[derive(Debug)]
pub struct Ran {
    pub output: Output,
    /// Null if none was written.
    pub status: Value,
}

impl Deref for Ran {
    type Target = Output;

    fn deref(&self) -> &Output {
        &self.output
    }
}

#[allow(unsafe_code)]
fn enter_new_namespaces() -> PathBuf {
    let flags = UnshareFlags::NEWNS | UnshareFlags::NEWNET | UnshareFlags::NEWUTS;
    // SAFETY: the descriptor table stays shared, which is all that other threads rely on.
    unsafe { unshare_unsafe(flags) }.expect("cannot make namespaces");
    let ip = super::which("ip").expect("ip is not installed");
    let loopback_up = ["link", "set", "lo", "up"];
    Command::new(ip).args(loopback_up).finish().ok();
    fs::read_link("/proc/thread-self/ns/uts").unwrap()
}

impl Rig {
    pub fn new() -> Self {
        assert!(
            std::env::var_os("SORTIE_ARENA").is_some(),
            "these tests run as root in scripts/arena: use scripts/test, or cargo test as root"
        );
        // Such a test loads kernel modules or boots systemd, which changes the whole machine.
        let thread = std::thread::current();
        let needs_guest = thread
            .name()
            .is_some_and(|name| name.ends_with("_in_guest"));
        assert!(
            super::in_guest() || !needs_guest,
            "this test runs only in scripts/guest"
        );
        Self::with(Some(enter_new_namespaces()))
    }

    /// Another directory and cgroup parent, in the same namespaces.
    pub fn sibling(&self) -> Self {
        Self::with(None)
    }

    fn with(namespace: Option<PathBuf>) -> Self {
        let name = format!("sortie-test-{:08x}", fastrand::u32(..));
        let root = format!("/tmp/{name}");
        fs::create_dir(&root).unwrap();
        fs::set_permissions(&root, fs::Permissions::from_mode(0o755)).unwrap();
        let rig = Self {
            dir: format!("{root}/dir"),
            cgroup_parent: format!("/{name}"),
            root,
            namespace,
        };
        for folder in rig.cgroup_folders() {
            cgroups::create(&folder);
        }
        rig
    }

    /// The cgroup parent in each hierarchy.
    pub fn cgroup_folders(&self) -> Vec<PathBuf> {
        let name = &self.cgroup_parent[1..];
        hierarchies().iter().map(|top| top.join(name)).collect()
    }

    /// A path in the scratch folder.
    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.root)
    }

    pub fn mkdir(&self, name: &str) -> String {
        fs::create_dir_all(self.path(name)).unwrap();
        self.path(name)
    }

    /// Writes a scratch file, with the folders that lead to it, and gives its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        self.mkdir(name.rsplit_once('/').map_or("", |(folder, _)| folder));
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    /// Writes an executable file. Another process does it, because a child that some other test
    /// forks meanwhile would hold the file open for writing, and running it would fail as busy.
    pub fn script(&self, name: &str, text: &str) -> String {
        let draft = self.write(&format!("{name}.draft"), text);
        self.command("install").args([&draft, name]).finish().ok();
        fs::remove_file(draft).unwrap();
        self.path(name)
    }

    /// Mounts a tmpfs, with options such as `size=1m`, that only this test sees.
    pub fn tmpfs(&self, target: &str, options: &str) {
        fs::create_dir_all(target).unwrap();
        let options = std::ffi::CString::new(options).unwrap();
        mount("tmpfs", target, "tmpfs", MountFlags::empty(), &*options).unwrap();
    }

    /// Any program, with this rig's environment and no input.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.root).stdin(Stdio::null());
        command.env("SORTIE_DIR", &self.dir);
        command.env("SORTIE_CGROUP_PARENT", &self.cgroup_parent);
        command
    }

    /// Follow it with [`Launch::finish`] or [`Launch::start`].
    pub fn sortie(&self, args: &[&str]) -> Command {
        let mut command = self.command(SORTIE);
        command.args(args);
        command
    }

    /// Runs a shell script on the host, with sortie on its `PATH`.
    #[track_caller]
    pub fn shell(&self, script: &str) -> Output {
        let (programs, _) = SORTIE.rsplit_once('/').unwrap();
        let path = format!("{programs}:{}", std::env::var("PATH").unwrap());
        let mut shell = self.command("bash");
        shell.env("PATH", path).args(["-c", script]).finish()
    }

    /// `sortie run` with these flags and command.
    #[track_caller]
    pub fn run(&self, args: &[&str]) -> Ran {
        let file = self.path(&format!("status-{:x}.json", fastrand::u64(..)));
        let mut command = self.sortie(&["run", "--status-file", &file]);
        let output = command.args(args).finish();
        let status = serde_json::from_slice(&fs::read(file).unwrap_or_default());
        Ran {
            output,
            status: status.unwrap_or_default(),
        }
    }

    /// Writes specs as a batch file, and gives its path.
    pub fn batch_file(&self, specs: &[Value]) -> String {
        let lines: String = specs.iter().map(|spec| format!("{spec}\n")).collect();
        self.write(&format!("batch-{:x}.jsonl", fastrand::u64(..)), lines)
    }

    /// `sortie batch` with these flags. The statuses are in the order of the specs.
    #[track_caller]
    pub fn batch(&self, flags: &[&str], specs: &[Value]) -> Vec<Value> {
        let file = self.batch_file(specs);
        let output = self.sortie(&["batch"]).args(flags).arg(file).finish();
        let mut statuses = output.json_lines();
        assert_eq!(statuses.len(), specs.len(), "stderr: {}", output.stderr);
        statuses.sort_by_key(|status| status["line"].as_u64());
        statuses
    }

    /// The final status of one spec.
    #[track_caller]
    pub fn launch(&self, spec: Value) -> Value {
        self.batch(&[], &[spec]).remove(0)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        struct Clear<'a>(&'a Rig);
        impl Drop for Clear<'_> {
            fn drop(&mut self) {
                self.0.clear();
            }
        }
        let _also_after_a_panic = Clear(self);
        if !std::thread::panicking() {
            self.assert_no_leaks();
        }
    }
}
