//! Checks of what a container shares with the host, and of what that leaves it free to set.

use super::{
    MAX_NAME_BYTES, MAX_VALUE_BYTES,
    values::{Checked, below, each, name, require, text, within},
};
use crate::spec::{
    HostNamespace, Mount, MountFrom, Network, Spec, blueprint::Namespace,
    bundle::linux::namespace_of,
};

impl Spec {
    pub(super) fn check_sharing(&self) -> Checked {
        let sharing = [
            !self.host_namespaces.is_empty(),
            self.pid_of.is_some() || self.ipc_of.is_some(),
            !self.sysctls.is_empty() || !self.groups.is_empty(),
            self.privileged || self.new_privileges || self.apparmor.is_some(),
            self.masked_paths.is_some() || self.read_only_paths.is_some(),
            self.cgroup_parent.is_some() || self.domainname.is_some(),
        ];
        require(
            self.bundle.is_none() || !sharing.contains(&true),
            "bundle",
            "set its namespaces, sysctls and groups in its config.json, and so its privileges and its cgroup",
        )?;
        let is_in_pod = self.parent.is_some() || self.pod;
        let is_alone = !is_in_pod && self.userns.is_none();
        each("host_namespaces", &self.host_namespaces, |_| {
            require(
                is_alone || self.host_namespaces == [HostNamespace::Uts],
                "host_namespaces",
                "with pod, parent or userns, only uts can be the host's",
            )
        })?;
        let shares = |kind| self.host_namespaces.contains(&kind);
        for (field, owner, kind) in [
            ("pid_of", &self.pid_of, HostNamespace::Pid),
            ("ipc_of", &self.ipc_of, HostNamespace::Ipc),
        ] {
            each(field, owner, |owner| {
                require(is_alone, field, "it does not go with pod, parent or userns")?;
                require(!shares(kind), field, "that namespace is the host's already")?;
                let is_other = Some(owner) != self.id.as_ref();
                require(is_other, field, "it names the container itself")
            })?;
        }
        each("cgroup_parent", &self.cgroup_parent, |path| {
            require(!is_in_pod, "cgroup_parent", "a pod's cgroups are nested")?;
            below("cgroup_parent", path)
        })?;
        // It would take every process of that namespace for the job's.
        require(
            !(self.shares_pid_namespace() && self.has_init()),
            "init",
            "it needs a PID namespace of its own",
        )?;
        for (field, given) in [
            ("hostname", &self.hostname),
            ("domainname", &self.domainname),
        ] {
            let reason = "it needs a UTS namespace of its own";
            require(
                !(shares(HostNamespace::Uts) && given.is_some()),
                field,
                reason,
            )?;
        }
        each("sysctls", &self.sysctls, |(setting, value)| {
            name("sysctls", setting, MAX_NAME_BYTES)?;
            let is_own = match namespace_of(setting) {
                Ok(Namespace::Network) => {
                    self.network != Network::Host && self.engine_mate().is_none()
                }
                Ok(Namespace::Ipc) => {
                    !shares(HostNamespace::Ipc) && self.parent.is_none() && self.ipc_of.is_none()
                }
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
