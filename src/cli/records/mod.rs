//! `ls`, `inspect`, `logs` and `rm`. Each asks the server if one listens, since it knows live
//! containers best and may be all that this user can reach. Otherwise it reads the directory.

mod list;
mod logs;

use std::{process::ExitCode, sync::Arc};

use clap::Args;

pub use list::Ls;
pub use logs::Logs;

use super::{Error, Global, Result, client::live, error::warn, outcome, print};
use crate::{
    engine,
    journal::{Directory, Lookup},
    service::{
        lookup::is_short_id,
        workload::{Definition, Phase, Progress, attempt_prefix},
    },
    spec::{Id, State, Status},
};

fn unknown(id: &Id) -> Error {
    format!("{id}: no such container (sortie ls lists them)").into()
}

/// Goes on past an id that fails, and then fails as a whole.
pub(super) fn for_each<T>(
    ids: impl IntoIterator<Item = T>,
    act: impl Fn(&T) -> Result,
) -> Result<ExitCode> {
    let mut code = ExitCode::SUCCESS;
    for id in ids {
        match act(&id) {
            Err(Error::Message(message)) => {
                warn(message);
                code = outcome::OWN_FAILURE.into();
            }
            other => other?,
        }
    }
    Ok(code)
}

/// The directory that has `id`, if any does.
fn directory_of(global: &Global, id: &Id) -> Result<Directory> {
    global.existing_directory()?.ok_or_else(|| unknown(id))
}

/// The workload that `text` stands for in a directory without a server, by the server's own rules.
fn find_workload<'a>(
    global: &'a Global,
    directory: &Directory,
    text: &Id,
) -> Result<Option<&'a (Arc<Definition>, Progress)>> {
    let workloads = &global.stored(directory)?.workloads;
    let with =
        |fits: &dyn Fn(&Definition) -> bool| workloads.values().find(|workload| fits(&workload.0));
    let of_attempt =
        || attempt_prefix(text).and_then(|prefix| with(&|one| one.prefix.as_str() == prefix));
    let found = workloads.get(text).or_else(of_attempt);
    if found.is_some() || !matches!(directory.read(text)?, Lookup::Absent) {
        return Ok(found);
    }
    let is_shortened =
        |one: &Definition| is_short_id(text) && one.id.as_str().starts_with(text.as_str());
    Ok(with(&|one| one.name.as_str() == text.as_str()).or_else(|| with(&is_shortened)))
}

fn stored_workload(directory: &Directory, definition: &Definition, progress: &Progress) -> Status {
    let attempt = stored(directory, &definition.attempt_id(progress.attempt)).ok();
    let mut progress = progress.clone();
    // The next server takes this end in.
    if attempt.as_ref().is_some_and(Status::is_settled) && progress.is_live() {
        progress = Progress {
            phase: Phase::Exited,
            restarts: progress.restarts,
            ..Progress::default()
        };
    }
    definition.status(&progress, attempt.as_ref())
}

fn stored(directory: &Directory, id: &Id) -> Result<Status> {
    let mut found = directory.read(id)?;
    if let Lookup::Live(Some(owner)) = &found {
        let records = engine::recorded(directory, owner).unwrap_or_default();
        match records.into_iter().find(|record| record.status.id == *id) {
            Some(record) => return Ok(record.status),
            // It finished between the two looks.
            None => found = directory.read(id)?,
        }
    }
    match found {
        Lookup::Finished(record) => Ok(record.status),
        Lookup::Absent => Err(unknown(id)),
        Lookup::Live(_) => {
            Err(format!("{id}: it is live, but its engine has no record of it yet").into())
        }
        Lookup::Damaged(reason) => Err(format!("{id}: {reason}").into()),
    }
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  sortie inspect job-42
  sortie inspect --json job-42 job-43 | jq .usage")]
pub struct Inspect {
    /// The containers; with --json each status is one line
    #[arg(required = true, value_name = "ID")]
    ids: Vec<Id>,
}

impl Inspect {
    pub fn run(self, global: &Global) -> Result<ExitCode> {
        for_each(self.ids, |id| {
            let status = match live::inspect(global, id)? {
                Some(status) => status,
                None => {
                    let directory = directory_of(global, id)?;
                    match find_workload(global, &directory, id)? {
                        Some((definition, progress)) => {
                            stored_workload(&directory, definition, progress)
                        }
                        None => stored(&directory, id)?,
                    }
                }
            };
            match global.json {
                true => print::json(&status),
                false => print::pretty_json(&status),
            }
        })
    }
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  sortie rm job-42 job-43
  sortie rm --force web
  sortie rm --all")]
pub struct Rm {
    /// The containers
    #[arg(required_unless_present = "all", value_name = "ID")]
    ids: Vec<Id>,
    /// Destroy a container of the server first, if it is live
    #[arg(short, long)]
    force: bool,
    /// Every finished container that was not started with --keep
    #[arg(short, long, conflicts_with_all = ["ids", "force"])]
    all: bool,
}

impl Rm {
    pub fn run(mut self, global: &Global) -> Result<ExitCode> {
        if self.all {
            let statuses = list::statuses(global, &[State::Finished], &[])?;
            let unkept = statuses.filter(|status| !status.spec.keep);
            self.ids = unkept.map(|status| status.id).collect();
        }
        for_each(self.ids, |id| {
            if live::remove(global, id, self.force)?.is_none() {
                remove_stored(global, &directory_of(global, id)?, id)?;
            }
            match global.json {
                true => print::json(&serde_json::json!({"id": id, "removed": true})),
                false => print::line(id),
            }
        })
    }
}

fn remove_stored(global: &Global, directory: &Directory, id: &Id) -> Result {
    use crate::journal::Role::Server;
    if find_workload(global, directory, id)?.is_some() {
        return Err(format!("{id}: only the server can remove it (start sortie serve)").into());
    }
    let remedy = match directory.read(id)? {
        Lookup::Absent => return Err(unknown(id)),
        Lookup::Finished(_) | Lookup::Damaged(_) => return Ok(engine::forget(directory, id)?),
        Lookup::Live(Some(owner)) if owner.role() == Server => {
            "start sortie serve, then use --force"
        }
        Lookup::Live(_) => "end the run or batch that it belongs to",
    };
    Err(format!("{id}: it is not finished: {remedy}").into())
}
