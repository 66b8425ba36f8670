//! Downloads for `fetch`. Those with a checksum are kept under it, the least recently used going
//! first; any other URL may have changed, and is downloaded each time.

use std::{
    fs::{self, DirBuilder, File},
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
    sync::Arc,
    time::SystemTime,
};

use ureq::http::Uri;

use super::{
    Progress, Settings,
    digest::Digest,
    error::{Context, Result},
    http::{Client, Download, url::shown},
    job::{DOWNLOADS, Job, Meter, SharedJobs},
    lock::{self, Claim},
};

/// The directory of this format. Files in it are `HEX` when whole and `HEX.part` until then.
const FORMAT: &str = "v1";
const MAX_FILES: usize = 10_000;

pub struct Cache {
    path: PathBuf,
    settings: Settings,
    downloads: SharedJobs<(Uri, Digest), Arc<File>>,
}

impl Cache {
    pub fn new(path: PathBuf, settings: Settings) -> Self {
        Self {
            path: path.join(FORMAT),
            settings,
            downloads: SharedJobs::default(),
        }
    }

    /// The content of `url`. The file is shared, so it must be read by offset.
    pub async fn get(
        self: &Arc<Self>,
        url: Uri,
        digest: Option<Digest>,
        report: impl FnMut(&Progress),
    ) -> Result<Arc<File>> {
        if let Some(file) = digest.and_then(|digest| self.find(digest)) {
            return Ok(Arc::new(file));
        }
        let key = digest.map(|digest| (url.clone(), digest));
        let cache = self.clone();
        let work = move |job: &Job| cache.obtain(&url, digest, job).map(Arc::new);
        match key {
            Some(key) => self.downloads.run(&DOWNLOADS, key, work, report).await,
            None => DOWNLOADS.run(work, report).await,
        }
    }

    fn find(&self, digest: Digest) -> Option<File> {
        let file = File::open(self.path.join(digest.hex())).ok()?;
        drop(file.set_modified(SystemTime::now()));
        Some(file)
    }

    fn obtain(&self, url: &Uri, digest: Option<Digest>, job: &Job) -> Result<File> {
        let meter = job.meter(shown(&url.to_string()));
        let made = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.path);
        made.cannot("create", &self.path)?;
        let Some(digest) = digest else {
            let file = tempfile::tempfile_in(&self.path).cannot("write in", &self.path)?;
            return self.download(url, None, &file, &meter).map(|()| file);
        };
        let whole = self.path.join(digest.hex());
        let part = lock::wait(job, || Claim::try_take(&whole.with_extension("part")))?;
        if let Some(file) = self.find(digest) {
            return Ok(file);
        }
        self.download(url, Some(digest), &part.file, &meter)?;
        let file = File::open(&part.path).cannot("open", &part.path)?;
        let size = file.metadata().cannot("measure", &part.path)?.len();
        if size <= self.settings.fetch_cache_size.0 {
            (file
                .sync_data()
                .and_then(|()| fs::rename(&part.path, &whole)))
            .cannot("save", &whole)?;
        }
        self.evict();
        Ok(file)
    }

    fn download(
        &self,
        url: &Uri,
        digest: Option<Digest>,
        file: &File,
        meter: &Meter,
    ) -> Result<()> {
        let stall = self.settings.stall_bound();
        let https_only = url.scheme_str() == Some("https") && digest.is_none();
        let client = Client::new(https_only, stall, &meter.job);
        let download = Download {
            file,
            digest,
            max_bytes: self.settings.max_fetch_size.0,
            too_large: self.settings.fetch_bound().exceeded(),
            meter,
        };
        let downloaded = client.download_url(url, &download);
        Ok(downloaded?)
    }

    /// Also removes what killed processes had begun. Whoever has a file open can still read it.
    fn evict(&self) {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            let path = entry.path();
            if path.extension().is_some() {
                drop(Claim::try_take(&path));
            } else if let Ok(metadata) = entry.metadata() {
                files.push((metadata.modified().ok(), metadata.len(), path));
            }
        }
        files.sort();
        let mut total = 0;
        for (newer, (_, size, path)) in files.into_iter().rev().enumerate() {
            total += size;
            if total > self.settings.fetch_cache_size.0 || newer >= MAX_FILES {
                drop(fs::remove_file(path));
            }
        }
    }
}
