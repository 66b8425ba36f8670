//! What `/proc` says about a running container.

use std::{collections::HashSet, fs, io, time::Duration};

use super::{ApiError, Code, Service};
use crate::{
    spawn::Helper,
    spec::{Exit, text::printable},
};

const PS_DEADLINE: Duration = Duration::from_secs(30);
/// It lists all processes of the host.
const PS_BYTES: usize = 64 << 20;

/// What `ps` prints.
pub struct ProcessTable {
    pub titles: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

/// The counters of one interface, in the order of `/proc/net/dev`.
pub struct Traffic {
    pub interface: String,
    pub counters: Vec<u64>,
}

impl Service {
    /// The processes that share their mount namespace with the process `first`, as the host's `ps`
    /// shows them with these `arguments`.
    pub async fn processes(&self, first: i32, arguments: &str) -> Result<ProcessTable, ApiError> {
        let members = self.in_bulk(move |_| members(first)).await;
        let members = members.map_err(|_| Code::WrongState.because("the container has ended"))?;
        // As in Docker: `ps` need not read the whole host, unless its arguments do not go with a list.
        let pids = Vec::from_iter(members.iter().map(i32::to_string)).join(",");
        let text = match ps(&format!("{arguments} -q {pids}")).await {
            Ok(text) => text,
            Err(_) => ps(arguments).await?,
        };
        let table = self
            .in_bulk(move |_| ProcessTable::of(&text, &members))
            .await;
        table.ok_or_else(|| Code::InvalidRequest.because("Couldn't find PID field in ps output"))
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

async fn ps(arguments: &str) -> Result<String, ApiError> {
    let ps = Helper {
        program: "ps".into(),
        args: arguments.split_whitespace().map(Into::into).collect(),
        deadline: PS_DEADLINE,
        max_output: PS_BYTES,
        ..Helper::default()
    };
    // The ring's operations stay on this thread, which a handler need not.
    let ran = tokio::task::spawn_local(ps.run()).await;
    let ran = ran.expect("running a program does not panic");
    let output = ran.map_err(|error| Code::Internal.because(format!("ps: {error}")))?;
    if output.exit != Exit::Code(0) {
        let said = String::from_utf8_lossy(&output.stderr);
        let said = printable(said.lines().next().unwrap_or_default());
        return Err(Code::InvalidRequest.because(format!("ps: {said}")));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

fn members(first: i32) -> io::Result<HashSet<i32>> {
    let namespace = |pid: i32| fs::read_link(format!("/proc/{pid}/ns/mnt"));
    let own = namespace(first)?;
    let entries = fs::read_dir("/proc")?.flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let members = pids.filter(|pid| namespace(*pid).is_ok_and(|other| other == own));
    Ok(members.collect())
}

impl ProcessTable {
    /// `None` if `text` has no column of pids. The last column may have spaces.
    fn of(text: &str, members: &HashSet<i32>) -> Option<Self> {
        let mut lines = text.lines();
        let titles = Vec::from_iter(lines.next()?.split_whitespace().map(String::from));
        let pid_column = titles.iter().position(|title| title == "PID")?;
        let mut rows = Vec::new();
        let mut is_member = false;
        for line in lines {
            let mut words = line.split_whitespace();
            let mut row = Vec::from_iter(words.by_ref().take(titles.len() - 1).map(String::from));
            row.push(Vec::from_iter(words).join(" "));
            // The line of a thread has a dash there, and follows that of its process.
            if let Some(pid) = row.get(pid_column).filter(|pid| *pid != "-") {
                is_member = pid.parse().is_ok_and(|pid| members.contains(&pid));
            }
            rows.extend((is_member && row.len() == titles.len()).then_some(row));
        }
        Some(Self { titles, rows })
    }
}
