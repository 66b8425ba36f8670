//! Why a flag's or a field's text is not a value of its type. Each variant has the text.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ValueError {
    #[error("{0:?} is not an id: use 1 to {1} of A-Za-z0-9_.-, starting with a letter or digit")]
    Id(String, usize),
    #[error("{0:?} is not none, host, container:ID or the name of a network")]
    Network(String),
    #[error("{0:?} is not a port from 1 to 65535 or a rising range such as 31000-31005")]
    PortRange(String),
    #[error("{0:?} is not [[HOST_IP:]HOST_PORT:]CONTAINER_PORT[/tcp|udp|sctp]")]
    Publish(String),
    #[error("{0:?} is not an Ethernet address such as 02:42:0a:57:00:02")]
    Mac(String),
    #[error("{0:?} is not the name of an interface: up to 15 letters, digits, _, - and .")]
    InterfaceName(String),
    #[error("{0:?} is not a sysctl of an interface, such as net.ipv4.conf.IFNAME.rp_filter")]
    InterfaceSysctl(String),
    #[error("{0:?} is not no, always, unless-stopped, on-failure or on-failure:N")]
    Restart(String),
    #[error("{0:?} is not NAME:ADDRESS, such as db:10.0.0.5")]
    HostEntry(String),
    #[error("{0:?} is not a device cgroup rule such as \"c 7:* rwm\"")]
    DeviceAccess(String),
    #[error("{0:.40?} is not all, a count, or a list such as device=0,2")]
    Gpus(String),
    #[error("{0:?} is not a signal: write a name such as TERM, or 1 to 64")]
    Signal(String),
    #[error("{0:?} is not a size: write bytes, or 512k, 64m, 1.5g")]
    Size(String),
    #[error("{0:?} is too large: sizes end at 8 EiB")]
    TooLarge(String),
    #[error("{0:?} is not a time: write seconds, or 250ms, 30s, 1m30s")]
    Span(String),
    #[error("{0:?} is too long: times end at 3650 days")]
    TooLong(String),
    #[error("{0:?} is not a number of CPUs from 0.01 to 100000, such as 0.5")]
    Cpus(String),
    #[error("{0:?} is not a number of processes, or -1 for no limit")]
    Pids(String),
    #[error("{0:?} is not a whole number, or unlimited")]
    Ulimit(String),
    #[error("{0:?} is not an RFC 3339 time with a zone, such as 2026-01-05T10:00:00Z")]
    Timestamp(String),
    #[error("{0:?} is not a capability: see capabilities(7)")]
    Capability(String),
    #[error("{0:?} is not a capability: did you mean {1}?")]
    MisspelledCapability(String, &'static str),
}
