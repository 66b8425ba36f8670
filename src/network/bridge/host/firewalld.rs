//! Puts the bridges into firewalld's zone `trusted`, for as long as both last. Its policies then
//! apply to containers, and newer releases of it let no other program change their table.

use std::{collections::BTreeSet, io, path::Path};

use super::{ProgramError, run};
use crate::network::{
    bridge::segment::{Bridge, PREFIX},
    cni::on_path,
    netlink::nftables::{Chain, Family, Netfilter},
};

const TABLE: &str = "firewalld";
const BUS_CLIENT: &str = "busctl";
const CALL: &str = "call --auto-start=no org.fedoraproject.FirewallD1 /org/fedoraproject/FirewallD1 \
                    org.fedoraproject.FirewallD1.zone";

pub enum Change {
    Add(String),
    Remove(String),
}

/// Whether a table of its name is really firewalld's, and there is a way to call it.
fn is_installed() -> bool {
    Path::new("/run/firewalld").exists() && on_path(BUS_CLIENT).is_some()
}

/// Such a chain needs no passage.
pub fn manages(chain: &Chain) -> bool {
    chain.table == TABLE && is_installed()
}

/// firewalld's rules tell which interfaces it knows. A bridge that is in another zone stays there.
pub fn changes(netfilter: &Netfilter, bridges: &[Bridge]) -> io::Result<Vec<Change>> {
    let rules = netfilter.rules(Family::Inet, TABLE, None)?;
    if rules.is_empty() || !is_installed() {
        return Ok(Vec::new());
    }
    let is_bridge = |name: &String| {
        let rest = name
            .strip_prefix(PREFIX)
            .map(|rest| rest.trim_start_matches('n'));
        rest.is_some_and(|rest| u32::from_str_radix(rest, 16).is_ok())
    };
    let known: BTreeSet<_> = rules
        .into_iter()
        .flat_map(|rule| rule.compared)
        .filter(is_bridge)
        .collect();
    let present: BTreeSet<_> = bridges.iter().map(|bridge| bridge.name.clone()).collect();
    let additions = present.difference(&known).cloned().map(Change::Add);
    Ok(additions
        .chain(known.difference(&present).cloned().map(Change::Remove))
        .collect())
}

impl Change {
    pub async fn make(self) -> Result<(), ProgramError> {
        let (method, bridge) = match &self {
            Self::Add(bridge) => ("addInterface", bridge),
            Self::Remove(bridge) => ("removeInterface", bridge),
        };
        // Another process has been faster, or the operator has chosen a zone.
        let needless = ["ZONE_ALREADY_SET", "ZONE_CONFLICT", "UNKNOWN_INTERFACE"];
        match run(
            BUS_CLIENT.as_ref(),
            &format!("{CALL} {method} ss trusted {bridge}"),
        )
        .await
        {
            Err(error) if !needless.iter().any(|code| error.reason.contains(code)) => Err(error),
            _ => Ok(()),
        }
    }
}
