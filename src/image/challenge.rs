//! A server's challenge to show a login, and the answer to it.

use std::collections::BTreeMap;

use serde::Deserialize;
use ureq::http::{Method, Uri};

use super::credentials::Login;
use crate::{
    files::{
        error::failure,
        http::{Body, Client, HttpError, Request, Response, url},
    },
    spec::Size,
};

pub const MAX_REPLY: Size = Size(1 << 20);

/// A `WWW-Authenticate` header, with the scheme and the names in lower case.
#[derive(Debug, PartialEq)]
pub struct Challenge {
    pub scheme: String,
    pub parameters: BTreeMap<String, String>,
}

pub enum Answer {
    /// The value of an `Authorization` header.
    Authorization(String),
    /// The server wants a password, and there is none.
    None,
    /// By the server for tokens.
    Refused(Box<Response>),
}

#[derive(Deserialize)]
struct Grant {
    token: Option<String>,
    access_token: Option<String>,
}

impl Challenge {
    /// The first one of `response` that can be answered.
    pub fn of(response: &Response) -> Option<Self> {
        let headers = response.headers().get_all("www-authenticate").iter();
        let mut all = headers
            .filter_map(|value| value.to_str().ok())
            .map(Self::parse);
        all.find(|challenge| {
            response.status() == 401 && matches!(&*challenge.scheme, "basic" | "bearer")
        })
    }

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

    /// Where tokens are to be had.
    pub fn realm(&self) -> Option<Uri> {
        let realm = self
            .parameters
            .get("realm")
            .filter(|_| self.scheme == "bearer");
        url::parse(realm?).ok()
    }

    pub fn answer(
        &self,
        login: &Login,
        repository: &str,
        client: &Client,
    ) -> Result<Answer, HttpError> {
        let bearer = |token: &str| Answer::Authorization(format!("Bearer {token}"));
        if self.scheme == "basic" {
            return Ok(login.basic().map_or(Answer::None, Answer::Authorization));
        }
        if let Some(token) = login.registry_token() {
            return Ok(bearer(token));
        }
        let response = self.ask_for_token(login, repository, client)?;
        if !response.status().is_success() {
            return Ok(Answer::Refused(response.into()));
        }
        // serde's message could quote the token.
        let grant = serde_json::from_slice::<Grant>(&client.read(response, MAX_REPLY)?).ok();
        let tokens = grant
            .into_iter()
            .flat_map(|grant| [grant.token, grant.access_token]);
        let token = tokens.flatten().find(|token| !token.is_empty());
        Ok(bearer(
            &token.ok_or_else(|| failure("the registry granted no token"))?,
        ))
    }

    fn ask_for_token(
        &self,
        login: &Login,
        repository: &str,
        client: &Client,
    ) -> Result<Response, HttpError> {
        let realm = self.realm();
        let realm = realm.ok_or_else(|| failure("the registry names no server for tokens"))?;
        // A mirror may know the repository by another name than the one that was asked for.
        let own = format!("repository:{repository}:pull");
        let named = self.parameters.get("scope");
        let mut scopes = Vec::from_iter(named.iter().flat_map(|all| all.split_whitespace()));
        if !repository.is_empty() && !scopes.contains(&&*own) {
            scopes.push(&own);
        }
        let service = self.parameters.get("service").map(|name| ("service", name));
        let mut fields = form_urlencoded::Serializer::new(String::new());
        let mut request = Request::default();
        if let Some(token) = login.identity_token() {
            fields
                .append_pair("scope", &scopes.join(" "))
                .extend_pairs(service);
            let form = fields
                .extend_pairs([
                    ("grant_type", "refresh_token"),
                    ("refresh_token", token),
                    ("client_id", "sortie"),
                ])
                .finish();
            let request = Request {
                method: Method::POST,
                headers: &[("content-type", "application/x-www-form-urlencoded")],
                body: Body::Text(&form),
                ..request
            };
            return client.call(&realm, &request);
        }
        fields.extend_pairs(scopes.iter().map(|scope| ("scope", scope)));
        let query = fields.extend_pairs(service).finish();
        let joint = if realm.query().is_some() { '&' } else { '?' };
        request.authorization = login.basic();
        client.call(&url::parse(&format!("{realm}{joint}{query}"))?, &request)
    }
}
