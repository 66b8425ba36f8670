//! Web addresses: reading them, following a reference from one, and showing one without its secrets.

use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use ureq::http::{Uri, uri::Scheme};

use crate::files::error::{Result, failure, printable};

/// Encoded, like letters outside ASCII, as a browser does with a pasted address.
const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

/// Whom a request goes to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    pub tls: bool,
    /// In lower case, and with brackets around an IPv6 address.
    pub host: String,
    pub port: u16,
}

impl Origin {
    pub fn of(url: &Uri) -> Self {
        let tls = url.scheme() == Some(&Scheme::HTTPS);
        Self {
            tls,
            host: url.host().unwrap_or_default().to_ascii_lowercase(),
            port: url.port_u16().unwrap_or(if tls { 443 } else { 80 }),
        }
    }
}

/// An `http` or `https` address. The error does not repeat it.
pub fn parse(text: &str) -> Result<Uri> {
    let invalid = |why: &dyn std::fmt::Display| failure(format!("the URL is not valid: {why}"));
    let url = utf8_percent_encode(text.trim(), UNSAFE).to_string();
    let url: Uri = url.parse().map_err(|error| invalid(&error))?;
    if !matches!(url.scheme_str(), Some("http" | "https")) {
        return Err(invalid(&"it is neither http:// nor https://"));
    }
    match has_host_and_port(&url) {
        true => Ok(url),
        false => Err(invalid(
            &"it has no host, or a bad port (in a password, write / as %2F)",
        )),
    }
}

/// `Uri` takes a port that is no number for none.
pub fn has_host_and_port(url: &Uri) -> bool {
    let host = url.host().unwrap_or_default();
    let no_port = address(url)
        .strip_prefix(host)
        .is_some_and(|rest| matches!(rest, "" | ":"));
    !host.is_empty() && (no_port || url.port().is_some())
}

/// The host, and the port if one is written.
pub fn address(url: &Uri) -> &str {
    let authority = url.authority().map_or("", |authority| authority.as_str());
    authority.rsplit('@').next().unwrap_or_default()
}

/// The path and the query.
pub fn target(url: &Uri) -> String {
    let query = url.query().map(|query| format!("?{query}"));
    format!("{}{}", url.path(), query.unwrap_or_default())
}

/// The user and password in `url`, as the value of an `Authorization` header.
pub fn login(url: &Uri) -> Option<String> {
    let (login, _) = url.authority()?.as_str().rsplit_once('@')?;
    let mut pair = Vec::from_iter(percent_decode_str(login));
    pair.extend((!login.contains(':')).then_some(b':'));
    Some(format!("Basic {}", BASE64_STANDARD.encode(pair)))
}

/// What `reference` means on the page at `base`, by RFC 3986.
pub fn join(base: &Uri, reference: &str) -> Result<Uri> {
    let reference = reference.trim().split('#').next().unwrap_or_default();
    let scheme = base.scheme_str().unwrap_or_default();
    let (path, query) = reference.split_at(reference.find('?').unwrap_or(reference.len()));
    let target = match path.split('/').next() {
        Some(first) if first.contains(':') => return parse(reference),
        _ if path.starts_with("//") => return parse(&format!("{scheme}:{reference}")),
        _ if reference.is_empty() => target(base),
        _ if path.is_empty() => format!("{}{query}", base.path()),
        _ if path.starts_with('/') => without_dots(path) + query,
        _ => {
            let (directory, _) = base.path().rsplit_once('/').unwrap_or_default();
            without_dots(&format!("{directory}/{path}")) + query
        }
    };
    let authority = base.authority().map_or("", |authority| authority.as_str());
    parse(&format!("{scheme}://{authority}{target}"))
}

fn without_dots(path: &str) -> String {
    let mut kept = Vec::new();
    for name in path.split('/').skip(1) {
        match name {
            "." => {}
            ".." => drop(kept.pop()),
            name => kept.push(name),
        }
    }
    kept.extend((path.ends_with("/.") || path.ends_with("/..")).then_some(""));
    format!("/{}", kept.join("/"))
}

/// A URL without its login and query, which often are secrets.
pub fn shown(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else {
        return printable(url);
    };
    let (authority, after) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    // A password with one of those three in it reads as a port and a path.
    if authority.contains(':') && after.contains('@') {
        return printable(&format!("{scheme}://..."));
    }
    let host = authority.rsplit('@').next().unwrap_or_default();
    let path = after.split(['?', '#']).next().unwrap_or_default();
    printable(&format!("{scheme}://{host}{path}"))
}
