//! An image as it is the same in every store: its configuration, and the digests of its layers.

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{
    Reference,
    error::{BadImage, Result},
    layout::{Layer, Layout, Record, Scratch},
    manifest::{self, Configuration},
};
use crate::{
    files::job::Job,
    spec::{Digest, Platform, Timestamp},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StoredLayer {
    pub chain_id: Digest,
    pub diff_id: Digest,
    pub size_bytes: u64,
}

impl StoredLayer {
    pub(super) fn new(layer: Layer, diff_id: Digest) -> Self {
        Self {
            chain_id: layer.chain_id,
            diff_id,
            size_bytes: layer.size_bytes,
        }
    }
}

/// An image that is being read or made.
#[derive(Clone, Debug)]
pub struct Content {
    /// Lowest first.
    pub layers: Vec<StoredLayer>,
    /// OCI's configuration. Its `rootfs` follows from the layers.
    pub document: Map<String, Value>,
    /// How it was written when it was read, which decides its id.
    original: Option<String>,
}

/// One entry of an image's history.
#[derive(Debug, Serialize)]
pub struct Change {
    pub created: Option<Timestamp>,
    pub created_by: String,
    pub comment: String,
    /// Of the layer that it has added, if any.
    pub size_bytes: u64,
}

impl Content {
    /// Without a file or a setting.
    pub fn empty() -> Self {
        let platform = [
            ("architecture", Platform::HOST.architecture),
            ("os", "linux"),
        ];
        Self {
            layers: Vec::new(),
            document: Map::from_iter(platform.map(|(field, value)| (field.into(), value.into()))),
            original: None,
        }
    }

    /// An image that an earlier release has stored gets its layers packed anew, and so another id.
    pub(super) fn of(
        record: &Record,
        layout: &Layout,
        scratch: &Scratch,
        job: &Job,
    ) -> Result<Self> {
        let mut content = Self::described(record)?;
        let stated = content.stated_layers();
        for (index, &chain_id) in record.layers.iter().enumerate() {
            let diff_id = layout.diff_id(chain_id, stated.get(index).copied(), scratch, job)?;
            let size_bytes = layout.find_layer(chain_id)?.map_or(0, |it| it.size_bytes);
            content.layers.push(StoredLayer {
                chain_id,
                diff_id,
                size_bytes,
            });
        }
        Ok(content)
    }

    /// All but the layers.
    pub(super) fn described(record: &Record) -> Result<Self> {
        let mut content = Self::empty();
        if let Some(text) = &record.configuration {
            content.document = manifest::parse("configuration", text.as_bytes())?;
            content.original = Some(text.clone());
        } else {
            let mut settings = json!(record.defaults)
                .as_object()
                .cloned()
                .unwrap_or_default();
            settings.retain(|_, value| !value.is_null());
            content.set_settings(settings);
            (content.document).extend(record.created.map(|time| ("created".into(), json!(time))));
        }
        Ok(content)
    }

    /// The digests of the layers, as the configuration has them.
    pub fn stated_layers(&self) -> Vec<Digest> {
        let stated = self.document.get("rootfs").map(|it| it["diff_ids"].clone());
        serde_json::from_value(stated.unwrap_or_default()).unwrap_or_default()
    }

    /// What it says about running it: the `config` of its configuration.
    pub fn settings(&self) -> Map<String, Value> {
        let settings = self.document.get("config").and_then(Value::as_object);
        settings.cloned().unwrap_or_default()
    }

    pub fn set_settings(&mut self, settings: Map<String, Value>) {
        self.document.insert("config".into(), settings.into());
    }

    pub fn text(&self, field: &str) -> &str {
        self.document
            .get(field)
            .and_then(Value::as_str)
            .unwrap_or_default()
    }

    /// With a blank entry for each of so many `layers` that has none.
    fn entries(&self, layers: usize) -> Vec<Value> {
        let entries = self.document.get("history").and_then(Value::as_array);
        let mut entries = entries.cloned().unwrap_or_default();
        let told = entries.iter().filter(|entry| has_layer(entry)).count();
        entries.extend((told..layers).map(|_| json!({})));
        entries
    }

    /// Adds to its history, with the layer that the change has made. Without a `time` the change
    /// has that of the one before.
    pub fn add(&mut self, created_by: &str, layer: Option<StoredLayer>, time: Option<Timestamp>) {
        (self.document).extend(time.map(|time| ("created".into(), json!(time))));
        let mut entry = json!({"created_by": created_by});
        if let Some(created) = self.document.get("created") {
            entry["created"] = created.clone();
        }
        if layer.is_none() {
            entry["empty_layer"] = true.into();
        }
        let mut entries = self.entries(self.layers.len());
        entries.push(entry);
        self.document.insert("history".into(), entries.into());
        self.layers.extend(layer);
    }

    /// Says who has made the last change, and why.
    pub fn sign(&mut self, author: &str, comment: &str) {
        let now = json!(Timestamp::now());
        let mut entries = self.entries(self.layers.len());
        let fields = [
            ("author", author.into()),
            ("comment", comment.into()),
            ("created", now),
        ];
        for (field, value) in fields.into_iter().filter(|(_, value)| value != "") {
            if let Some(last) = entries.last_mut().and_then(Value::as_object_mut) {
                last.insert(field.into(), value.clone());
            }
            self.document.insert(field.into(), value);
        }
        self.document.insert("history".into(), entries.into());
    }

    /// The newest first. `sizes` are those of its layers.
    pub(super) fn history(&self, sizes: &[u64]) -> Vec<Change> {
        let entries = self.entries(sizes.len());
        let mut sizes = sizes.iter().copied();
        let mut changes = Vec::from_iter(entries.iter().map(|entry| {
            let text = |field: &str| entry[field].as_str().unwrap_or_default().to_owned();
            Change {
                created: text("created").parse().ok(),
                created_by: text("created_by"),
                comment: text("comment"),
                size_bytes: has_layer(entry)
                    .then(|| sizes.next())
                    .flatten()
                    .unwrap_or(0),
            }
        }));
        changes.reverse();
        changes
    }

    /// The configuration. While nothing has changed it is the original, byte for byte.
    pub fn configuration(&self) -> String {
        let diff_ids = Vec::from_iter(self.layers.iter().map(|layer| layer.diff_id));
        let mut document = self.document.clone();
        if self.stated_layers() != diff_ids {
            document.insert(
                "rootfs".into(),
                json!({"type": "layers", "diff_ids": diff_ids}),
            );
        }
        let is_same =
            |text: &&String| serde_json::from_str(text).is_ok_and(|it: Map<_, _>| it == document);
        let original = self.original.as_ref().filter(is_same).cloned();
        original.unwrap_or_else(|| Value::from(document).to_string())
    }

    /// Makes it an image of the store, under these names or else untagged. Gives its id.
    pub(super) fn publish(
        &self,
        names: &[Reference],
        parent: Option<Digest>,
        layout: &Layout,
        scratch: &Scratch,
    ) -> Result<Digest> {
        let mut record = Record::new(self.configuration().into_bytes(), &self.layers)?;
        record.parent = parent;
        let id = layout.add_record(&record, scratch)?;
        if names.is_empty() {
            layout.keep(scratch, None, id, id)?;
        }
        for name in names.iter().filter(|name| !layout.is_name_of(name, id)) {
            layout.keep(scratch, Some(name), id, id)?;
        }
        Ok(id)
    }
}

fn has_layer(entry: &Value) -> bool {
    entry["empty_layer"] != true
}

impl Record {
    pub fn new(configuration: Vec<u8>, layers: &[StoredLayer]) -> Result<Self> {
        if configuration.len() as u64 > manifest::MAX_DOCUMENT.0 {
            return Err(BadImage::LargeDocument("configuration".into()).into());
        }
        let Configuration {
            config, created, ..
        } = Configuration::parse(&configuration)?;
        let invalid = |_| BadImage::InvalidDocument("configuration", "it is not UTF-8".into());
        Ok(Self {
            layers: layers.iter().map(|layer| layer.chain_id).collect(),
            size_bytes: layers.iter().map(|layer| layer.size_bytes).sum(),
            defaults: config.unwrap_or_default(),
            created: created.and_then(|text| text.parse().ok()),
            configuration: Some(String::from_utf8(configuration).map_err(invalid)?),
            ..Self::default()
        })
    }
}

impl Layout {
    /// The record of `id`, if the store can give that image byte for byte.
    pub fn exact_record(&self, id: Digest) -> Option<Record> {
        let (record, _) = super::layout::read::<Record>(&self.record(id)).ok()??;
        let stated = Content::described(&record).ok()?.stated_layers();
        let is_whole = |(chain_id, diff_id): (&Digest, &Digest)| {
            matches!(self.find_layer(*chain_id), Ok(Some(_)))
                && self.has_outline(*chain_id, *diff_id)
        };
        (stated.len() == record.layers.len() && record.layers.iter().zip(&stated).all(is_whole))
            .then_some(record)
    }

    /// For a record with a configuration. Gives its id.
    pub fn add_record(&self, record: &Record, scratch: &Scratch) -> Result<Digest> {
        let id = Digest::of(record.configuration.as_deref().unwrap_or_default());
        if self.exact_record(id).is_none() {
            self.settle(&record.layers, scratch)?;
            scratch.publish(&self.record(id), record)?;
        }
        Ok(id)
    }
}
