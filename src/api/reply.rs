//! Responses.

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use serde::Serialize;

use crate::service::{ApiError, Code, ErrorBody};

pub const JSON: &str = "application/json";
pub const JSON_LINES: &str = "application/jsonl";
pub const BYTES: &str = "application/octet-stream";
pub const TAR: &str = "application/x-tar";

pub fn typed(content_type: &'static str, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    let content_type = HeaderValue::from_static(content_type);
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}

/// Ends it with a line feed, for terminals and for JSON Lines.
pub fn line(json: &[u8]) -> Bytes {
    [json, b"\n"].concat().into()
}

pub fn json(json: &[u8]) -> Response {
    typed(JSON, line(json))
}

pub fn value(value: &impl Serialize) -> Response {
    json(&serde_json::to_vec(value).expect("the API's own types are valid JSON"))
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let code = self.code;
        let mut response = value(&ErrorBody { error: self });
        *response.status_mut() = code.status();
        if code.is_transient() || code == Code::HostFull {
            response.headers_mut().insert(RETRY_AFTER, 1.into());
        }
        response.extensions_mut().insert(code);
        response
    }
}
