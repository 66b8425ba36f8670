//! Lets the bridges through the forward chains of other programs: iptables, ufw, or a file for `nft`.
//!
//! A packet must pass every chain on its hook, so no rule of sortie's own can overrule a refusal there.
//! A **passage** is two rules in such a chain, just before the point where it refuses all that is left.
//! So the chain's rules about particular packets still hold, and sortie's tables still keep strangers out.

use std::io;

use super::{
    firewall::{BRIDGES, rule},
    firewalld,
};
use crate::network::{
    bridge::segment::PREFIX,
    netlink::nftables::{Action, Chain, Family, Listed, Netfilter, Side},
};

const COMMENT: &str = "sortie";
const SIDES: [Side; 2] = [Side::From, Side::To];

/// The kernel allows no loop of jumps, and no more than 16 in a row.
fn refuses_all(netfilter: &Netfilter, chain: &Chain, rule: &Listed) -> io::Result<bool> {
    match &rule.action {
        _ if !rule.matches.is_empty() => Ok(false),
        Action::Jump(target) => {
            let rules = netfilter.rules(chain.family, &chain.table, Some(target))?;
            Ok(final_refusal(netfilter, chain, &rules)?.is_some())
        }
        action => Ok(*action == Action::Refuse),
    }
}

/// The place of the first of `rules` that refuses whatever reaches it.
fn final_refusal(
    netfilter: &Netfilter,
    chain: &Chain,
    rules: &[Listed],
) -> io::Result<Option<usize>> {
    for (place, rule) in rules.iter().enumerate() {
        if refuses_all(netfilter, chain, rule)? {
            return Ok(Some(place));
        }
    }
    Ok(None)
}

/// The `iptables` program writes a comment in another form, and earlier releases wrote none.
fn is_passage(chain: &Chain, rule: &Listed) -> bool {
    let is_plain = rule
        .matches
        .iter()
        .all(|kind| ["meta", "cmp", "conntrack"].contains(&kind.as_str()));
    let looks_so = is_plain && rule.compared == [PREFIX] && rule.action == Action::Accept;
    rule.comment == COMMENT || (chain.table == "filter" && chain.name == "FORWARD" && looks_so)
}

fn of_others(netfilter: &Netfilter) -> io::Result<Vec<Chain>> {
    let mut chains = netfilter.forward_chains()?;
    chains.retain(|chain| !chain.table.starts_with("sortie-") && !firewalld::manages(chain));
    Ok(chains)
}

fn repair_chain(netfilter: &Netfilter, chain: &Chain, families: &[Family]) -> io::Result<()> {
    let rules = netfilter.rules(chain.family, &chain.table, Some(&chain.name))?;
    let carries_bridges = families
        .iter()
        .any(|family| [*family, Family::Inet].contains(&chain.family));
    let refusal = final_refusal(netfilter, chain, &rules)?.or(chain.drops.then_some(rules.len()));
    let end = refusal.filter(|_| carries_bridges);
    let found = Vec::from_iter((0..rules.len()).filter(|place| is_passage(chain, &rules[*place])));
    let is_right = match end {
        Some(end) => found
            .iter()
            .map(|place| end.wrapping_sub(*place))
            .eq([2, 1]),
        None => found.is_empty(),
    };
    if is_right || netfilter.has_owner(chain.family, &chain.table)? {
        return Ok(());
    }
    let old = Vec::from_iter(found.iter().map(|place| rules[*place].handle));
    let new = end.map(|_| SIDES.map(|side| rule().interface(side, true, BRIDGES).accept()));
    let before = end
        .and_then(|end| rules.get(end))
        .map(|refusal| refusal.handle);
    netfilter.edit(
        chain,
        &old,
        (new.into_iter().flatten().collect(), COMMENT),
        before,
    )
}

/// Leaves a passage in each chain that would refuse one of the `families`, and in no other.
pub fn repair(netfilter: &Netfilter, families: &[Family]) -> io::Result<()> {
    let chains = of_others(netfilter)?;
    let outcomes = Vec::from_iter(
        chains
            .iter()
            .map(|chain| repair_chain(netfilter, chain, families)),
    );
    outcomes.into_iter().collect()
}

/// The chains that refuse what is left, and that only their owner can change.
pub fn locked_chains(netfilter: &Netfilter) -> io::Result<Vec<Chain>> {
    let mut locked = Vec::new();
    for chain in of_others(netfilter)? {
        let rules = netfilter.rules(chain.family, &chain.table, Some(&chain.name))?;
        let knows_bridges = rules
            .iter()
            .any(|rule| rule.compared.iter().any(|name| name == PREFIX));
        let refuses = chain.drops || final_refusal(netfilter, &chain, &rules)?.is_some();
        if refuses && !knows_bridges && netfilter.has_owner(chain.family, &chain.table)? {
            locked.push(chain);
        }
    }
    Ok(locked)
}
