//! From what a user calls a container to the container: an id, a name or a short id.

use std::sync::Arc;

use super::{ApiError, Code, Service, find::Found, workload::Workload};
use crate::spec::{Id, cause};

/// A container as sortie's own API takes it.
pub enum Container {
    /// One that was launched once. It may not exist.
    Launched(Id),
    Workload(Arc<Workload>),
}

impl Container {
    /// The id under which an engine has it, or last had it.
    pub fn attempt(&self) -> Id {
        match self {
            Self::Launched(id) => id.clone(),
            Self::Workload(workload) => workload.latest_attempt(),
        }
    }
}

/// Whether `text` can be the start of a generated id. Anything shorter or not hexadecimal is more
/// likely the whole id of a container that is gone, and must not be taken for another.
pub fn is_short_id(text: &Id) -> bool {
    let digits = text.as_str().as_bytes();
    digits.len() >= Id::SHORT_LENGTH && digits.iter().all(u8::is_ascii_hexdigit)
}

fn ambiguous(text: &Id) -> ApiError {
    Code::InvalidRequest.because(format!("multiple IDs found with provided prefix: {text}"))
}

impl Service {
    /// An id goes before a name, and a name before a short id.
    pub async fn container(&self, text: Id) -> Result<Container, ApiError> {
        self.workloads.until_recovered().await;
        if let Some(workload) = self.workloads.owner_of(&text) {
            return Ok(Container::Workload(workload));
        }
        let named = self.workloads.exactly(text.as_str());
        let may_be_other = named.is_some() || is_short_id(&text);
        if !may_be_other || !matches!(self.look(&text).await, Ok(None)) {
            return Ok(Container::Launched(text));
        }
        let workload = match named {
            Some(workload) => Some(workload),
            None => self.workload_starting_with(&text)?,
        };
        Ok(match workload {
            Some(workload) => Container::Workload(workload),
            None => Container::Launched(self.launched_starting_with(&text).await?.unwrap_or(text)),
        })
    }

    /// As Docker looks for a container: a workload goes first, also by any start of its id.
    pub async fn workload(self: &Arc<Self>, text: &str) -> Result<Option<Arc<Workload>>, ApiError> {
        let text = text.trim_start_matches('/');
        if let Some(workload) = self.workloads.exactly(text) {
            return Ok(Some(workload));
        }
        let Ok(text) = text.parse::<Id>() else {
            return Ok(None);
        };
        let mut launched: Option<Found> = self.look(&text).await?;
        if launched.is_none() {
            if let Some(workload) = self.workload_starting_with(&text)? {
                return Ok(Some(workload));
            }
            if let Some(id) = self.launched_starting_with(&text).await? {
                launched = self.look(&id).await?;
            }
        }
        launched.map(|found| self.wrap(found)).transpose()
    }

    fn workload_starting_with(&self, text: &Id) -> Result<Option<Arc<Workload>>, ApiError> {
        match &self.workloads.starting_with(text)[..] {
            [] => Ok(None),
            [only] => Ok(Some(only.clone())),
            _ => Err(ambiguous(text)),
        }
    }

    /// Only for a short id as a list has shown it, since a finished container is found by a scan.
    async fn launched_starting_with(&self, text: &Id) -> Result<Option<Id>, ApiError> {
        if text.as_str().len() != Id::SHORT_LENGTH || !is_short_id(text) {
            return Ok(None);
        }
        let mut ids = self.index.lock().starting_with(text);
        if ids.is_empty() {
            let start = text.clone();
            let scanning = self.in_bulk(move |directory| {
                let scan = directory.scan_where(|id| id.as_str().starts_with(start.as_str()))?;
                Ok(scan.take(2).map(|(id, _)| id).collect())
            });
            ids = scanning.await.map_err(|error| {
                Code::Internal.because(format!("cannot list the containers: {}", cause(&error)))
            })?;
        }
        ids.retain(is_short_id);
        match ids.len() {
            0 | 1 => Ok(ids.pop()),
            _ => Err(ambiguous(text)),
        }
    }
}
