//! Builds under the server. Each is a process of its own, so the front holds only its connection.

use super::{ApiError, Code, Service};
use crate::build::{Build, Recipe, Request, Source};

impl Service {
    /// With the defaults that containers of Docker's API have here.
    pub fn build_request(&self, context: Source, recipe: Recipe) -> Request {
        Request::new(context, recipe, self.config.strict_docker)
    }

    /// It ends when the result is dropped, and with the front.
    pub async fn build(&self, request: Request) -> Result<Build, ApiError> {
        self.fleet.check_open()?;
        let (directory, setup) = (self.directory().path().into(), self.setup.clone());
        // The ring's operations stay on this thread, which a handler need not.
        let starting = Build::start(directory, setup.settings, Some(setup.cgroups), request);
        let started = tokio::task::spawn_local(starting).await;
        let started = started.expect("starting a process does not panic");
        started.map_err(|failure| Code::Internal.because(failure.message))
    }
}
