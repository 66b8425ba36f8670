//! The routes of networks: `bridge`, `host`, `none`, and the bridge networks that were created.

use std::{collections::BTreeMap, net::Ipv4Addr};

use hyper::StatusCode;
use serde_json::{Value, json};

use super::{
    Error, Result,
    containers::address_in,
    http::{self, Call, Fields, Object},
    translate,
};
use crate::{
    network::{self, Ipv6, Options, Source, Traffic},
    service::{
        Service,
        networks::{CREATED_DRIVER, PREDEFINED, attachments, predefined_id},
        workload::{Snapshot, Use},
    },
    spec::{Digest, Endpoint, Id, Mac, Name, Update},
};

const MTU_OPTION: &str = "com.docker.network.driver.mtu";
/// The address of the host for a published port that names none.
const BINDING_OPTION: &str = "com.docker.network.bridge.host_binding_ipv4";
/// Options that sortie's bridges do not have, each with the values that mean what they do anyway.
const FIXED_OPTIONS: [(&str, &[&str]); 4] = [
    ("com.docker.network.bridge.gateway_mode_ipv4", &["nat"]),
    ("com.docker.network.bridge.gateway_mode_ipv6", &["nat"]),
    ("com.docker.network.bridge.inhibit_ipv4", &["false", "0"]),
    ("com.docker.network.bridge.name", &[]),
];

pub struct Network {
    name: String,
    id: String,
    driver: &'static str,
    created: Option<network::Definition>,
}

pub fn endpoint_id(container: &Id, network: &Name) -> String {
    Digest::of(format!("{container} {network}")).hex()
}

impl Network {
    fn of(created: network::Definition) -> Self {
        Self {
            name: created.name.to_string(),
            id: created.id.clone(),
            driver: CREATED_DRIVER,
            created: Some(created),
        }
    }

