//! The flags that make a spec, shared by the commands that take one.

mod environment;
mod limits;
mod mount;
mod policy;
mod privileges;
#[cfg(test)]
mod tests;
mod values;

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::PathBuf,
};

use clap::{ArgAction, Args, ValueHint};

pub use environment::EnvFlags;
pub use limits::LimitFlags;
use mount::MountFlag;
pub use values::{label, ulimit};

use super::Result;
use crate::spec::{
    Collect, Dns, Endpoint, Fetch, HostEntry, Id, LogRotate, Mount, Network, OpenStdin, Publish,
    Signal, Size, Span, Spec, Stdin, Timestamp, Tmpfs, Ulimit, Update,
};

/// What relative paths start from. If it has been removed they stay relative, and are refused.
pub fn here() -> PathBuf {
    std::env::current_dir().unwrap_or_default()
}

#[derive(Args)]
#[command(disable_help_flag = true)]
pub struct SpecFlags {
    /// The program and its arguments; an image or bundle can supply them
    #[arg(trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<String>,
    /// Its name: 1 to 128 of A-Za-z0-9_.- [default: generated]
    #[arg(long, alias = "name")]
    id: Option<Id>,
    /// Attach a label; repeatable
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = values::label)]
    label: Vec<(String, String)>,
    /// Keep its record, logs and sandbox until `sortie rm`
    #[arg(long)]
    keep: bool,
    /// Never start it after this RFC 3339 time
    #[arg(long, value_name = "TIME")]
    start_by: Option<Timestamp>,
    /// Print help
    // Without -h, which is the host name, as in Docker.
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,
    #[command(flatten)]
    process: ProcessFlags,
    #[command(flatten)]
    files: FileFlags,
    #[command(flatten)]
    limits: LimitFlags,
    #[command(flatten)]
    network: NetworkFlags,
    #[command(flatten)]
    privileges: privileges::PrivilegeFlags,
    #[command(flatten)]
    policy: policy::PolicyFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Process")]
struct ProcessFlags {
    /// Replace the image's entrypoint; '' clears it
    #[arg(long, value_name = "PROGRAM")]
    entrypoint: Option<String>,
    #[command(flatten)]
    env: EnvFlags,
    /// Where the command starts [default: the image's, else /sandbox]
    #[arg(short, long, alias = "cwd", value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// By number, or by a name in the container's root [default: the image's, else root]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// A further group of that user; repeatable
    #[arg(long, value_name = "GROUP")]
    group_add: Vec<String>,
    /// In the server, keep stdin open for `sortie attach`; `run` always passes its own on
    #[arg(short, long)]
    interactive: bool,
    /// Make the kernel more or less ready to kill it for memory, from -1000 to 1000
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    oom_score_adj: Option<i32>,
    /// Its host name [default: the id]
    #[arg(short, long, value_name = "NAME")]
    hostname: Option<String>,
    /// Its NIS domain name
    #[arg(long, value_name = "NAME")]
    domainname: Option<String>,
    /// Take stdin from this file
    #[arg(long, value_name = "FILE")]
    stdin: Option<PathBuf>,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// Make the command itself PID 1
    #[arg(long)]
    no_init: bool,
    /// Put the init under a bundle's command too
    #[arg(long, conflicts_with = "no_init")]
    init: bool,
    /// What a stop sends first [default: TERM]
    #[arg(long, value_name = "SIGNAL")]
    stop_signal: Option<Signal>,
    /// How long a stop waits before it kills [default: 10s]
    #[arg(long, alias = "stop-timeout", value_name = "TIME")]
    stop_grace: Option<Span>,
    /// Set a resource limit, such as nofile=1024:4096 or stack=256m; repeatable
    #[arg(long, value_name = "NAME=SOFT[:HARD]", value_parser = values::ulimit)]
    ulimit: Vec<(String, Ulimit)>,
}

