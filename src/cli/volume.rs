//! `sortie volume`: the named volumes, without a server.

use std::process::ExitCode;

use clap::Subcommand;
use serde_json::json;

use super::{Error, Global, Result, flags, print, records::for_each};
use crate::{
    lease,
    spec::{Name, Timestamp},
    volume::{self, ANONYMOUS, Backing, VolumeError, Volumes},
};

#[derive(Subcommand)]
#[command(
    after_help = "Examples:\n  sortie volume create data\n  sortie run --mount source=data,target=/data touch /data/made"
)]
pub enum Volume {
    /// Make a volume, unless it exists
    #[command(after_help = "Examples:\n  sortie volume create --label team=shop data")]
    Create {
        /// The name for --mount [default: generated]
        name: Option<Name>,
        /// Attach a label; repeatable
        #[arg(long, value_name = "NAME=VALUE", value_parser = flags::label)]
        label: Vec<(String, String)>,
        /// Keep its files elsewhere, by the type, device and o of a mount; repeatable
        #[arg(short, long, value_name = "NAME=VALUE", value_parser = flags::label)]
        opt: Vec<(String, String)>,
    },
    /// List the volumes
    #[command(after_help = "Examples:\n  sortie volume ls --json")]
    Ls,
    /// Print what is known of volumes
    #[command(after_help = "Examples:\n  sortie volume inspect data")]
    Inspect {
        /// The volumes
        #[arg(required = true, value_name = "NAME")]
        names: Vec<Name>,
    },
    /// Remove volumes that no container uses, with their files
    #[command(after_help = "Examples:\n  sortie volume rm data")]
    Rm {
        /// The volumes
        #[arg(required = true, value_name = "NAME")]
        names: Vec<Name>,
    },
    /// Remove the volumes with a generated name that no container uses
    #[command(after_help = "Examples:\n  sortie volume prune --all")]
    Prune {
        /// Remove the unused volumes with a chosen name too
        #[arg(short, long)]
        all: bool,
    },
}

impl From<VolumeError> for Error {
    fn from(error: VolumeError) -> Self {
        error.to_string().into()
    }
}

impl Volume {
    pub fn run(self, global: &Global) -> Result<ExitCode> {
        let directory = global.directory()?;
        let volumes = Volumes::new(&directory);
        let describe = |volume: &volume::Volume| {
            let mut description = json!(volume);
            description["path"] = json!(volumes.data(&volume.name));
            description
        };
        let print_removed = |name: &Name| match global.json {
            true => print::json(&json!({"removed": name})),
            false => print::line(name),
        };
        // The Docker containers of release 0.2 have no leases until a server has taken them over.
        let service = directory.path().join(lease::SERVICE_FOLDER);
        let lacks_leases =
            directory.path().join("docker").exists() && !lease::is_complete(&service);
        match self {
            Self::Rm { .. } | Self::Prune { .. } if lacks_leases => {
                return Err(
                    "containers of an earlier release may use the volumes (run sortie serve once)"
                        .into(),
                );
            }
            Self::Create {
                name,
                mut label,
                opt,
            } => {
                let backing =
                    Backing::of(opt.into_iter().collect()).map_err(|error| error.to_string())?;
                label.extend(name.is_none().then(|| (ANONYMOUS.into(), String::new())));
                let name = name.unwrap_or_else(Name::generate_long);
                volumes.create(&name, label.into_iter().collect(), backing)?;
                match global.json {
                    true => print::json(&describe(&volumes.get(&name)?))?,
                    false => print::line(name)?,
                }
            }
            Self::Ls if global.json => {
                for volume in volumes.list()? {
                    print::json(&describe(&volume))?;
                }
            }
            Self::Ls => {
                let row = |volume: volume::Volume| {
                    [
                        volume.name.to_string(),
                        print::age(Timestamp::now().since(volume.created)),
                    ]
                };
                print::table(["NAME", "AGE"], volumes.list()?.into_iter().map(row))?;
            }
            Self::Inspect { names } => {
                return for_each(names, |name| {
                    let mut description = describe(&volumes.get(name)?);
                    description["size_bytes"] = volumes.size(name).into();
                    match global.json {
                        true => print::json(&description),
                        false => print::pretty_json(&description),
                    }
                });
            }
            Self::Rm { names } => {
                return for_each(names, |name| {
                    volumes.remove(name)?;
                    print_removed(name)
                });
            }
            Self::Prune { all } => {
                let mut wanted = volumes.list()?;
                wanted.retain(|volume| all || volume.labels.contains_key(ANONYMOUS));
                let names = wanted.into_iter().map(|volume| volume.name);
                return for_each(names, |name| match volumes.remove(name) {
                    Ok(()) => print_removed(name),
                    Err(VolumeError::InUse(..) | VolumeError::Missing(_)) => Ok(()),
                    Err(error) => Err(error.into()),
                });
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
