//! The execs that an engine runs: how many each container has, and those that have a name.

use std::{cell::RefCell, collections::HashMap};

use tokio::sync::{Semaphore, SemaphorePermit, watch};

use crate::{
    engine::protocol::{Reason, Refusal},
    spec::Id,
};

const MAX_PER_CONTAINER: usize = 256;
/// A container can run so many, whatever its neighbours do.
const ASSURED: usize = 8;
/// Each exec takes five descriptors. Those beyond the assured ones may take a quarter of all.
const DESCRIPTORS_PER_SHARED_PLACE: u64 = 20;

pub struct Table {
    counts: RefCell<HashMap<Id, usize>>,
    shared: Semaphore,
    named: RefCell<HashMap<Id, Named>>,
}

struct Named {
    /// Whether a kill has been asked for.
    is_killed: watch::Sender<bool>,
    /// From its start.
    pid: Option<i32>,
}

/// An exec's entry in the table, until it is dropped.
pub struct Place<'a> {
    table: &'a Table,
    container: Id,
    name: Option<Id>,
    is_killed: watch::Sender<bool>,
    _shared: Option<SemaphorePermit<'a>>,
}

impl Table {
    /// For an engine that may have so many `descriptors`.
    pub fn new(descriptors: u64) -> Self {
        let shared = (descriptors / DESCRIPTORS_PER_SHARED_PLACE).min(1 << 16);
        Self {
            counts: RefCell::default(),
            shared: Semaphore::new(shared as usize),
            named: RefCell::default(),
        }
    }

    pub fn admit(&self, container: &Id, name: Option<Id>) -> Result<Place<'_>, Refusal> {
        let count = self.counts.borrow().get(container).copied().unwrap_or(0);
        let refuse = |remedy| {
            Reason::Ceiling.because(format!(
                "{container} already runs {count} commands; {remedy}"
            ))
        };
        if count >= MAX_PER_CONTAINER {
            return Err(refuse("let some end"));
        }
        let shared = (count >= ASSURED).then(|| self.shared.try_acquire());
        let shared =
            (shared.transpose()).map_err(|_| refuse("let some end, or raise ulimit -n"))?;
        self.counts
            .borrow_mut()
            .insert(container.clone(), count + 1);
        let is_killed = watch::Sender::new(false);
        if let Some(name) = name.clone() {
            let entry = Named {
                is_killed: is_killed.clone(),
                pid: None,
            };
            self.named.borrow_mut().insert(name, entry);
        }
        Ok(Place {
            table: self,
            container: container.clone(),
            name,
            is_killed,
            _shared: shared,
        })
    }

    pub fn kill(&self, name: &Id) {
        if let Some(entry) = self.named.borrow().get(name) {
            entry.is_killed.send_replace(true);
        }
    }

    pub fn pid(&self, name: &Id) -> Option<i32> {
        self.named.borrow().get(name)?.pid
    }

    pub fn until_ended(&self, name: &Id) -> impl Future<Output = ()> + use<> {
        let entry = self
            .named
            .borrow()
            .get(name)
            .map(|entry| entry.is_killed.subscribe());
        async move {
            if let Some(mut entry) = entry {
                while entry.changed().await.is_ok() {}
            }
        }
    }
}

impl Place<'_> {
    pub fn note_start(&self, pid: i32) {
        let mut named = self.table.named.borrow_mut();
        if let Some(entry) = self.name.as_ref().and_then(|name| named.get_mut(name)) {
            entry.pid = Some(pid);
        }
    }

    pub async fn until_killed(&self) {
        let _ = self.is_killed.subscribe().wait_for(|is| *is).await;
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            self.table.named.borrow_mut().remove(name);
        }
        let mut counts = self.table.counts.borrow_mut();
        if let Some(count @ 2..) = counts.remove(&self.container) {
            counts.insert(self.container.clone(), count - 1);
        }
    }
}
