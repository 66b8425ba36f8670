//! The definitions of created networks. Each is a file in the network's folder, `DIR/networks/NAME`.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder},
    io::{self, Write},
    net::Ipv4Addr,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use ipnet::{IpNet, Ipv4Net};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::{
    Ipv6, MTUS,
    error::{Error, Result, cannot},
    members::Members,
    segment::{Kind, Segment, Traffic},
    subnet::{Picker, check_size, first_host, has_host},
};
use crate::{
    network::netlink::unless,
    spec::{InterfaceName, Name, Timestamp},
};

const FILE: &str = "network.json";
const VERSION: u32 = 1;

/// What a network is created with.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    pub subnet: Option<Ipv4Net>,
    pub gateway: Option<Ipv4Addr>,
    /// The part of the subnet from which addresses are chosen.
    pub range: Option<Ipv4Net>,
    /// Addresses that are never chosen, by what they are for.
    pub reserved: BTreeMap<String, Ipv4Addr>,
    pub ipv6: Option<Ipv6>,
    pub internal: bool,
    #[serde(skip_serializing_if = "Traffic::is_default")]
    pub traffic: Traffic,
    /// Stands for `eth` in the names of its containers' interfaces.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interface_prefix: Option<InterfaceName>,
    pub mtu: Option<u32>,
    pub labels: BTreeMap<String, String>,
    /// Those that Docker's API was given. Only that reads them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub driver_options: BTreeMap<String, String>,
}

impl Options {
    pub(super) fn picker(&self) -> Picker {
        self.subnet.map_or(Picker::Sortie, |_| Picker::Operator)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Definition {
    version: u32,
    pub name: Name,
    pub id: String,
    pub created: Timestamp,
    pub subnet: Ipv4Net,
    pub gateway: Ipv4Addr,
    pub options: Options,
}

impl Definition {
    /// Checks the options against each other, and against `subnet`.
    pub(super) fn new(name: Name, subnet: Ipv4Net, mut options: Options) -> Result<Self> {
        let subnet = subnet.trunc();
        check_size(subnet.into())?;
        let gateway = options.gateway.unwrap_or(first_host(subnet));
        let reserved = options.reserved.values().copied();
        let mut named = reserved
            .chain([gateway])
            .chain(options.range.map(first_host));
        if let Some(address) = named.find(|address| !has_host(subnet, *address)) {
            return Err(Error::Outside(address.into(), subnet.into()));
        }
        if let Some(mtu) = options.mtu.filter(|mtu| !MTUS.contains(mtu)) {
            return Err(Error::Mtu(mtu));
        }
        options.ipv6 = options.ipv6.map(Ipv6::checked).transpose()?;
        Ok(Self {
            version: VERSION,
            name,
            id: Name::generate_long().to_string(),
            created: Timestamp::now(),
            subnet,
            gateway,
            options,
        })
    }

    pub(super) fn segment(&self) -> Segment {
        Segment {
            kind: if self.options.internal {
                Kind::Internal
            } else {
                Kind::Created
            },
            subnet: self.subnet,
            gateway: self.gateway,
            ipv6: self.options.ipv6,
            traffic: self.options.traffic,
        }
    }

    /// That of IPv4, and that of IPv6 if it has one.
    pub(super) fn subnets(&self) -> impl Iterator<Item = IpNet> + use<> {
        let ipv6 = self.options.ipv6.map(|ipv6| ipv6.subnet.into());
        [self.subnet.into()].into_iter().chain(ipv6)
    }

    /// Whether a container may have `address`.
    pub(super) fn is_usable(&self, address: Ipv4Addr) -> bool {
        has_host(self.subnet, address)
            && address != self.gateway
            && !self
                .options
                .reserved
                .values()
                .any(|reserved| *reserved == address)
    }
}

/// Those of one sortie directory. All of it blocks.
pub struct Definitions(PathBuf);

impl Definitions {
    pub fn of(directory: &Path) -> Self {
        Self(directory.join("networks"))
    }

    fn folder(&self, name: &Name) -> PathBuf {
        self.0.join(name.as_str())
    }

    pub(super) fn members(&self, name: &Name) -> Members {
        Members::in_folder(self.folder(name))
    }

    pub fn exists(&self, name: &Name) -> bool {
        self.folder(name).join(FILE).exists()
    }

    pub fn get(&self, name: &Name) -> Result<Definition> {
        let unreadable = cannot::<io::Error>("read the definition of a network");
        let json =
            unless(Errno::NOENT, fs::read(self.folder(name).join(FILE))).map_err(unreadable)?;
        let json = json.ok_or_else(|| Error::Unknown(name.clone()))?;
        let definition: Definition =
            serde_json::from_slice(&json).map_err(|error| unreadable(error.into()))?;
        match definition.version {
            VERSION => Ok(definition),
            _ => Err(unreadable(io::Error::other(
                "its format needs a newer sortie",
            ))),
        }
    }

    /// By name.
    pub fn list(&self) -> Result<Vec<Definition>> {
        let entries =
            unless(Errno::NOENT, fs::read_dir(&self.0)).map_err(cannot("list the networks"))?;
        let entries = entries.into_iter().flatten().flatten();
        let mut names: Vec<Name> = entries
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect();
        names.sort();
        let all = names.iter().map(|name| self.get(name));
        all.filter(|found| !matches!(found, Err(Error::Unknown(_))))
            .collect()
    }

    pub(super) fn store(&self, definition: &Definition) -> Result<()> {
        let folder = self.folder(&definition.name);
        let store = || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&folder)?;
            let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
            draft.write_all(&serde_json::to_vec(definition)?)?;
            draft.as_file().sync_data()?;
            io::Result::Ok(draft.persist(folder.join(FILE)).map(drop)?)
        };
        store().map_err(cannot("store the definition of a network"))
    }

    pub(super) fn delete(&self, name: &Name) -> Result<()> {
        fs::remove_dir_all(self.folder(name)).map_err(cannot("remove the definition of a network"))
    }
}
