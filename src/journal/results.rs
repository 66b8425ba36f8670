//! The one reader of `containers/`: what is stored under one id, or under all of them.

use std::{
    fs,
    io::{self, ErrorKind},
    vec,
};

use super::{
    Directory, EngineName, Record,
    directory::{OWNER, RESULT},
};
use crate::{
    ring::shortage,
    spec::{Failure, Id, Stage, cause},
};

/// What the directory says about an id.
#[derive(Debug)]
pub enum Lookup {
    Absent,
    /// That engine, or the one that recovers it, knows the rest. `None` in the moment of the claim.
    Live(Option<EngineName>),
    Finished(Box<Record>),
    /// The id is taken, but its result cannot be read, for this reason.
    Damaged(String),
}

/// Looks up ids in their order, each only when it is asked for. It blocks.
pub struct Scan {
    directory: Directory,
    ids: vec::IntoIter<Id>,
}

impl Iterator for Scan {
    type Item = (Id, io::Result<Lookup>);

    fn next(&mut self) -> Option<Self::Item> {
        let id = self.ids.next()?;
        let found = self.directory.lookup(&id);
        Some((id, found))
    }
}

impl Directory {
    /// Every id that is taken now, with what is stored under it.
    pub fn scan(&self) -> io::Result<Scan> {
        self.scan_where(|_| true)
    }

    /// As [`scan`](Self::scan), without reading anything of the ids that are not `wanted`.
    pub fn scan_where(&self, wanted: impl FnMut(&Id) -> bool) -> io::Result<Scan> {
        let mut ids: Vec<Id> = self.ids()?.filter(wanted).collect();
        ids.sort_unstable();
        Ok(Scan {
            directory: self.clone(),
            ids: ids.into_iter(),
        })
    }

    /// It fails only of a shortage, which must not pass for a free id or a damaged result.
    pub fn lookup(&self, id: &Id) -> io::Result<Lookup> {
        let folder = self.container(id);
        // The result is whole before the owner goes, so this order never sees half of one.
        let owner = || {
            let name = shortage::apart(fs::read_to_string(folder.join(OWNER)))?;
            io::Result::Ok(name.ok().map(|name| Lookup::Live(name.parse().ok())))
        };
        if let Some(live) = owner()? {
            return Ok(live);
        }
        let path = folder.join(RESULT);
        let stored = shortage::apart(fs::read(&path))?;
        let reason = match stored.map(|bytes| Record::from_stored(&bytes)) {
            Ok(Ok(record)) => return Ok(Lookup::Finished(record.into())),
            Ok(Err(reason)) => reason.to_string(),
            Err(error) if error.kind() != ErrorKind::NotFound => cause(&error),
            Err(_) if folder.exists() => return Ok(Lookup::Live(None)),
            Err(_) => return Ok(Lookup::Absent),
        };
        let damaged = || Lookup::Damaged(format!("cannot read {path:?}: {reason}"));
        Ok(owner()?.unwrap_or_else(damaged))
    }

    /// [`lookup`](Self::lookup), with the failure in words for a user.
    pub fn read(&self, id: &Id) -> Result<Lookup, Failure> {
        let what = format_args!("cannot read the record of {id}");
        (self.lookup(id)).map_err(|error| Failure::io(Stage::Recovering, what, error))
    }
}
