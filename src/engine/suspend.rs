//! Holds a container still for the engine's own ends, and passes on a terminal's keys.

use super::{
    Engine,
    container::{Container, now},
    update,
};
use crate::{
    lifecycle::{Event, Pause, Step},
    spawn::Reach,
    spec::{Id, Signal},
};

impl Engine {
    /// Suspends a container for as long as `stop` keeps this process stopped.
    pub async fn suspend(&self, id: &Id, stop: impl FnOnce()) {
        let Some(container) = self
            .find(id)
            .ok()
            .filter(|it| (Step::Spawn..=Step::Run).contains(&it.step()))
        else {
            return stop();
        };
        let _alone = container.alone().await;
        if container.require_running().await.is_err() {
            return stop();
        }
        // Without a freezer, signals stop all that the job does not wake by itself.
        let is_frozen = update::pause(self, &container, Pause::ByEngine)
            .await
            .is_ok();
        self.hold_still(&container, is_frozen, async { stop() })
            .await
    }

    /// Does `work` while a container stands still, which does not count towards its time. One that
    /// `is_frozen` is thawed afterwards, and any other is stopped by signals.
    pub(super) async fn hold_still<T>(
        &self,
        container: &Container,
        is_frozen: bool,
        work: impl Future<Output = T>,
    ) -> T {
        let signal = |number| {
            Signal::from_number(number)
                .filter(|_| !is_frozen)
                .map(|it| container.resources().signal(it, Reach::All))
        };
        signal(libc::SIGSTOP);
        let began = now().clock;
        let done = work.await;
        container.send(self, Event::Suspended(now().clock - began));
        signal(libc::SIGCONT);
        let _ = update::resume(self, container).await;
        done
    }

    /// Sends what a key stands for to the command's process group, as a terminal would.
    pub fn press(&self, id: &Id, signal: Signal) {
        if let Ok(container) = self.find(id) {
            let _ = self.kill(&container, signal, Reach::Group);
        }
    }
}
