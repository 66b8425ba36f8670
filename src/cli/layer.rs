//! `sortie layer`: the writable layers that were kept with `--layer`.

use std::{collections::HashSet, process::ExitCode};

use clap::Subcommand;
use serde_json::json;

use super::{Error, Global, Result, print, records::for_each, users::Users};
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
        match self {
            Self::Ls => list(global).map(|()| ExitCode::SUCCESS),
            Self::Rm { names } => for_each(names, |name| remove(name, global)),
        }
    }
}

fn unreadable_leases(error: std::io::Error) -> Error {
    Error::io("cannot list the leases", error)
}

fn list(global: &Global) -> Result {
    let directory = global.path()?;
    let all =
        KeptLayer::list(&directory).map_err(|error| Error::io("cannot list the layers", error))?;
    let leases = lease::all(&directory).map_err(unreadable_leases)?;
    let leased: HashSet<_> = leases.into_iter().map(|lease| lease.subject).collect();
    let mut free = (all.into_iter())
        .filter(|(name, _)| !leased.contains(&Subject::layer(name)))
        .map(|(name, path)| (name, rootfs::tree_usage(&path)));
    match global.json {
        true => free
            .try_for_each(|(name, bytes)| print::json(&json!({"name": name, "size_bytes": bytes}))),
        false => print::table(
            ["NAME", "SIZE"],
            free.map(|(name, bytes)| [name.to_string(), print::bytes(bytes)]),
        ),
    }
}

fn remove(name: &Id, global: &Global) -> Result {
    let directory = global.path()?;
    // A container has the lease before its layer has any file, so the lease is read second.
    let layer = KeptLayer::new(&directory, name);
    let path = layer.find();
    let holders = lease::holders(&directory, &Subject::layer(name)).map_err(unreadable_leases)?;
    if !holders.is_empty() {
        let who = Users::in_words(&Users::new(global).of(&holders));
        return Err(format!("the layer {name} is used by {who} (remove that first)").into());
    }
    let path = path.ok_or_else(|| format!("the layer {name} is empty or in use"))?;
    let _claim = layer.claim()?;
    let thrown = global.directory()?.throw_away(&path);
    rootfs::remove(&thrown.map_err(|error| Error::io("cannot remove a layer", error))?)?;
    match global.json {
        true => print::json(&json!({"removed": name})),
        false => print::line(name),
    }
}
