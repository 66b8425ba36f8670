//! A container as Docker shows it.

use std::net::{Ipv4Addr, Ipv6Addr};

use serde_json::{Value, json};

use crate::{
    api::docker::{
        Docker, Result,
        http::{self, Call, Object},
        records::{Definition, Phase},
        registry::{Container, Held, State},
    },
    files::digest::Digest,
    network::{Networks, Subnet6},
    spec::{Id, Mac, Network, Status},
};

/// Each network of a run, with its address and prefix length there.
pub fn attachments(status: &Status) -> impl Iterator<Item = (Id, Ipv4Addr, u8)> {
    status
        .spec
        .endpoints()
        .into_iter()
        .zip(&status.addresses)
        .filter_map(|(endpoint, address)| {
            let (address, prefix) = address.split_once('/')?;
            Some((
                endpoint.network,
                address.parse().ok()?,
                prefix.parse().ok()?,
            ))
        })
}

pub fn address_in(subnet: Subnet6, status: &Status) -> Option<Ipv6Addr> {
    let mut addresses = status
        .addresses
        .iter()
        .filter_map(|it| it.split('/').next()?.parse().ok());
    addresses.find(|it| subnet.has_host(*it))
}

/// All that is known of a container at one moment.
pub struct Seen {
    pub definition: std::sync::Arc<Definition>,
    pub state: State,
    pub status: Option<Status>,
}

/// `given` on top of `defaults`, and so for the objects in both.
fn over(mut defaults: Value, given: &Object) -> Value {
    for (name, value) in given {
        // A client may spell a name in any case, and reads it back as Docker spells it.
        let mut known = defaults.as_object().into_iter().flat_map(Object::keys);
        let name = known
            .find(|it| it.eq_ignore_ascii_case(name))
            .unwrap_or(name)
            .clone();
        match (&mut defaults[name], value) {
            (Value::Object(below), Value::Object(above)) => below.extend(
                above
                    .clone()
                    .into_iter()
                    .filter(|(_, it)| !it.is_null() && it != ""),
            ),
            (below, above) => *below = above.clone(),
        }
    }
    defaults
}

impl Seen {
    pub fn of(docker: &Docker, it: &Container) -> Self {
        Self {
            definition: it.definition(),
            state: it.state.borrow().clone(),
            status: docker.status(it),
        }
    }

    fn is_paused(&self) -> bool {
        self.status.as_ref().is_some_and(|it| it.paused)
    }

