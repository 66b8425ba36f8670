//! The routes of named volumes.

use std::{collections::BTreeMap, sync::Arc};

use axum::{extract::State, response::Response};
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    extract::{Json, PathId},
    reply,
};
use crate::{
    service::{ApiError, Code, Service},
    spec::Name,
    volume::{Backing, Volume},
};

type App = State<Arc<Service>>;

fn show(service: &Service, volume: &Volume) -> Value {
    let mut shown = json!(volume);
    shown["path"] = json!(service.volumes.data(&volume.name));
    shown
}

pub async fn list(service: App) -> Result<Response, ApiError> {
    let volumes = service.list_volumes().await?;
    let shown = Vec::from_iter(volumes.iter().map(|volume| show(&service, volume)));
    Ok(reply::value(&json!({"volumes": shown})))
}

pub async fn inspect(service: App, PathId(name): PathId<Name>) -> Result<Response, ApiError> {
    Ok(reply::value(&show(&service, &service.volume(&name).await?)))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NewVolume {
    labels: BTreeMap<String, String>,
    options: BTreeMap<String, String>,
}

pub async fn create(
    service: App,
    PathId(name): PathId<Name>,
    Json(volume, _): Json<NewVolume>,
) -> Result<Response, ApiError> {
    let invalid = |error| Code::InvalidRequest.because(format!("options: {error}"));
    let backing = Backing::of(volume.options).map_err(invalid)?;
    let is_new = service
        .create_volume(&name, volume.labels, backing, false)
        .await?;
    let mut response = inspect(service, PathId(name)).await?;
    if is_new {
        *response.status_mut() = StatusCode::CREATED;
    }
    Ok(response)
}

pub async fn delete(service: App, PathId(name): PathId<Name>) -> Result<StatusCode, ApiError> {
    service.remove_volume(&name).await?;
    Ok(StatusCode::NO_CONTENT)
}
