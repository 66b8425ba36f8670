//! What went wrong with a request, and whether another is worth making.

use std::{
    io,
    time::{Duration, SystemTime},
};

use ureq::http::{HeaderMap, StatusCode};

use super::{Bound, MAX_REDIRECTS};
use crate::{
    files::error::{failure, printable},
    spec::{Failure, Size, Span, cause},
};

pub type Result<T, E = HttpError> = std::result::Result<T, E>;

/// No message repeats a URL, which may hold a password.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum HttpError {
    #[error("the server answered {status}{detail}")]
    Status {
        status: StatusCode,
        detail: String,
        retry_after: Option<Duration>,
    },
    #[error("the proxy answered 407 Proxy Authentication Required (check the login in its URL)")]
    ProxyLogin,
    #[error(
        "{0} names no proxy (write [SCHEME://][USER:PASSWORD@]HOST[:PORT], with http, https, \
         socks4, socks4a or socks5, and with %XX for a password's punctuation)"
    )]
    NotAProxy(String),
    #[error("the server sent nothing for {} (check the network, or raise {})", .0.value, .0.flag)]
    Stalled(Bound<Span>),
    #[error("the host name is not known (check its spelling)")]
    UnknownHost,
    #[error("the connection failed: {0}")]
    Broken(String),
    /// What the server sent in place of a handshake is not TLS.
    #[error("the server does not speak HTTPS")]
    NoTls,
    #[error(
        "TLS failed: {0} (for a private certificate authority, add it to the host's or set SSL_CERT_FILE)"
    )]
    Tls(String),
    #[error("the server pointed from HTTPS to HTTP")]
    Downgraded,
    #[error("it is redirected over {MAX_REDIRECTS} times")]
    TooManyRedirects,
    #[error("the answer is larger than {0}")]
    AnswerTooLarge(Size),
    /// The first field is the variable that names the proxy.
    #[error("through {0}: {1}")]
    ThroughProxy(String, Box<Self>),
    #[error("{0} (try again in {1})")]
    Postponed(Box<Self>, Span),
    #[error("{0} (tried {1} times; try again later)")]
    Exhausted(Box<Self>, u32),
    #[error("{}", .0.message)]
    Failed(#[from] Failure),
}

/// Whether another attempt is worth making.
#[derive(PartialEq)]
pub enum Retry {
    Never,
    /// After the pause that the server has asked for, if any.
    After(Option<Duration>),
    /// Only if the attempt that failed has brought a download forward.
    IfAdvancing,
}

impl HttpError {
    /// For an answer that is not a success. `detail` is appended as it is.
    pub fn of_status(status: StatusCode, headers: &HeaderMap, detail: &str) -> Self {
        if status == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            return Self::ProxyLogin;
        }
        let asked = headers.get("retry-after");
        Self::Status {
            status,
            detail: detail.into(),
            retry_after: asked.and_then(|value| pause_of(value.to_str().ok()?)),
        }
    }

    pub(super) fn of_error(error: ureq::Error, stall: Bound<Span>) -> Self {
        match error {
            ureq::Error::Timeout(_) => Self::Stalled(stall),
            ureq::Error::HostNotFound => Self::UnknownHost,
            ureq::Error::BadUri(_) => failure("the URL is not valid").into(),
            ureq::Error::ConnectProxyFailed(reason) => Self::Broken(printable(&reason)),
            ureq::Error::Rustls(error) => Self::of_tls(&error),
            ureq::Error::Io(error) => {
                tls_error(&error).map_or_else(|| Self::Broken(cause(&error)), Self::of_tls)
            }
            error => failure(printable(&error.to_string())).into(),
        }
    }

    fn of_tls(error: &rustls::Error) -> Self {
        match error {
            rustls::Error::InvalidMessage(_) => Self::NoTls,
            error => Self::Tls(printable(&error.to_string())),
        }
    }

    /// How many attempts may end so. Those against a limit on the rate are spread over about a minute.
    pub(super) fn attempts(&self) -> u32 {
        match self {
            Self::Status { status, .. } if *status == StatusCode::TOO_MANY_REQUESTS => 9,
            Self::ThroughProxy(_, error) => error.attempts(),
            _ => 4,
        }
    }

    pub fn retry(&self) -> Retry {
        match self {
            Self::Status {
                status,
                retry_after,
                ..
            } if matches!(status.as_u16(), 408 | 429 | 500 | 502..=504) => {
                Retry::After(*retry_after)
            }
            Self::Broken(_) => Retry::After(None),
            Self::Stalled(_) | Self::UnknownHost => Retry::IfAdvancing,
            Self::ThroughProxy(_, error) => error.retry(),
            _ => Retry::Never,
        }
    }
}

impl From<HttpError> for Failure {
    fn from(error: HttpError) -> Self {
        match error {
            HttpError::Failed(failure) => failure,
            error => failure(error.to_string()),
        }
    }
}

/// `Retry-After` is a number of seconds, or a date.
fn pause_of(retry_after: &str) -> Option<Duration> {
    if let Ok(seconds) = retry_after.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = httpdate::parse_http_date(retry_after).ok()?;
    let left = date.duration_since(SystemTime::now()).unwrap_or_default();
    Some(Duration::from_secs(left.as_secs_f64().ceil() as u64))
}

fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}
