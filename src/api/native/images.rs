//! The routes about an image of the store.

use std::sync::Arc;

use axum::{extract::State, response::Response};
use serde::Deserialize;
use serde_json::json;

use super::{
    extract::{Json, Params},
    reply,
};
use crate::{
    image::ImageError,
    service::{ApiError, Service},
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Which {
    image: String,
}

pub async fn history(
    service: State<Arc<Service>>,
    Params(which): Params<Which>,
) -> Result<Response, ApiError> {
    Ok(reply::value(
        &json!({"history": service.images.history(&which.image).await?}),
    ))
}

pub async fn push(service: State<Arc<Service>>, body: Json<Which>) -> Result<Response, ApiError> {
    let name = body.0.image.parse().map_err(ImageError::from)?;
    Ok(reply::value(
        &service.images.store().push(&name, |_| {}).await?,
    ))
}
