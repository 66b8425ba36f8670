//! The list of containers, and its filters.

use std::cmp::Reverse;

use serde_json::{Value, json};

use super::inspect::Seen;
use crate::{
    api::docker::{
        Docker, Error, Result,
        http::{self, Call, Filters},
        records::Phase,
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

impl Seen {
    fn health(&self) -> &str {
        self.state
            .health
            .as_ref()
            .filter(|_| self.state.is_running())
            .map_or("none", |it| it.word())
    }

    fn sentence(&self) -> String {
        let progress = &self.state.progress;
        let (up, code, ended) = (
            ago(progress.started),
            progress.exit_code,
            ago(progress.finished),
        );
        match (self.word(), self.health()) {
            ("paused", _) => format!("Up {up} (Paused)"),
            ("running", "none") => format!("Up {up}"),
            ("running", "starting") => format!("Up {up} (health: starting)"),
            ("running", health) => format!("Up {up} ({health})"),
            ("restarting", _) => format!("Restarting ({code}) {ended} ago"),
            ("exited", _) => format!("Exited ({code}) {ended} ago"),
            ("removing", _) => "Removal In Progress".into(),
            _ => "Created".into(),
        }
    }

    fn summary(&self, docker: &Docker) -> Value {
        let (definition, mut ports) = (&self.definition, Vec::new());
        for (name, places) in self.ports() {
            let (port, protocol) = name.split_once('/').unwrap_or_default();
            let number = |text: Option<&str>| text?.parse::<u16>().ok();
            match places.as_array() {
                None => ports.push(json!({"PrivatePort": number(Some(port)), "Type": protocol})),
                Some(places) => ports.extend(places.iter().map(|it| json!({"IP": it["HostIp"], "PrivatePort": number(Some(port)), "PublicPort": number(it["HostPort"].as_str()), "Type": protocol}))),
            }
        }
        let quoted = self.command().into_iter().map(|word| {
            if word.contains(' ') {
                format!("'{word}'")
            } else {
                word.into()
            }
        });
        json!({
            "Id": definition.id, "Names": [format!("/{}", definition.name)], "Image": definition.image_name(), "ImageID": definition.image,
            "Command": Vec::from_iter(quoted).join(" "), "Created": http::unix(definition.created).as_secs(), "Ports": ports, "Labels": definition.labels,
            "State": self.word(), "Status": self.sentence(), "HostConfig": {"NetworkMode": definition.host_config.get("NetworkMode")},
            "NetworkSettings": {"Networks": self.networks(docker)}, "Mounts": self.mounts(),
        })
    }

    fn passes(&self, docker: &Docker, filters: &Filters) -> bool {
        let (definition, progress) = (&self.definition, &self.state.progress);
        let is_on = |wanted: &str| {
            self.networks(docker).iter().any(|(name, it)| {
                name == wanted
                    || it["NetworkID"]
                        .as_str()
                        .is_some_and(|id| id.starts_with(wanted))
            })
        };
        let mut published = self
            .status
            .iter()
            .flat_map(|it| &it.published)
            .map(|it| format!("{}/{}", it.host_port, it.protocol));
        filters.labels(&definition.labels)
            && filters.is("status", self.word())
            && filters.is("health", self.health())
            && filters.is("is-task", "false")
            && filters.is("isolation", "default")
            && filters.any("id", |wanted| definition.id.as_str().starts_with(wanted))
            && filters.any("exited", |code| {
                progress.phase == Phase::Exited && code.parse() == Ok(progress.exit_code)
            })
            && filters.any("volume", |wanted| {
                definition.mounts.iter().any(|it| {
                    it.volume.as_deref() == Some(wanted)
                        || *it.target == *wanted
                        || *it.source == *wanted
                })
            })
            && filters.any("network", is_on)
            && filters.any("expose", |wanted| {
                self.exposed().any(|port| has_port(wanted, &port))
            })
            && (filters.values("publish").is_empty()
                || published.any(|port| filters.any("publish", |wanted| has_port(wanted, &port))))
            && filters.any("ancestor", |image| {
                docker
                    .images
                    .describe(image)
                    .is_ok_and(|it| docker.images.descends(definition.image, it.id))
            })
    }
}

/// The newest first.
async fn select(
    docker: &Docker,
    wanted: impl Fn(&Seen) -> bool,
    most: usize,
    with_sizes: bool,
) -> Result<Vec<Value>> {
    let (mut all, mut shown) = (docker.registry.lock().all(), Vec::new());
    all.sort_by_cached_key(|it| Reverse(it.definition().created));
    for (it, seen) in all
        .iter()
        .map(|it| (it, Seen::of(docker, it)))
        .filter(|(_, seen)| wanted(seen))
        .take(most)
        .collect::<Vec<_>>()
    {
        let mut summary = seen.summary(docker);
        if with_sizes {
            docker.add_sizes(it, &mut summary).await?;
        }
        shown.push(summary);
        // A long list must not hold up the other clients.
        tokio::task::consume_budget().await;
    }
    Ok(shown)
}

pub async fn summaries(docker: &Docker) -> Result<Vec<Value>> {
    select(docker, |_| true, usize::MAX, true).await
}

pub async fn list(call: Call) -> Result {
    let (docker, filters) = (&*call.docker, call.filters(&FILTERS)?);
    if let Some(state) = filters
        .values("status")
        .iter()
        .find(|it| !STATES.contains(&it.as_str()))
    {
        return Err(Error::invalid(format_args!(
            "invalid filter 'status={state}'"
        )));
    }
    let created = |name| {
        let other = filters
            .values(name)
            .first()
            .map(String::as_str)
            .or(call.text(name));
        other
            .map(|it| {
                docker
                    .registry
                    .lock()
                    .find(it)
                    .map(|it| it.definition().created)
            })
            .transpose()
    };
    let (before, since, is_named) = (
        created("before")?,
        created("since")?,
        filters.pattern("name")?,
    );
    let most = call
        .parsed::<i64>("limit")?
        .and_then(|it| usize::try_from(it).ok())
        .filter(|it| *it > 0);
    let all = call.flag("all") || most.is_some() || !filters.values("status").is_empty();
    let wanted = |seen: &Seen| {
        let (name, created) = (&seen.definition.name, seen.definition.created);
        (all || seen.state.is_running())
            && before.is_none_or(|it| created < it)
            && since.is_none_or(|it| created > it)
            && (is_named(name) || is_named(&format!("/{name}")))
            && seen.passes(docker, &filters)
    };
    Ok(http::json(
        &select(
            docker,
            wanted,
            most.unwrap_or(usize::MAX),
            call.flag("size"),
        )
        .await?
        .into(),
    ))
}
