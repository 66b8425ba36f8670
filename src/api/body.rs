//! Reads a request's body, within the bounds on its size, its time and the server's memory.

use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Body as _;
use tokio::time::{Instant, timeout_at};

use crate::{
    service::{ApiError, Code, Permit, Service},
    spec::{Run, Size},
};

/// A body up to this size is covered by the bound on connections.
const SMALL_BODY_BYTES: usize = 16 << 10;
const BODY_DEADLINE: Duration = Duration::from_secs(30);

/// The next bytes of a body, or `None` at its end.
pub async fn next_piece(body: &mut Body) -> Result<Option<Bytes>, ApiError> {
    let broken = |error| Code::InvalidRequest.because(format!("cannot read the body: {error}"));
    let frame = body.frame().await.transpose().map_err(broken)?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

pub async fn read_whole(
    body: Body,
    limit: usize,
    service: &Service,
) -> Result<(Vec<u8>, Option<Permit>), ApiError> {
    read(body, limit, |bytes| {
        std::future::ready(service.admission.reserve_body(bytes))
    })
    .await
}

/// The body of a run, which waits until there is memory for it.
pub async fn read_run(
    body: Body,
    service: &Service,
) -> Result<(Vec<u8>, Option<Permit>), ApiError> {
    read(body, Run::MAX_BYTES, |bytes| {
        service.admission.await_room_for_run(bytes)
    })
    .await
}

async fn read<F>(
    mut body: Body,
    limit: usize,
    reserve: impl Fn(u32) -> F,
) -> Result<(Vec<u8>, Option<Permit>), ApiError>
where
    F: Future<Output = Result<Permit, ApiError>>,
{
    let too_large = || {
        let limit = Size(limit as u64);
        Code::TooLarge.because(format!("the body is larger than the limit of {limit}"))
    };
    let late =
        |_| Code::RequestTimeout.because(format!("the body took more than {BODY_DEADLINE:?}"));
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    let (exact, mut deadline) = (body.size_hint().exact(), Instant::now() + BODY_DEADLINE);
    let (mut bytes, mut memory) = (Vec::new(), None);
    while let Some(piece) = timeout_at(deadline, next_piece(&mut body))
        .await
        .map_err(late)??
    {
        let length = bytes.len() + piece.len();
        if length > limit {
            return Err(too_large());
        }
        if length > SMALL_BODY_BYTES && memory.is_none() {
            let began = Instant::now();
            memory = Some(reserve(exact.unwrap_or(limit as u64) as u32).await?);
            deadline += began.elapsed();
            bytes.reserve_exact(exact.map_or(0, |exact| exact as usize - bytes.len()));
        }
        bytes.extend_from_slice(&piece);
    }
    Ok((bytes, memory))
}
