//! What the front offers to a way in that is served beside its own API.

use std::{path::Path, sync::Arc};

use axum::body::Body;
use tokio::net::UnixStream;

use super::{
    ApiError, Code, Phase, Service,
    find::{Found, Ordered},
    index::Known,
    launch::Mode,
};
use crate::{
    api::{body as extract, native::containers},
    cgroup,
    engine::{
        Outline, Settings,
        protocol::{Answer, Command},
    },
    files::root,
    image::Listing,
    journal::Directory,
    spec::{ExecSpec, Id, Spec, State, Status},
};

type Result<T> = std::result::Result<T, ApiError>;

#[derive(Clone)]
pub struct Handle(pub Arc<Service>);

/// A container, with its latest status so far.
pub struct Followed {
    service: Arc<Service>,
    found: Found,
}

impl Followed {
    pub fn status(&self) -> &Status {
        self.found.view.status()
    }

    /// Cheaper than the whole status.
    pub fn outline(&self) -> &Outline {
        self.found.view.outline()
    }

    /// Until `is_done` holds, or it is settled.
    pub async fn until(&mut self, is_done: impl Fn(&Outline) -> bool) -> Result<()> {
        self.service.follow(&mut self.found, is_done).await
    }
}

impl Handle {
    pub fn directory(&self) -> &Directory {
        self.0.directory()
    }

    pub fn settings(&self) -> &Settings {
        &self.0.setup.settings
    }

    pub fn cgroup_mode(&self) -> cgroup::Mode {
        self.0.setup.cgroups.mode()
    }

    pub async fn until_serving(&self) {
        self.0.reached(Phase::Serving).await
    }

    pub fn is_shutting_down(&self) -> bool {
        self.0.fleet.shutdown().is_some()
    }

    /// Within the bounds of the API's own bodies.
    pub async fn read_body(&self, body: Body) -> Result<Vec<u8>> {
        Ok(extract::read_whole(body, &self.0).await?.0)
    }

    /// Returns when the container has taken them. No bytes end its input.
    pub async fn write_input(&self, id: &Id, bytes: &[u8]) -> Result<()> {
        self.0.write_input(id, bytes).await
    }

    fn followed(&self, found: Found) -> Followed {
        Followed {
            service: self.0.clone(),
            found,
        }
    }

    /// For a caller that goes on to wait until the container runs.
    pub async fn launch(&self, spec: Spec) -> Result<Followed> {
        let launched = self
            .0
            .launch(spec, Mode::start(Some(State::Running)))
            .await?;
        Ok(self.followed(launched.found))
    }

    pub async fn find(&self, id: &Id) -> Result<Option<Followed>> {
        Ok(self.0.look(id).await?.map(|found| self.followed(found)))
    }

    /// As its engine has last reported it.
    pub fn live_status(&self, id: &Id) -> Option<Status> {
        match self.0.index.lock().get(id)? {
            Known::Live(view, ..) => Some(view.status().clone()),
            Known::Held(_) | Known::Finished(_) => None,
        }
    }

    /// Asks its engine, which reports an end only when that is complete.
    pub async fn is_running(&self, id: &Id) -> bool {
        let answer = self.order(id, Command::Inspect { id: id.clone() }).await;
        matches!(answer, Ok(Some(Answer::Record(record))) if record.status.state == State::Running)
    }

    /// `None` if the container has finished.
    pub async fn order(&self, id: &Id, command: Command) -> Result<Option<Answer>> {
        Ok(match self.0.order(id, command).await? {
            Ordered::Answered(answer, _) => Some(answer),
            Ordered::TooLate(_) => None,
        })
    }

    /// Kills it, and waits until it has finished.
    pub async fn destroy(&self, id: &Id) -> Result<()> {
        containers::destroy(&self.0, id).await
    }

    /// Whether or not it is live, or exists.
    pub async fn remove(&self, id: &Id) -> Result<()> {
        match containers::remove(&self.0, id, true).await {
            Err(error) if error.code == Code::NotFound => Ok(()),
            removed => removed,
        }
    }

    /// A connection that carries the command's [frames](crate::engine::exec::Frame).
    pub async fn exec(&self, id: &Id, spec: ExecSpec) -> Result<UnixStream> {
        crate::api::native::exec::open(&self.0, id.clone(), spec).await
    }

    pub async fn find_file(&self, id: &Id, path: &Path) -> Result<root::Found> {
        self.0.find_file(id, path).await
    }

    pub async fn pack(&self, found: root::Found, held: impl Send + 'static) -> Body {
        self.0.pack(found, held).await
    }

    pub async fn unpack(&self, id: &Id, directory: &Path, archive: Body) -> Result<()> {
        self.0.unpack(id, directory, archive).await
    }

    pub async fn commit(&self, id: &Id, name: &str) -> Result<Listing> {
        self.0.commit(id, name).await
    }
}
