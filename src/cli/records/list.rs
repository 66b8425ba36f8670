//! `sortie ls`.

use std::{collections::HashMap, process::ExitCode};

use clap::Args;
use serde::de::{DeserializeOwned, value::StrDeserializer};

use crate::{
    cli::{Error, Global, Result, client::live, error::warn, print},
    engine,
    journal::{Directory, Lookup},
    service::Stored,
    spec::{Outcome, Signal, State, Status, Timestamp, cause},
};

const CELL_CHARS: usize = 40;

#[derive(Args)]
#[command(after_help = "\
Examples:
  sortie ls
  sortie ls --state running --label team=search
  sortie ls --outcome out_of_memory,timed_out --quiet
  sortie ls --json | jq -r '[.id, .usage.cpu_seconds] | @tsv'")]
pub struct Ls {
    /// Only those in one of these states
    #[arg(long, value_delimiter = ',', value_parser = named::<State>)]
    state: Vec<State>,
    /// Only those with one of these outcomes
    #[arg(long, value_delimiter = ',', value_parser = named::<Outcome>)]
    outcome: Vec<Outcome>,
    /// Only those with this label; repeatable
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    label: Vec<String>,
    /// Print only the ids
    #[arg(short, long)]
    quiet: bool,
    /// Accepted for Docker's sake: finished containers are always listed
    #[arg(short, long)]
    all: bool,
}

/// A variant by its name in JSON.
fn named<T: DeserializeOwned>(name: &str) -> std::result::Result<T, serde::de::value::Error> {
    T::deserialize(StrDeserializer::new(
        &name.trim().to_lowercase().replace('-', "_"),
    ))
}