    pub fn word(&self) -> &'static str {
        match self.state.progress.phase {
            Phase::Running if self.is_paused() => "paused",
            Phase::Running => "running",
            _ if self.state.progress.is_removing => "removing",
            Phase::Created => "created",
            Phase::Restarting => "restarting",
            Phase::Exited => "exited",
        }
    }

    pub fn command(&self) -> Vec<&str> {
        let spec = &self.definition.spec;
        spec.entrypoint
            .iter()
            .flatten()
            .chain(&spec.command)
            .map(String::as_str)
            .collect()
    }

    pub fn exposed(&self) -> impl Iterator<Item = String> {
        let ports = self
            .definition
            .config
            .get("ExposedPorts")
            .and_then(Value::as_object)
            .into_iter()
            .flat_map(Object::keys);
        ports.map(|port| {
            if port.contains('/') {
                port.clone()
            } else {
                format!("{port}/tcp")
            }
        })
    }

    /// By `PORT/PROTOCOL`: where it is published, or null.
    pub fn ports(&self) -> Object {
        let Some(status) = &self.status else {
            return Object::new();
        };
        let mut ports: Object = self.exposed().map(|port| (port, Value::Null)).collect();
        for it in &status.published {
            let place = json!({"HostIp": it.host_ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), "HostPort": it.host_port.to_string()});
            match ports
                .entry(format!("{}/{}", it.container_port, it.protocol))
                .or_insert(Value::Null)
            {
                Value::Array(places) => places.push(place),
                none => *none = json!([place]),
            }
        }
        ports
    }

    pub fn mounts(&self) -> Value {
        let mounts = self.definition.mounts.iter().map(|it| {
            let mut mount = json!({"Type": "bind", "Source": it.source, "Destination": it.target, "Mode": it.mode, "RW": !it.read_only, "Propagation": it.propagation.map_or(json!("rprivate"), |it| json!(it))});
            if let Some(name) = &it.volume {
                (mount["Type"], mount["Name"], mount["Driver"], mount["Propagation"]) = (json!("volume"), json!(name), json!("local"), json!(""));
            }
            mount
        });
        mounts.collect()
    }

    /// By the name of the network.
    pub fn networks(&self, docker: &Docker) -> Object {
        let definition = &self.definition;
        let blank = |network_id: &str| {
            json!({
                "IPAMConfig": null, "Links": null, "Aliases": null, "DriverOpts": null, "DNSNames": null, "MacAddress": "",
                "NetworkID": network_id, "EndpointID": "", "Gateway": "", "IPAddress": "", "IPPrefixLen": 0,
                "IPv6Gateway": "", "GlobalIPv6Address": "", "GlobalIPv6PrefixLen": 0,
            })
        };
        if !matches!(definition.spec.network, Network::Cni(_)) && definition.network_of.is_none() {
            let name = definition.spec.network.to_string();
            return Object::from_iter([(
                name.clone(),
                blank(&crate::api::docker::networks::predefined_id(&name)),
            )]);
        }
        let each = definition
            .connections
            .iter()
            .zip(definition.endpoints())
            .map(|(connection, named)| {
                let (own, mut shown) = (&connection.endpoint, blank(&connection.network_id));
                let links = Vec::from_iter(
                    own.links
                        .iter()
                        .map(|(alias, name)| format!("{name}:{alias}")),
                );
                for (field, list) in [
                    ("Aliases", &own.aliases),
                    ("DNSNames", &named.aliases),
                    ("Links", &links),
                ] {
                    shown[field] = json!(Some(list).filter(|it| !it.is_empty()));
                }
                own.address
                    .inspect(|address| shown["IPAMConfig"]["IPv4Address"] = json!(address));
                own.address6
                    .inspect(|address| shown["IPAMConfig"]["IPv6Address"] = json!(address));
                own.mac.inspect(|mac| shown["MacAddress"] = json!(mac));
                if let Some((network, address, prefix)) = self
                    .status
                    .iter()
                    .flat_map(attachments)
                    .find(|it| it.0 == own.network)
                {
                    let created = docker.networks.get(&network).ok();
                    let gateway = created.as_ref().map_or_else(
                        || Networks::default_gateway(address, prefix),
                        |it| it.gateway,
                    );
                    if let Some(ipv6) = created.and_then(|it| it.options.ipv6) {
                        shown["GlobalIPv6Address"] = json!(
                            self.status
                                .as_ref()
                                .and_then(|it| address_in(ipv6.subnet, it))
                        );
                        (shown["GlobalIPv6PrefixLen"], shown["IPv6Gateway"]) =
                            (json!(ipv6.subnet.prefix()), json!(ipv6.gateway()));
                    }
                    (shown["IPAddress"], shown["IPPrefixLen"], shown["Gateway"]) =
                        (json!(address), json!(prefix), json!(gateway));
                    shown["MacAddress"] = json!(own.mac.unwrap_or(Mac::of(address)));
                    shown["EndpointID"] = Digest::of(format!("{} {network}", definition.id))
                        .hex()
                        .into();
                }
                (own.network.to_string(), shown)
            });
        each.collect()
    }

    fn state(&self) -> Value {
        let progress = &self.state.progress;
        let mut state = json!({
            "Status": self.word(), "Running": self.state.is_running(), "Paused": self.is_paused(),
            "Restarting": progress.phase == Phase::Restarting, "OOMKilled": progress.oom_killed, "Dead": false,
            "Pid": self.status.as_ref().and_then(|it| it.pid).unwrap_or(0), "ExitCode": progress.exit_code, "Error": progress.error,
            "StartedAt": http::time(progress.started), "FinishedAt": http::time(progress.finished),
        });
        self.state
            .health
            .as_ref()
            .inspect(|health| state["Health"] = health.to_json());
        state
    }

    fn network_settings(&self, docker: &Docker) -> Value {
        let networks = self.networks(docker);
        let namespace = self
            .status
            .as_ref()
            .and_then(|it| it.pid)
            .map(|pid| format!("/proc/{pid}/ns/net"));
        let mut settings = json!({
            "Bridge": "", "SandboxID": "", "SandboxKey": namespace.unwrap_or_default(), "Ports": self.ports(), "HairpinMode": false,
            "EndpointID": "", "Gateway": "", "IPAddress": "", "IPPrefixLen": 0, "MacAddress": "",
        });
        for field in [
            "EndpointID",
            "Gateway",
            "IPAddress",
            "IPPrefixLen",
            "MacAddress",
        ] {
            networks
                .get(Network::BRIDGE)
                .inspect(|it| settings[field] = it[field].clone());
        }
        settings["Networks"] = networks.into();
        settings
    }
}

