//! What an operator can set about the front, by flag or in the server's file.

use std::{
    num::{NonZeroU16, NonZeroUsize},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::spec::{Size, Span};

const MIN_EVENT_BYTES: u64 = 64 << 10;

/// What is unset is left out of the serialized form, so that flags can be laid over a file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
#[command(next_help_heading = "Server")]
pub struct Config {
    /// How many engines take launches; more start when these are nearly full [default: one per
    /// core]
    #[arg(long, value_name = "N")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub engines: Option<NonZeroU16>,

    /// Let this group use the socket too, which gives it all the rights of the server's user
    #[arg(long, value_name = "NAME|GID")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub socket_group: Option<String>,

    /// Give the containers of Docker's API the defaults of sortie's own, in which sudo does not work
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub strict_docker: bool,

    /// How many launches may wait for an engine before more are refused [default: 4096]
    #[arg(long, value_name = "N")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_queued: Option<u32>,

    /// Refuse launches while this many containers are live [default: no limit]
    #[arg(long, value_name = "N")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_containers: Option<NonZeroUsize>,

    /// Remove a finished container this long after its end [default: 7d]
    #[arg(long, value_name = "TIME")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retain_age: Option<Span>,

    /// Keep at most this many finished containers [default: 100000]
    #[arg(long, value_name = "N")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retain_count: Option<usize>,

    /// Keep at most this much of their logs and sandboxes [default: no limit]
    #[arg(long, value_name = "SIZE")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retain_bytes: Option<Size>,

    /// How much of the event stream can be replayed; at least 64k [default: 128m]
    #[arg(long, value_name = "SIZE")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub event_bytes: Option<Size>,
}

impl Config {
    pub fn engines(&self) -> usize {
        let cores = || std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        self.engines.map_or_else(cores, |count| count.get().into())
    }

    /// A waiting launch is a connection, and some must be left for a stop.
    pub fn max_queued(&self, descriptors: usize) -> usize {
        (self.max_queued.unwrap_or(4096) as usize).min(descriptors / 2)
    }

    pub fn retain_age(&self) -> Duration {
        (self.retain_age).map_or(Duration::from_secs(7 * 24 * 3600), |span| span.0)
    }

    pub fn retain_count(&self) -> usize {
        self.retain_count.unwrap_or(100_000)
    }

    pub fn event_bytes(&self) -> u64 {
        (self.event_bytes).map_or(128 << 20, |size| size.0.max(MIN_EVENT_BYTES))
    }
}
