//! Pauses and resumes a cgroup.

use std::{io, time::Duration};

use tokio::time::{Instant, sleep};

use super::{Cgroup, Controller, file};
use crate::spec::{Failure, Stage};

const FREEZE_DEADLINE: Duration = Duration::from_secs(5);

impl Cgroup {
    /// Stops every process, those of nested cgroups included, or none.
    pub async fn freeze(&self) -> Result<(), Failure> {
        self.reuse.spoil();
        self.parent.require(Controller::Freezer, "a pause")?;
        self.widen(&[Controller::Freezer].into()).await?;
        let deadline = Instant::now() + FREEZE_DEADLINE;
        let mut pause = Duration::from_millis(1);
        while Instant::now() < deadline {
            // On v1 each write also tries again the processes that were missed.
            self.set_frozen(true)
                .map_err(|error| freezer_failure("pause", error))?;
            if self.is_frozen().await {
                return Ok(());
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(100));
        }
        self.thaw()?;
        let message = "cannot pause: a process is stuck in the kernel; try again";
        Err(Failure::new(Stage::Running, message))
    }

    pub fn thaw(&self) -> Result<(), Failure> {
        match self.set_frozen(false) {
            Err(error) if !file::is_gone(&error) => Err(freezer_failure("resume", error)),
            _ => Ok(()),
        }
    }

    /// Also true while a cgroup above is frozen.
    pub async fn is_frozen(&self) -> bool {
        if self.is_v2(Controller::Freezer) {
            return self
                .field(Controller::Freezer, "cgroup.events", "frozen")
                .await
                == Some(1);
        }
        let state = self.read(Controller::Freezer, "freezer.state").await;
        state.is_some_and(|state| state.trim() == "FROZEN")
    }

    fn set_frozen(&self, frozen: bool) -> io::Result<()> {
        let (name, value) = match (self.is_v2(Controller::Freezer), frozen) {
            (true, true) => ("cgroup.freeze", "1"),
            (true, false) => ("cgroup.freeze", "0"),
            (false, true) => ("freezer.state", "FROZEN"),
            (false, false) => ("freezer.state", "THAWED"),
        };
        self.write(Controller::Freezer, name, value)
    }
}

fn freezer_failure(verb: &str, error: io::Error) -> Failure {
    Failure::io(Stage::Running, format!("cannot {verb}"), error)
}
