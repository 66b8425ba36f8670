//! The files of a live container: archives out of it and into it, and an image of it.

use std::path::Path;

use axum::body::Body;

use super::{
    ApiError, Code, Service,
    find::{Ordered, finished},
};
use crate::{
    api::transfer::{BodyReader, written_by},
    engine::protocol::{Answer, Command},
    files::root::{Found, Root},
    image::{Listing, Reference},
    spec::{Id, cause},
};

impl Service {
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

    pub async fn find_file(&self, id: &Id, path: &Path) -> Result<Found, ApiError> {
        let found = self.root_of(id).await?.find(path).await;
        found.map_err(ApiError::of_transfer)
    }

    /// As a tar archive. `held` is dropped when the files are no longer read, whatever the client does.
    pub async fn pack(&self, found: Found, held: impl Send + 'static) -> Body {
        let turn = self.admission.transfer().await;
        written_by(async move |to| (found.pack(to).await, turn, held).0)
    }

    /// Unpacks a tar archive into an existing directory.
    pub async fn unpack(&self, id: &Id, directory: &Path, archive: Body) -> Result<(), ApiError> {
        let archive = BodyReader::new(archive);
        let _turn = self.admission.transfer().await;
        let bound = self.setup.settings.files.fetch_bound();
        let unpacked = (self.root_of(id).await?.unpack(directory, archive, bound)).await;
        unpacked.map_err(ApiError::of_transfer)
    }

    /// It has no deadline, since it takes as long as the container's changes take to copy.
    pub async fn commit(&self, id: &Id, name: &str) -> Result<Listing, ApiError> {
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
