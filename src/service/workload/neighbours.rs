//! What an attempt needs from other containers: the ids of their attempts, and the names and
//! variables of links.

use std::{collections::BTreeMap, net::IpAddr};

use super::{Definition, Workload};
use crate::{
    service::{ApiError, Code, Service, networks::attachments},
    spec::{HostEntry, Network, Spec},
};

impl Service {
    /// A spec may name a workload as its parent or for a namespace. An engine knows only attempts.
    pub fn address_attempts(&self, spec: &mut Spec) {
        let shared = match &mut spec.network {
            Network::Container(id) => Some(id),
            _ => None,
        };
        let named = [&mut spec.parent, &mut spec.pid_of, &mut spec.ipc_of];
        for id in named.into_iter().flatten().chain(shared) {
            let is_launched = self.index.lock().contains(id);
            if let Some(workload) = self.workloads.exactly(id.as_str()).filter(|_| !is_launched) {
                *id = workload.latest_attempt();
            }
        }
    }
}

impl Workload {
    pub(super) async fn add_neighbours(
        &self,
        definition: &Definition,
        spec: &mut Spec,
    ) -> Result<(), ApiError> {
        let service = &self.service;
        service.address_attempts(spec);
        for (alias, id) in &definition.links {
            let linked = service.workloads.get(id);
            let status = linked.as_ref().and_then(|linked| linked.live_view());
            let (Some(linked), Some(view)) = (linked, status) else {
                let message = format!("cannot link to a non running container: {id}");
                return Err(Code::ParentNotRunning.because(message));
            };
            let theirs = linked.definition();
            let place = attachments(view.status()).find(|place| place.is_on_default_bridge());
            let address = place
                .map(|place| IpAddr::from(place.address))
                .ok_or_else(|| {
                    Code::InvalidSpec.because(format!(
                        "Cannot link to /{}, as it does not belong to the default network",
                        theirs.name
                    ))
                })?;
            let names = [alias.clone(), theirs.name.to_string()].into_iter();
            let names = names.chain(theirs.spec.hostname.clone());
            (spec.extra_hosts).extend(names.map(|name| HostEntry { name, address }));
            let mut variables = link_variables(&theirs, address);
            variables.insert("NAME".into(), format!("/{}/{alias}", definition.name));
            let prefix = alias.to_uppercase().replace('-', "_");
            for (name, value) in variables {
                spec.env.entry(format!("{prefix}_{name}")).or_insert(value);
            }
        }
        if !definition.gateway_names.is_empty() {
            let address = service.host_address().await?.into();
            let names = definition.gateway_names.iter().cloned();
            (spec.extra_hosts).extend(names.map(|name| HostEntry { name, address }));
        }
        Ok(())
    }
}

/// What a link tells of its target, by the names that follow the alias.
fn link_variables(target: &Definition, address: IpAddr) -> BTreeMap<String, String> {
    let mut variables = BTreeMap::new();
    for (name, value) in &target.spec.env {
        if !["HOME", "PATH", "HOSTNAME"].contains(&name.as_str()) {
            variables.insert(format!("ENV_{name}"), value.clone());
        }
    }
    let mut ports = Vec::from_iter(target.exposed_ports.iter().filter_map(|text| {
        let (port, protocol) = text.split_once('/')?;
        Some((port.parse::<u16>().ok()?, protocol))
    }));
    ports.sort();
    for (port, protocol) in ports {
        let name = format!("PORT_{port}_{}", protocol.to_uppercase());
        let url = format!("{protocol}://{address}:{port}");
        variables.entry("PORT".into()).or_insert(url.clone());
        variables.extend([
            (format!("{name}_ADDR"), address.to_string()),
            (format!("{name}_PORT"), port.to_string()),
            (format!("{name}_PROTO"), protocol.into()),
            (name, url),
        ]);
    }
    variables
}