pub async fn inspect(call: Call, it: Held) -> Result {
    let docker = &call.docker;
    let seen = Seen::of(docker, &it);
    let (definition, command) = (&seen.definition, seen.command());
    let config = json!({
        "Domainname": "", "User": "", "AttachStdin": false, "AttachStdout": false, "AttachStderr": false, "Tty": false,
        "OpenStdin": false, "StdinOnce": false, "Cmd": null, "Entrypoint": null, "Volumes": null, "WorkingDir": "", "OnBuild": null, "Labels": {},
    });
    let mut host_config = json!({
        "Binds": null, "LogConfig": {"Type": "json-file", "Config": {}}, "PortBindings": {}, "RestartPolicy": {"Name": "no", "MaximumRetryCount": 0},
        "AutoRemove": false, "VolumesFrom": null, "CapAdd": null, "CapDrop": null, "CgroupnsMode": "private", "ExtraHosts": null, "IpcMode": "private",
        "Links": null, "PidMode": "", "UTSMode": "", "Privileged": false, "PublishAllPorts": false, "ReadonlyRootfs": false, "ShmSize": 64 << 20,
        "Runtime": "sortie", "Isolation": "", "CpuShares": 0, "Memory": 0, "NanoCpus": 0, "CpuPeriod": 0, "CpuQuota": 0, "CpusetCpus": "",
        "MemoryReservation": 0, "MemorySwap": 0, "MemorySwappiness": null, "PidsLimit": null, "Ulimits": null,
    });
    (
        host_config["CpuRealtimePeriod"],
        host_config["CpuRealtimeRuntime"],
    ) = (0.into(), 0.into());
    definition
        .config
        .get("Runtime")
        .inspect(|&it| host_config["Runtime"] = it.clone());
    let mut shown = json!({ "Id": it.id, "Name": format!("/{}", definition.name), "Created": http::time(Some(definition.created)),
        "Path": command.first(), "Args": command.get(1..), "State": seen.state(), "Image": definition.image,
        "ResolvConfPath": "", "HostnamePath": "", "HostsPath": "", "LogPath": "", "RestartCount": seen.state.progress.restarts,
        "Driver": "overlay2", "GraphDriver": {"Name": "overlay2", "Data": {}}, "Platform": "linux", "MountLabel": "", "ProcessLabel": "", "AppArmorProfile": "",
        "ExecIDs": Some(docker.execs.unfinished(&it.id)).filter(|ids| !ids.is_empty()), "Mounts": seen.mounts(),
        "Config": over(config, &definition.config), "HostConfig": over(host_config, &definition.host_config), "NetworkSettings": seen.network_settings(docker),
    });
    if call.flag("size") {
        docker.add_sizes(&it, &mut shown).await?;
    }
    Ok(http::json(&shown))
}

impl Docker {
    pub(super) async fn add_sizes(&self, it: &Container, shown: &mut Value) -> Result<()> {
        let written = self.written_bytes(it).await?;
        let image = self
            .images
            .describe(&it.definition().image.to_string())
            .map_or(0, |it| it.size_bytes);
        (shown["SizeRw"], shown["SizeRootFs"]) = (written.into(), (image + written).into());
        Ok(())
    }
}
