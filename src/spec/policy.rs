//! What the server does about a container beyond running it once: restarts and health checks.

use std::{fmt, str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Span, Spec, SpecError, ValueError, text_form::serde_as_text};

/// When a container that has ended by itself is started again.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Restart {
    #[default]
    No,
    Always,
    UnlessStopped,
    /// At most so many times. Zero means without limit.
    OnFailure(u32),
}

impl Restart {
    /// Whether an end with `exit_code` is followed by a start, after so many `restarts`.
    pub fn applies(self, exit_code: i32, restarts: u32) -> bool {
        match self {
            Self::No => false,
            Self::Always | Self::UnlessStopped => true,
            Self::OnFailure(most) => exit_code != 0 && (most == 0 || restarts < most),
        }
    }
}

impl FromStr for Restart {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        match text.trim() {
            "no" => Ok(Self::No),
            "always" => Ok(Self::Always),
            "unless-stopped" => Ok(Self::UnlessStopped),
            "on-failure" => Ok(Self::OnFailure(0)),
            other => other
                .strip_prefix("on-failure:")
                .and_then(|most| most.parse().ok())
                .map(Self::OnFailure)
                .ok_or_else(|| ValueError::Restart(text.into())),
        }
    }
}

impl fmt::Display for Restart {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::No => f.write_str("no"),
            Self::Always => f.write_str("always"),
            Self::UnlessStopped => f.write_str("unless-stopped"),
            Self::OnFailure(0) => f.write_str("on-failure"),
            Self::OnFailure(most) => write!(f, "on-failure:{most}"),
        }
    }
}

serde_as_text!(Restart, "no, always, unless-stopped or on-failure[:N]");

/// A command that is run in a container again and again. Each run is a **probe**.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HealthCheck {
    pub command: Vec<String>,
    /// From the end of one probe to the start of the next.
    pub interval: Span,
    pub timeout: Span,
    /// So many failures in a row make the container unhealthy.
    pub retries: u32,
    /// Until the first success, failures do not count for this long after the start.
    pub start_period: Span,
    /// The interval during the start period.
    pub start_interval: Span,
}

impl HealthCheck {
    /// No interval or timeout may be shorter.
    pub const SHORTEST: Duration = Duration::from_millis(1);
}

impl Default for HealthCheck {
    fn default() -> Self {
        let seconds = |count| Span(Duration::from_secs(count));
        Self {
            command: Vec::new(),
            interval: seconds(30),
            timeout: seconds(30),
            retries: 3,
            start_period: seconds(0),
            start_interval: seconds(5),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HealthState {
    #[default]
    Starting,
    Healthy,
    Unhealthy,
}

impl fmt::Display for HealthState {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// What the probes of a running container have found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Health {
    pub state: HealthState,
    /// How many of the latest probes have failed in a row.
    pub failures: u32,
    /// The start of what the latest probe printed.
    pub output: String,
}

impl Spec {
    /// Whether the server has to look after the container, beyond launching it.
    pub fn has_policy(&self) -> bool {
        self.restart != Restart::No || self.health.is_some()
    }

    /// For the ways in that run a container once.
    pub fn require_no_policy(&self) -> Result<(), SpecError> {
        let field = match self.health {
            Some(_) => "health",
            None if self.restart != Restart::No => "restart",
            None => return Ok(()),
        };
        let reason = "only a container of `sortie launch` or /v1/containers can have it";
        Err(SpecError::at(field, reason))
    }
}
