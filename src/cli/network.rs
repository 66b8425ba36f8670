//! `sortie network`: the created bridge networks, without a server.

use std::{net::Ipv4Addr, process::ExitCode, sync::Arc};

use clap::Subcommand;
use ipnet::{Ipv4Net, Ipv6Net};
use serde_json::json;

use super::{Error, Global, Result, print, records::for_each};
use crate::{
    network::{Definition, Ipv6, Networks, Options, Settings, Source, Traffic, parse_subnet},
    ring,
    server::SOCKET,
    spec::{Name, Timestamp},
};

#[derive(Subcommand)]
#[command(
    after_help = "Examples:\n  sortie network create shop\n  sortie launch --network shop --id db sleep 60"
)]
pub enum Network {
    /// Make a network whose containers find each other by name, and reach no other container
    #[command(after_help = "Examples:\n  sortie network create --internal shop")]
    Create {
        /// The name for --network
        name: Name,
        /// Its addresses [default: a free /22 of the pools]
        #[arg(long, value_name = "CIDR", value_parser = parse_subnet)]
        subnet: Option<Ipv4Net>,
        /// Where to look for a free subnet; repeatable [default: 10.80.0.0/14, 172.24.0.0/13,
        /// 192.168.128.0/17]
        #[arg(long, value_name = "CIDR", value_parser = parse_subnet, conflicts_with = "subnet")]
        network_pool: Vec<Ipv4Net>,
        /// Its MTU [default: that of the host's uplink]
        #[arg(long, value_name = "BYTES")]
        mtu: Option<u32>,
        /// The host's address on it [default: the first]
        #[arg(long, value_name = "ADDRESS")]
        gateway: Option<Ipv4Addr>,
        /// Give it IPv6 too, with this subnet or a random local one
        #[arg(long, value_name = "CIDR", require_equals = true)]
        ipv6: Option<Option<Ipv6Net>>,
        /// Give it no way beyond the host
        #[arg(long)]
        internal: bool,
        /// Keep its containers from reaching each other
        #[arg(long)]
        isolated: bool,
        /// The host's address that other machines see its packets come from [default: that of the
        /// interface on which they leave]
        #[arg(long, value_name = "ADDRESS")]
        nat_address: Option<Ipv4Addr>,
        /// Let its packets leave with the containers' own addresses
        #[arg(long, conflicts_with = "nat_address")]
        no_nat: bool,
    },
    /// List the created networks
    #[command(after_help = "Examples:\n  sortie network ls --json")]
    Ls,
    /// Remove networks that no running container is on
    #[command(after_help = "Examples:\n  sortie network rm shop")]
    Rm {
        /// The networks
        #[arg(required = true, value_name = "NAME")]
        names: Vec<Name>,
    },
}

fn refusal(error: impl std::error::Error) -> Error {
    error.to_string().into()
}

impl Network {
    pub fn run(self, global: &Global) -> Result<ExitCode> {
        let open = |settings| Ok::<_, Error>(Networks::new(global.directory()?.path(), &settings));
        match self {
            Self::Create {
                name,
                subnet,
                network_pool,
                mtu,
                gateway,
                ipv6,
                internal,
                isolated,
                nat_address,
                no_nat,
            } => {
                let source = match nat_address {
                    Some(address) => Source::Fixed(address),
                    None if no_nat => Source::Own,
                    None => Source::Masqueraded,
                };
                let networks = open(Settings {
                    network_pool,
                    ..Settings::default()
                })?;
                let options = Options {
                    subnet,
                    gateway,
                    ipv6: ipv6.map(Ipv6::new),
                    internal,
                    traffic: Traffic { isolated, source },
                    mtu,
                    ..Options::default()
                };
                let made = networks.create(name, options).map_err(refusal)?;
                ring::block_on(networks.announce())?;
                match global.json {
                    true => print::json(&made)?,
                    false => print::line(made.name)?,
                }
            }
            Self::Ls => {
                let all = Networks::new(&global.path()?, &Settings::default())
                    .created
                    .list()
                    .map_err(refusal)?;
                let row = |it: Definition| {
                    [
                        it.name.to_string(),
                        it.subnet.to_string(),
                        it.options.internal.to_string(),
                        print::age(Timestamp::now().since(it.created)),
                    ]
                };
                match global.json {
                    true => all.iter().try_for_each(print::json)?,
                    false => print::table(
                        ["NAME", "SUBNET", "INTERNAL", "AGE"],
                        all.into_iter().map(row),
                    )?,
                }
            }
            Self::Rm { names } => {
                let networks = open(Settings::default())?;
                return for_each(names, |name| {
                    networks.remove(name).map_err(refusal)?;
                    ring::block_on(networks.announce())?;
                    match global.json {
                        true => print::json(&json!({"removed": name})),
                        false => print::line(name),
                    }
                });
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// For a shutdown that finds neither a server nor an engine: takes off the host what `run` and `batch` have
/// left there for the next one. Says whether there was any.
pub fn dismantle_without_server(global: &Global) -> Result<bool> {
    let path = global.path()?;
    let has_no_engine = || {
        global
            .directory()
            .is_ok_and(|directory| directory.engines().is_ok_and(|all| all.is_empty()))
    };
    if !path.exists() || path.join(SOCKET).exists() || !has_no_engine() {
        return Ok(false);
    }
    let networks = Arc::new(Networks::new(
        global.directory()?.path(),
        &Settings::default(),
    ));
    ring::block_on(networks.dismantle())?.map_err(refusal)
}
