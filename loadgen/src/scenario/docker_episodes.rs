//! The episodes of a mix that go through Docker's API.
//!
//! A second start runs a container again, so a start is the one request that is never repeated.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use clap::ValueEnum;
use fastrand::Rng;
use hyper::{Method, StatusCode};
use serde::Deserialize;
use serde_json::json;
use tokio::time::sleep;

use super::{
    Fault,
    episodes::random_moment,
    mix::{ENGINE_DEATHS, Scene},
    run_log::{self, Runs},
};
use crate::{
    case::{Job, Root},
    launcher::{Printed, definition},
    status::Status,
    task::{Ending, Task},
    work::{self, Work},
};

/// The exit code of a container whose real one was lost with its engine.
const LOST: i32 = 255;
const KILLED: i32 = 128 + libc::SIGKILL;
const TERMINATED: i32 = 128 + libc::SIGTERM;
const POLL: Duration = Duration::from_millis(25);
/// Fails twice, and succeeds only if its files have lasted from one start to the next.
const THIRD_TIME_LUCKY: &str =
    "[ -e /second ] && exit 0; [ -e /first ] && echo >/second; echo >/first; exit 1";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DockerEpisode {
    /// Create, start, wait, logs and remove.
    Logs,
    /// As `docker run --rm`.
    Attach,
    /// A restart policy.
    Restart,
    Stop,
    /// A forced removal at any moment of the start.
    Remove,
    Exec,
}

/// What a client can know of its start.
#[derive(PartialEq)]
enum Start {
    Done,
    /// The command must not have run.
    Refused,
    /// The connection broke, or the server could not say.
    Unknown,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Inspection {
    state: State,
    restart_count: u8,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct State {
    status: String,
    exit_code: i32,
}

struct Container<'a> {
    scene: &'a Scene<'a>,
    task: &'a Task,
    /// Without an init, an exit code can be lost with an engine.
    has_init: bool,
}

impl DockerEpisode {
    pub async fn play(self, scene: &Scene<'_>, rng: &mut Rng) -> Result<()> {
        let id = scene.new_id();
        let job = Job::usual(if rng.u8(..4) == 0 {
            Root::Bridged
        } else {
            Root::Image
        });
        let task = match self {
            Self::Logs | Self::Attach => {
                let pause = Duration::from_millis(if rng.bool() { rng.u64(1..60) } else { 0 });
                Task::working(id, job, Work::Echo(pause), rng.u64(..))
            }
            Self::Restart => Task::shell(id, job, THIRD_TIME_LUCKY, Ending::Code(0)),
            Self::Stop | Self::Remove | Self::Exec => Task::sleeping(id, job, Ending::Killed),
        };
        let container = Container {
            scene,
            task: &task,
            has_init: rng.bool(),
        };
        let played = async {
            container.create(self, rng).await?;
            let runs = match self {
                Self::Logs => container.run_and_read_logs().await?,
                Self::Attach => container.run_attached().await?,
                Self::Restart => container.run_until_it_succeeds().await?,
                Self::Stop | Self::Exec => {
                    container.run_until_stopped(self == Self::Exec, rng).await?
                }
                Self::Remove => container.start_and_remove(rng).await?,
            };
            container.remove().await.map(|()| runs)
        };
        let runs = scene.step(&task, played).await?;
        let status = Status {
            id: task.id,
            state: "removed".into(),
            ..Status::default()
        };
        scene.record(&status, runs, format!("docker {self:?}").to_lowercase());
        Ok(())
    }
}

impl Container<'_> {
    fn path(&self, rest: &str) -> String {
        format!("/containers/{}{rest}", self.task.id)
    }

    fn saw_any_fault(&self) -> bool {
        self.scene.saw(Fault::value_variants())
    }

