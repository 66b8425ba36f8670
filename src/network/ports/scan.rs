//! One round of the ports check.
//!
//! Listing the listeners is cheap, and finding who holds one is not. So a container is searched
//! only when it or its allocation is new, when a listener is new that it may not hold, or when it
//! is its turn: a search can miss a socket that is being handed from one process to another.

use std::{
    collections::{HashMap, HashSet},
    io,
    rc::{Rc, Weak},
};

use futures_util::future::join_all;

use super::{
    Shared, Tenant,
    diag::{self, Listener},
    holders,
};

/// Every container has its turn once in this many rounds, or sooner.
const ROUNDS_PER_TURN: usize = 64;
/// How many containers are searched between two looks at what is still to be found.
const BATCH: usize = 64;

/// Among more than a batch of containers, the search for a new listener is spread over this many
/// rounds. On cgroup v1 it must go through them all for a listener of the host.
const SHARES: usize = 3;

type ByInode = HashMap<u32, Listener>;

#[derive(Default)]
struct Scanner {
    /// With the round in which each was first seen, for as long as its holder is sought.
    seen: HashMap<Listener, Option<usize>>,
    round: usize,
    turn: usize,
}

pub(super) async fn run(shared: Rc<Shared>) {
    let mut scanner = Scanner::default();
    loop {
        tokio::time::sleep(shared.interval).await;
        let tenants: Vec<_> = {
            let mut all = shared.tenants.borrow_mut();
            all.retain(|tenant| tenant.strong_count() > 0);
            all.iter().rev().filter_map(Weak::upgrade).collect()
        };
        if tenants.is_empty() {
            return shared.scanning.set(false);
        }
        if let Err(error) = scanner.round(&shared, &tenants).await {
            tracing::warn!("cannot check ports: {error}");
        }
    }
}

/// A container, and the allocation that it had before the listeners were listed.
#[derive(Clone, Copy)]
struct Suspect<'a> {
    tenant: &'a Tenant,
    revision: u64,
}

impl Scanner {
    /// `tenants` are newest first, since a new listener most likely belongs to a new container.
    async fn round(&mut self, shared: &Shared, tenants: &[Rc<Tenant>]) -> io::Result<()> {
        let turns = tenants.len().div_ceil(ROUNDS_PER_TURN);
        for index in self.turn..self.turn + turns {
            tenants[index % tenants.len()].checked.set(None);
        }
        self.turn = (self.turn + turns) % tenants.len();
        let suspects = tenants.iter().map(|tenant| Suspect {
            tenant,
            revision: tenant.revision.get(),
        });
        let (due, mut others): (Vec<_>, Vec<_>) =
            suspects.partition(|it| it.tenant.checked.get() != Some(it.revision));

        let listeners = crate::spawn::off_thread(diag::listeners)
            .await??
            .into_iter();
        let checked = listeners.filter(|it| shared.checked.is_none_or(|on| on.contains(it.port)));
        let all: ByInode = checked.map(|it| (it.inode, it)).collect();
        self.round += 1;
        let first_seen = |it: &Listener| self.seen.get(it).copied().unwrap_or(Some(self.round));
        let mut new = all.clone();
        new.retain(|_, it| first_seen(it).is_some_and(|first| self.round < first + SHARES));

        for batch in due.chunks(BATCH) {
            let held = search(batch, &all, &new).await?;
            new.retain(|inode, _| !held.contains(inode));
            (batch.iter()).for_each(|it| it.tenant.checked.set(Some(it.revision)));
        }
        // Once its rightful holder is found, nobody else need be searched for a listener.
        let shares = if tenants.len() > BATCH { SHARES } else { 1 };
        others.retain(|it| it.tenant.number % shares == self.round % shares || it.may_own(&new));
        others.sort_by_cached_key(|it| !it.may_own(&new));
        for batch in others.chunks(BATCH) {
            let held = search(batch, &new, &new).await?;
            new.retain(|inode, _| !held.contains(inode));
        }
        let sought =
            |it: &Listener| first_seen(it).filter(|_| shares > 1 && new.contains_key(&it.inode));
        self.seen = all.into_values().map(|it| (it, sought(&it))).collect();
        Ok(())
    }
}

/// Reports those of `listeners` that the suspects hold and may not. Returns every socket that was
/// seen on the way, so as to account for `new` ones.
async fn search(
    suspects: &[Suspect<'_>],
    listeners: &ByInode,
    new: &ByInode,
) -> io::Result<HashSet<u32>> {
    let worth_it = |it: &&Suspect| {
        listeners
            .values()
            .any(|listener| it.tenant.is_news(listener))
            || it.may_own(new)
    };
    let suspects: Vec<_> = suspects.iter().filter(worth_it).collect();
    if suspects.is_empty() {
        return Ok(HashSet::new());
    }
    let pids = join_all(
        suspects
            .iter()
            .map(|it| holders::processes(&it.tenant.cgroup)),
    )
    .await;
    let walk = move || pids.iter().map(|pids| holders::sockets(pids)).collect();
    let held: Vec<HashSet<u32>> = crate::spawn::off_thread(walk).await?;
    for (suspect, inodes) in suspects.iter().zip(&held) {
        let held = inodes.iter().filter_map(|inode| listeners.get(inode));
        let forbidden: Vec<_> = held.filter(|it| suspect.tenant.is_news(it)).collect();
        if !forbidden.is_empty() {
            suspect.confirm(forbidden).await?;
        }
    }
    Ok(held.into_iter().flatten().collect())
}

impl Suspect<'_> {
    fn may_own(&self, listeners: &ByInode) -> bool {
        listeners.values().any(|it| self.tenant.allows(it.port))
    }

    /// Looks again before accusing: a pid may have passed to a process outside the container, and
    /// a child that is being started still has the descriptors of this process.
    async fn confirm(&self, mut forbidden: Vec<&Listener>) -> io::Result<()> {
        let pids = holders::processes(&self.tenant.cgroup).await;
        let walk = move || &holders::sockets(&pids) - &holders::sockets(&[std::process::id()]);
        let held = crate::spawn::off_thread(walk).await?;
        forbidden.retain(|listener| held.contains(&listener.inode));
        forbidden.sort_by_key(|listener| listener.port);
        if self.tenant.revision.get() == self.revision {
            forbidden.into_iter().for_each(|it| self.tenant.report(it));
        }
        Ok(())
    }
}
