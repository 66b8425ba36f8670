//! The routes of execs: one answer with all the output, or frames after an upgrade.

use std::{io::Read, sync::Arc};

use axum::{
    Extension,
    extract::State,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use hyper::{
    HeaderMap, StatusCode, header,
    upgrade::{OnUpgrade, Upgraded},
};
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{
    extract::{Flag, Json, Params, PathId},
    reply,
};
use crate::{
    engine::exec::{CHUNK_BYTES, Control, EXEC_ID, Ending, Frame, UPGRADE},
    service::{
        ApiError, Code, Service,
        execs::{Exec, ExecState, Session},
        lookup::Container,
    },
    spec::{Content, ExecSpec, Id, Span, cause},
};

/// For each stream, in an answer without an upgrade.
const MAX_OUTPUT_BYTES: usize = 1 << 20;

type Input = BoxStream<'static, Result<Bytes, ApiError>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Query {
    timeout: Option<Span>,
}

#[derive(Serialize)]
struct Finished<'a> {
    id: &'a Id,
    #[serde(flatten)]
    ending: Ending,
    stdout: Content,
    stderr: Content,
    output_complete: bool,
}

/// Kills the command if its client goes away. It outlasts only the front.
struct Leash(Option<(Arc<Service>, Arc<Exec>)>);

impl Drop for Leash {
    fn drop(&mut self) {
        if let Some((service, exec)) = &self.0 {
            service.kill_exec(exec);
        }
    }
}

pub async fn run(
    State(service): State<Arc<Service>>,
    container: Container,
    Params(query): Params<Query>,
    headers: HeaderMap,
    upgrade: Option<Extension<OnUpgrade>>,
    Json(mut spec, _memory): Json<ExecSpec, { ExecSpec::MAX_BYTES }>,
) -> Result<Response, ApiError> {
    let wanted = headers
        .get(header::UPGRADE)
        .is_some_and(|name| name == UPGRADE);
    let upgrade = upgrade.filter(|_| wanted);
    if upgrade.is_some() && query.timeout.is_some() {
        let message = "`timeout` does not go with an upgrade: send a signal frame, or disconnect";
        return Err(Code::InvalidRequest.because(message));
    }
    spec.validate()?;
    spec.timeout = spec.timeout.into_iter().chain(query.timeout).min();
    let input = match spec.stdin.take() {
        Some(content) => Some(open_input(&service, content).await?),
        None => None,
    };
    let (owner, attempt) = match &container {
        Container::Launched(id) => (service.find(id).await.map(|_| id.clone())?, id.clone()),
        Container::Workload(workload) => {
            workload.await_brief_start().await;
            (workload.id.clone(), workload.running()?)
        }
    };
    let is_detached = spec.detach;
    let exec = service.execs.create(owner, spec, None);
    let leash = Leash((!is_detached).then(|| (service.clone(), exec.clone())));
    let session = service.start_exec(&exec, &attempt, input.is_some()).await?;
    let Some(Extension(upgrade)) = upgrade else {
        let collected = session.collect(input, MAX_OUTPUT_BYTES).await?;
        let [stdout, stderr] = collected.output.map(Content::of);
        return Ok(reply::value(&Finished {
            id: &exec.record.id,
            ending: collected.ending,
            stdout,
            stderr,
            output_complete: collected.is_complete,
        }));
    };
    tokio::spawn(async move {
        if let Ok(client) = upgrade.await {
            relay(client, session, input).await;
        }
        drop(leash);
    });
    let headers = [
        (header::CONNECTION.as_str(), "upgrade"),
        (header::UPGRADE.as_str(), UPGRADE),
        (EXEC_ID, exec.record.id.as_str()),
    ];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}

async fn open_input(service: &Arc<Service>, content: Content) -> Result<Input, ApiError> {
    let digest = match content.inline() {
        Ok(bytes) => return Ok(stream::iter([Ok(Bytes::copy_from_slice(bytes))]).boxed()),
        Err(digest) => digest,
    };
    let blobs = service.blobs.clone();
    let blob = service
        .on_disk(move |_| blobs.open(digest))
        .await
        .map_err(|failure| Code::BlobMissing.because(format!("stdin: {}", failure.message)))?;
    let pieces = stream::try_unfold((service.clone(), blob.file), async |(service, file)| {
        let reading = service.on_disk(move |_| {
            let mut piece = Vec::new();
            (&file)
                .take(CHUNK_BYTES as u64)
                .read_to_end(&mut piece)
                .map(|_| (piece, file))
        });
        let (piece, file) = reading.await.map_err(|error| {
            Code::Internal.because(format!("stdin: cannot read the blob: {}", cause(&error)))
        })?;
        Ok((!piece.is_empty()).then(|| (piece.into(), (service, file))))
    });
    Ok(pieces.boxed())
}

/// Lasts until the engine's last frame is delivered, or the client has gone. `first` precedes the
/// client's own input.
async fn relay(client: Upgraded, mut session: Session, first: Option<Input>) {
    let (mut from_client, mut to_client) = tokio::io::split(TokioIo::new(client));
    let incoming = async {
        let mut first = first.unwrap_or_else(|| stream::empty().boxed());
        while let Some(piece) = first.next().await {
            let piece = piece.ok()?;
            for chunk in piece.chunks(CHUNK_BYTES) {
                session
                    .input
                    .send(Frame::Stdin(piece.slice_ref(chunk)))
                    .await;
            }
        }
        while let Ok(frame) = Frame::read(&mut from_client).await {
            session.input.send(frame).await;
        }
        Some(())
    };
    let outgoing = async {
        while let Ok(frame) = session.output.next().await {
            let is_last = matches!(frame, Frame::Control(Control::Ended(_)));
            if frame.write(&mut to_client).await.is_err() || is_last {
                return;
            }
        }
    };
    tokio::select! {
        biased;
        () = outgoing => {}
        _ = incoming => {}
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Inspect {
    wait: Flag,
    timeout: Option<Span>,
}

#[derive(Serialize)]
struct Shown<'a> {
    id: &'a Id,
    container: &'a Id,
    command: &'a [String],
    running: bool,
    #[serde(flatten)]
    ending: Ending,
}

pub async fn inspect(
    State(service): State<Arc<Service>>,
    PathId(id): PathId,
    Params(query): Params<Inspect>,
) -> Result<Response, ApiError> {
    let exec = service.execs.get(id.as_str());
    let exec = exec.ok_or_else(|| Code::NotFound.because(format!("there is no exec {id}")))?;
    if query.wait.0 {
        let most = query.timeout.map_or(Span::MAX, |most| most.0);
        let _ = timeout(most, exec.until_ended()).await;
    }
    Ok(reply::value(&Shown {
        id: &id,
        container: &exec.record.container,
        command: &exec.record.command,
        running: exec.is_running(),
        ending: match exec.state() {
            ExecState::Ended(ending) => ending,
            ExecState::Created(_) | ExecState::Running(_) => Ending::default(),
        },
    }))
}
