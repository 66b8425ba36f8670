//! A task: what one container is told to do, and what must therefore come of it.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use rustix::{
    fs::{Mode, OFlags},
    io::Errno,
};
use serde_json::{Map, Value, json};

use crate::{
    case::{Job, Root},
    roots::IMAGE_NUMBER,
    status::Status,
    work::{self, Work},
};

const OOM_LIMIT_BYTES: u64 = 15 << 20;
/// What a container exits with if it finds another image or environment than it was given.
const MIXED_UP: i32 = 121;
/// More than any checked output holds, so that a longer one shows.
const LOG_START_BYTES: usize = 200;

#[derive(Clone)]
pub struct Task {
    pub id: String,
    pub job: Job,
    /// For the shell. Without one the container runs `/bin/true`.
    pub script: Option<String>,
    /// Fields of the spec beyond the id, root and command.
    pub fields: Map<String, Value>,
    pub variant: Option<Variant>,
    pub ending: Ending,
    pub output: Output,
    /// How long the work itself takes.
    pub takes: Duration,
}

/// What sets one launch of [`Root::Images`] apart from the others, by its number.
#[derive(Clone, Copy)]
pub struct Variant(u64);

impl Variant {
    pub fn image(self) -> u64 {
        self.0 % Root::Images.images()
    }

    pub fn variable(self) -> (&'static str, String) {
        ("LAUNCH", self.0.to_string())
    }

