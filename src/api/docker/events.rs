//! Docker's events. As in Docker, only the latest are kept, and only in memory.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use serde_json::{Value, json};
use tokio::{sync::watch, time::sleep};

use super::{
    Docker, Result,
    http::{self, Call, Filters, Gone},
    records::Definition,
    registry::Container,
};
use crate::spec::{Span, Timestamp};

/// A client that falls further behind is disconnected.
const KEPT: usize = 4096;
const FILTERS: [&str; 9] = [
    "type",
    "event",
    "container",
    "image",
    "label",
    "network",
    "volume",
    "scope",
    "daemon",
];

struct Event {
    time: Timestamp,
    kind: &'static str,
    action: String,
    id: String,
    /// Has further attributes.
    container: Option<Arc<Definition>>,
    attributes: Vec<(&'static str, String)>,
}

#[derive(Default)]
struct Log {
    latest: VecDeque<Arc<Event>>,
    /// How many came before those.
    dropped: usize,
}

#[derive(Default)]
pub struct Events(watch::Sender<Log>);

impl Events {
    fn push(&self, event: Event) {
        self.0.send_modify(|log| {
            log.latest.push_back(event.into());
            if log.latest.len() > KEPT {
                log.latest.pop_front();
                log.dropped += 1;
            }
        });
    }

    /// For an image, a volume or a network.
    pub fn add(
        &self,
        kind: &'static str,
        action: &str,
        id: impl ToString,
        attributes: Vec<(&'static str, String)>,
    ) {
        self.push(Event {
            time: Timestamp::now(),
            kind,
            action: action.into(),
            id: id.to_string(),
            container: None,
            attributes,
        });
    }
}

impl Docker {
    pub fn announce(&self, it: &Container, action: impl Into<String>) {
        self.announce_with(it, action, Vec::new());
    }

    pub fn announce_with(
        &self,
        it: &Container,
        action: impl Into<String>,
        attributes: Vec<(&'static str, String)>,
    ) {
        let (id, container) = (it.id.to_string(), Some(it.definition()));
        self.events.push(Event {
            time: Timestamp::now(),
            kind: "container",
            action: action.into(),
            id,
            container,
            attributes,
        });
    }
}

impl Event {
    /// `None` if the filters leave it out.
    fn render(&self, filters: &Filters) -> Option<Value> {
        let mut attributes = BTreeMap::new();
        if let Some(it) = &self.container {
            attributes = it.labels.clone();
            attributes.extend([
                ("name".into(), it.name.clone()),
                ("image".into(), it.image_name().into()),
            ]);
        }
        attributes.extend(
            self.attributes
                .iter()
                .map(|(name, value)| (name.to_string(), value.clone())),
        );
        let attribute = |name| attributes.get(name).map_or("", String::as_str);
        let is_named = |kind| {
            filters.any(kind, |wanted| {
                self.kind == kind && (self.id.starts_with(wanted) || attribute("name") == wanted)
            })
        };
        let image = attribute(if self.kind == "image" {
            "name"
        } else {
            "image"
        });
        let wanted = filters.is("type", self.kind)
            && filters.any("event", |wanted| {
                self.action == wanted || self.action.split(':').next() == Some(wanted)
            })
            && filters.any("image", |wanted| {
                self.id == wanted
                    || image
                        .strip_prefix(wanted)
                        .is_some_and(|tag| tag.is_empty() || tag.starts_with(':'))
            })
            && ["container", "network", "volume", "daemon"]
                .into_iter()
                .all(is_named)
            && filters.is("scope", "local")
            && filters.labels(&attributes);
        let time = http::unix(self.time);
        let mut event = wanted.then(|| json!({
            "Type": self.kind, "Action": self.action, "Actor": {"ID": self.id, "Attributes": attributes},
            "scope": "local", "time": time.as_secs(), "timeNano": time.as_nanos() as u64,
        }))?;
        if ["container", "image"].contains(&self.kind) {
            (event["status"], event["id"], event["from"]) =
                (json!(self.action), json!(self.id), json!(image));
        }
        Some(event)
    }
}

pub fn follow(call: Call) -> Result {
    let (filters, since, until) = (
        call.filters(&FILTERS)?,
        call.moment("since")?,
        call.moment("until")?,
    );
    let mut log = call.docker.events.0.subscribe();
    let mut next = log.borrow().dropped;
    if since.is_none() && until.is_none() {
        next += log.borrow().latest.len();
    }
    Ok(http::json_stream(async move |output| {
        loop {
            let event = {
                let log = log.borrow_and_update();
                log.latest
                    .get(next.checked_sub(log.dropped).ok_or(Gone)?)
                    .cloned()
            };
            let Some(event) = event else {
                let left: Duration = until.map_or(Span::MAX, |until| until.since(Timestamp::now()));
                tokio::select! {
                    biased;
                    Ok(()) = log.changed() => continue,
                    () = sleep(left) => return Ok::<_, Gone>(()),
                }
            };
            next += 1;
            if until.is_some_and(|until| event.time > until) {
                return Ok(());
            }
            if let Some(event) = event.render(&filters).filter(|_| Some(event.time) >= since) {
                output.line(&event).await?;
            }
        }
    }))
}
