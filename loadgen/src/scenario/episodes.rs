//! The episodes of a mix: each is one container or pod, and what is done to it.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use fastrand::Rng;
use hyper::Method;
use serde_json::json;
use tokio::time::sleep;

use super::{
    Fault, Scenario,
    docker_episodes::DockerEpisode,
    fixtures::{CRASHING, HANGING, SUBNET_PREFIX, Tmpfs, WORKING},
    mix::{INPUT_CODE, SHORTAGES, Scene},
};
use crate::{
    host::{self, cgroups, processes::Process},
    launcher::Launched,
    settings::Settings,
    status::Status,
    task::{Ending, Task},
    work::Work,
};

const STOPPED: Ending = Ending::Outcome("stopped");

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Episode {
    Echo,
    /// A job that prints, creates or changes.
    Work,
    /// The same without the run log, whose volume may keep sortie from reusing a root.
    PlainWork,
    Network,
    Oom,
    Stop,
    Pod,
    Limit,
    Mishap,
    Listener,
    Fetch,
    Collect,
    Exec,
    Update,
    Userns,
    Terminal,
    BadPlugin,
    Frozen,
    Busy,
    Docker(DockerEpisode),
}

/// How often each episode comes in a storm and in a soak.
const WEIGHTS: [(Episode, u32, u32); 25] = [
    (Episode::Echo, 20, 46),
    (Episode::Work, 5, 50),
    (Episode::PlainWork, 15, 80),
    (Episode::Network, 25, 8),
    (Episode::Oom, 15, 8),
    (Episode::Stop, 25, 24),
    (Episode::Pod, 15, 12),
    (Episode::Limit, 0, 12),
    (Episode::Mishap, 0, 14),
    (Episode::Listener, 0, 4),
    (Episode::Fetch, 0, 6),
    (Episode::Collect, 0, 6),
    (Episode::Exec, 0, 6),
    (Episode::Update, 0, 6),
    (Episode::Userns, 0, 6),
    (Episode::Terminal, 0, 4),
    (Episode::BadPlugin, 0, 2),
    (Episode::Frozen, 0, 4),
    (Episode::Busy, 0, 2),
    (Episode::Docker(DockerEpisode::Logs), 12, 24),
    (Episode::Docker(DockerEpisode::Attach), 6, 10),
    (Episode::Docker(DockerEpisode::Restart), 3, 3),
    (Episode::Docker(DockerEpisode::Stop), 5, 6),
    (Episode::Docker(DockerEpisode::Remove), 5, 6),
    (Episode::Docker(DockerEpisode::Exec), 3, 4),
];

pub fn choose(settings: &Settings, rng: &mut Rng) -> Episode {
    let weighted = WEIGHTS.map(|(episode, storm, soak)| match settings.scenario {
        _ if settings.only_work => (episode, episode.weight_among_work()),
        Scenario::Storm => (episode, storm),
        Scenario::Soak => (episode, soak),
        _ => (episode, episode.weight_in_crash()),
    });
    let mut left = rng.u32(..weighted.iter().map(|(_, weight)| weight).sum::<u32>());
    for (episode, weight) in weighted {
        match left.checked_sub(weight) {
            Some(rest) => left = rest,
            None => return episode,
        }
    }
    Episode::Echo
}

impl Episode {
    fn weight_in_crash(self) -> u32 {
        match self {
            Self::Echo => 2,
            Self::Work | Self::PlainWork => 1,
            _ => 0,
        }
    }

    fn weight_among_work(self) -> u32 {
        match self {
            Self::PlainWork => 50,
            Self::Work => 7,
            Self::Docker(DockerEpisode::Logs) => 2,
            Self::Docker(DockerEpisode::Attach) => 1,
            _ => 0,
        }
    }

    pub fn is_in_run_log(self) -> bool {
        self != Self::PlainWork
    }

