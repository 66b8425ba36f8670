//! Checks of what a container shares with the host, and of what that leaves it free to set.

use super::{
    MAX_NAME_BYTES, MAX_VALUE_BYTES,
    values::{Checked, each, name, require, text, within},
};
use crate::spec::{
    HostNamespace, Mount, MountFrom, Network, Spec, blueprint::Namespace,
    bundle::linux::namespace_of,
};

impl Spec {
    pub(super) fn check_sharing(&self) -> Checked {
        let is_plain =
            self.host_namespaces.is_empty() && self.sysctls.is_empty() && self.groups.is_empty();
        require(
            is_plain || self.bundle.is_none(),
            "bundle",
            "set its namespaces, sysctls and groups in its config.json",
        )?;
        each("host_namespaces", &self.host_namespaces, |_| {
            let is_alone = self.parent.is_none() && !self.pod && self.userns.is_none();
            require(
                is_alone || self.host_namespaces == [HostNamespace::Uts],
                "host_namespaces",
                "with pod, parent or userns, only uts can be the host's",
            )
        })?;
        let shares = |kind| self.host_namespaces.contains(&kind);
        // It would take every process of the host for the job's.
        require(
            !(shares(HostNamespace::Pid) && self.has_init()),
            "init",
            "it needs a PID namespace of its own",
        )?;
        require(
            !(shares(HostNamespace::Uts) && self.hostname.is_some()),
            "hostname",
            "it needs a UTS namespace of its own",
        )?;
        each("sysctls", &self.sysctls, |(setting, value)| {
            name("sysctls", setting, MAX_NAME_BYTES)?;
            let is_own = match namespace_of(setting) {
                Ok(Namespace::Network) => {
                    self.network != Network::Host && self.engine_mate().is_none()
                }
                Ok(Namespace::Ipc) => !shares(HostNamespace::Ipc) && self.parent.is_none(),
                Ok(Namespace::Uts) => !shares(HostNamespace::Uts),
                _ => false,
            };
            require(
                is_own,
                "sysctls",
                format_args!(
                    "{setting:?} is not in a namespace of the container's own: set it on the host"
                ),
            )?;
            text("sysctls", value, MAX_VALUE_BYTES)
        })?;
        let is_apart = |mount: &Mount| mount.from == MountFrom::Host || mount.propagation.is_none();
        require(
            self.mounts.iter().all(is_apart),
            "mounts.propagation",
            "only a path of the host has it",
        )?;
        each("groups", &self.groups, |group| {
            name("groups", group, MAX_NAME_BYTES)
        })?;
        each("device_rules", &self.device_rules, |_| Ok(()))?;
        within("oom_score_adj", self.oom_score_adj, -1000..=1000)
    }
}
