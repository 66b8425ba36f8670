//! Pushes one image. A layer that the registry has, also in another repository, is not sent.

use std::{
    fs::{self, File},
    io::Write,
};

use flate2::{Compression, write::GzEncoder};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use ureq::http::{Method, StatusCode, Uri};

use super::{
    Reference, Settings,
    content::{Content, StoredLayer},
    error::Result,
    layout::{self, Layout, Scratch},
    lookup::stored,
    registry::Registry,
};
use crate::files::{
    digest::{Digest, Hashing},
    error::{Context, failure},
    http::{Body, HttpError, Request, Retry, url},
    job::{Job, Meter},
    progress::Action,
    reserve::Guarded,
};

/// Docker's own types, since a reader of OCI's drops the health check.
pub const MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
const CONFIGURATION: &str = "application/vnd.docker.container.image.v1+json";
const LAYER: &str = "application/vnd.docker.image.rootfs.diff.tar.gzip";
/// A larger blob goes in parts of this size, and one that fails is sent again by itself.
const CHUNK_BYTES: u64 = 32 << 20;
/// For each layer.
const MAX_NOTED: usize = 16;
const BLOBS: &str = "blobs";

/// A layer with gzip, as some repository has had it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Blob {
    registry: String,
    repository: String,
    diff_id: Digest,
    digest: Digest,
    size: u64,
}

impl Blob {
    pub fn new(place: &Reference, diff_id: Digest, digest: Digest, size: u64) -> Self {
        Self {
            registry: place.registry.clone(),
            repository: place.repository.clone(),
            diff_id,
            digest,
            size,
        }
    }
}

impl Layout {
    fn noted_blobs(&self, chain_id: Digest) -> Vec<Blob> {
        let noted = layout::read(&self.beside(chain_id, BLOBS)).ok().flatten();
        noted.map(|(blobs, _)| blobs).unwrap_or_default()
    }

