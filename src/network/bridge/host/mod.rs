//! What the bridges need of the host: forwarding, sortie's own rules, and a way through its firewalls.
//!
//! A repair looks at the bridges that there are, and adds or removes whatever follows from them. So
//! the same code sets the host up, mends it after a reload of its firewall, and leaves it.

pub mod firewall;
mod firewalld;
mod forwarding;
mod legacy;
mod passage;
pub mod sysctl;
mod watcher;

use std::{
    collections::{BTreeSet, HashMap},
    fs, io,
    net::IpAddr,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::task::spawn_local;

pub use self::{forwarding::User, watcher::Watcher};
use super::{
    blocking,
    claims::Claims,
    definition::Definitions,
    error::{Result, cannot},
    ports,
    segment::{Bridge, PREFIX, Segment, open_route},
};
use crate::{
    network::{
        cni::HOST_STATE,
        netlink::{
            Address, Route,
            nftables::{Chain, Family, Netfilter},
        },
    },
    spawn::Helper,
    spec::Exit,
};

const PROGRAM_TIMEOUT: Duration = Duration::from_secs(10);

/// How much a repair covers. Each includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    Forwarding,
    /// The rules of legacy iptables. Their loss is not announced.
    Legacy,
    /// The rules that all bridges share, and the passages through the host's other chains.
    Rules,
    /// The rules of each bridge, and the removal of what a saved ruleset has brought back.
    Sweep,
}

/// What the sortie processes in the caller's network namespace share about it.
pub fn state_folder() -> PathBuf {
    let namespace = fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino());
    Path::new(HOST_STATE).join(format!("net-{namespace}"))
}

/// Whether packets from outside the host can come to it, unless it is the IPv6 address of a bridge.
pub fn leads_outside(address: &Address) -> bool {
    let is_link_local = matches!(address.own, IpAddr::V6(own) if own.is_unicast_link_local());
    !address.own.is_loopback() && !is_link_local && Bridge::with(address).is_none()
}

/// The host as a repair finds it. Nothing changes its bridges while this lives.
struct Survey {
    route: Route,
    bridges: Vec<Bridge>,
    /// The families of addresses that the bridges have.
    families: Vec<Family>,
    /// The other interfaces that have an address.
    outside: BTreeSet<u32>,
    _claims: Claims,
}

impl Survey {
    fn take() -> Result<Self> {
        let _claims = Claims::lock()?;
        let route = open_route()?;
        let addresses = route
            .addresses()
            .map_err(cannot("list the host's addresses"))?;
        let bridges = Vec::from_iter(addresses.iter().filter_map(Bridge::with));
        let own = BTreeSet::from_iter(bridges.iter().map(|bridge| bridge.index));
        let (own_ipv6, outside): (BTreeSet<u32>, _) = addresses
            .iter()
            .filter(|address| leads_outside(address))
            .map(|address| address.interface)
            .partition(|index| own.contains(index));
        let mut families = Vec::from_iter((!bridges.is_empty()).then_some(Family::IPv4));
        families.extend((!own_ipv6.is_empty()).then_some(Family::IPv6));
        Ok(Self {
            route,
            bridges,
            families,
            outside,
            _claims,
        })
    }

    /// What the bridges are meant to be, as far as their directories can be read.
    fn segments(&self) -> Vec<Segment> {
        let mut directories = HashMap::new();
        let mut segments = Vec::new();
        for bridge in &self.bridges {
            if bridge.is_block() {
                segments.push(Segment::block(bridge.subnet));
            } else if let Some(directory) = Claims::owner(&bridge.name) {
                let list =
                    |directory: &PathBuf| Definitions::of(directory).list().unwrap_or_default();
                let mut defined = directories.entry(directory).or_insert_with_key(list).iter();
                segments.extend(
                    defined
                        .find(|network| network.subnet == bridge.subnet)
                        .map(|network| network.segment()),
                );
            }
        }
        segments
    }

