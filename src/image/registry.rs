//! A client for the OCI distribution protocol.

use std::{
    collections::HashMap,
    fs::File,
    sync::{Mutex, OnceLock},
};

use ureq::http::{Method, Uri};

use super::{
    ImageError, Settings,
    challenge::{Answer, Challenge, MAX_REPLY},
    credentials::{Credentials, Login},
    error::Result,
    manifest::{Descriptor, MAX_DOCUMENT},
    reference::{DOCKER_HUB, Reference, Version, canonical_registry, host_and_port},
};
use crate::files::{
    digest::Digest,
    error::{failure, printable},
    http::{
        Client, Download, HttpError, Request, Response, Retry, header, is_loopback,
        url::{self, Origin},
        verify,
    },
    job::{Job, Meter, locked},
};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

/// One repository of one registry.
pub struct Registry<'a> {
    pub reference: &'a Reference,
    settings: &'a Settings,
    pub client: Client,
    /// The one on which the registry has answered.
    scheme: OnceLock<&'static str>,
    /// An authorization goes only to the server that asked for it.
    authorizations: Mutex<HashMap<Origin, String>>,
}

const FOR_MANIFEST: &[(&str, &str)] = &[("accept", MANIFEST_TYPES)];

impl<'a> Registry<'a> {
    pub fn new(reference: &'a Reference, settings: &'a Settings, job: &Job) -> Self {
        let stall = settings.stall_bound();
        Self {
            reference,
            settings,
            client: Client::new(!is_insecure(&reference.registry, settings), stall, job),
            scheme: OnceLock::new(),
            authorizations: Mutex::default(),
        }
    }

    /// For a reference without a repository.
    pub fn ping(&self) -> Result<()> {
        Ok(self
            .client
            .retry(|| self.get("", &Request::default()).map(drop))?)
    }

    /// The digest of the manifest, if the registry tells it for a HEAD. Docker Hub counts no HEAD
    /// against its quota. Whatever goes wrong is left for the GET to explain.
    pub fn manifest_digest(&self, version: &Version) -> Option<Digest> {
        let head = &Request {
            method: Method::HEAD,
            headers: FOR_MANIFEST,
            ..Request::default()
        };
        let response = self.get(&format!("manifests/{version}"), head).ok()?;
        header(&response, "docker-content-digest")?.parse().ok()
    }

    pub fn manifest(&self, version: &Version) -> Result<Vec<u8>> {
        let read = self.client.retry(|| {
            let path = format!("manifests/{version}");
            let response = self.get(
                &path,
                &Request {
                    headers: FOR_MANIFEST,
                    ..Request::default()
                },
            )?;
            let stated = header(&response, "docker-content-digest").and_then(|d| d.parse().ok());
            let signed = header(&response, "content-type").is_some_and(|t| t.contains("prettyjws"));
            let json = self.client.read(response, MAX_DOCUMENT)?;
            let expected = match version {
                Version::Digest(digest) => Some(*digest),
                Version::Tag(_) => stated.filter(|_| !signed),
            };
            if let Some(expected) = expected {
                verify(expected, Digest::of(&json)).map_err(|e| e.within("its manifest"))?;
            }
            Ok(json)
        });
        Ok(read?)
    }

    pub fn configuration(&self, digest: Digest) -> Result<Vec<u8>> {
        let read = self.client.retry(|| {
            let response = self.get(&format!("blobs/{digest}"), &Request::default())?;
            let json = self.client.read(response, MAX_DOCUMENT)?;
            verify(digest, Digest::of(&json))?;
            Ok(json)
        });
        read.map_err(|error| ImageError::from(error).within("its configuration"))
    }

    pub fn layer(&self, layer: &Descriptor, file: &File, meter: &Meter) -> Result<()> {
        let download = Download {
            file,
            digest: Some(layer.digest),
            max_bytes: layer.size,
            too_large: failure("it is larger than the manifest says (push the image again)"),
            meter,
        };
        let path = format!("blobs/{}", layer.digest);
        let request = |range: Option<&str>| {
            let header = range.map(|range| ("range", range));
            self.get(
                &path,
                &Request {
                    headers: header.as_slice(),
                    ..Request::default()
                },
            )
        };
        Ok(self.client.download(&download, request)?)
    }

    /// A successful response, after any redirects and challenges. `path` starts in the repository.
    pub fn get(&self, path: &str, request: &Request) -> Result<Response, HttpError> {
        let (url, response) = self.open(path, request)?;
        Ok(self.see_through(url, response, request)?.1)
    }

    /// As [`Self::get`], with the place that the response names, such as that of an upload.
    pub fn get_place(
        &self,
        path: &str,
        request: &Request,
    ) -> Result<(Option<Uri>, Response), HttpError> {
        let (url, response) = self.open(path, request)?;
        self.see_through(url, response, request)
    }

    /// As [`Self::get`], for what lies outside the distribution protocol.
    pub fn get_from(&self, host: &str, target: &str) -> Result<Response, HttpError> {
        let request = &Request::default();
        let (url, response) = self.open_at(host, target, request)?;
        Ok(self.see_through(url, response, request)?.1)
    }

    /// As [`Self::get_place`], for a place that an earlier response has named.
    pub fn at(&self, url: &Uri, request: &Request) -> Result<(Option<Uri>, Response), HttpError> {
        self.see_through(url.clone(), self.send(url, request)?, request)
    }

