//! What is known of one container, and the form in which its result is stored.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::spec::{Spec, Status};

const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub status: Status,
    /// The spec before its first update.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub submitted: Option<Arc<Spec>>,
    /// It was launched through the server, whose retention and events cover it.
    #[serde(default)]
    pub served: bool,
}

#[derive(Serialize)]
struct Stored<'a> {
    version: u32,
    #[serde(flatten)]
    record: &'a Record,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("it is damaged ({0})")]
    Damaged(#[from] serde_json::Error),
    #[error("its format {0} needs a newer sortie")]
    Newer(u32),
}

impl Record {
    /// The spec that a repeated launch is compared with.
    pub fn first_spec(&self) -> &Arc<Spec> {
        self.submitted.as_ref().unwrap_or(&self.status.spec)
    }

    pub(super) fn to_stored(&self) -> serde_json::Result<Vec<u8>> {
        let stored = Stored {
            version: VERSION,
            record: self,
        };
        let mut bytes = Vec::with_capacity(1024);
        serde_json::to_writer(&mut bytes, &stored)?;
        bytes.push(b'\n');
        Ok(bytes)
    }

    pub(super) fn from_stored(bytes: &[u8]) -> Result<Self, Unreadable> {
        // Sortie writes the version first, which saves reading the whole file for it.
        if bytes.starts_with(format!("{{\"version\":{VERSION},").as_bytes()) {
            return Ok(serde_json::from_slice(bytes)?);
        }
        match serde_json::from_slice(bytes)? {
            Versioned { version: VERSION } => Ok(serde_json::from_slice(bytes)?),
            Versioned { version } => Err(Unreadable::Newer(version)),
        }
    }
}
