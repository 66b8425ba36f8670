//! What an operator can set about networks and ports, by flag or in the server's file.

use std::{net::Ipv4Addr, path::PathBuf, time::Duration};

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use super::{MTUS, parse_subnet};
use crate::spec::{PortRange, Span};

const CONF_DIRS: [&str; 1] = ["/etc/cni/net.d"];
const BIN_DIRS: [&str; 4] = [
    "/opt/cni/bin",
    "/usr/lib/cni",
    "/usr/libexec/cni",
    "/usr/local/lib/cni",
];
const BRIDGE_SUBNET: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 87, 0, 0), 16);
/// One of each private range, since a host's own network may cover any of them whole.
const POOLS: [Ipv4Net; 3] = [
    Ipv4Net::new_assert(Ipv4Addr::new(10, 80, 0, 0), 14),
    Ipv4Net::new_assert(Ipv4Addr::new(172, 24, 0, 0), 13),
    Ipv4Net::new_assert(Ipv4Addr::new(192, 168, 128, 0), 17),
];
const MIN_PORTS_INTERVAL: Duration = Duration::from_millis(10);

/// What is unset is left out of the serialized form, so that flags can be laid over a file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
#[group(id = "network_settings")]
#[command(next_help_heading = "Networks and ports")]
pub struct Settings {
    /// Where CNI network configurations are; repeatable [default: /etc/cni/net.d]
    #[arg(long, value_name = "DIR")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cni_conf_dir: Vec<PathBuf>,

    /// Where CNI plugins are; repeatable [default: /opt/cni/bin, /usr/lib/cni, /usr/libexec/cni,
    /// /usr/local/lib/cni]
    #[arg(long, value_name = "DIR")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cni_bin_dir: Vec<PathBuf>,

    /// How long one run of a CNI plugin may take [default: 60s]
    #[arg(long, value_name = "TIME")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cni_timeout: Option<Span>,

    /// How many ADDs, and how many DELs, an engine runs at once on one network [default: 8]
    #[arg(long, value_name = "N")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cni_concurrency: Option<std::num::NonZeroU16>,

    /// The addresses of the default bridge network [default: what the host leaves free of
    /// 10.87.0.0/16, and then of the pools]
    #[arg(long, value_name = "CIDR", value_parser = parse_subnet)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bridge_subnet: Option<Ipv4Net>,

    /// Where bridge networks get free subnets from; repeatable [default: 10.80.0.0/14,
    /// 172.24.0.0/13, 192.168.128.0/17]
    #[arg(long, value_name = "CIDR", value_parser = parse_subnet)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub network_pool: Vec<Ipv4Net>,

    /// The MTU of bridge networks that have none of their own [default: that of the host's uplink]
    #[arg(long, value_name = "BYTES")]
    #[arg(value_parser = clap::value_parser!(u32).range(i64::from(*MTUS.start())..=i64::from(*MTUS.end())))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bridge_mtu: Option<u32>,

    /// How often the listeners of containers with `ports` are checked; at least 10ms [default: 5s]
    #[arg(long, value_name = "TIME")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ports_interval: Option<Span>,

    /// Only report a listener outside `ports` in the status, and let the container run on
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ports_report_only: bool,

    /// Check only the ports in this range [default: 1-65535]
    #[arg(long, value_name = "FIRST-LAST")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ports_checked: Option<PortRange>,
}

impl Settings {
    pub(super) fn conf_dirs(&self) -> Vec<PathBuf> {
        given_or(&self.cni_conf_dir, &CONF_DIRS)
    }

    pub(super) fn bin_dirs(&self) -> Vec<PathBuf> {
        given_or(&self.cni_bin_dir, &BIN_DIRS)
    }

    pub fn plugin_timeout(&self) -> Duration {
        (self.cni_timeout).map_or(Duration::from_secs(60), |span| span.0)
    }

    pub(super) fn concurrency(&self) -> usize {
        self.cni_concurrency.map_or(8, |count| count.get().into())
    }

    pub(super) fn subnet(&self) -> Ipv4Net {
        self.bridge_subnet.unwrap_or(BRIDGE_SUBNET)
    }

    pub(super) fn pools(&self) -> Vec<Ipv4Net> {
        match &self.network_pool[..] {
            [] => POOLS.into(),
            given => given.into(),
        }
    }

    pub(super) fn scan_interval(&self) -> Duration {
        let interval = self.ports_interval.map(|span| span.0);
        interval.map_or(Duration::from_secs(5), |interval| {
            interval.max(MIN_PORTS_INTERVAL)
        })
    }
}

/// Absolute, because the paths are recorded and used again by another process.
fn given_or(given: &[PathBuf], usual: &[&str]) -> Vec<PathBuf> {
    if given.is_empty() {
        return usual.iter().map(PathBuf::from).collect();
    }
    let absolute = |path: &PathBuf| std::path::absolute(path).unwrap_or_else(|_| path.clone());
    given.iter().map(absolute).collect()
}
