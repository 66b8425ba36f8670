//! A seccomp profile as it is written: a bundle's `linux.seccomp`, or a file in Docker's format,
//! which adds `archMap`, `includes` and `excludes`.

use std::path::PathBuf;

use super::config::sections;

pub const NOTIFY: &str = "SCMP_ACT_NOTIFY";

sections! {
    Profile {
        default_action: String,
        default_errno_ret: Option<u16>,
        architectures: Vec<String>,
        arch_map: Vec<Family>,
        flags: Vec<String>,
        listener_path: PathBuf,
        listener_metadata: String,
        syscalls: Vec<Rule>,
    }

    Family {
        architecture: String,
        sub_architectures: Vec<String>,
    }

    Rule {
        names: Vec<String>,
        /// Docker's older spelling.
        name: String,
        action: String,
        errno_ret: Option<u16>,
        args: Vec<Argument>,
        includes: Selector,
        excludes: Selector,
    }

    Argument {
        index: u8,
        value: u64,
        value_two: u64,
        op: String,
    }

    Selector {
        arches: Vec<String>,
        caps: Vec<String>,
        min_kernel: String,
    }
}

impl Profile {
    /// Callers write `{}` for no profile.
    pub(super) fn is_empty(&self) -> bool {
        self.default_action.is_empty() && self.syscalls.is_empty()
    }

    pub fn notifies(&self) -> bool {
        self.syscalls.iter().any(|rule| rule.action == NOTIFY)
    }
}
