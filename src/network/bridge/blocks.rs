//! The default network. It is made of blocks, each a bridge with a subnet that the host leaves free.
//! All of it blocks.

use std::{
    net::Ipv4Addr,
    sync::PoisonError,
    time::{Duration, Instant},
};

use ipnet::Ipv4Net;

use super::{
    Link, Networks,
    claims::Claims,
    error::{Error, Result},
    first_host,
    link::Plug,
    networks::outlast,
    segment::{Bridge, Segment, open_route},
    subnet::{self, Occupied, Picker},
};
use crate::network::netlink::Route;

/// A block is used for this long before the host's routes are read again.
const TRUSTED: Duration = Duration::from_secs(5);

/// Where the last container went.
#[derive(Clone, Copy)]
pub struct Recent {
    block: Ipv4Net,
    address: Ipv4Addr,
    /// When the block was last found to overlap with nothing.
    checked: Instant,
}

impl Networks {
    /// Where blocks come from, and who has said so.
    fn block_pools(&self) -> (Vec<Ipv4Net>, Picker) {
        match self.settings.bridge_subnet {
            Some(given) => (vec![given], Picker::Operator),
            None if self.settings.network_pool.is_empty() => (
                [vec![self.settings.subnet()], self.settings.pools()].concat(),
                Picker::Sortie,
            ),
            None => (self.settings.pools(), Picker::Sortie),
        }
    }

    /// Offers `take` the blocks that this directory has, the one `preferred` first, and then those that
    /// it can have. With `claims`, an idle bridge that is in the way of another network is removed.
    fn find_block<T>(
        &self,
        host: &Route,
        claims: Option<&Claims>,
        preferred: Option<Ipv4Net>,
        mut take: impl FnMut(Segment) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let (pools, picker) = self.block_pools();
        let occupied = Occupied::of(host, picker)?;
        let mut bridges = Bridge::all(host)?;
        bridges.retain(|bridge| {
            bridge.is_block()
                && subnet::blocks(&pools).any(|block| block == bridge.subnet)
                && Claims::allow(&bridge.name, &self.directory)
        });
        bridges.sort_by_key(|bridge| (Some(bridge.subnet) != preferred, bridge.subnet));
        let mut has_block = false;
        for bridge in bridges {
            let segment = Segment::block(bridge.subnet);
            if occupied.check(bridge.subnet, Some(bridge.index)).is_ok() {
                has_block = true;
                if let Some(taken) = take(segment)? {
                    return Ok(Some(taken));
                }
            } else if let Some(claims) = claims
                && bridge.count_ports(host)? == 0
            {
                segment.remove(host, claims)?;
            }
        }
        let occupied = occupied.and(self.defined_subnets()?);
        let mut free = subnet::blocks(&pools)
            .filter(|block| occupied.check(*block, None).is_ok())
            .map(Segment::block);
        match free.find(|segment| Claims::allow(&segment.bridge(), &self.directory)) {
            Some(segment) => take(segment),
            None if has_block => Ok(None),
            None => Err(subnet::none_free(&pools)),
        }
    }

    /// The subnet that the next container would be in, and its gateway. It changes nothing.
    pub fn default_network(&self) -> Result<(Ipv4Net, Ipv4Addr)> {
        let whole = self.settings.subnet();
        let first = self.find_block(&open_route()?, None, None, |segment| {
            Ok(Some(segment.subnet))
        })?;
        let block = first.unwrap_or(whole);
        Ok((
            if whole.contains(&block) { whole } else { block },
            first_host(block),
        ))
    }

    /// An address at which the containers of every network but an internal one reach the host.
    pub fn host_address(&self) -> Result<Ipv4Addr> {
        let host = open_route()?;
        let claims = Claims::lock()?;
        let gateway = |segment: Segment| {
            self.prepare(&segment, &host, &claims)
                .map(|()| Some(segment.gateway))
        };
        let found = self.find_block(&host, Some(&claims), None, gateway)?;
        found.ok_or(Error::Full(self.settings.subnet().into()))
    }

    fn lease_in_some_block(&self, plug: &Plug) -> Result<Option<Link>> {
        let claims = Claims::lock()?;
        let mut recent = self.recent.lock().unwrap_or_else(PoisonError::into_inner);
        let last = recent.map_or(Ipv4Addr::UNSPECIFIED, |recent| recent.address);
        let lease = |segment: Segment| {
            self.prepare(&segment, plug.host, &claims)?;
            // From the one after the last that was chosen, so that none is used again soon.
            let hosts = segment
                .subnet
                .hosts()
                .filter(|address| *address != segment.gateway);
            let later = hosts.clone().filter(|address| *address > last);
            let candidates = later.chain(hosts.filter(|address| *address <= last));
            plug.lease(segment, self.settings.bridge_mtu, candidates, &claims)
        };
        if let Some(recent) = recent
            .as_mut()
            .filter(|recent| recent.checked.elapsed() < TRUSTED)
            && let segment = Segment::block(recent.block)
            && Claims::allow(&segment.bridge(), &self.directory)
            && let Some(link) = lease(segment)?
        {
            recent.address = link.address;
            return Ok(Some(link));
        }
        let link = self.find_block(
            plug.host,
            Some(&claims),
            recent.map(|recent| recent.block),
            lease,
        )?;
        *recent = link.as_ref().map(|link| Recent {
            block: link.segment.subnet,
            address: link.address,
            checked: Instant::now(),
        });
        Ok(link)
    }

    pub(super) fn plug_into_default(&self, plug: &Plug) -> Result<Link> {
        if plug.endpoint.address.is_some() || plug.endpoint.address6.is_some() {
            return Err(Error::FixedOnDefault);
        }
        let link = outlast(|| self.lease_in_some_block(plug))?;
        let link = link.ok_or(Error::Full(self.settings.subnet().into()))?;
        plug.raise(&link).map(|()| link)
    }
}
