//! The routes that give a container input, and its terminal a size.

use std::sync::Arc;

use axum::{body::Body, extract::State, response::Response};
use hyper::StatusCode;
use serde::Deserialize;

use super::{
    containers::order_live,
    extract::{Flag, Json, Params},
};
use crate::{
    api::body::next_piece,
    engine::protocol::Command,
    service::{ApiError, Service, lookup::Container},
    spec::blueprint::TerminalSize,
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Stdin {
    close: Flag,
}

pub async fn stdin(
    service: State<Arc<Service>>,
    container: Container,
    Params(stdin): Params<Stdin>,
    mut body: Body,
) -> Result<StatusCode, ApiError> {
    let id = container.attempt();
    while let Some(piece) = next_piece(&mut body).await? {
        if !piece.is_empty() {
            service.write_input(&id, &piece).await?;
        }
    }
    if stdin.close.0 {
        service.write_input(&id, &[]).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

pub async fn resize(
    service: State<Arc<Service>>,
    container: Container,
    Json(size, _): Json<TerminalSize>,
) -> Result<Response, ApiError> {
    order_live(&service, &container, |id| Command::Resize { id, size }).await
}
