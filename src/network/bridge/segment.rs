//! One Linux bridge of the host, and the links of containers to it.
//!
//! A link's port on the bridge is named after its address, and the kernel gives out a name once.
//! So the port is the lease: it needs no record, and ends with the container's namespace.

use std::{
    fs, io,
    net::Ipv4Addr,
    path::{Path, PathBuf},
};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::{
    error::{Error, Result, cannot},
    firewall,
};
use crate::{
    network::{
        Netns, Subnet,
        cni::{HOST_STATE, open_folder},
        netlink::{Route, unless},
    },
    spec::{Id, Mac},
};

/// How the name of every bridge begins.
pub const PREFIX: &str = "sortie";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// A block of the default network.
    Block,
    Created,
    /// A created one with no way out.
    Internal,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Segment {
    pub kind: Kind,
    pub subnet: Subnet,
    pub gateway: Ipv4Addr,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipv6: Option<super::Ipv6>,
}

/// A container's interface on a network, in the form that is journaled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    pub network: Id,
    pub segment: Segment,
    pub address: Ipv4Addr,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address6: Option<std::net::Ipv6Addr>,
    pub interface: String,
}

pub fn port_name(address: Ipv4Addr) -> String {
    format!("veths{:08x}", address.to_bits())
}

pub fn open_route() -> Result<Route> {
    Route::open().map_err(cannot("open a netlink socket"))
}

pub fn is_leased(host: &Route, address: Ipv4Addr) -> Result<bool> {
    Ok(host
        .find(&port_name(address))
        .map_err(cannot("look for an interface"))?
        .is_some())
}

/// Otherwise every new link would announce itself to all the others.
fn disable_ipv6(interface: &str) -> io::Result<()> {
    unless(
        Errno::NOENT,
        fs::write(
            format!("/proc/sys/net/ipv6/conf/{interface}/disable_ipv6"),
            "1",
        ),
    )
    .map(drop)
}

pub fn turn_on(setting: &str) -> io::Result<()> {
    let path = Path::new("/proc/sys/net").join(setting);
    match fs::read(&path)?.starts_with(b"1") {
        true => Ok(()),
        false => fs::write(path, "1"),
    }
}

/// Says which sortie directory each bridge of the host belongs to, and keeps other processes from
/// changing that.
pub struct Claims {
    folder: PathBuf,
    _locked: fs::File,
}

impl Claims {
    pub fn lock() -> Result<Self> {
        let folder = Path::new(HOST_STATE).join("bridges");
        let locked = open_folder(&folder).and_then(|file| file.lock().map(|()| file));
        Ok(Self {
            folder,
            _locked: locked.map_err(cannot("lock the host's list of bridges"))?,
        })
    }

    /// False if another directory has it.
    pub fn take(&self, segment: &Segment, directory: &Path) -> Result<bool> {
        let claim = self.folder.join(segment.bridge());
        let ours = directory.join("engines");
        match fs::read_link(&claim) {
            Ok(owner) if owner == ours => return Ok(true),
            Ok(owner) if owner.exists() => return Ok(false),
            _ => self.give_up(segment),
        }
        std::os::unix::fs::symlink(ours, claim).map_err(cannot("claim a bridge"))?;
        Ok(true)
    }

    pub fn give_up(&self, segment: &Segment) {
        let _ = fs::remove_file(self.folder.join(segment.bridge()));
    }
}

impl Segment {
    pub fn bridge(&self) -> String {
        let mark = if self.kind == Kind::Block { "" } else { "n" };
        format!("{PREFIX}{mark}{:08x}", self.subnet.network().to_bits())
    }

    /// Makes what is missing of the bridge and its rules, and says whether the bridge was. `whole`
    /// is the network that it is a part of.
    pub fn ensure(&self, host: &Route, whole: Subnet, _: &Claims) -> Result<bool> {
        firewall::ensure(self, whole).map_err(cannot("add the nftables rules of a bridge"))?;
        let name = self.bridge();
        let make = || {
            let is_new = host.find(&name)?.is_none();
            if is_new {
                host.add_bridge(&name, Mac::of(self.gateway).0)?;
                disable_ipv6(&name)?;
            }
            let index = host.index(&name)?;
            host.add_address(index, self.gateway, self.subnet.prefix())?;
            // The second lets a published port be reached at 127.0.0.1.
            turn_on("ipv4/ip_forward")
                .and_then(|()| turn_on(&format!("ipv4/conf/{name}/route_localnet")))?;
            host.raise(index)?;
            self.ipv6
                .map_or(Ok(()), |ipv6| ipv6.add_to_bridge(host, &name))
                .map(|()| is_new)
        };
        make().map_err(|error: io::Error| Error::Io("set up a bridge", error))
    }

    pub fn remove(&self, host: &Route, claims: &Claims) -> Result<()> {
        host.remove_link(&self.bridge())
            .map_err(cannot("remove a bridge"))?;
        firewall::remove(self).map_err(cannot("remove the nftables rules of a bridge"))?;
        claims.give_up(self);
        Ok(())
    }

    /// Gives `netns` an `interface` with the first of `candidates` that is free.
    pub fn plug(
        &self,
        host: &Route,
        netns: &Netns,
        interface: &str,
        mac: Option<Mac>,
        candidates: impl Iterator<Item = Ipv4Addr>,
    ) -> Result<Option<Ipv4Addr>> {
        let failed = cannot::<io::Error>("connect to a bridge");
        let bridge = host.index(&self.bridge()).map_err(failed)?;
        for address in candidates {
            let port = port_name(address);
            let mac = mac.unwrap_or(Mac::of(address));
            if is_leased(host, address)? {
                continue;
            }
            match host.add_veth(&port, bridge, interface, mac.0, netns.fd()) {
                Err(error) if error.raw_os_error() == Some(libc::EXFULL) => return Ok(None),
                Err(error)
                    if error.raw_os_error() == Some(libc::EEXIST) && is_leased(host, address)? =>
                {
                    continue;
                }
                added => added.map_err(failed)?,
            }
            let outside = disable_ipv6(&port).and_then(|()| host.raise(host.index(&port)?));
            let inside = || {
                let route = Route::open()?;
                let index = route.index(interface)?;
                disable_ipv6(interface)?;
                route.add_address(index, address, self.subnet.prefix())?;
                route.raise(index)?;
                match self.kind != Kind::Internal && interface == "eth0" {
                    true => route.set_gateway(self.gateway.into()),
                    false => Ok(()),
                }
            };
            let raised = outside.and_then(|()| netns.enter(inside));
            return raised
                .inspect_err(|_| drop(host.remove_link(&port)))
                .map(|()| Some(address))
                .map_err(failed);
        }
        Ok(None)
    }
}
