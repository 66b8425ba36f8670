//! Tells of a workload's changes, in sortie's events and in Docker's notices.

use super::{Workload, machine::Change};
use crate::{
    service::events::Kind,
    spec::{Network, Signal},
};

impl Workload {
    pub(super) fn announce(&self, change: Change) {
        let progress = self.state().progress;
        let kind = match change {
            Change::Started => {
                self.notice_networks("connect");
                self.notice_mounts();
                self.notice("start");
                Kind::Started
            }
            Change::Signalled(stop) => {
                let signal = stop.signal.or(self.definition().spec.stop_signal);
                let number = signal.unwrap_or(Signal::TERM).number();
                return self.notice_with("kill", vec![("signal", number.to_string())]);
            }
            Change::Removed => {
                self.service.workloads.forget(self);
                self.notice("destroy");
                Kind::Removed
            }
            Change::Ended | Change::FailedToStart | Change::Rested => {
                if change == Change::Ended {
                    if progress.oom_killed {
                        self.notice("oom");
                    }
                    self.notice_networks("disconnect");
                    self.notice_unmounts();
                    self.notice_with("die", vec![("exitCode", progress.exit_code.to_string())]);
                }
                if progress.is_over() {
                    Kind::Finished
                } else {
                    Kind::Changed
                }
            }
        };
        self.log_event(kind);
    }

    /// The events of one that is not stored are those of its attempt.
    pub(in crate::service) fn log_event(&self, kind: Kind) {
        if self.is_stored() {
            self.service.index.lock().touch(&self.id);
            self.service.events.append_status(kind, &self.status());
        }
    }

    pub fn notice(&self, action: impl Into<String>) {
        self.notice_with(action, Vec::new());
    }

    pub fn notice_with(&self, action: impl Into<String>, attributes: Vec<(&'static str, String)>) {
        (self.service.notices).add_for(self.definition(), action.into(), attributes);
    }

    fn notice_networks(&self, action: &str) {
        let spec = &self.definition().spec;
        let notice = |name: &str| self.service.notice_member(action, name, &self.id);
        match &spec.network {
            Network::None | Network::Host => notice(&spec.network.to_string()),
            _ => (spec.endpoints().iter()).for_each(|endpoint| notice(endpoint.network.as_str())),
        }
    }

    fn notice_mounts(&self) {
        for mount in &self.definition().spec.mounts {
            if let Some((volume, _)) = mount.volume() {
                let attributes = vec![
                    ("container", self.id.to_string()),
                    ("destination", mount.target.display().to_string()),
                    ("read/write", (!mount.read_only).to_string()),
                    ("propagation", String::new()),
                ];
                self.service.notice_volume("mount", &volume, attributes);
            }
        }
    }

    fn notice_unmounts(&self) {
        for mount in &self.definition().spec.mounts {
            if let Some((volume, _)) = mount.volume() {
                let attributes = vec![("container", self.id.to_string())];
                self.service.notice_volume("unmount", &volume, attributes);
            }
        }
    }
}
