//! Sizes, lengths of time, shares of a processor and counts of processes, as people write them.

use std::{fmt, str::FromStr, time::Duration};

use serde::{Serialize, Serializer};

use super::{ValueError, text_form::deserialize_from_text};

/// A number of bytes. Every unit is binary: `64m`, `64MB` and `64 MiB` are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Size(pub u64);

/// Splits a plain decimal number from the unit that follows it.
fn number_and_unit(text: &str) -> (&str, &str) {
    let text = text.trim();
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.');
    let (number, unit) = text.split_at(end.unwrap_or(text.len()));
    (number, unit.trim_start())
}

impl FromStr for Size {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let invalid = || ValueError::Size(text.into());
        let (number, unit) = number_and_unit(text);
        let shift = match unit.to_ascii_lowercase().as_str() {
            "" | "b" => 0,
            "k" | "kb" | "ki" | "kib" => 10,
            "m" | "mb" | "mi" | "mib" => 20,
            "g" | "gb" | "gi" | "gib" => 30,
            "t" | "tb" | "ti" | "tib" => 40,
            _ => return Err(invalid()),
        };
        let bytes = match (number.parse::<u64>(), number.parse::<f64>()) {
            (Ok(whole), _) => u128::from(whole) << shift,
            (_, Ok(real)) if shift > 0 || real.fract() == 0.0 => {
                (real * (1u64 << shift) as f64) as u128
            }
            _ => return Err(invalid()),
        };
        if bytes > i64::MAX as u128 {
            return Err(ValueError::TooLarge(text.into()));
        }
        Ok(Self(bytes as u64))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
        let exact = |(shift, _): &(u32, _)| self.0 != 0 && self.0.trailing_zeros() >= *shift;
        let (shift, unit) = units.into_iter().find(exact).unwrap_or((0, "B"));
        write!(f, "{} {unit}", self.0 >> shift)
    }
}

/// A length of time: seconds, or `250ms`, `30s`, `1m30s`. In JSON it is written as seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

impl Span {
    /// Ten years, which no sum with a clock reading overflows.
    pub const MAX: Duration = Duration::from_secs(3650 * 24 * 3600);
}

impl FromStr for Span {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let duration = match number_and_unit(text) {
            (number, "") => number
                .parse()
                .ok()
                .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
            // In lower case `5M` is five minutes, not humantime's five months.
            _ => humantime::parse_duration(&text.trim().to_lowercase()).ok(),
        };
        match duration {
            // Whole microseconds are the same after being stored as seconds in floating point.
            Some(duration) if duration <= Self::MAX => {
                let micros = (duration.as_nanos() as u64 + 500) / 1000;
                Ok(Self(Duration::from_micros(micros)))
            }
            Some(_) => Err(ValueError::TooLong(text.into())),
            None => Err(ValueError::Span(text.into())),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.serialize_f64(self.0.as_secs_f64())
    }
}

/// A share of processor time: `0.5` or `500m` is half a core.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cpus {
    /// Microseconds of processor time in each [`Cpus::PERIOD_US`].
    pub quota_us: u64,
}

impl Cpus {
    pub const PERIOD_US: u64 = 100_000;

    pub fn cores(self) -> f64 {
        self.quota_us as f64 / Self::PERIOD_US as f64
    }
}

impl FromStr for Cpus {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let cores = match number_and_unit(text) {
            (number, "") => number.parse::<f64>().ok(),
            (number, "m") => number.parse::<f64>().ok().map(|milli| milli / 1000.0),
            _ => None,
        };
        // The kernel's smallest quota is one millisecond.
        match cores.filter(|cores| (0.01..=100_000.0).contains(cores)) {
            Some(cores) => Ok(Self {
                quota_us: (cores * Self::PERIOD_US as f64).round() as u64,
            }),
            None => Err(ValueError::Cpus(text.into())),
        }
    }
}

impl Serialize for Cpus {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.serialize_f64(self.cores())
    }
}

/// A limit on processes and threads. As in Docker, -1 is none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Pids(pub u64);

impl Pids {
    /// The kernel's ceiling on `pid_max`. As a number, every release of the engine takes it.
    pub const UNLIMITED: Self = Self(4 << 20);
}

impl FromStr for Pids {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        match text.trim() {
            "-1" | "unlimited" => Ok(Self::UNLIMITED),
            number => (number.parse().map(Self)).map_err(|_| ValueError::Pids(text.into())),
        }
    }
}

deserialize_from_text!(Pids, "a number of processes, or -1");
deserialize_from_text!(Size, "bytes, or a size such as \"64m\"");
deserialize_from_text!(Span, "seconds, or a time such as \"1m30s\"");
deserialize_from_text!(Cpus, "a number of CPUs such as 0.5");
