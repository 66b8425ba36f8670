//! Logs and events, which are read only as fast as the client takes them.

use std::{convert::Infallible, sync::Arc};

use axum::{body::Body, extract::State, response::Response};
use bytes::Bytes;
use futures_util::stream::{try_unfold, unfold};
use serde::Deserialize;

use super::{
    extract::{Flag, Params, bad_query},
    reply,
};
use crate::{
    output::{Stream, Transcript},
    service::{
        ApiError, Code, ErrorBody, Phase, Service, events::Cursor, logs::LogReader,
        lookup::Container,
    },
};

/// Where the bytes of a log really begin.
const OFFSET: &str = "sortie-offset";
/// Where a stream of events begins.
const CURSOR: &str = "sortie-cursor";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Logs {
    stream: Option<String>,
    offset: u64,
    tail: Option<u64>,
    follow: Flag,
}

pub async fn logs(
    State(service): State<Arc<Service>>,
    container: Container,
    Params(logs): Params<Logs>,
) -> Result<Response, ApiError> {
    let stream = logs.stream.map_or(Ok(Stream::Stdout), |name| name.parse());
    let stream = stream.map_err(bad_query)?;
    let _lease = service.lease_logs(container.attempt());
    let (ids, is_rotated, has_ended) = match &container {
        Container::Launched(id) => {
            let view = service.find(id).await?.view;
            (
                vec![id.clone()],
                view.outline().rotates_logs,
                view.outline().is_settled,
            )
        }
        Container::Workload(workload) => {
            workload.await_brief_start().await;
            let progress = workload.state().progress;
            let is_rotated = workload.definition().spec.log_rotate.is_some();
            (workload.logged_attempts()?, is_rotated, !progress.is_live())
        }
    };
    let transcript = Transcript::of_stream(stream, is_rotated);
    let mut reader = LogReader::new(&service, ids, &transcript, logs.follow.0);
    if has_ended {
        reader.mark_ended();
    }
    let start = reader.seek(logs.offset, logs.tail).await?;
    if let Some(bytes) = reader.read_if_small() {
        return Ok(log_from(start, bytes.into()));
    }
    let pieces = try_unfold((reader, start), async |(mut reader, offset)| {
        let Some(chunk) = reader.next().await?.pop() else {
            return Ok(None);
        };
        // A client counts the bytes, so it must learn of a gap. It may ask again from there.
        if reader.passed_bytes + chunk.offset > offset {
            return Err(Code::Internal.because("rotation has removed the next bytes of the log"));
        }
        let next = offset + chunk.bytes.len() as u64;
        Ok(Some((chunk.bytes, (reader, next))))
    });
    Ok(log_from(start, Body::from_stream(pieces)))
}

fn log_from(offset: u64, bytes: Body) -> Response {
    let mut response = reply::typed(reply::BYTES, bytes);
    response.headers_mut().insert(OFFSET, offset.into());
    response
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Events {
    since: String,
    follow: Option<Flag>,
}

pub async fn events(
    State(service): State<Arc<Service>>,
    Params(events): Params<Events>,
) -> Result<Response, ApiError> {
    let follow = events.follow.is_none_or(|flag| flag.0);
    if !follow {
        service.reached(Phase::Reconciled).await;
    }
    let invalid = |why| bad_query(format_args!("since: {why}"));
    let cursor = match events.since.as_str() {
        "" => service.events.end(),
        "oldest" => service.events.start(),
        text => text.parse().map_err(invalid)?,
    };
    service.events.check(cursor)?;
    let end = (!follow).then(|| service.events.end());
    let lines = unfold(
        (service, Some(cursor)),
        move |(service, cursor)| async move {
            let (bytes, cursor) = match next_events(&service, cursor?, end).await.transpose()? {
                Ok((bytes, cursor)) => (bytes, Some(cursor)),
                Err(error) => (error_line(error), None),
            };
            Some((Ok::<_, Infallible>(bytes), (service, cursor)))
        },
    );
    let mut response = reply::typed(reply::JSON_LINES, Body::from_stream(lines));
    if let Ok(start) = cursor.to_string().parse() {
        response.headers_mut().insert(CURSOR, start);
    }
    Ok(response)
}

/// Waits for some. `None` at `end`, or when a shutdown is complete.
async fn next_events(
    service: &Service,
    mut cursor: Cursor,
    end: Option<Cursor>,
) -> Result<Option<(Bytes, Cursor)>, ApiError> {
    while end.is_none_or(|end| cursor < end) {
        let mut appended = service.events.subscribe();
        let (bytes, after) = service.events.read(cursor).await?;
        if !bytes.is_empty() {
            return Ok(Some((bytes.into(), after)));
        }
        if std::mem::replace(&mut cursor, after) == after {
            let fleet = &service.fleet;
            tokio::select! {
                biased;
                _ = appended.changed() => {}
                () = fleet.until(|| fleet.has_ended().then_some(())) => break,
            }
        }
    }
    Ok(None)
}

/// An error that comes after the head of the response is its last line.
pub fn error_line(error: ApiError) -> Bytes {
    reply::line(&serde_json::to_vec(&ErrorBody { error }).unwrap_or_default())
}
