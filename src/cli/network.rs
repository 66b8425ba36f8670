//! `sortie network`: the created bridge networks, without a server.

use std::{net::Ipv4Addr, process::ExitCode};

use clap::Subcommand;
use serde_json::json;

use super::{Error, Global, Result, print, records::for_each};
use crate::{
    network::{Definition, Ipv6, Networks, Options, Settings, Subnet, Subnet6},
    ring,
    spec::{Id, Timestamp},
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
        name: Id,
        /// Its addresses [default: a free /22 of 10.80.0.0/14]
        #[arg(long, value_name = "CIDR")]
        subnet: Option<Subnet>,
        /// The host's address on it [default: the first]
        #[arg(long, value_name = "ADDRESS")]
        gateway: Option<Ipv4Addr>,
        /// Give it IPv6 too, with this subnet or a random local one
        #[arg(long, value_name = "CIDR", require_equals = true)]
        ipv6: Option<Option<Subnet6>>,
        /// Give it no way beyond the host
        #[arg(long)]
        internal: bool,
    },
    /// List the created networks
    #[command(after_help = "Examples:\n  sortie network ls --json")]
    Ls,
    /// Remove networks that no running container is on
    #[command(after_help = "Examples:\n  sortie network rm shop")]
    Rm {
        /// The networks
        #[arg(required = true, value_name = "NAME")]
        names: Vec<Id>,
    },
}

fn refusal(error: impl std::error::Error) -> Error {
    error.to_string().into()
}

impl Network {
    pub fn run(self, global: &Global) -> Result<ExitCode> {
        let open = || {
            Ok::<_, Error>(Networks::new(
                global.directory()?.path(),
                &Settings::default(),
            ))
        };
        match self {
            Self::Create {
                name,
                subnet,
                gateway,
                ipv6,
                internal,
            } => {
                let ipv6 = ipv6.map(|subnet| Ipv6 {
                    subnet: subnet.unwrap_or_else(Subnet6::unique_local),
                    gateway: None,
                    range: None,
                });
                let (networks, options) = (
                    open()?,
                    Options {
                        subnet,
                        gateway,
                        ipv6,
                        internal,
                        ..Options::default()
                    },
                );
                let made = networks.create(name, options).map_err(refusal)?;
                ring::block_on(networks.pass_iptables())?;
                match global.json {
                    true => print::json(&made)?,
                    false => print::line(made.name)?,
                }
            }
            Self::Ls => {
                let all = Networks::new(&global.path()?, &Settings::default())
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
                let networks = open()?;
                return for_each(names, |name| {
                    networks.remove(name).map_err(refusal)?;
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