    fn predefined((name, driver): (&str, &'static str)) -> Self {
        Self {
            name: name.into(),
            id: predefined_id(name),
            driver,
            created: None,
        }
    }

    fn ipv6(&self) -> Option<Ipv6> {
        self.created.as_ref()?.options.ipv6
    }

    fn labels(&self) -> BTreeMap<String, String> {
        self.created
            .as_ref()
            .map(|it| it.options.labels.clone())
            .unwrap_or_default()
    }

    /// See [`BINDING_OPTION`].
    pub fn default_host_address(&self) -> Option<Ipv4Addr> {
        let options = &self.created.as_ref()?.options.driver_options;
        let address: Ipv4Addr = options.get(BINDING_OPTION)?.parse().ok()?;
        (!address.is_unspecified()).then_some(address)
    }

    /// Puts `endpoint` on this network.
    pub fn endpoint(&self, endpoint: Endpoint) -> Result<Endpoint> {
        if self.driver != "bridge" {
            return Err(Error::invalid(format_args!(
                "container cannot be connected to the {} network beside another: give it as the network mode",
                self.name
            )));
        }
        if self.created.is_none() && (endpoint.address.is_some() || endpoint.address6.is_some()) {
            return Err(Error::invalid(
                "user specified IP address is supported on user defined networks only",
            ));
        }
        if self.created.is_none() && !(endpoint.aliases.is_empty() && endpoint.links.is_empty()) {
            return Err(Error::invalid(
                "network-scoped aliases and links are only supported for user-defined networks",
            ));
        }
        Ok(Endpoint {
            network: self.name.parse()?,
            ..endpoint
        })
    }

    /// The running containers on it, by id.
    fn members(&self, service: &Service) -> Object {
        let users = service.workloads.users(&Use::Network(self.name.clone()));
        let member = |container: Snapshot| {
            Some((
                container.definition.id.to_string(),
                self.member(&container)?,
            ))
        };
        users
            .iter()
            .filter_map(|user| member(user.snapshot()))
            .collect()
    }

    /// `None` if the container is not on it now.
    fn member(&self, container: &Snapshot) -> Option<Value> {
        let definition = &container.definition;
        let status = container.status()?;
        let mut shown = json!({
            "Name": definition.name,
            "EndpointID": "", "MacAddress": "", "IPv4Address": "", "IPv6Address": "",
        });
        if self.driver != "bridge" {
            return Some(shown);
        }
        let place = attachments(status).find(|place| place.network.as_str() == self.name)?;
        let own = definition
            .endpoints()
            .into_iter()
            .find(|own| own.network == place.network)?;
        shown["EndpointID"] = endpoint_id(&definition.id, &place.network).into();
        shown["IPv4Address"] = format!("{}/{}", place.address, place.prefix_length).into();
        shown["MacAddress"] = json!(own.mac.unwrap_or(Mac::of(place.address)));
        if let Some(Ipv6 { subnet, .. }) = self.ipv6() {
            shown["IPv6Address"] =
                format!("{}/{}", address_in(subnet, status)?, subnet.prefix_len()).into();
        }
        Some(shown)
    }

    async fn pools(&self, service: &Service) -> Value {
        let Some(created) = &self.created else {
            if self.driver != "bridge" {
                return Value::Null;
            }
            let default = service.default_network().await.into_iter();
            return default
                .map(|(subnet, gateway)| json!({"Subnet": subnet, "Gateway": gateway}))
                .collect();
        };
        let mut pools = vec![json!({"Subnet": created.subnet, "Gateway": created.gateway})];
        if let Some(range) = created.options.range {
            pools[0]["IPRange"] = json!(range);
        }
        if !created.options.reserved.is_empty() {
            pools[0]["AuxiliaryAddresses"] = json!(created.options.reserved);
        }
        if let Some(ipv6) = created.options.ipv6 {
            pools.push(json!({"Subnet": ipv6.subnet, "Gateway": ipv6.gateway()}));
            if let Some(range) = ipv6.range {
                pools[1]["IPRange"] = json!(range);
            }
        }
        pools.into()
    }

    async fn show(&self, service: &Service, members: Object) -> Value {
        let created = self.created.as_ref();
        let pools = self.pools(service).await;
        let mtu = created.and_then(|made| made.options.mtu);
        let mut options = BTreeMap::from_iter(mtu.map(|mtu| (MTU_OPTION.into(), mtu.to_string())));
        options.extend(
            created
                .into_iter()
                .flat_map(|made| made.options.driver_options.clone()),
        );
        json!({
            "Name": self.name,
            "Id": self.id,
            "Created": http::time(Some(created.map_or(service.started, |made| made.created))),
            "Driver": self.driver,
            "EnableIPv4": true,
            "EnableIPv6": self.ipv6().is_some(),
            "IPAM": {"Driver": "default", "Options": null, "Config": pools},
            "Internal": created.is_some_and(|made| made.options.internal),
            "Containers": members,
            "Labels": self.labels(),
            "Scope": "local", "Attachable": false, "Ingress": false, "Options": options,
            "ConfigFrom": {"Network": ""}, "ConfigOnly": false,
        })
    }

    async fn remove(&self, service: &Service) -> Result<()> {
        let created = self.created.as_ref().ok_or_else(|| {
            let name = &self.name;
            Error::forbidden(format_args!(
                "{name} is a pre-defined network and cannot be removed"
            ))
        })?;
        Ok(service.remove_network(created).await?)
    }
}

async fn all(service: &Service) -> Result<Vec<Network>> {
    let created = service
        .created_networks()
        .await?
        .into_iter()
        .map(Network::of);
    Ok(PREDEFINED
        .map(Network::predefined)
        .into_iter()
        .chain(created)
        .collect())
}

/// By its name, its id, or the start of its id.
pub async fn find(service: &Service, text: &str) -> Result<Network> {
    if let Some(found) = PREDEFINED.into_iter().find(|(name, _)| *name == text) {
        return Ok(Network::predefined(found));
    }
    let missing = || Error::not_found(format_args!("network {text} not found"));
    let created = service
        .networks_called(&text.parse().map_err(|_| missing())?)
        .await?;
    let mut found = Vec::from_iter(created.into_iter().map(Network::of));
    if found.iter().all(|network| network.name != text) {
        let predefined = PREDEFINED.map(Network::predefined).into_iter();
        found.extend(predefined.filter(|network| network.id.starts_with(text)));
    }
    match found.len() {
        0 | 1 => found.pop().ok_or_else(missing),
        _ => Err(Error::invalid(format_args!("network {text} is ambiguous"))),
    }
}

pub async fn list(call: Call) -> Result {
    let service = &call.service;
    let filters = call.filters(&["dangling", "driver", "id", "label", "name", "scope", "type"])?;
    let dangling = filters.switch("dangling")?;
    let is_named = filters.pattern("name")?;
    let mut networks = all(service).await?;
    networks.retain(|network| {
        let is_custom = network.created.is_some();
        is_named(&network.name)
            && filters.any("id", |id| network.id.starts_with(id))
            && filters.is("driver", network.driver)
            && filters.is("scope", "local")
            && filters.is("type", if is_custom { "custom" } else { "builtin" })
            && filters.labels(&network.labels())
            && dangling
                .is_none_or(|unused| unused == (is_custom && network.members(service).is_empty()))
    });
    let mut shown = Vec::new();
    for network in networks {
        shown.push(network.show(service, Object::new()).await);
    }
    Ok(http::json(&shown.into()))
}

pub async fn inspect(call: Call, name: &str) -> Result {
    let service = &call.service;
    let network = find(service, name).await?;
    match call.text("scope") {
        None | Some("local") => Ok(http::json(
            &network.show(service, network.members(service)).await,
        )),
        Some(_) => Err(Error::not_found(format_args!("network {name} not found"))),
    }
}

/// An option that is on unless it is turned off, in one of the spellings that Go takes.
fn is_on(driver: &mut Fields, option: &str) -> Result<bool> {
    match driver.take::<String>(option)?.as_str() {
        "" | "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        other => Err(driver.refuse(option, other)),
    }
}

fn traffic(driver: &mut Fields) -> Result<Traffic> {
    let masquerades = is_on(driver, "com.docker.network.bridge.enable_ip_masquerade")?;
    Ok(Traffic {
        isolated: !is_on(driver, "com.docker.network.bridge.enable_icc")?,
        source: match driver.given("com.docker.network.host_ipv4")? {
            _ if !masquerades => Source::Own,
            Some(address) => Source::Fixed(address),
            None => Source::Masqueraded,
        },
    })
}

fn options(mut fields: Fields) -> Result<Options> {
    let mut options = Options {
        internal: fields.take("Internal")?,
        labels: fields.take("Labels")?,
        ..Options::default()
    };
    options.driver_options = fields.clone().take("Options")?;
    let mut driver = fields.nested("Options")?;
    for (option, harmless) in FIXED_OPTIONS {
        driver.allow(option, harmless)?;
    }
    driver.given::<Ipv4Addr>(BINDING_OPTION)?;
    options.traffic = traffic(&mut driver)?;
    options.interface_prefix = driver.given("com.docker.network.container_iface_prefix")?;
    if let Some(mtu) = driver.given::<String>(MTU_OPTION)? {
        options.mtu =
            Some(mtu.parse().map_err(|_| driver.refuse(MTU_OPTION, &mtu))?).filter(|mtu| *mtu != 0);
    }
    fields.allow("Driver", &["bridge"])?;
    fields.allow("Scope", &["local"])?;
    fields.forbid(&["Ingress", "ConfigOnly", "ConfigFrom"])?;
    if fields.take::<Option<bool>>("EnableIPv4")? == Some(false) {
        return Err(Error::unsupported("EnableIPv4 false"));
    }
    let (mut addresses, has_ipv6) = (fields.nested("IPAM")?, fields.take("EnableIPv6")?);

    addresses.allow("Driver", &["default"])?;
    let is_ipv6 = |pool: &Fields| {
        pool.clone()
            .take("Subnet")
            .is_ok_and(|it: String| it.contains(':'))
    };
    let (mut pools6, mut pools): (Vec<_>, Vec<_>) =
        addresses.list("Config")?.into_iter().partition(is_ipv6);
    if has_ipv6 {
        let mut pool = pools6.pop().unwrap_or_default();
        options.ipv6 = Some(Ipv6 {
            range: pool.given("IPRange")?,
            gateway: pool.given("Gateway")?,
            ..Ipv6::new(pool.given("Subnet")?)
        });
    }
    if let Some(mut pool) = pools.pop() {
        options.subnet = pool.given("Subnet")?;
        options.range = pool.given("IPRange")?;
        options.gateway = pool.given("Gateway")?;
        options.reserved = pool.take("AuxiliaryAddresses")?;
    }
    match pools.is_empty() && pools6.is_empty() {
        true => Ok(options),
        false => Err(Error::unsupported(
            "a second subnet of one kind in IPAM.Config, or one of IPv6 without EnableIPv6",
        )),
    }
}

pub async fn create(call: Call) -> Result {
    let mut fields = call.fields().await?;
    let name: Name = fields.take::<String>("Name")?.parse()?;
    if PREDEFINED.iter().any(|(own, _)| *own == name.as_str()) {
        let message = format_args!("{name} is a pre-defined network and cannot be created");
        return Err(Error::forbidden(message));
    }
    let network = Network::of(call.service.create_network(name, options(fields)?).await?);
    Ok(http::created(&json!({"Id": network.id, "Warning": ""})))
}

pub async fn remove(call: Call, name: &str) -> Result {
    find(&call.service, name)
        .await?
        .remove(&call.service)
        .await?;
    http::no_content()
}

pub async fn prune(call: Call) -> Result {
    let filters = call.filters(&["until", "label", "label!"])?;
    let mut removed = Vec::new();
    for network in all(&call.service).await? {
        let created = network.created.as_ref();
        let is_due = created.is_some_and(|made| filters.prunes(&made.options.labels, made.created));
        if is_due && network.remove(&call.service).await.is_ok() {
            removed.push(network.name);
        }
    }
    Ok(http::json(&json!({"NetworksDeleted": removed})))
}

/// Gives the container of the request the endpoints that `edit` leaves. It is told the container's name.
/// The change is announced as `action` on `network`.
async fn rewire(
    call: &Call,
    mut fields: Fields,
    action: &str,
    network: &Network,
    edit: impl FnOnce(&Name, &mut Vec<Endpoint>) -> Result<()>,
) -> Result {
    let container = call.container(&fields.take::<String>("Container")?).await?;

    let rewiring = container.change(|definition| {
        if !definition.spec.network.gives_interface() {
            return Err(Error::invalid(
                "a container in the network mode none, host or container cannot be connected to a \
                 network, or disconnected",
            ));
        }
        let endpoints = definition.spec.endpoints();
        edit(
            &definition.name,
            definition.spec.endpoints.insert(endpoints),
        )?;
        Ok(Update::default())
    });
    rewiring.await?;
    // One that is stopped is connected at its next start.
    if container.state().is_running() {
        (call.service).notice_member(action, &network.name, &container.id);
    }
    http::status(StatusCode::OK)
}

pub async fn connect(call: Call, name: &str) -> Result {
    let mut fields = call.fields().await?;
    let network = find(&call.service, name).await?;
    let new = network.endpoint(translate::endpoint(fields.nested("EndpointConfig")?)?)?;
    let add = |container: &Name, endpoints: &mut Vec<Endpoint>| {
        if endpoints.iter().any(|own| own.network == new.network) {
            return Err(Error::forbidden(format_args!(
                "endpoint with name {container} already exists in network {}",
                new.network
            )));
        }
        endpoints.push(new);
        Ok(())
    };
    rewire(&call, fields, "connect", &network, add).await
}

pub async fn disconnect(call: Call, name: &str) -> Result {
    let fields = call.fields().await?;
    let network = find(&call.service, name).await?;
    let take_away = |container: &Name, endpoints: &mut Vec<Endpoint>| {
        let index = endpoints
            .iter()
            .position(|own| own.network.as_str() == network.name);
        let name = &network.name;
        endpoints.remove(index.ok_or_else(|| {
            Error::forbidden(format_args!(
                "container {container} is not connected to network {name}"
            ))
        })?);
        Ok(())
    };
    rewire(&call, fields, "disconnect", &network, take_away).await
}
