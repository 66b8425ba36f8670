//! `POST /v1/run`.

use std::sync::Arc;

use axum::{body::Body, extract::State, response::Response};
use futures_util::{StreamExt, stream};

use super::{
    extract::{Nothing, Params},
    reply,
};
use crate::{
    api::body::read_run,
    service::{ApiError, Service},
};

pub async fn run(
    State(service): State<Arc<Service>>,
    _: Params<Nothing>,
    body: Body,
) -> Result<Response, ApiError> {
    let (json, memory) = read_run(body, &service).await?;
    let (first, rest) = service.run_job(json, memory).await?.next_part().await?;
    if rest.is_none() {
        return Ok(reply::typed(reply::JSON, first));
    }
    let later = stream::try_unfold(rest, async |rest| match rest {
        Some(answer) => answer.next_part().await.map(Some),
        None => Ok(None),
    });
    let parts = stream::iter([Ok(first)]).chain(later);
    Ok(reply::typed(reply::JSON, Body::from_stream(parts)))
}
