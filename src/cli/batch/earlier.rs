//! What becomes of a line whose id is on record already.

use clap::Args;

use crate::{
    engine,
    journal::{Directory, Lookup},
    spec::{Id, Outcome, Spec, Status, Stopper, Timestamp},
};

#[derive(Args, Clone, Copy)]
pub struct Policy {
    /// Print the result of an unchanged line whose id is on record, instead of calling it an error
    #[arg(long)]
    pub resume: bool,
    /// With --resume, run again what was interrupted, was lost or failed to start
    #[arg(long, requires = "resume")]
    retry: bool,
    /// Remove the record of an id, and run it again
    #[arg(long, conflicts_with = "resume")]
    replace: bool,
}

/// Pods nest no deeper.
const MAX_DEPTH: usize = 32;

/// A line, and what its batch knows around it.
pub struct Case<'a> {
    pub id: &'a Id,
    pub spec: &'a Spec,
    pub began: Timestamp,
    /// Its parent runs in this batch.
    pub has_live_parent: bool,
    /// The batch may choose its processor.
    pub is_pinned: bool,
}

pub enum Verdict {
    Launch,
    Print(Box<Status>),
    Refuse(String),
}

pub fn on_record(id: &Id) -> String {
    format!(
        "the id {id} is on record: give --resume to keep its result, or --replace to run it again"
    )
}

pub fn used_twice(id: &Id) -> String {
    format!("the id {id} is used twice")
}

impl Policy {
    /// How to finish a batch that was interrupted.
    pub fn advice(self) -> &'static str {
        match self.replace {
            // The lines that were not reached have their old records, which would pass for new.
            true => "run it again to replace every result",
            false => "run it again with --resume --retry to finish it",
        }
    }

    /// Without a flag nothing is looked up, since the engine refuses a taken id by itself.
    pub async fn judge(self, directory: &Directory, case: Case<'_>) -> Verdict {
        let id = case.id;
        if !self.resume && !self.replace {
            return Verdict::Launch;
        }
        match directory.read(id) {
            Err(failure) => return Verdict::Refuse(failure.message),
            Ok(Lookup::Absent) => return Verdict::Launch,
            Ok(Lookup::Live(_)) => {
                return Verdict::Refuse(format!("the id {id} belongs to a live container"));
            }
            Ok(Lookup::Finished(record)) if record.status.is_queued_since(case.began) => {
                return Verdict::Refuse(used_twice(id));
            }
            Ok(Lookup::Finished(record)) if self.keeps(directory, &record.status, &case) => {
                return match case.edited_field(record.first_spec()) {
                    None => Verdict::Print(record.status.into()),
                    Some(field) => Verdict::Refuse(format!(
                        "{id} is on record with another spec (`{field}` differs); \
                         after sortie rm {id}, the line runs"
                    )),
                };
            }
            Ok(Lookup::Damaged(reason)) if self.resume && !self.retry => {
                return Verdict::Refuse(format!("{reason}; --retry runs it again"));
            }
            Ok(Lookup::Finished(_) | Lookup::Damaged(_)) => {}
        }
        let directory = directory.clone();
        let id = id.clone();
        match crate::spawn::off_thread(move || engine::forget(&directory, &id)).await {
            Ok(Ok(())) => Verdict::Launch,
            Ok(Err(failure)) => Verdict::Refuse(failure.message),
            Err(error) => Verdict::Refuse(error.to_string()),
        }
    }

    fn keeps(self, directory: &Directory, status: &Status, case: &Case) -> bool {
        let runs_again = || match status.stopper() {
            Some(Stopper::Parent(_)) => case.has_live_parent,
            _ => was_cut_short(directory, status, MAX_DEPTH),
        };
        self.resume && !(self.retry && runs_again())
    }
}

/// A parent that its essential child ended is as complete as that child.
fn was_cut_short(directory: &Directory, status: &Status, depth: usize) -> bool {
    use Outcome::{Lost, StartFailed, Stopped};
    if let Some(Stopper::Child(child)) = status.stopper()
        && let Ok(Lookup::Finished(child)) = directory.lookup(&child)
        && depth > 0
    {
        return was_cut_short(directory, &child.status, depth - 1);
    }
    matches!(status.outcome, Some(Stopped | Lost | StartFailed))
}

impl Case<'_> {
    /// The record has the values of `env`, which the results do not.
    fn edited_field(&self, recorded: &Spec) -> Option<String> {
        let mut recorded = recorded.clone();
        if self.is_pinned && self.spec.limits.cpuset_cpus.is_none() {
            (recorded.limits.cpuset_cpus).take_if(|cpus| cpus.parse::<usize>().is_ok());
        }
        recorded.first_difference(self.spec)
    }
}