#[derive(Args)]
#[command(next_help_heading = "Files")]
struct FileFlags {
    /// Take the root from an image, which is pulled if it is missing
    #[arg(long, value_name = "REF")]
    image: Option<String>,
    /// Take the root from a directory, which is never written to [default: the host's programs]
    #[arg(long, value_name = "DIR")]
    rootfs: Option<PathBuf>,
    /// Run an OCI bundle exactly as its config.json says
    #[arg(long, value_name = "DIR")]
    bundle: Option<PathBuf>,
    /// Keep what it writes over its image under this name, and begin with what is kept there
    #[arg(long, value_name = "NAME")]
    layer: Option<Id>,
    /// The size of /dev/shm [default: 64m]
    #[arg(long, value_name = "SIZE")]
    shm_size: Option<Size>,
    /// Make an image or rootfs read-only
    #[arg(long)]
    read_only: bool,
    /// Add what Docker adds to an image or rootfs, such as /.dockerenv
    #[arg(long)]
    docker_files: bool,
    /// Mount a host path; the options are ro, a propagation such as rslave, and parent for a path in
    /// the parent's sandbox; repeatable
    #[arg(short, long, value_name = "SOURCE:TARGET[:OPTIONS]", value_parser = values::volume)]
    volume: Vec<Mount>,
    /// Mount a named volume, a host path or a tmpfs, such as type=volume,source=data,target=/data;
    /// repeatable
    #[arg(long, value_name = "KEY=VALUE,...", value_parser = mount::parse)]
    mount: Vec<MountFlag>,
    /// Mount a tmpfs, such as /cache:size=64m; repeatable
    #[arg(long, value_name = "TARGET[:OPTIONS]", value_parser = values::tmpfs)]
    tmpfs: Vec<Tmpfs>,
    /// Put a URL or host file into the sandbox first; add ,sha256=HEX ,extract or ,to=PATH;
    /// repeatable
    #[arg(long, value_name = "URL[,OPTIONS]", value_parser = values::fetch)]
    fetch: Vec<Fetch>,
    /// Copy out a file, directory or pattern at the end; add ,max=SIZE or ,optional, or write
    /// PATH,as=blob; repeatable
    #[arg(long, value_name = "PATH:TO[,OPTIONS]", value_parser = values::collect)]
    collect: Vec<Collect>,
    /// Rotate each log at this size
    #[arg(long, value_name = "SIZE")]
    log_size: Option<Size>,
    /// How many files of each log to keep [default: 2]
    #[arg(long, value_name = "N", requires = "log_size")]
    log_files: Option<u32>,
}

#[derive(Args)]
#[command(next_help_heading = "Network and pod")]
struct NetworkFlags {
    /// none, host, bridge, container:ID, one from `sortie network create`, or the name of a CNI network
    #[arg(long, alias = "net", value_name = "NAME", default_value_t)]
    network: Network,
    /// A name beside its id by which others on a created network find it; repeatable
    #[arg(long, value_name = "NAME")]
    network_alias: Vec<String>,
    /// Its address on a created network
    #[arg(long, value_name = "ADDRESS")]
    ip: Option<Ipv4Addr>,
    /// The same for IPv6
    #[arg(long, value_name = "ADDRESS")]
    ip6: Option<Ipv6Addr>,
    /// Add a line to /etc/hosts; repeatable
    #[arg(long, value_name = "NAME:ADDRESS")]
    add_host: Vec<HostEntry>,
    /// A name server in place of the host's; repeatable
    #[arg(long, value_name = "ADDRESS")]
    dns: Vec<IpAddr>,
    /// A search domain in place of the host's; repeatable
    #[arg(long, value_name = "DOMAIN")]
    dns_search: Vec<String>,
    /// An option of the resolver in place of the host's; repeatable
    #[arg(long, value_name = "OPTION")]
    dns_option: Vec<String>,
    /// Let it write to its /etc/hosts, /etc/hostname and /etc/resolv.conf
    #[arg(long)]
    writable_names: bool,
    /// Forward host ports, such as 8080:80, 127.0.0.1:53:53/udp or 7000-7009:6000-6009; a port alone
    /// gets a free one; repeatable
    #[arg(short, long, value_name = "MAPPING", value_parser = values::publish)]
    publish: Vec<Box<[Publish]>>,
    /// Pass a capability argument to the CNI plugins; repeatable
    #[arg(long, value_name = "NAME=JSON", value_parser = values::network_arg)]
    network_arg: Vec<(String, serde_json::Value)>,
    /// Start a parent for other containers, with no command of its own
    #[arg(long)]
    pod: bool,
    /// Share this container's network and IPC, and live under its limits
    #[arg(long, value_name = "ID")]
    parent: Option<Id>,
    /// End the parent when this container ends
    #[arg(long)]
    essential: bool,
}

