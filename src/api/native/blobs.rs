//! The routes of the blob store.

use std::{io, sync::Arc};

use axum::{
    body::Body,
    extract::{FromRequestParts, Path, State},
    response::Response,
};
use hyper::{Method, StatusCode, body::Body as _, header, http::request::Parts};
use serde_json::json;

use super::reply;
use crate::{
    api::transfer::{BodyReader, written_by},
    files::{
        error::Context,
        job::{COPIES, Job},
    },
    service::{ApiError, Code, Service},
    spec::Digest,
};

/// The digest in the path.
pub struct Named(Digest);

impl<S: Send + Sync> FromRequestParts<S> for Named {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let text = Path::<String>::from_request_parts(parts, state).await;
        let digest = text
            .map(|text| text.0)
            .unwrap_or_default()
            .parse::<Digest>();
        digest
            .map(Self)
            .map_err(|why| Code::InvalidRequest.because(why.to_string()))
    }
}

pub async fn add(State(service): State<Arc<Service>>, body: Body) -> Result<Response, ApiError> {
    let least = body.size_hint().lower();
    let content = BodyReader::new(body);
    let blobs = service.blobs.clone();
    blobs.check_size(least).map_err(ApiError::of_transfer)?;
    let _turn = service.admission.transfer().await;

    let added = COPIES.run(move |job| blobs.add(content, job), |_| {}).await;
    let (digest, size) = added.map_err(ApiError::of_transfer)?;
    Ok(reply::value(&json!({"blob": digest, "size_bytes": size})))
}

/// Also for `HEAD`.
pub async fn get(
    State(service): State<Arc<Service>>,
    Named(digest): Named,
    method: Method,
) -> Result<Response, ApiError> {
    let blobs = service.blobs.clone();
    let open = move |_: &_| {
        let blob = blobs.open(digest)?;
        // Closing can block too: the last close of a removed blob frees its blocks.
        Ok((blob.size, (method != Method::HEAD).then_some(blob)))
    };
    let (size, blob) = service.on_disk(open).await.map_err(ApiError::of_transfer)?;
    let body = match blob {
        None => Body::empty(),
        Some(mut blob) => {
            let turn = service.admission.transfer().await;
            written_by(async move |to| {
                let mut to = io::BufWriter::with_capacity(128 << 10, to);
                let copy = move |_: &Job| {
                    let copied =
                        io::copy(&mut blob.file, &mut to).and_then(|_| io::Write::flush(&mut to));
                    copied.cannot("send", blob.path)
                };
                (COPIES.run(copy, |_| {}).await, turn).0
            })
        }
    };
    let mut response = reply::typed(reply::BYTES, body);
    response
        .headers_mut()
        .insert(header::CONTENT_LENGTH, size.into());
    Ok(response)
}

pub async fn delete(
    State(service): State<Arc<Service>>,
    Named(digest): Named,
) -> Result<StatusCode, ApiError> {
    let blobs = service.blobs.clone();
    let removed = service.on_disk(move |_| blobs.remove(digest)).await;
    removed
        .map(|()| StatusCode::NO_CONTENT)
        .map_err(ApiError::of_transfer)
}
