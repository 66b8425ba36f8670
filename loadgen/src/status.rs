//! The part of sortie's status that loadgen checks. Other fields are skipped unread.

use std::{
    collections::BTreeMap, fmt, os::unix::process::ExitStatusExt, path::PathBuf,
    process::ExitStatus, time::SystemTime,
};

use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Status {
    pub id: String,
    pub state: String,
    pub outcome: Option<String>,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub pid: Option<i32>,
    pub error: Option<Value>,
    pub blocked_on: Option<Value>,
    pub oom: Option<Oom>,
    pub stdout_path: Option<PathBuf>,
    pub stderr_path: Option<PathBuf>,
    /// In the answer to a call, and where a launcher hands loadgen the output itself.
    pub stdout: Option<Text>,
    pub output_complete: bool,
    pub addresses: Vec<String>,
    pub times: Times,
}

#[derive(Debug, Deserialize)]
pub struct Text {
    pub text: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Oom {
    pub limit_bytes: Option<u64>,
    pub peak_bytes: Option<u64>,
    pub memory_stat: BTreeMap<String, u64>,
}

/// When each state was entered.
#[derive(Debug, Default, Deserialize)]
pub struct Times {
    pub queued: Option<Moment>,
    pub provisioning: Option<Moment>,
    pub isolating: Option<Moment>,
    pub starting: Option<Moment>,
    pub running: Option<Moment>,
    pub destroying: Option<Moment>,
    pub finished: Option<Moment>,
}

#[derive(Clone, Copy, Debug)]
pub struct Moment(pub SystemTime);

impl<'de> Deserialize<'de> for Moment {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let time = humantime::parse_rfc3339(<&str>::deserialize(deserializer)?);
        time.map(Self).map_err(D::Error::custom)
    }
}

impl Status {
    /// The status of a launcher that tells nothing but how its process ended.
    pub fn of_process(id: &str, exit: ExitStatus) -> Self {
        let outcome = exit.code().map_or("signaled", |_| "exited");
        Self {
            id: id.into(),
            state: "finished".into(),
            outcome: Some(outcome.into()),
            exit_code: exit.code(),
            signal: exit.signal(),
            output_complete: true,
            ..Self::default()
        }
    }

    pub fn with_stdout(self, printed: &[u8]) -> Self {
        let text = String::from_utf8_lossy(printed).into();
        Self {
            stdout: Some(Text { text }),
            ..self
        }
    }

    pub fn is_finished(&self) -> bool {
        self.state == "finished"
    }

    pub fn outcome(&self) -> &str {
        self.outcome.as_deref().unwrap_or("none")
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, outcome {}", self.state, self.outcome())?;
        for (name, number) in [("code", self.exit_code), ("signal", self.signal)] {
            number.map_or(Ok(()), |number| write!(f, ", {name} {number}"))?;
        }
        for (name, value) in [("error", &self.error), ("blocked on", &self.blocked_on)] {
            value.iter().try_for_each(|it| write!(f, ", {name} {it}"))?;
        }
        Ok(())
    }
}
