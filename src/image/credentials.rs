//! Logins from Docker's configuration file, and a registry's challenge to show one.

use std::{
    collections::BTreeMap,
    env,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;

use super::reference::{Reference, canonical_registry};
use crate::{
    files::error::{Result, failure},
    spec::text,
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: BTreeMap<String, Login>,
    creds_store: Option<String>,
    cred_helpers: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Login {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
    registrytoken: String,
}

pub struct Credentials {
    login: Login,
    /// What to do if the registry refuses them.
    pub remedy: String,
}

impl Credentials {
    /// From `file`, or else from where Docker keeps them, which need not exist.
    pub fn load(file: Option<&Path>, reference: &Reference) -> Result<Self> {
        let home = || env::home_dir().unwrap_or_default().join(".docker");
        let usual = env::var_os("DOCKER_CONFIG").map_or_else(home, PathBuf::from);
        let usual = usual.join("config.json");
        let path = file.unwrap_or(&usual);
        let config = match file.is_some() || path.exists() {
            true => read(path)?,
            false => DockerConfig::default(),
        };
        let registry = &reference.registry;
        let login = (config.auths.into_iter())
            .filter(|(_, login)| !login.is_empty())
            .filter_map(|(key, login)| Some((specificity(&key, reference)?, login)))
            .max_by_key(|(specificity, _)| *specificity);
        let has_helper = config.creds_store.is_some() || config.cred_helpers.contains_key(registry);
        let remedy = match login {
            Some(_) => format!("check the name, and the login for {registry} in {path:?}"),
            None if has_helper => format!(
                "sortie runs no credential helper; put a login for {registry} under \"auths\" in \
                 {path:?}"
            ),
            None => format!("check the name, or add a login for {registry} to {path:?}"),
        };
        let login = login.map(|(_, login)| login).unwrap_or_default();
        Ok(Self { login, remedy })
    }

    /// The value of an `Authorization` header.
    pub fn basic(&self) -> Option<String> {
        let Login {
            auth,
            username,
            password,
            ..
        } = &self.login;
        let pair = match (auth.trim(), username.as_str()) {
            ("", "") => return None,
            ("", _) => BASE64_STANDARD.encode(format!("{username}:{password}")),
            (auth, _) => auth.split_whitespace().collect(),
        };
        Some(format!("Basic {pair}"))
    }

    /// An OAuth refresh token, to be exchanged for access.
    pub fn identity_token(&self) -> Option<&str> {
        Some(&*self.login.identitytoken).filter(|token| !token.is_empty())
    }

    /// A bearer token that the registry takes as it is.
    pub fn registry_token(&self) -> Option<&str> {
        Some(&*self.login.registrytoken).filter(|token| !token.is_empty())
    }
}

impl Login {
    fn is_empty(&self) -> bool {
        [
            &self.auth,
            &self.username,
            &self.identitytoken,
            &self.registrytoken,
        ]
        .iter()
        .all(|field| field.is_empty())
    }
}

fn read(path: &Path) -> Result<DockerConfig> {
    let json = text::read_file(path, 1 << 20).map_err(|error| failure(error.0))?;
    if json.trim().is_empty() {
        return Ok(DockerConfig::default());
    }
    // serde's message could quote a password.
    serde_json::from_str(&json).map_err(|error| {
        let line = error.line();
        failure(format!(
            "{path:?} is not a Docker configuration (correct its line {line})"
        ))
    })
}

/// How closely a key of `auths` names the image, if at all. Docker writes hosts and URLs, and
/// Podman also a host with the start of a repository.
fn specificity(key: &str, reference: &Reference) -> Option<usize> {
    let url = key.split_once("://").map(|(_, rest)| rest);
    let key = url.unwrap_or(key);
    let (host, path) = key.split_once('/').unwrap_or((key, ""));
    let path = if url.is_some() { "" } else { path };
    let fits = Path::new(&reference.repository).starts_with(path);
    (fits && canonical_registry(host) == reference.registry).then_some(path.len())
}

/// A `WWW-Authenticate` header, with the scheme and the names in lower case.
#[derive(Debug, PartialEq)]
pub struct Challenge {
    pub scheme: String,
    pub parameters: BTreeMap<String, String>,
}

impl Challenge {
    pub fn parse(header: &str) -> Self {
        let (scheme, mut rest) = header.trim().split_once(' ').unwrap_or((header, ""));
        let mut parameters = BTreeMap::new();
        while let Some((name, after)) = rest.split_once('=') {
            let (after, end) = after.strip_prefix('"').map_or((after, ','), |a| (a, '"'));
            let value;
            (value, rest) = after.split_once(end).unwrap_or((after, ""));
            let name = name.trim_matches([',', ' ']).to_ascii_lowercase();
            parameters.entry(name).or_insert_with(|| value.to_owned());
        }
        let scheme = scheme.to_ascii_lowercase();
        Self { scheme, parameters }
    }
}