    fn repair_own_rules(&self, netfilter: &Netfilter, depth: Depth) -> io::Result<()> {
        if self.bridges.is_empty() {
            firewall::remove_shared(netfilter)?;
            return firewall::remove_strays(netfilter, self);
        }
        firewall::ensure_shared(netfilter)?;
        if depth == Depth::Sweep {
            self.segments()
                .iter()
                .try_for_each(|segment| firewall::ensure(netfilter, segment))?;
            firewall::remove_strays(netfilter, self)?;
            ports::remove_strays(netfilter, &self.route)?;
        }
        Ok(())
    }
}

/// What a repair leaves to other programs.
#[derive(Default)]
struct Errands {
    firewalld: Vec<firewalld::Change>,
    legacy: Vec<legacy::Check>,
    warnings: Vec<String>,
}

fn repair_in_kernel(depth: Depth) -> Result<Errands> {
    let netfilter = Netfilter::open().map_err(cannot("open a netlink socket"))?;
    let survey = Survey::take()?;
    let mut errands = Errands::default();
    if depth >= Depth::Rules {
        survey
            .repair_own_rules(&netfilter, depth)
            .map_err(cannot("change the nftables rules of the bridges"))?;
    }
    forwarding::repair(&netfilter, &survey).map_err(cannot("change the host's forwarding"))?;
    if depth >= Depth::Legacy {
        errands.legacy = legacy::checks(&survey.families);
    }
    if depth >= Depth::Rules {
        let opened = passage::repair(&netfilter, &survey.families);
        let listed = firewalld::changes(&netfilter, &survey.bridges)
            .map(|changes| errands.firewalld = changes);
        let warning = |error: io::Error| {
            format!("cannot let the bridges through the host's firewall: {error}")
        };
        errands
            .warnings
            .extend(opened.and(listed).err().map(warning));
    }
    Ok(errands)
}

/// Fails only at what is sortie's own. What it could not get of the host's firewalls comes back as warnings.
async fn repair(depth: Depth) -> Result<Vec<String>> {
    let Errands {
        firewalld,
        legacy,
        mut warnings,
    } = blocking(move || repair_in_kernel(depth)).await?;
    for change in firewalld {
        warnings.extend(change.make().await.err().map(|error| error.to_string()));
    }
    for check in legacy {
        warnings.extend(check.run().await.err().map(|error| error.to_string()));
    }
    Ok(warnings)
}

/// For a process that has no [`Watcher`]. It runs to its end also if the future is dropped.
pub async fn repair_and_warn(depth: Depth) {
    let task = spawn_local(async move {
        for warning in repair(depth)
            .await
            .unwrap_or_else(|error| vec![error.to_string()])
        {
            tracing::warn!("{warning}");
        }
    });
    let _ = task.await;
}

/// The firewalls that no repair can get through, each with its remedy.
pub fn obstacles() -> io::Result<Vec<String>> {
    let describe = |chain: Chain| {
        format!(
            "the nftables chain {} of the table {} refuses what the host forwards, and only its \
             owner can change it: let the interfaces {PREFIX}* through there",
            chain.name, chain.table
        )
    };
    Ok(passage::locked_chains(&Netfilter::open()?)?
        .into_iter()
        .map(describe)
        .collect())
}

#[derive(Debug, thiserror::Error)]
#[error("{command}: {reason}")]
struct ProgramError {
    command: String,
    reason: String,
}

/// Runs a program of the host with the words of `arguments`, and gives its output.
async fn run(program: &Path, arguments: &str) -> std::result::Result<String, ProgramError> {
    let helper = Helper {
        program: program.into(),
        args: arguments.split(' ').map(Into::into).collect(),
        deadline: PROGRAM_TIMEOUT,
        max_output: 16 << 20,
        ..Helper::default()
    };
    let reason = match helper.run().await {
        Ok(output) if output.exit == Exit::Code(0) => {
            return Ok(String::from_utf8_lossy(&output.stdout).into());
        }
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().into(),
        Err(error) => error.to_string(),
    };
    let command = format!("{} {arguments}", program.display());
    Err(ProgramError { command, reason })
}
