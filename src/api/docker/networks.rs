//! The routes of networks: `bridge`, `host`, `none`, and the bridge networks that were created.

use std::collections::BTreeMap;

use hyper::StatusCode;
use serde_json::{Value, json};

use super::{
    Docker, Error, Result, blocking,
    containers::{address_in, attachments},
    http::{self, Call, Fields, Object},
    records::{Connection, Definition},
    registry::Held,
    translate,
};
use crate::{
    files::digest::Digest,
    network::{self, Ipv6, Options, Subnet6},
    spec::{self, Endpoint, Id, Mac, Update},
};

const PREDEFINED: [(&str, &str); 3] = [
    (spec::Network::BRIDGE, "bridge"),
    ("host", "host"),
    ("none", "null"),
];

pub struct Network {
    name: String,
    id: String,
    driver: &'static str,
    created: Option<network::Definition>,
}

pub fn predefined_id(name: &str) -> String {
    Digest::of(name).hex()
}

impl Network {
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

    pub fn connection(&self, endpoint: Endpoint) -> Result<Connection> {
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
        Ok(Connection {
            network_id: self.id.clone(),
            endpoint: Endpoint {
                network: self.name.parse()?,
                ..endpoint
            },
        })
    }

    /// The running containers on it, by id.
    fn members(&self, docker: &Docker) -> Object {
        let all = docker.registry.lock().all();
        let member = |it: &Held| {
            let (definition, status) = (it.definition(), docker.status(it)?);
            let mut shown = json!({"Name": definition.name, "EndpointID": "", "MacAddress": "", "IPv4Address": "", "IPv6Address": ""});
            if self.driver != "bridge" {
                return (status.spec.parent.is_none()
                    && status.spec.network.to_string() == self.name)
                    .then(|| (it.id.to_string(), shown));
            }
            let own = definition
                .connections
                .iter()
                .find(|it| it.network_id == self.id)?;
            let (_, address, prefix) =
                attachments(&status).find(|it| it.0 == own.endpoint.network)?;
            shown["EndpointID"] = Digest::of(format!("{} {}", it.id, self.name)).hex().into();
            (shown["IPv4Address"], shown["MacAddress"]) = (
                json!(format!("{address}/{prefix}")),
                json!(own.endpoint.mac.unwrap_or(Mac::of(address))),
            );
            if let Some(Ipv6 { subnet, .. }) = self.ipv6() {
                shown["IPv6Address"] = json!(format!(
                    "{}/{}",
                    address_in(subnet, &status)?,
                    subnet.prefix()
                ));
            }
            Some((it.id.to_string(), shown))
        };
        all.iter().filter_map(member).collect()
    }

    fn show(&self, docker: &Docker, members: Object) -> Value {
        let pools = match (&self.created, docker.networks.default_subnet()) {
            (Some(it), _) => {
                let mut pool = json!({"Subnet": it.subnet, "Gateway": it.gateway});
                it.options
                    .range
                    .inspect(|range| pool["IPRange"] = json!(range));
                if !it.options.reserved.is_empty() {
                    pool["AuxiliaryAddresses"] = json!(it.options.reserved);
                }
                let pool6 = it.options.ipv6.map(|ipv6| {
                    let mut pool = json!({"Subnet": ipv6.subnet, "Gateway": ipv6.gateway()});
                    ipv6.range.inspect(|range| pool["IPRange"] = json!(range));
                    pool
                });
                [pool].into_iter().chain(pool6).collect()
            }
            (None, subnet) if self.driver == "bridge" => {
                json!([{"Subnet": subnet, "Gateway": subnet.first_host()}])
            }
            (None, _) => Value::Null,
        };
        json!({
            "Name": self.name, "Id": self.id, "Created": http::time(Some(self.created.as_ref().map_or(docker.started, |it| it.created))), "Scope": "local", "Driver": self.driver,
            "EnableIPv4": true, "EnableIPv6": self.ipv6().is_some(), "IPAM": {"Driver": "default", "Options": null, "Config": pools},
            "Internal": self.created.as_ref().is_some_and(|it| it.options.internal), "Attachable": false, "Ingress": false, "ConfigFrom": {"Network": ""}, "ConfigOnly": false,
            "Containers": members, "Options": {}, "Labels": self.labels(),
        })
    }
}

