//! The routes that give a container input, and its terminal a size.

use std::sync::Arc;

use axum::{body::Body, extract::State, response::Response};
use hyper::StatusCode;
use serde::Deserialize;

use super::{
    containers::order_live,
    extract::{Container, Flag, Json, Params},
};
use crate::{
    api::body::next_piece,
    engine::protocol::Command,
    service::{ApiError, Service},
    spec::{Base64, Id, blueprint::TerminalSize},
};

impl Service {
    /// It has no deadline, since it lasts until the container reads. No bytes end the input.
    pub async fn write_input(&self, id: &Id, bytes: &[u8]) -> Result<(), ApiError> {
        let command = Command::Input {
            id: id.clone(),
            bytes: Base64(bytes.into()),
        };
        Ok(self.client_of(id).await?.call(command).await.map(drop)?)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Stdin {
    close: Flag,
}

pub async fn stdin(
    service: State<Arc<Service>>,
    Container(id): Container,
    Params(stdin): Params<Stdin>,
    mut body: Body,
) -> Result<StatusCode, ApiError> {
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
    Container(id): Container,
    size: Json<TerminalSize>,
) -> Result<Response, ApiError> {
    order_live(
        &service,
        &id,
        Command::Resize {
            id: id.clone(),
            size: size.0,
        },
    )
    .await
}
