//! A client of Docker's Engine API.

use std::{
    os::unix::process::ExitStatusExt,
    path::PathBuf,
    process::ExitStatus,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use hyper::{Method, StatusCode, body::Incoming};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::http::{Client, Hijacked, Reply};
use crate::{
    case::Root,
    roots::image_name,
    status::Status,
    task::{Output, Task},
};

/// The newest that sortie and Podman both speak.
const VERSION: &str = "/v1.41";
const PAUSE: Duration = Duration::from_millis(20);

pub struct DockerApi {
    pub(super) client: Client,
    /// For how long a request is repeated that meets a broken connection, a 429 or a 5xx.
    patience: Duration,
}

/// What a container or an exec printed.
#[derive(Debug, Default, PartialEq)]
pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

impl Printed {
    pub fn from_frames(mut frames: &[u8]) -> Result<Self> {
        let mut printed = Self::default();
        while let Some((&[stream, _, _, _, length @ ..], after)) = frames.split_first_chunk::<8>() {
            let (payload, rest) = after
                .split_at_checked(u32::from_be_bytes(length) as usize)
                .context("a frame is cut short")?;
            let text = if stream == 2 {
                &mut printed.stderr
            } else {
                &mut printed.stdout
            };
            text.push_str(&String::from_utf8_lossy(payload));
            frames = rest;
        }
        Ok(printed)
    }
}

/// The body of a request that creates the task's container.
pub fn definition(task: &Task) -> Value {
    let network = if task.job.root == Root::Bridged {
        "bridge"
    } else {
        "none"
    };
    let mut host = json!({"NetworkMode": network});
    if !task.job.seccomp {
        host["SecurityOpt"] = json!(["seccomp=unconfined"]);
    }
    json!({"Image": image_name(0), "Cmd": task.command(), "HostConfig": host})
}

impl DockerApi {
    pub fn new(socket: PathBuf, patience: Duration) -> Self {
        Self {
            client: Client::new(socket),
            patience,
        }
    }

    /// For a request that is safe to repeat. Gives any answer.
    pub async fn request(&self, method: Method, path: &str, body: Bytes) -> Result<Reply> {
        let path = format!("{VERSION}{path}");
        let start = Instant::now();
        loop {
            let reply = self.client.send(&method, &path, body.clone()).await;
            let is_final = reply.as_ref().is_ok_and(|reply| {
                !reply.code.is_server_error() && reply.code != StatusCode::TOO_MANY_REQUESTS
            });
            if is_final || start.elapsed() >= self.patience {
                return reply;
            }
            sleep(PAUSE).await;
        }
    }

    /// For a POST that must not be repeated. `None` if the connection broke, so that the request may
    /// or may not have had its effect.
    pub async fn post_once(&self, path: &str) -> Result<Option<Reply>> {
        // This waits out a front that is being replaced.
        self.get("/version").await?;
        let path = format!("{VERSION}{path}");
        Ok(self
            .client
            .send(&Method::POST, &path, Bytes::new())
            .await
            .ok())
    }

    /// As [`request`](Self::request), and fails unless the answer is a success.
    pub async fn send(&self, method: Method, path: &str, body: Bytes) -> Result<Bytes> {
        let reply = self.request(method.clone(), path, body).await?;
        ensure!(
            reply.code.is_success(),
            "{method} {path}: {}",
            reply.refusal()
        );
        Ok(reply.body)
    }

    /// A null stands for no body, in the request and in the answer.
    pub async fn ask(&self, method: Method, path: &str, body: Value) -> Result<Value> {
        let body = if body.is_null() {
            Bytes::new()
        } else {
            body.to_string().into()
        };
        match &self.send(method, path, body).await?[..] {
            [] => Ok(Value::Null),
            answer => serde_json::from_slice(answer)
                .with_context(|| format!("cannot understand the answer to {path}")),
        }
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        self.ask(Method::GET, path, Value::Null).await
    }

    pub async fn post(&self, path: &str) -> Result<Value> {
        self.ask(Method::POST, path, Value::Null).await
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        self.send(Method::DELETE, path, Bytes::new())
            .await
            .map(drop)
    }

    /// Gives the container's id.
    pub async fn create(&self, task: &Task) -> Result<String> {
        let path = format!("/containers/create?name={}", task.id);
        let made = self.ask(Method::POST, &path, definition(task)).await?;
        Ok(made["Id"].as_str().context("a container has no id")?.into())
    }

    /// Creates the task's container, starts it and gives its id.
    pub async fn start(&self, task: &Task) -> Result<String> {
        let id = self.create(task).await?;
        self.post(&format!("/containers/{}/start", task.id))
            .await
            .map(|_| id)
    }

    pub async fn destroy(&self, name: &str) -> Result<()> {
        self.post(&format!("/containers/{name}/kill")).await?;
        self.remove(name).await
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        self.delete(&format!("/containers/{name}?force=true")).await
    }

    pub async fn wait(&self, name: &str) -> Result<Status> {
        let ended = self.post(&format!("/containers/{name}/wait")).await?;
        exited(name, &ended["StatusCode"])
    }

    /// Create, start, wait, read the log if the task prints, and remove.
    pub async fn run(&self, task: &Task) -> Result<Status> {
        self.start(task).await?;
        let status = self.wait(&task.id).await?;
        let printed = match task.output {
            Output::Unchecked => Printed::default(),
            _ => self.logs(&task.id, "stdout=true").await?,
        };
        self.remove(&task.id).await?;
        Ok(status.with_stdout(printed.stdout.as_bytes()))
    }

    pub async fn logs(&self, name: &str, query: &str) -> Result<Printed> {
        let path = format!("/containers/{name}/logs?{query}");
        Printed::from_frames(&self.send(Method::GET, &path, Bytes::new()).await?)
    }

    pub async fn follow_logs(&self, name: &str) -> Result<Incoming> {
        let path = format!("{VERSION}/containers/{name}/logs?stdout=true&stderr=true&follow=true");
        self.client.stream(&path).await
    }

    pub async fn attach(&self, name: &str) -> Result<Hijacked> {
        let path =
            format!("{VERSION}/containers/{name}/attach?stream=true&stdout=true&stderr=true");
        self.client.hijack(&path, Bytes::new()).await
    }

    /// Creates, starts and inspects the task's command in `container`.
    pub async fn exec(&self, container: &str, task: &Task) -> Result<(Status, Printed)> {
        let body = json!({"Cmd": task.command(), "AttachStdout": true, "AttachStderr": true});
        let made = self
            .ask(Method::POST, &format!("/containers/{container}/exec"), body)
            .await?;
        let path = format!(
            "/exec/{}",
            made["Id"].as_str().context("an exec has no id")?
        );
        let started = self
            .client
            .hijack(&format!("{VERSION}{path}/start"), "{}".into())
            .await?;
        let printed = Printed::from_frames(&started.read_to_end().await?)?;
        let ended = self.get(&format!("{path}/json")).await?;
        Ok((exited(&task.id, &ended["ExitCode"])?, printed))
    }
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
