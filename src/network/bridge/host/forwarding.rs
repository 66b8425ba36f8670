//! Lets the host forward for containers, and for nobody else.
//!
//! Answers come in on the host's own interfaces, so those have to forward. Sortie turns that on while an
//! engine uses bridges, and guards each such interface with a rule that drops what was not invited.
//! It leaves alone the settings by which other programs make the host a router. Where one of those is
//! on, the host forwards at somebody's wish, and sortie has no guard.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use rustix::io::Errno;

use super::{
    Survey,
    firewall::{BRIDGES, FORWARD, invited, rule},
    state_folder, sysctl,
};
use crate::network::{
    bridge::{link::PORT_PREFIX, segment::PREFIX},
    cni::open_folder,
    netlink::{
        Route,
        nftables::{
            Family, Netfilter,
            Side::{From, To},
            Table,
        },
        unless,
    },
};

const GUARD: &str = "sortie-forwarding";
const USERS: &str = "users";
const LOOPBACK_INDEX: u32 = 1;

fn entries(folder: &Path) -> io::Result<Vec<fs::DirEntry>> {
    unless(Errno::NOENT, fs::read_dir(folder))?
        .into_iter()
        .flatten()
        .collect()
}

/// An engine that may have containers on bridges. Its mark outlasts its death, as they do.
#[derive(Clone)]
pub struct User {
    mark: PathBuf,
    home: PathBuf,
}

impl User {
    pub fn new(name: &str, home: &Path) -> Self {
        Self {
            mark: state_folder().join(USERS).join(name),
            home: home.into(),
        }
    }

    pub fn is_marked(&self) -> bool {
        self.mark.is_symlink()
    }

    pub fn mark(&self) -> io::Result<()> {
        open_folder(&state_folder().join(USERS))?;
        unless(
            Errno::EXIST,
            std::os::unix::fs::symlink(&self.home, &self.mark),
        )
        .map(drop)
    }

    /// Says whether it was marked.
    pub fn unmark(&self) -> bool {
        fs::remove_file(&self.mark).is_ok()
    }

    /// A mark lapses with the folder of its engine.
    fn any() -> io::Result<bool> {
        for mark in entries(&state_folder().join(USERS))? {
            if mark.path().exists() {
                return Ok(true);
            }
            let _ = fs::remove_file(mark.path());
        }
        Ok(false)
    }
}

/// The interfaces that forward one family of addresses only because of sortie: a file for each index.
/// An interface is entered first, then guarded, and only then made to forward.
struct Opened {
    family: Family,
    folder: PathBuf,
}

impl Opened {
    fn of(family: Family) -> Self {
        let folder = state_folder().join(if family == Family::IPv4 {
            "ipv4"
        } else {
            "ipv6"
        });
        Self { family, folder }
    }

    fn has(&self, index: u32) -> bool {
        self.folder.join(index.to_string()).exists()
    }

    fn add(&self, index: u32) -> io::Result<()> {
        open_folder(&self.folder)?;
        fs::write(self.folder.join(index.to_string()), "")
    }

    /// Those that are still there, in order and with their names of today.
    fn list(&self, host: &Route) -> io::Result<Vec<(u32, String)>> {
        let mut all = Vec::new();
        for entry in entries(&self.folder)? {
            let index = entry.file_name().to_string_lossy().parse().unwrap_or(0);
            match host.name(index)? {
                Some(name) => all.push((index, name)),
                None => fs::remove_file(entry.path())?,
            }
        }
        all.sort();
        Ok(all)
    }

    fn guard(&self, netfilter: &Netfilter, host: &Route) -> io::Result<()> {
        let mut rules = Vec::from(invited());
        // The table of each bridge decides about that.
        rules.push(rule().interface(To, true, BRIDGES).accept());
        for (index, name) in self.list(host)? {
            let coming_in = rule().interface(From, true, &name);
            // With `br_netfilter`, the frames that a bridge passes on come through this chain too.
            rules.push(
                match host
                    .interface(index)?
                    .is_some_and(|interface| interface.is_bridge)
                {
                    true => coming_in.interface(To, false, &name).discard(),
                    false => coming_in.discard(),
                },
            );
        }
        netfilter.ensure(Table::new(self.family, GUARD).chain("forward", FORWARD, rules))
    }

