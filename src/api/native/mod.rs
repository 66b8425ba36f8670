//! The routes, which `docs/openapi.json` describes.

mod batch;
mod blobs;
mod containers;
pub mod exec;
pub mod extract;
mod host;
mod images;
mod input;
mod run;
mod snapshots;
mod streams;
#[cfg(test)]
mod tests;
mod volumes;

use std::sync::Arc;

use axum::{
    Router,
    handler::Handler,
    routing::{MethodFilter, MethodRouter, on},
};
use hyper::{Method, Uri};

use super::reply;
use crate::service::{Code, Service};

const OPENAPI: &str = include_str!("../../../docs/openapi.json");

struct Route {
    #[cfg(test)]
    method: Method,
    path: &'static str,
    handler: MethodRouter<Arc<Service>>,
}

fn route<T: 'static>(
    method: Method,
    path: &'static str,
    handler: impl Handler<T, Arc<Service>>,
) -> Route {
    let filter = MethodFilter::try_from(method.clone()).expect("a standard method");
    Route {
        #[cfg(test)]
        method,
        path,
        handler: on(filter, handler),
    }
}

fn routes() -> Vec<Route> {
    use containers as one;
    vec![
        route(Method::GET, "/v1/containers", one::list),
        route(Method::POST, "/v1/containers", one::post),
        route(Method::PUT, "/v1/containers/{id}", one::put),
        route(Method::GET, "/v1/containers/{id}", one::inspect),
        route(Method::PATCH, "/v1/containers/{id}", one::update),
        route(Method::DELETE, "/v1/containers/{id}", one::delete),
        route(Method::GET, "/v1/containers/{id}/wait", one::wait),
        route(Method::GET, "/v1/containers/{id}/stats", one::stats),
        route(Method::GET, "/v1/containers/{id}/logs", streams::logs),
        route(Method::POST, "/v1/containers/{id}/start", one::start),
        route(Method::POST, "/v1/containers/{id}/stdin", input::stdin),
        route(Method::POST, "/v1/containers/{id}/resize", input::resize),
        route(Method::POST, "/v1/containers/{id}/stop", one::stop),
        route(Method::POST, "/v1/containers/{id}/restart", one::restart),
        route(Method::POST, "/v1/containers/{id}/kill", one::kill),
        route(Method::POST, "/v1/containers/{id}/pause", one::pause),
        route(Method::POST, "/v1/containers/{id}/resume", one::resume),
        route(Method::POST, "/v1/containers/{id}/exec", exec::run),
        route(Method::GET, "/v1/containers/{id}/archive", snapshots::get),
        route(Method::PUT, "/v1/containers/{id}/archive", snapshots::put),
        route(
            Method::POST,
            "/v1/containers/{id}/commit",
            snapshots::commit,
        ),
        route(Method::POST, "/v1/run", run::run),
        route(Method::GET, "/v1/execs/{id}", exec::inspect),
        route(Method::GET, "/v1/images/history", images::history),
        route(Method::POST, "/v1/images/push", images::push),
        route(Method::GET, "/v1/volumes", volumes::list),
        route(Method::PUT, "/v1/volumes/{name}", volumes::create),
        route(Method::GET, "/v1/volumes/{name}", volumes::inspect),
        route(Method::DELETE, "/v1/volumes/{name}", volumes::delete),
        route(Method::POST, "/v1/blobs", blobs::add),
        route(Method::GET, "/v1/blobs/{digest}", blobs::get),
        route(Method::HEAD, "/v1/blobs/{digest}", blobs::get),
        route(Method::DELETE, "/v1/blobs/{digest}", blobs::delete),
        route(Method::POST, "/v1/batch", batch::run),
        route(Method::GET, "/v1/events", streams::events),
        route(Method::GET, "/v1/info", host::info),
        route(Method::GET, "/v1/openapi.json", host::openapi),
        route(Method::POST, "/v1/shutdown", host::shutdown),
        route(Method::GET, "/metrics", host::metrics),
        route(Method::GET, "/healthz", host::health),
    ]
}

pub fn router(service: Arc<Service>) -> Router {
    let add = |router: Router<_>, route: Route| router.route(route.path, route.handler);
    let no_route = async |uri: Uri| {
        let path = uri.path();
        Code::NotFound.because(format!("{path:.200} is no route; see /v1/openapi.json"))
    };
    let no_method = async |method: Method| {
        Code::MethodNotAllowed.because(format!("this route does not take {method}"))
    };
    (routes().into_iter().fold(Router::new(), add))
        .fallback(no_route)
        .method_not_allowed_fallback(no_method)
        .with_state(service)
}
