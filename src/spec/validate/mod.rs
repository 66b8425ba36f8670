//! The checks that a request passes before anything is recorded. None of them looks at the host.

mod names;
mod run;
mod sharing;
mod transfers;
mod values;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use values::*;

use super::{
    CollectInto, ExecSpec, Form, HealthCheck, Limits, Mount, MountFrom, Network, Pids, Size, Span,
    Spec, SpecError, Stdin, Submounts, Ulimit, Update, Userns, blueprint::IdMap, capability,
};

const MIN_MEMORY_BYTES: u64 = 256 << 10;
const MAX_LABELS: usize = 256;
const MAX_NAME_BYTES: usize = 256;
const MAX_VALUE_BYTES: usize = 8192;
const MAX_NESTING: usize = 16;
/// Media servers publish the 16,384 dynamic ports, and some more.
const MAX_PUBLISHED: usize = 20_000;
/// These two are the kernel's.
const MAX_HOSTNAME_BYTES: usize = 64;
const MAX_ID_RANGES: usize = 340;

impl Spec {
    /// Host paths must be absolute by now: see [`Spec::make_absolute`].
    pub fn validate(&self) -> Checked {
        let is_inline = |into: &CollectInto| *into == CollectInto::Status(Form::Inline);
        let reason = "only the answer of POST /v1/run holds files; write \"blob\", or give `to`";
        require(
            !self.collect.iter().any(|collect| is_inline(&collect.into)),
            "collect.as",
            reason,
        )?;
        self.check_all()
    }

    fn check_all(&self) -> Checked {
        self.check_root()?;
        self.check_process()?;
        self.check_mounts()?;
        self.check_files()?;
        self.check_network()?;
        self.check_pod()?;
        self.check_privileges()?;
        self.check_sharing()?;
        each("health", &self.health, check_health)?;
        let has_memory = self.limits.memory.is_some() || self.limits.swap.is_none();
        require(
            has_memory,
            "limits.swap",
            "it adds to limits.memory, so set that too",
        )?;
        self.limits.validate()?;
        count("labels", self.labels.len(), MAX_LABELS)?;
        self.labels.iter().try_for_each(|(name, value)| {
            key("labels", name, MAX_NAME_BYTES)?;
            text("labels", value, MAX_VALUE_BYTES)
        })
    }

    fn check_root(&self) -> Checked {
        let given = [
            self.rootfs.is_some(),
            self.image.is_some(),
            self.bundle.is_some(),
        ];
        let reason = "give only one of rootfs, image and bundle";
        require(
            given.iter().filter(|is_given| **is_given).count() <= 1,
            "",
            reason,
        )?;
        require(
            self.layer.is_none() || self.image.is_some(),
            "layer",
            "it needs an image",
        )?;
        require(
            !self.docker_files || self.image.is_some() || self.rootfs.is_some(),
            "docker_files",
            "it needs an image or a rootfs",
        )?;
        each("rootfs", &self.rootfs, |path| absolute("rootfs", path))?;
        each("bundle", &self.bundle, |path| absolute("bundle", path))?;
        each("image", &self.image, |image| name("image", image, 1024))
    }

    fn check_process(&self) -> Checked {
        let entrypoint = self.entrypoint.as_deref().unwrap_or_default();
        // As in Docker, one empty word is no entrypoint.
        let entrypoint = if entrypoint == [""] { &[] } else { entrypoint };
        match entrypoint.first().or(self.command.first()) {
            Some(program) => {
                require(!program.is_empty(), "command", "its first word is empty")?;
                let reason = "a pod has no command: leave out one of the two";
                require(!self.pod, "pod", reason)?;
            }
            None => {
                let supplied = self.image.is_some() || self.bundle.is_some() || self.pod;
                require(supplied, "command", "there is nothing to run")?;
            }
        }
        words("entrypoint", entrypoint)?;
        count("command", self.command.len(), MAX_WORDS)?;
        count("env", self.env.len(), MAX_VARIABLES)?;
        check_command(&self.command, &self.env, &self.cwd, &self.user)?;
        each("", &self.hostname, |text| check_uts_name("hostname", text))?;
        each("", &self.domainname, |text| {
            check_uts_name("domainname", text)
        })
    }

