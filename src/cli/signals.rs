//! The signals that a foreground command takes in hand.

use std::{future::poll_fn, task::Poll};

use tokio::signal::unix::{self, SignalKind};

use super::{Error, Result};
use crate::spec::Signal;

pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    /// From here on these no longer end the process. A hangup that `nohup` has turned off stays off.
    pub fn catch(numbers: &[i32]) -> Result<Self> {
        let wanted = |number: &i32| *number != libc::SIGHUP || !is_ignored(*number);
        let signals = (numbers.iter().copied().filter(wanted)).filter_map(Signal::from_number);
        let catch = |signal: Signal| match unix::signal(SignalKind::from_raw(signal.number())) {
            Ok(stream) => Ok((signal, stream)),
            Err(error) => Err(Error::io(format_args!("cannot catch {signal}"), error)),
        };
        signals.map(catch).collect::<Result<_>>().map(Self)
    }

    pub async fn next(&mut self) -> Signal {
        poll_fn(|context| {
            let mut all = self.0.iter_mut();
            let caught =
                all.find_map(|(signal, it)| it.poll_recv(context).is_ready().then_some(*signal));
            caught.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

fn is_ignored(number: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|digits| u64::from_str_radix(digits.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (number - 1) & 1 == 1)
}
