//! Blocking HTTP with a stall deadline, retries and resumed downloads.

use std::{
    fs::File,
    io::{self, Read},
    net::IpAddr,
    os::unix::fs::FileExt,
    time::Duration,
};

use sha2::{Digest as _, Sha256};
use ureq::{
    Agent,
    config::RedirectAuthHeaders,
    http::{HeaderMap, StatusCode},
    tls::{RootCerts, TlsConfig},
};

use super::{
    digest::Digest,
    error::{Result, failure, printable},
    job::{Job, Meter},
    progress::Action,
};
use crate::spec::{Failure, Size, Span, Stage, cause};

const ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A server that asks for a longer pause is not tried again.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub type Response = ureq::http::Response<ureq::Body>;

/// Why an attempt failed.
pub enum Fault {
    Final(Failure),
    /// Another may succeed, after the pause that the server asked for.
    Passing(Failure, Option<Duration>),
    /// Worth another only if this one brought a download forward.
    Stalled(Failure),
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        Self::Final(failure)
    }
}

impl Fault {
    /// For an answer that is not a success. `detail` is appended as it is.
    pub fn of_status(status: StatusCode, headers: &HeaderMap, detail: &str) -> Self {
        let failure = failure(format!("the server answered {status}{detail}"));
        let pause = headers
            .get("retry-after")
            .and_then(|value| value.to_str().ok()?.parse().ok());
        match status.as_u16() {
            408 | 429 | 500 | 502..=504 => Self::Passing(failure, pause.map(Duration::from_secs)),
            _ => Self::Final(failure),
        }
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// `host` is without a port.
pub fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|address| address.is_loopback())
}

/// A bound, and the flag that sets it.
#[derive(Clone, Copy)]
pub struct Bound<T> {
    pub value: T,
    pub flag: &'static str,
}

impl Bound<Size> {
    pub fn exceeded(self) -> Failure {
        let Self { value, flag } = self;
        failure(format!("it is larger than {value} (raise {flag})"))
    }
}

pub struct Client {
    pub agent: Agent,
    stall: Bound<Span>,
    job: Job,
}

impl Client {
    /// For talking to `host`. With `https_only`, no redirect leads to plain HTTP either.
    pub fn new(host: &str, https_only: bool, stall: Bound<Span>, job: &Job) -> Self {
        let deadline = Some(stall.value.0.max(Duration::from_millis(1)));
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let mut config = Agent::config_builder()
            .user_agent(concat!("sortie/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .https_only(https_only)
            .redirect_auth_headers(RedirectAuthHeaders::Never)
            .tls_config(tls.build())
            .timeout_resolve(deadline)
            .timeout_connect(deadline)
            .timeout_recv_response(deadline)
            .timeout_per_read(deadline)
            .timeout_per_write(deadline);
        if is_loopback(host) {
            config = config.proxy(None);
        }
        let agent = config.build().new_agent();
        let interrupted = agent.clone();
        job.on_cancel(move || interrupted.shutdown());
        let job = job.clone();
        Self { agent, stall, job }
    }

    pub fn fault(&self, error: impl Into<ureq::Error>) -> Fault {
        let Bound { value, flag } = self.stall;
        let refuse = |message: &str| Fault::Final(failure(message));
        match error.into() {
            ureq::Error::Timeout(_) => Fault::Stalled(failure(format!(
                "the server sent nothing for {value} (check the network, or raise {flag})"
            ))),
            ureq::Error::HostNotFound => refuse("the host name is not known (check its spelling)"),
            ureq::Error::RequireHttpsOnly(_) => refuse("the server pointed from HTTPS to HTTP"),
            ureq::Error::Rustls(error) => tls_fault(error),
            ureq::Error::Io(error) if error.kind() == io::ErrorKind::InvalidData => {
                tls_fault(error)
            }
            ureq::Error::Io(error) => {
                let message = format!("the connection failed: {}", cause(&error));
                Fault::Passing(failure(message), None)
            }
            error => refuse(&printable(&error.to_string())),
        }
    }

    /// The whole of a short body.
    pub fn read(&self, response: Response, limit: Size) -> Result<Vec<u8>, Fault> {
        let mut bytes = Vec::new();
        let mut body = response.into_body().into_reader().take(limit.0 + 1);
        body.read_to_end(&mut bytes).map_err(|e| self.fault(e))?;
        if bytes.len() as u64 > limit.0 {
            return Err(failure(format!("the answer is larger than {limit}")).into());
        }
        Ok(bytes)
    }

    pub fn retry<T>(&self, mut attempt: impl FnMut() -> Result<T, Fault>) -> Result<T> {
        let mut failures = 0;
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(fault) => self.pause(fault, &mut failures)?,
            }
        }
    }

