//! Tells the followers of a container when its logs have grown, and when it has ended. One task
//! asks its engine for all of them.

use std::{collections::HashMap, convert::Infallible, future::pending, sync::Arc, time::Duration};

use tokio::{sync::watch, time::sleep};

use super::LogLease;
use crate::{
    engine::protocol::{Answer, Command},
    service::{ApiError, Code, Service, Shared, find::Found},
    spec::Id,
};

/// The writes of this long wake the followers together.
const GATHER: Duration = Duration::from_millis(1);
/// For a container of `run` or `batch`, or of an engine of protocol 1, which cannot be asked.
const POLL: Duration = Duration::from_millis(100);

/// The value says whether the container may still write, and is sent anew when it has written.
#[derive(Default)]
pub struct Activities(Shared<HashMap<Id, watch::Sender<bool>>>);

impl Service {
    /// Only a reader that `follows` is woken.
    pub(super) async fn activity(
        self: &Arc<Self>,
        lease: &LogLease,
        follows: bool,
    ) -> Result<watch::Receiver<bool>, ApiError> {
        let id = lease.id();
        let found = loop {
            match self.look(id).await {
                Err(error) if error.code == Code::Recovering && follows => sleep(POLL).await,
                // A result that cannot be read still has its logs.
                Err(error) if error.code == Code::Internal => break None,
                found => break found?,
            }
        };
        // After a removal, the id may be another container's.
        let live = found.filter(|found| !lease.is_removed() && !found.view.outline().is_settled);
        let found = match live {
            Some(found) if follows => found,
            live => return Ok(watch::channel(live.is_some()).1),
        };
        let mut activities = self.logs.activities.0.lock();
        let activity = activities.entry(id.clone()).or_insert_with(|| {
            let activity = watch::Sender::new(true);
            tokio::spawn(self.clone().report_activity(found, activity.clone()));
            activity
        });
        Ok(activity.subscribe())
    }

    async fn report_activity(self: Arc<Self>, mut found: Found, activity: watch::Sender<bool>) {
        let id = found.view.outline().id.clone();
        let ended = async {
            while let Err(ApiError {
                code: Code::Recovering,
                ..
            }) = self.follow(&mut found, |_| false).await
            {
                sleep(POLL).await;
            }
        };
        tokio::select! {
            () = ended => drop(activity.send_replace(false)),
            () = self.report_writes(&id, &activity) => {}
        }
        self.logs.activities.0.lock().remove(&id);
    }

    /// Returns when the logs have grown and nobody follows them any more. It does not return
    /// earlier, so that the engine has at most one such question open for each container.
    async fn report_writes(&self, id: &Id, activity: &watch::Sender<bool>) {
        let mut seen = None;
        while !activity.is_closed() {
            let asked = async {
                let id = id.clone();
                let client = self.client_of(&id).await.ok()?;
                client.call(Command::AwaitOutput { id, seen }).await.ok()
            };
            seen = match asked.await {
                Some(Answer::Count(count)) => Some(count),
                Some(_) => match pending::<Infallible>().await {},
                None => None,
            };
            activity.send_replace(true);
            sleep(if seen.is_some() { GATHER } else { POLL }).await;
        }
    }
}
