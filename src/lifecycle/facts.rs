//! The changes of a status that begin no other step.

use std::sync::Arc;

use super::{Action, Fact, Machine, Pause, Step, verdict};
use crate::spec::{Limit, Spec};

impl Machine {
    pub(super) fn note_limit(&mut self, limit: Limit) {
        verdict::note_limit(&mut self.status, limit);
    }

    pub(super) fn observe(&mut self, fact: Fact) {
        let status = &mut self.status;
        match fact {
            Fact::Sandbox(path) => status.sandbox_path = path,
            Fact::Recycled(what) if status.recycled.contains(&what) => {}
            Fact::Recycled(what) => status.recycled.push(what),
            Fact::Addresses(addresses) => status.addresses = addresses,
            Fact::Published(ports) => status.published = ports,
            Fact::Error(failure) => drop(status.error.get_or_insert(failure)),
            Fact::Collected(files) => status.collected = files,
            Fact::OutputLost => status.output_complete = false,
            Fact::Passed(limit) => self.note_limit(limit),
            Fact::OomKill(oom) => {
                if status.oom.replace(oom).is_none() {
                    self.act(Action::Publish);
                }
            }
            Fact::Listened(violation) => {
                if !status.port_violations.contains(&violation) {
                    status.port_violations.push(violation);
                }
                self.note_limit(Limit::Ports);
            }
        }
    }

    /// Recorded, so that whoever has to kill it knows to thaw it.
    pub(super) fn set_paused(&mut self, pause: Option<Pause>) {
        if self.step() == Step::Run || self.status.paused && pause.is_none() {
            self.status.paused = pause.is_some();
            self.intent.paused_by_engine = pause == Some(Pause::ByEngine);
            self.act(Action::Record);
        }
    }

    pub(super) fn updated(&mut self, spec: Arc<Spec>) {
        if self.step() == Step::Run {
            let before = std::mem::replace(&mut self.status.spec, spec);
            self.submitted.get_or_insert(before);
            // Its limits are watched anew.
            self.act(Action::Begin(Step::Run));
        }
    }
}
