//! The containers on one created network, in the network's folder. All of it blocks.
//!
//! A member is a file named after its address. Its lines are its IPv6 address, the container, and then
//! its aliases. It counts only while its address is leased.
//!
//! `names/DIGEST/` has a link to the file of each member with that name or IPv6 address, so a question
//! costs the same on a network of any size. The links are hints, and the member's own file decides.

use std::{
    fs,
    io::{self, ErrorKind},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::{Path, PathBuf},
};

use rustix::io::Errno;

use super::{
    error::{Result, cannot},
    link::{Link, port_name},
};
use crate::{
    network::netlink::{Route, unless},
    spec::Digest,
};

const INDEX: &str = "names";
/// In the index, once that has the members which an earlier release has entered.
const COMPLETE: &str = "complete";

pub struct Member {
    address: Ipv4Addr,
    address6: Option<Ipv6Addr>,
    pub owner: String,
    pub aliases: Vec<String>,
}

impl Member {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> + use<> {
        [self.address.into()]
            .into_iter()
            .chain(self.address6.map(IpAddr::V6))
    }

    /// What it is found by.
    fn keys(&self) -> impl Iterator<Item = String> {
        let names = self.aliases.iter().chain([&self.owner]);
        let ipv6 = self.address6.map(|address| address.to_string());
        names.map(|name| name.to_ascii_lowercase()).chain(ipv6)
    }
}

/// The entries of a folder that are named after an address.
fn addresses_in(folder: &Path) -> io::Result<impl Iterator<Item = Ipv4Addr> + use<>> {
    let entries = unless(Errno::NOENT, fs::read_dir(folder))?
        .into_iter()
        .flatten()
        .flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()))
}

pub struct Members(PathBuf);

impl Members {
    pub fn in_folder(folder: PathBuf) -> Self {
        Self(folder)
    }

    fn file(&self, address: Ipv4Addr) -> PathBuf {
        self.0.join(address.to_string())
    }

    fn hints(&self, key: &str) -> PathBuf {
        self.0.join(INDEX).join(Digest::of(key).hex())
    }

    fn read(&self, address: Ipv4Addr) -> io::Result<Option<Member>> {
        let text = unless(Errno::NOENT, fs::read_to_string(self.file(address)))?;
        Ok(text.and_then(|text| {
            let mut lines = text.lines();
            Some(Member {
                address,
                address6: lines.next()?.parse().ok(),
                owner: lines.next()?.into(),
                aliases: lines.map(String::from).collect(),
            })
        }))
    }

    fn live(
        &self,
        addresses: impl IntoIterator<Item = Ipv4Addr>,
        host: &Route,
    ) -> io::Result<Vec<Member>> {
        let mut members = Vec::new();
        for address in addresses {
            if host.find(&port_name(address))?.is_some() {
                members.extend(self.read(address)?);
            }
        }
        Ok(members)
    }

    fn index(&self, member: &Member) -> io::Result<()> {
        let file = self.file(member.address);
        for key in member.keys() {
            let hints = self.hints(&key);
            loop {
                unless(Errno::EXIST, fs::create_dir(&hints))?;
                match unless(
                    Errno::EXIST,
                    fs::hard_link(&file, hints.join(member.address.to_string())),
                ) {
                    // The last other member of that name has just left, and taken the folder along.
                    Err(error) if error.kind() == ErrorKind::NotFound && file.exists() => {}
                    linked => break linked.map(drop)?,
                }
            }
        }
        Ok(())
    }

    /// A hint that stays does no harm.
    fn unindex(&self, member: &Member, key: &str) {
        let hints = self.hints(key);
        let _ = fs::remove_file(hints.join(member.address.to_string()));
        let _ = fs::remove_dir(hints);
    }

    fn complete_index(&self) -> io::Result<()> {
        let index = self.0.join(INDEX);
        if index.join(COMPLETE).exists() {
            return Ok(());
        }
        unless(Errno::EXIST, fs::create_dir(&index))?;
        for address in addresses_in(&self.0)? {
            if let Some(member) = self.read(address)? {
                unless(Errno::NOENT, self.index(&member))?;
            }
        }
        fs::write(index.join(COMPLETE), "")
    }

    /// Also changes the aliases of a member.
    pub fn enter(&self, link: &Link, owner: &str, aliases: &[String]) -> Result<()> {
        let member = Member {
            address: link.address,
            address6: link.address6,
            owner: owner.into(),
            aliases: aliases.into(),
        };
        let enter = || {
            self.complete_index()?;
            if let Some(earlier) = self.read(link.address)? {
                let lost = earlier
                    .keys()
                    .filter(|key| member.keys().all(|kept| kept != *key));
                lost.for_each(|key| self.unindex(&earlier, &key));
            }
            let file = self.file(link.address);
            let draft = file.with_added_extension("new");
            let ipv6 = link
                .address6
                .map(|address| address.to_string())
                .unwrap_or_default();
            fs::write(&draft, format!("{ipv6}\n{owner}\n{}", aliases.join("\n")))?;
            fs::rename(draft, file)?;
            self.index(&member)
        };
        enter().map_err(cannot("store a container's names"))
    }

    /// The address may be another container's by now.
    pub fn leave(&self, address: Ipv4Addr, owner: &str) -> Result<()> {
        let leave = || match self.read(address)? {
            Some(member) if member.owner == owner => {
                member.keys().for_each(|key| self.unindex(&member, &key));
                unless(Errno::NOENT, fs::remove_file(self.file(address))).map(drop)
            }
            _ => Ok(()),
        };
        leave().map_err(cannot("remove a container's names"))
    }

    pub fn all(&self, host: &Route) -> Result<Vec<Member>> {
        let all = addresses_in(&self.0).and_then(|addresses| self.live(addresses, host));
        all.map_err(cannot("list the members of a network"))
    }

    /// Those with this id or alias.
    pub fn called(&self, name: &str, host: &Route) -> io::Result<Vec<Member>> {
        let key = name.to_ascii_lowercase();
        self.complete_index()?;
        let mut members = self.live(addresses_in(&self.hints(&key))?, host)?;
        members.retain(|member| member.keys().any(|own| own == key));
        Ok(members)
    }

    pub fn at(&self, address: IpAddr, host: &Route) -> io::Result<Option<Member>> {
        let mut found = match address {
            IpAddr::V4(address) => self.live([address], host)?,
            IpAddr::V6(address) => self.called(&address.to_string(), host)?,
        };
        Ok(found.pop())
    }
}
