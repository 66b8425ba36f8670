//! `state`, `list`, `ps` and `events`.

use std::{collections::BTreeMap, fs, io::ErrorKind, path::Path, time::Duration};

use serde::Serialize;
use serde_json::json;

use super::{
    Error, OCI_VERSION, Result,
    arguments::Format,
    cannot,
    container::{Container, Status},
    log, print, refuse,
};
use crate::{
    spawn::Helper,
    spec::{Exit, Span, Timestamp, text::printable},
};

/// Its fields are in the order of runc's.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Summary {
    oci_version: &'static str,
    id: String,
    pid: i32,
    status: Status,
    bundle: String,
    rootfs: String,
    created: Timestamp,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    annotations: BTreeMap<String, String>,
    owner: String,
}

async fn summary(container: &Container) -> Result<Summary> {
    let (record, status) = (&container.record, container.status().await?);
    let process = record.process.filter(|_| status != Status::Stopped);
    Ok(Summary {
        oci_version: OCI_VERSION,
        id: container.id.clone(),
        pid: process.map_or(0, |process| process.pid),
        status,
        bundle: record.bundle.to_string_lossy().into_owned(),
        rootfs: record.rootfs.to_string_lossy().into_owned(),
        created: record.created,
        annotations: record.annotations.clone(),
        owner: String::new(),
    })
}

pub async fn state(container: &Container) -> Result {
    let state = serde_json::to_string_pretty(&summary(container).await?);
    print(state.map_err(cannot("encode the state"))?)
}

pub async fn list(root: &Path, format: Format, quiet: bool) -> Result {
    let entries = match fs::read_dir(root) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        entries => Some(entries.map_err(cannot(format_args!("read {root:?}")))?),
    };
    let folders = entries
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.path().is_dir());
    let mut ids: Vec<_> = folders
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect();
    ids.sort();
    let users = fs::read_to_string("/etc/passwd").unwrap_or_default();
    let mut summaries = Vec::new();
    for id in ids {
        match Container::find(root, &id).await {
            Ok(Some(container)) => summaries.push(Summary {
                owner: user_name(&users, container.owner()),
                ..summary(&container).await?
            }),
            Ok(None) => {}
            Err(error) => log::warn(format_args!("{id}: {error}")),
        }
    }
    match format {
        _ if quiet => summaries.iter().try_for_each(|summary| print(&summary.id)),
        // As Go writes an empty list.
        Format::Json if summaries.is_empty() => print("null"),
        Format::Json => {
            print(serde_json::to_string(&summaries).map_err(cannot("encode the list"))?)
        }
        Format::Table => print_table(&summaries),
    }
}

fn user_name(users: &str, uid: u32) -> String {
    let uid = uid.to_string();
    let line = users
        .lines()
        .find(|line| line.split(':').nth(2) == Some(&uid));
    line.and_then(|line| line.split(':').next())
        .map_or_else(|| format!("#{uid}"), String::from)
}

fn print_table(summaries: &[Summary]) -> Result {
    let mut rows = vec![["ID", "PID", "STATUS", "BUNDLE", "CREATED", "OWNER"].map(String::from)];
    rows.extend(summaries.iter().map(|it| {
        let cells: [&dyn ToString; 6] = [
            &it.id,
            &it.pid,
            &it.status,
            &it.bundle,
            &it.created,
            &it.owner,
        ];
        cells.map(|cell| printable(&cell.to_string()).into_owned())
    }));
    let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [_; 6] = std::array::from_fn(|column| (widest(column).unwrap_or(0) + 3).max(12));
    rows.iter().try_for_each(|row| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}"));
        print(cells.collect::<String>().trim_end())
    })
}

pub async fn ps(container: &Container, format: Format, options: &[String]) -> Result {
    let cgroup = container.cgroup()?;
    if cgroup.directories().is_empty() {
        return refuse("the container has no cgroup to list the processes of");
    }
    let pids = cgroup.pids().await.map_err(cannot("list the processes"))?;
    if format == Format::Json {
        return print(json!(pids));
    }
    let ps = Helper {
        program: "ps".into(),
        args: if options.is_empty() {
            vec!["-ef".into()]
        } else {
            options.iter().map(Into::into).collect()
        },
        env: std::env::vars_os().collect(),
        deadline: Duration::from_secs(60),
        max_output: 256 << 20,
        ..Helper::default()
    };
    let output = ps
        .run()
        .await
        .map_err(|error| Error(format!("ps: {error}")))?;
    if output.exit != Exit::Code(0) {
        let complaint = String::from_utf8_lossy(&output.stderr);
        return refuse(format!(
            "ps: {}",
            complaint.lines().next().unwrap_or("it failed")
        ));
    }
    let table = String::from_utf8_lossy(&output.stdout);
    let (heading, lines) = table.split_once('\n').unwrap_or((&table, ""));
    let Some(column) = heading.split_whitespace().position(|name| name == "PID") else {
        return refuse("couldn't find PID field in ps output");
    };
    let pid = |line: &str| line.split_whitespace().nth(column)?.parse().ok();
    let inside = lines
        .lines()
        .filter(|line| pid(line).is_some_and(|pid| pids.contains(&pid)));
    [heading].into_iter().chain(inside).try_for_each(print)
}

pub async fn events(container: &Container, Span(interval): Span, once: bool) -> Result {
    if interval.is_zero() {
        return refuse("duration interval must be greater than 0");
    }
    let Some(process) = container.process().await? else {
        return refuse(format!("container with id {} is not running", container.id));
    };
    let (cgroup, id) = (container.cgroup()?, &container.id);
    let stats = async || print(json!({"type": "stats", "id": id, "data": cgroup.details().await}));
    if once {
        return stats().await;
    }
    let reported = std::cell::Cell::new(cgroup.count_oom_kills().await);
    let oom = async || {
        let kills = cgroup.count_oom_kills().await;
        if kills <= reported.replace(kills) {
            return Ok(());
        }
        print(json!({"type": "oom", "id": id}))
    };
    let each_interval = async {
        loop {
            tokio::time::sleep(interval).await;
            stats().await?;
        }
    };
    let each_kill = async {
        loop {
            cgroup.watch_oom().await;
            oom().await?;
        }
    };
    tokio::select! {
        failed = each_interval => failed,
        failed = each_kill => failed,
        // The kill of the first process can be seen after its end.
        _ = process.wait() => oom().await,
    }
}