    pub async fn play(self, scene: &Scene<'_>, rng: &mut Rng) -> Result<()> {
        match self {
            Self::Echo => scene.run(&echo(scene, rng)).await.map(drop),
            Self::Work | Self::PlainWork => scene.run(&worker(scene, rng)).await.map(drop),
            Self::Network => network(scene, rng).await,
            Self::Oom => scene
                .run(&Task::hungry(scene.new_id(), scene.job))
                .await
                .map(drop),
            Self::Stop => {
                let task = sometimes_networked(sleeper(scene), scene, rng);
                stop_at_random(scene, &task, rng).await
            }
            Self::Pod => pod(scene, rng).await,
            Self::Limit => scene.run(&over_a_limit(scene, rng)).await.map(drop),
            Self::Mishap => scene.run(&mishap(scene, rng)).await.map(drop),
            Self::Listener => scene.run(&listener(scene, rng)).await.map(drop),
            Self::Fetch => scene.run(&fetcher(scene)).await.map(drop),
            Self::Collect => collect(scene).await,
            Self::Exec => exec(scene).await,
            Self::Update => update(scene).await,
            Self::Userns => {
                let map = json!({"uid_map": [{"container": 0, "host": 100_000, "size": 65_536}]});
                scene
                    .run(&echo(scene, rng).with("userns", map))
                    .await
                    .map(drop)
            }
            Self::Terminal => {
                let task = Task::shell(
                    scene.new_id(),
                    scene.job,
                    "[ -t 1 ] && exit 5",
                    Ending::Code(5),
                );
                scene.run(&task.with("tty", true)).await.map(drop)
            }
            Self::BadPlugin => bad_plugin(scene, rng).await,
            Self::Frozen => frozen(scene).await,
            Self::Busy => busy(scene, rng).await,
            Self::Docker(episode) => episode.play(scene, rng).await,
        }
    }
}

/// Half end at once, and half live long enough for a fault to find them running.
fn echo(scene: &Scene, rng: &mut Rng) -> Task {
    let pause = Duration::from_millis(if rng.bool() { rng.u64(1..60) } else { 0 });
    Task::working(scene.new_id(), scene.job, Work::Echo(pause), rng.u64(..))
}

fn worker(scene: &Scene, rng: &mut Rng) -> Task {
    let work = match rng.u8(..4) {
        0 => Work::Prints,
        1 if Work::Changes.is_possible_in(scene.job.root) => Work::Changes,
        _ => Work::Creates,
    };
    Task::working(scene.new_id(), scene.job, work, rng.u64(..))
}

fn sleeper(scene: &Scene) -> Task {
    Task::sleeping(scene.new_id(), scene.job, STOPPED).with("stop_grace", "200ms")
}

/// One in eight also publishes a port, which no other live container has.
fn networked(task: Task, scene: &Scene, rng: &mut Rng) -> Task {
    let task = task.with("network", WORKING);
    let port = 1024 + scene.ticket.number % 60_000;
    match rng.u8(..8) {
        0 => task.with("publish", json!([format!("{port}:80/tcp")])),
        _ => task,
    }
}

fn sometimes_networked(task: Task, scene: &Scene, rng: &mut Rng) -> Task {
    match rng.u8(..4) {
        0 => networked(task, scene, rng),
        _ => task,
    }
}

async fn network(scene: &Scene<'_>, rng: &mut Rng) -> Result<()> {
    let task = networked(echo(scene, rng), scene, rng);
    let status = scene.run(&task).await?;
    let addressed = status
        .addresses
        .iter()
        .any(|it| it.starts_with(SUBNET_PREFIX));
    ensure!(
        addressed || status.outcome() != "exited",
        "{}: it has no address",
        task.id
    );
    Ok(())
}

/// As likely within the first millisecond as within the first hundred.
pub async fn random_moment(rng: &mut Rng) {
    if let Some(exponent) = rng.u32(..10).checked_sub(2) {
        sleep(Duration::from_millis(rng.u64(..1 << exponent))).await;
    }
}

async fn stop(scene: &Scene<'_>, task: &Task) -> Result<()> {
    scene.act(task, "stop").await?;
    scene.finish(task).await.map(drop)
}

async fn stop_at_random(scene: &Scene<'_>, task: &Task, rng: &mut Rng) -> Result<()> {
    scene.launch(task, "").await?.status()?;
    random_moment(rng).await;
    stop(scene, task).await
}

