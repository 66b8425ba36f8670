//! From what was done to a container and what the kernel saw, to its outcome.

use super::Measured;
use crate::spec::{Limit, Outcome, Status};

/// Why sortie ends a container, or gives it up. The first cause stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Stopped,
    Exceeded(Limit),
    StartFailed,
    Lost,
}

impl Cause {
    pub fn outcome(self) -> Outcome {
        match self {
            Self::Stopped => Outcome::Stopped,
            Self::StartFailed => Outcome::StartFailed,
            Self::Lost => Outcome::Lost,
            Self::Exceeded(Limit::Memory) => Outcome::OutOfMemory,
            Self::Exceeded(Limit::Time) => Outcome::TimedOut,
            Self::Exceeded(Limit::CpuTime) => Outcome::CpuTimeExceeded,
            Self::Exceeded(Limit::Output) => Outcome::OutputExceeded,
            Self::Exceeded(Limit::Disk) => Outcome::DiskExceeded,
            Self::Exceeded(Limit::Ports) => Outcome::PortViolation,
            // It only makes a fork fail, so nothing ends a container for it.
            Self::Exceeded(Limit::Pids) => Outcome::Signaled,
        }
    }
}

pub fn note_limit(status: &mut Status, limit: Limit) {
    if !status.limits_hit.contains(&limit) {
        status.limits_hit.push(limit);
    }
}

/// Enters the measurements in the status, and the outcome unless that was given out already.
pub fn judge(status: &mut Status, cause: Option<Cause>, measured: Measured) {
    if let Some(usage) = &mut status.usage {
        usage.cpu_seconds = measured.cpu.map(|cpu| cpu.as_secs_f64());
        let user = measured
            .cpu
            .zip(measured.cpu_system)
            .map(|(all, system)| all.saturating_sub(system));
        usage.cpu_user_seconds = user.map(|cpu| cpu.as_secs_f64());
        usage.cpu_system_seconds = measured.cpu_system.map(|cpu| cpu.as_secs_f64());
        usage.peak_memory_bytes = measured.peak_memory_bytes;
        usage.peak_rss_bytes = measured.peak_rss_bytes;
    }
    let cpu = measured.cpu.zip(status.spec.limits.cpu_time);
    let over_cpu = cpu.is_some_and(|(used, limit)| used > limit.0);
    let hit = (measured.oom.is_some().then_some(Limit::Memory).into_iter())
        .chain(over_cpu.then_some(Limit::CpuTime))
        .chain(measured.limits_hit);
    hit.for_each(|limit| note_limit(status, limit));
    status.oom = measured.oom;

    let by_oom_killer = status.oom.is_some() && status.signal == Some(libc::SIGKILL);
    let passed = [Limit::Time, Limit::CpuTime, Limit::Output, Limit::Disk];
    let passed = (passed.into_iter()).find(|limit| status.limits_hit.contains(limit));
    let limit = by_oom_killer.then_some(Limit::Memory).or(passed);
    let outcome = match (cause.or(limit.map(Cause::Exceeded)), status.signal) {
        (Some(cause), _) => cause.outcome(),
        (None, Some(_)) => Outcome::Signaled,
        (None, None) => Outcome::Exited,
    };
    status.outcome.get_or_insert(outcome);
}
