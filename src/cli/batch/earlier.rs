//! What becomes of a line whose id is on record already.

use clap::Args;

use crate::{
    engine,
    journal::{Directory, Lookup},
    spec::{Id, Outcome, State, Status, Timestamp, cause},
};

#[derive(Args, Clone, Copy)]
pub struct Policy {
    /// Print the result of an id that is on record, instead of calling it an error
    #[arg(long)]
    pub resume: bool,
    /// With --resume, run again what was stopped, was lost or failed to start
    #[arg(long, requires = "resume")]
    retry: bool,
    /// Remove the record of an id, and run it again
    #[arg(long, conflicts_with = "resume")]
    replace: bool,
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
    /// Without a flag nothing is looked up, since the engine refuses a taken id by itself.
    pub async fn judge(self, directory: &Directory, id: &Id, began: Timestamp) -> Verdict {
        if !self.resume && !self.replace {
            return Verdict::Launch;
        }
        let found = match directory.lookup(id) {
            Ok(found) => found,
            Err(error) => {
                return Verdict::Refuse(format!(
                    "cannot read the record of {id}: {}",
                    cause(&error)
                ));
            }
        };
        match found {
            Lookup::Absent => return Verdict::Launch,
            Lookup::Live(_) => {
                return Verdict::Refuse(format!("the id {id} belongs to a live container"));
            }
            Lookup::Finished(record) if queued_since(&record.status, began) => {
                return Verdict::Refuse(used_twice(id));
            }
            Lookup::Finished(record) if self.keeps(&record.status) => {
                return Verdict::Print(record.status.into());
            }
            Lookup::Damaged(reason) if self.resume && !self.retry => {
                return Verdict::Refuse(format!("{reason}; --retry runs it again"));
            }
            Lookup::Finished(_) | Lookup::Damaged(_) => {}
        }
        let (directory, id) = (directory.clone(), id.clone());
        match tokio::task::spawn_blocking(move || engine::forget(&directory, &id)).await {
            Ok(Ok(())) => Verdict::Launch,
            Ok(Err(failure)) => Verdict::Refuse(failure.message),
            Err(error) => Verdict::Refuse(error.to_string()),
        }
    }

    fn keeps(self, status: &Status) -> bool {
        use Outcome::{Lost, StartFailed, Stopped};
        let cut_short = matches!(status.outcome, Some(Stopped | Lost | StartFailed));
        self.resume && !(self.retry && cut_short)
    }
}

/// Tells this batch's own results from older ones, with no list of its ids.
pub fn queued_since(status: &Status, began: Timestamp) -> bool {
    let queued = status.times.get(&State::Queued);
    queued.is_some_and(|time| (began..=Timestamp::now()).contains(time))
}
