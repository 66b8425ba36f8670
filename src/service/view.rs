//! One status of a container, as the front shares it between answers and the event log.

use std::{
    borrow::Cow,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;

use crate::{
    engine::{Outline, Report},
    journal::Record,
    spec::{Status, Timestamp},
};

pub struct View {
    report: Report,
    /// Read from the report when it is first asked for, which a plain launch never does.
    record: OnceLock<Box<Record>>,
}

/// A status as JSON.
pub fn to_json(status: &Status) -> Vec<u8> {
    // Only a path that is not UTF-8 could fail, and every status was read from JSON.
    serde_json::to_vec(status).expect("a status is valid JSON")
}

impl View {
    pub fn new(record: Record) -> Arc<Self> {
        Arc::new(Self {
            report: Report::of(&record),
            record: Box::new(record).into(),
        })
    }

    pub fn of_report(report: Report) -> Arc<Self> {
        let record = OnceLock::new();
        Arc::new(Self { report, record })
    }

    pub fn outline(&self) -> &Outline {
        &self.report.outline
    }

    pub fn record(&self) -> &Record {
        self.record.get_or_init(|| self.report.to_record().into())
    }

    /// Dearer than the [outline](Self::outline).
    pub fn status(&self) -> &Status {
        &self.record().status
    }

    /// The status as it was reported: JSON and a line feed.
    pub fn line(&self) -> &Bytes {
        self.report.status_line()
    }

    /// As an event has it.
    pub fn redacted_json(&self) -> &[u8] {
        self.report.redacted_json()
    }

    /// As [`line`](Self::line), with the time that it has been blocked brought up to date.
    pub fn line_now(&self) -> Bytes {
        match self.blocked_status_now() {
            Some(status) => [to_json(&status), b"\n".into()].concat().into(),
            None => self.line().clone(),
        }
    }

    /// The same for [`redacted_json`](Self::redacted_json).
    pub fn redacted_json_now(&self) -> Cow<'_, [u8]> {
        match self.blocked_status_now() {
            Some(status) => to_json(&status.redacted()).into(),
            None => self.redacted_json().into(),
        }
    }

    fn blocked_status_now(&self) -> Option<Status> {
        let mut status = self.outline().is_blocked.then(|| self.status().clone())?;
        let blocked = status.blocked_on.as_mut()?;
        blocked.seconds = Timestamp::now().since(blocked.since).as_secs_f64();
        Some(status)
    }
}
