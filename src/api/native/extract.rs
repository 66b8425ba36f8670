//! What a handler takes from a request, each part within its bounds.

use std::{fmt::Display, str::FromStr, sync::Arc};

use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use hyper::{Method, http::request::Parts};
use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    api::body::read_whole,
    service::{ApiError, Code, Permit, Service, lookup::Container},
    spec::{self, Id},
};

/// The container that the path names.
impl FromRequestParts<Arc<Service>> for Container {
    type Rejection = ApiError;

    async fn from_request_parts(
        parts: &mut Parts,
        service: &Arc<Service>,
    ) -> Result<Self, ApiError> {
        let PathId(text) = PathId::from_request_parts(parts, service).await?;
        service.container(text).await
    }
}

/// The id or the name in the path.
pub struct PathId<T = Id>(pub T);

impl<S: Send + Sync, T: FromStr<Err = spec::ValueError>> FromRequestParts<S> for PathId<T> {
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
            .map_err(|why: spec::ValueError| code.because(why.to_string()))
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
pub struct Json<T, const MAX_BYTES: usize = { spec::Spec::MAX_BYTES }>(pub T, pub Option<Permit>);

impl<T: DeserializeOwned + Default, const MAX_BYTES: usize> FromRequest<Arc<Service>>
    for Json<T, MAX_BYTES>
{
    type Rejection = ApiError;

    async fn from_request(request: Request, service: &Arc<Service>) -> Result<Self, ApiError> {
        let (bytes, memory) = read_whole(request.into_body(), MAX_BYTES, service).await?;
        let value = match bytes.trim_ascii() {
            [] => T::default(),
            _ => spec::from_json_within(&bytes, MAX_BYTES)?,
        };
        Ok(Self(value, memory))
    }
}
