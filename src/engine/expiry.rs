//! The moment after which an engine must not begin a launch or a run.
//!
//! A front that has heard nothing by then can find out for certain that the engine never will, and
//! give the work to another. The engine first takes the work in a way that the front can see, and
//! then reads the clock. The front first reads the clock, and then looks. So if the front sees that
//! the work was not taken, the engine is bound to find it expired.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::protocol::{Reason, Refusal};

/// Milliseconds on the monotonic clock, which all processes share and read without a system call.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Expiry(u64);

fn monotonic_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}

impl Expiry {
    /// The length of [`to_line`](Self::to_line).
    pub const LINE_BYTES: usize = 21;

    pub fn after(time: Duration) -> Self {
        Self((monotonic_time() + time).as_millis() as u64)
    }

    fn time_left(self) -> Option<Duration> {
        Duration::from_millis(self.0).checked_sub(monotonic_time())
    }

    pub async fn passed(self) {
        while let Some(left) = self.time_left() {
            tokio::time::sleep(left).await;
        }
    }

    pub(super) fn check(self) -> Result<(), Refusal> {
        match self.time_left() {
            Some(_) => Ok(()),
            None => Err(Reason::Expired.because("the engine came to the launch too late")),
        }
    }

    /// A line of JSON of a fixed length, so that a later expiry can be written over it.
    pub fn to_line(self) -> String {
        format!("{:1$}\n", self.0, Self::LINE_BYTES - 1)
    }
}