    fn check_mounts(&self) -> Checked {
        let mut targets = BTreeSet::new();
        for Mount { target, .. } in &self.mounts {
            let reason = format_args!("{target:?} is given twice");
            require(targets.insert(target), "mounts.target", reason)?;
        }
        each("mounts", &self.mounts, |mount| self.check_mount(mount))?;
        each("tmpfs", &self.tmpfs, |tmpfs| {
            target("tmpfs.target", &tmpfs.target)?;
            let field = "tmpfs.options";
            each(field, &tmpfs.options, |option| {
                name(field, option, MAX_NAME_BYTES)
            })
        })?;
        each("devices", &self.devices, |device| {
            if let Some(cdi) = device.cdi_name() {
                text("devices.source", &cdi.to_string(), MAX_VALUE_BYTES)?;
                let is_bare = device.target.is_none() && device.permissions.is_none();
                let reason = format_args!("{cdi} is a CDI device, whose file says all the rest");
                require(is_bare, "devices", reason)?;
                let reason = "a bundle has its devices in its config.json";
                return require(self.bundle.is_none(), "devices", reason);
            }
            absolute("devices.source", &device.source)?;
            each("", &device.target, |path| target("devices.target", path))?;
            let letters = device.permissions.as_deref().unwrap_or("rwm");
            let known =
                (1..=3).contains(&letters.len()) && letters.chars().all(|c| "rwm".contains(c));
            require(known, "devices.permissions", "write some of r, w and m")
        })
    }

    fn check_mount(&self, mount: &Mount) -> Checked {
        target("mounts.target", &mount.target)?;
        let is_bind = mount.from == MountFrom::Host;
        require(
            is_bind || !mount.create,
            "mounts.create",
            "only a path of the host has it",
        )?;
        require(
            is_bind || mount.submounts == Submounts::Included,
            "mounts.submounts",
            "only a path of the host has it",
        )?;
        let is_volume = mount.from == MountFrom::Volume;
        require(
            is_volume || !mount.no_copy,
            "mounts.no_copy",
            "only a volume has it",
        )?;
        match mount.from {
            MountFrom::Host => return absolute("mounts.source", &mount.source),
            MountFrom::Parent => {
                require(self.parent.is_some(), "mounts.from", "there is no parent")?
            }
            MountFrom::Volume => {
                let reason = format_args!(
                    "{:?} does not start with the name of a volume",
                    mount.source
                );
                require(mount.volume().is_some(), "mounts.source", reason)?;
            }
        }
        below("mounts.source", &mount.source)
    }

    fn check_files(&self) -> Checked {
        if let Some(Stdin::Path(path)) = &self.stdin {
            absolute("stdin.path", path)?;
        }
        require(
            self.stdin.is_none() || self.open_stdin.is_none(),
            "open_stdin",
            "leave out either it or stdin",
        )?;
        if let Some(rotate) = self.log_rotate {
            above_zero("log_rotate.size", Some(rotate.size.0))?;
            within("log_rotate.files", Some(rotate.files), 1..=1000)?;
        }
        self.check_transfers()
    }

    fn check_network(&self) -> Checked {
        let has_interface = self.network.gives_interface();
        let reason = "it needs a CNI network or a bridge: set network to bridge";
        require(
            has_interface || self.endpoints.is_none(),
            "endpoints",
            reason,
        )?;
        self.check_names()?;
        if let Some(other) = self.network.container() {
            require(
                Some(other) != self.id.as_ref(),
                "network",
                "it names the container itself",
            )?;
            let reason =
                format_args!("the names are those of {other}: set extra_hosts and dns there");
            require(!self.sets_names(), "network", reason)?;
        }
        require(has_interface || self.publish.is_empty(), "publish", reason)?;
        require(
            has_interface || self.network_args.is_empty(),
            "network_args",
            reason,
        )?;
        count("publish", self.publish.len(), MAX_PUBLISHED)?;
        each("network_args", &self.network_args, |(capability, value)| {
            name("network_args", capability, MAX_NAME_BYTES)?;
            let reason = format_args!("it is nested deeper than the limit of {MAX_NESTING}");
            require(depth(value) <= MAX_NESTING, "network_args", reason)
        })?;
        each("ports", self.ports.as_deref().unwrap_or_default(), |_| {
            Ok(())
        })?;
        let on_host = self.network == Network::Host || self.parent.is_some();
        let reason = "only the host network is checked: set network to host, or use publish";
        require(on_host || self.ports.is_none(), "ports", reason)
    }

