//! What a container uses, and which processes it has.

use std::{fs, io, time::Duration};

use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    api::docker::{
        Docker, Error, Result, blocking,
        http::{self, Call, Object},
        registry::{Container, Held},
        system,
    },
    engine::protocol::{Answer, Command},
    spec::{Network, Stats, Timestamp},
};

const INTERVAL: Duration = Duration::from_secs(1);

/// By interface, from the two lines of headings and the lines of counters in `/proc/net/dev`.
fn traffic(pid: i32) -> Object {
    const COLUMNS: [(usize, &str); 8] = [
        (0, "rx_bytes"),
        (1, "rx_packets"),
        (2, "rx_errors"),
        (3, "rx_dropped"),
        (8, "tx_bytes"),
        (9, "tx_packets"),
        (10, "tx_errors"),
        (11, "tx_dropped"),
    ];
    let table = fs::read_to_string(format!("/proc/{pid}/net/dev")).unwrap_or_default();
    let interfaces = table
        .lines()
        .filter_map(|line| line.trim().split_once(':'))
        .filter(|(name, _)| name.starts_with("eth"));
    let counters = |line: &str| {
        let numbers = Vec::from_iter(
            line.split_whitespace()
                .map(|it| it.parse::<u64>().unwrap_or(0)),
        );
        Value::from_iter(COLUMNS.map(|(column, name)| (name, numbers.get(column).copied())))
    };
    interfaces
        .map(|(name, line)| (name.into(), counters(line)))
        .collect()
}

/// All zero for a container that is not running.
async fn sample(docker: &Docker, it: &Container, before: &Value) -> Value {
    let (definition, cores) = (it.definition(), system::cores());
    let (stats, read) = match docker.order(it, |id| Command::Stats { id }).await {
        Ok(Answer::Stats(stats)) => (stats, Some(Timestamp::now())),
        _ => (Stats::default(), None),
    };
    let pid = docker
        .status(it)
        .and_then(|it| it.pid)
        .filter(|_| definition.spec.network != Network::Host);
    // Clients divide the container's time by the time that all cores have had.
    let clock = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    let all_cores = (clock.tv_sec as u64 * 1_000_000_000 + clock.tv_nsec as u64) * cores as u64;
    let cpu = json!({"cpu_usage": {"total_usage": (stats.usage.cpu_seconds.unwrap_or(0.0) * 1e9) as u64}, "system_cpu_usage": all_cores, "online_cpus": cores});
    let limit = definition
        .spec
        .limits
        .memory
        .map_or_else(system::memory_bytes, |it| it.0);
    json!({
        "id": it.id, "name": format!("/{}", definition.name), "read": http::time(read),
        "preread": before.get("read").cloned().unwrap_or_else(|| http::time(None).into()),
        "cpu_stats": cpu, "precpu_stats": before.get("cpu_stats").cloned().unwrap_or_else(|| json!({"cpu_usage": {"total_usage": 0}})),
        "memory_stats": {"usage": stats.memory_bytes.unwrap_or(0), "max_usage": stats.usage.peak_memory_bytes.unwrap_or(0), "limit": limit, "stats": {}},
        "pids_stats": {"current": stats.pids.unwrap_or(0)}, "blkio_stats": {"io_service_bytes_recursive": null}, "networks": pid.map(traffic).unwrap_or_default(),
    })
}

pub async fn stats(call: Call, it: Held) -> Result {
    let (streams, one_shot) = (
        call.text("stream").is_none() || call.flag("stream"),
        call.flag("one-shot"),
    );
    if streams && one_shot {
        return Err(Error::invalid("cannot have stream=true and one-shot=true"));
    }
    let docker = call.docker;
    let mut last = sample(&docker, &it, &Value::Null).await;
    if streams {
        return Ok(http::json_stream(async move |output| {
            while output.line(&last).await.is_ok() && !it.state.borrow().is_removed {
                sleep(INTERVAL).await;
                last = sample(&docker, &it, &last).await;
            }
        }));
    }
    if !one_shot && it.running().is_ok() {
        sleep(INTERVAL).await;
        last = sample(&docker, &it, &last).await;
    }
    Ok(http::json(&last))
}

/// As `ps -o uid,pid,ppid,time,args` has it.
fn process(pid: u32) -> Option<[String; 5]> {
    let read = |name| {
        fs::read(format!("/proc/{pid}/{name}"))
            .ok()
            .map(|it| String::from_utf8_lossy(&it).into_owned())
    };
    let (stat, status) = (read("stat")?, read("status")?);
    let (start, rest) = stat.rsplit_once(") ")?;
    let fields = Vec::from_iter(rest.split(' '));
    let ticks: u64 = fields
        .get(11..13)?
        .iter()
        .filter_map(|it| it.parse::<u64>().ok())
        .sum();
    let seconds = ticks / rustix::param::clock_ticks_per_second();
    let uid = status
        .lines()
        .find_map(|line| line.strip_prefix("Uid:"))?
        .split_whitespace()
        .next()?;
    let command = match read("cmdline")?.trim_end_matches('\0') {
        "" => format!("[{}]", start.split_once('(')?.1),
        words => words.replace('\0', " "),
    };
    Some([
        uid.into(),
        pid.to_string(),
        fields.get(1)?.to_string(),
        format!(
            "{:02}:{:02}:{:02}",
            seconds / 3600,
            seconds / 60 % 60,
            seconds % 60
        ),
        command,
    ])
}

pub async fn top(call: Call, it: Held) -> Result {
    if let Some(arguments) = call.text("ps_args").filter(|it| *it != "-ef") {
        return Err(Error::unsupported(format_args!("ps_args {arguments:?}")));
    }
    let first = call
        .docker
        .status(&it)
        .and_then(|it| it.pid)
        .ok_or_else(|| it.not_running())?;
    let processes = blocking(move || {
        let namespace = |pid: u32| fs::read_link(format!("/proc/{pid}/ns/mnt"));
        let (own, entries) = (namespace(first as u32)?, fs::read_dir("/proc")?.flatten());
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        io::Result::Ok(Vec::from_iter(
            pids.filter(|pid| namespace(*pid).is_ok_and(|it| it == own))
                .filter_map(process),
        ))
    });
    Ok(http::json(
        &json!({"Titles": ["UID", "PID", "PPID", "TIME", "CMD"], "Processes": processes.await?}),
    ))
}
