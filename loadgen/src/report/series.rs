//! The rounds of one case taken together, and the tables that the text and the page both show.

use std::collections::{BTreeMap, BTreeSet};

use super::{Latency, Results, Sample, Trial};

/// Rows of cells, of which the first row is the heading.
pub type Table = Vec<Vec<String>>;

const LATENCY_COLUMNS: [(&str, f64); 5] = [
    ("p50", 50.),
    ("p90", 90.),
    ("p99", 99.),
    ("p99.9", 99.9),
    ("max", 100.),
];

/// Picks one quantity out of a sample.
pub type Level = fn(&Sample) -> f64;

pub const LEVELS: [(&str, Level); 3] = [
    ("launcher memory, KiB", |it| it.memory_kib as f64),
    ("launcher descriptors", |it| it.descriptors as f64),
    ("memory cgroups, live and dying", |it| {
        it.memory_cgroups as f64
    }),
];

pub struct Series<'a> {
    pub name: String,
    /// Never empty.
    pub trials: Vec<&'a Trial>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl Spread {
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.filter(|value| value.is_finite()).collect();
        values.sort_by(f64::total_cmp);
        let (low, high) = (*values.first()?, *values.last()?);
        let median = values[values.len() / 2].midpoint(values[(values.len() - 1) / 2]);
        Some(Self { low, median, high })
    }

    pub fn range(self) -> String {
        match self.low == self.high {
            true => String::new(),
            false => format!("{} to {}", number(self.low), number(self.high)),
        }
    }
}

/// With about three significant digits.
pub fn number(value: f64) -> String {
    match value.abs() {
        size if size >= 100.0 || value.fract() == 0.0 => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        1.0.. => format!("{value:.2}"),
        _ => format!("{value:.3}"),
    }
}

fn median(spread: Option<Spread>) -> String {
    spread.map(|it| number(it.median)).unwrap_or_default()
}

pub fn row<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(String::from).into()
}

/// In the order in which the cases ran.
pub fn of(results: &Results) -> Vec<Series<'_>> {
    let mut all: Vec<Series> = Vec::new();
    for trial in &results.trials {
        let name = format!("{} {}", trial.scenario, trial.case);
        match all.iter_mut().find(|series| series.name == name) {
            Some(series) => series.trials.push(trial),
            None => all.push(Series {
                name,
                trials: vec![trial],
            }),
        }
    }
    all
}

impl Series<'_> {
    pub fn first(&self) -> &Trial {
        self.trials[0]
    }

    pub fn figure(&self, name: &str) -> Option<Spread> {
        Spread::of(
            self.trials
                .iter()
                .filter_map(|it| it.figures.get(name).copied()),
        )
    }

    pub fn figure_names(&self) -> BTreeSet<&str> {
        let names = self.trials.iter().flat_map(|it| it.figures.keys());
        names.map(String::as_str).collect()
    }

    pub fn latency(&self, stage: &str, pick: impl Fn(&Latency) -> f64) -> Option<Spread> {
        let all = self.trials.iter().flat_map(|it| &it.latencies);
        Spread::of(all.filter(|it| it.stage == stage).map(pick))
    }

    pub fn tables(&self) -> Vec<Table> {
        let mut tables = vec![
            self.figures(),
            self.latencies(),
            self.levels(),
            self.counts(),
        ];
        tables.retain(|table| table.len() > 1);
        tables
    }

    fn figures(&self) -> Table {
        let mut table = vec![row(["figure", "median", "spread"])];
        for name in self.figure_names() {
            let spread = self.figure(name);
            let range = spread.map(Spread::range).unwrap_or_default();
            table.push(vec![name.into(), median(spread), range]);
        }
        table
    }

    fn latencies(&self) -> Table {
        let mut table = vec![row(["latency, ms", "mean"])];
        table[0].extend(LATENCY_COLUMNS.map(|(name, _)| name.to_owned()));
        for Latency { stage, .. } in &self.first().latencies {
            let mut cells = vec![stage.clone(), median(self.latency(stage, |it| it.mean_ms))];
            cells
                .extend(LATENCY_COLUMNS.map(|(_, at)| median(self.latency(stage, |it| it.at(at)))));
            table.push(cells);
        }
        table
    }

    /// The median level in some tenths of the run, to show whether it levels off.
    fn levels(&self) -> Table {
        const TENTHS: [usize; 4] = [0, 4, 8, 9];
        let mut table = vec![row(["level in tenth", "1", "5", "9", "10"])];
        for (name, level) in LEVELS {
            let in_tenth = |tenth: usize| {
                let timelines = self.trials.iter().map(|it| &it.timeline);
                let samples = timelines.filter(|all| all.len() >= 20).flat_map(|all| {
                    let end = all[all.len() - 1].seconds * (1.0 + 1e-9);
                    all.iter()
                        .filter(move |it| (it.seconds / end * 10.0) as usize == tenth)
                });
                Spread::of(samples.map(level))
            };
            let levels = TENTHS.map(in_tenth);
            if levels.iter().flatten().any(|it| it.median != 0.0) {
                table.push(
                    [name.to_owned()]
                        .into_iter()
                        .chain(levels.map(median))
                        .collect(),
                );
            }
        }
        table
    }

    fn counts(&self) -> Table {
        let mut sums = BTreeMap::<&str, u64>::new();
        for (name, count) in self.trials.iter().flat_map(|it| &it.counts) {
            let sum = sums.entry(name).or_default();
            *sum = sum.saturating_add(*count);
        }
        let rows = sums
            .into_iter()
            .map(|(name, sum)| vec![name.into(), sum.to_string()]);
        [row(["event", "count"])].into_iter().chain(rows).collect()
    }

    /// The rate as a multiple of crun's under the same load, on the same job or else on any.
    pub fn against_crun(&self, all: &[Series]) -> Option<f64> {
        let own = self.first();
        let peers = all.iter().filter(|peer| {
            let peer = peer.first();
            let same_load = (peer.concurrency, peer.rate) == (own.concurrency, own.rate);
            same_load && peer.scenario == own.scenario && peer.via.ends_with("crun")
        });
        let crun =
            peers.min_by_key(|peer| (peer.first().job != own.job, peer.first().case.len()))?;
        Some(self.figure(Trial::RATE)?.median / crun.figure(Trial::RATE)?.median)
    }
}

/// A row for each case that has a rate.
pub fn side_by_side(all: &[Series]) -> Table {
    let mut table = vec![row([
        "case",
        "launches/s",
        "spread",
        "x crun",
        "CPU ms",
        "to running p50",
        "p99",
        "total p50",
        "p99",
    ])];
    for series in all {
        let Some(rate) = series.figure(Trial::RATE) else {
            continue;
        };
        let latency = |stage, at| median(series.latency(stage, |it| it.at(at)));
        table.push(vec![
            series.name.clone(),
            number(rate.median),
            rate.range(),
            series.against_crun(all).map(number).unwrap_or_default(),
            median(series.figure("cpu_ms_per_launch")),
            latency("to_running", 50.0),
            latency("to_running", 99.0),
            latency("total", 50.0),
            latency("total", 99.0),
        ]);
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_an_even_count_lies_between_its_middles() {
        let spread = Spread::of([9.0, 1.0, f64::NAN, 4.0, 2.0].into_iter()).unwrap();
        assert_eq!((spread.low, spread.median, spread.high), (1.0, 3.0, 9.0));
        assert_eq!(Spread::of([].into_iter()), None);
    }
}
