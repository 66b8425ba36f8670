//! A service with Docker's API: sortie's server, or Podman's.

use std::{
    fs,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Result, ensure};
use hyper::Method;
use rustix::process::Signal;

use super::{DockerApi, Server, Sortie, last_words, log_path, open_log};
use crate::{
    host::processes::{Child, Process},
    roots::{Roots, image_name},
    settings::Settings,
};

/// Podman keeps some files outside the folders that it is given.
pub const HIDE_THE_HOSTS_STATE: &str =
    r#"for folder in /var/lib /dev/shm /run; do mount -t tmpfs tmpfs $folder; done; exec "$@""#;
/// Its default limits are above those that a process here may be able to set, and its default
/// log needs journald.
const PODMAN_SETTINGS: &str = "[containers]\nlog_driver = 'k8s-file'\ndefault_ulimits = ['nofile=4096:4096', 'nproc=4096:4096']\n";

pub enum Docker {
    Sortie(Box<Server>),
    Podman(Child, DockerApi),
}

impl Docker {
    pub async fn of_sortie(settings: &Settings, sortie: Sortie) -> Result<Self> {
        Ok(Self::Sortie(Server::start(settings, sortie).await?.into()))
    }

    pub async fn of_podman(settings: &Settings, roots: &Roots, dir: &Path) -> Result<Self> {
        let socket = dir.join("podman.sock");
        let log = log_path(dir);
        let file = dir.join("containers.conf");
        fs::write(&file, PODMAN_SETTINGS)?;
        let mut command = Command::new("unshare");
        command
            .args(["--mount", "sh", "-ec", HIDE_THE_HOSTS_STATE, "-"])
            .arg(settings.find_runtime("podman".as_ref())?);
        command
            .arg("--runtime")
            .arg(settings.find_runtime("crun".as_ref())?)
            .arg("--root")
            .arg(dir.join("podman"));
        command.args([
            "--storage-driver=overlay",
            "--cgroup-manager=cgroupfs",
            "--events-backend=file",
            "--network-config-dir=/run/networks",
        ]);
        command.args([
            "system",
            "service",
            "--time=0",
            &format!("unix://{}", socket.display()),
        ]);
        command
            .env("CONTAINERS_CONF", file)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(open_log(&log)?);
        let service = Child::spawn(command)?;
        let api = DockerApi::new(socket, Duration::ZERO);
        while api.client.connect().await.is_err() {
            ensure!(
                service.exit().is_none(),
                "podman ended: {}",
                last_words(&log)
            );
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let archive = fs::read(roots.archive(0).await?)?;
        api.send(
            Method::POST,
            &format!("/images/create?fromSrc=-&repo={}", image_name(0)),
            archive.into(),
        )
        .await?;
        Ok(Self::Podman(service, api))
    }

    pub fn api(&self) -> &DockerApi {
        match self {
            Self::Sortie(server) => &server.docker,
            Self::Podman(_, api) => api,
        }
    }

    pub fn sortie_server(&self) -> Option<&Server> {
        match self {
            Self::Sortie(server) => Some(server),
            Self::Podman(..) => None,
        }
    }

    pub async fn processes(&self) -> Vec<Process> {
        match self {
            Self::Sortie(server) => server.processes().await.unwrap_or_default(),
            Self::Podman(service, _) => vec![service.process],
        }
    }

    pub async fn stop(&self) -> Result<()> {
        self.api().client.close_idle();
        match self {
            Self::Sortie(server) => server.stop().await,
            Self::Podman(service, _) => {
                Process::signal_all(&[service.process], Signal::TERM);
                service.clone().wait().await.map(drop)
            }
        }
    }
}
