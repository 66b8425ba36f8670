//! The list of containers, and its filters.

use std::{cmp::Reverse, sync::Arc};

use serde_json::{Value, json};

use super::inspect::{add_sizes, command, mounts, networks, ports, state_word};
use crate::{
    api::docker::{
        Error, Result,
        details::Details,
        http::{self, Call, Filters},
    },
    network,
    service::{
        Service,
        workload::{Phase, Snapshot},
    },
    spec::{PortRange, Timestamp},
};

const FILTERS: [&str; 15] = [
    "ancestor",
    "before",
    "expose",
    "exited",
    "health",
    "id",
    "is-task",
    "isolation",
    "label",
    "name",
    "network",
    "publish",
    "since",
    "status",
    "volume",
];
const STATES: [&str; 7] = [
    "created",
    "restarting",
    "running",
    "removing",
    "paused",
    "exited",
    "dead",
];

fn ago(moment: Option<Timestamp>) -> String {
    let seconds = moment.map_or(0, |it| Timestamp::now().since(it).as_secs());
    match (seconds, seconds / 60, (seconds + 1800) / 3600) {
        (0, ..) => "Less than a second".into(),
        (1, ..) => "1 second".into(),
        (_, 0, _) => format!("{seconds} seconds"),
        (_, 1, _) => "About a minute".into(),
        (_, minutes @ ..60, _) => format!("{minutes} minutes"),
        (.., 1) => "About an hour".into(),
        (.., hours @ ..48) => format!("{hours} hours"),
        (.., hours) => format!("{} days", hours / 24),
    }
}

/// `wanted` is a port or a range, perhaps with a protocol, and `actual` is `PORT/PROTOCOL`.
fn has_port(wanted: &str, actual: &str) -> bool {
    let ((range, protocol), (port, own)) = (
        wanted.split_once('/').unwrap_or((wanted, "tcp")),
        actual.split_once('/').unwrap_or_default(),
    );
    protocol == own
        && range
            .parse()
            .ok()
            .zip(port.parse().ok())
            .is_some_and(|(range, port): (PortRange, _)| range.contains(port))
}

fn health_word(container: &Snapshot) -> String {
    let state = &container.state;
    let probes = state.probes.as_ref().filter(|_| state.is_running());
    probes.map_or("none".into(), |probes| probes.state.to_string())
}

fn sentence(container: &Snapshot) -> String {
    let progress = &container.state.progress;
    let up = ago(progress.started);
    let ended = format!("({}) {} ago", progress.exit_code, ago(progress.finished));
    match (state_word(container), health_word(container).as_str()) {
        ("paused", _) => format!("Up {up} (Paused)"),
        ("running", "none") => format!("Up {up}"),
        ("running", "starting") => format!("Up {up} (health: starting)"),
        ("running", health) => format!("Up {up} ({health})"),
        ("restarting", _) => format!("Restarting {ended}"),
        ("exited", _) => format!("Exited {ended}"),
        ("removing", _) => "Removal In Progress".into(),
        _ => "Created".into(),
    }
}

fn listed_ports(container: &Snapshot) -> Vec<Value> {
    let mut listed = Vec::new();
    for (name, places) in ports(container) {
        let (port, protocol) = name.split_once('/').unwrap_or_default();
        let exposed = json!({"PrivatePort": port.parse::<u16>().ok(), "Type": protocol});
        for place in places.as_array().into_iter().flatten() {
            let mut published = exposed.clone();
            published["IP"] = place["HostIp"].clone();
            let host_port = place["HostPort"]
                .as_str()
                .and_then(|port| port.parse::<u16>().ok());
            published["PublicPort"] = host_port.into();
            listed.push(published);
        }
        listed.extend(places.is_null().then_some(exposed));
    }
    listed
}

fn summary(service: &Service, container: &Snapshot, created: &[network::Definition]) -> Value {
    let definition = &container.definition;
    let details = Details::of(definition);
    let words = command(container)
        .into_iter()
        .map(|word| match word.contains(' ') {
            true => format!("'{word}'"),
            false => word.into(),
        });
    json!({
        "Id": definition.id,
        "Names": [format!("/{}", definition.name)],
        "Image": definition.spec.image.as_deref().unwrap_or_default(),
        "ImageID": definition.image.map(String::from).unwrap_or_default(),
        "Command": Vec::from_iter(words).join(" "),
        "Created": http::unix(definition.created).as_secs(),
        "Ports": listed_ports(container),
        "Labels": definition.labels,
        "State": state_word(container),
        "Status": sentence(container),
        "HostConfig": {"NetworkMode": details.host_config.get("NetworkMode")},
        "NetworkSettings": {"Networks": networks(container, created)},
        "Mounts": mounts(service, container, &details),
    })
}

