//! A container's networks, ports and names.

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
};

use super::Draft;
use crate::{
    api::docker::{
        Error, Result,
        http::{Fields, Object},
    },
    spec::{Dns, Endpoint, InterfaceSysctl, Network, PortRange, Publish},
};

const INTERFACE_OPTION: &str = "com.docker.network.endpoint.ifname";
const SYSCTLS_OPTION: &str = "com.docker.network.endpoint.sysctls";

/// `NAME[:ALIAS]`, as the alias and the name.
fn link(text: &str) -> (String, String) {
    let (name, alias) = text.split_once(':').unwrap_or((text, text));
    (
        alias.rsplit('/').next().unwrap_or(alias).into(),
        name.trim_start_matches('/').into(),
    )
}

/// Its network is yet to be filled in.
pub fn endpoint(mut settings: Fields) -> Result<Endpoint> {
    let mut addresses = settings.nested("IPAMConfig")?;
    let mut driver = settings.nested("DriverOpts")?;
    let sysctls: String = driver.take(SYSCTLS_OPTION)?;
    let sysctls = sysctls.split(',').filter(|text| !text.is_empty());
    Ok(Endpoint {
        aliases: settings.take("Aliases")?,
        links: settings
            .take::<Vec<String>>("Links")?
            .iter()
            .map(|text| link(text))
            .collect(),
        mac: settings.given("MacAddress")?,
        address: addresses.given("IPv4Address")?,
        address6: addresses.given("IPv6Address")?,
        link_local: addresses.take("LinkLocalIPs")?,
        interface: driver.given(INTERFACE_OPTION)?,
        sysctls: sysctls.map(sysctl).collect::<Result<_>>()?,
        ..Endpoint::default_bridge()
    })
}

/// `NAME=VALUE`
fn sysctl(text: &str) -> Result<(InterfaceSysctl, String)> {
    let (name, value) = text.split_once('=').ok_or_else(|| {
        Error::invalid(format_args!("{SYSCTLS_OPTION}: {text:?} is not NAME=VALUE"))
    })?;
    Ok((name.parse()?, value.into()))
}

/// The `DriverOpts` that would give this endpoint.
pub fn driver_options(endpoint: &Endpoint) -> BTreeMap<&'static str, String> {
    let sysctls = endpoint.sysctls.iter();
    let sysctls = Vec::from_iter(sysctls.map(|(name, value)| format!("{name}={value}")));
    let mut options = BTreeMap::new();
    options.extend((!sysctls.is_empty()).then(|| (SYSCTLS_OPTION, sysctls.join(","))));
    options.extend((endpoint.interface.as_ref()).map(|name| (INTERFACE_OPTION, name.to_string())));
    options
}

fn ports(exposed: &[String], host: &mut Fields) -> Result<Vec<Publish>> {
    let any_port = |port: &str| {
        format!("0:{port}")
            .parse::<Publish>()
            .map_err(|_| Error::invalid(format_args!("invalid port specification: {port:?}")))
    };
    let mut bindings = host.nested("PortBindings")?;
    let mut published = Vec::new();
    for port in bindings.to_object().keys() {
        let mut listed = bindings.list(port)?;
        // As in Docker, no binding means one with nothing chosen.
        listed.resize_with(listed.len().max(1), Fields::default);
        for mut binding in listed {
            let host_ip = binding.given::<IpAddr>("HostIp")?;
            let outside = binding
                .given::<String>("HostPort")?
                .filter(|text| text != "0");
            let outside = outside.map(|text| text.parse::<PortRange>()).transpose()?;
            let publish = Publish {
                host_ip,
                host_port: outside.map_or(0, |range| range.first),
                last_host_port: outside
                    .filter(|range| range.first != range.last)
                    .map(|range| range.last),
                ..any_port(port)?
            };
            published.push(publish);
        }
    }
    if host.take("PublishAllPorts")? {
        let inside = |publish: &Publish| (publish.container_port, publish.protocol);
        let bound: HashSet<_> = published.iter().map(inside).collect();
        for port in exposed {
            published.extend(Some(any_port(port)?).filter(|port| !bound.contains(&inside(port))));
        }
    }
    let mut seen = HashSet::new();
    published.retain(|publish| seen.insert(*publish));
    Ok(published)
}

pub fn read(
    draft: &mut Draft,
    config: &mut Fields,
    host: &mut Fields,
    networking: &mut Fields,
) -> Result<()> {
    let definition = &mut draft.definition;
    let spec = &mut definition.spec;
    spec.dns = Dns {
        servers: host.take("Dns")?,
        search: host.take("DnsSearch")?,
        options: host.take("DnsOptions")?,
    };
    for entry in host.take::<Vec<String>>("ExtraHosts")? {
        match entry.split_once([':', '=']) {
            Some((name, "host-gateway")) => definition.gateway_names.push(name.into()),
            _ => spec.extra_hosts.push(entry.parse()?),
        }
    }
    draft.links = host
        .take::<Vec<String>>("Links")?
        .iter()
        .map(|text| link(text))
        .collect();
    for (port, _) in config.take::<Object>("ExposedPorts")? {
        let protocol = if port.contains('/') { "" } else { "/tcp" };
        definition.exposed_ports.push(port + protocol);
    }
    let published = ports(&definition.exposed_ports, host)?;
    let mut mode: String = host.take("NetworkMode")?;
    if config.take("NetworkDisabled")? {
        mode = "none".into();
    }
    let canonical = |name: &str| {
        if ["", "default"].contains(&name) {
            Network::BRIDGE.to_owned()
        } else {
            name.into()
        }
    };
    let mut endpoints = BTreeMap::new();
    for (name, settings) in networking.take::<Object>("EndpointsConfig")? {
        endpoints.insert(
            canonical(&name),
            endpoint(Fields::of("EndpointsConfig", settings)?)?,
        );
    }
    if canonical(&mode) != mode && !endpoints.contains_key(Network::BRIDGE) {
        mode = endpoints.keys().next().cloned().unwrap_or(mode);
    }
    let mode = canonical(&mode);
    draft
        .details
        .host_config
        .insert("NetworkMode".into(), mode.clone().into());
    let mut first = endpoints
        .remove(&mode)
        .unwrap_or_else(Endpoint::default_bridge);
    first.mac = config.given("MacAddress")?.or(first.mac);
    match (&*mode, mode.strip_prefix("container:")) {
        // As in Docker, published ports mean nothing with these two.
        ("none", _) => {}
        ("host", _) => spec.network = Network::Host,
        (_, Some(_)) if !published.is_empty() => {
            return Err(Error::invalid(
                "conflicting options: port publishing and the container type network mode",
            ));
        }
        (_, Some(name)) => draft.network_of = Some(name.into()),
        _ => {
            (spec.network, spec.publish) = (Network::Bridge, published);
            draft.endpoints = [(mode, first)].into_iter().chain(endpoints).collect();
            return Ok(());
        }
    }
    match endpoints.is_empty() && first == Endpoint::default_bridge() && draft.links.is_empty() {
        true => Ok(()),
        false => Err(Error::invalid(format_args!(
            "conflicting options: the network mode {mode} takes no endpoint settings, links or other networks"
        ))),
    }
}
