//! Says which containers use an image or a layer, without a server.

use std::{
    cell::OnceCell,
    collections::{BTreeSet, HashMap},
};

use super::Global;
use crate::{journal::Directory, service, spec::Id};

/// More names than this are only counted.
const MAX_NAMED: usize = 5;

pub struct Users<'a> {
    global: &'a Global,
    /// The names of the containers that last across starts. They are read at the first need.
    names: OnceCell<HashMap<Id, String>>,
}

impl<'a> Users<'a> {
    pub fn new(global: &'a Global) -> Self {
        Self {
            global,
            names: OnceCell::new(),
        }
    }

    /// The containers behind the `holders` of leases, each by its name or else by its id.
    pub fn of(&self, holders: &BTreeSet<Id>) -> BTreeSet<String> {
        holders.iter().map(|holder| self.name_of(holder)).collect()
    }

    fn name_of(&self, holder: &Id) -> String {
        let names = self.names.get_or_init(|| {
            let path = self.global.path().ok();
            let directory = path.and_then(|path| Directory::open_existing(&path).ok()?);
            directory
                .as_ref()
                .map(service::stored_names)
                .unwrap_or_default()
        });
        // A container's later attempts have the ids `ID-2`, `ID-3` and so on.
        let of_attempt = || {
            let (container, number) = holder.as_str().rsplit_once('-')?;
            number.parse::<u64>().ok()?;
            names.get(container)
        };
        let name = names.get(holder).or_else(of_attempt);
        name.cloned().unwrap_or_else(|| holder.to_string())
    }

    /// Such as `the container web`.
    pub fn in_words(users: &BTreeSet<String>) -> String {
        let named = Vec::from_iter(users.iter().take(MAX_NAMED).map(String::as_str)).join(", ");
        match users.len() {
            1 => format!("the container {named}"),
            ..=MAX_NAMED => format!("the containers {named}"),
            count => format!("the containers {named} and {} more", count - MAX_NAMED),
        }
    }
}
