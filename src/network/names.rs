//! The `/etc/hosts`, `/etc/hostname` and `/etc/resolv.conf` of a container.

use std::{
    fmt::Write,
    fs::{self, File, Permissions},
    net::IpAddr,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use super::{Attachment, cni::Dns};
use crate::{
    ring::shortage,
    spec::{Failure, Stage},
};

const LOCALHOST: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";
/// The second has the servers behind systemd-resolved's stub, which only the host can reach.
const HOST_RESOLVERS: [&str; 2] = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"];

/// The network that a container's names are for.
#[derive(Clone, Copy)]
pub enum Reach<'a> {
    Host,
    Cni(&'a Attachment),
}

/// Writes the three files into `folder`. They are written in place, so a second call, after ADD,
/// changes what a waiting child has already mounted.
pub fn write_names(folder: &Path, hostname: &str, reach: Reach) -> Result<(), Failure> {
    let (hosts, resolver) = match reach {
        Reach::Host => {
            let hosts = read("/etc/hosts")?.unwrap_or_else(|| LOCALHOST.into());
            let hosts = format!("{}\n127.0.1.1\t{hostname}\n", hosts.trim_end());
            (hosts, read(HOST_RESOLVERS[0])?.unwrap_or_default())
        }
        Reach::Cni(attachment) => (
            hosts(hostname, &attachment.addresses()),
            resolver(&attachment.dns())?,
        ),
    };
    let files = [
        ("hosts", hosts),
        ("hostname", format!("{hostname}\n")),
        ("resolv.conf", resolver),
    ];
    files
        .iter()
        .try_for_each(|(name, text)| write(folder, name, text))
}

/// `None` if the host has no such file to offer.
fn read(path: &str) -> Result<Option<String>, Failure> {
    let bytes = shortage::apart(fs::read(path))
        .map_err(|it| Failure::io(Stage::Isolating, format!("cannot read {path}"), it))?;
    Ok(bytes.ok().map(|it| String::from_utf8_lossy(&it).into()))
}

fn write(folder: &Path, name: &str, text: &str) -> Result<(), Failure> {
    let path = folder.join(name);
    let written = File::create(&path).and_then(|mut file| {
        // Whatever the launcher's umask, every user of the container must be able to read it.
        file.set_permissions(Permissions::from_mode(0o644))?;
        std::io::Write::write_all(&mut file, text.as_bytes())
    });
    written.map_err(|it| Failure::io(Stage::Isolating, format!("cannot write {path:?}"), it))
}

fn hosts(hostname: &str, addresses: &[String]) -> String {
    let mut text = String::from(LOCALHOST);
    for address in addresses.iter().filter_map(|it| it.split('/').next()) {
        let _ = writeln!(text, "{address}\t{hostname}");
    }
    if addresses.is_empty() {
        let _ = writeln!(text, "127.0.1.1\t{hostname}");
    }
    text
}

/// The network's own servers if it names any, and else the host's.
fn resolver(dns: &Dns) -> Result<String, Failure> {
    if dns.nameservers.is_empty() {
        let [own, behind_stub] = HOST_RESOLVERS.map(read);
        let files = own?.into_iter().chain(behind_stub?);
        let files: Vec<_> = files.map(|text| without_loopback(&text)).collect();
        let usable = files
            .iter()
            .find(|it| it.lines().any(|it| server(it).is_some()));
        return Ok(usable.or(files.first()).cloned().unwrap_or_default());
    }
    let mut text = String::new();
    let mut line = |key: &str, values: &[String]| {
        let words: Vec<_> = values.iter().flat_map(|it| it.split_whitespace()).collect();
        if !words.is_empty() {
            let _ = writeln!(text, "{key} {}", words.join(" "));
        }
    };
    (dns.nameservers.chunks(1)).for_each(|server| line("nameserver", server));
    line("domain", dns.domain.as_slice());
    line("search", &dns.search);
    line("options", &dns.options);
    Ok(text)
}

fn server(line: &str) -> Option<IpAddr> {
    let address = line.strip_prefix("nameserver")?.split_whitespace().next()?;
    address.parse().ok()
}

/// In another namespace, the host's loopback addresses lead nowhere.
fn without_loopback(resolver: &str) -> String {
    let reachable = |line: &&str| !server(line).is_some_and(|address| address.is_loopback());
    let lines = resolver.lines().filter(reachable);
    lines.flat_map(|line| [line, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_loopback_servers_are_left_out() {
        let host = "nameserver 127.0.0.53\r\nnameserver ::1\nnameserver 192.0.2.1\nsearch a.test";
        assert_eq!(
            without_loopback(host),
            "nameserver 192.0.2.1\nsearch a.test\n"
        );
    }

    #[test]
    fn a_plugins_text_cannot_add_lines() {
        let dns = Dns {
            nameservers: vec!["192.0.2.1".into(), "192.0.2.2".into()],
            search: vec!["a.test\nnameserver".into()],
            ..Dns::default()
        };
        assert_eq!(
            resolver(&dns).unwrap(),
            "nameserver 192.0.2.1\nnameserver 192.0.2.2\nsearch a.test nameserver\n"
        );
    }
}