    async fn create(&self, episode: DockerEpisode, rng: &mut Rng) -> Result<()> {
        let Task { id, script, .. } = self.task;
        let script = script.as_deref().unwrap_or_default();
        let script = match episode {
            DockerEpisode::Restart => script.into(),
            _ => work::leaving_files(id, Root::Image, script),
        };
        let entered = Task {
            script: Some(run_log::entering(id, &script)),
            ..self.task.clone()
        };
        let mut body = definition(&entered);
        if rng.u8(..4) == 0 {
            body["Volumes"] = json!({"/anonymous": {}});
        }
        let host = &mut body["HostConfig"];
        host["Binds"] = json!([format!("{}:/volume", self.scene.volume().display())]);
        host["Init"] = self.has_init.into();
        host["AutoRemove"] = (episode == DockerEpisode::Attach).into();
        if episode == DockerEpisode::Restart {
            host["RestartPolicy"] = json!({"Name": "on-failure"});
        }
        let path = format!("/containers/create?name={id}");
        let reply = self
            .scene
            .docker()
            .request(Method::POST, &path, body.to_string().into())
            .await?;
        // A repeated request finds the work of the first one done.
        let is_repeat = reply.code == StatusCode::CONFLICT && self.saw_any_fault();
        ensure!(
            reply.code.is_success() || is_repeat,
            reply.refusal().context("its creation")
        );
        Ok(())
    }

    async fn start(&self) -> Result<Start> {
        let Some(reply) = self.scene.docker().post_once(&self.path("/start")).await? else {
            ensure!(
                self.saw_any_fault(),
                "the connection broke during its start"
            );
            return Ok(Start::Unknown);
        };
        match reply.code {
            StatusCode::NO_CONTENT => Ok(Start::Done),
            StatusCode::SERVICE_UNAVAILABLE if self.saw_any_fault() => Ok(Start::Unknown),
            _ if self.scene.is_disturbed() => Ok(Start::Refused),
            _ => Err(reply.refusal().context("its start")),
        }
    }

    /// `None` if the container does not exist.
    async fn inspect(&self) -> Result<Option<Inspection>> {
        let reply = self
            .scene
            .docker()
            .request(Method::GET, &self.path("/json"), Bytes::new())
            .await?;
        match reply.code {
            StatusCode::OK => Ok(Some(serde_json::from_slice(&reply.body)?)),
            StatusCode::NOT_FOUND => Ok(None),
            _ => Err(reply.refusal().context("its inspection")),
        }
    }

    async fn remove(&self) -> Result<()> {
        let path = self.path("?force=true&v=true");
        loop {
            let reply = self
                .scene
                .docker()
                .request(Method::DELETE, &path, Bytes::new())
                .await?;
            match reply.code {
                StatusCode::NO_CONTENT | StatusCode::NOT_FOUND => break,
                // An earlier removal is under way.
                StatusCode::CONFLICT => sleep(POLL).await,
                _ => return Err(reply.refusal().context("its removal")),
            }
        }
        let left = self.inspect().await?;
        ensure!(left.is_none(), "after its removal it is {left:?}");
        Ok(())
    }

    /// How often the command ran, if a fault explains this exit code.
    fn excuse(&self, code: Option<i32>) -> Option<Runs> {
        match code? {
            LOST if self.scene.saw(&ENGINE_DEATHS) => Some(if self.has_init {
                Runs::NEVER
            } else {
                Runs::AT_MOST_ONCE
            }),
            // Its shell could not fork.
            2 if self.scene.saw(&[Fault::Pids]) => Some(Runs::ONCE),
            _ => None,
        }
    }

    /// Where `may_be_cut`, the output can lack its end.
    fn check_output(&self, printed: &Printed, may_be_cut: bool) -> Result<()> {
        let id = &self.task.id;
        let fits =
            |text: &str, whole: String| text == whole || (may_be_cut && whole.starts_with(text));
        let is_right = fits(&printed.stdout, format!("out {id}\n"))
            && (fits(&printed.stderr, format!("err {id}\n")) || self.scene.saw(&[Fault::Pids]));
        ensure!(is_right, "it printed {printed:?}");
        Ok(())
    }

    async fn run_and_read_logs(&self) -> Result<Runs> {
        match self.start().await? {
            Start::Done => {}
            Start::Refused => return Ok(Runs::NEVER),
            Start::Unknown => return Ok(Runs::AT_MOST_ONCE),
        }
        let docker = self.scene.docker();
        let status = docker.wait(&self.task.id).await?;
        if let Err(wrong) = self.task.check_ending(&status) {
            return self.excuse(status.exit_code).ok_or(wrong);
        }
        let printed = docker
            .logs(&self.task.id, "stdout=true&stderr=true")
            .await?;
        self.check_output(&printed, self.scene.is_disturbed())?;
        Ok(Runs::ONCE)
    }

