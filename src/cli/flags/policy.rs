//! The flags for restarts and health checks.

use clap::Args;

use crate::spec::{HealthCheck, Restart, Span};

#[derive(Args)]
#[command(next_help_heading = "Restarts and health (launch and create only)")]
pub struct PolicyFlags {
    /// Start it again when it ends: no, always, unless-stopped or on-failure[:N]
    #[arg(long, value_name = "POLICY", default_value_t)]
    pub restart: Restart,
    /// A shell command that succeeds while the container is healthy
    #[arg(long, value_name = "COMMAND")]
    health_cmd: Option<String>,
    /// The pause between two checks [default: 30s]
    #[arg(long, value_name = "TIME", requires = "health_cmd")]
    health_interval: Option<Span>,
    /// A check that takes longer has failed [default: 30s]
    #[arg(long, value_name = "TIME", requires = "health_cmd")]
    health_timeout: Option<Span>,
    /// So many failures in a row make it unhealthy [default: 3]
    #[arg(long, value_name = "N", requires = "health_cmd")]
    health_retries: Option<u32>,
    /// Failures do not count for this long after the start [default: 0s]
    #[arg(long, value_name = "TIME", requires = "health_cmd")]
    health_start_period: Option<Span>,
    /// The pause between two checks during that period [default: 5s]
    #[arg(long, value_name = "TIME", requires = "health_cmd")]
    health_start_interval: Option<Span>,
}

impl PolicyFlags {
    pub fn into_health_check(self) -> Option<HealthCheck> {
        let defaults = HealthCheck::default();
        Some(HealthCheck {
            command: vec!["/bin/sh".into(), "-c".into(), self.health_cmd?],
            interval: self.health_interval.unwrap_or(defaults.interval),
            timeout: self.health_timeout.unwrap_or(defaults.timeout),
            retries: self.health_retries.unwrap_or(defaults.retries),
            start_period: self.health_start_period.unwrap_or(defaults.start_period),
            start_interval: self
                .health_start_interval
                .unwrap_or(defaults.start_interval),
        })
    }
}
