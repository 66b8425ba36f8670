//! The engine processes of a batch: one for each core that it keeps busy, and more when they are
//! full.

use std::sync::Arc;

use slab::Slab;
use tokio::{sync::mpsc, task::spawn_local};

use crate::{
    cli::Result,
    engine::{
        self, Client, Connection, Setup,
        protocol::{Command, Reason, Refusal},
    },
    journal::{EngineName, Role},
    spec::{Id, Spec, State, Status},
};

pub enum Event {
    Settled(Box<Status>),
    Refused(Id, Refusal),
    /// The process of this engine has ended, and all its other events have come.
    Ended(usize),
}

struct Member {
    client: Client,
    capacity: usize,
    live: usize,
}

pub struct Engines {
    pub setup: Setup,
    cores: usize,
    members: Slab<Member>,
    events: mpsc::UnboundedSender<Event>,
}

impl Engines {
    pub fn new(setup: Setup, cores: usize) -> (Self, mpsc::UnboundedReceiver<Event>) {
        let (events, receiver) = mpsc::unbounded_channel();
        let members = Slab::new();
        (
            Self {
                setup,
                cores,
                members,
                events,
            },
            receiver,
        )
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// The engine with the fewest containers, which may have to be started.
    pub async fn choose(&mut self) -> Result<usize> {
        let open = self
            .members
            .iter()
            .filter(|(_, member)| member.live < member.capacity);
        match open.min_by_key(|(_, member)| member.live) {
            Some((key, best)) if best.live == 0 || self.members.len() >= self.cores => Ok(key),
            _ => self.start().await,
        }
    }

    async fn start(&mut self) -> Result<usize> {
        self.setup.name = EngineName::generate(Role::Foreground);
        let (connection, child) = engine::start(&self.setup).await?;
        let Connection {
            hello,
            client,
            mut changes,
        } = connection;
        let key = self.members.insert(Member {
            client,
            capacity: hello.capacity,
            live: 0,
        });
        let events = self.events.clone();
        spawn_local(async move {
            while let Some(report) = changes.next().await {
                if report.outline.is_settled {
                    let _ = events.send(Event::Settled(report.to_record().status.into()));
                }
            }
            let _ = child.wait().await;
            let _ = events.send(Event::Ended(key));
        });
        Ok(key)
    }

    pub fn launch(&mut self, key: usize, id: Id, spec: Arc<Spec>) {
        let member = &mut self.members[key];
        member.live += 1;
        let launch = Command::Launch {
            id: id.clone(),
            spec,
        };
        let reply = member.client.launch(launch, Some(State::Finished), None);
        let events = self.events.clone();
        spawn_local(async move {
            // What became of a launch whose engine died is found out after `Ended`.
            if let Err(refusal) = reply.await
                && refusal.reason != Reason::Disconnected
            {
                let _ = events.send(Event::Refused(id, refusal));
            }
        });
    }

    pub fn count_one_less(&mut self, key: usize) {
        self.members[key].live -= 1;
    }

    /// For an engine that filled up sooner than it had said. False if it holds nothing, so that
    /// another would do no better.
    pub fn mark_full(&mut self, key: usize) -> bool {
        let member = &mut self.members[key];
        member.capacity = member.live;
        member.live > 0
    }

    pub fn remove(&mut self, key: usize) {
        self.members.remove(key);
    }

    pub fn tell(&self, key: usize, command: Command) {
        drop(self.members[key].client.call(command));
    }

    pub fn tell_all(&self, command: &Command) {
        for (key, _) in &self.members {
            self.tell(key, command.clone());
        }
    }
}
