//! What the store knows of its images, in the forms that it is shown in.

use std::{
    collections::{BTreeSet, HashMap},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{
    Name,
    content::Content,
    error::Result,
    layout::{self, Layout, Record},
    lookup, usage,
};
use crate::spec::{Digest, Id, Timestamp};

/// What a listing shows in place of the name of an untagged image.
const NO_NAME: &str = "<none>";

/// All of an image that its id stands for.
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

impl Description {
    pub(super) fn of(layout: &Layout, id: Digest, record: &Record) -> Self {
        let config = match json!(record.defaults) {
            Value::Object(fields) => fields,
            _ => Map::new(),
        };
        Self {
            id,
            config,
            layers: record.layers.clone(),
            lower: layout.lower(record),
            size_bytes: record.size_bytes,
            created: record.created,
            parent: record.parent,
        }
    }
}

/// An image with the names that it has now.
#[derive(Debug)]
pub struct Entry {
    pub description: Description,
    /// In alphabetical order. An untagged image has none.
    pub names: Vec<Name>,
    /// When it came into the store.
    pub added: Timestamp,
    /// Its configuration, without the layers of the store.
    pub content: Content,
}

impl Entry {
    fn new(
        layout: &Layout,
        id: Digest,
        record: &Record,
        mut names: Vec<Name>,
        written: Timestamp,
    ) -> Result<Self> {
        names.retain(Name::is_public);
        names.sort_by(|a, b| a.name.cmp(&b.name));
        names.dedup_by(|a, b| a.name == b.name);
        let added = names.iter().map(|name| name.added).min();
        Ok(Self {
            description: Description::of(layout, id, record),
            added: added.unwrap_or(written),
            names,
            content: Content::described(record)?,
        })
    }

    /// One for each name, or a single one if there is no name.
    pub fn listings(&self, containers: usize) -> Vec<Listing> {
        let untagged = Listing {
            name: NO_NAME.into(),
            id: self.description.id,
            digest: self.description.id,
            layers: self.description.layers.len(),
            size_bytes: self.description.size_bytes,
            added: self.added,
            containers: containers as u64,
        };
        let named = |name: &Name| Listing {
            name: name.name.clone(),
            digest: name.digest,
            added: name.added,
            ..untagged
        };
        match self.names.is_empty() {
            true => vec![untagged],
            false => self.names.iter().map(named).collect(),
        }
    }
}

/// A line of `sortie image ls`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Listing {
    pub name: String,
    pub id: Digest,
    pub digest: Digest,
    pub layers: usize,
    /// Unpacked, shared layers included.
    pub size_bytes: u64,
    pub added: Timestamp,
    /// How many containers use it.
    pub containers: u64,
}

pub fn entry(layout: &Layout, image: &str) -> Result<Entry> {
    let stored = lookup::stored(layout, image)?;
    let mut names = layout.names_of(stored.id)?;
    names.extend(stored.name);
    Entry::new(
        layout,
        stored.id,
        &stored.record,
        names,
        stored.stamp.written,
    )
}

/// Every image, with the holders of its leases.
pub fn catalog(layout: &Layout) -> Result<Vec<(Entry, BTreeSet<Id>)>> {
    let mut names = HashMap::<Digest, Vec<Name>>::new();
    for name in layout.all_names()? {
        if !name.is_draft() {
            names.entry(name.id).or_default().push(name);
        }
    }
    let mut users = usage::users(layout)?;
    let mut catalog = Vec::new();
    for id in layout.ids()? {
        let names = names.remove(&id).unwrap_or_default();
        let users = users.remove(&id).unwrap_or_default();
        let is_kept = !names.is_empty() || !users.is_empty() || layout.is_marked(id)?;
        if is_kept && let Some((record, stamp)) = layout::read(&layout.record(id))? {
            catalog.push((
                Entry::new(layout, id, &record, names, stamp.written)?,
                users,
            ));
        }
    }
    Ok(catalog)
}
