//! The `process` of a bundle, which is also the `process.json` of an exec.

use std::{collections::HashMap, path::PathBuf};

use super::{absolute, config::sections, invalid, look_up, number_list};
use crate::spec::{
    SpecError,
    blueprint::{Capabilities, Process, Rlimit, Scheduler, TerminalSize},
    capability,
};

sections! {
    ProcessConfig {
        terminal: bool,
        console_size: ConsoleSize,
        user: User,
        args: Vec<String>,
        env: Vec<String>,
        cwd: PathBuf,
        capabilities: Option<CapabilityNames>,
        rlimits: Vec<RlimitConfig>,
        no_new_privileges: bool,
        apparmor_profile: String,
        oom_score_adj: Option<i32>,
        scheduler: Option<SchedulerConfig>,
        selinux_label: String,
        io_priority: Option<IoPriority>,
        #[serde(rename = "execCPUAffinity")]
        exec_cpu_affinity: AffinityConfig,
    }

    ConsoleSize {
        height: u16,
        width: u16,
    }

    User {
        uid: u32,
        gid: u32,
        umask: Option<u32>,
        additional_gids: Vec<u32>,
    }

    CapabilityNames {
        bounding: Vec<String>,
        effective: Vec<String>,
        permitted: Vec<String>,
        inheritable: Vec<String>,
        ambient: Vec<String>,
    }

    RlimitConfig {
        r#type: String,
        soft: u64,
        hard: u64,
    }

    SchedulerConfig {
        policy: String,
        nice: i32,
        priority: u32,
        flags: Vec<String>,
        runtime: u64,
        deadline: u64,
        period: u64,
    }

    IoPriority {
        class: String,
        priority: u32,
    }

    AffinityConfig {
        initial: String,
        r#final: String,
    }
}

/// The CPUs of an exec before and after it joins the cgroup. An empty list changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExecAffinity {
    pub initial: Vec<u32>,
    pub last: Vec<u32>,
}

const RLIMITS: [(&str, u32); 16] = [
    ("RLIMIT_CPU", 0),
    ("RLIMIT_FSIZE", 1),
    ("RLIMIT_DATA", 2),
    ("RLIMIT_STACK", 3),
    ("RLIMIT_CORE", 4),
    ("RLIMIT_RSS", 5),
    ("RLIMIT_NPROC", 6),
    ("RLIMIT_NOFILE", 7),
    ("RLIMIT_MEMLOCK", 8),
    ("RLIMIT_AS", 9),
    ("RLIMIT_LOCKS", 10),
    ("RLIMIT_SIGPENDING", 11),
    ("RLIMIT_MSGQUEUE", 12),
    ("RLIMIT_NICE", 13),
    ("RLIMIT_RTPRIO", 14),
    ("RLIMIT_RTTIME", 15),
];
const POLICIES: [(&str, u32); 6] = [
    ("SCHED_OTHER", 0),
    ("SCHED_FIFO", 1),
    ("SCHED_RR", 2),
    ("SCHED_BATCH", 3),
    ("SCHED_IDLE", 5),
    ("SCHED_DEADLINE", 6),
];
const SCHEDULER_FLAGS: [(&str, u64); 7] = [
    ("SCHED_FLAG_RESET_ON_FORK", 0x01),
    ("SCHED_FLAG_RECLAIM", 0x02),
    ("SCHED_FLAG_DL_OVERRUN", 0x04),
    ("SCHED_FLAG_KEEP_POLICY", 0x08),
    ("SCHED_FLAG_KEEP_PARAMS", 0x10),
    ("SCHED_FLAG_UTIL_CLAMP_MIN", 0x20),
    ("SCHED_FLAG_UTIL_CLAMP_MAX", 0x40),
];
const IO_CLASSES: [(&str, u32); 3] = [
    ("IOPRIO_CLASS_RT", 1),
    ("IOPRIO_CLASS_BE", 2),
    ("IOPRIO_CLASS_IDLE", 3),
];

