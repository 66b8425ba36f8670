//! The built-in `bridge` network.
//!
//! A Linux bridge has 1,023 ports, so the subnet is cut into blocks of 1,024 addresses, each with
//! a bridge of its own. A directory claims the blocks that it uses, because it keeps their leases.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    net::{IpAddr, Ipv4Addr},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::{
    attachment::{Object, Version},
    config::Config,
    error::Error,
    host_local,
    invoke::{self, Runner},
    roll::{self, HOST_STATE},
};
use crate::{network::settings::Subnet, spec::Exit};

pub const NAME: &str = "bridge";
/// In sortie's directory.
const LEASES: &str = "leases";
const BLOCK_PREFIX: u8 = 22;
/// How long the firewall's rules are trusted to be still there.
const RULES_TRUSTED: Duration = Duration::from_secs(60);

pub struct Bridge {
    subnet: Subnet,
    directory: PathBuf,
    rules_seen: Mutex<Option<Instant>>,
}

/// The addresses that the containers of `directory` hold, each with its file.
pub fn leases(directory: &Path) -> impl Iterator<Item = (IpAddr, PathBuf)> + use<> {
    host_local::list(&directory.join(LEASES).join(NAME))
}

impl Bridge {
    pub fn new(subnet: Subnet, directory: &Path) -> Self {
        Self {
            subnet,
            directory: directory.into(),
            rules_seen: Mutex::default(),
        }
    }

    /// On the first block. DEL finds a lease by its container, so it works with any block.
    pub fn config(&self) -> Config {
        Config {
            version: Version::V0_4,
            disable_gc: true,
            plugins: vec![self.plugin(self.block(0))],
        }
    }

    fn block(&self, index: u32) -> Subnet {
        let first = self.subnet.address.to_bits() + (index << (32 - BLOCK_PREFIX));
        Subnet {
            address: Ipv4Addr::from_bits(first),
            prefix: self.subnet.prefix.max(BLOCK_PREFIX),
        }
    }

    fn plugin(&self, block: Subnet) -> Object {
        let ipam = json!({
            "type": host_local::NAME,
            "ranges": [[{"subnet": block}]],
            "routes": [{"dst": "0.0.0.0/0"}],
            "dataDir": self.directory.join(LEASES).to_string_lossy(),
        });
        let fields: [(_, Value); _] = [
            ("type", "bridge".into()),
            ("bridge", interface(block).into()),
            ("isGateway", true.into()),
            ("hairpinMode", true.into()),
            // The plugin's own rules are slow to make, and stay if the namespace is gone at DEL.
            ("ipMasq", invoke::on_path("iptables").is_none().into()),
            ("ipam", ipam),
        ];
        Object::from_iter(fields.map(|(key, value)| (key.into(), value)))
    }

    /// Makes sure of the firewall's rules, and returns the plugin for a block that has room.
    pub async fn prepare(&self, runner: Runner<'_>) -> Result<Object, Error> {
        let broken = Error::HostState;
        let claims = Path::new(HOST_STATE).join("bridges");
        let mut rules_seen = self.rules_seen.lock().await;
        let locked = roll::open_folder(&claims).map_err(broken)?;
        roll::lock(&locked, File::try_lock).await.map_err(broken)?;
        if rules_seen.is_none_or(|seen| seen.elapsed() > RULES_TRUSTED) {
            self.ensure_rules(runner).await?;
            *rules_seen = Some(Instant::now());
        }
        let block = self.choose(&claims).map_err(broken)?;
        Ok(self.plugin(block.ok_or(Error::SubnetTaken(self.subnet))?))
    }

