//! Blocking HTTP with proxies, redirects, a stall deadline, retries and resumed downloads.

mod download;
#[path = "error.rs"]
mod fault;
mod proxy;
mod route;
#[cfg(test)]
mod tests;
pub mod url;

use std::{collections::HashMap, io::Read, sync::Mutex, time::Duration};

use ureq::{
    Agent,
    http::Uri,
    tls::{RootCerts, TlsConfig},
};

pub use self::{
    download::{Download, verify},
    fault::Fault,
};
use self::{route::Route, url::Origin};
use super::{
    error::{Result, failure, within},
    job::{Job, locked},
};
use crate::spec::{Failure, Size, Span};

const MAX_REDIRECTS: usize = 10;
const ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A server that asks for a longer pause is not tried again.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub type Response = ureq::http::Response<ureq::Body>;

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// `host` is without a port.
pub fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || proxy::ip(host).is_some_and(|it| it.is_loopback())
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

/// A GET, or with a form a POST.
#[derive(Default)]
pub struct Request<'a> {
    pub header: Option<(&'static str, &'a str)>,
    /// In place of any login in the URL.
    pub authorization: Option<String>,
    pub form: Option<String>,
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
        let (origin, mut routes) = (Origin::of(url), locked(&self.routes));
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
    pub fn send(&self, url: &Uri, request: &Request) -> Result<Response, Fault> {
        self.job.check()?;
        if self.https_only && !Origin::of(url).tls {
            return Err(failure("the server pointed from HTTPS to HTTP").into());
        }
        let route = self.route(url)?;
        let login = request.authorization.clone().or_else(|| url::login(url));
        let headers =
            (request.header.into_iter()).chain(login.as_deref().map(|it| ("authorization", it)));
        let head = headers.fold(route.request(url), |head, (name, value)| {
            head.header(name, value)
        });
        let run = || match &request.form {
            None => route.agent.run(head.body(())?),
            Some(form) => {
                let head = head.header("content-type", "application/x-www-form-urlencoded");
                route.agent.run(head.method("POST").body(form.as_str())?)
            }
        };
        run().map_err(|error| match (self.fault(error), &route.proxy) {
            (fault, Some(proxy)) => fault.through(&proxy.variable),
            (fault, None) => fault,
        })
    }

    /// Follows the redirects that begin with `response`, the answer from `url`, by calling `send`.
    pub fn follow(
        &self,
        mut url: Uri,
        mut response: Response,
        send: impl Fn(&Uri) -> Result<Response, Fault>,
    ) -> Result<Response, Fault> {
        let mut followed = 0;
        while let (301..=303 | 307 | 308, Some(location)) = (
            response.status().as_u16(),
            response.headers().get("location"),
        ) {
            followed += 1;
            if followed > MAX_REDIRECTS {
                return Err(failure(format!("it is redirected over {MAX_REDIRECTS} times")).into());
            }
            let next = url::join(&url, &String::from_utf8_lossy(location.as_bytes()));
            url = next.map_err(|error| within("its redirect", error))?;
            response = send(&url)?;
        }
        Ok(response)
    }

    /// [`Self::send`] with its redirects. No secret of `request` goes to another origin.
    pub fn call(&self, url: &Uri, request: &Request) -> Result<Response, Fault> {
        let elsewhere = Request {
            header: request.header,
            ..Request::default()
        };
        let same = Request {
            header: request.header,
            authorization: request.authorization.clone().or_else(|| url::login(url)),
            form: request.form.clone(),
        };
        self.follow(url.clone(), self.send(url, request)?, |next| {
            let stays = Origin::of(next) == Origin::of(url);
            self.send(next, if stays { &same } else { &elsewhere })
        })
    }

    fn fault(&self, error: impl Into<ureq::Error>) -> Fault {
        Fault::of_error(error.into(), self.stall)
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
            Fault::NoTls => return Err(failure("the server does not speak HTTPS")),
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
}