    fn check_pod(&self) -> Checked {
        if self.parent.is_none() {
            return require(!self.essential, "essential", "there is no parent");
        }
        require(
            self.parent != self.id,
            "parent",
            "it is the container itself",
        )?;
        let reason = "a child shares its parent's: set it there";
        require(self.network == Network::None, "network", reason)
    }

    fn check_privileges(&self) -> Checked {
        for (field, names) in [("cap_add", &self.cap_add), ("cap_drop", &self.cap_drop)] {
            each(field, names, |name| match capability::parse(name) {
                Ok(_) => Ok(()),
                Err(reason) => Err(SpecError::at(field, &reason.to_string())),
            })?;
        }
        each("seccomp", &self.seccomp, |profile| {
            match profile.as_os_str() == Self::UNCONFINED {
                true => Ok(()),
                false => absolute("seccomp", profile),
            }
        })?;
        for (field, paths) in [
            ("masked_paths", &self.masked_paths),
            ("read_only_paths", &self.read_only_paths),
        ] {
            let paths = paths.as_deref().unwrap_or_default();
            each(field, paths, |path| target(field, path))?;
        }
        each("apparmor", &self.apparmor, |profile| {
            name("apparmor", profile, MAX_NAME_BYTES)
        })?;
        each("userns", &self.userns, check_userns)?;
        each("ulimits", &self.ulimits, |(name, limit)| {
            check_ulimit(name, *limit)
        })
    }
}

impl ExecSpec {
    pub fn validate(&self) -> Checked {
        let has_program = self.command.first().is_some_and(|word| !word.is_empty());
        require(has_program, "command", "there is nothing to run")?;
        above_zero("timeout", self.timeout.map(|span| span.0.as_nanos() as u64))?;
        let reason = "a detached command has neither stdin nor a terminal";
        require(
            !self.detach || (self.stdin.is_none() && !self.tty),
            "detach",
            reason,
        )?;
        check_command(&self.command, &self.env, &self.cwd, &self.user)
    }
}

impl Update {
    pub fn validate(&self) -> Checked {
        names::check_endpoints(&self.endpoints)?;
        each("ports", self.ports.as_deref().unwrap_or_default(), |_| {
            Ok(())
        })?;
        self.limits.validate()
    }
}

impl Limits {
    pub fn validate(&self) -> Checked {
        let nanoseconds = |span: Span| span.0.as_nanos() as u64;
        above_zero("limits.memory", self.memory.map(|size| size.0))?;
        let starts = self.memory.is_none_or(|size| size.0 >= MIN_MEMORY_BYTES);
        let reason = "no process starts in less than 256k (a bare number is bytes; write 64m)";
        require(starts, "limits.memory", reason)?;
        above_zero("limits.disk", self.disk.map(|size| size.0))?;
        above_zero("limits.time", self.time.map(nanoseconds))?;
        above_zero("limits.cpu_time", self.cpu_time.map(nanoseconds))?;
        let pids = self.pids.map(|Pids(count)| count);
        require(
            pids != Some(0),
            "limits.pids",
            "it must be above 0, or -1 for no limit",
        )?;
        within("limits.pids", pids, 1..=Pids::UNLIMITED.0)?;
        within("limits.cpu_shares", self.cpu_shares, 2..=262_144)?;
        within("limits.swappiness", self.swappiness, 0..=100)?;
        within("limits.blkio_weight", self.blkio_weight, 10..=1000)?;
        if let (Some(kept), Some(most)) = (self.memory_reservation, self.memory) {
            let reason = format_args!("{kept} is above the memory limit of {most}");
            require(kept <= most, "limits.memory_reservation", reason)?;
        }
        check_cpu_list("limits.cpuset_cpus", self.cpuset_cpus.as_deref())?;
        check_cpu_list("limits.cpuset_mems", self.cpuset_mems.as_deref())?;
        check_rates("limits.device_weights", &self.device_weights)?;
        check_rates("limits.device_read_bps", &self.device_read_bps)?;
        check_rates("limits.device_write_bps", &self.device_write_bps)?;
        check_rates("limits.device_read_iops", &self.device_read_iops)?;
        check_rates("limits.device_write_iops", &self.device_write_iops)?;
        let pages = self.hugetlb.as_ref().map(BTreeMap::keys);
        each("limits.hugetlb", pages.unwrap_or_default(), |page| {
            let known = page
                .parse()
                .is_ok_and(|Size(bytes)| bytes > 4096 && bytes.is_power_of_two());
            let reason = format_args!("{page:?} is not a page size such as 2MB");
            require(known, "limits.hugetlb", reason)
        })
    }
}

