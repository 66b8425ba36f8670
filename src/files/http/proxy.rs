//! Which proxy a request goes through. The variables mean what they do to Go, and so to Docker.

use std::net::IpAddr;

use ureq::http::Uri;

use super::{
    HttpError,
    error::Result,
    is_loopback,
    url::{self, Origin},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Proxy {
    /// The one that names it. Errors show that and not the URL, which may hold a password.
    pub variable: String,
    pub url: Uri,
}

/// `environment` gives the value of a variable. A setting that cannot be followed is an error.
pub fn choose(to: &Origin, environment: impl Fn(&str) -> Option<String>) -> Result<Option<Proxy>> {
    let setting = |name: &str| {
        let spellings = [name.to_owned(), name.to_ascii_lowercase()];
        spellings.into_iter().find_map(|name| {
            let value = environment(&name).filter(|value| !value.trim().is_empty())?;
            Some((name, value))
        })
    };
    let own = setting(if to.tls { "HTTPS_PROXY" } else { "HTTP_PROXY" });
    let Some((variable, value)) = own.or_else(|| setting("ALL_PROXY")) else {
        return Ok(None);
    };
    let (_, exceptions) = setting("NO_PROXY").unwrap_or_default();
    if is_loopback(&to.host) || exceptions.split(',').any(|entry| exempts(entry, to)) {
        return Ok(None);
    }
    match parse(&value) {
        Some(url) => Ok(Some(Proxy { variable, url })),
        None => Err(HttpError::NotAProxy(variable)),
    }
}

fn parse(value: &str) -> Option<Uri> {
    let (scheme, rest) = value
        .trim()
        .split_once("://")
        .unwrap_or(("http", value.trim()));
    let scheme = match &*scheme.to_ascii_lowercase() {
        // Go lets the proxy look up the name, which a host behind one often cannot.
        "socks" | "socks5" | "socks5h" => "socks5h".into(),
        known @ ("http" | "https" | "socks4" | "socks4a") => known.to_owned(),
        _ => return None,
    };
    let url: Uri = format!("{scheme}://{rest}").parse().ok()?;
    (url::has_host_and_port(&url) && !url::target(&url).contains('@')).then_some(url)
}

/// Whether one entry of `NO_PROXY` covers `to`.
fn exempts(entry: &str, to: &Origin) -> bool {
    let entry = entry.trim().to_ascii_lowercase();
    let address = ip(&to.host);
    if let Some((network, bits)) = entry.split_once('/') {
        let known = address.zip(ip(network)).zip(bits.parse().ok());
        return known.is_some_and(|((address, network), bits)| is_in(address, network, bits));
    }
    let with_port = entry.rsplit_once(':').filter(|_| ip(&entry).is_none());
    let (host, port) = with_port.unwrap_or((&entry, ""));
    let domain = host.strip_prefix('*').filter(|rest| rest.starts_with('.'));
    let domain = domain.unwrap_or(host);
    let covers = match to.host.strip_suffix(domain) {
        _ if address.is_some() => address == ip(host),
        Some(before) if domain.starts_with('.') => !before.is_empty(),
        Some(before) => !domain.is_empty() && (before.is_empty() || before.ends_with('.')),
        None => false,
    };
    entry == "*" || covers && (port.is_empty() || port.parse() == Ok(to.port))
}

pub fn ip(host: &str) -> Option<IpAddr> {
    let bare = host
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'));
    let address: IpAddr = bare.unwrap_or(host).parse().ok()?;
    Some(address.to_canonical())
}

fn is_in(address: IpAddr, network: IpAddr, bits: u32) -> bool {
    let same_bits = match (address, network) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return false,
    };
    same_bits >= bits
}