    /// Waits for the next attempt, or gives up.
    fn pause(&self, fault: Fault, failures: &mut u32) -> Result<()> {
        let (mut failure, asked) = match fault {
            Fault::Final(failure) | Fault::Stalled(failure) => return Err(failure),
            Fault::Passing(failure, asked) => (failure, asked),
        };
        let backoff = (FIRST_PAUSE * (1 << *failures)).mul_f64(0.5 + fastrand::f64());
        *failures += 1;
        failure.message += &match asked.unwrap_or(backoff) {
            pause if pause > LONGEST_PAUSE => format!(" (try again in {})", Span(pause)),
            _ if *failures == ATTEMPTS => format!(" (tried {ATTEMPTS} times; try again later)"),
            pause => return self.job.sleep(pause),
        };
        Err(failure)
    }

    /// Fills `download.file` from what `request` gives, which is told the `Range` to ask for.
    pub fn download(
        &self,
        download: &Download,
        request: impl Fn(Option<&str>) -> Result<Response, Fault>,
    ) -> Result<()> {
        let mut received = Received::default();
        let (mut failures, mut furthest) = (0, 0);
        loop {
            // Only a digest can show that two halves belong together.
            let resume = download.digest.is_some() && received.bytes > 0;
            let range = resume.then(|| format!("bytes={}-", received.bytes));
            let attempt = request(range.as_deref())
                .and_then(|response| self.receive(response, download, &mut received));
            match attempt {
                Ok(()) => break,
                Err(Fault::Passing(..) | Fault::Stalled(_))
                    if download.digest.is_some() && received.bytes > furthest =>
                {
                    (failures, furthest) = (0, received.bytes);
                    self.job.sleep(FIRST_PAUSE)?;
                }
                Err(fault) => self.pause(fault, &mut failures)?,
            }
        }
        // A cancel can look like the end of a body that has no stated length.
        self.job.check()?;
        let expected = download.digest;
        expected.map_or(Ok(()), |digest| verify(digest, received.hasher.into()))
    }

    fn receive(
        &self,
        response: Response,
        download: &Download,
        received: &mut Received,
    ) -> Result<(), Fault> {
        let Download { file, meter, .. } = download;
        let unsaved = |error| Failure::io(Stage::Provisioning, "cannot save the download", error);
        if response.status() != 206 {
            *received = Received::default();
            file.set_len(0).map_err(unsaved)?;
        }
        let length = response.body().content_length();
        let total = length.map(|length| length.saturating_add(received.bytes));
        meter.begin(Action::Downloading, total);
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; 128 << 10];
        loop {
            if total.unwrap_or(received.bytes) > download.max_bytes {
                return Err(download.too_large.clone().into());
            }
            let chunk = match body.read(&mut buffer).map_err(|error| self.fault(error))? {
                0 => return Ok(()),
                read => &buffer[..read],
            };
            file.write_all_at(chunk, received.bytes).map_err(unsaved)?;
            received.hasher.update(chunk);
            received.bytes += chunk.len() as u64;
            meter.reach(received.bytes).map_err(unsaved)?;
        }
    }
}

fn tls_fault(error: impl std::fmt::Display) -> Fault {
    Fault::Final(failure(format!(
        "TLS failed: {} (for a private certificate authority, add it to the host's or set \
         SSL_CERT_FILE)",
        printable(&error.to_string())
    )))
}

pub struct Download<'a> {
    pub file: &'a File,
    pub digest: Option<Digest>,
    pub max_bytes: u64,
    /// What to say past `max_bytes`.
    pub too_large: Failure,
    pub meter: &'a Meter,
}

#[derive(Default)]
struct Received {
    bytes: u64,
    hasher: Sha256,
}

pub fn verify(expected: Digest, actual: Digest) -> Result<()> {
    if expected == actual {
        return Ok(());
    }
    Err(failure(format!(
        "wrong digest: expected {expected} but got {actual} (the content is damaged or has changed)"
    )))
}
