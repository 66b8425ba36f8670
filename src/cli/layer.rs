//! `sortie layer`: the writable layers that were kept with `--layer`.

use std::process::ExitCode;

use clap::Subcommand;
use serde_json::json;

use super::{Error, Global, Result, print, records::for_each};
use crate::{
    lease::{self, Subject},
    rootfs::{self, KeptLayer},
    spec::Id,
};

#[derive(Subcommand)]
#[command(
    after_help = "Examples:\n  sortie run --image alpine --layer work touch /made\n  sortie layer ls"
)]
pub enum Layer {
    /// List the layers that have files and are not in use
    #[command(after_help = "Examples:\n  sortie layer ls --json")]
    Ls,
    /// Remove layers that are not in use
    #[command(after_help = "Examples:\n  sortie layer rm work")]
    Rm {
        /// The layers
        #[arg(required = true, value_name = "NAME")]
        names: Vec<Id>,
    },
}

impl Layer {
    pub fn run(self, global: &Global) -> Result<ExitCode> {
        let directory = global.path()?;
        let Self::Rm { names } = self else {
            let all = KeptLayer::list(&directory)
                .map_err(|error| Error::io("cannot list the layers", error))?;
            let mut sized = all
                .into_iter()
                .map(|(name, path)| (name, rootfs::tree_usage(&path)));
            match global.json {
                true => sized.try_for_each(|(name, bytes)| {
                    print::json(&json!({"name": name, "size_bytes": bytes}))
                })?,
                false => print::table(
                    ["NAME", "SIZE"],
                    sized.map(|(name, bytes)| [name.to_string(), print::bytes(bytes)]),
                )?,
            }
            return Ok(ExitCode::SUCCESS);
        };
        for_each(names, |name| {
            let layer = KeptLayer::new(&directory, name);
            let unused = || format!("the layer {name} is empty or in use");
            layer.find().ok_or_else(unused)?;
            let _claim = layer.claim()?;
            let users = lease::holders(&directory, &Subject::layer(name))
                .map_err(|error| Error::io("cannot read the leases", error))?;
            if let Some(user) = users.first() {
                return Err(format!(
                    "the layer {name} has the files of the container {user} (remove that)"
                )
                .into());
            }
            let path = layer.find().ok_or_else(unused)?;
            rootfs::remove(
                &global
                    .directory()?
                    .throw_away(&path)
                    .map_err(|error| Error::io("cannot remove a layer", error))?,
            )?;
            match global.json {
                true => print::json(&json!({"removed": name})),
                false => print::line(name),
            }
        })
    }
}
