//! All workloads, by id, by name and by what they use. They are made here, and found again after a
//! restart of the front.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
};

use futures_util::future::join_all;
use tokio::{sync::watch, time::timeout};

use super::{Definition, Progress, Request, Snapshot, Trouble, Workload};
use crate::{
    journal::Lookup,
    service::{
        ApiError, Code, Phase, RECOVERY_TIMEOUT, Service, Shared,
        events::Kind,
        find::{Found, Place, in_foreground},
        launch::check_same,
        store::{Entry, Stored},
        view::View,
    },
    spec::{Id, Name, Restart, Spec},
};

/// Something that workloads are looked up by.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Use {
    /// By its name, which can also be `host` or `none`.
    Network(String),
    Volume(Name),
}

#[derive(Default)]
pub struct Workloads {
    registry: Shared<Registry>,
    /// The state of every workload agrees with its attempt, as far as the engines have answered.
    is_recovered: watch::Sender<bool>,
}

#[derive(Default)]
struct Registry {
    by_id: BTreeMap<Id, Arc<Workload>>,
    by_name: HashMap<Name, Arc<Workload>>,
    by_prefix: HashMap<Id, Arc<Workload>>,
    users: HashMap<Use, BTreeSet<Id>>,
    /// Those that are not stored. Each lasts while its attempt is live, or a request has it.
    wrapped: HashMap<Id, Weak<Workload>>,
}

/// What precedes the number in the id of a later attempt.
pub fn attempt_prefix(id: &Id) -> Option<&str> {
    let (prefix, number) = id.as_str().rsplit_once('-')?;
    number.parse::<u32>().is_ok().then_some(prefix)
}

fn uses(definition: &Definition) -> Vec<Use> {
    let spec = &definition.spec;
    let networks = match &spec.endpoints {
        Some(endpoints) => endpoints.iter().map(|on| on.network.to_string()).collect(),
        None => vec![spec.network.to_string()],
    };
    (networks.into_iter().map(Use::Network))
        .chain(definition.volumes().map(Use::Volume))
        .collect()
}

impl Registry {
    fn check_name(&self, definition: &Definition) -> Result<(), ApiError> {
        match self.by_name.get(&definition.name) {
            Some(holder) if holder.id != definition.id => Err(name_taken(definition, &holder.id)),
            _ => Ok(()),
        }
    }

    fn add(&mut self, workload: &Arc<Workload>, definition: &Definition) {
        self.by_id.insert(workload.id.clone(), workload.clone());
        self.by_name
            .insert(definition.name.clone(), workload.clone());
        self.by_prefix
            .insert(definition.prefix.clone(), workload.clone());
        for used in uses(definition) {
            self.users
                .entry(used)
                .or_default()
                .insert(workload.id.clone());
        }
    }

    fn remove(&mut self, definition: &Definition) {
        self.by_id.remove(&definition.id);
        self.by_name.remove(&definition.name);
        self.by_prefix.remove(&definition.prefix);
        for used in uses(definition) {
            let users = self.users.entry(used.clone()).or_default();
            users.remove(&definition.id);
            if users.is_empty() {
                self.users.remove(&used);
            }
        }
    }
}

/// Docker's clients match on these words.
fn name_taken(definition: &Definition, holder: &Id) -> ApiError {
    Code::SpecConflict.because(format!(
        "Conflict. The container name \"/{}\" is already in use by container \"{holder}\". You \
         have to remove (or rename) that container to be able to reuse that name.",
        definition.name
    ))
}

impl Workloads {
    pub async fn until_recovered(&self) {
        if !*self.is_recovered.borrow() {
            let _ = self.is_recovered.subscribe().wait_for(|is| *is).await;
        }
    }

    pub fn get(&self, id: &Id) -> Option<Arc<Workload>> {
        self.registry.lock().by_id.get(id).cloned()
    }

    /// The workload that `id` is, or is an attempt of.
    pub fn owner_of(&self, id: &Id) -> Option<Arc<Workload>> {
        let registry = self.registry.lock();
        let by_prefix = || registry.by_prefix.get(attempt_prefix(id)?);
        registry.by_id.get(id).or_else(by_prefix).cloned()
    }

