//! What `/proc` says about a running container.

use std::{fs, io, time::Duration};

use super::Service;

pub struct Process {
    pub pid: u32,
    pub parent: u32,
    pub uid: u32,
    pub cpu_time: Duration,
    /// Its arguments, or else its name in brackets.
    pub command: String,
}

/// The counters of one interface, in the order of `/proc/net/dev`.
pub struct Traffic {
    pub interface: String,
    pub counters: Vec<u64>,
}

impl Service {
    /// The processes that share their mount namespace with the process `first`.
    pub async fn processes(&self, first: i32) -> io::Result<Vec<Process>> {
        let listing = self.in_bulk(move |_| {
            let namespace = |pid: u32| fs::read_link(format!("/proc/{pid}/ns/mnt"));
            let own = namespace(first as u32)?;
            let entries = fs::read_dir("/proc")?.flatten();
            let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
            let members = pids.filter(|pid| namespace(*pid).is_ok_and(|other| other == own));
            Ok(members.filter_map(describe).collect())
        });
        listing.await
    }

    /// Of the interfaces in the network namespace of the process `pid`.
    pub async fn traffic(&self, pid: i32) -> Vec<Traffic> {
        let reading = self.on_disk(move |_| fs::read_to_string(format!("/proc/{pid}/net/dev")));
        let table = reading.await.unwrap_or_default();
        let rows = table.lines().filter_map(|line| line.trim().split_once(':'));
        let traffic = rows.map(|(interface, counters)| Traffic {
            interface: interface.into(),
            counters: counters.split_whitespace().flat_map(str::parse).collect(),
        });
        traffic.collect()
    }
}

fn describe(pid: u32) -> Option<Process> {
    let read = |name| {
        let bytes = fs::read(format!("/proc/{pid}/{name}")).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    };
    let stat = read("stat")?;
    let (start, rest) = stat.rsplit_once(") ")?;
    let fields = Vec::from_iter(rest.split(' '));
    let ticks: u64 = fields
        .get(11..13)?
        .iter()
        .flat_map(|ticks| ticks.parse::<u64>())
        .sum();
    let status = read("status")?;
    let uids = status.lines().find_map(|line| line.strip_prefix("Uid:"))?;
    Some(Process {
        pid,
        parent: fields.get(1)?.parse().ok()?,
        uid: uids.split_whitespace().next()?.parse().ok()?,
        cpu_time: Duration::from_secs(ticks / rustix::param::clock_ticks_per_second()),
        command: match read("cmdline")?.trim_end_matches('\0') {
            "" => format!("[{}]", start.split_once('(')?.1),
            words => words.replace('\0', " "),
        },
    })
}
