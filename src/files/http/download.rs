//! Downloads into a file, going on where one broke off.

use std::{fs::File, io::Read, os::unix::fs::FileExt};

use sha2::{Digest as _, Sha256};

use super::{Client, FIRST_PAUSE, HttpError, Request, Response, Retry, Uri, error::Result};
use crate::{
    files::{digest::Digest, error::failure, job::Meter, progress::Action, reserve},
    spec::{Failure, Stage},
};

pub struct Download<'a> {
    pub file: &'a File,
    pub digest: Option<Digest>,
    pub max_bytes: u64,
    /// What to say past `max_bytes`.
    pub too_large: Failure,
    pub meter: &'a Meter,
}

#[derive(Default)]
struct Received {
    bytes: u64,
    hasher: Sha256,
}

impl Client {
    /// As [`download`](Self::download), from a plain URL.
    pub fn download_url(&self, url: &Uri, download: &Download) -> Result<()> {
        self.download(download, |range| {
            let header = range.map(|range| ("range", range));
            let request = Request {
                headers: header.as_slice(),
                ..Request::default()
            };
            let response = self.call(url, &request)?;
            let remedy = match response.status().as_u16() {
                206 if range.is_some() => return Ok(response),
                200 | 203 | 204 => return Ok(response),
                401 | 403 => " (check the URL's credentials)",
                404 | 410 => " (check the URL)",
                _ => "",
            };
            Err(HttpError::of_status(
                response.status(),
                response.headers(),
                remedy,
            ))
        })
    }

    /// Fills `download.file` from what `request` gives, which is told the `Range` to ask for.
    pub fn download(
        &self,
        download: &Download,
        request: impl Fn(Option<&str>) -> Result<Response>,
    ) -> Result<()> {
        let mut received = Received::default();
        let mut failures = 0;
        let mut furthest = 0;
        loop {
            // Only a digest can show that two halves belong together.
            let resume = download.digest.is_some() && received.bytes > 0;
            let range = resume.then(|| format!("bytes={}-", received.bytes));
            let attempt = request(range.as_deref())
                .and_then(|response| self.receive(response, download, &mut received));
            match attempt {
                Ok(()) => break,
                Err(error)
                    if error.retry() != Retry::Never
                        && download.digest.is_some()
                        && received.bytes > furthest =>
                {
                    failures = 0;
                    furthest = received.bytes;
                    self.job.sleep(FIRST_PAUSE)?;
                }
                Err(error) => self.pause(error, &mut failures)?,
            }
        }
        // A cancel can look like the end of a body that has no stated length.
        self.job.check()?;
        let expected = download.digest;
        Ok(expected.map_or(Ok(()), |digest| verify(digest, received.hasher.into()))?)
    }

    fn receive(
        &self,
        response: Response,
        download: &Download,
        received: &mut Received,
    ) -> Result<()> {
        let Download { file, meter, .. } = download;
        let unsaved = |error| Failure::io(Stage::Provisioning, "cannot save the download", error);
        if response.status() != 206 {
            *received = Received::default();
            file.set_len(0).map_err(unsaved)?;
        }
        let length = response.body().content_length();
        let total = length.map(|length| length.saturating_add(received.bytes));
        meter.begin(Action::Downloading, total);
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; 128 << 10];
        loop {
            if total.unwrap_or(received.bytes) > download.max_bytes {
                return Err(download.too_large.clone().into());
            }
            let chunk = match body
                .read(&mut buffer)
                .map_err(|error| self.explain(error))?
            {
                0 => return Ok(()),
                read => &buffer[..read],
            };
            reserve::admit(file, chunk.len() as u64).map_err(unsaved)?;
            file.write_all_at(chunk, received.bytes).map_err(unsaved)?;
            received.hasher.update(chunk);
            received.bytes += chunk.len() as u64;
            meter.reach(received.bytes).map_err(unsaved)?;
        }
    }
}

pub fn verify(expected: Digest, actual: Digest) -> Result<(), Failure> {
    if expected == actual {
        return Ok(());
    }
    Err(failure(format!(
        "wrong digest: expected {expected} but got {actual} (the content is damaged or has changed)"
    )))
}