    fn forget(&self, netfilter: &Netfilter) -> io::Result<()> {
        netfilter.remove_table(self.family, GUARD)?;
        unless(Errno::NOENT, fs::remove_dir_all(&self.folder)).map(drop)
    }
}

/// IPv4 is forwarded by the setting of the interface that a packet comes in on.
fn repair_ipv4(netfilter: &Netfilter, survey: &Survey, is_wanted: bool) -> io::Result<()> {
    let host = &survey.route;
    let opened = Opened::of(Family::IPv4);
    let setting = |name: &str| format!("ipv4/conf/{name}/forwarding");
    let set_opened = |value| {
        opened
            .list(host)?
            .iter()
            .try_for_each(|(_, name)| sysctl::set(&setting(name), value))
    };
    for bridge in &survey.bridges {
        sysctl::set(&setting(&bridge.name), 1)?;
    }
    if sysctl::get("ipv4/ip_forward")? == Some(1) {
        return opened.forget(netfilter);
    }
    if !is_wanted {
        return set_opened(0).and_then(|()| opened.forget(netfilter));
    }
    for &index in &survey.outside {
        if let Some(name) = host.name(index)?
            && sysctl::get(&setting(&name))? == Some(0)
        {
            opened.add(index)?;
        }
    }
    opened.guard(netfilter, host).and_then(|()| set_opened(1))
}

/// IPv6 is forwarded only by `all/forwarding`. Writing that also makes every interface a router's, which
/// drops the routes that were advertised and takes no more. This undoes all but the forwarding.
fn forward_ipv6_as_a_host() -> io::Result<()> {
    let mut interfaces = Vec::new();
    for entry in entries(Path::new("/proc/sys/net/ipv6/conf"))? {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name != "all" && !name.starts_with(PORT_PREFIX) && !name.starts_with(PREFIX) {
            let accepts = sysctl::get(&format!("ipv6/conf/{name}/accept_ra"))? == Some(1);
            interfaces.push((name, accepts));
        }
    }
    let accept_advertisements = |level| {
        let mut accepting = interfaces.iter().filter(|(_, accepts)| *accepts);
        accepting
            .try_for_each(|(name, _)| sysctl::set(&format!("ipv6/conf/{name}/accept_ra"), level))
    };
    // At 2 an interface keeps its routes.
    accept_advertisements(2)?;
    sysctl::set("ipv6/conf/all/forwarding", 1)?;
    for (name, _) in &interfaces {
        sysctl::set(&format!("ipv6/conf/{name}/forwarding"), 0)?;
    }
    accept_advertisements(1)
}

fn repair_ipv6(netfilter: &Netfilter, survey: &Survey, is_wanted: bool) -> io::Result<()> {
    let host = &survey.route;
    let opened = Opened::of(Family::IPv6);
    let is_on = sysctl::get("ipv6/conf/all/forwarding")? == Some(1);
    // Whoever else turns `all` on leaves `default` on.
    let is_ours =
        opened.has(LOOPBACK_INDEX) && sysctl::get("ipv6/conf/default/forwarding")? == Some(0);
    if is_on && !is_ours {
        return opened.forget(netfilter);
    }
    if !is_wanted {
        return sysctl::set("ipv6/conf/all/forwarding", 0).and_then(|()| opened.forget(netfilter));
    }
    opened.add(LOOPBACK_INDEX)?;
    for &index in &survey.outside {
        // A bridge that comes later is another runtime's, which has found forwarding on and relies on it.
        if !is_on
            || host
                .interface(index)?
                .is_some_and(|interface| !interface.is_bridge)
        {
            opened.add(index)?;
        }
    }
    opened.guard(netfilter, host)?;
    if is_on {
        Ok(())
    } else {
        forward_ipv6_as_a_host()
    }
}

pub fn repair(netfilter: &Netfilter, survey: &Survey) -> io::Result<()> {
    let has_users = User::any()?;
    let is_wanted = |family| has_users && survey.families.contains(&family);
    repair_ipv4(netfilter, survey, is_wanted(Family::IPv4))?;
    repair_ipv6(netfilter, survey, is_wanted(Family::IPv6))
}