/// For all filters but those that name another container, an image or a pattern.
fn passes(container: &Snapshot, filters: &Filters, created: &[network::Definition]) -> bool {
    let definition = &container.definition;
    let progress = &container.state.progress;
    let is_on = |wanted: &str| {
        networks(container, created).iter().any(|(name, endpoint)| {
            name == wanted
                || endpoint["NetworkID"]
                    .as_str()
                    .is_some_and(|id| id.starts_with(wanted))
        })
    };
    let has_mount = |wanted: &str| {
        definition.volumes().any(|name| name.as_str() == wanted)
            || (definition.spec.mounts.iter())
                .any(|mount| *mount.target == *wanted || *mount.source == *wanted)
    };
    let publishes = |wanted: &str| {
        let mut mappings = container
            .status()
            .into_iter()
            .flat_map(|status| &status.published);
        mappings.any(|mapping| {
            has_port(
                wanted,
                &format!("{}/{}", mapping.host_port, mapping.protocol),
            )
        })
    };
    filters.labels(&definition.labels)
        && filters.is("status", state_word(container))
        && filters.is("health", &health_word(container))
        && filters.is("is-task", "false")
        && filters.is("isolation", "default")
        && filters.any("id", |wanted| definition.id.as_str().starts_with(wanted))
        && filters.any("exited", |code| {
            progress.phase == Phase::Exited && code.parse() == Ok(progress.exit_code)
        })
        && filters.any("volume", has_mount)
        && filters.any("network", is_on)
        && filters.any("expose", |wanted| {
            definition
                .exposed_ports
                .iter()
                .any(|port| has_port(wanted, port))
        })
        && filters.any("publish", publishes)
}

async fn has_ancestor(service: &Service, container: &Snapshot, ancestors: &[String]) -> bool {
    let Some(own) = container.definition.attempt_spec().image else {
        return false;
    };
    for ancestor in ancestors {
        if let Ok(ancestor) = service.images.describe(ancestor).await
            && let Ok(own) = service.images.describe(&own).await
            && service.images.descends(own.id, ancestor.id).await
        {
            return true;
        }
    }
    false
}

/// What Docker's lists have, the newest first. The results of sortie's own containers are left to
/// their schedulers.
pub fn listed(service: &Service) -> Vec<Snapshot> {
    let mut all = service.snapshots();
    all.retain(|one| one.definition.api_data.is_some() || !one.state.progress.is_over());
    all.sort_by_key(|one| Reverse(one.definition.created));
    all
}

async fn show(
    service: &Arc<Service>,
    containers: Vec<Snapshot>,
    created: &[network::Definition],
    with_sizes: bool,
) -> Vec<Value> {
    let mut shown = Vec::new();
    for container in containers {
        let mut summary = summary(service, &container, created);
        if with_sizes
            && let Ok(Some(workload)) = service.workload(container.definition.id.as_str()).await
        {
            add_sizes(service, &workload, &mut summary).await;
        }
        shown.push(summary);
        // A long list must not hold up the other clients.
        tokio::task::consume_budget().await;
    }
    shown
}

/// For `system df`.
pub async fn summaries(service: &Arc<Service>) -> Result<Vec<Value>> {
    Ok(show(
        service,
        listed(service),
        &service.created_networks().await?,
        true,
    )
    .await)
}

pub async fn list(call: Call) -> Result {
    let service = &call.service;
    let filters = call.filters(&FILTERS)?;
    let states = filters.values("status");
    if let Some(state) = states
        .iter()
        .find(|state| !STATES.contains(&state.as_str()))
    {
        return Err(Error::invalid(format_args!(
            "invalid filter 'status={state}'"
        )));
    }
    let mut bounds = [None; 2];
    for (bound, name) in bounds.iter_mut().zip(["before", "since"]) {
        if let Some(other) = filters
            .values(name)
            .first()
            .map(String::as_str)
            .or(call.text(name))
        {
            *bound = Some(call.container(other).await?.definition().created);
        }
    }
    let [before, since] = bounds;
    let is_named = filters.pattern("name")?;
    let limit = call.parsed::<i64>("limit")?.filter(|limit| *limit > 0);
    let wants_all = call.flag("all") || limit.is_some() || !states.is_empty();
    let ancestors = filters.values("ancestor");
    let created = service.created_networks().await?;
    let mut wanted = Vec::new();
    for container in listed(service) {
        let definition = &container.definition;
        let name = definition.name.as_str();
        if limit.is_none_or(|limit| (wanted.len() as i64) < limit)
            && (wants_all || container.state.is_running())
            && before.is_none_or(|before| definition.created < before)
            && since < Some(definition.created)
            && (is_named(name) || is_named(&format!("/{name}")))
            && passes(&container, &filters, &created)
            && (ancestors.is_empty() || has_ancestor(service, &container, ancestors).await)
        {
            wanted.push(container);
        }
    }
    Ok(http::json(
        &show(service, wanted, &created, call.flag("size"))
            .await
            .into(),
    ))
}
