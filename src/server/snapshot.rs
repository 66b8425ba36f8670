//! The files of a live container: archives out of it and into it, and an image of it.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use axum::body::Body;
use base64::{Engine, engine::general_purpose::STANDARD};
use hyper::header::{HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

use super::{
    ApiError, Code, Front,
    find::{Ordered, finished},
    transfer::{BodyReader, written_by},
};
use crate::{
    engine::protocol::{Answer, Command},
    files::root::{Found, Root},
    image::{Listing, Reference},
    spec::{Id, Timestamp, cause},
};

/// What a header of the archive route says about its path, in Docker's form.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PathStat {
    name: PathBuf,
    size: u64,
    /// With the bits of Go's `FileMode`.
    mode: u32,
    mtime: Timestamp,
    link_target: PathBuf,
}

impl PathStat {
    pub const HEADER: HeaderName = HeaderName::from_static("x-docker-container-path-stat");
    const DIRECTORY: u32 = 1 << 31;
    const LINK: u32 = 1 << 27;

    pub fn of(found: &Found) -> Self {
        let metadata = &found.metadata;
        let kind = match found.link {
            Some(_) => Self::LINK,
            None if metadata.is_dir() => Self::DIRECTORY,
            None => 0,
        };
        Self {
            name: found.name.clone(),
            size: metadata.len(),
            mode: kind | metadata.mode() & 0o777,
            // A job can give a file a time that RFC 3339 cannot spell.
            mtime: Timestamp(
                std::time::UNIX_EPOCH
                    + std::time::Duration::from_secs(
                        metadata.mtime().clamp(0, u32::MAX.into()) as u64
                    ),
            ),
            link_target: found.link.clone().unwrap_or_default(),
        }
    }

    pub fn is_directory(&self) -> bool {
        self.mode & Self::DIRECTORY != 0
    }

    pub fn to_header(&self) -> Option<HeaderValue> {
        STANDARD.encode(serde_json::to_vec(self).ok()?).parse().ok()
    }

    pub fn from_header(value: &HeaderValue) -> Option<Self> {
        serde_json::from_slice(&STANDARD.decode(value).ok()?).ok()
    }
}

impl Front {
    /// The root of a running container, which may be paused.
    async fn root_of(&self, id: &Id) -> Result<Root, ApiError> {
        let enter = async || match self.order(id, Command::Enter { id: id.clone() }).await? {
            Ordered::Answered(Answer::Record(record), _) => {
                record.status.pid.ok_or_else(|| finished(id))
            }
            _ => Err(finished(id)),
        };
        let pid = enter().await?;
        // The ring's operations stay on this thread, which a handler need not.
        let root = tokio::task::spawn_local(Root::of_process(pid))
            .await
            .map_err(Into::into)
            .flatten();
        // Only if it still runs was the number its own when the root was opened.
        enter().await?;
        root.map_err(|error| {
            Code::WrongState.because(format!("cannot open the root of {id}: {}", cause(&error)))
        })
    }

    pub(crate) async fn find_file(&self, id: &Id, path: &Path) -> Result<Found, ApiError> {
        let found = self.root_of(id).await?.find(path).await;
        found.map_err(ApiError::of_transfer)
    }

    /// As a tar archive. `held` is dropped when the files are no longer read, whatever the client does.
    pub(crate) async fn pack(&self, found: Found, held: impl Send + 'static) -> Body {
        let turn = self.admission.transfer().await;
        written_by(async move |to| (found.pack(to).await, turn, held).0)
    }

    /// Unpacks a tar archive into an existing directory.
    pub(crate) async fn unpack(
        &self,
        id: &Id,
        directory: &Path,
        archive: Body,
    ) -> Result<(), ApiError> {
        let archive = BodyReader::new(archive);
        let _turn = self.admission.transfer().await;
        let bound = self.setup.settings.files.fetch_bound();
        let unpacked = (self.root_of(id).await?.unpack(directory, archive, bound)).await;
        unpacked.map_err(ApiError::of_transfer)
    }

    /// It has no deadline, since it takes as long as the container's changes take to copy.
    pub(crate) async fn commit(&self, id: &Id, name: &str) -> Result<Listing, ApiError> {
        let invalid = |why: String| Code::InvalidSpec.because(format!("name: {why}"));
        let reference = name
            .parse::<Reference>()
            .map_err(|why| invalid(why.to_string()))?;
        reference
            .as_new_name()
            .map_err(|why| invalid(why.message))?;
        let (id, name) = (id.clone(), reference.to_string());
        let client = self.client_of(&id).await?;
        match client
            .call(Command::Commit {
                id: id.clone(),
                name,
            })
            .await
        {
            Ok(Answer::Image(image)) => Ok(*image),
            Ok(_) => Err(Code::Internal.because("the engine answered with no image")),
            Err(refusal) if refusal.reason == crate::engine::protocol::Reason::NotFound => {
                Err(finished(&id))
            }
            Err(refusal) => Err(refusal.into()),
        }
    }
}
