//! Writes images as one archive, which is both an OCI layout and what `docker save` gives.

use std::{
    collections::{HashMap, HashSet},
    io::{BufWriter, Read, Seek, Write},
    path::Path,
};

use serde_json::{Value, json};

use super::{
    Reference,
    content::{Content, StoredLayer},
    layout::{Layout, Record, Scratch},
    reference::Version,
};
use crate::files::{
    archive::{Attributes, Entry, Kind, Packer},
    digest::Digest,
    error::{Context, Result},
    job::Job,
    progress::Action,
    reserve::Guarded,
};

const MEDIA: &str = "application/vnd.oci.image";

#[derive(Clone, Copy)]
struct Blob {
    digest: Digest,
    size: u64,
}

impl Blob {
    fn path(self) -> String {
        format!("blobs/sha256/{}", self.digest.hex())
    }

    fn descriptor(self, kind: &str) -> Value {
        json!({"mediaType": format!("{MEDIA}.{kind}"), "digest": self.digest, "size": self.size})
    }
}

struct Archive<'a, W: Write> {
    packer: Packer<W>,
    written: HashSet<Digest>,
    /// By their digests.
    layers: HashMap<Digest, Blob>,
    layout: &'a Layout,
    scratch: &'a Scratch,
    job: &'a Job,
}

pub fn save(
    images: Vec<(Option<Reference>, Digest, Record)>,
    output: impl Write,
    layout: &Layout,
    scratch: &Scratch,
    job: &Job,
) -> Result<()> {
    let mut archive = Archive {
        packer: Packer::new(BufWriter::with_capacity(128 << 10, output)),
        written: HashSet::new(),
        layers: HashMap::new(),
        layout,
        scratch,
        job,
    };
    archive.document("oci-layout", &json!({"imageLayoutVersion": "1.0.0"}))?;
    let entries = images
        .into_iter()
        .map(|(name, id, record)| archive.image(name, id, record));
    let (index, list): (Vec<_>, Vec<_>) = entries.collect::<Result<_>>()?;
    let kind = format!("{MEDIA}.index.v1+json");
    archive.document(
        "index.json",
        &json!({"schemaVersion": 2, "mediaType": kind, "manifests": index}),
    )?;
    archive.document("manifest.json", &list.into())?;
    archive
        .packer
        .finish()
        .cannot("write", "the archive")
        .map(drop)
}

impl<W: Write> Archive<'_, W> {
    /// Gives its entries in OCI's index and in Docker's list.
    fn image(
        &mut self,
        name: Option<Reference>,
        id: Digest,
        record: Record,
    ) -> Result<(Value, Value)> {
        let content = Content::of(&record, self.layout, self.scratch, self.job)?;
        let layers = content.layers.iter().map(|layer| self.layer(*layer));
        let layers = layers.collect::<Result<Vec<_>>>()?;
        let configuration = self.text(&content.configuration())?;
        if configuration.digest != id {
            // So that a load knows it again. Without that, it only becomes a second image.
            let record = Record {
                saved_as: Some(configuration.digest),
                ..record
            };
            let _ = self.scratch.publish(&self.layout.record(id), &record);
        }
        let manifest = self.text(&json!({
            "schemaVersion": 2, "mediaType": format!("{MEDIA}.manifest.v1+json"),
            "config": configuration.descriptor("config.v1+json"),
            "layers": Vec::from_iter(layers.iter().map(|layer| layer.descriptor("layer.v1.tar"))),
        }).to_string())?;
        let tag = name.filter(|name| matches!(name.version, Version::Tag(_)));
        let tag = tag.as_ref().map(Reference::to_string);
        let mut in_index = manifest.descriptor("manifest.v1+json");
        if let Some(tag) = &tag {
            in_index["annotations"] =
                json!({"io.containerd.image.name": tag, "org.opencontainers.image.ref.name": tag});
        }
        let in_list = json!({
            "Config": configuration.path(), "RepoTags": Vec::from_iter(tag),
            "Layers": Vec::from_iter(layers.iter().map(|layer| layer.path())),
        });
        Ok((in_index, in_list))
    }

    /// Its size comes before it in the archive, so it goes through a file first.
    fn layer(
        &mut self,
        StoredLayer {
            chain_id, diff_id, ..
        }: StoredLayer,
    ) -> Result<Blob> {
        if let Some(known) = self.layers.get(&diff_id) {
            return Ok(*known);
        }
        let meter = self.job.meter(format!("layer {}", diff_id.short()));
        let place = &self.scratch.path;
        let mut file = tempfile::tempfile_in(place).cannot("write in", place)?;
        self.layout
            .write_archive(chain_id, diff_id, meter.writer(Guarded(&file)))?;
        let size = file.stream_position().cannot("read in", place)?;
        file.rewind().cannot("read in", place)?;
        meter.begin(Action::Copying, Some(size));
        let blob = self.blob(
            Blob {
                digest: diff_id,
                size,
            },
            meter.reader(file),
        )?;
        meter.begin(Action::Done, None);
        self.layers.insert(diff_id, blob);
        Ok(blob)
    }

    fn text(&mut self, text: &str) -> Result<Blob> {
        let digest = Digest::of(text);
        let size = text.len() as u64;
        self.blob(Blob { digest, size }, text.as_bytes())
    }

    fn blob(&mut self, blob: Blob, content: impl Read) -> Result<Blob> {
        if self.written.insert(blob.digest) {
            self.file(&blob.path(), blob.size, content)?;
        }
        Ok(blob)
    }

    fn document(&mut self, name: &str, value: &Value) -> Result<()> {
        let text = value.to_string();
        self.file(name, text.len() as u64, text.as_bytes())
    }

    fn file(&mut self, name: &str, size: u64, content: impl Read) -> Result<()> {
        let entry = Entry {
            path: Path::new(name).into(),
            kind: Kind::File { size },
            attributes: Attributes::with_mode(0o644),
        };
        self.packer.add(&entry, content)
    }
}
