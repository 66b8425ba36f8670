//! The state machine of one container: (state, event, now) → actions. No I/O and no clock.
//!
//! A container is always in one [`Step`]. The engine works on that step, tells the machine what
//! came of it, and wakes it at its deadline.

mod event;
mod facts;
mod machine;
mod recovery;
#[cfg(test)]
mod simulator;
mod step;
#[cfg(test)]
mod tests;
mod verdict;

pub use event::{Action, Actions, End, Event, Fact, Measured, Now, Pause, Stop};
pub use machine::{Intent, Machine};
pub use recovery::Fate;
pub use step::Step;
pub use verdict::Cause;