/// A pod with a sleeping child, which is stopped or is ended by an essential child.
async fn pod(scene: &Scene<'_>, rng: &mut Rng) -> Result<()> {
    let pod = Task {
        ending: STOPPED,
        ..Task::nothing(scene.new_id(), scene.job)
    };
    let pod = pod
        .with("pod", true)
        .with("limits", json!({"memory": "256m"}));
    let pod = sometimes_networked(pod.with("stop_grace", "200ms"), scene, rng);
    if scene.start(&pod).await?.is_none() {
        return Ok(());
    }
    let child = sleeper(scene).with("parent", pod.id.as_str());
    let refused = matches!(scene.launch(&child, "").await?, Launched::ParentGone);
    ensure!(
        !refused,
        "{}: its running parent {} was denied",
        child.id,
        pod.id
    );
    if rng.bool() {
        let essential = echo(scene, rng).with("parent", pod.id.as_str());
        scene.run(&essential.with("essential", true)).await?;
    } else {
        random_moment(rng).await;
        scene.act(&pod, "stop").await?;
    }
    scene.finish(&child).await?;
    scene.finish(&pod).await.map(drop)
}

fn over_a_limit(scene: &Scene, rng: &mut Rng) -> Task {
    let (script, limits, outcome) = match rng.u8(..6) {
        0 => (
            "while :; do :; done",
            json!({"cpu_time": "20ms"}),
            "cpu_time_exceeded",
        ),
        1 | 2 => ("exec yes", json!({"output": "64k"}), "output_exceeded"),
        3 => (
            "until dd if=/dev/zero of=/tmp/big bs=1M count=2 2>&-; do :; done",
            json!({"disk": "1m"}),
            "disk_exceeded",
        ),
        _ => ("exec sleep 3600", json!({"time": "30ms"}), "timed_out"),
    };
    Task::shell(scene.new_id(), scene.job, script, Ending::Outcome(outcome)).with("limits", limits)
}

/// Endings that are easily mistaken for others.
fn mishap(scene: &Scene, rng: &mut Rng) -> Task {
    let shell = |script, ending| Task::shell(scene.new_id(), scene.job, script, ending);
    match rng.u8(..5) {
        0 => shell("kill -KILL $$", Ending::Signal(libc::SIGKILL)),
        1 => shell("kill -USR1 $$", Ending::Signal(libc::SIGUSR1)),
        2 => shell("exit 137", Ending::Code(137)),
        3 => shell("sleep 3600 & exit 3", Ending::Code(3)),
        _ => {
            shell("exit 0", Ending::Outcome("start_failed")).with("entrypoint", json!(["/missing"]))
        }
    }
}

/// On the host's network: caught outside its ports, and left alone inside them.
fn listener(scene: &Scene, rng: &mut Rng) -> Task {
    let port = 10_000 + scene.ticket.number % 20_000;
    let script = format!("exec /bin/busybox nc -l -p {port}");
    let task = |outcome| Task::shell(scene.new_id(), scene.job, script, Ending::Outcome(outcome));
    let task = match rng.bool() {
        true => task("port_violation").with("ports", json!([])),
        false => task("timed_out")
            .with("ports", json!([port.to_string()]))
            .with("limits", json!({"time": "300ms"})),
    };
    task.with("network", "host")
}

fn fetcher(scene: &Scene) -> Task {
    let script = "read code </sandbox/input; exit $code";
    let input = json!([{"url": scene.input().to_str(), "to": "input"}]);
    Task::shell(scene.new_id(), scene.job, script, Ending::Code(INPUT_CODE)).with("fetch", input)
}

async fn collect(scene: &Scene<'_>) -> Result<()> {
    let id = scene.new_id();
    let (to, script) = (
        scene.input().with_file_name(&id),
        format!("echo {id} >result; exit 0"),
    );
    let task = Task::shell(id, scene.job, script, Ending::Code(0));
    let task = task.with("collect", json!([{"path": "result", "to": to.to_str()}]));
    let status = scene.run(&task).await?;
    let result = host::read(&to);
    let _ = std::fs::remove_file(&to);
    let excused = scene.saw(&SHORTAGES) || status.outcome() != "exited";
    ensure!(
        excused || result.trim() == task.id,
        "{}: {result:?} was collected: it is {status}",
        task.id
    );
    Ok(())
}

