//! What a terminal's keys do to the container of a foreground engine.

use super::{Engine, container::now, update};
use crate::{
    lifecycle::{Event, Pause, Step},
    spawn::Reach,
    spec::{Id, Signal},
};

impl Engine {
    /// Suspends a container for as long as `stop` keeps this process stopped. That time does not
    /// count towards its limit.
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
        let signal = |number| {
            Signal::from_number(number)
                .filter(|_| !is_frozen)
                .map(|it| container.resources().signal(it, Reach::All))
        };
        signal(libc::SIGSTOP);
        let began = now().clock;
        stop();
        container.send(self, Event::Suspended(now().clock - began));
        signal(libc::SIGCONT);
        let _ = update::resume(self, &container).await;
    }

    /// Sends what a key stands for to the command's process group, as a terminal would.
    pub fn press(&self, id: &Id, signal: Signal) {
        if let Ok(container) = self.find(id) {
            let _ = self.kill(&container, signal, Reach::Group);
        }
    }
}
