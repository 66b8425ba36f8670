//! A container as Docker shows it.

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use ipnet::{Ipv4Net, Ipv6Net};
use serde_json::{Value, json};

use crate::{
    api::docker::{
        Result,
        details::Details,
        error::start_error,
        http::{self, Call, Object},
        networks::endpoint_id,
    },
    journal::Directory,
    network,
    rootfs::NAME_FILES,
    service::{
        Service,
        networks::{attachments, predefined_id},
        workload::{Phase, Probes, Snapshot, Workload},
    },
    spec::{Endpoint, Mac, MountFrom, Network, Status},
};

pub fn address_in(subnet: Ipv6Net, status: &Status) -> Option<Ipv6Addr> {
    let addresses = status.addresses.iter();
    let mut addresses = addresses.filter_map(|text| text.split('/').next()?.parse().ok());
    addresses.find(|address: &Ipv6Addr| subnet.contains(address))
}

/// Lays `given` over `defaults`, and does the same for the objects that both have.
fn over(mut defaults: Value, given: &Object) -> Value {
    for (name, value) in given {
        // A client may spell a name in any case, and reads it back as Docker spells it.
        let mut known = defaults.as_object().into_iter().flat_map(Object::keys);
        let name = known
            .find(|key| key.eq_ignore_ascii_case(name))
            .unwrap_or(name)
            .clone();
        match (&mut defaults[name], value) {
            (Value::Object(below), Value::Object(above)) => {
                let is_set = |(_, value): &(String, Value)| !value.is_null() && value != "";
                below.extend(above.clone().into_iter().filter(is_set));
            }
            (below, above) => *below = above.clone(),
        }
    }
    defaults
}

pub fn state_word(container: &Snapshot) -> &'static str {
    let progress = &container.state.progress;
    match progress.phase {
        Phase::Running if container.is_paused() => "paused",
        Phase::Running => "running",
        _ if progress.is_removing => "removing",
        Phase::Created => "created",
        Phase::Restarting => "restarting",
        Phase::Exited => "exited",
    }
}

pub fn command(container: &Snapshot) -> Vec<&str> {
    let spec = &container.definition.spec;
    let words = spec.entrypoint.iter().flatten().chain(&spec.command);
    words.map(String::as_str).collect()
}

/// By `PORT/PROTOCOL`: where it is published, or null.
pub fn ports(container: &Snapshot) -> Object {
    let Some(status) = container.status() else {
        return Object::new();
    };
    let exposed = container.definition.exposed_ports.iter();
    let mut ports: Object = exposed.map(|port| (port.clone(), Value::Null)).collect();
    for mapping in &status.published {
        let first = mapping.host_ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        let is_on_both = mapping.host_ip.is_none() && mapping.is_on_ipv6() && network::has_ipv6();
        let addresses = [first]
            .into_iter()
            .chain(is_on_both.then_some(Ipv6Addr::UNSPECIFIED.into()));
        let new = addresses
            .map(|address| json!({"HostIp": address, "HostPort": mapping.host_port.to_string()}));
        let port = format!("{}/{}", mapping.container_port, mapping.protocol);
        match ports.entry(port).or_insert(Value::Null) {
            Value::Array(places) => places.extend(new),
            none => *none = new.collect(),
        }
    }
    ports
}

pub fn mounts(service: &Service, container: &Snapshot, details: &Details) -> Value {
    let mounts = container.definition.spec.mounts.iter();
    let shown = mounts
        .filter(|mount| mount.from != MountFrom::Parent)
        .map(|mount| {
            let mut shown = json!({
                "Type": "bind",
                "Source": mount.source,
                "Destination": mount.target,
                "Mode": details.mount_modes.get(&mount.target).map_or("", String::as_str),
                "RW": !mount.read_only,
                "Propagation": mount.propagation.map_or(json!("rprivate"), |kind| json!(kind)),
            });
            if let Some((name, _)) = mount.volume() {
                shown["Type"] = "volume".into();
                shown["Source"] = json!(service.volumes.data(&name));
                shown["Name"] = json!(name);
                shown["Driver"] = "local".into();
                shown["Propagation"] = "".into();
            }
            shown
        });
    shown.collect()
}

fn blank_endpoint(network_id: &str) -> Value {
    json!({
        "IPAMConfig": null, "Links": null, "Aliases": null, "DriverOpts": null, "DNSNames": null,
        "MacAddress": "", "NetworkID": network_id, "EndpointID": "",
        "Gateway": "", "IPAddress": "", "IPPrefixLen": 0,
        "IPv6Gateway": "", "GlobalIPv6Address": "", "GlobalIPv6PrefixLen": 0,
    })
}

