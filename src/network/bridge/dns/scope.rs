//! What one container may learn of others by asking for names.

use std::{io, net::IpAddr};

use super::message::{Record, encode_name};
use crate::{
    network::{bridge::Networks, names, netlink::Route},
    spec::Endpoint,
};

#[derive(Default)]
pub struct Scope {
    /// Those on created networks.
    pub endpoints: Vec<Endpoint>,
    /// In place of the host's.
    pub servers: Vec<IpAddr>,
    /// It is on internal networks only, so no question may leave.
    pub is_closed: bool,
}

pub enum Knowledge {
    Own(Vec<Record>),
    /// These servers may know.
    Outside(Vec<IpAddr>),
    Nothing,
}

/// The addresses of an id or an alias, which may have the network's name as its domain.
fn addresses(
    networks: &Networks,
    endpoint: &Endpoint,
    name: &str,
    host: &Route,
) -> io::Result<Vec<Record>> {
    let linked = endpoint
        .links
        .iter()
        .find(|(alias, _)| alias.eq_ignore_ascii_case(name));
    let name = linked.map_or(name, |(_, name)| name);
    let domain = format!(".{}", endpoint.network).to_ascii_lowercase();
    let members = networks.created.members(&endpoint.network);
    let mut found = members.called(name, host)?;
    if let Some(short) = name.strip_suffix(&domain).filter(|_| found.is_empty()) {
        found = members.called(short, host)?;
    }
    fastrand::shuffle(&mut found);
    Ok(found
        .iter()
        .flat_map(|member| member.addresses())
        .map(Record::Address)
        .collect())
}

/// The first alias of the member at `address`, or else its id, with the network's name as its domain.
fn name_of(
    networks: &Networks,
    endpoint: &Endpoint,
    address: IpAddr,
    host: &Route,
) -> io::Result<Vec<Record>> {
    let member = networks
        .created
        .members(&endpoint.network)
        .at(address, host)?;
    let mut names = member
        .iter()
        .flat_map(|member| member.aliases.iter().chain([&member.owner]));
    let name = names.find_map(|name| {
        encode_name(&format!("{name}.{}", endpoint.network)).or_else(|| encode_name(name))
    });
    Ok(Vec::from_iter(name.map(Record::Name)))
}

impl Scope {
    /// About `name`, or about the address that it stands for in `reverse`. It blocks.
    pub fn look_up(
        &self,
        networks: &Networks,
        name: &str,
        reverse: Option<IpAddr>,
    ) -> io::Result<Knowledge> {
        let host = Route::open()?;
        for endpoint in &self.endpoints {
            let records = match reverse {
                Some(address) => name_of(networks, endpoint, address, &host)?,
                None => addresses(networks, endpoint, name, &host)?,
            };
            if !records.is_empty() {
                return Ok(Knowledge::Own(records));
            }
        }
        Ok(match &self.servers[..] {
            _ if self.is_closed => Knowledge::Nothing,
            [] => Knowledge::Outside(names::host_servers()),
            given => Knowledge::Outside(given.into()),
        })
    }
}
