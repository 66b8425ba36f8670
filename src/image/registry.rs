//! A client for the pulling half of the OCI distribution protocol.

use std::{
    fs::File,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use serde::Deserialize;
use ureq::http::Uri;

use super::{
    Settings,
    credentials::{Challenge, Credentials},
    manifest::{self, Descriptor, MAX_DOCUMENT},
    reference::{DOCKER_HUB, Reference, Version, host_and_port},
};
use crate::{
    files::{
        digest::Digest,
        error::{Result, failure, printable, within},
        http::{Bound, Client, Download, Fault, Response, header, is_loopback, verify},
        job::{Job, Meter, locked},
    },
    spec::Size,
};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
const MAX_REPLY: Size = Size(1 << 20);

/// One repository of one registry.
pub struct Registry<'a> {
    reference: &'a Reference,
    settings: &'a Settings,
    client: Client,
    /// Starts out true where plain HTTP is allowed, until the server turns out to speak TLS.
    plain: AtomicBool,
    authorization: Mutex<Option<String>>,
}

impl<'a> Registry<'a> {
    pub fn new(reference: &'a Reference, settings: &'a Settings, job: &Job) -> Self {
        let (host, _) = host_and_port(&reference.registry);
        let allowed = |name: &String| name.eq_ignore_ascii_case(&reference.registry);
        let plain = is_loopback(host) || settings.insecure_registries.iter().any(allowed);
        let stall = Bound {
            value: settings.pull_stall,
            flag: "--pull-stall",
        };
        Self {
            reference,
            settings,
            client: Client::new(host, !plain, stall, job),
            plain: plain.into(),
            authorization: Mutex::default(),
        }
    }

    pub fn manifest(&self, version: &Version) -> Result<Vec<u8>> {
        self.client.retry(|| {
            let path = format!("manifests/{version}");
            let response = self.get(&path, Some(("accept", MANIFEST_TYPES)))?;
            let stated = header(&response, "docker-content-digest").and_then(|d| d.parse().ok());
            let signed = header(&response, "content-type").is_some_and(|t| t.contains("prettyjws"));
            let json = self.client.read(response, MAX_DOCUMENT)?;
            let expected = match version {
                Version::Digest(digest) => Some(*digest),
                Version::Tag(_) => stated.filter(|_| !signed),
            };
            if let Some(expected) = expected {
                verify(expected, Digest::of(&json)).map_err(|e| within("its manifest", e))?;
            }
            Ok(json)
        })
    }

    pub fn configuration(&self, digest: Digest) -> Result<Vec<u8>> {
        let read = self.client.retry(|| {
            let response = self.get(&format!("blobs/{digest}"), None)?;
            let json = self.client.read(response, MAX_DOCUMENT)?;
            verify(digest, Digest::of(&json))?;
            Ok(json)
        });
        read.map_err(|error| within("its configuration", error))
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
        let request = |range: Option<&str>| self.get(&path, range.map(|range| ("range", range)));
        self.client.download(&download, request)
    }

    /// A successful response, after answering a challenge if there is one. Tokens expire, so any
    /// request can meet one.
    fn get(&self, path: &str, extra: Option<(&str, &str)>) -> Result<Response, Fault> {
        let mut response = self.send(path, extra)?;
        if response.status() == 401 && self.answer(&response)? {
            response = self.send(path, extra)?;
        }
        match response.status().is_success() {
            true => Ok(response),
            false => Err(self.refusal(response)),
        }
    }

    fn send(&self, path: &str, extra: Option<(&str, &str)>) -> Result<Response, Fault> {
        let plain = self.plain.load(Relaxed);
        let scheme = if plain { "http" } else { "https" };
        let host = match self.reference.registry.as_str() {
            DOCKER_HUB => "registry-1.docker.io",
            host => host,
        };
        let url = format!("{scheme}://{host}/v2/{}/{path}", self.reference.repository);
        let mut request = self.client.agent.get(url);
        let authorization = locked(&self.authorization).clone();
        let authorization = authorization
            .as_deref()
            .map(|value| ("authorization", value));
        for (name, value) in extra.into_iter().chain(authorization) {
            request = request.header(name, value);
        }
        let result = request.call();
        let speaks_tls = match &result {
            Ok(response) => response.status() == 400 && !is_json(response),
            Err(error) => matches!(error, ureq::Error::Protocol(_)),
        };
        if plain && speaks_tls {
            self.plain.store(false, Relaxed);
            return self.send(path, extra);
        }
        result.map_err(|error| match self.client.fault(error) {
            Fault::Final(mut failure) if failure.message.contains("corrupt message") => {
                failure.message = format!(
                    "{host} does not speak HTTPS (allow plain HTTP with --insecure-registry {host})"
                );
                Fault::Final(failure)
            }
            fault => fault,
        })
    }