impl Ls {
    pub fn run(self, global: &Global) -> Result<ExitCode> {
        let wanted = statuses(global, &self.state, &self.label)?.filter(|status| {
            self.outcome.is_empty() || status.outcome.is_some_and(|it| self.outcome.contains(&it))
        });
        if self.quiet {
            oldest_first(wanted, |status| status.id.clone()).try_for_each(print::line)?;
        } else if global.json {
            let json =
                |status: &Status| serde_json::to_string(&status.redacted()).unwrap_or_default();
            oldest_first(wanted, json).try_for_each(print::line)?;
        } else {
            let header = [
                "ID",
                "NAME",
                "STATE",
                "OUTCOME",
                "AGE",
                "IMAGE",
                "COMMAND",
                "LABELS",
                "BLOCKED ON",
            ];
            print::table(header, oldest_first(wanted, row))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Keeps only what will be shown of each, since there may be millions.
fn oldest_first<T>(
    statuses: impl Iterator<Item = Status>,
    show: impl Fn(&Status) -> T,
) -> impl Iterator<Item = T> {
    let keyed = |status: Status| (queued(&status), show(&status), status.id);
    let mut shown: Vec<_> = statuses.map(keyed).collect();
    shown.sort_unstable_by(|a, b| (a.0, &a.2).cmp(&(b.0, &b.2)));
    shown.into_iter().map(|(_, shown, _)| shown)
}

fn queued(status: &Status) -> Option<Timestamp> {
    status.times.get(&State::Queued).copied()
}

fn row(status: &Status) -> [String; 9] {
    let age = |since| print::age(Timestamp::now().since(since));
    let signal = status.signal.and_then(Signal::from_number);
    let outcome = match (status.outcome, status.exit_code, signal) {
        (None, ..) => String::new(),
        (Some(outcome), Some(code), _) => format!("{outcome} ({code})"),
        (Some(outcome), _, Some(signal)) => format!("{outcome} ({signal})"),
        (Some(outcome), ..) => outcome.to_string(),
    };
    let blocked = status.blocked_on.as_ref().map(|on| {
        let error = on.error.as_ref().map(|error| format!(": {error}"));
        format!(
            "{} for {}{}",
            on.step,
            age(on.since),
            error.unwrap_or_default()
        )
    });
    let state = match &status.health {
        _ if status.paused && status.state == State::Running => "paused".into(),
        Some(health) => format!("{} ({})", status.state, health.state),
        None => status.state.to_string(),
    };
    let name = status
        .name
        .as_ref()
        .filter(|name| name.as_str() != status.id.as_str());
    let labels = status
        .spec
        .labels
        .iter()
        .map(|(name, value)| format!("{name}={value}"));
    [
        // An id that has a name beside it was generated, and its start is enough.
        name.map_or(status.id.as_str(), |_| status.id.short())
            .into(),
        name.map(ToString::to_string).unwrap_or_default(),
        state,
        outcome,
        queued(status).map(age).unwrap_or_default(),
        shortened(status.spec.image.clone().unwrap_or_default()),
        command(status),
        shortened(Vec::from_iter(labels).join(",")),
        blocked.unwrap_or_default(),
    ]
}

fn shortened(whole: String) -> String {
    match whole.chars().nth(CELL_CHARS) {
        Some(_) => format!("{whole:.kept$}...", kept = CELL_CHARS - 3),
        None => whole,
    }
}

fn command(status: &Status) -> String {
    let spec = &status.spec;
    let words: Vec<&str> = (spec.entrypoint.iter().flatten().chain(&spec.command))
        .map(String::as_str)
        .collect();
    shortened(match &spec.bundle {
        _ if !words.is_empty() || spec.image.is_some() => words.join(" "),
        Some(bundle) => format!("({})", bundle.display()),
        None => "(pod)".into(),
    })
}

/// Those in any of `states` that have all of `labels`, in no order.
pub fn statuses<'a>(
    global: &Global,
    states: &'a [State],
    labels: &'a [String],
) -> Result<Box<dyn Iterator<Item = Status> + 'a>> {
    if let Some(statuses) = live::list(global, states, labels)? {
        return Ok(Box::new(statuses.into_iter()));
    }
    let wanted = |status: &Status| {
        let has = |label: &String| match label.split_once('=') {
            Some((name, value)) => status.spec.labels.get(name).is_some_and(|it| it == value),
            None => status.spec.labels.contains_key(label),
        };
        (states.is_empty() || states.contains(&status.state)) && labels.iter().all(has)
    };
    let stored = global.existing_directory()?.map(stored).transpose()?;
    Ok(Box::new(stored.into_iter().flatten().filter(wanted)))
}

fn stored(directory: Directory) -> Result<impl Iterator<Item = Status>> {
    let cannot_list = |error| Error::io(format_args!("cannot list {:?}", directory.path()), error);
    let stored = directory.scan().map_err(cannot_list)?;
    let engines = directory.engines().map_err(cannot_list)?;
    // An engine that has just ended has no journal any more, and its results are stored.
    let journals = engines
        .iter()
        .flat_map(|name| engine::recorded(&directory, name));
    let mut live: HashMap<_, _> = (journals.flatten())
        .map(|record| (record.status.id.clone(), record.status))
        .collect();
    let workloads = Stored::read(&directory).map_err(cannot_list)?;
    let is_attempt = workloads.attempt_test();
    let lasting = workloads
        .workloads
        .into_values()
        .map(move |(definition, progress)| {
            super::stored_workload(&directory, &definition, &progress)
        });
    let launched = stored.filter(move |(id, _)| !is_attempt(id));
    Ok(lasting.chain(launched.filter_map(move |(id, found)| {
        match found {
            Ok(Lookup::Finished(record)) => return Some(record.status),
            Ok(Lookup::Live(_)) => return live.remove(&id),
            Ok(Lookup::Absent) => return None,
            Ok(Lookup::Damaged(reason)) => warn(format_args!("{id}: {reason}")),
            Err(error) => warn(format_args!(
                "cannot read the record of {id}: {}",
                cause(&error)
            )),
        }
        None
    })))
}