    /// The id that users know the container `id` by.
    pub fn container_of(&self, id: &Id) -> Id {
        (self.owner_of(id)).map_or_else(|| id.clone(), |workload| workload.id.clone())
    }

    /// By its whole id or its name.
    pub fn exactly(&self, text: &str) -> Option<Arc<Workload>> {
        let registry = self.registry.lock();
        (registry
            .by_id
            .get(text)
            .or_else(|| registry.by_name.get(text)))
        .cloned()
    }

    /// Up to two of those whose ids start with `start`.
    pub fn starting_with(&self, start: &Id) -> Vec<Arc<Workload>> {
        let registry = self.registry.lock();
        let later = registry.by_id.range(start.clone()..).take(2);
        let fitting = later.filter(|(id, _)| id.as_str().starts_with(start.as_str()));
        fitting.map(|(_, workload)| workload.clone()).collect()
    }

    /// In the order of their ids.
    pub fn all(&self) -> Vec<Arc<Workload>> {
        self.registry.lock().by_id.values().cloned().collect()
    }

    pub fn users(&self, used: &Use) -> Vec<Arc<Workload>> {
        let registry = self.registry.lock();
        let ids = registry.users.get(used).into_iter().flatten();
        ids.filter_map(|id| registry.by_id.get(id).cloned())
            .collect()
    }

    pub(super) fn insert(&self, workload: &Arc<Workload>) -> Result<(), ApiError> {
        let definition = workload.definition();
        let mut registry = self.registry.lock();
        if registry.by_id.contains_key(&workload.id) {
            return Err(name_taken(&definition, &workload.id));
        }
        registry.check_name(&definition)?;
        registry.wrapped.remove(&workload.id);
        registry.add(workload, &definition);
        Ok(())
    }

    pub(super) fn replace(
        &self,
        workload: &Arc<Workload>,
        new: &Definition,
    ) -> Result<(), ApiError> {
        let mut registry = self.registry.lock();
        registry.check_name(new)?;
        if registry.by_id.contains_key(&workload.id) {
            registry.remove(&workload.definition());
            registry.add(workload, new);
        }
        Ok(())
    }

    pub(super) fn forget(&self, workload: &Workload) {
        if workload.is_stored() {
            let service = &workload.service;
            self.registry.lock().remove(&workload.definition());
            service.store.note(Entry::Removed(workload.id.clone()));
            service.execs.forget(&workload.id);
        }
    }
}

impl Service {
    /// Makes a workload, and returns once it is in the journal and has its volumes. If it `starts`,
    /// that start is under way.
    pub async fn define(
        self: &Arc<Self>,
        definition: Definition,
        starts: bool,
    ) -> Result<Arc<Workload>, Trouble> {
        let progress = Progress {
            is_preparing: !definition.new_volumes.is_empty(),
            wants_start: starts,
            ..Progress::default()
        };
        if let Ok(namesake) = definition.name.as_str().parse()
            && self.live_view(&namesake).is_some()
        {
            return Err(name_taken(&definition, &namesake).into());
        }
        let workload = Workload::new(self, definition.into(), progress);
        workload.make_lasting()?;
        // A task of its own, because the workload must be set going even if the client goes away.
        let defining = tokio::spawn(async move {
            if let Err(error) = workload.flush().await {
                drop(workload.remove(true, true).await);
                return Err(error.into());
            }
            workload.log_event(Kind::Created);
            workload.notice("create");
            if let Err(trouble) = workload.request(Request::Prepare).await {
                // The name is free again when the client learns of the failure.
                drop(workload.remove(true, true).await);
                return Err(trouble);
            }
            Ok(workload)
        });
        defining.await.expect("defining does not panic")
    }

    /// Gives up the leases that were taken for a workload whose creation has been refused.
    pub async fn release_unless_defined(&self, id: &Id) {
        if self.workloads.get(id).is_none() {
            self.store.note(Entry::Removed(id.clone()));
            // What cannot be written now is tried again later.
            let _ = self.store.flush().await;
        }
    }

