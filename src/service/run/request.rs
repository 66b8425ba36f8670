//! A run that has been checked, in the form in which an engine takes it.

use tokio::runtime::Handle;

use crate::{
    engine::Expiry,
    files::Blobs,
    service::{ApiError, Code, Permit, Service},
    spawn::off_thread,
    spec::{Content, Digest, Run, Size, Spec, Stdin},
};

/// A larger request is read on another thread, and its contents reach the engine as files.
const INLINE_BYTES: usize = 256 << 10;
/// In such a request, contents up to this size stay where they are.
const TINY_BYTES: usize = 256;

pub struct Request {
    /// Room for the line of an expiry, and then the line of the run.
    lines: Vec<u8>,
    pub containers: usize,
    /// The blobs that it names, with their fields.
    pub blobs: Vec<(&'static str, Digest)>,
    memory: Option<Permit>,
    _contents: TemporaryBlobs,
}

impl Request {
    pub async fn parse(
        service: &Service,
        json: Vec<u8>,
        memory: Option<Permit>,
    ) -> Result<Self, ApiError> {
        let contents = TemporaryBlobs {
            store: service.blobs.clone(),
            digests: Vec::new(),
            runtime: Handle::current(),
        };
        match json.len() > INLINE_BYTES {
            true => {
                service
                    .in_bulk(move |_| Self::new(json, memory, contents))
                    .await
            }
            false => Self::new(json, memory, contents),
        }
    }

    /// Blocks if `json` is large.
    fn new(
        json: Vec<u8>,
        memory: Option<Permit>,
        mut contents: TemporaryBlobs,
    ) -> Result<Self, ApiError> {
        let is_large = json.len() > INLINE_BYTES;
        let mut run = Run::from_json(&json)?;
        drop(json);
        let blobs = run.containers.values().flat_map(Spec::blobs).collect();
        for spec in run.containers.values_mut().filter(|_| is_large) {
            contents.take_from(spec)?;
        }
        let mut lines = vec![0; Expiry::LINE_BYTES];
        serde_json::to_writer(&mut lines, &run)
            .map_err(|error| Code::Internal.because(error.to_string()))?;
        lines.push(b'\n');
        Ok(Self {
            lines,
            containers: run.containers.len(),
            blobs,
            memory,
            _contents: contents,
        })
    }

    /// What an engine is sent.
    pub fn lines(&mut self, expiry: Expiry) -> &[u8] {
        self.lines[..Expiry::LINE_BYTES].copy_from_slice(expiry.to_line().as_bytes());
        &self.lines
    }

    /// For a run that has started, and so is not sent again.
    pub fn free_memory(&mut self) {
        self.lines.truncate(Expiry::LINE_BYTES);
        self.lines.shrink_to_fit();
        self.memory = None;
    }
}

/// Blobs that are removed when this is dropped, on whichever thread.
struct TemporaryBlobs {
    store: Blobs,
    digests: Vec<Digest>,
    runtime: Handle,
}

impl Drop for TemporaryBlobs {
    fn drop(&mut self) {
        if !self.digests.is_empty() {
            let store = self.store.clone();
            let digests = std::mem::take(&mut self.digests);
            let remove = move || {
                digests
                    .into_iter()
                    .for_each(|digest| drop(store.remove(digest)))
            };
            self.runtime.spawn(off_thread(remove));
        }
    }
}

impl TemporaryBlobs {
    /// Replaces the inline files and stdin of `spec` with blobs. Blocks.
    fn take_from(&mut self, spec: &mut Spec) -> Result<(), ApiError> {
        let stdin = spec.stdin.iter_mut().filter_map(|stdin| match stdin {
            Stdin::Content(content) => Some(content),
            Stdin::Path(_) => None,
        });
        for content in stdin.chain(spec.files.iter_mut().map(|file| &mut file.content)) {
            if let Some(bytes) = content
                .inline()
                .ok()
                .filter(|bytes| bytes.len() > TINY_BYTES)
            {
                let digest = self
                    .store
                    .add_temporary(bytes)
                    .map_err(ApiError::of_transfer)?;
                self.digests.push(digest);
                *content = Content::Blob(digest);
            }
        }
        if serde_json::to_vec(spec).is_ok_and(|json| json.len() > Spec::MAX_BYTES) {
            let limit = Size(Spec::MAX_BYTES as u64);
            return Err(Code::TooLarge.because(format!(
                "without its files and stdin, a spec has the limit of {limit}"
            )));
        }
        Ok(())
    }
}
