//! Namespaces that are on the default network before a container asks for one.

use std::{cell::Cell, rc::Rc, sync::Arc, time::Duration};

use tokio::{
    task::spawn_local,
    time::{Instant, sleep},
};

use super::{Networks, blocking};
use crate::{
    network::{Netns, Pool},
    spec::{Endpoint, Failure},
};

/// So many are ready or under way while launches keep coming.
const AHEAD: usize = 2;
/// Each holds an address and hears every broadcast, so they go this long after the last use.
const LIFETIME: Duration = Duration::from_secs(5);

pub struct Spares {
    networks: Arc<Networks>,
    pool: Pool,
    under_way: Cell<usize>,
    /// Set while there may be any.
    last_use: Cell<Option<Instant>>,
}

impl Spares {
    pub fn new(networks: Arc<Networks>) -> Rc<Self> {
        Rc::new(Self {
            networks,
            pool: Pool::default(),
            under_way: Cell::new(0),
            last_use: Cell::new(None),
        })
    }

    /// Says whether this is the first use for a while.
    fn touch(self: &Rc<Self>) -> bool {
        let is_first = self.last_use.replace(Some(Instant::now())).is_none();
        if is_first {
            let spares = self.clone();
            spawn_local(async move {
                while spares
                    .last_use
                    .get()
                    .is_some_and(|at| at.elapsed() < LIFETIME)
                {
                    sleep(LIFETIME / 5).await;
                }
                spares.last_use.set(None);
                while spares
                    .pool
                    .take()
                    .map(|netns| spares.pool.discard(netns))
                    .is_some()
                {}
            });
        }
        is_first
    }

    async fn make(&self) -> Result<Netns, Failure> {
        let mut netns = self.pool.make().await?;
        let networks = self.networks.clone();
        let inside = netns.clone();
        let plugged =
            blocking(move || networks.plug(&inside, "eth0", &Endpoint::default_bridge(), "")).await;
        netns.link = Some(
            plugged
                .inspect_err(|_| self.pool.discard(netns.clone()))?
                .into(),
        );
        Ok(netns)
    }

    pub async fn take(self: &Rc<Self>) -> Result<Netns, Failure> {
        let is_first = self.touch();
        let ready = self.pool.take();
        if !is_first && self.pool.idle() + self.under_way.get() < AHEAD {
            self.under_way.update(|count| count + 1);
            let spares = self.clone();
            spawn_local(async move {
                // If it fails, a launch makes its own, and says why that fails.
                if let Ok(netns) = spares.make().await {
                    spares.keep(netns).await;
                }
                spares.under_way.update(|count| count - 1);
            });
        }
        match ready {
            Some(netns) => Ok(netns),
            None => self.make().await,
        }
    }

    /// Keeps it if it has sent nothing and nothing is left in it, and says whether it did.
    pub async fn keep(self: &Rc<Self>, netns: Netns) -> bool {
        let is_kept = self.pool.give_back(netns).await;
        self.touch();
        is_kept
    }

    /// See [`Pool::watch_modes`].
    pub async fn watch_modes(&self, netns: &Netns) {
        self.pool.watch_modes(netns).await;
    }

    pub fn discard(&self, netns: Netns) {
        self.pool.discard(netns);
    }
}
