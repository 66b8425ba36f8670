//! Bytes in JSON, and the files of a spec that are made of them.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT},
};
use serde::{Deserialize, Serialize};

use super::{Digest, Size, Spec, Stdin};

/// Where a job has its sandbox.
pub const SANDBOX: &str = "/sandbox";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Content {
    Text(String),
    Base64(Base64),
    Blob(Digest),
}

impl Content {
    /// As text where that is possible.
    pub fn of(bytes: Vec<u8>) -> Self {
        String::from_utf8(bytes).map_or_else(
            |binary| Self::Base64(Base64(binary.into_bytes().into())),
            Self::Text,
        )
    }

    /// Its bytes, or else the blob that has them.
    pub fn inline(&self) -> Result<&[u8], Digest> {
        match self {
            Self::Text(text) => Ok(text.as_bytes()),
            Self::Base64(bytes) => Ok(&bytes.0),
            Self::Blob(digest) => Err(*digest),
        }
    }
}

/// The decoded bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Base64(pub Arc<[u8]>);

#[derive(Debug, thiserror::Error)]
#[error("it is not base64: {0}")]
pub struct NotBase64(#[from] base64::DecodeError);

impl TryFrom<String> for Base64 {
    type Error = NotBase64;

    /// Many encoders break their lines, and some leave out the padding.
    fn try_from(text: String) -> Result<Self, NotBase64> {
        let mut digits = text.into_bytes();
        digits.retain(|byte| !byte.is_ascii_whitespace());
        Ok(Self(STANDARD_PAD_INDIFFERENT.decode(digits)?.into()))
    }
}

impl From<Base64> for String {
    fn from(bytes: Base64) -> Self {
        STANDARD.encode(bytes.0)
    }
}

/// A file to put into the container before its start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "FileFields")]
pub struct File {
    /// A relative one starts at the sandbox.
    pub path: PathBuf,
    #[serde(flatten)]
    pub content: Content,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub executable: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FileFields {
    path: PathBuf,
    text: Option<String>,
    base64: Option<Base64>,
    blob: Option<Digest>,
    executable: Option<bool>,
}

#[derive(Debug, thiserror::Error)]
#[error("give exactly one of {0}")]
pub struct NotOneOf(&'static str);

impl TryFrom<FileFields> for File {
    type Error = NotOneOf;

    fn try_from(fields: FileFields) -> Result<Self, NotOneOf> {
        let content = match (fields.text, fields.base64, fields.blob) {
            (Some(text), None, None) => Content::Text(text),
            (None, Some(bytes), None) => Content::Base64(bytes),
            (None, None, Some(digest)) => Content::Blob(digest),
            _ => return Err(NotOneOf("text, base64 and blob")),
        };
        Ok(Self {
            path: fields.path,
            content,
            executable: fields.executable.unwrap_or(false),
        })
    }
}

/// What to take out of the container after its end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "CollectFields")]
pub struct Collect {
    /// A path or a pattern. A relative one starts at the sandbox.
    pub path: PathBuf,
    #[serde(flatten)]
    pub into: CollectInto,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_bytes: Option<Size>,
    /// It is no error if nothing is there.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum CollectInto {
    #[serde(rename = "to")]
    Host(PathBuf),
    /// The status's `collected`.
    #[serde(rename = "as")]
    Status(Form),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    Blob,
    Inline,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CollectFields {
    path: PathBuf,
    to: Option<PathBuf>,
    r#as: Option<Form>,
    max_bytes: Option<Size>,
    optional: Option<bool>,
}

impl TryFrom<CollectFields> for Collect {
    type Error = NotOneOf;

    fn try_from(fields: CollectFields) -> Result<Self, NotOneOf> {
        let into = match (fields.to, fields.r#as) {
            (Some(path), None) => CollectInto::Host(path),
            (None, Some(form)) => CollectInto::Status(form),
            _ => return Err(NotOneOf("`to` and `as`")),
        };
        Ok(Self {
            path: fields.path,
            into,
            max_bytes: fields.max_bytes,
            optional: fields.optional.unwrap_or(false),
        })
    }
}

/// A path of a spec as seen from the sandbox, unless it lies elsewhere in the container.
pub fn in_sandbox(path: &Path) -> Option<&Path> {
    Some(path.strip_prefix(SANDBOX).unwrap_or(path)).filter(|inside| inside.is_relative())
}

impl Spec {
    /// Those of its stdin and its files, each with the name of its field.
    pub fn blobs(&self) -> impl Iterator<Item = (&'static str, Digest)> {
        let stdin = self.stdin.iter().filter_map(|stdin| match stdin {
            Stdin::Content(content) => Some(("stdin", content)),
            Stdin::Path(_) => None,
        });
        let all = stdin.chain(self.files.iter().map(|file| ("files", &file.content)));
        all.filter_map(|(field, content)| Some((field, content.inline().err()?)))
    }

    /// Whether any file is put into the container or taken out of it.
    pub fn moves_files(&self) -> bool {
        !(self.files.is_empty() && self.fetch.is_empty() && self.collect.is_empty())
    }

    /// Whether any of those is in the sandbox.
    pub fn moves_files_through_sandbox(&self) -> bool {
        let fetched = (self.fetch.iter()).map(|it| it.to.as_deref().unwrap_or(Path::new("")));
        let placed = self.files.iter().map(|it| &*it.path);
        let collected = self.collect.iter().map(|it| &*it.path);
        (fetched.chain(placed).chain(collected)).any(|path| in_sandbox(path).is_some())
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum StdinFields {
    Path(PathBuf),
    Text(String),
    Base64(Base64),
    Blob(Digest),
}

impl From<StdinFields> for Stdin {
    fn from(fields: StdinFields) -> Self {
        match fields {
            StdinFields::Path(path) => Self::Path(path),
            StdinFields::Text(text) => Self::Content(Content::Text(text)),
            StdinFields::Base64(bytes) => Self::Content(Content::Base64(bytes)),
            StdinFields::Blob(digest) => Self::Content(Content::Blob(digest)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_come_back_from_json() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let most = random.choice([127, 255]).unwrap();
            let bytes: Vec<_> = (0..random.usize(..9)).map(|_| random.u8(..=most)).collect();
            let json = serde_json::to_string(&Content::of(bytes.clone())).unwrap();
            assert_eq!(
                json.starts_with("{\"text\""),
                str::from_utf8(&bytes).is_ok()
            );
            assert_eq!(
                serde_json::from_str::<Content>(&json).unwrap().inline(),
                Ok(&bytes[..])
            );
        }
    }

    #[test]
    fn base64_may_be_wrapped_and_unpadded() {
        for text in ["aGVsbG8=", "aGVs\r\nbG8=\n", "aGVsbG8"] {
            assert_eq!(&*Base64::try_from(text.to_owned()).unwrap().0, b"hello");
        }
        assert!(Base64::try_from("aGVs*G8=".to_owned()).is_err());
    }
}
