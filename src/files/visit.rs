//! Tells when no thread can write into a sandbox any more.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Mutex,
};

use tokio::sync::watch;

use super::{
    error::Result,
    job::{Job, locked},
};

/// By sandbox. A thread holds a receiver for as long as it may write there.
#[derive(Default)]
pub struct Visits(Mutex<HashMap<PathBuf, watch::Sender<()>>>);

pub struct Visit {
    sandbox: watch::Sender<()>,
    present: Mutex<Option<watch::Receiver<()>>>,
}

impl Visits {
    pub fn begin(&self, sandbox: &Path) -> Visit {
        let mut visits = locked(&self.0);
        if visits.len() == visits.capacity() {
            visits.retain(|_, sandbox| sandbox.sender_count() > 1);
        }
        let sandbox = visits.entry(sandbox.to_owned()).or_default().clone();
        let present = Mutex::new(Some(sandbox.subscribe()));
        Visit { sandbox, present }
    }

    pub async fn ended(&self, sandbox: &Path) {
        let sandbox = locked(&self.0).get(sandbox).cloned();
        if let Some(sandbox) = sandbox {
            sandbox.closed().await;
        }
    }
}

impl Visit {
    /// Makes a `call` that may never return, and that nobody should therefore wait for. If the job
    /// was cancelled meanwhile it fails, since the sandbox may be gone.
    pub fn away<T>(&self, job: &Job, call: impl FnOnce() -> T) -> Result<T> {
        locked(&self.present).take();
        let output = call();
        *locked(&self.present) = Some(self.sandbox.subscribe());
        job.check().map(|()| output)
    }
}