    /// The first of this directory's blocks that is under seven eighths full, which leaves room for
    /// the ADDs under way; else a block that nobody has; else the emptiest.
    fn choose(&self, claims: &Path) -> io::Result<Option<Subnet>> {
        let leased = self.leased();
        let count = 1 << BLOCK_PREFIX.saturating_sub(self.subnet.prefix);
        let (mut free, mut full) = (None, Vec::new());
        for (index, block) in (0..count).map(|index| (index, self.block(index))) {
            let used = leased.get(&index).copied().unwrap_or(0);
            match fs::read_link(claims.join(interface(block))) {
                Ok(owner) if owner != self.directory && owner.exists() => {}
                Ok(owner) if owner != self.directory => free = free.or(Some(block)),
                Ok(_) if used < (1 << (32 - block.prefix)) * 7 / 8 => return Ok(Some(block)),
                Ok(_) => full.push((used, index)),
                Err(_) => free = free.or(Some(block)),
            }
        }
        if let Some(claim) = free.map(|block| claims.join(interface(block))) {
            let _ = fs::remove_file(&claim);
            std::os::unix::fs::symlink(&self.directory, claim)?;
        }
        Ok(free.or(full.iter().min().map(|(_, index)| self.block(*index))))
    }

    /// How many addresses are leased in each block.
    fn leased(&self) -> BTreeMap<u32, u32> {
        let mut leased = BTreeMap::new();
        for (address, _) in leases(&self.directory) {
            let IpAddr::V4(address) = address else {
                continue;
            };
            let offset = address
                .to_bits()
                .wrapping_sub(self.subnet.address.to_bits());
            *leased.entry(offset >> (32 - BLOCK_PREFIX)).or_default() += 1;
        }
        leased
    }

    /// Rules for the whole subnet, so that a container has none that could be left behind.
    async fn ensure_rules(&self, runner: Runner<'_>) -> Result<(), Error> {
        let Some(iptables) = invoke::on_path("iptables") else {
            return Ok(());
        };
        let subnet = self.subnet;
        let wanted = "-m conntrack --ctstate RELATED,ESTABLISHED,DNAT";
        let rules = [
            (
                "nat",
                format!("POSTROUTING -s {subnet} ! -d {subnet} -j MASQUERADE"),
            ),
            (
                "filter",
                format!("FORWARD -s {subnet} -i sortie+ -j ACCEPT"),
            ),
            (
                "filter",
                format!("FORWARD -d {subnet} -o sortie+ {wanted} -j ACCEPT"),
            ),
        ];
        for (table, rule) in &rules {
            let run = async |action| {
                let args = ["-w", "-t", table, action]
                    .into_iter()
                    .chain(rule.split(' '));
                let args: Vec<_> = args.collect();
                let output = runner.program(&iptables, &args, Vec::new(), String::new());
                match output.await? {
                    output if output.exit == Exit::Code(0) => Ok(()),
                    output => Err(invoke::refusal(&output)),
                }
            };
            if run("-C").await.is_err() {
                let added = run("-A").await;
                added.map_err(|fault| Error::Firewall {
                    rule: rule.clone(),
                    fault,
                })?;
            }
        }
        Ok(())
    }
}

fn interface(block: Subnet) -> String {
    format!("sortie{:08x}", block.address.to_bits())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(bridge: &Bridge, claims: &Path) -> Option<String> {
        bridge.choose(claims).unwrap().map(String::from)
    }

    #[test]
    fn a_nearly_full_bridge_gets_a_neighbour() {
        let (claims, directory) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let bridge = Bridge::new("10.87.0.0/16".parse().unwrap(), directory.path());
        assert_eq!(chosen(&bridge, claims.path()).unwrap(), "10.87.0.0/22");
        let leases = bridge.directory.join(LEASES).join(NAME);
        fs::create_dir_all(&leases).unwrap();
        for host in 2..900 {
            File::create(leases.join(format!("10.87.{}.{}", host / 256, host % 256))).unwrap();
        }
        assert_eq!(chosen(&bridge, claims.path()).unwrap(), "10.87.4.0/22");
    }

    #[test]
    fn two_directories_never_share_a_block() {
        let [claims, first, second] = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let bridge = |directory: &Path| Bridge::new("10.9.0.0/24".parse().unwrap(), directory);
        let (owner, other) = (bridge(first.path()), bridge(second.path()));
        assert_eq!(chosen(&owner, claims.path()).unwrap(), "10.9.0.0/24");
        assert_eq!(chosen(&other, claims.path()), None);
        drop(first);
        assert_eq!(chosen(&other, claims.path()).unwrap(), "10.9.0.0/24");
    }
}
