//! The logins that come with a request.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::{
    api::docker::{
        Error, Result,
        http::{self, Call},
    },
    image::{Login, canonical_registry},
};

/// Clients use both alphabets of base64, with and without padding.
fn decoded<T: DeserializeOwned>(call: &Call, name: &str) -> Result<Option<T>> {
    let Some(header) = call.headers.get(name).filter(|header| !header.is_empty()) else {
        return Ok(None);
    };
    let text = String::from_utf8_lossy(header.as_bytes())
        .replace('+', "-")
        .replace('/', "_");
    let json = URL_SAFE_NO_PAD.decode(text.trim_end_matches('=')).ok();
    // The parser's message could quote a password.
    (json.and_then(|json| serde_json::from_slice(&json).ok()))
        .ok_or_else(|| Error::invalid(format_args!("{name} is not a login as JSON in base64")))
}

pub fn login(call: &Call) -> Result<Option<Login>> {
    Ok(decoded::<Login>(call, "X-Registry-Auth")?.filter(|login| !login.is_empty()))
}

/// Those for a build, by their registries.
pub fn logins(call: &Call) -> Result<BTreeMap<String, Login>> {
    let all: BTreeMap<String, Login> = decoded(call, "X-Registry-Config")?.unwrap_or_default();
    let usable = all.into_iter().filter(|(_, login)| !login.is_empty());
    Ok(usable
        .map(|(address, login)| (canonical_registry(host_of(&address)), login))
        .collect())
}

fn host_of(address: &str) -> &str {
    let address = address.split_once("://").map_or(address, |(_, rest)| rest);
    address.split('/').next().unwrap_or(address)
}

/// Only checks the login. The client keeps it.
pub async fn log_in(call: Call) -> Result {
    let mut fields = call.fields().await?;
    let address = fields
        .given::<String>("serveraddress")?
        .unwrap_or_else(|| "docker.io".into());
    let registry = host_of(&address);
    // The parser's message could quote a password.
    let login = serde_json::from_value(fields.to_object().into())
        .map_err(|_| Error::invalid("the body is not a login"))?;
    let store = call.service.images.store().with_login(Some(login));
    match store.check_login(registry).await {
        Ok(()) => Ok(http::json(
            &json!({"Status": "Login Succeeded", "IdentityToken": ""}),
        )),
        Err(error) if matches!(error.registry_status(), Some(401 | 403)) => Err(Error::new(
            hyper::StatusCode::UNAUTHORIZED,
            format_args!("unauthorized: login attempt to {registry} failed: {error}"),
        )),
        Err(error) => Err(error.into()),
    }
}
