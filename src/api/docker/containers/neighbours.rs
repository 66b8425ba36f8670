//! What a run needs from other containers: a network to share, and the names and variables of links.

use std::{collections::BTreeMap, net::IpAddr};

use super::attachments;
use crate::{
    api::docker::{Docker, Error, Result, blocking, records::Definition, registry::Held},
    spec::{HostEntry, Id, Network, Spec, Status},
};

impl Docker {
    fn running_neighbour(&self, id: &Id, purpose: &str) -> Result<(Held, Status)> {
        let it = self.registry.lock().find(id.as_str())?;
        let status = self.status(&it).ok_or_else(|| {
            Error::conflict(format_args!(
                "cannot {purpose} a non running container: {id}"
            ))
        })?;
        Ok((it, status))
    }

    /// Whether one that it needs is between two runs.
    pub(super) fn awaits_a_neighbour(&self, definition: &Definition) -> bool {
        let mut ids = definition
            .network_of
            .iter()
            .chain(definition.links.values());
        ids.any(|id| {
            let found = self.registry.lock().find(id.as_str());
            found.is_ok_and(|it| {
                let is_meant_to_run = it.state.borrow().is_running();
                is_meant_to_run && self.status(&it).is_none()
            })
        })
    }

    pub(super) async fn add_neighbours(
        &self,
        definition: &Definition,
        spec: &mut Spec,
    ) -> Result<()> {
        if let Some(id) = &definition.network_of {
            let (_, status) = self.running_neighbour(id, "join network namespace of")?;
            spec.parent = Some(status.id);
        }
        let entry = |address| {
            move |name: &String| HostEntry {
                name: name.clone(),
                address,
            }
        };
        for (alias, id) in &definition.links {
            let (linked, status) = self.running_neighbour(id, "link to")?;
            let theirs = linked.definition();
            let address = attachments(&status)
                .find(|(network, ..)| network.as_str() == Network::BRIDGE)
                .map(|(_, address, _)| address.into());
            let address = address.ok_or_else(|| {
                Error::invalid(format_args!(
                    "Cannot link to /{}, as it does not belong to the default network",
                    theirs.name
                ))
            })?;
            let names = [alias, &theirs.name]
                .into_iter()
                .chain(&theirs.spec.hostname);
            spec.extra_hosts.extend(names.map(entry(address)));
            let mut variables = link_variables(&theirs, address);
            variables.insert("NAME".into(), format!("/{}/{alias}", definition.name));
            let prefix = alias.to_uppercase().replace('-', "_");
            for (name, value) in variables {
                spec.env.entry(format!("{prefix}_{name}")).or_insert(value);
            }
        }
        if !definition.gateway_names.is_empty() {
            let networks = self.networks.clone();
            let address = blocking(move || networks.host_address()).await?.into();
            self.networks.pass_iptables().await;
            spec.extra_hosts
                .extend(definition.gateway_names.iter().map(entry(address)));
        }
        Ok(())
    }
}

/// What a link tells of its target, by the names that follow the alias.
fn link_variables(target: &Definition, address: IpAddr) -> BTreeMap<String, String> {
    let passed = (target.spec.env.iter())
        .filter(|(name, _)| !["HOME", "PATH", "HOSTNAME"].contains(&name.as_str()));
    let mut all =
        BTreeMap::from_iter(passed.map(|(name, value)| (format!("ENV_{name}"), value.clone())));
    let exposed = target
        .config
        .get("ExposedPorts")
        .and_then(|it| it.as_object());
    let mut ports = Vec::from_iter(exposed.into_iter().flatten().filter_map(|(text, _)| {
        let (port, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
        Some((port.parse::<u16>().ok()?, protocol))
    }));
    ports.sort();
    for (port, protocol) in ports {
        let (name, url) = (
            format!("PORT_{port}_{}", protocol.to_uppercase()),
            format!("{protocol}://{address}:{port}"),
        );
        all.entry("PORT".into()).or_insert(url.clone());
        all.extend([
            (format!("{name}_ADDR"), address.to_string()),
            (format!("{name}_PORT"), port.to_string()),
            (format!("{name}_PROTO"), protocol.into()),
            (name, url),
        ]);
    }
    all
}
