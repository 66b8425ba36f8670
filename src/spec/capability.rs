//! Capabilities by name. A set has one bit for each capability's number.

use super::{ValueError, spelling};

/// In the kernel's order, without `CAP_`.
const NAMES: [&str; 41] = [
    "CHOWN",
    "DAC_OVERRIDE",
    "DAC_READ_SEARCH",
    "FOWNER",
    "FSETID",
    "KILL",
    "SETGID",
    "SETUID",
    "SETPCAP",
    "LINUX_IMMUTABLE",
    "NET_BIND_SERVICE",
    "NET_BROADCAST",
    "NET_ADMIN",
    "NET_RAW",
    "IPC_LOCK",
    "IPC_OWNER",
    "SYS_MODULE",
    "SYS_RAWIO",
    "SYS_CHROOT",
    "SYS_PTRACE",
    "SYS_PACCT",
    "SYS_ADMIN",
    "SYS_BOOT",
    "SYS_NICE",
    "SYS_RESOURCE",
    "SYS_TIME",
    "SYS_TTY_CONFIG",
    "MKNOD",
    "LEASE",
    "AUDIT_WRITE",
    "AUDIT_CONTROL",
    "SETFCAP",
    "MAC_OVERRIDE",
    "MAC_ADMIN",
    "SYSLOG",
    "WAKE_ALARM",
    "BLOCK_SUSPEND",
    "AUDIT_READ",
    "PERFMON",
    "BPF",
    "CHECKPOINT_RESTORE",
];

/// Every capability of Linux 5.9 and later.
pub const ALL: u64 = (1 << NAMES.len()) - 1;

/// Docker's default set, less `NET_RAW` and `MKNOD`.
pub const DEFAULT: u64 = known(&[
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "NET_BIND_SERVICE",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
]);

/// What Docker's default set has beyond [`DEFAULT`].
pub const DOCKERS_OWN: u64 = known(&["MKNOD", "NET_RAW"]);

/// The set of capabilities named as the kernel does, for constants: a wrong name does not compile.
pub const fn known(names: &[&str]) -> u64 {
    let [name, rest @ ..] = names else { return 0 };
    let mut number = 0;
    while !NAMES[number].eq_ignore_ascii_case(name) {
        number += 1;
    }
    1 << number | known(rest)
}

/// The bit of `CAP_NET_RAW`, `net_raw` or `net-raw`; every bit for `ALL`.
pub fn parse(name: &str) -> Result<u64, ValueError> {
    let upper = name.trim().to_ascii_uppercase().replace('-', "_");
    let bare = upper.strip_prefix("CAP_").unwrap_or(&upper);
    if bare == "ALL" {
        return Ok(ALL);
    }
    if let Some(number) = NAMES.iter().position(|known| *known == bare) {
        return Ok(1 << number);
    }
    let shown: String = bare.chars().take(40).collect();
    Err(match spelling::nearest(bare, NAMES) {
        Some(nearest) => ValueError::MisspelledCapability(shown, nearest),
        None => ValueError::Capability(shown),
    })
}

/// `DEFAULT` after `--cap-add` and `--cap-drop`. As in Docker, a name outranks `ALL`.
pub fn adjusted(add: &[String], drop: &[String]) -> Result<u64, ValueError> {
    let (added_all, added) = split_all(add)?;
    let (dropped_all, dropped) = split_all(drop)?;
    Ok(match (added_all, dropped_all) {
        (true, _) => ALL & !dropped,
        (false, true) => added,
        (false, false) => DEFAULT & !dropped | added,
    })
}

/// Whether `ALL` is among the names, and the set of the others.
fn split_all(names: &[String]) -> Result<(bool, u64), ValueError> {
    names.iter().try_fold((false, 0), |(all, set), name| {
        Ok(match parse(name)? {
            ALL => (true, set),
            bit => (all, set | bit),
        })
    })
}

/// The members of `set`, as `CAP_NET_RAW`.
pub fn names(set: u64) -> impl Iterator<Item = String> {
    let members = NAMES
        .iter()
        .enumerate()
        .filter(move |(number, _)| set >> number & 1 == 1);
    members.map(|(_, name)| format!("CAP_{name}"))
}

/// The warning about capabilities that a bundle asks for in vain, in the words of runc.
pub fn ignored(names: impl IntoIterator<Item = String>) -> String {
    let names = Vec::from_iter(names).join(" ");
    format!("ignoring unknown or unavailable capabilities: [{names}]")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_kernels_bit() {
        for name in ["CAP_SYS_ADMIN", "sys_admin", " cap-sys-admin\r"] {
            assert_eq!(parse(name), Ok(1 << 21));
        }
        assert_eq!(parse("CHECKPOINT_RESTORE"), Ok(1 << 40));
        assert!(
            parse("NET_RW")
                .unwrap_err()
                .to_string()
                .ends_with("NET_RAW?")
        );
        let sum: u64 = names(ALL).map(|name| parse(&name).unwrap()).sum();
        assert_eq!(sum, ALL);
    }

    #[test]
    fn the_default_is_dockers_less_raw_sockets_and_mknod() {
        assert_eq!(DEFAULT | DOCKERS_OWN, 0xa804_25fb);
    }

    #[test]
    fn a_name_outranks_all() {
        let adjust = |add: &str, drop: &str| adjusted(&[add.into()], &[drop.into()]).unwrap();
        assert_eq!(adjust("all", "chown"), ALL & !1);
        assert_eq!(adjust("chown", "all"), 1);
        assert_eq!(adjust("net_raw", "chown"), DEFAULT & !1 | 1 << 13);
    }
}
