//! The routes that copy files into and out of a live container, and make an image of it.

use std::{path::PathBuf, sync::Arc};

use axum::{body::Body, extract::State, response::Response};
use hyper::{Method, StatusCode};
use serde::Deserialize;

use super::{
    extract::{Json, Params},
    reply,
};
use crate::{
    api::transfer::{BodyReader, archive},
    service::{ApiError, Service, lookup::Container},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Place {
    path: PathBuf,
}

/// Also for `HEAD`.
pub async fn get(
    State(service): State<Arc<Service>>,
    container: Container,
    Params(place): Params<Place>,
    method: Method,
) -> Result<Response, ApiError> {
    let files = service.files(&container, true).await?;
    let found = files.find(&place.path).await?;
    Ok(archive(&service, files, found, method != Method::HEAD).await)
}

pub async fn put(
    State(service): State<Arc<Service>>,
    container: Container,
    Params(place): Params<Place>,
    body: Body,
) -> Result<StatusCode, ApiError> {
    let body = BodyReader::new(body);
    let files = service.files(&container, true).await?;
    service.unpack(&files, &place.path, None, body).await?;
    Ok(StatusCode::OK)
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Commit {
    name: String,
}

pub async fn commit(
    State(service): State<Arc<Service>>,
    container: Container,
    body: Json<Commit>,
) -> Result<Response, ApiError> {
    Ok(reply::value(
        &service.commit(&container, &body.0.name).await?,
    ))
}
