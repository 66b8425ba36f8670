//! What a handler takes from a request, each part within its bounds.

use std::{fmt::Display, sync::Arc, time::Duration};

use axum::{
    body::Body,
    extract::{FromRequest, FromRequestParts, Path, Request},
};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::{Method, body::Body as _, http::request::Parts};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::{
    runtime::Handle,
    time::{Instant, timeout_at},
};

use crate::{
    server::{ApiError, Code, Front, admission::Permit, transfer::linger},
    spec::{self, Id, Run, Size, Spec},
};

/// A body up to this size is covered by the bound on connections.
const SMALL_BODY_BYTES: usize = 16 << 10;
const BODY_DEADLINE: Duration = Duration::from_secs(30);

/// The id in the path.
pub struct Container(pub Id);

impl<S: Send + Sync> FromRequestParts<S> for Container {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let code = match parts.method {
            Method::PUT => Code::InvalidSpec,
            _ => Code::NotFound,
        };
        let text = Path::<String>::from_request_parts(parts, state).await;
        let Path(text) = text.map_err(|_| code.because("the id in the path is not UTF-8"))?;
        text.parse()
            .map(Self)
            .map_err(|why| code.because(why.to_string()))
    }
}

/// The query string. As in Docker's API, a parameter without a value is not set.
pub struct Params<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequestParts<S> for Params<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let pairs = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
        let mut given = form_urlencoded::Serializer::new(String::new());
        let given = (given.extend_pairs(pairs.filter(|(_, value)| !value.is_empty()))).finish();
        let input = serde_urlencoded::Deserializer::new(form_urlencoded::parse(given.as_bytes()));
        (serde_path_to_error::deserialize(input).map(Self)).map_err(bad_query)
    }
}

/// The query of a route that takes none.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

pub fn bad_query(reason: impl Display) -> ApiError {
    Code::InvalidRequest.because(format!("query: {:.400}", reason.to_string()))
}

/// A switch in a query, in the spellings of the usual HTTP libraries.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "String")]
pub struct Flag(pub bool);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is neither true nor false")]
pub struct BadFlag(String);

impl TryFrom<String> for Flag {
    type Error = BadFlag;

    fn try_from(text: String) -> Result<Self, BadFlag> {
        match text.to_ascii_lowercase().as_str() {
            "1" | "true" | "yes" => Ok(Self(true)),
            "0" | "false" | "no" | "none" => Ok(Self(false)),
            _ => Err(BadFlag(text)),
        }
    }
}

/// The body, whatever its content type says; an empty one is the default. The permit accounts for
/// a large one until it is dropped.
pub struct Json<T>(pub T, pub Option<Permit>);

impl<T: DeserializeOwned + Default> FromRequest<Arc<Front>> for Json<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, front: &Arc<Front>) -> Result<Self, ApiError> {
        let (bytes, memory) = read_whole(request.into_body(), front).await?;
        let value = match bytes.trim_ascii() {
            [] => T::default(),
            _ => spec::from_json(&bytes)?,
        };
        Ok(Self(value, memory))
    }
}

/// The next bytes of a body, or `None` at its end.
pub async fn next_piece(body: &mut Body) -> Result<Option<Bytes>, ApiError> {
    let broken = |error| Code::InvalidRequest.because(format!("cannot read the body: {error}"));
    let frame = body.frame().await.transpose().map_err(broken)?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

pub async fn read_whole(body: Body, front: &Front) -> Result<(Vec<u8>, Option<Permit>), ApiError> {
    read(body, Spec::MAX_BYTES, |bytes| {
        std::future::ready(front.admission.reserve_body(bytes))
    })
    .await
}

/// The body of a run, which waits until there is memory for it.
pub async fn read_run(body: Body, front: &Front) -> Result<(Vec<u8>, Option<Permit>), ApiError> {
    read(body, Run::MAX_BYTES, |bytes| {
        front.admission.await_room_for_run(bytes)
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
    let too_large = |body| {
        linger(body, &Handle::current());
        let limit = Size(limit as u64);
        Code::TooLarge.because(format!("the body is larger than the limit of {limit}"))
    };
    let late =
        |_| Code::RequestTimeout.because(format!("the body took more than {BODY_DEADLINE:?}"));
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large(body));
    }
    let (exact, mut deadline) = (body.size_hint().exact(), Instant::now() + BODY_DEADLINE);
    let (mut bytes, mut memory) = (Vec::new(), None);
    while let Some(piece) = timeout_at(deadline, next_piece(&mut body))
        .await
        .map_err(late)??
    {
        let length = bytes.len() + piece.len();
        if length > limit {
            return Err(too_large(body));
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
