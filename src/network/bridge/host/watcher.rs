//! Keeps the host in repair for one engine, from its first use of a bridge until its end.
//!
//! Every watcher mends what its own containers need when another program has changed the host's rules or
//! addresses. One watcher of the host has the **lead**. It also sweeps, and looks for the changes that
//! the kernel does not announce.

use std::{
    cell::{Cell, OnceCell, RefCell},
    fs::File,
    io,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    sync::Mutex,
    task::spawn_local,
    time::{Instant, sleep, sleep_until},
};

use super::{Depth, User, repair, repair_and_warn, state_folder};
use crate::network::{
    bridge::{
        Background, Networks, blocking,
        error::{Result, cannot},
        ports::Entries,
    },
    cni::open_folder,
    netlink::Changes,
};

const ROUND: Duration = Duration::from_secs(5);
/// After a repair it rests so many times as long, in case the host's rules never stop changing.
const REST: u32 = 10;
const LONGEST_REST: Duration = Duration::from_secs(1);

struct Watch {
    rules: Changes,
    addresses: Changes,
    /// Whoever has its lock has the lead.
    lead: File,
}

pub struct Watcher {
    user: User,
    networks: Arc<Networks>,
    entries: Arc<Entries>,
    watch: OnceCell<Watch>,
    watcher: RefCell<Option<Background>>,
    has_lead: Cell<bool>,
    due: Cell<Option<Depth>>,
    /// Held during a repair that launches wait for. It says whether the engine has ended.
    turn: Mutex<bool>,
    /// Those of the last repair.
    warnings: RefCell<Vec<String>>,
}

impl Watcher {
    pub fn new(user: User, networks: Arc<Networks>, entries: Arc<Entries>) -> Rc<Self> {
        let watcher = Rc::new(Self {
            user,
            networks,
            entries,
            watch: OnceCell::new(),
            watcher: RefCell::default(),
            has_lead: false.into(),
            due: Some(Depth::Rules).into(),
            turn: Mutex::default(),
            warnings: RefCell::default(),
        });
        if watcher.user.is_marked() {
            spawn_local(watcher.clone().catch_up());
        }
        watcher
    }

    fn owe(&self, depth: Depth) {
        self.due.set(self.due.get().max(Some(depth)));
    }

    fn note_changed_rules(&self) {
        self.owe(if self.has_lead.get() {
            Depth::Sweep
        } else {
            Depth::Rules
        });
    }

    fn try_to_lead(&self, watch: &Watch) {
        if !self.has_lead.get() && watch.lead.try_lock().is_ok() {
            self.has_lead.set(true);
            self.owe(Depth::Sweep);
        }
    }

    /// Returns when the host is as the containers need it. As a rule that costs one system call.
    pub async fn settle(self: &Rc<Self>) -> Result<()> {
        if self.watch.get().is_some_and(|watch| watch.rules.take()) {
            self.note_changed_rules();
        }
        if self.networks.has_changed.swap(false, Relaxed) {
            self.owe(Depth::Rules);
        }
        if self.due.get().is_none() && self.turn.try_lock().is_ok() {
            return Ok(());
        }
        // A task of its own, which a stop does not cancel.
        let repaired = spawn_local(self.clone().catch_up()).await;
        repaired.map_err(cannot("repair the host's network"))?
    }

    async fn start(self: &Rc<Self>) -> Result<()> {
        let failed = cannot::<io::Error>("watch the host's network");
        let user = self.user.clone();
        let subscribe = move || {
            user.mark()?;
            Ok((
                Changes::of_rules()?,
                Changes::of_addresses()?,
                open_folder(&state_folder())?,
            ))
        };
        let (rules, addresses, lead) = blocking(move || subscribe().map_err(failed)).await?;
        let watch = Watch {
            rules: rules.listen().map_err(failed)?,
            addresses: addresses.listen().map_err(failed)?,
            lead,
        };
        self.try_to_lead(self.watch.get_or_init(|| watch));
        self.watcher
            .replace(Some(Background::start(self.clone().keep_watch())));
        Ok(())
    }

    async fn catch_up(self: Rc<Self>) -> Result<()> {
        let has_ended = self.turn.lock().await;
        if *has_ended {
            return Ok(());
        }
        if self.watch.get().is_none() {
            self.start().await?;
        }
        let Some(depth) = self.due.take() else {
            return Ok(());
        };
        let mut warnings = repair(depth).await.inspect_err(|_| self.owe(depth))?;
        if depth >= Depth::Rules {
            let entries = self.entries.clone();
            warnings.extend(
                blocking(move || entries.restore())
                    .await
                    .err()
                    .map(|error| error.to_string()),
            );
        }
        self.warn(warnings);
        Ok(())
    }

    /// What goes on being wrong is logged once.
    fn warn(&self, warnings: Vec<String>) {
        for warning in warnings
            .iter()
            .filter(|warning| !self.warnings.borrow().contains(warning))
        {
            tracing::warn!("{warning}");
        }
        self.warnings.replace(warnings);
    }

    async fn make_round(&self, watch: &Watch) {
        self.try_to_lead(watch);
        if !self.warnings.borrow().is_empty() {
            self.note_changed_rules();
        } else if self.has_lead.get() && self.due.get().is_none() {
            self.warn(
                repair(Depth::Legacy)
                    .await
                    .unwrap_or_else(|error| vec![error.to_string()]),
            );
        }
    }

    async fn keep_watch(self: Rc<Self>) {
        let Some(watch) = self.watch.get() else {
            return;
        };
        let mut next_round = Instant::now() + ROUND;
        loop {
            tokio::select! {
                () = watch.rules.next() => self.note_changed_rules(),
                () = watch.addresses.next() => self.owe(Depth::Forwarding),
                () = sleep_until(next_round) => {
                    self.make_round(watch).await;
                    next_round = Instant::now() + ROUND;
                }
            }
            let began = Instant::now();
            if let Err(error) = self.settle().await {
                self.warn(vec![error.to_string()]);
            }
            sleep((began.elapsed() * REST).min(LONGEST_REST)).await;
        }
    }

    /// After the last engine's end, the host no longer forwards. So it needs no watcher to stay safe.
    pub async fn close(&self) {
        let mut has_ended = self.turn.lock().await;
        *has_ended = true;
        self.watcher.take();
        if let Some(watch) = self.watch.get() {
            let _ = watch.lead.unlock();
        }
        if self.user.unmark() {
            repair_and_warn(Depth::Forwarding).await;
        }
    }
}
