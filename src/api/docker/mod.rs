//! Docker's Engine API. A Docker container is a [workload](crate::service::workload) of the service.

mod build;
mod buildkit;
mod containers;
mod details;
mod error;
mod events;
mod exec;
mod http;
mod images;
mod networks;
mod routes;
mod system;
mod translate;
mod volumes;

use std::sync::Arc;

use axum::Router;

use self::error::{Error, Result};
use crate::service::Service;

pub fn router(service: Arc<Service>) -> Router {
    Router::new()
        .fallback(routes::serve)
        .with_state((service, buildkit::Sessions::default()))
}
