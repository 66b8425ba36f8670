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

/// `counters` are those of `runc events`, or null.
fn cpu(service: &Service, stats: &Stats, counters: &Value) -> Value {
    let total = stats.usage.cpu_seconds.unwrap_or(0.0) * 1e9;
    // The cgroup's split into the two modes is coarse, and may include earlier containers.
    let [kernel, user] =
        ["kernel", "user"].map(|mode| counters["usage"][mode].as_f64().unwrap_or(0.0));
    let in_kernel = total * kernel / (kernel + user).max(1.0);
    // Clients divide the container's time by the time that all cores have had.
    let clock = clock_gettime(ClockId::Monotonic);
    let all_cores =
        (clock.tv_sec as u64 * 1_000_000_000 + clock.tv_nsec as u64) * service.cores as u64;
    let throttling = |name| counters["throttling"][name].as_u64().unwrap_or(0);
    let mut cpu = json!({
        "cpu_usage": {
            "total_usage": total as u64,
            "usage_in_kernelmode": in_kernel as u64,
            "usage_in_usermode": (total - in_kernel) as u64,
        },
        "system_cpu_usage": all_cores,
        "online_cpus": service.cores,
        "throttling_data": {
            "periods": throttling("periods"),
            "throttled_periods": throttling("throttledPeriods"),
            "throttled_time": throttling("throttledTime"),
        },
    });
    if let Some(each) = (counters["usage"]["percpu"].as_array()).filter(|each| !each.is_empty()) {
        cpu["cpu_usage"]["percpu_usage"] = each.clone().into();
    }
    cpu
}

/// All zero for a container that is not running.
async fn sample(service: &Service, container: &Workload, before: &Value) -> Value {
    let definition = container.definition();
    let (stats, counters) = tokio::join!(
        container.order(|id| Command::Stats { id }),
        container.order(|id| Command::Counters { id }),
    );
    let (stats, read) = match stats {
        Ok(Answer::Stats(stats)) => (stats, Some(Timestamp::now())),
        _ => (Stats::default(), None),
    };
    let counters = match counters {
        Ok(Answer::Counters(counters)) => counters,
        _ => Value::Null,
    };
    let memory = &counters["memory"];
    let networks = traffic(service, container).await;
    json!({
        "id": container.id,
        "name": format!("/{}", definition.name),
        "read": http::time(read),
        "preread": before.get("read").unwrap_or(&http::time(None).into()),
        "num_procs": 0,
        "cpu_stats": cpu(service, &stats, &counters["cpu"]),
        "precpu_stats": before.get("cpu_stats").unwrap_or(&json!({"cpu_usage": {"total_usage": 0}})),
        "memory_stats": {
            "usage": stats.memory_bytes.unwrap_or(0),
            "max_usage": stats.usage.peak_memory_bytes.unwrap_or(0),
            "failcnt": memory["usage"]["failcnt"].as_u64().unwrap_or(0),
            "limit": definition.spec.limits.memory.map_or_else(system::memory_bytes, |size| size.0),
            // Clients take the page cache out of the usage by these.
            "stats": memory["raw"].as_object().cloned().unwrap_or_default(),
        },
        "pids_stats": {
            "current": stats.pids.unwrap_or(0),
            "limit": counters["pids"]["limit"].as_u64().unwrap_or(0),
        },
        "blkio_stats": {
            "io_service_bytes_recursive": counters["blkio"]["ioServiceBytesRecursive"],
            "io_serviced_recursive": counters["blkio"]["ioServicedRecursive"],
        },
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
    let first = container.live_view().and_then(|view| view.outline().pid);
    let first = first.ok_or_else(|| container.not_running())?;
    let arguments = call.text("ps_args").unwrap_or("-ef");
    let table = call.service.processes(first, arguments).await?;
    Ok(http::json(
        &json!({"Titles": table.titles, "Processes": table.rows}),
    ))
}
