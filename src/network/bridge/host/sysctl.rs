//! The settings below `/proc/sys/net`, in the network namespace of the calling thread.

use std::{fs, io};

use rustix::io::Errno;

use crate::network::netlink::unless;

/// `None` if there is no such setting, as after its interface has gone.
pub fn get(setting: &str) -> io::Result<Option<u32>> {
    let text = unless(
        Errno::NOENT,
        fs::read_to_string(format!("/proc/sys/net/{setting}")),
    )?;
    Ok(text.and_then(|text| text.trim().parse().ok()))
}

/// Writes only what differs, since a write takes a lock of the whole host. A missing setting stays so.
pub fn set(setting: &str, value: u32) -> io::Result<()> {
    match get(setting)? {
        Some(old) if old != value => unless(
            Errno::NOENT,
            fs::write(format!("/proc/sys/net/{setting}"), value.to_string()),
        )
        .map(drop),
        _ => Ok(()),
    }
}

/// Otherwise every new link would announce itself to all the others.
pub fn disable_ipv6(interface: &str) -> io::Result<()> {
    let path = format!("/proc/sys/net/ipv6/conf/{interface}/disable_ipv6");
    unless(Errno::NOENT, fs::write(path, "1")).map(drop)
}