    /// No two of 4,096 launches in a row have the same.
    pub fn memory_bytes(self) -> u64 {
        (64 << 20) + self.0 % 4096 * (64 << 10)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Code(i32),
    Signal(i32),
    /// By the `kill` route.
    Killed,
    OutOfMemory,
    /// Any other outcome, by name.
    Outcome(&'static str),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    Unchecked,
    /// `out ID` on stdout and `err ID` on stderr.
    Greeting,
    /// The id on stdout, as a line.
    Line,
    /// This many bytes on stdout.
    Bytes(u64),
}

impl Task {
    pub fn nothing(id: String, job: Job) -> Self {
        Self {
            id,
            job,
            script: None,
            fields: Map::new(),
            variant: None,
            ending: Ending::Code(0),
            output: Output::Unchecked,
            takes: Duration::ZERO,
        }
    }

    pub fn shell(id: String, job: Job, script: impl Into<String>, ending: Ending) -> Self {
        Self {
            script: Some(script.into()),
            ending,
            ..Self::nothing(id, job)
        }
    }

    /// `number` picks the exit code, so that a result given to the wrong container shows.
    pub fn working(id: String, job: Job, work: Work, number: u64) -> Self {
        let code = (number % 120) as i32;
        let varies = job.root == Root::Images;
        let mut task = match work {
            Work::True if varies => {
                Self::shell(id, job, format!("exit {code}"), Ending::Code(code))
            }
            Work::True => Self::nothing(id, job),
            Work::Echo(takes) => Self::echoing(id, job, takes, code),
            Work::Prints => Self::printing_its_id(work::printing(&id), id, job),
            Work::Creates => Self::printing_its_id(work::creating(&id, job.root), id, job),
            Work::Changes => Self::printing_its_id(work::changing(&id), id, job),
        };
        task.variant = varies.then_some(Variant(number));
        if let (Some(variant), Some(script)) = (task.variant, &mut task.script) {
            let (image, (name, value)) = (variant.image(), variant.variable());
            let check = format!(r#"[ "$image ${name}" = "{image} {value}" ] || exit {MIXED_UP}"#);
            *script = format!("read image </{IMAGE_NUMBER}; {check}; {script}");
        }
        task
    }

    fn printing_its_id(script: String, id: String, job: Job) -> Self {
        Self {
            output: Output::Line,
            ..Self::shell(id, job, script, Ending::Code(0))
        }
    }

    fn echoing(id: String, job: Job, takes: Duration, code: i32) -> Self {
        let pause = match takes {
            Duration::ZERO => String::new(),
            _ => format!("sleep {:.3}; ", takes.as_secs_f64()),
        };
        let script = format!("echo out {id}; {pause}echo err {id} >&2; exit {code}");
        Self {
            output: Output::Greeting,
            takes,
            ..Self::shell(id, job, script, Ending::Code(code))
        }
    }

    /// Sleeps until it is ended from outside, or for an hour if loadgen is not there to do it.
    pub fn sleeping(id: String, job: Job, ending: Ending) -> Self {
        Self::shell(id, job, "exec sleep 3600", ending)
    }

    pub fn hungry(id: String, job: Job) -> Self {
        let script = "exec dd if=/dev/zero of=/dev/null bs=20M count=1";
        Self::shell(id, job, script, Ending::OutOfMemory)
            .with("limits", json!({ "memory": OOM_LIMIT_BYTES }))
    }

    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.fields.insert(field.into(), value.into());
        self
    }

    pub fn command(&self) -> Vec<&str> {
        match &self.script {
            Some(script) => vec!["/bin/sh", "-c", script],
            None => vec!["/bin/true"],
        }
    }

    pub fn check(&self, status: &Status) -> Result<()> {
        self.check_ending(status)?;
        self.check_output(status)
    }

    pub fn check_ending(&self, status: &Status) -> Result<()> {
        ensure!(status.id == self.id, "got the status of {:?}", status.id);
        let seen = (status.outcome(), status.exit_code, status.signal);
        let right = match self.ending {
            Ending::Code(code) => seen == ("exited", Some(code), None),
            Ending::Signal(signal) => seen == ("signaled", None, Some(signal)),
            Ending::Killed => matches!(seen, ("signaled" | "stopped", None, Some(libc::SIGKILL))),
            Ending::OutOfMemory => seen.0 == "out_of_memory",
            Ending::Outcome(outcome) => seen.0 == outcome,
        };
        let expected = self.ending;
        ensure!(
            right && status.is_finished(),
            "expected {expected:?}, but it is {status}"
        );
        if expected == Ending::OutOfMemory {
            let oom = status.oom.as_ref().context("it has no OOM report")?;
            let whole = oom.peak_bytes.is_some() && !oom.memory_stat.is_empty();
            ensure!(
                whole && oom.limit_bytes == Some(OOM_LIMIT_BYTES),
                "its OOM report lacks the limit, the peak or memory.stat: {oom:?}"
            );
        }
        Ok(())
    }

    pub fn check_output(&self, status: &Status) -> Result<()> {
        let (stdout, stderr) = (status.stdout_path.as_deref(), status.stderr_path.as_deref());
        match self.output {
            Output::Unchecked => return Ok(()),
            Output::Greeting => {
                holds(stdout, &format!("out {}\n", self.id))?;
                holds(stderr, &format!("err {}\n", self.id))?;
            }
            Output::Line => {
                let line = format!("{}\n", self.id);
                match &status.stdout {
                    Some(printed) => is_expected(printed.text.as_bytes(), &line)?,
                    None => holds(stdout, &line)?,
                }
            }
            Output::Bytes(expected) => {
                let kept = fs::metadata(stdout.context("it has no log")?)?.len();
                ensure!(kept == expected, "{kept} of {expected} bytes were kept");
            }
        }
        ensure!(status.output_complete, "its output is marked incomplete");
        Ok(())
    }
}

fn holds(log: Option<&Path>, expected: &str) -> Result<()> {
    let log = log.context("it has no log")?;
    let mut start = [0; LOG_START_BYTES];
    let length =
        read_start(log, &mut start).with_context(|| format!("cannot read {}", log.display()))?;
    is_expected(&start[..length], expected)
}

/// Takes three system calls, and where it may, spares the disk an update of the access time.
fn read_start(file: &Path, buffer: &mut [u8]) -> rustix::io::Result<usize> {
    let open = |flags| rustix::fs::open(file, flags | OFlags::CLOEXEC, Mode::empty());
    let opened = match open(OFlags::NOATIME) {
        Err(Errno::PERM) => open(OFlags::RDONLY),
        other => other,
    };
    rustix::io::read(opened?, buffer)
}

fn is_expected(output: &[u8], expected: &str) -> Result<()> {
    if output != expected.as_bytes() {
        let start = String::from_utf8_lossy(&output[..output.len().min(LOG_START_BYTES)]);
        bail!("expected the output {expected:?}, but it is {start:?}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(change: Value) -> Status {
        let mut status = json!({"id": "a", "state": "finished", "outcome": "exited",
            "exit_code": 7, "output_complete": true});
        let fields = status.as_object_mut().unwrap();
        fields.extend(change.as_object().unwrap().clone());
        serde_json::from_value(status).unwrap()
    }

    fn echo() -> Task {
        let work = Work::Echo(Duration::ZERO);
        Task::working("a".into(), Job::usual(Root::Host), work, 7)
    }

    #[test]
    fn any_wrong_part_of_an_ending_is_caught() {
        echo().check_ending(&status(json!({}))).unwrap();
        for wrong in [
            json!({"id": "b"}),
            json!({"state": "destroying"}),
            json!({"outcome": "lost"}),
            json!({"exit_code": 0}),
            json!({"signal": 9}),
        ] {
            assert!(
                echo().check_ending(&status(wrong.clone())).is_err(),
                "{wrong}"
            );
        }
    }

    #[test]
    fn short_output_is_caught() {
        let dir = tempfile::tempdir().unwrap();
        let (out, err) = (dir.path().join("out"), dir.path().join("err"));
        let status = status(json!({"stdout_path": out, "stderr_path": err}));
        fs::write(&out, "out a\n").unwrap();
        fs::write(&err, "err a").unwrap();
        assert!(echo().check(&status).is_err());
        fs::write(&err, "err a\n").unwrap();
        echo().check(&status).unwrap();
    }

    #[test]
    fn a_working_job_must_print_its_own_line_and_no_more() {
        let task = Task::working("a".into(), Job::usual(Root::Image), Work::Creates, 7);
        let printed = |text| status(json!({"exit_code": 0, "stdout": {"text": text}}));
        task.check(&printed("a\n")).unwrap();
        for wrong in ["", "b\n", "a\na\n"] {
            assert!(task.check(&printed(wrong)).is_err(), "{wrong}");
        }
    }

    #[test]
    fn an_oom_kill_needs_its_report() {
        let task = Task::hungry("a".into(), Job::usual(Root::Host));
        let with = |oom| status(json!({"outcome": "out_of_memory", "oom": oom}));
        let whole = json!({"limit_bytes": 15 << 20, "peak_bytes": 1, "memory_stat": {"rss": 1}});
        task.check(&with(whole)).unwrap();
        assert!(task.check(&with(json!({"limit_bytes": 15 << 20}))).is_err());
    }
}