/// Elsewhere zero often means no limit, so it is not taken to mean the tightest one.
fn above_zero(field: &str, value: Option<u64>) -> Checked {
    require(
        value != Some(0),
        field,
        "it must be above 0; for no limit, leave it out",
    )
}

fn check_command(
    command: &[String],
    env: &BTreeMap<String, String>,
    cwd: &Option<PathBuf>,
    name: &Option<String>,
) -> Checked {
    count("command", command.len(), MAX_KERNEL_STRINGS)?;
    (command.iter()).try_for_each(|word| text("command", word, MAX_WORD_BYTES))?;
    environment(env)?;
    each("cwd", cwd, |path| absolute("cwd", path))?;
    each("user", name, |name| user(name))
}

fn check_uts_name(field: &str, text: &str) -> Checked {
    name(field, text, MAX_HOSTNAME_BYTES)?;
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    require(text.chars().all(allowed), field, "use only A-Za-z0-9_.-")
}

fn check_health(check: &HealthCheck) -> Checked {
    let has_program = check.command.first().is_some_and(|word| !word.is_empty());
    require(has_program, "health.command", "there is nothing to run")?;
    words("health.command", &check.command)?;
    require(check.retries > 0, "health.retries", "it must be above 0")?;
    for (field, span) in [
        ("health.interval", check.interval),
        ("health.timeout", check.timeout),
        ("health.start_interval", check.start_interval),
    ] {
        let is_long_enough = span.0 >= HealthCheck::SHORTEST;
        require(is_long_enough, field, "it must be at least 1ms")?;
    }
    Ok(())
}

fn check_cpu_list(field: &str, list: Option<&str>) -> Checked {
    let Some(list) = list else { return Ok(()) };
    text(field, list, MAX_VALUE_BYTES)?;
    let reason = format_args!("{list:?} is not a list such as 0-3,7");
    require(is_cpu_list(list), field, reason)
}

fn check_rates<T>(field: &str, rates: &Option<BTreeMap<PathBuf, T>>) -> Checked {
    let Some(rates) = rates else { return Ok(()) };
    each(field, rates.keys(), |device| absolute(field, device))
}

fn check_userns(userns: &Userns) -> Checked {
    for (field, map) in [
        ("userns.uid_map", &userns.uid_map),
        ("userns.gid_map", &userns.gid_map),
    ] {
        count(field, map.len(), MAX_ID_RANGES)?;
        let fits = |range: &IdMap| {
            range.size > 0
                && range
                    .container
                    .max(range.host)
                    .checked_add(range.size)
                    .is_some()
        };
        require(
            map.iter().all(fits),
            field,
            "a range is empty or ends past 4294967294",
        )?;
        for side in [|range: &IdMap| range.container, |range: &IdMap| range.host] {
            let mut ranges: Vec<_> = map
                .iter()
                .map(|range| (side(range), side(range) + range.size))
                .collect();
            ranges.sort_unstable();
            let apart = ranges.windows(2).all(|pair| pair[0].1 <= pair[1].0);
            require(apart, field, "two ranges overlap")?;
        }
    }
    Ok(())
}

fn check_ulimit(name: &str, Ulimit { soft, hard }: Ulimit) -> Checked {
    if !Ulimit::NAMES.contains(&name) {
        let reason = format!("{name:?} is not one of {}", Ulimit::NAMES.join(", "));
        return Err(SpecError::at("ulimits", &reason));
    }
    require(
        soft.min(hard) >= -1,
        "ulimits",
        "write a number, or -1 for no limit",
    )?;
    let reason = format_args!("the soft limit of {name} is above its hard limit");
    require(soft as u64 <= hard as u64, "ulimits", reason)
}