impl Docker {
    async fn all_networks(&self) -> Result<Vec<Network>> {
        let networks = self.networks.clone();
        let created = blocking(move || networks.list()).await?.into_iter();
        let created = created.map(|it| Network {
            name: it.name.to_string(),
            id: it.id.clone(),
            driver: "bridge",
            created: Some(it),
        });
        Ok(PREDEFINED
            .map(Network::predefined)
            .into_iter()
            .chain(created)
            .collect())
    }

    /// By its name, its id, or the start of that.
    pub async fn network(&self, text: &str) -> Result<Network> {
        if let Some(found) = PREDEFINED.into_iter().find(|(name, _)| *name == text) {
            return Ok(Network::predefined(found));
        }
        let (named, mut others): (Vec<_>, Vec<_>) = self
            .all_networks()
            .await?
            .into_iter()
            .partition(|it| it.name == text);
        others.retain(|it| it.id.starts_with(text));
        if named.is_empty() && others.len() > 1 {
            return Err(Error::invalid(format_args!("network {text} is ambiguous")));
        }
        named
            .into_iter()
            .chain(others)
            .next()
            .ok_or_else(|| Error::not_found(format_args!("network {text} not found")))
    }

    async fn remove_network(&self, it: &Network) -> Result<()> {
        let name = it.created.as_ref().map(|it| it.name.clone());
        let name = name.ok_or_else(|| {
            Error::forbidden(format_args!(
                "{} is a pre-defined network and cannot be removed",
                it.name
            ))
        })?;
        let networks = self.networks.clone();
        blocking(move || networks.remove(&name)).await?;
        self.announce_network(it, "destroy", None);
        Ok(())
    }

    fn announce_network(&self, it: &Network, action: &str, container: Option<&Id>) {
        let attributes = [("name", it.name.clone()), ("type", it.driver.into())]
            .into_iter()
            .chain(container.map(|id| ("container", id.to_string())));
        self.events
            .add("network", action, &it.id, attributes.collect());
    }
}

pub async fn list(call: Call) -> Result {
    let (docker, filters) = (
        &call.docker,
        call.filters(&["dangling", "driver", "id", "label", "name", "scope", "type"])?,
    );
    let (dangling, is_named, all) = (
        filters.switch("dangling")?,
        filters.pattern("name")?,
        docker.all_networks().await?,
    );
    let wanted = all.iter().filter(|it| {
        is_named(&it.name)
            && filters.any("id", |id| it.id.starts_with(id))
            && filters.is("driver", it.driver)
            && filters.is("scope", "local")
            && filters.is(
                "type",
                if it.created.is_some() {
                    "custom"
                } else {
                    "builtin"
                },
            )
            && filters.labels(&it.labels())
            && dangling.is_none_or(|unused| {
                unused == (it.created.is_some() && it.members(docker).is_empty())
            })
    });
    Ok(http::json(
        &wanted.map(|it| it.show(docker, Object::new())).collect(),
    ))
}

pub async fn inspect(call: Call, name: &str) -> Result {
    let it = call.docker.network(name).await?;
    match call.text("scope") {
        None | Some("local") => Ok(http::json(&it.show(&call.docker, it.members(&call.docker)))),
        Some(_) => Err(Error::not_found(format_args!("network {name} not found"))),
    }
}

fn options(mut fields: Fields) -> Result<Options> {
    let mut options = Options {
        internal: fields.take("Internal")?,
        labels: fields.take("Labels")?,
        ..Options::default()
    };
    fields.allow("Driver", &["bridge"])?;
    fields.allow("Scope", &["local"])?;
    // A name is always checked, and any container can be attached.
    fields.pass(&["CheckDuplicate", "Attachable"]);
    if fields.take::<Option<bool>>("EnableIPv4")? == Some(false) {
        return Err(Error::unsupported("EnableIPv4 false"));
    }
    let (mut addresses, has_ipv6) = (fields.nested("IPAM")?, fields.take("EnableIPv6")?);
    fields.finish()?;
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
        let subnet = pool.given("Subnet")?.unwrap_or_else(Subnet6::unique_local);
        options.ipv6 = Some(Ipv6 {
            subnet,
            range: pool.given("IPRange")?,
            gateway: pool.given("Gateway")?,
        });
        pool.finish()?;
    }
    if let Some(mut pool) = pools.pop() {
        (
            options.subnet,
            options.range,
            options.gateway,
            options.reserved,
        ) = (
            pool.given("Subnet")?,
            pool.given("IPRange")?,
            pool.given("Gateway")?,
            pool.take("AuxiliaryAddresses")?,
        );
        pool.finish()?;
    }
    match pools.is_empty() && pools6.is_empty() {
        true => addresses.finish().map(|()| options),
        false => Err(Error::unsupported(
            "a second subnet of one kind in IPAM.Config, or one of IPv6 without EnableIPv6",
        )),
    }
}

