//! Lets the bridges through the `FORWARD` chain of legacy iptables, which only its program can change.

use std::{fs, path::PathBuf};

use super::{ProgramError, run, state_folder};
use crate::network::{
    cni::{lock, on_path, open_folder},
    netlink::nftables::Family,
};

/// As `iptables -S` prints them.
const RULES: [&str; 2] = [
    "-i sortie+ -m comment --comment sortie -j ACCEPT",
    "-o sortie+ -m comment --comment sortie -j ACCEPT",
];
/// Earlier releases appended these.
const EARLIER_RULES: [&str; 2] = [
    "-i sortie+ -j ACCEPT",
    "-o sortie+ -m conntrack --ctstate RELATED,ESTABLISHED,DNAT -j ACCEPT",
];

pub struct Check {
    program: PathBuf,
    is_wanted: bool,
}

/// One for each family whose legacy `filter` table is in use. It blocks.
pub fn checks(families: &[Family]) -> Vec<Check> {
    let check = |(family, stem): (Family, &str)| {
        let tables =
            fs::read_to_string(format!("/proc/thread-self/net/{stem}_tables_names")).ok()?;
        tables.lines().find(|table| *table == "filter")?;
        Some(Check {
            program: on_path(&format!("{stem}tables-legacy"))?,
            is_wanted: families.contains(&family),
        })
    };
    [(Family::IPv4, "ip"), (Family::IPv6, "ip6")]
        .into_iter()
        .filter_map(check)
        .collect()
}

impl Check {
    pub async fn run(self) -> Result<(), ProgramError> {
        // Without the lock, the worst is a rule that is there twice.
        let turn = open_folder(&state_folder().join("legacy"));
        if let Ok(turn) = &turn {
            let _ = lock(turn, fs::File::try_lock).await;
        }
        let listing = run(&self.program, "-w -S FORWARD").await?;
        let found = Vec::from_iter(
            listing
                .lines()
                .filter_map(|line| line.strip_prefix("-A FORWARD ")),
        );
        for rule in RULES
            .iter()
            .filter(|rule| self.is_wanted && !found.contains(rule))
        {
            run(&self.program, &format!("-w -I FORWARD {rule}")).await?;
        }
        for rule in found
            .iter()
            .filter(|rule| !self.is_wanted && [RULES, EARLIER_RULES].as_flattened().contains(rule))
        {
            run(&self.program, &format!("-w -D FORWARD {rule}")).await?;
        }
        Ok(())
    }
}