/// By the name of the network. `created` has at least those that the container is on.
pub fn networks(container: &Snapshot, created: &[network::Definition]) -> Object {
    let definition = &container.definition;
    if let network @ (Network::None | Network::Host) = &definition.spec.network {
        let name = network.to_string();
        return Object::from_iter([(name.clone(), blank_endpoint(&predefined_id(&name)))]);
    }
    let endpoints = definition
        .spec
        .endpoints()
        .into_iter()
        .zip(definition.endpoints());
    let shown = endpoints.map(|(own, named)| {
        let network = created.iter().find(|network| network.name == own.network);
        (
            own.network.to_string(),
            endpoint(container, &own, &named.aliases, network),
        )
    });
    shown.collect()
}

/// `network` is missing for the default bridge.
fn endpoint(
    container: &Snapshot,
    own: &Endpoint,
    all_names: &[String],
    network: Option<&network::Definition>,
) -> Value {
    let id = network.map_or_else(
        || predefined_id(own.network.as_str()),
        |made| made.id.clone(),
    );
    let mut shown = blank_endpoint(&id);
    let links = Vec::from_iter(
        own.links
            .iter()
            .map(|(alias, name)| format!("{name}:{alias}")),
    );
    for (field, list) in [
        ("Aliases", &own.aliases[..]),
        ("DNSNames", all_names),
        ("Links", &links),
    ] {
        shown[field] = json!(Some(list).filter(|list| !list.is_empty()));
    }
    if let Some(address) = own.address {
        shown["IPAMConfig"]["IPv4Address"] = json!(address);
    }
    if let Some(address) = own.address6 {
        shown["IPAMConfig"]["IPv6Address"] = json!(address);
    }
    if !own.link_local.is_empty() {
        shown["IPAMConfig"]["LinkLocalIPs"] = json!(own.link_local);
    }
    let options = crate::api::docker::translate::driver_options(own);
    shown["DriverOpts"] = json!(Some(options).filter(|options| !options.is_empty()));
    if let Some(mac) = own.mac {
        shown["MacAddress"] = json!(mac);
    }
    let Some(status) = container.status() else {
        return shown;
    };
    if let Some(place) = attachments(status).find(|place| place.network == own.network) {
        let subnet = Ipv4Net::new(place.address, place.prefix_length);
        let default_gateway = || subnet.map_or(place.address, network::first_host);
        shown["IPAddress"] = json!(place.address);
        shown["IPPrefixLen"] = json!(place.prefix_length);
        shown["Gateway"] = json!(network.map_or_else(default_gateway, |made| made.gateway));
        shown["MacAddress"] = json!(own.mac.unwrap_or(Mac::of(place.address)));
        shown["EndpointID"] = endpoint_id(&container.definition.id, &own.network).into();
    }
    if let Some(ipv6) = network.and_then(|made| made.options.ipv6) {
        shown["GlobalIPv6Address"] = json!(address_in(ipv6.subnet, status));
        shown["GlobalIPv6PrefixLen"] = json!(ipv6.subnet.prefix_len());
        shown["IPv6Gateway"] = json!(ipv6.gateway());
    }
    shown
}

fn health(probes: &Probes) -> Value {
    let log = probes.latest.iter().map(|probe| {
        json!({
            "Start": http::time(Some(probe.began)),
            "End": http::time(Some(probe.ended)),
            "ExitCode": probe.exit_code,
            "Output": probe.output,
        })
    });
    json!({"Status": probes.state, "FailingStreak": probes.failures, "Log": Vec::from_iter(log)})
}

fn state(container: &Snapshot) -> Value {
    let progress = &container.state.progress;
    let spec = &container.definition.spec;
    let error = (progress.error.as_ref()).map(|failure| start_error(failure, spec));
    let mut state = json!({
        "Status": state_word(container),
        "Running": progress.is_running(),
        "Paused": container.is_paused(),
        "Restarting": progress.phase == Phase::Restarting,
        "OOMKilled": progress.oom_killed,
        "Dead": false,
        "Pid": container.status().and_then(|status| status.pid).unwrap_or(0),
        "ExitCode": progress.exit_code,
        "Error": error.unwrap_or_default(),
        "StartedAt": http::time(progress.started),
        "FinishedAt": http::time(progress.finished),
    });
    if let Some(probes) = &container.state.probes {
        state["Health"] = health(probes);
    }
    state
}

async fn network_settings(service: &Service, container: &Snapshot) -> Value {
    let created = service
        .created_networks_of(&container.definition.spec)
        .await;
    let networks = networks(container, &created);
    let pid = container.status().and_then(|status| status.pid);
    let mut settings = json!({
        "Bridge": "",
        "SandboxID": "",
        "SandboxKey": pid.map(|pid| format!("/proc/{pid}/ns/net")).unwrap_or_default(),
        "Ports": ports(container),
        "HairpinMode": false,
    });
    let on_bridge = networks
        .get(Network::BRIDGE)
        .cloned()
        .unwrap_or_else(|| blank_endpoint(""));
    for field in [
        "EndpointID",
        "Gateway",
        "IPAddress",
        "IPPrefixLen",
        "MacAddress",
    ] {
        settings[field] = on_bridge[field].clone();
    }
    settings["Networks"] = networks.into();
    settings
}

