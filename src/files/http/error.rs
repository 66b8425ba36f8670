//! What went wrong with a request, and whether another is worth making.

use std::{io, time::Duration};

use ureq::http::{HeaderMap, StatusCode};

use super::Bound;
use crate::{
    files::error::{failure, printable, within},
    spec::{Failure, Span, cause},
};

/// Why an attempt failed.
pub enum Fault {
    Final(Failure),
    /// Another may succeed, after the pause that the server asked for.
    Passing(Failure, Option<Duration>),
    /// Worth another only if this one brought a download forward.
    Stalled(Failure),
    /// What the server sent in place of a handshake is not TLS.
    NoTls,
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        Self::Final(failure)
    }
}

impl Fault {
    /// For an answer that is not a success. `detail` is appended as it is.
    pub fn of_status(status: StatusCode, headers: &HeaderMap, detail: &str) -> Self {
        if status == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            return failure(format!(
                "the proxy answered {status} (check the login in its URL)"
            ))
            .into();
        }
        let failure = failure(format!("the server answered {status}{detail}"));
        let pause = headers
            .get("retry-after")
            .and_then(|value| value.to_str().ok()?.parse().ok());
        match status.as_u16() {
            408 | 429 | 500 | 502..=504 => Self::Passing(failure, pause.map(Duration::from_secs)),
            _ => Self::Final(failure),
        }
    }

    pub(super) fn of_error(error: ureq::Error, stall: Bound<Span>) -> Self {
        let Bound { value, flag } = stall;
        let refuse = |message: &str| Self::Final(failure(message));
        let broken =
            |cause: &str| Self::Passing(failure(format!("the connection failed: {cause}")), None);
        match error {
            ureq::Error::Timeout(_) => Self::Stalled(failure(format!(
                "the server sent nothing for {value} (check the network, or raise {flag})"
            ))),
            ureq::Error::HostNotFound => {
                Self::Stalled(failure("the host name is not known (check its spelling)"))
            }
            // Its text would repeat the URL.
            ureq::Error::BadUri(_) => refuse("the URL is not valid"),
            ureq::Error::ConnectProxyFailed(reason) => broken(&printable(&reason)),
            ureq::Error::Rustls(error) => Self::of_tls(&error),
            ureq::Error::Io(error) => {
                tls_error(&error).map_or_else(|| broken(&cause(&error)), Self::of_tls)
            }
            error => refuse(&printable(&error.to_string())),
        }
    }

    fn of_tls(error: &rustls::Error) -> Self {
        if let rustls::Error::InvalidMessage(_) = error {
            return Self::NoTls;
        }
        Self::Final(failure(format!(
            "TLS failed: {} (for a private certificate authority, add it to the host's or set \
             SSL_CERT_FILE)",
            printable(&error.to_string())
        )))
    }

    /// Says that the request went through the proxy that `variable` names.
    pub(super) fn through(self, variable: &str) -> Self {
        let told = |failure| within(format!("through {variable}"), failure);
        match self {
            Self::Final(failure) => Self::Final(told(failure)),
            Self::Passing(failure, pause) => Self::Passing(told(failure), pause),
            Self::Stalled(failure) => Self::Stalled(told(failure)),
            Self::NoTls => Self::NoTls,
        }
    }
}

fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}
