//! What has happened lately to workloads, images, volumes and networks, in Docker's words. Unlike
//! the [events](super::events), only the latest notices are kept, and only in memory.

use std::{collections::VecDeque, sync::Arc};

use tokio::sync::watch;

use super::workload::Definition;
use crate::spec::Timestamp;

/// A reader that falls further behind is cut off.
const KEPT: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Topic {
    Container,
    Image,
    Volume,
    Network,
}

pub struct Notice {
    pub time: Timestamp,
    pub topic: Topic,
    pub action: String,
    pub id: String,
    /// As it was at the time.
    pub container: Option<Arc<Definition>>,
    pub attributes: Vec<(&'static str, String)>,
}

#[derive(Default)]
struct Log {
    latest: VecDeque<Arc<Notice>>,
    /// How many came before those.
    dropped: usize,
}

#[derive(Default)]
pub struct Notices(watch::Sender<Log>);

pub struct Subscription {
    log: watch::Receiver<Log>,
    next: usize,
}

impl Notices {
    /// For an image, a volume or a network.
    pub fn add(
        &self,
        topic: Topic,
        action: &str,
        id: impl ToString,
        attributes: Vec<(&'static str, String)>,
    ) {
        self.push(Notice {
            time: Timestamp::now(),
            topic,
            action: action.into(),
            id: id.to_string(),
            container: None,
            attributes,
        });
    }

    pub fn add_for(
        &self,
        container: Arc<Definition>,
        action: String,
        attributes: Vec<(&'static str, String)>,
    ) {
        self.push(Notice {
            time: Timestamp::now(),
            topic: Topic::Container,
            action,
            id: container.id.to_string(),
            container: Some(container),
            attributes,
        });
    }

    fn push(&self, notice: Notice) {
        self.0.send_modify(|log| {
            log.latest.push_back(notice.into());
            if log.latest.len() > KEPT {
                log.latest.pop_front();
                log.dropped += 1;
            }
        });
    }

    pub fn subscribe(&self, from_oldest: bool) -> Subscription {
        let log = self.0.borrow();
        Subscription {
            log: self.0.subscribe(),
            next: log.dropped + if from_oldest { 0 } else { log.latest.len() },
        }
    }
}

impl Subscription {
    /// Waits for the next notice. `None` if the reader has fallen too far behind.
    pub async fn next(&mut self) -> Option<Arc<Notice>> {
        let next = self.next;
        let log = self
            .log
            .wait_for(|log| next < log.dropped + log.latest.len());
        let log = log.await.ok()?;
        self.next += 1;
        log.latest.get(next.checked_sub(log.dropped)?).cloned()
    }
}
