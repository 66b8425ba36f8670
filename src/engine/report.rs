//! A container's record in the form in which an engine reports a change.
//!
//! The engine writes the status as JSON once. The front acts on a short [`Outline`], and passes the
//! JSON on to its clients and to the event log without reading it.
//!
//! On the wire a report is a line of five fields. They are separated by tabs, which compact JSON
//! never contains: the word `changed`, the outline, the spec as it was submitted, the status without
//! its secrets, and the status. The third and the fourth are empty if they would add nothing.

use std::{borrow::Cow, collections::BTreeMap, io, sync::Arc};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    journal::Record,
    spec::{Failure, Id, Outcome, Stage, State, Status, Timestamp},
};

const PREFIX: &[u8] = b"changed\t";

/// The part of a record that the front needs for every container. Every name here is on the wire.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Outline {
    pub id: Id,
    pub state: State,
    pub times: BTreeMap<State, Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pid: Option<i32>,
    /// Its status has `blocked_on`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_blocked: bool,
    /// See [`Status::is_settled`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_settled: bool,
    /// Its spec has `keep`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_kept: bool,
    /// Its spec has `log_rotate`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rotates_logs: bool,
    /// See [`Record::served`].
    pub served: bool,
}

impl Outline {
    pub fn of(record: &Record) -> Self {
        let status = &record.status;
        Self {
            id: status.id.clone(),
            state: status.state,
            times: status.times.clone(),
            outcome: status.outcome,
            pid: status.pid,
            is_blocked: status.blocked_on.is_some(),
            is_settled: status.is_settled(),
            is_kept: status.spec.keep,
            rotates_logs: status.spec.log_rotate.is_some(),
            served: record.served,
        }
    }

    pub fn has_run(&self) -> bool {
        self.times.contains_key(&State::Running)
    }
}

pub struct Report {
    pub outline: Outline,
    submitted: Bytes,
    redacted: Bytes,
    /// The status, with the line feed that ends the report.
    status_line: Bytes,
}

fn push_json(buffer: &mut Vec<u8>, value: &impl Serialize) {
    // Only a path that is not UTF-8 could fail. Those of a spec were read from JSON, and the
    // directory's is checked when it is opened.
    serde_json::to_writer(buffer, value).expect("a record is valid JSON");
}

/// The three fields that follow the outline.
fn push_body(buffer: &mut Vec<u8>, record: &Record) {
    if let Some(submitted) = &record.submitted {
        push_json(buffer, submitted);
    }
    buffer.push(b'\t');
    if let Cow::Owned(redacted) = record.status.redacted() {
        push_json(buffer, &redacted);
    }
    buffer.push(b'\t');
    push_json(buffer, &record.status);
    buffer.push(b'\n');
}

/// Takes the bytes before the next tab off `rest`, and that tab.
fn take_field(rest: &mut Bytes) -> io::Result<Bytes> {
    let length = rest.iter().position(|&byte| byte == b'\t');
    let length = length.ok_or(io::ErrorKind::InvalidData)?;
    Ok(rest.split_to(length + 1).slice(..length))
}

impl Report {
    /// Appends the report of `record` to what an engine is about to send.
    pub fn push_line(buffer: &mut Vec<u8>, record: &Record) {
        buffer.extend_from_slice(PREFIX);
        push_json(buffer, &Outline::of(record));
        buffer.push(b'\t');
        push_body(buffer, record);
    }

    /// `None` if the line, which ends with a line feed, is another kind of message.
    pub fn from_line(line: &[u8]) -> Option<io::Result<Self>> {
        let mut rest = Bytes::copy_from_slice(line.strip_prefix(PREFIX)?);
        let read = || {
            let outline = serde_json::from_slice(&take_field(&mut rest)?)?;
            Self::with_body(outline, rest)
        };
        Some(read())
    }

    /// For a record that came from the directory, a hello, or an engine of protocol 1.
    pub fn of(record: &Record) -> Self {
        let mut body = Vec::with_capacity(1024);
        push_body(&mut body, record);
        Self::with_body(Outline::of(record), body.into()).expect("the body has all its fields")
    }

    fn with_body(outline: Outline, mut body: Bytes) -> io::Result<Self> {
        Ok(Self {
            outline,
            submitted: take_field(&mut body)?,
            redacted: take_field(&mut body)?,
            status_line: body,
        })
    }

    /// The status as JSON, followed by a line feed.
    pub fn status_line(&self) -> &Bytes {
        &self.status_line
    }

    /// The status as JSON, [without its secrets](Status::redacted).
    pub fn redacted_json(&self) -> &[u8] {
        match self.redacted.is_empty() {
            true => self.status_line.trim_ascii_end(),
            false => &self.redacted,
        }
    }

    /// Reads the JSON. If that fails, the status has what the outline says, and the reason.
    pub fn to_record(&self) -> Record {
        let status = serde_json::from_slice(&self.status_line);
        Record {
            status: status.unwrap_or_else(|error| self.unreadable(&error)),
            submitted: serde_json::from_slice(&self.submitted).ok(),
            served: self.outline.served,
        }
    }

    fn unreadable(&self, error: &serde_json::Error) -> Status {
        let outline = &self.outline;
        let message = format!("cannot read the status that its engine sent: {error}");
        Status {
            state: outline.state,
            times: outline.times.clone(),
            outcome: outline.outcome,
            pid: outline.pid,
            error: Some(Failure::new(Stage::Recovering, message)),
            ..Status::queued(outline.id.clone(), Arc::default(), Timestamp::now())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::{Spec, Usage};

    #[test]
    fn a_report_gives_back_its_record_and_keeps_secrets_out_of_the_redacted_status() {
        let plain = Spec {
            command: vec!["a\tb\n".into()],
            ..Spec::default()
        };
        let secret = Spec {
            env: [("TOKEN".into(), "hunter2".into())].into(),
            ..plain.clone()
        };
        for (spec, submitted) in [(plain.clone(), None), (secret, Some(Arc::new(plain)))] {
            let mut status = Status::queued(Id::generate(), spec.into(), Timestamp::now());
            // A parser that rounds would change the last of these digits.
            status.usage = Some(Usage {
                wall_seconds: 1.9450781818171619,
                ..Usage::default()
            });
            let record = Record {
                status,
                submitted,
                served: true,
            };
            let mut line = Vec::new();
            Report::push_line(&mut line, &record);
            let redacted = serde_json::to_vec(&record.status.redacted()).unwrap();
            for report in [
                Report::from_line(&line).unwrap().unwrap(),
                Report::of(&record),
            ] {
                assert_eq!(report.outline, Outline::of(&record));
                assert_eq!(report.to_record(), record);
                assert_eq!(report.redacted_json(), redacted);
            }
        }
    }
}