impl ProcessConfig {
    pub fn exec_affinity(&self) -> Result<ExecAffinity, SpecError> {
        let lists = &self.exec_cpu_affinity;
        Ok(ExecAffinity {
            initial: number_list("process.execCPUAffinity.initial", &lists.initial)?,
            last: number_list("process.execCPUAffinity.final", &lists.r#final)?,
        })
    }

    pub fn convert(self, warnings: &mut Vec<String>) -> Result<Process, SpecError> {
        if self.args.first().is_none_or(String::is_empty) {
            return Err(invalid("process.args", "must name a program"));
        }
        absolute("process.cwd", &self.cwd)?;
        // To the kernel -1 means "leave unchanged", which would leave root.
        if self.user.uid == u32::MAX || self.user.gid == u32::MAX {
            return Err(invalid("process.user", "4294967295 is not an id"));
        }
        let size = TerminalSize {
            rows: self.console_size.height,
            columns: self.console_size.width,
        };
        let given = |text: String| Some(text).filter(|text| !text.is_empty());
        Ok(Process {
            args: self.args,
            env: Self::environment(self.env)?,
            cwd: self.cwd,
            uid: self.user.uid,
            gid: self.user.gid,
            groups: self.user.additional_gids,
            umask: self.user.umask,
            capabilities: self.capabilities.unwrap_or_default().convert(warnings),
            rlimits: rlimits(&self.rlimits)?,
            no_new_privileges: self.no_new_privileges,
            terminal: self.terminal.then_some(size),
            oom_score_adj: self.oom_score_adj,
            apparmor_profile: given(self.apparmor_profile),
            selinux_label: given(self.selinux_label),
            scheduler: self.scheduler.map(SchedulerConfig::convert).transpose()?,
            io_priority: self.io_priority.map(IoPriority::convert).transpose()?,
            ..Process::default()
        })
    }

    /// Checks `KEY=VALUE` entries, and keeps the last value of each key.
    pub fn environment(entries: Vec<String>) -> Result<Vec<String>, SpecError> {
        let mut last = HashMap::new();
        for (index, entry) in entries.iter().enumerate() {
            match entry.split_once('=') {
                Some((key, _)) if !key.is_empty() && !entry.contains('\0') => {
                    last.insert(key, index)
                }
                // The entry itself may be a secret.
                _ => {
                    return Err(invalid(
                        format!("process.env[{index}]"),
                        "must be KEY=VALUE",
                    ));
                }
            };
        }
        let mut kept: Vec<_> = last.into_values().collect();
        kept.sort_unstable();
        Ok(kept
            .into_iter()
            .map(|index| entries[index].clone())
            .collect())
    }
}

impl CapabilityNames {
    fn convert(self, warnings: &mut Vec<String>) -> Capabilities {
        let mut unknown = std::collections::BTreeSet::new();
        let mut set = |names: Vec<String>| {
            names.into_iter().fold(0, |set, name| {
                set | capability::parse(&name).unwrap_or_else(|_| {
                    unknown.insert(name.escape_debug().to_string());
                    0
                })
            })
        };
        let (permitted, inheritable) = (set(self.permitted), set(self.inheritable));
        let capabilities = Capabilities {
            bounding: set(self.bounding),
            effective: set(self.effective),
            permitted,
            inheritable,
            // The kernel raises no other, and `runc spec` used to ask for more.
            ambient: set(self.ambient) & permitted & inheritable,
        };
        if !unknown.is_empty() {
            warnings.push(capability::ignored(unknown));
        }
        capabilities
    }
}

fn rlimits(limits: &[RlimitConfig]) -> Result<Vec<Rlimit>, SpecError> {
    const FIELD: &str = "process.rlimits";
    let mut converted: Vec<Rlimit> = Vec::new();
    for RlimitConfig {
        r#type: name,
        soft,
        hard,
    } in limits
    {
        let resource = look_up(FIELD, &RLIMITS, name)?;
        if converted.iter().any(|limit| limit.resource == resource) {
            return Err(invalid(FIELD, format!("{name} is given twice")));
        }
        if soft > hard {
            return Err(invalid(
                FIELD,
                format!("the soft {name} is above the hard one"),
            ));
        }
        converted.push(Rlimit {
            resource,
            soft: *soft,
            hard: *hard,
        });
    }
    Ok(converted)
}

impl SchedulerConfig {
    fn convert(self) -> Result<Scheduler, SpecError> {
        if !(-20..=19).contains(&self.nice) {
            return Err(invalid("process.scheduler.nice", "must be from -20 to 19"));
        }
        let mut flags = 0;
        for name in &self.flags {
            flags |= look_up("process.scheduler.flags", &SCHEDULER_FLAGS, name)?;
        }
        Ok(Scheduler {
            policy: look_up("process.scheduler.policy", &POLICIES, &self.policy)?,
            flags,
            nice: self.nice,
            priority: self.priority,
            runtime: self.runtime,
            deadline: self.deadline,
            period: self.period,
        })
    }
}

impl IoPriority {
    fn convert(self) -> Result<u32, SpecError> {
        if self.priority > 7 {
            return Err(invalid(
                "process.ioPriority.priority",
                "must be from 0 to 7",
            ));
        }
        Ok(look_up("process.ioPriority.class", &IO_CLASSES, &self.class)? << 13 | self.priority)
    }
}
