//! Results for a terminal.

use std::fmt::Write;

use anyhow::{Result, ensure};

use super::{
    Host, Results, Trial,
    series::{self, Series, Spread, Table, number, row},
};

/// Keeps what a launcher or a file said from steering the terminal.
fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn render(table: &Table, indent: &str) -> String {
    let width = |column: usize| table.iter().map(|row| row[column].chars().count()).max();
    let mut text = String::new();
    for row in table {
        let mut line = String::from(indent);
        for (column, cell) in row.iter().enumerate() {
            let (cell, width) = (plain(cell), width(column).unwrap_or(0));
            let _ = match column {
                0 => write!(line, "{cell:width$}"),
                _ => write!(line, "  {cell:>width$}"),
            };
        }
        text += line.trim_end();
        text.push('\n');
    }
    text
}

pub(super) fn describe(host: &Host) -> String {
    format!(
        "Linux {}, {} x {}, {} MiB, cgroup {}, records on {}",
        host.kernel,
        host.cpus,
        host.cpu,
        host.memory_mib,
        host.cgroup_mode,
        host.scratch_file_system
    )
}

/// Each problem with its trial, followed by what the launcher logged there.
pub(super) fn problems(results: &Results) -> Vec<String> {
    let mut lines = Vec::new();
    for trial in results.trials.iter().filter(|it| !it.problems.is_empty()) {
        lines.push(format!(
            "{} {}, round {}:",
            trial.scenario, trial.case, trial.round
        ));
        lines.extend(trial.problems.iter().map(|problem| format!("  {problem}")));
        lines.extend(trial.log.iter().map(|line| format!("  log: {line}")));
    }
    lines
}

pub(super) fn verdict(results: &Results) -> String {
    let problems: usize = results.trials.iter().map(|it| it.problems.len()).sum();
    let launches = results
        .trials
        .iter()
        .fold(0, |sum, it| it.launches.saturating_add(sum));
    match problems {
        0 => format!("{launches} launches: every result right, no leak found"),
        1 => format!("{launches} launches: 1 problem"),
        _ => format!("{launches} launches: {problems} problems"),
    }
}

pub fn progress_line(trial: &Trial, rounds: u32) -> String {
    let Trial {
        round,
        case,
        launches,
        seconds,
        ..
    } = trial;
    let trouble = if trial.problems.is_empty() {
        ""
    } else {
        ", with problems"
    };
    plain(&format!(
        "round {round}/{rounds}: {case}: {launches} launches in {seconds:.2} s{trouble}"
    ))
}

pub fn summary(results: &Results) -> String {
    let mut text = plain(&describe(&results.host)) + "\n";
    for (name, version) in &results.versions {
        text += &(plain(&format!("{name}: {version}")) + "\n");
    }
    let all = series::of(results);
    for series in &all {
        text += &format!("\n{}\n", plain(&series.name));
        let tables: Vec<_> = series.tables().iter().map(|it| render(it, "  ")).collect();
        text += &tables.join("\n");
    }
    let side_by_side = series::side_by_side(&all);
    if side_by_side.len() > 2 {
        text += &format!("\n{}", render(&side_by_side, ""));
    }
    text.push('\n');
    for line in problems(results) {
        text += &(plain(&line) + "\n");
    }
    text + &verdict(results) + "\n"
}

pub fn diff(before: &Results, after: &Results) -> Result<String> {
    let (olds, mut text) = (series::of(before), String::new());
    for new in series::of(after) {
        if let Some(old) = olds.iter().find(|old| old.name == new.name) {
            text += &format!(
                "{}\n{}\n",
                plain(&new.name),
                render(&changes(old, &new), "  ")
            );
        }
    }
    ensure!(!text.is_empty(), "the two runs have no case in common");
    if before.host != after.host {
        let (before, after) = (
            plain(&describe(&before.host)),
            plain(&describe(&after.host)),
        );
        text += &format!("The hosts differ.\n  before: {before}\n  after: {after}\n");
    }
    Ok(text + &format!("before: {}\nafter: {}\n", verdict(before), verdict(after)))
}

fn changes(old: &Series, new: &Series) -> Table {
    let mut table = vec![row(["figure", "before", "after", "change", ""])];
    let repeated = old.trials.len() > 1 && new.trials.len() > 1;
    let mut add = |name: String, old: Option<Spread>, new: Option<Spread>| {
        let (Some(old), Some(new)) = (old, new) else {
            return;
        };
        let change = match (new.median - old.median) / old.median.abs() * 100.0 {
            percent if percent.is_finite() => format!("{percent:+.1}%"),
            _ => String::new(),
        };
        let overlap = repeated && old.low <= new.high && new.low <= old.high;
        let remark = if overlap { "within the spread" } else { "" };
        table.push(vec![
            name,
            number(old.median),
            number(new.median),
            change,
            remark.into(),
        ]);
    };
    for name in new.figure_names() {
        add(name.into(), old.figure(name), new.figure(name));
    }
    for stage in new.first().latencies.iter().map(|it| &it.stage) {
        for at in [50.0, 99.0] {
            let of = |series: &Series| series.latency(stage, |it| it.at(at));
            add(format!("{stage} p{at}, ms"), of(old), of(new));
        }
    }
    table
}
