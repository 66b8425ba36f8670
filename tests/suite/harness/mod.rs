//! What every test stands on. A test makes a [`Rig`], runs sortie through it, and fails at its end
//! if anything has leaked.

#![allow(dead_code, unused_imports, unused_macros)]

mod cgroups;
mod fixtures;
mod hung;
mod leaks;
mod process;
mod rig;
mod tests;

use std::{
    io::Write,
    path::Path,
    time::{Duration, Instant},
};

pub use cgroups::{cgroup_v2, hierarchies};
pub use fixtures::payload;
pub use process::{Launch, Output, Process};
pub use rig::{Ran, Rig};
pub use serde_json::{Value, json};

pub const SORTIE: &str = env!("CARGO_BIN_EXE_sortie");

/// This processor as images name it, and the other one.
pub const ARCHITECTURE: &str = if ON_ARM { "arm64" } else { "amd64" };
pub const OTHER_ARCHITECTURE: &str = if ON_ARM { "amd64" } else { "arm64" };
pub const ON_ARM: bool = cfg!(target_arch = "aarch64");

/// Runs a command that finds no descriptor free when it opens one of the paths given with `-P`.
pub const OUT_OF_DESCRIPTORS: &str = "strace -qq -o /dev/null -e inject=?open,openat:error=EMFILE";

/// Ends a test that cannot run on this host, with the reason. In CI that is a failure.
macro_rules! skip {
    ($($reason:tt)*) => {
        return $crate::harness::report_skip(&format!($($reason)*))
    };
}

/// Skips the test unless these programs are installed.
macro_rules! needs {
    ($($program:expr),+) => {$(
        if $crate::harness::which($program).is_none() {
            skip!("{} is not installed (scripts/test installs it)", $program);
        }
    )+};
}

pub fn report_skip(reason: &str) {
    assert!(std::env::var_os("CI").is_none(), "skipped in CI: {reason}");
    let thread = std::thread::current();
    // Not `eprintln!`, whose output is hidden for a test that passes.
    let name = thread.name().unwrap_or("a test");
    let _ = writeln!(std::io::stderr(), "SKIPPED {name}: {reason}");
}

/// Finds a program on `PATH`; a name with a slash stands for itself.
pub fn which(program: &str) -> Option<String> {
    let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
    let mut places = path.split(':').map(|dir| Path::new(dir).join(program));
    let found = places.find(|place| place.is_file())?;
    found.to_str().map(String::from)
}

/// Whether this is the emulated machine of `scripts/guest`.
pub fn in_guest() -> bool {
    std::env::var_os("SORTIE_GUEST").is_some()
}

/// Otherwise the root of a job without an image is the host's, as in the guest, whose `/usr` is an overlay.
pub fn default_root_is_id_mapped() -> bool {
    rustix::fs::statfs("/usr").unwrap().f_type != libc::OVERLAYFS_SUPER_MAGIC
}

/// A count of rounds: `full`, but `small` in the guest, where a launch is a hundred times slower.
pub fn rounds(full: usize, small: usize) -> usize {
    if in_guest() { small } else { full }
}

/// How long anything may take before a test gives up on it.
pub fn patience() -> Duration {
    Duration::from_secs(if in_guest() { 180 } else { 60 })
}

/// Polls until `probe` has a value, or for `limit` at most.
fn poll<T>(limit: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let (late, value) = (start.elapsed() > limit, probe());
        if late || value.is_some() {
            return value;
        }
        let pause = start.elapsed() / 8;
        std::thread::sleep(pause.clamp(Duration::from_millis(1), Duration::from_millis(100)));
    }
}

/// Waits until `probe` has a value. `what` completes "gave up waiting for".
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    match poll(patience(), probe) {
        Some(value) => value,
        None => panic!("gave up waiting for {what}"),
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// What a container wrote, by its status. `stream` is `stdout` or `stderr`.
#[track_caller]
pub fn log(status: &Value, stream: &str) -> String {
    let Some(path) = status[format!("{stream}_path")].as_str() else {
        panic!("no {stream}_path in {status}");
    };
    String::from_utf8_lossy(&std::fs::read(path).unwrap()).into_owned()
}

/// Asserts that `actual` has all that `expected` has; objects may have more fields.
#[track_caller]
pub fn assert_has(actual: &Value, expected: Value) {
    fn has(actual: &Value, expected: &Value) -> bool {
        match expected.as_object() {
            Some(fields) => fields.iter().all(|(name, value)| has(&actual[name], value)),
            None => actual == expected,
        }
    }
    assert!(has(actual, &expected), "no {expected} in {actual:#}");
}