    /// Makes a workload of a spec with a policy. A repeat gives the same workload, and false.
    pub async fn launch_workload(
        self: &Arc<Self>,
        id: Id,
        spec: Spec,
        starts: bool,
    ) -> Result<(bool, Arc<Workload>), ApiError> {
        spec.validate()?;
        self.fleet.check_open()?;
        let launched = match self.workloads.get(&id) {
            Some(_) => None,
            None => self.look(&id).await?,
        };
        // Asked again, since a repeat may have overtaken this request.
        if let Some(workload) = self.workloads.get(&id) {
            let definition = workload.definition();
            check_same(
                &id,
                definition.submitted.as_deref().unwrap_or(&definition.spec),
                &spec,
            )?;
            workload.flush().await?;
            return Ok((false, workload));
        }
        if let Some(found) = launched {
            check_same(&id, found.view.record().first_spec(), &spec)?;
        }
        self.check_room(starts.into())?;
        let definition = Definition {
            has_own_layer: spec.restart != Restart::No
                && spec.image.is_some()
                && spec.layer.is_none(),
            ..Definition::new(id, spec)
        };
        Ok((true, self.define(definition, starts).await?))
    }

    /// Wraps a container that was launched once, so that it takes a workload's requests.
    pub fn wrap(self: &Arc<Self>, found: Found) -> Result<Arc<Workload>, ApiError> {
        let id = &found.view.outline().id;
        if matches!(found.place, Place::Foreground) {
            return Err(in_foreground(id));
        }
        if let Some(workload) = self.workloads.owner_of(id) {
            return Ok(workload);
        }
        let Snapshot {
            definition, state, ..
        } = Snapshot::of_launched(found.view.clone());
        let mut registry = self.workloads.registry.lock();
        let known = registry.wrapped.get(id).and_then(Weak::upgrade);
        // The id may have been removed and launched again since.
        if let Some(known) = known.filter(|known| known.definition().created == definition.created)
        {
            return Ok(known);
        }
        let workload = Workload::new(self, definition, state.progress);
        *workload.latest.lock() = Some(found.view.clone());
        if registry.wrapped.len() == registry.wrapped.capacity() {
            registry
                .wrapped
                .retain(|_, wrapped| wrapped.strong_count() > 0);
        }
        registry
            .wrapped
            .insert(id.clone(), Arc::downgrade(&workload));
        drop(registry);
        workload.resume();
        Ok(workload)
    }
}

/// Registers the workloads of the journal at once. The future sets them going.
pub fn recover(service: &Arc<Service>, stored: &Stored) -> impl Future<Output = ()> + use<> {
    let mut workloads = Vec::new();
    for (definition, progress) in stored.workloads.values() {
        let workload = Workload::new(service, definition.clone(), progress.clone());
        workload.is_stored.store(true, Relaxed);
        (service.workloads.registry.lock()).add(&workload, definition);
        workloads.push(workload);
    }
    let service = service.clone();
    async move {
        let ids = Vec::from_iter(workloads.iter().map(|workload| workload.latest_attempt()));
        let reading = service
            .on_disk_retrying(move |directory| ids.iter().map(|id| directory.lookup(id)).collect());
        let results: Vec<Lookup> = reading.await.unwrap_or_default();
        for (workload, result) in workloads.iter().zip(results) {
            if let Lookup::Finished(record) = result {
                *workload.latest.lock() = Some(View::new(*record));
            }
        }
        // For the ids in the notices of those that end.
        let _ = service.created_networks().await;
        service.reached(Phase::Serving).await;
        for workload in &workloads {
            workload.resume();
            workload.update_retention();
        }
        let attended = join_all(workloads.iter().map(|workload| {
            workload.until(|state| state.is_attended || !state.progress.is_live())
        }));
        // After this, a silent engine holds up only the requests about its own containers.
        let _ = timeout(RECOVERY_TIMEOUT, attended).await;
        service.workloads.is_recovered.send_replace(true);
    }
}
