//! A child that only holds something open: a user namespace, or a systemd scope.

use std::os::fd::AsFd;

use rustix::process::{WaitId, WaitIdOptions, waitid};

use super::{Abort, Gate, Options, Plan, Starting};
use crate::spec::{Failure, Signal, blueprint::Blueprint};

/// It waits in the namespaces of its blueprint, and is killed when dropped.
pub struct Parked(Starting);

impl Parked {
    pub async fn new(blueprint: &Blueprint) -> Result<Self, Failure> {
        let options = Options {
            gates: vec![Gate::Namespaces],
            ..Options::default()
        };
        let plan = Plan::compile(blueprint, &options)?;
        let mut parked = Self(Starting::begin(plan, &Abort::default()).await?);
        parked.0.advance().await?;
        Ok(parked)
    }

    pub fn pid(&self) -> i32 {
        self.0.child().pid()
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        let child = self.0.child();
        if child.signal(Signal::KILL).is_ok() {
            let _ = waitid(WaitId::PidFd(child.as_fd()), WaitIdOptions::EXITED);
        }
    }
}
