//! The forms of Docker's requests and answers.

mod fields;
mod filters;
mod hijack;
mod websocket;

use std::{
    fmt::Display,
    str::FromStr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use axum::{
    body::Body,
    extract::Request,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use hyper::{HeaderMap, StatusCode, upgrade::OnUpgrade};
use serde_json::Value;
use tokio::sync::mpsc;

pub use self::{
    fields::{Fields, Object, Words},
    filters::Filters,
    hijack::{DetachKeys, Input, Typed, content_type, frame},
};
use super::{Error, Result};
use crate::{
    api::{body::read_whole, reply},
    service::{Service, Shared, workload::Workload},
    spec::{Span, Spec, Timestamp},
};

/// What Docker shows for a moment that has not come.
const NEVER: &str = "0001-01-01T00:00:00Z";

/// One request.
pub struct Call {
    pub service: Arc<Service>,
    /// The minor number of the API's version.
    pub version: u8,
    pub headers: HeaderMap,
    body: Shared<Body>,
    query: Vec<(String, String)>,
    upgrade: Option<OnUpgrade>,
}

impl Call {
    pub fn new(service: Arc<Service>, version: u8, request: Request) -> Self {
        let (mut parts, body) = request.into_parts();
        let query = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
        let query = query
            .into_owned()
            .filter(|(_, value)| !value.is_empty())
            .collect();
        Self {
            service,
            version,
            upgrade: parts.extensions.remove(),
            headers: parts.headers,
            body: Shared::new(body),
            query,
        }
    }

    pub fn take_body(&self) -> Body {
        std::mem::take(&mut self.body.lock())
    }

    pub fn all(&self, name: &str) -> Vec<&str> {
        self.query
            .iter()
            .filter(|(key, _)| key == name)
            .map(|(_, value)| &**value)
            .collect()
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.all(name).first().copied()
    }

    pub fn flag(&self, name: &str) -> bool {
        let is_off = |text: &str| {
            ["0", "no", "false", "none"]
                .iter()
                .any(|off| text.trim().eq_ignore_ascii_case(off))
        };
        self.text(name).is_some_and(|text| !is_off(text))
    }

    pub fn parsed<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        let invalid = |error| Error::invalid(format_args!("invalid {name}: {error}"));
        self.text(name)
            .map(|text| text.parse().map_err(invalid))
            .transpose()
    }

    pub fn required(&self, name: &str) -> Result<&str> {
        self.text(name)
            .ok_or_else(|| Error::invalid(format_args!("the parameter {name} is required")))
    }

    pub fn moment(&self, name: &str) -> Result<Option<Timestamp>> {
        self.text(name)
            .filter(|text| *text != "0")
            .map(moment)
            .transpose()
    }

    pub fn filters(&self, known: &[&str]) -> Result<Filters> {
        Filters::parse(self.text("filters").unwrap_or("{}"), known)
    }

    /// By its name, its id, or the start of its id.
    pub async fn container(&self, name: &str) -> Result<Arc<Workload>> {
        let found = self.service.workload(name).await?;
        found.ok_or_else(|| Error::not_found(format_args!("No such container: {name}")))
    }

    /// The body, which is a JSON object or empty.
    pub async fn fields(&self) -> Result<Fields> {
        self.fields_within(Spec::MAX_BYTES).await
    }

    pub async fn fields_within(&self, max_bytes: usize) -> Result<Fields> {
        let (bytes, _memory) = read_whole(self.take_body(), max_bytes, &self.service).await?;
        match bytes.trim_ascii() {
            [] => Ok(Fields::default()),
            json => Fields::of(
                "",
                serde_json::from_slice(json)
                    .map_err(|error| Error::invalid(format_args!("invalid JSON: {error}")))?,
            ),
        }
    }
}

/// Seconds since 1970, an RFC 3339 time, or a time ago such as `10m`.
pub fn moment(text: &str) -> Result<Timestamp> {
    let since_1970 = || {
        let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
        let nanoseconds = format!("{fraction:0<9.9}").parse().ok()?;
        Some(Timestamp(
            SystemTime::UNIX_EPOCH
                + Duration::new(seconds.parse::<u32>().ok()?.into(), nanoseconds),
        ))
    };
    let ago = || {
        text.parse()
            .ok()
            .map(|Span(ago)| Timestamp::now().earlier_by(ago))
    };
    let found = since_1970().or_else(|| text.parse().ok()).or_else(ago);
    found.ok_or_else(|| {
        Error::invalid(format_args!(
            "invalid time {text:?}: give seconds since 1970"
        ))
    })
}

pub fn unix(time: Timestamp) -> Duration {
    time.since(Timestamp(SystemTime::UNIX_EPOCH))
}

pub fn time(time: Option<Timestamp>) -> String {
    time.map_or_else(
        || NEVER.into(),
        |time| humantime::format_rfc3339_nanos(time.0).to_string(),
    )
}

pub fn json(value: &Value) -> Response {
    reply::value(value)
}

pub fn created(value: &Value) -> Response {
    (StatusCode::CREATED, json(value)).into_response()
}

pub fn status(code: StatusCode) -> Result {
    Ok(code.into_response())
}

pub fn no_content() -> Result {
    status(StatusCode::NO_CONTENT)
}

/// The client has gone.
#[derive(Debug)]
pub struct Gone;

/// The way to one client. A send waits while the client does not read.
#[derive(Clone)]
pub struct Output(mpsc::Sender<Piece>);

/// An error breaks the answer off, so that it cannot pass for whole.
type Piece = Result<Bytes>;

impl Output {
    fn channel() -> (Self, mpsc::Receiver<Piece>) {
        let (sender, receiver) = mpsc::channel(1);
        (Self(sender), receiver)
    }

    /// For a command whose output nobody wants.
    pub fn nowhere() -> Self {
        Self::channel().0
    }

    pub async fn send(&self, bytes: impl Into<Bytes>) -> std::result::Result<(), Gone> {
        self.0.send(Ok(bytes.into())).await.map_err(|_| Gone)
    }

    pub async fn line(&self, value: &Value) -> std::result::Result<(), Gone> {
        self.send(format!("{value}\n")).await
    }

    /// Ends a stream of frames with an error. A terminal's stream has no frame for that.
    pub async fn fail(&self, tty: bool, error: Error) {
        if !tty {
            let _ = self.send(hijack::error_frame(&error.message)).await;
        }
        let _ = self.0.send(Err(error)).await;
    }

    pub async fn gone(&self) {
        self.0.closed().await
    }
}

fn body_of(receiver: mpsc::Receiver<Piece>) -> Body {
    Body::from_stream(futures_util::stream::unfold(
        receiver,
        async |mut pieces| Some((pieces.recv().await?, pieces)),
    ))
}

/// An answer whose head goes out at once, and whose body is what `write` sends. That is dropped when
/// the client goes.
pub fn stream<F: Future + Send + 'static>(
    content_type: &'static str,
    write: impl FnOnce(Output) -> F,
) -> Response {
    let (output, receiver) = Output::channel();
    let writing = write(output.clone());
    tokio::spawn(async move {
        tokio::select! {
            _ = writing => {}
            () = output.gone() => {}
        }
    });
    reply::typed(content_type, body_of(receiver))
}

pub fn json_stream<F: Future + Send + 'static>(write: impl FnOnce(Output) -> F) -> Response {
    stream(reply::JSON, write)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_is_read_in_each_form_that_clients_send() {
        let read = |text| moment(text).map(unix).ok();
        assert_eq!(
            read("1700000000.5"),
            Some(Duration::from_millis(1_700_000_000_500))
        );
        assert_eq!(read("2023-11-14T22:13:20Z"), read("1700000000"));
        assert!(read("10m") < Some(unix(Timestamp::now()) - Duration::from_secs(599)));
        assert_eq!(read("soon"), None);
    }
}
