//! Keeps the raw times of every launch, and makes histograms of them once the clock has stopped.

use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use hdrhistogram::{
    Histogram,
    serialization::{
        V2DeflateSerializer,
        interval_log::{IntervalLogWriterBuilder, Tag},
    },
};

use crate::{report::Latency, status::Status};

/// `total` is from when a launch was due until its result, and `to_running` until its command ran.
/// The others are the consecutive parts of `total`.
pub const STAGES: [&str; 10] = [
    "total",
    "to_running",
    "request",
    "queued",
    "provisioning",
    "isolating",
    "starting",
    "running",
    "destroying",
    "reply",
];
pub const WHOLE_STAGES: usize = 2;
const PERCENTILES: [f64; 10] = [0., 25., 50., 75., 90., 95., 99., 99.9, 99.99, 100.];
const UNKNOWN: u32 = u32::MAX;

struct Launch {
    /// Since the recorder's start.
    done: Duration,
    micros: [u32; STAGES.len()],
}

pub struct Recorder {
    start: Instant,
    start_time: SystemTime,
    launches: Vec<Launch>,
}

impl Recorder {
    pub fn start() -> Self {
        Self {
            start: Instant::now(),
            start_time: SystemTime::now(),
            launches: Vec::new(),
        }
    }

    pub fn count(&self) -> u64 {
        self.launches.len() as u64
    }

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn record(&mut self, due: Instant, status: &Status) {
        let (total, now) = (due.elapsed(), SystemTime::now());
        let times = &status.times;
        let [
            queued,
            provisioning,
            isolating,
            starting,
            running,
            destroying,
            finished,
        ] = [
            times.queued,
            times.provisioning,
            times.isolating,
            times.starting,
            times.running,
            times.destroying,
            times.finished,
        ]
        .map(|moment| moment.map(|moment| moment.0));
        let (due, now) = (Some(now - total), Some(now));
        let spans = [
            (due, now),
            (due, running),
            (due, queued),
            (queued, provisioning),
            (provisioning, isolating),
            (isolating, starting),
            (starting, running),
            (running, destroying),
            (destroying, finished),
            (finished, now),
        ];
        let micros = spans.map(|(from, to)| {
            from.zip(to).map_or(UNKNOWN, |(from, to)| {
                let span = to.duration_since(from).unwrap_or_default();
                span.as_micros().min((UNKNOWN - 1).into()) as u32
            })
        });
        let done = self.elapsed();
        self.launches.push(Launch { done, micros });
    }

    /// One for each stage that the launcher told about.
    pub fn latencies(&self) -> Vec<Latency> {
        let summarize = |(stage, histogram): (&str, Histogram<u64>)| Latency {
            stage: stage.into(),
            count: histogram.len(),
            mean_ms: histogram.mean() / 1e3,
            percentiles_ms: PERCENTILES
                .map(|at| (at, histogram.value_at_percentile(at) as f64 / 1e3))
                .into(),
        };
        histograms(&self.launches).map(summarize).collect()
    }

    /// Launches a second in each tenth of the launches.
    pub fn tenths(&self) -> Vec<f64> {
        let size = self.launches.len() / 10;
        if size == 0 {
            return Vec::new();
        }
        let mut from = Duration::ZERO;
        let rates = self.launches.chunks_exact(size).take(10).map(|tenth| {
            let to = tenth[size - 1].done;
            size as f64 / (to - std::mem::replace(&mut from, to)).as_secs_f64()
        });
        rates.collect()
    }

    /// An HdrHistogram interval log: a histogram of microseconds for each second and stage.
    pub fn interval_log(&self) -> Result<Vec<u8>> {
        let (mut log, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
        let mut writer = IntervalLogWriterBuilder::new()
            .add_comment("Values are microseconds, interval maxima milliseconds.")
            .with_start_time(self.start_time)
            .with_base_time(self.start_time)
            .with_max_value_divisor(1e3)
            .begin_log_with(&mut log, &mut serializer)?;
        for launches in self
            .launches
            .chunk_by(|a, b| a.done.as_secs() == b.done.as_secs())
        {
            let second = Duration::from_secs(launches[0].done.as_secs());
            for (stage, histogram) in histograms(launches) {
                writer.write_histogram(
                    &histogram,
                    second,
                    Duration::from_secs(1),
                    Tag::new(stage),
                )?;
            }
        }
        Ok(log)
    }
}

fn histograms(launches: &[Launch]) -> impl Iterator<Item = (&'static str, Histogram<u64>)> {
    STAGES.into_iter().enumerate().filter_map(|(index, stage)| {
        let mut histogram = Histogram::new_with_max(UNKNOWN.into(), 3).ok()?;
        let values = launches.iter().map(|launch| launch.micros[index]);
        for micros in values.filter(|micros| *micros != UNKNOWN) {
            histogram.saturating_record(micros.into());
        }
        (!histogram.is_empty()).then_some((stage, histogram))
    })
}

#[cfg(test)]
mod tests {
    use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};

    use super::*;

    fn recorded() -> Recorder {
        let status = r#"{"times": {"starting": "2026-01-05T10:00:00.000100Z",
            "running": "2026-01-05T10:00:00.001600Z"}}"#;
        let mut recorder = Recorder::start();
        let due = Instant::now() - Duration::from_secs(1);
        recorder.record(due, &serde_json::from_str(status).unwrap());
        recorder
    }

    #[test]
    fn a_stage_lasts_until_the_next_state_and_the_total_counts_from_when_it_was_due() {
        let latencies = recorded().latencies();
        let median = |stage| {
            latencies
                .iter()
                .find(|it| it.stage == stage)
                .map(|it| it.at(50.0))
        };
        assert_eq!(median("starting"), Some(1.5));
        assert_eq!(median("destroying"), None);
        assert!(median("total") >= Some(1000.0));
    }

    #[test]
    fn the_interval_log_can_be_read_back() {
        let log = recorded().interval_log().unwrap();
        let tags: Vec<_> = IntervalLogIterator::new(&log)
            .filter_map(|entry| match entry.unwrap() {
                LogEntry::Interval(interval) => Some(interval.tag()?.as_str().to_owned()),
                _ => None,
            })
            .collect();
        assert_eq!(tags, ["total", "to_running", "starting"]);
    }
}
