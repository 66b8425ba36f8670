//! The way to one origin: direct, through a proxy's tunnel, or by asking a proxy for the page.

use ureq::{
    Agent, Error,
    config::ConfigBuilder,
    http::{Uri, request::Builder},
    typestate::AgentScope,
    unversioned::{
        resolver::DefaultResolver,
        transport::{
            Buffers, ConnectionDetails, Connector, DefaultConnector, NextTimeout, Transport,
        },
    },
};

use super::{
    error::Result,
    proxy::{self, Proxy},
    url::{self, Origin},
};
use crate::files::error::failure;

#[derive(Clone)]
pub struct Route {
    pub agent: Agent,
    pub proxy: Option<Proxy>,
}

impl Route {
    pub fn to(url: &Uri, config: ConfigBuilder<AgentScope>) -> Result<Self> {
        let variable = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into());
        let proxy = proxy::choose(&Origin::of(url), variable)?;
        let agent = match &proxy {
            None => config.proxy(None).build().new_agent(),
            Some(proxy) if forwards(proxy, url) => {
                let config = config.proxy(None).max_idle_connections(0).build();
                let origin = Forward(format!("http://{}", url::address(url)));
                let connector = DefaultConnector::new().chain(origin);
                Agent::with_parts(config, connector, DefaultResolver::default())
            }
            Some(Proxy { variable, url }) => {
                let unusable = |error| failure(format!("cannot use {variable}: {error}"));
                let tunnel = ureq::Proxy::new(&url.to_string()).map_err(unusable)?;
                config.proxy(Some(tunnel)).build().new_agent()
            }
        };
        Ok(Self { agent, proxy })
    }

    /// The start of a request for `url`, without the login that may be in that.
    pub fn request(&self, url: &Uri) -> Builder {
        let forwarder = self.proxy.as_ref().filter(|proxy| forwards(proxy, url));
        let peer = forwarder.map_or(url, |proxy| &proxy.url);
        let scheme = peer.scheme_str().unwrap_or_default();
        let address = url::address(peer);
        let mut request = Builder::new().uri(format!("{scheme}://{address}{}", url::target(url)));
        if let Some(proxy) = forwarder {
            request = request.header("host", url::address(url));
            if let Some(login) = url::login(&proxy.url) {
                request = request.header("proxy-authorization", login);
            }
        }
        request
    }
}

/// ureq would ask for a tunnel here too, which most proxies grant only to port 443.
fn forwards(proxy: &Proxy, url: &Uri) -> bool {
    !Origin::of(url).tls && matches!(proxy.url.scheme_str(), Some("http" | "https"))
}

/// Puts this origin before the path of a connection's only request.
#[derive(Debug)]
struct Forward(String);

#[derive(Debug)]
struct Forwarded {
    /// Until the request's first line has been sent.
    origin: Option<String>,
    to_proxy: Box<dyn Transport>,
}

impl Connector<Box<dyn Transport>> for Forward {
    type Out = Forwarded;

    fn connect(
        &self,
        _: &ConnectionDetails,
        connected: Option<Box<dyn Transport>>,
    ) -> Result<Option<Forwarded>, Error> {
        let origin = Some(self.0.clone());
        Ok(connected.map(|to_proxy| Forwarded { origin, to_proxy }))
    }
}

impl Transport for Forwarded {
    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        let Some(origin) = self.origin.take() else {
            return self.to_proxy.transmit_output(amount, timeout);
        };
        let output = self.buffers().output();
        let mut head = output[..amount].to_vec();
        let path = head.iter().position(|byte| *byte == b'/').unwrap_or(0);
        head.splice(path..path, origin.bytes());
        for piece in head.chunks(output.len()) {
            self.buffers().output()[..piece.len()].copy_from_slice(piece);
            self.to_proxy.transmit_output(piece.len(), timeout)?;
        }
        Ok(())
    }

    fn buffers(&mut self) -> &mut dyn Buffers {
        self.to_proxy.buffers()
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.to_proxy.await_input(timeout)
    }

    /// So that it is never used for a second request.
    fn is_open(&mut self) -> bool {
        self.origin.is_some() && self.to_proxy.is_open()
    }

    fn is_tls(&self) -> bool {
        self.to_proxy.is_tls()
    }
}
