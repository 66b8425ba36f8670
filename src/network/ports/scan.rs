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
    Shared, Watched,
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
        let containers: Vec<_> = {
            let mut all = shared.containers.borrow_mut();
            all.retain(|container| container.strong_count() > 0);
            all.iter().rev().filter_map(Weak::upgrade).collect()
        };
        if containers.is_empty() {
            return shared.scanning.set(false);
        }
        if let Err(error) = scanner.round(&shared, &containers).await {
            tracing::warn!("cannot check ports: {error}");
        }
    }
}

/// A container, and the allocation that it had before the listeners were listed.
#[derive(Clone, Copy)]
struct Suspect<'a> {
    container: &'a Watched,
    revision: u64,
}

impl Scanner {
    /// `containers` are newest first, since a new listener most likely belongs to a new container.
    async fn round(&mut self, shared: &Shared, containers: &[Rc<Watched>]) -> io::Result<()> {
        let turns = containers.len().div_ceil(ROUNDS_PER_TURN);
        for index in self.turn..self.turn + turns {
            containers[index % containers.len()].checked.set(None);
        }
        self.turn = (self.turn + turns) % containers.len();
        containers
            .iter()
            .for_each(|container| container.follow_processes());
        let suspects = containers.iter().map(|container| Suspect {
            container,
            revision: container.revision.get(),
        });
        let (due, mut others): (Vec<_>, Vec<_>) =
            suspects.partition(|suspect| suspect.container.is_due());

        let listeners = crate::spawn::off_thread(diag::listeners)
            .await??
            .into_iter();
        let checked =
            listeners.filter(|listener| shared.checked.is_none_or(|on| on.contains(listener.port)));
        let all: ByInode = checked.map(|listener| (listener.inode, listener)).collect();
        self.round += 1;
        let first_seen =
            |listener: &Listener| self.seen.get(listener).copied().unwrap_or(Some(self.round));
        let mut new = all.clone();
        new.retain(|_, listener| {
            first_seen(listener).is_some_and(|first| self.round < first + SHARES)
        });

        for batch in due.chunks(BATCH) {
            let held = search(batch, &all, &new).await?;
            new.retain(|inode, _| !held.contains(inode));
            (batch.iter())
                .for_each(|suspect| suspect.container.checked.set(Some(suspect.revision)));
        }
        // Once its rightful holder is found, nobody else need be searched for a listener.
        let shares = if containers.len() > BATCH { SHARES } else { 1 };
        others.retain(|suspect| {
            suspect.container.number % shares == self.round % shares || suspect.may_own(&new)
        });
        others.sort_by_cached_key(|suspect| !suspect.may_own(&new));
        for batch in others.chunks(BATCH) {
            let held = search(batch, &new, &new).await?;
            new.retain(|inode, _| !held.contains(inode));
        }
        let sought = |listener: &Listener| {
            first_seen(listener).filter(|_| shares > 1 && new.contains_key(&listener.inode))
        };
        self.seen = all
            .into_values()
            .map(|listener| (listener, sought(&listener)))
            .collect();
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
    let worth_it = |suspect: &&Suspect| {
        listeners
            .values()
            .any(|listener| suspect.container.is_news(listener))
            || suspect.may_own(new)
    };
    let suspects: Vec<_> = suspects.iter().filter(worth_it).collect();
    if suspects.is_empty() {
        return Ok(HashSet::new());
    }
    let pids = join_all(
        suspects
            .iter()
            .map(|suspect| suspect.container.home.processes()),
    )
    .await;
    let walk = move || pids.iter().map(|pids| holders::sockets(pids)).collect();
    let held: Vec<HashSet<u32>> = crate::spawn::off_thread(walk).await?;
    for (suspect, inodes) in suspects.iter().zip(&held) {
        let held = inodes.iter().filter_map(|inode| listeners.get(inode));
        let forbidden: Vec<_> = held
            .filter(|listener| suspect.container.is_news(listener))
            .collect();
        if !forbidden.is_empty() {
            suspect.confirm(forbidden).await?;
        }
    }
    Ok(held.into_iter().flatten().collect())
}

impl Suspect<'_> {
    fn may_own(&self, listeners: &ByInode) -> bool {
        listeners
            .values()
            .any(|listener| self.container.allows(listener.port))
    }

    /// Looks again before accusing: a pid may have passed to a process outside the container, and
    /// a child that is being started still has the descriptors of this process.
    async fn confirm(&self, mut forbidden: Vec<&Listener>) -> io::Result<()> {
        let pids = self.container.home.processes().await;
        let own = rustix::process::getpid().as_raw_pid();
        let walk = move || &holders::sockets(&pids) - &holders::sockets(&[own]);
        let held = crate::spawn::off_thread(walk).await?;
        forbidden.retain(|listener| held.contains(&listener.inode));
        forbidden.sort_by_key(|listener| listener.port);
        if self.container.revision.get() == self.revision {
            forbidden
                .into_iter()
                .for_each(|listener| self.container.report(listener));
        }
        Ok(())
    }
}
