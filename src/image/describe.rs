//! All that the store knows of an image, and the same files under another configuration.

use std::path::PathBuf;

use serde_json::{Map, Value};

use super::{
    Reference,
    layout::{Layout, Name, Record},
    store::stored,
};
use crate::{
    files::{
        digest::Digest,
        error::{Result, failure_of},
        job::Job,
    },
    spec::Timestamp,
};

#[derive(Debug)]
pub struct Description {
    pub id: Digest,
    /// As the `config` of an OCI image.
    pub config: Map<String, Value>,
    /// The ids of its layers in the store, lowest first.
    pub layers: Vec<Digest>,
    /// Their directories, topmost first.
    pub lower: Vec<PathBuf>,
    pub size_bytes: u64,
    pub created: Option<Timestamp>,
    /// The image of the container that it was committed from.
    pub parent: Option<Digest>,
}

pub fn describe(layout: &Layout, image: &str) -> Result<Description> {
    let (_, name, record) = stored(layout, image)?;
    let config = serde_json::to_value(&record.defaults)
        .and_then(serde_json::from_value)
        .map_err(failure_of)?;
    Ok(Description {
        id: name.id,
        config,
        lower: layout.lower(&record),
        layers: record.layers,
        size_bytes: record.size_bytes,
        created: record.created,
        parent: record.parent,
    })
}

pub fn reconfigure(
    image: &Reference,
    config: Map<String, Value>,
    parent: Option<Digest>,
    name: impl FnOnce(Digest) -> Reference,
    layout: &Layout,
    job: &Job,
) -> Result<Digest> {
    let (addition, config, now) = (layout.begin(job)?, Value::from(config), Timestamp::now());
    let (_, before, record) = stored(layout, &image.to_string())?;
    let id = Digest::of(format!("{} {now} {config}", before.id));
    let record = Record {
        defaults: serde_json::from_value(config).map_err(failure_of)?,
        created: Some(now),
        parent,
        saved_as: None,
        ..record
    };
    addition.scratch.publish(&layout.record(id), &record)?;
    let name = name(id);
    layout
        .give_name(&addition.scratch, &name, &Name::new(&name, id, id))
        .map(|()| id)
}
