//! The routes that copy files into and out of a live container, and make an image of it.

use std::{path::PathBuf, sync::Arc};

use axum::{body::Body, extract::State, response::Response};
use hyper::{Method, StatusCode};
use serde::Deserialize;

use super::{
    extract::{Container, Json, Params},
    reply,
};
use crate::{
    api::PathStat,
    service::{ApiError, Service},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Place {
    path: PathBuf,
}

/// Also for `HEAD`.
pub async fn get(
    State(service): State<Arc<Service>>,
    Container(id): Container,
    Params(place): Params<Place>,
    method: Method,
) -> Result<Response, ApiError> {
    let found = service.find_file(&id, &place.path).await?;
    let stat = PathStat::of(&found).to_header();
    let body = match method {
        Method::HEAD => Body::empty(),
        _ => service.pack(found, ()).await,
    };
    let mut response = reply::typed(reply::TAR, body);
    response
        .headers_mut()
        .extend(stat.map(|stat| (PathStat::HEADER, stat)));
    Ok(response)
}

pub async fn put(
    State(service): State<Arc<Service>>,
    Container(id): Container,
    Params(place): Params<Place>,
    body: Body,
) -> Result<StatusCode, ApiError> {
    service
        .unpack(&id, &place.path, body)
        .await
        .map(|()| StatusCode::OK)
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Commit {
    name: String,
}

pub async fn commit(
    State(service): State<Arc<Service>>,
    Container(id): Container,
    body: Json<Commit>,
) -> Result<Response, ApiError> {
    Ok(reply::value(&service.commit(&id, &body.0.name).await?))
}
