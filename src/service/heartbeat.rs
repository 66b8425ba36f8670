//! Notices an engine that is connected and does not answer, as after a SIGSTOP.

use std::{convert::Infallible, fs, pin::pin, sync::atomic::Ordering::Relaxed, time::Duration};

use tokio::time::{sleep, timeout};

use super::{Service, fleet::Engine};
use crate::engine::Client;

/// A silence is measured in ticks, so that a front which stood still itself blames no engine.
const TICK: Duration = Duration::from_secs(1);
const TICKS_UNTIL_SILENT: u32 = 2;
const TICKS_UNTIL_HUNG: u32 = 10;
/// A larger fleet is asked more seldom, so that an idle server costs the same on any host.
const PINGS_PER_TICK: usize = 16;

/// Whether a connected engine answers.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub enum Pulse {
    #[default]
    Answering,
    /// It gets no launches, and those that it has not begun go to other engines.
    Silent,
    /// Nobody waits for its answers any more, and a new engine makes up for it.
    Hung,
}

/// Keeps the pulse of `engine` up to date, for as long as it is polled.
pub async fn watch(service: &Service, engine: &Engine, client: &Client, pid: i32) -> Infallible {
    loop {
        sleep(TICK * service.fleet.len().div_ceil(PINGS_PER_TICK).max(1) as u32).await;
        if engine.has_reported.swap(false, Relaxed) {
            continue;
        }
        let mut ping = pin!(client.ping());
        let mut quiet_ticks = 0;
        while timeout(TICK, &mut ping).await.is_err() {
            quiet_ticks += 1;
            if engine.has_reported.swap(false, Relaxed) {
                quiet_ticks = 0;
            }
            let pulse = match quiet_ticks {
                ..TICKS_UNTIL_SILENT => Pulse::Answering,
                TICKS_UNTIL_HUNG.. => Pulse::Hung,
                _ if engine.pulse() == Pulse::Answering && is_busy(service, pid).await => continue,
                _ => Pulse::Silent,
            };
            set_pulse(service, engine, pulse);
        }
        set_pulse(service, engine, Pulse::Answering);
    }
}

/// Whether the process waits for a processor or a disk, as all do on an overloaded host.
async fn is_busy(service: &Service, pid: i32) -> bool {
    let stat = service.on_disk(move |_| fs::read_to_string(format!("/proc/{pid}/stat")));
    let stat = timeout(TICK, stat).await.ok().and_then(Result::ok);
    let fields = stat.as_deref().and_then(|stat| stat.rsplit_once(") "));
    fields.is_none_or(|(_, state)| state.starts_with(['R', 'D']))
}

fn set_pulse(service: &Service, engine: &Engine, pulse: Pulse) {
    match (engine.pulse(), pulse) {
        (before, now) if before == now => return,
        (_, Pulse::Answering) => tracing::info!("engine {} answers again", engine.name),
        (Pulse::Answering, _) => tracing::warn!("{}", engine.silent()),
        _ => {}
    }
    service.fleet.change(engine, |link| link.pulse = pulse);
}
