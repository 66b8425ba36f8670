//! Docker's Engine API, as sortie's server or Podman's service offers it.

use std::{
    fs,
    os::unix::process::ExitStatusExt,
    path::Path,
    process::{Command, ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use hyper::Method;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{Server, Sortie, http::Client, last_words, log_path, open_log};
use crate::{
    case::Root,
    host::processes::{Child, Process},
    roots::{Roots, image_name},
    settings::Settings,
    status::Status,
    task::{Output, Task},
};

/// The newest that both speak.
const VERSION: &str = "/v1.41";
/// Podman keeps some files outside the folders that it is given.
const HIDE_THE_HOSTS_STATE: &str =
    r#"for folder in /var/lib /dev/shm /run; do mount -t tmpfs tmpfs $folder; done; exec "$@""#;
/// Its default limits are above those that a process here may be able to set, and its default
/// log needs journald.
const PODMAN_SETTINGS: &str = "[containers]\nlog_driver = 'k8s-file'\ndefault_ulimits = ['nofile=4096:4096', 'nproc=4096:4096']\n";

pub struct Docker {
    client: Client,
    service: Service,
}

enum Service {
    Sortie(Box<Server>),
    Podman(Child),
}

impl Docker {
    pub async fn of_sortie(settings: &Settings, sortie: Sortie) -> Result<Self> {
        let client = Client::new(sortie.dir.join("docker.sock"));
        Ok(Self {
            client,
            service: Service::Sortie(Server::start(settings, sortie).await?.into()),
        })
    }

    pub async fn of_podman(settings: &Settings, roots: &Roots, dir: &Path) -> Result<Self> {
        let (socket, log, file) = (
            dir.join("podman.sock"),
            log_path(dir),
            dir.join("containers.conf"),
        );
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
        let (service, client) = (Child::spawn(command)?, Client::new(socket));
        while client.connect().await.is_err() {
            ensure!(
                service.exit().is_none(),
                "podman ended: {}",
                last_words(&log)
            );
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let docker = Self {
            client,
            service: Service::Podman(service),
        };
        let archive = fs::read(roots.archive(0).await?)?;
        docker
            .send(
                Method::POST,
                &format!("/images/create?fromSrc=-&repo={}", image_name(0)),
                archive.into(),
            )
            .await?;
        Ok(docker)
    }

    async fn send(&self, method: Method, path: &str, body: Bytes) -> Result<Bytes> {
        let reply = self
            .client
            .send(&method, &format!("{VERSION}{path}"), body)
            .await?;
        let said = String::from_utf8_lossy(&reply.body);
        ensure!(
            reply.code.is_success(),
            "{method} {path} was answered {}: {}",
            reply.code,
            said.trim()
        );
        Ok(reply.body)
    }

    async fn ask(&self, method: Method, path: &str, body: Option<Value>) -> Result<Value> {
        let answer = self
            .send(
                method,
                path,
                body.map(|it| it.to_string().into()).unwrap_or_default(),
            )
            .await?;
        serde_json::from_slice(&answer)
            .with_context(|| format!("cannot understand the answer to {path}"))
    }

    /// Creates its container, and starts that.
    pub async fn start(&self, task: &Task) -> Result<()> {
        let network = if task.job.root == Root::Bridged {
            "bridge"
        } else {
            "none"
        };
        let mut host = json!({"NetworkMode": network});
        if !task.job.seccomp {
            host["SecurityOpt"] = json!(["seccomp=unconfined"]);
        }
        let body = json!({"Image": image_name(0), "Cmd": task.command(), "HostConfig": host});
        self.ask(
            Method::POST,
            &format!("/containers/create?name={}", task.id),
            Some(body),
        )
        .await?;
        self.send(
            Method::POST,
            &format!("/containers/{}/start", task.id),
            Bytes::new(),
        )
        .await
        .map(drop)
    }

    pub async fn destroy(&self, id: &str) -> Result<()> {
        self.send(
            Method::POST,
            &format!("/containers/{id}/kill"),
            Bytes::new(),
        )
        .await?;
        self.remove(id).await
    }

    async fn remove(&self, id: &str) -> Result<()> {
        self.send(
            Method::DELETE,
            &format!("/containers/{id}?force=true"),
            Bytes::new(),
        )
        .await
        .map(drop)
    }

    /// Create, start, wait, read the log if the task prints, and remove.
    pub async fn run(&self, task: &Task) -> Result<Status> {
        self.start(task).await?;
        let ended = self
            .ask(Method::POST, &format!("/containers/{}/wait", task.id), None)
            .await?;
        let printed = match task.output {
            Output::Unchecked => Vec::new(),
            _ => self.stdout_of(&task.id).await?,
        };
        self.remove(&task.id).await?;
        Ok(exited(&task.id, &ended["StatusCode"])?.with_stdout(&printed))
    }

    async fn stdout_of(&self, id: &str) -> Result<Vec<u8>> {
        let path = format!("/containers/{id}/logs?stdout=true");
        payload_of(&self.send(Method::GET, &path, Bytes::new()).await?)
    }

    /// Creates, starts and inspects the task's command in `container`. Also gives what it printed.
    pub async fn exec(&self, container: &str, task: &Task) -> Result<(Status, Vec<u8>)> {
        let body = json!({"Cmd": task.command(), "AttachStdout": true, "AttachStderr": true});
        let made = self
            .ask(
                Method::POST,
                &format!("/containers/{container}/exec"),
                Some(body),
            )
            .await?;
        let path = format!(
            "/exec/{}",
            made["Id"].as_str().context("an exec has no id")?
        );
        let frames = self
            .client
            .hijack(&format!("{VERSION}{path}/start"), "{}".into())
            .await?;
        let printed = payload_of(&frames)?;
        let ended = self.ask(Method::GET, &format!("{path}/json"), None).await?;
        Ok((exited(&task.id, &ended["ExitCode"])?, printed))
    }

    pub fn sortie_server(&self) -> Option<&Server> {
        match &self.service {
            Service::Sortie(server) => Some(server),
            Service::Podman(_) => None,
        }
    }

    pub async fn processes(&self) -> Vec<Process> {
        match &self.service {
            Service::Sortie(server) => server.processes().await.unwrap_or_default(),
            Service::Podman(service) => vec![service.process],
        }
    }

    pub async fn stop(&self) -> Result<()> {
        self.client.close_idle();
        match &self.service {
            Service::Sortie(server) => server.stop().await,
            Service::Podman(service) => {
                Process::signal_all(&[service.process], Signal::TERM);
                service.clone().wait().await.map(drop)
            }
        }
    }
}

/// What a stream of Docker's frames carries, without their headers.
fn payload_of(mut frames: &[u8]) -> Result<Vec<u8>> {
    let mut printed = Vec::new();
    while let Some((&[_, _, _, _, length @ ..], after)) = frames.split_first_chunk::<8>() {
        let (payload, rest) = after
            .split_at_checked(u32::from_be_bytes(length) as usize)
            .context("a frame is cut short")?;
        printed.extend(payload);
        frames = rest;
    }
    Ok(printed)
}

fn exited(id: &str, code: &Value) -> Result<Status> {
    match code.as_u64() {
        Some(code @ ..256) => Ok(Status::of_process(
            id,
            ExitStatus::from_raw((code as i32) << 8),
        )),
        _ => bail!("its exit code is {code}"),
    }
}
