//! An image in the JSON of Docker's list and of its `inspect`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{familiar, repository};
use crate::{
    api::docker::http,
    image::{Change, Entry},
    spec::{Platform, Timestamp},
};

fn tags(image: &Entry) -> Vec<&str> {
    let names = image.names.iter().map(|name| familiar(&name.name));
    names.filter(|name| !name.contains('@')).collect()
}

fn digests(image: &Entry) -> Vec<String> {
    let pulled = image.names.iter().filter(|name| name.digest != name.id);
    let mut digests: Vec<_> = pulled
        .map(|name| format!("{}@{}", repository(familiar(&name.name)), name.digest))
        .collect();
    digests.dedup();
    digests
}

fn parent(image: &Entry) -> String {
    image
        .description
        .parent
        .map(String::from)
        .unwrap_or_default()
}

pub fn created(image: &Entry) -> Timestamp {
    image.description.created.unwrap_or(image.added)
}

pub fn labels(image: &Entry) -> BTreeMap<String, String> {
    let labels = image.description.config.get("Labels").cloned();
    serde_json::from_value(labels.unwrap_or_default()).unwrap_or_default()
}

pub fn summary(image: &Entry, containers: usize) -> Value {
    json!({
        "Id": image.description.id,
        "ParentId": parent(image),
        "RepoTags": tags(image),
        "RepoDigests": digests(image),
        "Created": http::unix(created(image)).as_secs(),
        "Size": image.description.size_bytes,
        "VirtualSize": image.description.size_bytes,
        "SharedSize": -1,
        "Labels": labels(image),
        "Containers": containers,
    })
}

/// Only the newest entry is an image of the store.
pub fn history(image: &Entry, changes: Vec<Change>) -> Value {
    let entries = changes.into_iter().enumerate().map(|(index, change)| {
        json!({
            "Id": if index == 0 { json!(image.description.id) } else { json!("<missing>") },
            "Tags": (index == 0).then(|| tags(image)),
            "Created": http::unix(change.created.unwrap_or(created(image))).as_secs(),
            "CreatedBy": change.created_by, "Comment": change.comment, "Size": change.size_bytes,
        })
    });
    entries.collect()
}

pub fn details(image: &Entry) -> Value {
    // An earlier release has kept only its own ids of the layers.
    let layers = Some(image.content.stated_layers()).filter(|stated| !stated.is_empty());
    let last_tagged = image.names.iter().map(|name| name.added).max();
    json!({
        "Id": image.description.id,
        "RepoTags": tags(image),
        "RepoDigests": digests(image),
        "Parent": parent(image),
        "Comment": image.content.text("comment"), "Author": image.content.text("author"), "DockerVersion": "",
        "Created": http::time(Some(created(image))),
        "Config": image.description.config,
        "Architecture": Platform::HOST.architecture, "Os": "linux",
        "Size": image.description.size_bytes,
        "VirtualSize": image.description.size_bytes,
        "GraphDriver": {"Name": "overlay2", "Data": {}},
        "RootFS": {"Type": "layers", "Layers": layers.as_ref().unwrap_or(&image.description.layers)},
        "Metadata": {"LastTagTime": http::time(last_tagged)},
    })
}
