//! Decides when each launch is sent: in a closed loop, at a fixed rate, or all at once.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::{TryStreamExt, stream};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tokio::net::unix::pipe::Receiver;

pub struct Pace {
    pub count: u64,
    pub time: Option<Duration>,
    pub concurrency: u32,
    /// Launches a second; infinite for a burst. Without one, a launch is due when a slot is free.
    pub rate: Option<f64>,
    issued: Cell<u64>,
    started: Cell<Option<Instant>>,
}

/// The turn of one launch.
#[derive(Clone, Copy)]
pub struct Ticket {
    pub number: u64,
    /// Latency counts from here, so a launcher that falls behind cannot hide its queue.
    pub due: Instant,
}

impl Pace {
    pub fn new(count: u64, concurrency: u32) -> Self {
        Self {
            count,
            time: None,
            concurrency,
            rate: None,
            issued: Cell::new(0),
            started: Cell::new(None),
        }
    }

    /// How much of the load has been sent, from 0 to 1.
    pub fn progress(&self) -> f64 {
        let by_count = self.issued.get() as f64 / self.count as f64;
        let timed = self.time.zip(self.started.get());
        let by_time = timed.map_or(0.0, |(time, start)| start.elapsed().div_duration_f64(time));
        by_count.max(by_time).min(1.0)
    }

    /// Runs `launch` for each ticket, and gives up at its first error.
    pub async fn drive(&self, launch: impl AsyncFn(Ticket) -> Result<()>) -> Result<()> {
        let (alarm, start) = (Alarm::new()?, Instant::now());
        self.started.set(Some(start));
        let tickets = stream::try_unfold((), async |()| {
            let number = self.issued.get();
            let offset = match self.rate {
                Some(rate) => Duration::from_secs_f64(number as f64 / rate),
                None => start.elapsed(),
            };
            let over = |time| offset.max(start.elapsed()) >= time;
            if number >= self.count || self.time.is_some_and(over) {
                return Ok(None);
            }
            let due = start + offset;
            alarm.sleep_until(due).await?;
            self.issued.set(number + 1);
            Ok(Some((Ticket { number, due }, ())))
        });
        let slots = self.concurrency as usize;
        tickets
            .try_for_each_concurrent(slots, |ticket| launch(ticket))
            .await
    }
}

/// tokio's timers are up to 2 ms late, which is as long as a whole launch.
struct Alarm(Receiver);

impl Alarm {
    fn new() -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = timerfd_create(TimerfdClockId::Monotonic, flags)?;
        // It is polled and read just like a pipe.
        Ok(Self(Receiver::from_owned_fd_unchecked(timer)?))
    }

    async fn sleep_until(&self, due: Instant) -> Result<()> {
        while let Some(left) = due.checked_duration_since(Instant::now()) {
            let setting = Itimerspec {
                it_interval: Timespec::default(),
                it_value: left.max(Duration::from_nanos(1)).try_into()?,
            };
            timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &setting)?;
            self.0.readable().await?;
            while self.0.try_read(&mut [0; 8]).is_ok() {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[tokio::test]
    async fn a_slow_launcher_does_not_move_the_schedule() {
        let mut pace = Pace::new(5, 1);
        pace.rate = Some(1000.0);
        let dues = RefCell::new(Vec::new());
        let slow = async |ticket: Ticket| {
            assert!(Instant::now() >= ticket.due);
            dues.borrow_mut().push(ticket.due);
            tokio::time::sleep(Duration::from_millis(5)).await;
            Ok(())
        };
        pace.drive(slow).await.unwrap();
        let dues = dues.into_inner();
        assert_eq!(dues[4] - dues[0], Duration::from_millis(4));
    }

    #[tokio::test]
    async fn a_closed_loop_keeps_exactly_its_concurrency() {
        let (now, most) = (Cell::new(0), Cell::new(0));
        let launch = async |_| {
            now.set(now.get() + 1);
            most.set(most.get().max(now.get()));
            tokio::task::yield_now().await;
            now.set(now.get() - 1);
            Ok(())
        };
        Pace::new(100, 7).drive(launch).await.unwrap();
        assert_eq!(most.get(), 7);
    }
}