pub async fn create(call: Call) -> Result {
    let mut fields = call.fields().await?;
    let (name, networks): (Id, _) = (
        fields.take::<String>("Name")?.parse()?,
        call.docker.networks.clone(),
    );
    if PREDEFINED.iter().any(|(own, _)| *own == name.as_str()) {
        return Err(Error::forbidden(format_args!(
            "{name} is a pre-defined network and cannot be created"
        )));
    }
    let options = options(fields)?;
    let made = blocking(move || networks.create(name, options)).await?;
    call.docker.networks.pass_iptables().await;
    call.docker
        .announce_network(&call.docker.network(&made.id).await?, "create", None);
    Ok(http::created(&json!({"Id": made.id, "Warning": ""})))
}

pub async fn remove(call: Call, name: &str) -> Result {
    call.docker
        .remove_network(&call.docker.network(name).await?)
        .await
        .and_then(|()| http::no_content())
}

pub async fn prune(call: Call) -> Result {
    let (filters, mut removed) = (call.filters(&["until", "label", "label!"])?, Vec::new());
    for it in call.docker.all_networks().await? {
        let is_due = it
            .created
            .as_ref()
            .is_some_and(|it| filters.prunes(&it.options.labels, it.created));
        if is_due && call.docker.remove_network(&it).await.is_ok() {
            removed.push(it.name);
        }
    }
    Ok(http::json(&json!({"NetworksDeleted": removed})))
}

/// Gives the container of the request the connections that `change` leaves.
async fn rewire(
    docker: &Docker,
    mut fields: Fields,
    change: impl FnOnce(&mut Definition) -> Result<()>,
) -> Result<Id> {
    let it = docker
        .registry
        .lock()
        .find(&fields.take::<String>("Container")?)?;
    fields.finish()?;
    let _turn = it.turn().await?;
    let mut definition = Definition::clone(&it.definition());
    if !matches!(definition.spec.network, spec::Network::Cni(_)) {
        return Err(Error::invalid(
            "a container in the network mode none, host or container cannot be connected to a network, or disconnected",
        ));
    }
    change(&mut definition)?;
    let update = Update {
        endpoints: Some(definition.endpoints()),
        ..Update::default()
    };
    docker
        .change(&it, definition, update)
        .await
        .map(|()| it.id.clone())
}

pub async fn connect(call: Call, name: &str) -> Result {
    let (mut fields, network) = (call.fields().await?, call.docker.network(name).await?);
    let connection = network.connection(translate::endpoint(fields.nested("EndpointConfig")?)?)?;
    let add = |it: &mut Definition| match it
        .connections
        .iter()
        .any(|own| own.endpoint.network == connection.endpoint.network)
    {
        true => Err(Error::forbidden(format_args!(
            "endpoint with name {} already exists in network {}",
            it.name, network.name
        ))),
        false => {
            it.connections.push(connection);
            Ok(())
        }
    };
    let id = rewire(&call.docker, fields, add).await?;
    call.docker.announce_network(&network, "connect", Some(&id));
    http::status(StatusCode::OK)
}

pub async fn disconnect(call: Call, name: &str) -> Result {
    let (mut fields, network) = (call.fields().await?, call.docker.network(name).await?);
    fields.pass(&["Force"]);
    let take_away = |it: &mut Definition| match it
        .connections
        .extract_if(.., |own| own.endpoint.network.as_str() == network.name)
        .count()
    {
        0 => Err(Error::forbidden(format_args!(
            "container {} is not connected to network {}",
            it.id, network.name
        ))),
        _ => Ok(()),
    };
    let id = rewire(&call.docker, fields, take_away).await?;
    call.docker
        .announce_network(&network, "disconnect", Some(&id));
    http::status(StatusCode::OK)
}