    async fn run_attached(&self) -> Result<Runs> {
        let attached = self.scene.docker().attach(&self.task.id).await;
        match self.start().await? {
            Start::Done => {}
            Start::Refused => return Ok(Runs::NEVER),
            Start::Unknown => return Ok(Runs::AT_MOST_ONCE),
        }
        let frames = async { Printed::from_frames(&attached?.read_to_end().await?) };
        let may_be_cut = || self.scene.is_disturbed() || self.scene.saw(&[Fault::Front]);
        match frames.await {
            Ok(printed) => self.check_output(&printed, may_be_cut())?,
            Err(broken) => ensure!(may_be_cut(), broken.context("its attach")),
        }
        while self.inspect().await?.is_some() {
            sleep(POLL).await;
        }
        Ok(if self.scene.is_disturbed() {
            Runs::AT_MOST_ONCE
        } else {
            Runs::ONCE
        })
    }

    /// Once it has started, no fault may keep its policy from bringing it to its success.
    async fn run_until_it_succeeds(&self) -> Result<Runs> {
        if self.start().await? != Start::Done {
            return Ok(Runs {
                least: 0,
                most: u8::MAX,
            });
        }
        let ended = loop {
            let now = self.inspect().await?.context("it has vanished")?;
            if now.state.status == "exited" {
                break now;
            }
            sleep(POLL).await;
        };
        let is_on_time = ended.restart_count == 2 || self.scene.is_disturbed();
        ensure!(
            ended.state.exit_code == 0 && is_on_time,
            "its restarts ended as {ended:?}"
        );
        Ok(Runs {
            least: 3,
            most: ended.restart_count.saturating_add(1),
        })
    }

    async fn run_until_stopped(&self, with_exec: bool, rng: &mut Rng) -> Result<Runs> {
        match self.start().await? {
            Start::Done => {}
            Start::Refused => return Ok(Runs::NEVER),
            Start::Unknown => return Ok(Runs::AT_MOST_ONCE),
        }
        match with_exec {
            true => self.exec(rng).await?,
            false => random_moment(rng).await,
        }
        let reply = self
            .scene
            .docker()
            .request(Method::POST, &self.path("/stop?t=0"), Bytes::new())
            .await?;
        let is_stopped = matches!(
            reply.code,
            StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED
        );
        ensure!(is_stopped, reply.refusal().context("its stop"));
        let state = self.inspect().await?.context("it has vanished")?.state;
        let is_killed = matches!(state.exit_code, KILLED | TERMINATED);
        if state.status != "exited" || !(is_killed || self.excuse(Some(state.exit_code)).is_some())
        {
            bail!("after its stop it is {state:?}");
        }
        Ok(Runs::AT_MOST_ONCE)
    }

    /// Any fault may break an exec off. The audit still sees one that runs twice.
    async fn exec(&self, rng: &mut Rng) -> Result<()> {
        let id = self.scene.new_id();
        let code = rng.i32(3..120);
        let script = run_log::entering(&id, &format!("echo {id}; exit {code}"));
        let command = Task::shell(id, self.task.job, script, Ending::Code(code));
        let checked = async {
            let (status, printed) = self.scene.docker().exec(&self.task.id, &command).await?;
            ensure!(
                printed.stdout == format!("{}\n", command.id),
                "it printed {printed:?}"
            );
            command.check_ending(&status)
        };
        match checked.await {
            Err(wrong) if !self.saw_any_fault() => Err(wrong.context("its exec")),
            _ => Ok(()),
        }
    }

    /// The start may be answered in any way, but it must be answered.
    async fn start_and_remove(&self, rng: &mut Rng) -> Result<Runs> {
        let start = self.path("/start");
        let remove = async {
            random_moment(rng).await;
            self.remove().await
        };
        tokio::try_join!(self.scene.docker().post_once(&start), remove)?;
        Ok(Runs::AT_MOST_ONCE)
    }
}
