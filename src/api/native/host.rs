//! The routes about the server as a whole.

use std::sync::Arc;

use axum::{extract::State, response::Response};
use serde::Deserialize;
use serde_json::json;

use super::{OPENAPI, extract::Json, reply};
use crate::{
    service::{ApiError, Code, Phase, Service, fleet::Engine, heartbeat::Pulse},
    spec::Span,
};

type App = State<Arc<Service>>;

pub async fn health(service: App) -> Result<Response, ApiError> {
    let fleet = &service.fleet;
    fleet.check_open()?;
    match fleet.unavailable() {
        Some(engine) => Err(engine.unavailable()),
        None if !fleet.is_serving() => Err(fleet.none_serving()),
        None if *service.phase.borrow() < Phase::Serving => {
            Err(Code::Recovering.because("the server is starting"))
        }
        None => Ok(reply::value(&json!({"status": "ok"}))),
    }
}

pub async fn info(service: App) -> Response {
    service.reached(Phase::Serving).await;
    // This reads the files of the front's cgroup.
    let cpus = service
        .on_disk(|_| std::thread::available_parallelism().ok())
        .await;
    let system = rustix::system::uname();
    let engines = service.fleet.engines();
    reply::value(&json!({
        "version": env!("CARGO_PKG_VERSION"),
        "pid": std::process::id(),
        "directory": service.directory().path(),
        "host": {
            "name": system.nodename().to_string_lossy(),
            "kernel": system.release().to_string_lossy(),
            "cpus": cpus,
            "memory_bytes": memory_bytes(),
            "cgroups": service.setup.cgroups.mode(),
        },
        "containers": engines.iter().map(|engine| engine.load()).sum::<usize>(),
        "waiting_launches": service.admission.queued(),
        "retained_results": service.retention.count(),
        "engines": engines.iter().map(|engine| describe(engine)).collect::<Vec<_>>(),
    }))
}

fn memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram * u64::from(system.mem_unit)
}

fn describe(engine: &Engine) -> serde_json::Value {
    let link = engine.link.lock();
    let process = link.process.as_ref().filter(|_| link.client.is_some());
    json!({
        "name": engine.name,
        "state": match (process, link.retiring) {
            (None, _) => "recovering",
            (Some(_), _) if link.pulse >= Pulse::Silent => "silent",
            (Some(_), true) => "retiring",
            (Some(_), false) => "serving",
        },
        "pid": process.map(|process| process.pid),
        "version": process.map(|process| &process.version),
        "capacity": process.map(|process| process.capacity),
        "containers": engine.load(),
        "warnings": process.map_or(&[][..], |process| &process.warnings),
        "error": link.error,
    })
}

pub async fn metrics(service: App) -> Response {
    let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    reply::typed(content_type, service.metrics.render(&service))
}

pub async fn openapi() -> Response {
    reply::typed(reply::JSON, OPENAPI)
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Shutdown {
    grace: Option<Span>,
}

/// Answers when every engine has ended, with the containers that could not be cleaned up.
pub async fn shutdown(
    service: App,
    Json(shutdown, _): Json<Shutdown>,
) -> Result<Response, ApiError> {
    let fleet = &service.fleet;
    fleet.shut_down(shutdown.grace);
    fleet.until(|| fleet.has_ended().then_some(())).await;
    service.dismantle_networks().await;
    if let Some(reason) = &*fleet.abandoned.lock() {
        let message = format!("the server has ended, but containers may be left in {reason}");
        return Err(Code::Internal.because(message));
    }
    let views: Vec<_> = service.index.lock().views().collect();
    let left: Vec<_> = views.iter().map(|view| view.status()).collect();
    Ok(reply::value(&json!({ "left": left })))
}
