//! SHA-256 digests, and a reader that takes one of what passes through it.

use std::{fmt, io, str::FromStr};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::error::printable;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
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
            Err(_) => Err(NotADigest(printable(text))),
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

pub struct Hashing<R>(R, Sha256);

impl<R: io::Read> Hashing<R> {
    pub fn new(input: R) -> Self {
        Self(input, Sha256::new())
    }

    /// Of what has been read so far.
    pub fn digest(self) -> Digest {
        self.1.into()
    }

    /// Reads the rest, and gives the digest of it all.
    pub fn finish(mut self) -> io::Result<Digest> {
        io::copy(&mut self, &mut io::sink())?;
        Ok(self.digest())
    }
}

impl<R: io::Read> io::Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(buffer)?;
        self.1.update(&buffer[..read]);
        Ok(read)
    }
}
