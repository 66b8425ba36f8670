//! Moments on the wall clock, written as RFC 3339.

use std::{
    fmt,
    str::FromStr,
    time::{Duration, SystemTime},
};

use super::{ValueError, text_form::serde_as_text};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub SystemTime);

impl Timestamp {
    pub fn now() -> Self {
        Self::cut(SystemTime::now())
    }

    /// To microseconds, so that it is the same after being stored.
    fn cut(time: SystemTime) -> Self {
        let micros = Self(time).since(Self(SystemTime::UNIX_EPOCH));
        Self(SystemTime::UNIX_EPOCH + Duration::from_micros(micros.as_micros() as u64))
    }

    pub fn earlier_by(self, span: Duration) -> Self {
        Self(self.0.checked_sub(span).unwrap_or(SystemTime::UNIX_EPOCH))
    }

    /// Zero if `earlier` is not earlier.
    pub fn since(self, earlier: Self) -> Duration {
        self.0.duration_since(earlier.0).unwrap_or_default()
    }
}

/// humantime reads only UTC, so the offset is applied here.
fn parse(text: &str) -> Option<SystemTime> {
    // Sortie's own times need no copy.
    if let Ok(time) = humantime::parse_rfc3339(text) {
        return Some(time);
    }
    let text = text.trim().to_ascii_uppercase().replacen(' ', "T", 1);
    if text.ends_with('Z') {
        return humantime::parse_rfc3339(&text).ok();
    }
    let (local, offset) = text.split_at(text.rfind(['+', '-'])?);
    let local = humantime::parse_rfc3339(&format!("{local}Z")).ok()?;
    // `date +%z` and strftime write no colon.
    let (hours, minutes) = offset[1..].split_at_checked(2)?;
    let minutes = Some(minutes.strip_prefix(':').unwrap_or(minutes)).filter(|it| it.len() == 2)?;
    let (hours, minutes) = (hours.parse::<u64>().ok()?, minutes.parse::<u64>().ok()?);
    let shift = Duration::from_secs(hours * 3600 + minutes * 60);
    match offset.as_bytes()[0] {
        _ if hours > 23 || minutes > 59 => None,
        b'+' => local.checked_sub(shift),
        b'-' => local.checked_add(shift),
        _ => None,
    }
}

impl FromStr for Timestamp {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        const YEAR_10000: Duration = Duration::from_secs(253_402_300_800);
        let printable = SystemTime::UNIX_EPOCH..SystemTime::UNIX_EPOCH + YEAR_10000;
        let time = parse(text).filter(|time| printable.contains(time));
        time.map(Self::cut)
            .ok_or_else(|| ValueError::Timestamp(text.into()))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_rfc3339_micros(self.0).fmt(f)
    }
}

serde_as_text!(Timestamp, "an RFC 3339 time");
