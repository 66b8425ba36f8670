//! Logins from Docker's configuration file, and from the credential helpers that it names.

use std::{
    collections::BTreeMap,
    env,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Deserializer, Serialize};

use super::{
    credential_helper::{self, Reply},
    reference::{DOCKER_HUB, canonical_registry},
};
use crate::{
    files::{
        error::{Result, failure, failure_of},
        job::Job,
    },
    spec::text,
};

const MAX_CONFIG_BYTES: usize = 1 << 20;
/// Where Docker keeps the login for its hub.
const HUB_KEY: &str = "https://index.docker.io/v1/";
/// A login through the browser leaves these beside it. They are not for the registry.
const SESSION_KEYS: [&str; 2] = ["/access-token", "/refresh-token"];
/// The user name with which a helper says that its secret is an identity token.
const TOKEN_USER: &str = "<token>";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    #[serde(deserialize_with = "nullable")]
    auths: BTreeMap<String, Option<Login>>,
    #[serde(deserialize_with = "nullable")]
    creds_store: String,
    #[serde(deserialize_with = "nullable")]
    cred_helpers: BTreeMap<String, String>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Login {
    #[serde(deserialize_with = "nullable")]
    auth: String,
    #[serde(deserialize_with = "nullable")]
    username: String,
    #[serde(deserialize_with = "nullable")]
    password: String,
    #[serde(deserialize_with = "nullable", alias = "identityToken")]
    identitytoken: String,
    #[serde(deserialize_with = "nullable", alias = "registryToken")]
    registrytoken: String,
}

impl std::fmt::Debug for Login {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Login").finish_non_exhaustive()
    }
}

/// To Docker, null is the same as nothing.
pub(super) fn nullable<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    value: D,
) -> Result<T, D::Error> {
    Option::deserialize(value).map(Option::unwrap_or_default)
}

pub struct Credentials {
    pub login: Login,
    /// What to do if the registry refuses them.
    pub remedy: String,
}

impl Credentials {
    /// From `file`, or else from where Docker keeps them, which need not exist. A helper that
    /// fails is an error only in `remedy`, since a public image needs no login.
    pub fn load(file: Option<&Path>, registry: &str, repository: &str, job: &Job) -> Result<Self> {
        let home = || env::home_dir().unwrap_or_default().join(".docker");
        let usual = env::var_os("DOCKER_CONFIG").filter(|dir| !dir.is_empty());
        let usual = usual.map_or_else(home, PathBuf::from).join("config.json");
        let path = file.unwrap_or(&usual);
        let config = match file.is_some() || path.exists() {
            true => read(path)?,
            false => DockerConfig::default(),
        };
        let mut helper_failure = None;
        if let Some(name) = closest(&config.cred_helpers, registry, repository, |_| true)
            .or(Some(&config.creds_store))
            .filter(|name| !name.is_empty())
        {
            let program = format!("docker-credential-{name}");
            match credential_helper::get(&program, docker_key(registry), job) {
                Ok(Some(reply)) if !reply.secret.is_empty() => {
                    let remedy =
                        format!("check the name, and the login for {registry} in {program}");
                    let login = reply.into();
                    return Ok(Self { login, remedy });
                }
                Ok(_) => {}
                Err(error) => helper_failure = Some(format!("{program} failed: {error}")),
            }
        }
        let is_filled =
            |login: &Option<Login>| login.as_ref().is_some_and(|login| !login.is_empty());
        let login = closest(&config.auths, registry, repository, is_filled)
            .cloned()
            .flatten();
        let remedy = helper_failure.unwrap_or_else(|| match login {
            Some(_) => format!("check the name, and the login for {registry} in {path:?}"),
            None => format!("check the name, or add a login for {registry} to {path:?}"),
        });
        let login = login.unwrap_or_default();
        if !(login.auth.is_ascii() && login.registrytoken.is_ascii()) {
            return Err(failure(format!(
                "the login for {registry} in {path:?} has letters outside ASCII in its auth or \
                 token (log in again)"
            )));
        }
        Ok(Self { login, remedy })
    }
}

impl From<Reply> for Login {
    fn from(Reply { username, secret }: Reply) -> Self {
        let mut login = Self::default();
        match username == TOKEN_USER {
            true => login.identitytoken = secret,
            false => (login.username, login.password) = (username, secret),
        }
        login
    }
}

impl Login {
    /// Without a `username`, the `secret` is an identity token.
    pub fn new(username: String, secret: String) -> Self {
        match username.is_empty() {
            true => Self {
                identitytoken: secret,
                ..Self::default()
            },
            false => Self {
                username,
                password: secret,
                ..Self::default()
            },
        }
    }

    /// The value of an `Authorization` header.
    pub fn basic(&self) -> Option<String> {
        let Login {
            auth,
            username,
            password,
            ..
        } = self;
        let pair = match (auth.trim(), username.as_str()) {
            ("", "") => return None,
            ("", _) => BASE64_STANDARD.encode(format!("{username}:{password}")),
            (auth, _) => auth.split_whitespace().collect(),
        };
        Some(format!("Basic {pair}"))
    }

    /// An OAuth refresh token, to be exchanged for access.
    pub fn identity_token(&self) -> Option<&str> {
        Some(&*self.identitytoken).filter(|token| !token.is_empty())
    }

    /// A bearer token that the registry takes as it is.
    pub fn registry_token(&self) -> Option<&str> {
        Some(&*self.registrytoken).filter(|token| !token.is_empty())
    }

    pub fn is_empty(&self) -> bool {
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
    let json = text::read_file(path, MAX_CONFIG_BYTES).map_err(failure_of)?;
    if json.trim().is_empty() {
        return Ok(DockerConfig::default());
    }
    // serde's message could quote a password.
    serde_json::from_str(&json).map_err(|error| {
        let line = error.line();
let column = error.column();
        failure(format!(
            "{path:?} is not a Docker configuration (correct the JSON at line {line}, column {column})"
        ))
    })
}

/// The key under which Docker keeps a registry's login.
fn docker_key(registry: &str) -> &str {
    if registry == DOCKER_HUB {
        HUB_KEY
    } else {
        registry
    }
}

/// The usable entry whose key names the image most closely. Docker's own key goes before any other
/// spelling of the host. Podman also writes a host with the start of a repository.
fn closest<'a, T>(
    entries: &'a BTreeMap<String, T>,
    registry: &str,
    repository: &str,
    is_usable: impl Fn(&T) -> bool,
) -> Option<&'a T> {
    let rank = |key: &str| {
        let url = key.split_once("://").map(|(_, rest)| rest);
        let bare = url.unwrap_or(key);
        let (host, path) = bare.split_once('/').unwrap_or((bare, ""));
        let names_api = url.is_some() || matches!(path.trim_end_matches('/'), "v1" | "v2");
        let path = if names_api { "" } else { path };
        let is_session = url.is_some() && SESSION_KEYS.iter().any(|end| key.ends_with(end));
        let fits = canonical_registry(host) == registry && Path::new(repository).starts_with(path);
        (fits && !is_session).then_some((path.len(), key == docker_key(registry)))
    };
    let usable = entries.iter().filter(|(_, entry)| is_usable(entry));
    let ranked = usable.filter_map(|(key, entry)| Some((rank(key.trim())?, entry)));
    ranked.max_by_key(|(rank, _)| *rank).map(|(_, entry)| entry)
}
