//! What `run` and `wait` make of a final status: an exit code, and a line if it needs explaining.

use std::process::ExitCode;

use super::error::warn;
use crate::spec::{Failure, OomScope, Outcome, Size, Stage, Status};

pub const TIME_LIMIT: u8 = 124;
pub const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;
const KILLED: u8 = 128 + libc::SIGKILL as u8;

/// Explains on stderr whatever the container's own exit does not, and gives the exit code.
pub fn conclude(status: &Status) -> ExitCode {
    let error = status.error.as_ref().map(|error| match error.stage {
        Stage::Validating | Stage::Queued | Stage::Exec => error.message.clone(),
        _ => error.to_string(),
    });
    let lines = [limit_reached(status), error, blocked(status)];
    for line in lines.into_iter().flatten() {
        // A generated id that is on no record would tell nobody anything.
        match status.spec.id.is_some() || status.stdout_path.is_some() {
            true => warn(format_args!("{}: {line}", status.id)),
            false => warn(line),
        }
    }
    ExitCode::from(exit_code(status))
}

pub fn exit_code(status: &Status) -> u8 {
    let own = status
        .exit_code
        .or(status.signal.map(|signal| 128 + signal));
    let own = own.map(|code| code as u8);
    match (status.outcome, &status.error) {
        (Some(Outcome::TimedOut | Outcome::CpuTimeExceeded), _) => TIME_LIMIT,
        (Some(Outcome::StartFailed), Some(error)) => start_failure_code(error),
        (None | Some(Outcome::StartFailed | Outcome::Lost), _) => OWN_FAILURE,
        // Success would hide that its output or its collected files are incomplete.
        (_, Some(_)) if own == Some(0) => OWN_FAILURE,
        (Some(Outcome::Exited | Outcome::Signaled | Outcome::Stopped), _) => own.unwrap_or(KILLED),
        // A command can pass a limit and exit 0 before the kill arrives.
        _ => own.filter(|code| *code != 0).unwrap_or(KILLED),
    }
}

pub fn start_failure_code(error: &Failure) -> u8 {
    match (error.stage, error.errno) {
        (Stage::Exec, Some(libc::ENOENT)) => NOT_FOUND,
        (Stage::Exec, _) => CANNOT_RUN,
        _ => OWN_FAILURE,
    }
}

fn limit_reached(status: &Status) -> Option<String> {
    let limits = &status.spec.limits;
    Some(match status.outcome? {
        Outcome::OutOfMemory => format!("out of memory{}", whose_memory(status)),
        Outcome::TimedOut => format!("killed at its time limit of {}", limits.time?),
        Outcome::CpuTimeExceeded => format!("passed its CPU time limit of {}", limits.cpu_time?),
        Outcome::OutputExceeded => format!("passed its output limit of {}", limits.output?),
        Outcome::DiskExceeded => format!("passed its disk limit of {}", limits.disk?),
        Outcome::PortViolation => {
            let first = status.port_violations.first()?;
            let (port, protocol) = (first.port, first.protocol);
            format!("killed for listening on {port}/{protocol}, outside its ports")
        }
        Outcome::Lost if status.error.is_none() => "lost: how it ended is not known".into(),
        _ if status.oom.is_some() => {
            format!(
                "a process was killed, out of memory{}",
                whose_memory(status)
            )
        }
        _ => return None,
    })
}

fn whose_memory(status: &Status) -> String {
    match status
        .oom
        .as_ref()
        .map(|oom| (oom.scope, oom.limit_bytes.map(Size)))
    {
        Some((OomScope::Container, Some(limit))) => format!(" at its limit of {limit}"),
        Some((OomScope::Parent, Some(limit))) => format!(" at a parent's limit of {limit}"),
        Some((OomScope::Host, _)) => " on the host".into(),
        _ => String::new(),
    }
}

fn blocked(status: &Status) -> Option<String> {
    let on = status.blocked_on.as_ref()?;
    let reason = on.error.as_deref().unwrap_or("no answer yet");
    Some(format!("its cleanup still waits for {}: {reason}", on.step))
}
