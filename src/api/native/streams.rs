//! Logs and events, which are read only as fast as the client takes them.

use std::{convert::Infallible, sync::Arc};

use axum::{body::Body, extract::State, response::Response};
use bytes::Bytes;
use futures_util::stream::unfold;
use serde::Deserialize;

use super::{
    extract::{Container, Flag, Params, bad_query},
    reply,
};
use crate::{
    journal::Lookup,
    output::{Stream, Tail, cached},
    service::{ApiError, Code, ErrorBody, Phase, Service, events::Cursor, find::Place},
    spec::{self, cause},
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
    Container(id): Container,
    Params(logs): Params<Logs>,
) -> Result<Response, ApiError> {
    let stream = logs.stream.map_or(Ok(Stream::Stdout), |name| name.parse());
    let stream = stream.map_err(bad_query)?;
    let found = service.find(&id).await?;
    let folder = service.directory().container(&id);
    let outline = found.view.outline();
    let is_one_final_file = outline.state == spec::State::Finished && !outline.rotates_logs;
    if is_one_final_file
        && logs.offset == 0
        && logs.tail.is_none()
        && let Some(bytes) = cached::read_whole(&stream.path(&folder))
    {
        return Ok(log_from(0, bytes.into()));
    }
    let is_live: Option<Box<dyn Fn() -> bool + Send>> = match found.place {
        Place::Live(_, watch) if logs.follow.0 => Some(Box::new(move || {
            let view = watch.borrow().clone();
            watch.has_changed().is_ok() && view.is_some_and(|it| !it.outline().is_settled)
        })),
        Place::Foreground if logs.follow.0 => {
            let (directory, id) = (service.directory().clone(), id.clone());
            Some(Box::new(move || {
                matches!(directory.lookup(&id), Ok(Lookup::Live(_)) | Err(_))
            }))
        }
        _ => None,
    };
    let opened = service.on_disk(move |_| {
        let earliest = logs
            .tail
            .map_or(Ok(0), |lines| Tail::last_lines(&folder, stream, lines))?;
        Tail::open(&folder, stream, logs.offset.max(earliest), is_live)
    });
    let tail = opened.await.map_err(|error| {
        Code::Internal.because(format!("{id}: cannot read its log: {}", cause(&error)))
    })?;
    let start = tail.start();
    let bytes = unfold(tail, async |mut tail| Some((tail.next().await?, tail)));
    Ok(log_from(start, Body::from_stream(bytes)))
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
