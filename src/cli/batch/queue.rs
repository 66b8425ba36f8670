//! The lines that have been read and wait for a slot.
//!
//! A parent or a child may hold its slot until an essential child ends, whose line comes later, so
//! the batch looks ahead.

use std::collections::VecDeque;

use super::{input::Job, running::Running};

const MAX_LINES: usize = 1024;
const MAX_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Queue {
    jobs: VecDeque<Job>,
    bytes: usize,
    /// How many have a parent.
    children: usize,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.jobs.len() < MAX_LINES && self.bytes < MAX_BYTES
    }

    pub fn push(&mut self, job: Job) {
        self.bytes += job.bytes;
        self.children += usize::from(job.parent().is_some());
        self.jobs.push_back(job);
    }

    pub fn pop(&mut self) -> Option<Job> {
        self.remove(0)
    }

    /// The first that may start at once, out of its turn.
    pub fn pop_slotless(&mut self, running: &mut Running) -> Option<Job> {
        if self.children == 0 {
            return None;
        }
        self.jobs.iter().for_each(|job| running.make_room_for(job));
        self.remove(
            self.jobs
                .iter()
                .position(|job| running.needs_no_slot(job))?,
        )
    }

    fn remove(&mut self, index: usize) -> Option<Job> {
        let job = self.jobs.remove(index)?;
        self.bytes -= job.bytes;
        self.children -= usize::from(job.parent().is_some());
        Some(job)
    }
}
