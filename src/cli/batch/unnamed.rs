//! For `--resume`: finds the record of a line that has no id, by its spec.
//!
//! The id that such a line gets ends with the time at which its batch first began. A resume goes by
//! that of the first record it takes, and so takes no result of a still older run of the same lines.

use std::{collections::HashMap, time::UNIX_EPOCH};

const EPOCH_MARK: &str = "-b";

/// When a batch began without `--resume`, in milliseconds.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Epoch(u128);

impl Epoch {
    pub fn at(time: Timestamp) -> Self {
        Self(
            time.0
                .duration_since(UNIX_EPOCH)
                .unwrap_or_default()
                .as_millis(),
        )
    }

    fn of(id: &Id) -> Option<Self> {
        let (_, digits) = id.as_str().split_once(EPOCH_MARK)?;
        u128::from_str_radix(digits, 16).ok().map(Self)
    }

    pub fn mark(self, id: Id) -> Id {
        format!("{id}{EPOCH_MARK}{:x}", self.0)
            .parse()
            .unwrap_or(id)
    }
}

use crate::{
    files::digest::Digest,
    journal::{Directory, Lookup},
    spec::{Id, Spec, Timestamp},
};

/// The results of earlier lines without an id. Each stands for one line only, so that a line that
/// is given ten times has run ten times in the end.
pub struct Unnamed {
    /// The latest last.
    by_spec: HashMap<Digest, Vec<(Timestamp, Id)>>,
    is_pinned: bool,
}

impl Unnamed {
    /// Reads every result in the directory. Blocks.
    pub fn read(directory: &Directory, began: Timestamp, is_pinned: bool) -> std::io::Result<Self> {
        let mut all = Self {
            by_spec: HashMap::new(),
            is_pinned,
        };
        for (id, found) in directory.scan()? {
            if let Lookup::Finished(record) = found?
                && record.first_spec().id.is_none()
                && !record.status.is_queued_since(began)
                && let Some(queued) = record.status.times.values().next()
            {
                let key = all.key(record.first_spec());
                all.by_spec.entry(key).or_default().push((*queued, id));
            }
        }
        all.by_spec.values_mut().for_each(|records| records.sort());
        Ok(all)
    }

    pub fn take(&mut self, spec: &Spec, epoch: &mut Option<Epoch>) -> Option<Id> {
        let key = self.key(spec);
        let (queued, id) = self.by_spec.get_mut(&key)?.pop()?;
        *epoch = epoch.or(Epoch::of(&id));
        (Some(Epoch::at(queued)) >= *epoch).then_some(id)
    }

    fn key(&self, spec: &Spec) -> Digest {
        let mut spec = spec.clone();
        (spec.limits.cpuset_cpus).take_if(|cpus| self.is_pinned && cpus.parse::<usize>().is_ok());
        Digest::of(serde_json::to_vec(&spec).unwrap_or_default())
    }
}
