//! The `/etc/hosts`, `/etc/hostname` and `/etc/resolv.conf` of a container.

use std::{
    fmt::Write,
    fs::{self, File, Permissions},
    net::IpAddr,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use super::{Attachment, Bridged, cni};
use crate::{
    ring::shortage,
    spec::{Dns, Failure, Spec, Stage},
};

const LOCALHOST: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";
/// The second has the servers behind systemd-resolved's stub, which only the host can reach.
const HOST_RESOLVERS: [&str; 2] = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"];

/// The network that a container's names are for.
#[derive(Clone, Copy)]
pub enum Reach<'a> {
    Loopback,
    Host,
    Bridged(&'a Bridged),
    Cni(&'a Attachment),
}

/// Writes the three files into `folder`. They are written in place, so a second call changes what
/// the container has already mounted.
pub fn write_names(
    folder: &Path,
    hostname: &str,
    reach: Reach,
    spec: &Spec,
) -> Result<(), Failure> {
    let mut dns = spec.dns.clone();
    let own_names = &match &spec.domainname {
        Some(domain) => format!("{hostname}.{domain} {hostname}"),
        None => hostname.into(),
    };
    let (mut hosts, resolver) = match reach {
        // Another program may give it an interface later, as Nomad does.
        Reach::Loopback => (hosts(own_names, &[]), resolver(&cni::Dns::default())?),
        Reach::Host => {
            let hosts = read("/etc/hosts")?.unwrap_or_else(|| LOCALHOST.into());
            let hosts = format!("{}\n127.0.1.1\t{own_names}\n", hosts.trim_end());
            (hosts, read(HOST_RESOLVERS[0])?.unwrap_or_default())
        }
        Reach::Bridged(bridged) => {
            let resolver = resolver(&cni::Dns::default())?;
            // That server asks those of the spec.
            if let Some(own) = bridged.name_server() {
                dns.servers = vec![own.into()];
                if dns.options.is_empty() {
                    dns.options = options(&resolver);
                }
                // A neighbour's name is then asked for before any search domain is tried.
                if !dns
                    .options
                    .iter()
                    .any(|option| option.starts_with("ndots:"))
                {
                    dns.options.push("ndots:0".into());
                }
            }
            (hosts(own_names, &bridged.addresses()), resolver)
        }
        Reach::Cni(attachment) => (
            hosts(own_names, &attachment.addresses()),
            resolver(&attachment.dns())?,
        ),
    };
    for entry in &spec.extra_hosts {
        let _ = writeln!(hosts, "{}\t{}", entry.address, entry.name);
    }
    let files = [
        ("hosts", hosts),
        ("hostname", format!("{hostname}\n")),
        ("resolv.conf", overridden(resolver, &dns)),
    ];
    files
        .iter()
        .try_for_each(|(name, text)| write(folder, name, text))
}

fn overridden(mut resolver: String, dns: &Dns) -> String {
    let mut replace = |keys: &[&str], lines: Vec<String>| {
        if !lines.is_empty() {
            let stays = |line: &&str| {
                !line
                    .split_whitespace()
                    .next()
                    .is_some_and(|key| keys.contains(&key))
            };
            let lines = lines.iter().map(|values| format!("{} {values}\n", keys[0]));
            resolver = resolver
                .lines()
                .filter(stays)
                .map(|line| format!("{line}\n"))
                .chain(lines)
                .collect();
        }
    };
    let one_line = |words: &[String]| Vec::from_iter((!words.is_empty()).then(|| words.join(" ")));
    replace(
        &["nameserver"],
        dns.servers.iter().map(IpAddr::to_string).collect(),
    );
    replace(&["search", "domain"], one_line(&dns.search));
    replace(&["options"], one_line(&dns.options));
    resolver
}

fn options(resolver: &str) -> Vec<String> {
    let lines = resolver
        .lines()
        .filter_map(|line| line.strip_prefix("options"));
    lines
        .flat_map(str::split_whitespace)
        .map(String::from)
        .collect()
}

fn servers_in(path: &str) -> Vec<IpAddr> {
    let resolver = fs::read_to_string(path).unwrap_or_default();
    resolver.lines().filter_map(server).collect()
}

/// Those that the host itself asks. It blocks.
pub(super) fn host_servers() -> Vec<IpAddr> {
    servers_in(HOST_RESOLVERS[0])
}

/// Whether the host's servers are all on its loopback, as dnsmasq and unbound are.
pub(super) fn has_only_local_servers() -> bool {
    let own = host_servers();
    !own.is_empty()
        && own.iter().all(IpAddr::is_loopback)
        && servers_in(HOST_RESOLVERS[1])
            .iter()
            .all(IpAddr::is_loopback)
}

/// `None` if the host has no such file to offer.
fn read(path: &str) -> Result<Option<String>, Failure> {
    let bytes = shortage::apart(fs::read(path))
        .map_err(|error| Failure::io(Stage::Isolating, format!("cannot read {path}"), error))?;
    Ok(bytes
        .ok()
        .map(|bytes| String::from_utf8_lossy(&bytes).into()))
}

fn write(folder: &Path, name: &str, text: &str) -> Result<(), Failure> {
    let path = folder.join(name);
    let written = File::create(&path).and_then(|mut file| {
        // Whatever the launcher's umask, every user of the container must be able to read it.
        file.set_permissions(Permissions::from_mode(0o644))?;
        std::io::Write::write_all(&mut file, text.as_bytes())
    });
    written.map_err(|error| Failure::io(Stage::Isolating, format!("cannot write {path:?}"), error))
}

fn hosts(hostname: &str, addresses: &[String]) -> String {
    let mut text = String::from(LOCALHOST);
    for address in addresses
        .iter()
        .filter_map(|address| address.split('/').next())
    {
        let _ = writeln!(text, "{address}\t{hostname}");
    }
    if addresses.is_empty() {
        let _ = writeln!(text, "127.0.1.1\t{hostname}");
    }
    text
}

/// The network's own servers if it names any, and else the host's.
fn resolver(dns: &cni::Dns) -> Result<String, Failure> {
    if dns.nameservers.is_empty() {
        let [own, behind_stub] = HOST_RESOLVERS.map(read);
        let files = own?.into_iter().chain(behind_stub?);
        let files: Vec<_> = files.map(|text| without_loopback(&text)).collect();
        let usable = files
            .iter()
            .find(|text| text.lines().any(|line| server(line).is_some()));
        return Ok(usable.or(files.first()).cloned().unwrap_or_default());
    }
    let mut text = String::new();
    let mut line = |key: &str, values: &[String]| {
        let words: Vec<_> = values
            .iter()
            .flat_map(|value| value.split_whitespace())
            .collect();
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
        let dns = cni::Dns {
            nameservers: vec!["192.0.2.1".into(), "192.0.2.2".into()],
            search: vec!["a.test\nnameserver".into()],
            ..cni::Dns::default()
        };
        assert_eq!(
            resolver(&dns).unwrap(),
            "nameserver 192.0.2.1\nnameserver 192.0.2.2\nsearch a.test nameserver\n"
        );
    }
}