impl SpecFlags {
    pub fn env(&self) -> &EnvFlags {
        &self.process.env
    }
    pub fn id(&self) -> Option<&Id> {
        self.id.as_ref()
    }

    /// A valid spec, with absolute host paths.
    pub fn into_spec(self) -> Result<Spec> {
        let mut spec = self.assemble()?;
        spec.make_absolute(&here());
        spec.validate()?;
        if serde_json::to_vec(&spec).is_ok_and(|json| json.len() > Spec::MAX_BYTES) {
            let limit = Size(Spec::MAX_BYTES as u64);
            return Err(format!("the spec is larger than the limit of {limit}").into());
        }
        Ok(spec)
    }

    /// As the flags have it, unchecked.
    pub fn assemble(self) -> Result<Spec> {
        let Self {
            process,
            mut files,
            network,
            privileges,
            ..
        } = self;
        let Update { limits, ports, .. } = self.limits.into_update()?;
        for flag in files.mount {
            match flag {
                MountFlag::Mount(mount) => files.volume.push(mount),
                MountFlag::Tmpfs(tmpfs) => files.tmpfs.push(tmpfs),
            }
        }
        let mut endpoints = None;
        if !network.network_alias.is_empty() || network.ip.is_some() || network.ip6.is_some() {
            let name = network.network.to_string().parse();
            endpoints = Some(vec![Endpoint {
                aliases: network.network_alias,
                address: network.ip,
                address6: network.ip6,
                ..Endpoint::on(name.map_err(|_| "only a bridge network has aliases and addresses")?)
            }]);
        }
        let one_word = |word: String| Vec::from_iter((!word.is_empty()).then_some(word));
        Ok(Spec {
            id: self.id,
            command: self.command,
            entrypoint: process.entrypoint.map(one_word),
            rootfs: files.rootfs,
            image: files.image,
            bundle: files.bundle,
            env: process.env.into_variables()?,
            cwd: process.workdir,
            user: process.user,
            hostname: process.hostname,
            domainname: process.domainname,
            groups: process.group_add,
            open_stdin: (process.interactive && process.stdin.is_none()).then_some(OpenStdin::Once),
            stdin: process.stdin.map(Stdin::Path),
            terminal_size: None,
            tty: process.tty,
            mounts: files.volume,
            tmpfs: files
                .tmpfs
                .into_iter()
                .chain(files.shm_size.map(Tmpfs::shared_memory))
                .collect(),
            layer: files.layer,
            docker_files: files.docker_files,
            writable_names: network.writable_names,
            read_only: files.read_only,
            files: Vec::new(),
            fetch: files.fetch,
            collect: files.collect,
            limits,
            ulimits: process.ulimit.into_iter().collect(),
            log_rotate: files.log_size.map(|size| LogRotate {
                size,
                files: files.log_files.unwrap_or_else(LogRotate::default_files),
            }),
            log_times: false,
            network: network.network,
            endpoints,
            extra_hosts: network.add_host,
            dns: Dns {
                servers: network.dns,
                search: network.dns_search,
                options: network.dns_option,
            },
            publish: network.publish.concat(),
            network_args: network.network_arg.into_iter().collect(),
            ports,
            parent: network.parent,
            essential: network.essential,
            pod: network.pod,
            init: (process.init || process.no_init).then_some(process.init),
            oom_score_adj: process.oom_score_adj,
            stop_signal: process.stop_signal,
            stop_grace: process.stop_grace,
            restart: self.policy.restart,
            health: self.policy.into_health_check(),
            keep: self.keep,
            start_by: self.start_by,
            labels: self.label.into_iter().collect(),
            ..privileges.into_spec()
        })
    }
}
