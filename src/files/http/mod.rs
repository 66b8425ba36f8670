//! Blocking HTTP with proxies, redirects, a stall deadline, retries and resumed downloads.

mod download;
mod error;
mod proxy;
mod route;
#[cfg(test)]
mod tests;
pub mod url;

use std::{
    collections::HashMap,
    fs::File,
    io::{Read, Seek, SeekFrom},
    sync::Mutex,
    time::Duration,
};

use ureq::{
    Agent, SendBody,
    http::{Method, Uri},
    tls::{RootCerts, TlsConfig},
};

pub use self::{
    download::{Download, verify},
    error::{HttpError, Retry},
};
use self::{error::Result, route::Route, url::Origin};
use super::{
    error::failure,
    job::{Job, Meter, locked},
};
use crate::spec::{Failure, Size, Span};

const MAX_REDIRECTS: usize = 10;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A server that asks for a longer pause is not tried again.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub type Response = ureq::http::Response<ureq::Body>;

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// `host` is without a port.
pub fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || proxy::ip(host).is_some_and(|ip| ip.is_loopback())
}

/// A bound, and the flag that sets it.
#[derive(Clone, Copy, Debug, PartialEq)]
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

/// A GET unless it has another method.
#[derive(Default)]
pub struct Request<'a> {
    pub method: Method,
    pub headers: &'a [(&'static str, &'a str)],
    /// In place of any login in the URL.
    pub authorization: Option<String>,
    pub body: Body<'a>,
}

#[derive(Clone, Copy, Default)]
pub enum Body<'a> {
    #[default]
    None,
    Text(&'a str),
    /// So many bytes of a file from `start` on. The meter is told how far in the file they have got.
    Part {
        file: &'a File,
        start: u64,
        length: u64,
        meter: &'a Meter,
    },
}

pub struct Client {
    pub job: Job,
    https_only: bool,
    stall: Bound<Span>,
    routes: Mutex<HashMap<Origin, Route>>,
}

impl Client {
    /// With `https_only`, no redirect leads to plain HTTP either.
    pub fn new(https_only: bool, stall: Bound<Span>, job: &Job) -> Self {
        Self {
            job: job.clone(),
            https_only,
            stall,
            routes: Mutex::default(),
        }
    }

    fn route(&self, url: &Uri) -> Result<Route> {
        let origin = Origin::of(url);
        let mut routes = locked(&self.routes);
        if let Some(route) = routes.get(&origin) {
            return Ok(route.clone());
        }
        let deadline = Some(self.stall.value.0.max(Duration::from_millis(1)));
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .user_agent(concat!("sortie/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Each step of a redirect has a proxy and an authorization of its own.
            .max_redirects(0)
            .tls_config(tls.build())
            .timeout_resolve(deadline)
            .timeout_connect(deadline)
            .timeout_recv_response(deadline)
            .timeout_per_read(deadline)
            .timeout_per_write(deadline);
        let route = Route::to(url, config)?;
        let interrupted = route.agent.clone();
        self.job.on_cancel(move || interrupted.shutdown());
        routes.insert(origin, route.clone());
        Ok(route)
    }

    /// One request, whose answer may be a redirect.
    pub fn send(&self, url: &Uri, request: &Request) -> Result<Response> {
        self.job.check()?;
        if self.https_only && !Origin::of(url).tls {
            return Err(HttpError::Downgraded);
        }
        let route = self.route(url)?;
        let login = request.authorization.clone().or_else(|| url::login(url));
        let headers = (request.headers.iter().copied())
            .chain(login.as_deref().map(|login| ("authorization", login)));
        let head = headers.fold(route.request(url), |head, (name, value)| {
            head.header(name, value)
        });
        let head = head.method(request.method.clone());
        let run = || match request.body {
            Body::None => route.agent.run(head.body(())?),
            Body::Text(text) => route.agent.run(head.body(text)?),
            Body::Part {
                mut file,
                start,
                length,
                meter,
            } => {
                file.seek(SeekFrom::Start(start))?;
                let mut part = meter.reader(file.take(length)).after(start);
                let head = head.header("content-length", length);
                route
                    .agent
                    .run(head.body(SendBody::from_reader(&mut part))?)
            }
        };
        run().map_err(|error| match (self.explain(error), &route.proxy) {
            (error @ HttpError::NoTls, _) | (error, None) => error,
            (error, Some(proxy)) => HttpError::ThroughProxy(proxy.variable.clone(), error.into()),
        })
    }

    /// Follows the redirects that begin with `response`, the answer from `url`, by calling `send`.
    pub fn follow(
        &self,
        mut url: Uri,
        mut response: Response,
        send: impl Fn(&Uri) -> Result<Response>,
    ) -> Result<Response> {
        let mut followed = 0;
        while let (301..=303 | 307 | 308, Some(location)) = (
            response.status().as_u16(),
            response.headers().get("location"),
        ) {
            followed += 1;
            if followed > MAX_REDIRECTS {
                return Err(HttpError::TooManyRedirects);
            }
            let next = url::join(&url, &String::from_utf8_lossy(location.as_bytes()));
            url = next.map_err(|error| error.within("its redirect"))?;
            response = send(&url)?;
        }
        Ok(response)
    }

    /// [`Self::send`] with its redirects. No secret of `request` goes to another origin.
    pub fn call(&self, url: &Uri, request: &Request) -> Result<Response> {
        let elsewhere = Request {
            headers: request.headers,
            ..Request::default()
        };
        let same = Request {
            method: request.method.clone(),
            authorization: request.authorization.clone().or_else(|| url::login(url)),
            ..*request
        };
        self.follow(url.clone(), self.send(url, request)?, |next| {
            let stays = Origin::of(next) == Origin::of(url);
            self.send(next, if stays { &same } else { &elsewhere })
        })
    }

    fn explain(&self, error: impl Into<ureq::Error>) -> HttpError {
        HttpError::of_error(error.into(), self.stall)
    }

    /// The whole of a short body.
    pub fn read(&self, response: Response, limit: Size) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let mut body = response.into_body().into_reader().take(limit.0 + 1);
        body.read_to_end(&mut bytes).map_err(|e| self.explain(e))?;
        if bytes.len() as u64 > limit.0 {
            return Err(HttpError::AnswerTooLarge(limit));
        }
        Ok(bytes)
    }

    pub fn retry<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let mut failures = 0;
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(error) => self.pause(error, &mut failures)?,
            }
        }
    }

    /// Waits for the next attempt, or gives up.
    fn pause(&self, error: HttpError, failures: &mut u32) -> Result<()> {
        let Retry::After(asked) = error.retry() else {
            return Err(error);
        };
        let backoff = (FIRST_PAUSE * (1 << *failures)).mul_f64(0.5 + fastrand::f64());
        *failures += 1;
        match asked.unwrap_or(backoff.min(LONGEST_PAUSE)) {
            pause if pause > LONGEST_PAUSE => Err(HttpError::Postponed(error.into(), Span(pause))),
            _ if *failures >= error.attempts() => {
                Err(HttpError::Exhausted(error.into(), *failures))
            }
            pause => Ok(self.job.sleep(pause)?),
        }
    }
}