/// A further command dies with the front or the engine, and may meet a shortage.
async fn exec(scene: &Scene<'_>) -> Result<()> {
    let task = sleeper(scene);
    if scene.start(&task).await?.is_none() {
        return Ok(());
    }
    let command = json!({"command": ["/bin/sh", "-c", "read line; echo $line; exit 7"], "stdin": {"text": task.id}});
    let answer = scene.ask(&task, Method::POST, "/exec", command).await?;
    let right = answer["exit_code"] == 7 && answer["stdout"]["text"] == format!("{}\n", task.id);
    ensure!(
        right || scene.saw(Fault::value_variants()),
        "{}: its exec gave {answer}",
        task.id
    );
    stop(scene, &task).await
}

/// Only the new limit can end it, so an update that is forgotten leaves it stuck.
async fn update(scene: &Scene<'_>) -> Result<()> {
    let task = Task::sleeping(scene.new_id(), scene.job, Ending::Outcome("timed_out"));
    if scene.start(&task).await?.is_none() {
        return Ok(());
    }
    let limits = json!({"limits": {"memory": "64m", "time": "200ms"}});
    let answer = scene.ask(&task, Method::PATCH, "", limits).await?;
    scene
        .finish(&task)
        .await
        .map(drop)
        .with_context(|| format!("its update gave {answer}"))
}

async fn bad_plugin(scene: &Scene<'_>, rng: &mut Rng) -> Result<()> {
    if rng.bool() {
        let mut task = sleeper(scene).with("network", CRASHING);
        task.ending = Ending::Outcome("start_failed");
        return scene.run(&task).await.map(drop);
    }
    let task = sleeper(scene).with("network", HANGING);
    scene.launch(&task, "").await?.status()?;
    sleep(Duration::from_millis(rng.u64(..500))).await;
    stop(scene, &task).await
}

/// The cgroup for `controller` that a running container has to itself, if it has one.
fn own_cgroup(status: &Status, controller: &str) -> Option<PathBuf> {
    let process = status.pid.map(Process).filter(|it| it.is_ours())?;
    let cgroup = cgroups::of(&process.0.to_string(), controller).ok()?;
    let members = host::read(cgroup.join("cgroup.procs"));
    let mut members = members
        .lines()
        .filter_map(|pid| pid.parse().ok().map(Process));
    members
        .all(|it| it == process || it.descends_from(process))
        .then_some(cgroup)
}

/// A stop of a frozen container. It is frozen behind sortie's back wherever that can be done.
async fn frozen(scene: &Scene<'_>) -> Result<()> {
    let task = sleeper(scene);
    let Some(status) = scene.start(&task).await? else {
        return Ok(());
    };
    match own_cgroup(&status, "freezer") {
        Some(cgroup) if cgroups::is_v2() => cgroups::write(&cgroup, "cgroup.freeze", "1")?,
        Some(cgroup) => cgroups::write(&cgroup, "freezer.state", "FROZEN")?,
        None => scene.act(&task, "pause").await?,
    }
    stop(scene, &task).await
}

/// A stop while a foreign cgroup inside the container's cannot be removed, being a mount point.
async fn busy(scene: &Scene<'_>, rng: &mut Rng) -> Result<()> {
    let task = sleeper(scene);
    let Some(status) = scene.start(&task).await? else {
        return Ok(());
    };
    let cgroup = own_cgroup(&status, "memory");
    let cgroup = cgroup.with_context(|| format!("{}: it has no cgroup to itself", task.id))?;
    let foreign = cgroup.join("foreign");
    std::fs::create_dir(&foreign)?;
    let obstacle = Tmpfs::mount(&foreign)?;
    let lift = async {
        sleep(Duration::from_millis(rng.u64(..300))).await;
        drop(obstacle);
    };
    tokio::join!(stop(scene, &task), lift).0
}
