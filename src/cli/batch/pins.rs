//! `--pin-cpus`: a processor for each job.

use std::collections::BTreeMap;

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::cli::{Error, Result};

/// How many jobs are on each processor that this process may use.
pub struct Pins(BTreeMap<usize, usize>);

impl Pins {
    pub fn of_this_process() -> Result<Self> {
        let allowed = sched_getaffinity(None);
        let allowed = allowed.map_err(|error| Error::io("cannot list the processors", error))?;
        let cpus = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu));
        Ok(Self(cpus.map(|cpu| (cpu, 0)).collect()))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn take(&mut self) -> Option<usize> {
        let (cpu, jobs) = self.0.iter_mut().min_by_key(|(_, jobs)| **jobs)?;
        *jobs += 1;
        Some(*cpu)
    }

    pub fn give_back(&mut self, cpu: usize) {
        self.0.entry(cpu).and_modify(|jobs| *jobs -= 1);
    }
}