/// The paths on the host of the [`NAME_FILES`] of its latest start. Each is empty if it has no such file.
async fn name_files(service: &Service, container: &Workload) -> [String; 3] {
    let attempt = container.latest_attempt();
    let find = move |directory: &Directory| {
        let paths = NAME_FILES.map(|name| directory.container(&attempt).join(name));
        paths.map(|path| match path.exists() {
            true => path.display().to_string(),
            false => String::new(),
        })
    };
    service.on_disk(find).await
}

fn config(details: &Details) -> Value {
    let defaults = json!({
        "Domainname": "", "User": "", "WorkingDir": "", "Labels": {},
        "AttachStdin": false, "AttachStdout": false, "AttachStderr": false,
        "Tty": false, "OpenStdin": false, "StdinOnce": false,
        "Cmd": null, "Entrypoint": null, "Volumes": null, "OnBuild": null,
    });
    over(defaults, &details.config)
}

fn host_config(details: &Details) -> Value {
    let defaults = json!({
        "LogConfig": {"Type": "json-file", "Config": {}},
        "RestartPolicy": {"Name": "no", "MaximumRetryCount": 0},
        "Runtime": details.config.get("Runtime").unwrap_or(&"sortie".into()),
        "Binds": null, "VolumesFrom": null, "CapAdd": null, "CapDrop": null,
        "PortBindings": {}, "ExtraHosts": null, "Links": null, "PublishAllPorts": false,
        "CgroupnsMode": "private", "IpcMode": "private", "PidMode": "", "UTSMode": "",
        "CgroupParent": "", "UsernsMode": "", "SecurityOpt": null, "Devices": [], "DeviceRequests": null,
        "AutoRemove": false, "Privileged": false, "ReadonlyRootfs": false, "Isolation": "",
    });
    let limits = json!({
        "CpuShares": 0, "NanoCpus": 0, "CpuPeriod": 0, "CpuQuota": 0, "CpusetCpus": "",
        "CpuRealtimePeriod": 0, "CpuRealtimeRuntime": 0,
        "Memory": 0, "MemoryReservation": 0, "MemorySwap": 0, "MemorySwappiness": null,
        "ShmSize": 64 << 20, "PidsLimit": null, "Ulimits": null,
    });
    let defaults = over(defaults, limits.as_object().unwrap_or(&Object::new()));
    over(defaults, &details.host_config)
}

pub async fn inspect(call: Call, workload: Arc<Workload>) -> Result {
    let service = &call.service;
    let container = workload.snapshot();
    let definition = &container.definition;
    let details = Details::of(definition);
    let command = command(&container);
    let network_settings = network_settings(service, &container).await;
    let execs = service.execs.unfinished(&definition.id);
    let [hosts, hostname, resolver] = name_files(service, &workload).await;
    let mut shown = json!({
        "Id": definition.id,
        "Name": format!("/{}", definition.name),
        "Created": http::time(Some(definition.created)),
        "Path": command.first().unwrap_or(&""),
        "Args": command.get(1..).unwrap_or_default(),
        "State": state(&container),
        "Image": definition.image.map(String::from).unwrap_or_default(),
        "RestartCount": container.state.progress.restarts,
        "ExecIDs": Some(execs).filter(|ids| !ids.is_empty()),
        "Mounts": mounts(service, &container, &details),
        "Config": config(&details),
        "HostConfig": host_config(&details),
        "NetworkSettings": network_settings,
        "Driver": "overlay2", "GraphDriver": {"Name": "overlay2", "Data": {}}, "Platform": "linux",
        "HostsPath": hosts, "HostnamePath": hostname, "ResolvConfPath": resolver, "LogPath": "",
        "MountLabel": "", "ProcessLabel": "", "AppArmorProfile": "",
    });
    if call.flag("size") {
        add_sizes(service, &workload, &mut shown).await;
    }
    Ok(http::json(&shown))
}

pub async fn add_sizes(service: &Service, container: &Workload, shown: &mut Value) {
    let written = service.written_bytes(container).await;
    let image = match container.definition().attempt_spec().image {
        Some(image) => service.images.describe(&image).await.ok(),
        None => None,
    };
    shown["SizeRw"] = written.into();
    shown["SizeRootFs"] = (image.map_or(0, |image| image.size_bytes) + written).into();
}
