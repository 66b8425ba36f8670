//! Docker's events, which are the service's [notices](crate::service::notices).

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    Error, Result,
    http::{self, Call, Filters, Gone},
};
use crate::{
    service::notices::{Notice, Topic},
    spec::{Span, Timestamp},
};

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

/// `None` if the filters leave it out.
fn render(notice: &Notice, filters: &Filters) -> Option<Value> {
    let kind = match notice.topic {
        Topic::Container => "container",
        Topic::Image => "image",
        Topic::Volume => "volume",
        Topic::Network => "network",
    };
    let mut attributes = BTreeMap::new();
    if let Some(container) = &notice.container {
        attributes = container.labels.clone();
        attributes.insert("name".into(), container.name.to_string());
        attributes.insert(
            "image".into(),
            container.spec.image.clone().unwrap_or_default(),
        );
    }
    for (name, value) in &notice.attributes {
        attributes.insert(name.to_string(), value.clone());
    }
    let attribute = |name| attributes.get(name).map_or("", String::as_str);
    let is_named = |filter| {
        filters.any(filter, |wanted| {
            kind == filter && (notice.id.starts_with(wanted) || attribute("name") == wanted)
        })
    };
    let image = attribute(if notice.topic == Topic::Image {
        "name"
    } else {
        "image"
    });
    let is_wanted = filters.is("type", kind)
        && filters.any("event", |wanted| {
            notice.action == wanted || notice.action.split(':').next() == Some(wanted)
        })
        && filters.any("image", |wanted| {
            let tag = image.strip_prefix(wanted);
            notice.id == wanted || tag.is_some_and(|tag| tag.is_empty() || tag.starts_with(':'))
        })
        && ["container", "network", "volume", "daemon"]
            .into_iter()
            .all(is_named)
        && filters.is("scope", "local")
        && filters.labels(&attributes);
    let time = http::unix(notice.time);
    let mut event = is_wanted.then(|| {
        json!({
            "Type": kind,
            "Action": notice.action,
            "Actor": {"ID": notice.id, "Attributes": attributes},
            "scope": "local",
            "time": time.as_secs(),
            "timeNano": time.as_nanos() as u64,
        })
    })?;
    if matches!(notice.topic, Topic::Container | Topic::Image) {
        event["status"] = json!(notice.action);
        event["id"] = json!(notice.id);
        event["from"] = json!(image);
    }
    Some(event)
}

pub fn follow(call: Call) -> Result {
    let filters = call.filters(&FILTERS)?;
    let since = call.moment("since")?;
    let until = call.moment("until")?;
    let mut notices = call
        .service
        .notices
        .subscribe(since.is_some() || until.is_some());
    Ok(http::json_stream(async move |output| {
        let left = || until.map_or(Span::MAX, |until| until.since(Timestamp::now()));
        while let Ok(notice) = timeout(left(), tokio::task::unconstrained(notices.next())).await {
            let Some(notice) = notice else {
                let message = "the reader of the events has fallen too far behind";
                output.fail(true, Error::internal(message)).await;
                break;
            };
            if until.is_some_and(|until| notice.time > until) {
                break;
            }
            if let Some(event) = render(&notice, &filters).filter(|_| Some(notice.time) >= since) {
                output.line(&event).await?;
            }
        }
        Ok::<_, Gone>(())
    }))
}
