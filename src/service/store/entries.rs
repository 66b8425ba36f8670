//! The entries of the service's journal, and what they add up to. Every name here is on disk.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::migration;
use crate::{
    engine::exec::Ending,
    journal::{Directory, Lookup, Replay},
    lease::SERVICE_FOLDER,
    service::{
        execs::ExecRecord,
        workload::{Definition, Progress, attempt_prefix},
    },
    spec::Id,
};

/// A later entry replaces an earlier one of its kind and id.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Defined(Arc<Definition>),
    Progressed(Id, Progress),
    Removed(Id),
    /// An exec, and the attempt that it runs in.
    ExecStarted(Arc<ExecRecord>, Id),
    ExecEnded(Id, Ending),
    ExecForgotten(Id),
}

#[derive(Clone, Default)]
pub struct Stored {
    pub workloads: BTreeMap<Id, (Arc<Definition>, Progress)>,
    /// By id, each with its attempt and perhaps its ending.
    pub execs: HashMap<Id, (Arc<ExecRecord>, Id, Option<Ending>)>,
}

impl Stored {
    /// What the directory has, whether or not a server runs. It blocks.
    pub fn read(directory: &Directory) -> io::Result<Self> {
        let migrated = migration::read(directory)?.unwrap_or_default();
        let replay = Replay::read(&directory.path().join(SERVICE_FOLDER))?;
        Ok(Self::of(
            migrated.into_iter().chain(replay.entries),
            directory,
        ))
    }

    pub(super) fn of(entries: impl Iterator<Item = Entry>, directory: &Directory) -> Self {
        let mut stored = Self::default();
        entries.for_each(|entry| stored.apply(entry));
        // Damage or a crash of the host may have taken the lines of the latest attempts.
        for (definition, progress) in stored.workloads.values_mut() {
            let next = |progress: &Progress| definition.attempt_id(progress.attempt + 1);
            while !matches!(
                directory.lookup(&next(progress)),
                Ok(Lookup::Absent) | Err(_)
            ) {
                *progress = Progress {
                    attempt: progress.attempt + 1,
                    is_starting: true,
                    restarts: progress.restarts,
                    ..Progress::default()
                };
            }
        }
        stored
    }

    pub(super) fn apply(&mut self, entry: Entry) {
        match entry {
            Entry::Defined(definition) => {
                let known = self.workloads.remove(&definition.id);
                let progress = known.map(|(_, progress)| progress).unwrap_or_default();
                (self.workloads).insert(definition.id.clone(), (definition, progress));
            }
            Entry::Progressed(id, progress) => {
                if let Some(workload) = self.workloads.get_mut(&id) {
                    workload.1 = progress;
                }
            }
            Entry::Removed(id) => drop(self.workloads.remove(&id)),
            Entry::ExecStarted(record, attempt) => {
                self.execs
                    .insert(record.id.clone(), (record, attempt, None));
            }
            Entry::ExecEnded(id, ending) => {
                if let Some(exec) = self.execs.get_mut(&id) {
                    exec.2 = Some(ending);
                }
            }
            Entry::ExecForgotten(id) => drop(self.execs.remove(&id)),
        }
    }

    /// All that a new journal has to say.
    pub(super) fn entries(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        for (id, (definition, progress)) in &self.workloads {
            entries.push(Entry::Defined(definition.clone()));
            entries.push(Entry::Progressed(id.clone(), progress.clone()));
        }
        for (id, (record, attempt, ending)) in &self.execs {
            entries.push(Entry::ExecStarted(record.clone(), attempt.clone()));
            entries.extend(
                ending
                    .clone()
                    .map(|ending| Entry::ExecEnded(id.clone(), ending)),
            );
        }
        entries
    }

    /// A test of whether a container is an attempt of one of the workloads.
    pub fn attempt_test(&self) -> impl Fn(&Id) -> bool + use<> {
        let ids: HashSet<Id> = self.workloads.keys().cloned().collect();
        let prefixes: HashSet<Id> = (self
            .workloads
            .values()
            .map(|(definition, _)| definition.prefix.clone()))
        .collect();
        move |id| {
            ids.contains(id) || attempt_prefix(id).is_some_and(|prefix| prefixes.contains(prefix))
        }
    }
}