    fn credentials(&self) -> Result<Credentials> {
        Credentials::load(self.settings.registry_auth.as_deref(), self.reference)
    }

    /// Whether there is an answer to a challenge in `response`.
    fn answer(&self, response: &Response) -> Result<bool, Fault> {
        // A host that the registry redirected to gets no credentials.
        let redirects = ureq::ResponseExt::get_uri(response).authority();
        let is_registry = redirects.is_some_and(|authority| {
            super::reference::canonical_registry(authority.as_str()) == self.reference.registry
        });
        let challenges = response.headers().get_all("www-authenticate").iter();
        let challenge = (challenges.filter_map(|value| value.to_str().ok()))
            .map(Challenge::parse)
            .find(|challenge| is_registry && matches!(&*challenge.scheme, "basic" | "bearer"));
        let Some(challenge) = challenge else {
            return Ok(false);
        };
        let credentials = self.credentials()?;
        let authorization = match (&*challenge.scheme, credentials.registry_token()) {
            ("basic", _) => credentials.basic(),
            (_, Some(token)) => Some(format!("Bearer {token}")),
            _ => Some(format!("Bearer {}", self.token(&challenge, &credentials)?)),
        };
        let answered = authorization.is_some();
        *locked(&self.authorization) = authorization;
        Ok(answered)
    }

    fn token(&self, challenge: &Challenge, credentials: &Credentials) -> Result<String, Fault> {
        let parameter = |name| challenge.parameters.get(name).map(String::as_str);
        let realm = parameter("realm").and_then(|realm| realm.parse::<Uri>().ok());
        let realm = realm.ok_or_else(|| failure("the registry names no server for tokens"))?;
        let scope = format!("repository:{}:pull", self.reference.repository);
        let mut fields = vec![("scope", scope.as_str())];
        fields.extend(parameter("service").map(|service| ("service", service)));
        let agent = &self.client.agent;
        let result = match (credentials.identity_token(), credentials.basic()) {
            (Some(token), _) => agent.post(realm).send_form(fields.into_iter().chain([
                ("grant_type", "refresh_token"),
                ("refresh_token", token),
                ("client_id", "sortie"),
            ])),
            (None, Some(basic)) => {
                let request = agent.get(realm).query_pairs(fields);
                request.header("authorization", basic).call()
            }
            (None, None) => agent.get(realm).query_pairs(fields).call(),
        };
        let response = result.map_err(|error| self.client.fault(error))?;
        if !response.status().is_success() {
            return Err(self.refusal(response));
        }
        let grant: Grant = manifest::parse("token", &self.client.read(response, MAX_REPLY)?)?;
        let mut tokens = [grant.token, grant.access_token].into_iter().flatten();
        let token = tokens.find(|token| !token.is_empty());
        Ok(token.ok_or_else(|| failure("the registry granted no token"))?)
    }

    fn refusal(&self, response: Response) -> Fault {
        let remedy = match response.status().as_u16() {
            401 | 403 => match self.credentials() {
                Ok(credentials) => format!(" ({})", credentials.remedy),
                Err(failure) => return failure.into(),
            },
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
        Fault::of_status(
            head.status,
            &head.headers,
            &(words.unwrap_or_default() + &remedy),
        )
    }
}

fn is_json(response: &Response) -> bool {
    header(response, "content-type").is_some_and(|kind| kind.contains("json"))
}

#[derive(Deserialize)]
struct Grant {
    token: Option<String>,
    access_token: Option<String>,
}