    /// It is only a hint for a push, so nothing depends on its being written.
    pub(super) fn note_blob(&self, chain_id: Digest, blob: Blob) {
        let mut blobs = self.noted_blobs(chain_id);
        if !blobs.contains(&blob) {
            blobs.insert(0, blob);
            blobs.truncate(MAX_NOTED);
            let _ = fs::write(self.beside(chain_id, BLOBS), json!(blobs).to_string());
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Pushed {
    pub name: String,
    /// Of its manifest.
    pub digest: Digest,
    pub manifest_bytes: u64,
    /// Each by its digest, and whether it had to be sent.
    #[serde(skip)]
    pub layers: Vec<(Digest, bool)>,
}

pub fn push(name: &Reference, layout: &Layout, settings: &Settings, job: &Job) -> Result<Pushed> {
    let addition = layout.begin(job)?;
    let scratch = &addition.scratch;
    let image = stored(layout, &name.to_string())?;
    let content = Content::of(&image.record, layout, scratch, job)?;
    let pusher = Pusher {
        registry: Registry::new(name, settings, job),
        layout,
        scratch,
    };
    let meter = |layer: &StoredLayer| job.meter(format!("layer {}", layer.diff_id.short()));
    let meters = Vec::from_iter(content.layers.iter().map(meter));
    let (mut descriptors, mut layers) = (Vec::new(), Vec::new());
    for (layer, meter) in content.layers.iter().zip(meters) {
        let within = |error: super::ImageError| error.within(format!("layer {}", layers.len() + 1));
        let (blob, is_sent) = pusher.layer(layer, &meter).map_err(within)?;
        meter.begin(
            if is_sent {
                Action::Done
            } else {
                Action::Skipped
            },
            None,
        );
        descriptors.push(descriptor(LAYER, blob.digest, blob.size));
        layers.push((layer.diff_id, is_sent));
        layout.note_blob(layer.chain_id, blob);
    }
    let configuration = content.configuration();
    let (digest, size) = (Digest::of(&configuration), configuration.len() as u64);
    if !pusher.has(digest)? {
        let mut file = pusher.temporary()?;
        file.write_all(configuration.as_bytes())
            .cannot("write in", &scratch.path)?;
        pusher.upload(&file, digest, size, &job.meter("configuration"))?;
    }
    let manifest = json!({
        "schemaVersion": 2, "mediaType": MANIFEST,
        "config": descriptor(CONFIGURATION, digest, size), "layers": descriptors,
    })
    .to_string();
    pusher.put_manifest(&manifest)?;
    let digest = Digest::of(&manifest);
    // Unless the name has moved on meanwhile, it now stands for what the registry has.
    if layout.is_name_of(name, image.id) {
        layout.keep(scratch, Some(name), image.id, digest)?;
    }
    Ok(Pushed {
        name: name.to_string(),
        digest,
        manifest_bytes: manifest.len() as u64,
        layers,
    })
}

fn descriptor(kind: &str, digest: Digest, size: u64) -> Value {
    json!({"mediaType": kind, "digest": digest, "size": size})
}

struct Pusher<'a> {
    registry: Registry<'a>,
    layout: &'a Layout,
    scratch: &'a Scratch,
}

fn post<'a>() -> Request<'a> {
    Request {
        method: Method::POST,
        body: Body::Text(""),
        ..Request::default()
    }
}

impl Pusher<'_> {
    fn temporary(&self) -> Result<File> {
        let place = &self.scratch.path;
        Ok(tempfile::tempfile_in(place).cannot("write in", place)?)
    }

    /// Also says whether it had to be sent.
    fn layer(&self, layer: &StoredLayer, meter: &Meter) -> Result<(Blob, bool)> {
        let here = self.registry.reference;
        let blob = |digest, size| Blob::new(here, layer.diff_id, digest, size);
        let mut noted = self.layout.noted_blobs(layer.chain_id);
        noted.retain(|known| known.diff_id == layer.diff_id);
        for known in noted {
            let is_beside = known.registry == here.registry && known.repository != here.repository;
            if self.has(known.digest)? || is_beside && self.mount(&known) {
                return Ok((blob(known.digest, known.size), false));
            }
        }
        meter.begin(Action::Copying, None);
        let (file, place) = (self.temporary()?, &self.scratch.path);
        let mut gzip = GzEncoder::new(Hashing::new(Guarded(&file)), Compression::default());
        (self.layout).write_archive(layer.chain_id, layer.diff_id, meter.writer(&mut gzip))?;
        let digest = gzip.finish().cannot("write in", place)?.digest();
        let size = file.metadata().cannot("read in", place)?.len();
        let is_missing = !self.has(digest)?;
        if is_missing {
            self.upload(&file, digest, size, meter)?;
        }
        Ok((blob(digest, size), is_missing))
    }

    fn has(&self, digest: Digest) -> Result<bool> {
        let head = Request {
            method: Method::HEAD,
            ..Request::default()
        };
        match (self.registry.client).retry(|| self.registry.get(&format!("blobs/{digest}"), &head))
        {
            Ok(_) => Ok(true),
            // A repository that does not exist yet may refuse. The upload then explains what is wrong.
            Err(HttpError::Status { status, .. }) if status.is_client_error() => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// A registry that will not do it begins an upload, which is left to expire.
    fn mount(&self, blob: &Blob) -> bool {
        let path = format!(
            "blobs/uploads/?mount={}&from={}",
            blob.digest, blob.repository
        );
        (self.registry.get(&path, &post()))
            .is_ok_and(|answer| answer.status() == StatusCode::CREATED)
    }

    fn upload(&self, file: &File, digest: Digest, size: u64, meter: &Meter) -> Result<()> {
        meter.begin(Action::Uploading, Some(size));
        let upload = |chunk| {
            let attempt = || self.upload_in(chunk, file, digest, size, meter);
            self.registry.client.retry(attempt)
        };
        Ok(match upload(CHUNK_BYTES) {
            // Some registries take a blob only in one piece.
            Err(HttpError::Status { .. }) if size > CHUNK_BYTES => upload(size),
            uploaded => uploaded,
        }?)
    }

    fn upload_in(
        &self,
        chunk_bytes: u64,
        file: &File,
        digest: Digest,
        size: u64,
        meter: &Meter,
    ) -> Result<(), HttpError> {
        const OCTETS: (&str, &str) = ("content-type", "application/octet-stream");
        let named = |(place, _): (Option<Uri>, _)| {
            place.ok_or_else(|| {
                HttpError::from(failure("the registry names no place for the upload"))
            })
        };
        let part = |start, length| Body::Part {
            file,
            start,
            length,
            meter,
        };
        let mut place = named(self.registry.get_place("blobs/uploads/", &post())?)?;
        let mut start = 0;
        while size > chunk_bytes && start < size {
            let length = chunk_bytes.min(size - start);
            let range = format!("{start}-{}", start + length - 1);
            let patch = Request {
                method: Method::PATCH,
                headers: &[OCTETS, ("content-range", &range)],
                body: part(start, length),
                ..Request::default()
            };
            place = named(match self.registry.at(&place, &patch) {
                // If the registry has kept half of the part, it refuses, and all begins again.
                Err(error) if error.retry() != Retry::Never => {
                    self.registry.at(&place, &patch).map_err(|_| error)?
                }
                sent => sent?,
            })?;
            start += length;
        }
        let joint = if place.query().is_some() { '&' } else { '?' };
        let put = Request {
            method: Method::PUT,
            headers: &[OCTETS],
            body: part(start, size - start),
            ..Request::default()
        };
        let end = url::parse(&format!("{place}{joint}digest={digest}"))?;
        self.registry.at(&end, &put).map(drop)
    }

    fn put_manifest(&self, manifest: &str) -> Result<()> {
        let put = Request {
            method: Method::PUT,
            headers: &[("content-type", MANIFEST)],
            body: Body::Text(manifest),
            ..Request::default()
        };
        let path = format!("manifests/{}", self.registry.reference.version);
        Ok((self.registry.client).retry(|| self.registry.get(&path, &put).map(drop))?)
    }
}
