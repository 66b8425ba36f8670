//! What a container uses, and which processes it has.

use std::{sync::Arc, time::Duration};

use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    api::docker::{
        Error, Result,
        http::{self, Call, Object},
        system,
    },
    engine::protocol::{Answer, Command},
    service::{Service, workload::Workload},
    spec::{Network, Stats, Timestamp},
};

const INTERVAL: Duration = Duration::from_secs(1);
/// The columns of `/proc/net/dev` that Docker shows.
const COUNTERS: [(usize, &str); 8] = [
    (0, "rx_bytes"),
    (1, "rx_packets"),
    (2, "rx_errors"),
    (3, "rx_dropped"),
    (8, "tx_bytes"),
    (9, "tx_packets"),
    (10, "tx_errors"),
    (11, "tx_dropped"),
];

async fn traffic(service: &Service, container: &Workload) -> Object {
    let pid = container.live_view().and_then(|view| view.outline().pid);
    let Some(pid) = pid.filter(|_| container.definition().spec.network != Network::Host) else {
        return Object::new();
    };
    let interfaces = service.traffic(pid).await.into_iter();
    let shown = interfaces
        .filter(|traffic| traffic.interface.starts_with("eth"))
        .map(|traffic| {
            let counters =
                COUNTERS.map(|(column, name)| (name, traffic.counters.get(column).copied()));
            (traffic.interface, Value::from_iter(counters))
        });
    shown.collect()
}

/// All zero for a container that is not running.
async fn sample(service: &Service, container: &Workload, before: &Value) -> Value {
    let definition = container.definition();
    let (stats, read) = match container.order(|id| Command::Stats { id }).await {
        Ok(Answer::Stats(stats)) => (stats, Some(Timestamp::now())),
        _ => (Stats::default(), None),
    };
    // Clients divide the container's time by the time that all cores have had.
    let clock = clock_gettime(ClockId::Monotonic);
    let all_cores =
        (clock.tv_sec as u64 * 1_000_000_000 + clock.tv_nsec as u64) * service.cores as u64;
    let networks = traffic(service, container).await;
    json!({
        "id": container.id,
        "name": format!("/{}", definition.name),
        "read": http::time(read),
        "preread": before.get("read").unwrap_or(&http::time(None).into()),
        "cpu_stats": {
            "cpu_usage": {"total_usage": (stats.usage.cpu_seconds.unwrap_or(0.0) * 1e9) as u64},
            "system_cpu_usage": all_cores,
            "online_cpus": service.cores,
        },
        "precpu_stats": before.get("cpu_stats").unwrap_or(&json!({"cpu_usage": {"total_usage": 0}})),
        "memory_stats": {
            "usage": stats.memory_bytes.unwrap_or(0),
            "max_usage": stats.usage.peak_memory_bytes.unwrap_or(0),
            "limit": definition.spec.limits.memory.map_or_else(system::memory_bytes, |size| size.0),
            "stats": {},
        },
        "pids_stats": {"current": stats.pids.unwrap_or(0)},
        "blkio_stats": {"io_service_bytes_recursive": null},
        "networks": networks,
    })
}

pub async fn stats(call: Call, container: Arc<Workload>) -> Result {
    let streams = call.text("stream").is_none() || call.flag("stream");
    let one_shot = call.flag("one-shot");
    if streams && one_shot {
        return Err(Error::invalid("cannot have stream=true and one-shot=true"));
    }
    let service = call.service;
    let mut last = sample(&service, &container, &Value::Null).await;
    if streams {
        return Ok(http::json_stream(async move |output| {
            while output.line(&last).await.is_ok() && !container.state().is_gone {
                sleep(INTERVAL).await;
                last = sample(&service, &container, &last).await;
            }
        }));
    }
    if !one_shot && container.running().is_ok() {
        sleep(INTERVAL).await;
        last = sample(&service, &container, &last).await;
    }
    Ok(http::json(&last))
}

pub async fn top(call: Call, container: Arc<Workload>) -> Result {
    if let Some(arguments) = call.text("ps_args").filter(|arguments| *arguments != "-ef") {
        return Err(Error::unsupported(format_args!("ps_args {arguments:?}")));
    }
    let first = container.live_view().and_then(|view| view.outline().pid);
    let processes = call
        .service
        .processes(first.ok_or_else(|| container.not_running())?)
        .await?;
    let rows = processes.into_iter().map(|process| {
        let seconds = process.cpu_time.as_secs();
        [
            process.uid.to_string(),
            process.pid.to_string(),
            process.parent.to_string(),
            format!(
                "{:02}:{:02}:{:02}",
                seconds / 3600,
                seconds / 60 % 60,
                seconds % 60
            ),
            process.command,
        ]
    });
    let titles = ["UID", "PID", "PPID", "TIME", "CMD"];
    Ok(http::json(
        &json!({"Titles": titles, "Processes": Vec::from_iter(rows)}),
    ))
}