    fn see_through(
        &self,
        url: Uri,
        response: Response,
        request: &Request,
    ) -> Result<(Option<Uri>, Response), HttpError> {
        let response = self.authorized(&url, response, request)?;
        let send = |url: &Uri| self.authorized(url, self.send(url, request)?, request);
        match self.client.follow(url.clone(), response, send)? {
            response if response.status().is_success() => {
                let place = header(&response, "location").map(|place| url::join(&url, place));
                Ok((place.transpose()?, response))
            }
            response => Err(self.refusal(response, "check the name, and the login's rights")),
        }
    }

    /// The registry's first answer.
    fn open(&self, path: &str, request: &Request) -> Result<(Uri, Response), HttpError> {
        let Reference {
            registry,
            repository,
            ..
        } = self.reference;
        let host = if registry == DOCKER_HUB {
            "registry-1.docker.io"
        } else {
            registry
        };
        let below = format!("{repository}/{path}");
        let target = format!("/v2/{}", below.trim_start_matches('/'));
        self.open_at(host, &target, request)
    }

    /// Plain HTTP is tried only where TLS has never worked.
    fn open_at(
        &self,
        host: &str,
        target: &str,
        request: &Request,
    ) -> Result<(Uri, Response), HttpError> {
        let registry = &self.reference.registry;
        let attempt = |scheme| {
            let url = url::parse(&format!("{scheme}://{host}{target}"))?;
            let response = self.send(&url, request)?;
            if !is_tls_port(&response) {
                self.scheme.get_or_init(|| scheme);
            }
            Ok((url, response))
        };
        if let Some(scheme) = self.scheme.get() {
            return attempt(scheme);
        }
        match attempt("https") {
            Err(error)
                if is_insecure(registry, self.settings)
                    && (error == HttpError::NoTls || error.retry() != Retry::Never) =>
            {
                match attempt("http")? {
                    (_, response) if is_tls_port(&response) => Err(error),
                    answer => Ok(answer),
                }
            }
            Err(HttpError::NoTls) => Err(failure(format!(
                "{host} does not speak HTTPS (allow plain HTTP with --insecure-registry {registry})"
            ))
            .into()),
            answer => answer,
        }
    }

    fn send(&self, url: &Uri, request: &Request) -> Result<Response, HttpError> {
        let request = Request {
            method: request.method.clone(),
            authorization: locked(&self.authorizations).get(&Origin::of(url)).cloned(),
            ..*request
        };
        self.client.send(url, &request)
    }

    /// `response`, or if that is a challenge the one to its answer. Tokens expire, so any request
    /// can meet one.
    fn authorized(
        &self,
        url: &Uri,
        response: Response,
        request: &Request,
    ) -> Result<Response, HttpError> {
        let Some(challenge) = Challenge::of(&response) else {
            return Ok(response);
        };
        let Credentials { login, remedy } = self.credentials(url, &challenge)?;
        let refused = match challenge.answer(&login, &self.reference.repository, &self.client)? {
            Answer::None => response,
            Answer::Refused(response) => *response,
            Answer::Authorization(value) => {
                locked(&self.authorizations).insert(Origin::of(url), value);
                match self.send(url, request)? {
                    response if matches!(response.status().as_u16(), 401 | 403) => response,
                    response => return Ok(response),
                }
            }
        };
        Err(self.refusal(refused, &remedy))
    }

    /// Those of the server at `url`, which after a redirect need not be the registry.
    fn credentials(
        &self,
        url: &Uri,
        challenge: &Challenge,
    ) -> Result<Credentials, crate::spec::Failure> {
        let host = canonical_registry(url::address(url));
        let is_plain = |url: &Uri| !Origin::of(url).tls;
        let exposed = is_plain(url) || challenge.realm().as_ref().is_some_and(is_plain);
        if exposed && !is_insecure(&host, self.settings) {
            return Ok(Credentials {
                login: Login::default(),
                remedy: format!(
                    "a login goes over plain HTTP only with --insecure-registry {host}"
                ),
            });
        }
        if let Some(login) = self
            .settings
            .login
            .clone()
            .filter(|_| host == self.reference.registry)
        {
            return Ok(Credentials {
                login,
                remedy: "check the name, and the login that came with the request".into(),
            });
        }
        let file = self.settings.registry_auth.as_deref();
        let job = &self.client.job;
        Credentials::load(file, &host, &self.reference.repository, job)
    }

    /// `about_login` is the remedy for a refusal of access.
    fn refusal(&self, response: Response, about_login: &str) -> HttpError {
        let remedy = match response.status().as_u16() {
            401 | 403 => format!(" ({about_login})"),
            404 => " (check the name and the tag)".into(),
            _ => String::new(),
        };
        let (head, body) = response.into_parts();
        let body = self.client.read(Response::new(body), MAX_REPLY);
        let reply = body
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok());
        let reply: serde_json::Value = reply.unwrap_or_default();
        let words = reply["errors"][0]["message"].as_str();
        let words = words.map(|words| format!(": {}", printable(words)));
        let detail = words.unwrap_or_default() + &remedy;
        HttpError::of_status(head.status, &head.headers, &detail)
    }
}

/// Whether this is how a server of HTTPS answers plain HTTP. A registry's own errors are JSON.
fn is_tls_port(response: &Response) -> bool {
    let is_json = header(response, "content-type").is_some_and(|kind| kind.contains("json"));
    response.status() == 400 && !is_json
}

/// Whether plain HTTP is allowed to `registry`.
fn is_insecure(registry: &str, settings: &Settings) -> bool {
    let listed = |name: &String| name.trim().eq_ignore_ascii_case(registry);
    is_loopback(host_and_port(registry).0)
        || (settings.mirrors.iter()).any(|mirror| mirror.allows_plain_http_to(registry))
        || settings.insecure_registries.iter().any(listed)
}
