//! Checks of the networks that a container is on, and of the names that it has and resolves.

use std::{collections::BTreeSet, net::IpAddr};

use super::values::{Checked, count, each, name, require};
use crate::spec::{Endpoint, Spec};

const MAX_ENDPOINTS: usize = 64;
/// As in DNS.
const MAX_NAME_BYTES: usize = 253;

/// It becomes one word of a line in a file.
fn word(field: &str, word: &str) -> Checked {
    name(field, word, MAX_NAME_BYTES)?;
    let is_one = !word.contains(|c: char| c.is_whitespace() || c.is_control());
    require(is_one, field, format_args!("{word:?} is not one word"))
}

pub fn check_endpoints(endpoints: &Option<Vec<Endpoint>>) -> Checked {
    let endpoints = endpoints.as_deref().unwrap_or_default();
    let mut seen = BTreeSet::new();
    count("endpoints", endpoints.len(), MAX_ENDPOINTS)?;
    let mut interfaces = BTreeSet::new();
    for endpoint in endpoints {
        let network = &endpoint.network;
        require(
            seen.insert(network),
            "endpoints",
            format_args!("{network} is given twice"),
        )?;
        if let Some(name) = &endpoint.interface {
            let is_free = name.as_str() != "lo" && interfaces.insert(name);
            require(
                is_free,
                "endpoints.interface",
                format_args!("another interface is called {name}"),
            )?;
        }
        check_endpoint(endpoint)?;
    }
    Ok(())
}

fn check_endpoint(endpoint: &Endpoint) -> Checked {
    let Endpoint { aliases, links, .. } = endpoint;
    let is_default = endpoint.network.as_str() == crate::spec::Network::BRIDGE;
    require(
        !is_default || aliases.is_empty() && links.is_empty(),
        "endpoints",
        "only a created network has names (see sortie network create)",
    )?;
    each("endpoints.aliases", aliases, |alias| {
        word("endpoints.aliases", alias)
    })?;
    each("endpoints.links", links, |(alias, other)| {
        word("endpoints.links", alias).and(word("endpoints.links", other))
    })?;
    each("endpoints.link_local", &endpoint.link_local, |address| {
        let is_link_local = match address {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        };
        require(
            is_link_local,
            "endpoints.link_local",
            format_args!("{address} is not a link-local address"),
        )
    })?;
    each("endpoints.sysctls", &endpoint.sysctls, |(_, value)| {
        word("endpoints.sysctls", value)
    })
}

impl Spec {
    pub(super) fn check_names(&self) -> Checked {
        check_endpoints(&self.endpoints)?;
        require(
            self.bundle.is_none() || !self.sets_names(),
            "bundle",
            "it has its own files in /etc: leave out extra_hosts and dns",
        )?;
        each("extra_hosts", &self.extra_hosts, |entry| {
            name("extra_hosts", &entry.name, MAX_NAME_BYTES)
        })?;
        each("dns.servers", &self.dns.servers, |_| Ok(()))?;
        each("dns.search", &self.dns.search, |domain| {
            word("dns.search", domain)
        })?;
        each("dns.options", &self.dns.options, |option| {
            word("dns.options", option)
        })
    }
}
