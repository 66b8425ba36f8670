//! SHA-256 digests.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::text::printable;

const TEMPORARY_ZEROS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// For a blob that serves one request. No content has a digest that starts with 16 zero bytes.
    pub fn temporary() -> Self {
        let mut bytes = [0; 32];
        fastrand::fill(&mut bytes[TEMPORARY_ZEROS..]);
        Self(bytes)
    }

    pub fn is_temporary(self) -> bool {
        self.0[..TEMPORARY_ZEROS] == [0; TEMPORARY_ZEROS]
    }

    pub fn hex(self) -> String {
        hex::encode(self.0)
    }

    /// The twelve digits by which people know it.
    pub fn short(self) -> String {
        hex::encode(&self.0[..6])
    }
}

impl From<Sha256> for Digest {
    fn from(hasher: Sha256) -> Self {
        Self(hasher.finalize().into())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a SHA-256 digest of 64 hexadecimal digits")]
pub struct NotADigest(String);

impl FromStr for Digest {
    type Err = NotADigest;

    /// With or without `sha256:`, in either case.
    fn from_str(text: &str) -> Result<Self, NotADigest> {
        let lower = text.trim().to_ascii_lowercase();
        let mut bytes = [0; 32];
        match hex::decode_to_slice(lower.strip_prefix("sha256:").unwrap_or(&lower), &mut bytes) {
            Ok(()) => Ok(Self(bytes)),
            Err(_) => Err(NotADigest(printable(&format!("{text:.100}")).into())),
        }
    }
}

impl TryFrom<String> for Digest {
    type Error = NotADigest;

    fn try_from(text: String) -> Result<Self, NotADigest> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}
