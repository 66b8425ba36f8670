//! Copies files, links and directories out of a sandbox, trusting nothing that the job left there.

mod destination;
mod listing;

use std::{os::fd::OwnedFd, path::Path};

use rustix::fs::CWD;

use self::{destination::Destination, listing::Listing};
use super::{
    Files,
    archive::{Budget, open_directory},
    error::{Context, Result, within},
    http::Bound,
    in_sandbox,
    job::{COPIES, Job},
};
use crate::spec::{Collect, Size, Stage};

impl Files {
    /// [`Self::collect_from`] the directory at `sandbox`.
    pub async fn collect(&self, collects: &[Collect], sandbox: &Path) -> Result<()> {
        let sandbox = sandbox.to_owned();
        let open = move || open_directory(CWD, sandbox.as_ref()).cannot("open", sandbox);
        self.collect_from(collects, open).await
    }

    /// Tries every one of `collects`, and tells of the first that failed.
    ///
    /// `sandbox` gives the directory that the job knew as `/sandbox`, for which an `O_PATH`
    /// descriptor will do. Mounts below it are entered, and no link is. It is called on another
    /// thread, like all else that touches a file, and [`Self::settled`] does not wait for that one.
    pub async fn collect_from(
        &self,
        collects: &[Collect],
        sandbox: impl FnOnce() -> Result<OwnedFd> + Send + 'static,
    ) -> Result<()> {
        if collects.is_empty() {
            return Ok(());
        }
        let (collects, default) = (collects.to_vec(), self.settings.max_collect_size);
        let work = move |job: &Job| collect_all(&collects, &sandbox()?, default, job);
        COPIES.run(work, |_| {}).await.map_err(|mut error| {
            error.stage = Stage::Collecting;
            error
        })
    }
}

fn collect_all(collects: &[Collect], sandbox: &OwnedFd, default: Size, job: &Job) -> Result<()> {
    // All are opened first, so that no link that one collect brings can lead a later one astray.
    let open = |collect| job.check().and_then(|()| Destination::open(collect));
    let destinations = Vec::from_iter(collects.iter().map(|collect| open(&collect.to)));
    let copy = |collect: &Collect, destination: Destination| {
        let (value, flag) = match collect.max_bytes {
            Some(max_bytes) => (max_bytes, "max_bytes"),
            None => (default, "--max-collect-size"),
        };
        let (path, budget) = (
            in_sandbox(&collect.path)?,
            Budget::new(Bound { value, flag }),
        );
        // Everything is measured first, so that too much leaves nothing behind.
        destination.fill(&Listing::of(sandbox, path, budget, job)?, job)
    };
    let mut failures = collects.iter().zip(destinations).filter_map(|(one, to)| {
        let error = to.and_then(|to| copy(one, to)).err()?;
        Some(within(format!("cannot collect {:?}", one.path), error))
    });
    let Some(mut first) = failures.next() else {
        return Ok(());
    };
    if let more @ 1.. = failures.count() {
        first.message += &format!("; {more} more failed");
    }
    Err(first)
}
