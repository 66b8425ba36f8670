//! What the server says about itself and its host.

use std::ffi::CStr;

use axum::response::{IntoResponse, Response};
use serde_json::json;

use super::{
    Result, containers,
    http::{self, Call},
    images,
    routes::{NEWEST, OLDEST},
    volumes,
};
use crate::{
    cgroup::Mode,
    rootfs::CDI_FOLDERS,
    service::workload::Phase,
    spec::{Digest, Platform, Timestamp},
};

/// The release of Docker that brought the newest API that is spoken. Clients compare it to learn
/// what they may ask for.
const DOCKER_VERSION: &str = "27.3.0";

pub fn memory_bytes() -> u64 {
    let host = rustix::system::sysinfo();
    host.totalram * u64::from(host.mem_unit)
}

fn text(name: &CStr) -> String {
    name.to_string_lossy().into()
}

pub fn ping() -> Response {
    (
        [
            ("cache-control", "no-cache, no-store, must-revalidate"),
            ("swarm", "inactive"),
            ("builder-version", "2"),
        ],
        "OK",
    )
        .into_response()
}

pub fn version() -> Response {
    let mut version = json!({
        "ApiVersion": format!("1.{NEWEST}"), "MinAPIVersion": format!("1.{OLDEST}"),
        "Os": "linux", "Arch": Platform::HOST.architecture,
        "KernelVersion": text(rustix::system::uname().release()), "GitCommit": "", "GoVersion": "",
    });
    version["Components"] = json!([{"Name": "Engine", "Version": DOCKER_VERSION, "Details": version}, {"Name": "sortie", "Version": env!("CARGO_PKG_VERSION")}]);
    (version["Version"], version["Platform"]) = (DOCKER_VERSION.into(), json!({"Name": "sortie"}));
    http::json(&version)
}

pub async fn info(call: Call) -> Result {
    let service = &call.service;
    let host = rustix::system::uname();
    let directory = service.directory().path();
    let images = service.images.count().await?;
    let all = containers::listed(service);
    let live = all
        .iter()
        .filter(|one| one.state.progress.phase == Phase::Running)
        .count();
    let paused = all.iter().filter(|one| one.is_paused()).count();
    let is_v2 = service.setup.cgroups.mode() == Mode::V2;
    let has_cgroups = service.setup.cgroups.mode() != Mode::None;
    let mut security = vec!["name=seccomp,profile=builtin", "name=cgroupns"];
    security.extend(
        service
            .config
            .strict_docker
            .then_some("name=no-new-privileges"),
    );
    security.extend((!rustix::process::geteuid().is_root()).then_some("name=rootless"));
    let mut info = json!({
        "ID": Digest::of(directory.as_os_str().as_encoded_bytes()).short(),
        "Name": text(host.nodename()),
        "ServerVersion": DOCKER_VERSION,
        "Containers": all.len(),
        "ContainersRunning": live - paused,
        "ContainersPaused": paused,
        "ContainersStopped": all.len() - live,
        "Images": images,
        "Driver": "overlay2", "DriverStatus": [], "DockerRootDir": directory,
        "Plugins": {
            "Volume": ["local"],
            "Network": ["bridge", "host", "null"],
            "Log": ["json-file", "local"],
        },
        "LoggingDriver": "json-file",
        "CgroupDriver": if has_cgroups { "cgroupfs" } else { "none" },
        "CgroupVersion": if is_v2 { "2" } else { "1" },
        "KernelVersion": text(host.release()),
        "OperatingSystem": "Linux", "OSType": "linux", "Architecture": text(host.machine()),
        "NCPU": service.cores,
        "MemTotal": memory_bytes(),
        "SystemTime": http::time(Some(Timestamp::now())),
        "IndexServerAddress": "https://index.docker.io/v1/",
        "RegistryConfig": {"InsecureRegistryCIDRs": ["127.0.0.0/8"], "IndexConfigs": {}},
        "Runtimes": {"runc": {}, "sortie": {}}, "DefaultRuntime": "sortie",
        "Swarm": {"LocalNodeState": "inactive"},
        "LiveRestoreEnabled": true, "ExperimentalBuild": false, "Debug": false, "Labels": [],
        "SecurityOptions": security,
        "IPv4Forwarding": true,
        "CDISpecDirs": CDI_FOLDERS,
        "OomKillDisable": has_cgroups && !is_v2,
    });
    for limit in [
        "MemoryLimit",
        "SwapLimit",
        "CpuCfsPeriod",
        "CpuCfsQuota",
        "CPUShares",
        "CPUSet",
        "PidsLimit",
    ] {
        info[limit] = has_cgroups.into();
    }
    Ok(http::json(&info))
}

pub async fn disk_usage(call: Call) -> Result {
    let service = &call.service;
    let kinds = call.all("type");
    let wants = move |kind| kinds.is_empty() || kinds.contains(&kind);
    let mut usage = json!({"BuildCache": []});
    if wants("image") {
        let (size, images) = images::summaries(service).await?;
        usage["LayersSize"] = size.into();
        usage["Images"] = images.into();
    }
    if wants("build-cache") {
        usage["BuildCache"] = super::build::cache(service).await?;
    }
    if wants("container") {
        usage["Containers"] = containers::summaries(service).await?.into();
    }
    if wants("volume") {
        usage["Volumes"] = volumes::usage(service).await?.into();
    }
    Ok(http::json(&usage))
}
