//! `POST /v1/containers/{id}/exec`: one answer with all the output, or frames after an upgrade.

use std::{io, sync::Arc, time::Duration};

use axum::{
    Extension,
    extract::State,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use hyper::{
    HeaderMap, StatusCode, header,
    upgrade::{OnUpgrade, Upgraded},
};
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncWriteExt, copy},
    net::{UnixStream, unix::ReadHalf},
    time::{sleep, timeout},
};

use super::{
    extract::{Container, Json, Params},
    reply,
};
use crate::{
    engine::{
        exec::{Control, Ending, Frame, UPGRADE},
        greet,
        protocol::{Command, Greeting},
    },
    service::{ApiError, Code, Service},
    spec::{ExecSpec, Id, Signal, Span, cause},
};

/// For each stream, in an answer without an upgrade.
const MAX_OUTPUT_BYTES: usize = 1 << 20;
const ACCEPT_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Query {
    timeout: Option<Span>,
}

#[derive(Serialize)]
struct Finished {
    #[serde(flatten)]
    ending: Ending,
    stdout: String,
    stderr: String,
    output_complete: bool,
}

pub async fn run(
    State(service): State<Arc<Service>>,
    Container(id): Container,
    Params(query): Params<Query>,
    headers: HeaderMap,
    upgrade: Option<Extension<OnUpgrade>>,
    Json(spec, _memory): Json<ExecSpec>,
) -> Result<Response, ApiError> {
    spec.validate()?;
    let wanted = headers.get(header::UPGRADE).is_some_and(|it| it == UPGRADE);
    let Some(Extension(upgrade)) = upgrade.filter(|_| wanted) else {
        let engine = open(&service, id, spec).await?;
        let finished = gather(engine, query.timeout).await.map_err(broken)?;
        return Ok(reply::value(&finished));
    };
    if query.timeout.is_some() {
        let message = "`timeout` does not go with an upgrade: send a signal frame, or disconnect";
        return Err(Code::InvalidRequest.because(message));
    }
    let engine = open(&service, id, spec).await?;
    tokio::spawn(async move {
        if let Ok(client) = upgrade.await {
            relay(client, engine).await;
        }
    });
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, UPGRADE)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}

/// Lasts until the engine's last frame is delivered, also if it has stopped taking the client's.
async fn relay(client: Upgraded, mut engine: UnixStream) {
    let (mut from_client, mut to_client) = tokio::io::split(TokioIo::new(client));
    let (mut from_engine, mut to_engine) = engine.split();
    let input = async {
        let _ = copy(&mut from_client, &mut to_engine).await;
        let _ = to_engine.shutdown().await;
        std::future::pending().await
    };
    tokio::select! {
        never = input => never,
        _ = copy(&mut from_engine, &mut to_client) => {}
    }
}

/// Not a transient code, since a client must not repeat a command that may have run.
fn broken(error: io::Error) -> ApiError {
    let cause = cause(&error);
    Code::Internal.because(format!(
        "lost the engine, and the command may still run: {cause}"
    ))
}

pub async fn open(service: &Service, id: Id, spec: ExecSpec) -> Result<UnixStream, ApiError> {
    let engine = service.engine_of(&id).await?;
    if spec.detach || spec.timeout.is_some() {
        // An engine of an earlier release would only hang up.
        service
            .order(&id, Command::Enter { id: id.clone() })
            .await?;
    }
    let accepted = async {
        let mut socket = greet(service.directory(), &engine, &Greeting::Exec { id, spec }).await?;
        io::Result::Ok((Frame::read(&mut socket).await?, socket))
    };
    let accepted = timeout(ACCEPT_DEADLINE, accepted).await;
    match accepted
        .unwrap_or_else(|late| Err(late.into()))
        .map_err(broken)?
    {
        (Frame::Control(Control::Refused(refusal)), _) => Err(refusal.into()),
        (_, socket) => Ok(socket),
    }
}

async fn gather(mut engine: UnixStream, limit: Option<Span>) -> io::Result<Finished> {
    let (reader, mut writer) = engine.split();
    // A command that has already ended takes no frame, and its result is still there to read.
    let _ = Frame::Stdin(Bytes::new()).write(&mut writer).await;
    let mut output = std::pin::pin!(read_to_end(reader));
    tokio::select! {
        finished = &mut output => return finished,
        () = sleep(limit.map_or(Span::MAX, |limit| limit.0)) => {}
    }
    let signal = Signal::KILL;
    let _ = (Frame::Control(Control::Signal { signal }).write(&mut writer)).await;
    let mut finished = output.await?;
    finished.ending.timed_out = true;
    Ok(finished)
}

async fn read_to_end(mut engine: ReadHalf<'_>) -> io::Result<Finished> {
    let (mut stdout, mut stderr, mut output_complete) = (Vec::new(), Vec::new(), true);
    let ending = loop {
        let (kept, bytes) = match Frame::read(&mut engine).await? {
            Frame::Stdout(bytes) => (&mut stdout, bytes),
            Frame::Stderr(bytes) => (&mut stderr, bytes),
            Frame::Control(Control::Ended(ending)) => break ending,
            _ => continue,
        };
        let room = MAX_OUTPUT_BYTES - kept.len();
        output_complete &= bytes.len() <= room;
        kept.extend_from_slice(&bytes[..bytes.len().min(room)]);
    };
    Ok(Finished {
        ending,
        stdout: String::from_utf8_lossy(&stdout).into(),
        stderr: String::from_utf8_lossy(&stderr).into(),
        output_complete,
    })
}
