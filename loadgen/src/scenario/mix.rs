//! Runs a seeded mix of episodes while faults strike, and judges each container.
//!
//! Every command but those of [`Episode::PlainWork`] enters itself in the [run log](run_log).

use std::{
    cell::RefCell,
    collections::HashMap,
    fs::{self, File},
    io::BufReader,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fastrand::Rng;
use hyper::Method;
use serde_json::{Value, json};

use super::{
    Fault,
    episodes::{self, Episode},
    faults::{self, History, Mark},
    run_log::{self, Runs, Tally},
};
use crate::{
    case::Job,
    host::{self, leaks},
    launcher::{DockerApi, Launched, Server},
    pace::{Pace, Ticket},
    status::Status,
    task::{Ending, Task},
    trial::{Bench, LINGER},
    work::{self, COULD_NOT_WRITE},
};

/// What the file at [`Scene::input`] holds.
pub const INPUT_CODE: i32 = 42;
pub const ENGINE_DEATHS: [Fault; 2] = [Fault::Engine, Fault::All];
pub const SHORTAGES: [Fault; 3] = [Fault::Disk, Fault::Descriptors, Fault::Pids];

struct Mix<'a> {
    bench: &'a Bench<'a>,
    server: &'a Server,
    history: History,
    /// Holds the run log, and is mounted in every container.
    volume: PathBuf,
    /// By the number of a container's id.
    judged: RefCell<Vec<Option<Judged>>>,
    /// The results of those that a fault kept from running, by the same number.
    excuses: RefCell<HashMap<usize, String>>,
}

/// A container whose status has been judged.
#[derive(Clone, Copy)]
struct Judged {
    runs: Runs,
    episode: Episode,
    /// Where its episode began among the faults.
    began: Mark,
}

pub async fn run<'a>(bench: &'a Bench<'a>, pace: &Pace) -> Result<()> {
    let mix = Mix {
        bench,
        server: bench.launcher.server()?,
        history: History::default(),
        volume: bench.dir.join("volume"),
        judged: RefCell::default(),
        excuses: RefCell::default(),
    };
    fs::create_dir(&mix.volume)?;
    fs::write(mix.volume.join("ran"), "")?;
    // For the jobs in user namespaces.
    fs::set_permissions(mix.volume.join("ran"), fs::Permissions::from_mode(0o666))?;
    fs::write(mix.volume.join("input"), format!("{INPUT_CODE}\n"))?;
    let results = mix.server.sortie.dir.join("containers");
    let of_the_warm_up = leaks::entries(&results);
    let play = async |ticket: Ticket| {
        let mut rng = Rng::with_seed(bench.settings.seed.rotate_left(32) ^ ticket.number);
        let jobs = &bench.case.jobs;
        let scene = Scene {
            mix: &mix,
            ticket,
            job: jobs[rng.usize(..jobs.len())],
            episode: episodes::choose(bench.settings, &mut rng),
            mark: mix.history.mark(),
        };
        let result = scene.episode.play(&scene, &mut rng).await;
        result.or_else(|error| mix.report(scene.episode, scene.mark, error))
    };
    tokio::try_join!(pace.drive(play), faults::inject(bench, pace, &mix.history))?;
    bench.figure("requests_retried", mix.server.retries() as f64);
    mix.audit()?;
    let left = async || {
        let left = leaks::entries(&results)
            .into_iter()
            .filter(|path| !of_the_warm_up.contains(path));
        left.map(|path| format!("folder {}", path.display()))
            .collect()
    };
    for leak in host::until_none(LINGER, left).await {
        bench.tolerate::<()>("leaked", Err(anyhow!(leak)))?;
    }
    let listed = mix.server.docker.get("/containers/json?all=true").await?;
    ensure!(
        listed == json!([]),
        "Docker's API still lists {:.500}",
        listed.to_string()
    );
    Ok(())
}

impl Mix<'_> {
    /// Reports the containers whose results disagree with the run log.
    fn audit(&self) -> Result<()> {
        let log = BufReader::new(File::open(self.volume.join("ran"))?);
        let tally = Tally::read(log, |id| self.bench.number_of(id))?;
        for line in &tally.bad_lines {
            self.bench
                .tolerate::<()>("the run log", Err(anyhow!("it has the torn line {line:?}")))?;
        }
        let judged = self.judged.borrow();
        for number in 0..judged.len().max(tally.runs.len()) {
            let container = judged.get(number).copied().flatten();
            let logged = container.filter(|container| container.episode.is_in_run_log());
            let expected = logged.map_or(Runs::AT_MOST_ONCE, |container| container.runs);
            let seen = tally.runs.get(number).copied().unwrap_or(0);
            let Some(mut problem) = expected.disagreement(seen) else {
                continue;
            };
            if let Some(result) = self.excuses.borrow().get(&number) {
                problem += &format!(": {result}");
            }
            let id = self.bench.id_of(number);
            match container {
                Some(Judged { episode, began, .. }) => {
                    self.report(episode, began, anyhow!("{id}: {problem}"))?
                }
                None => self.bench.tolerate::<()>(&id, Err(anyhow!(problem)))?,
            }
        }
        Ok(())
    }

    fn report(&self, episode: Episode, began: Mark, problem: anyhow::Error) -> Result<()> {
        let origin = format!("{episode:?}{}", self.history.next_after(began));
        self.bench
            .tolerate::<()>(&origin.to_lowercase(), Err(problem))
    }
}

/// What one episode works with.
pub struct Scene<'a> {
    mix: &'a Mix<'a>,
    pub ticket: Ticket,
    pub job: Job,
    episode: Episode,
    mark: Mark,
}

impl Scene<'_> {
    pub fn new_id(&self) -> String {
        self.mix.bench.new_id()
    }

    pub fn docker(&self) -> &DockerApi {
        &self.mix.server.docker
    }

    /// The folder that containers must see as `/volume`.
    pub fn volume(&self) -> &Path {
        &self.mix.volume
    }

    pub fn input(&self) -> PathBuf {
        self.mix.volume.join("input")
    }

    /// Whether a fault may have kept a container of this episode from starting.
    pub fn is_disturbed(&self) -> bool {
        self.saw(&ENGINE_DEATHS) || self.saw(&SHORTAGES)
    }

    pub fn saw(&self, kinds: &[Fault]) -> bool {
        self.mix.history.any_since(self.mark, kinds)
    }

    pub async fn step<T>(&self, task: &Task, step: impl Future<Output = Result<T>>) -> Result<T> {
        self.mix
            .bench
            .in_time(task, step)
            .await
            .context(task.id.clone())
    }

    /// Launches the task, with `query` as for [`Server::launch`].
    pub async fn launch(&self, task: &Task, query: &str) -> Result<Launched> {
        let mounts = json!([{"source": self.mix.volume.to_str(), "target": "/volume"}]);
        let mut entered = task.clone();
        if let Some(script) = &task.script
            && self.episode.is_in_run_log()
        {
            let script = work::leaving_files(&task.id, task.job.root, script);
            entered.script = Some(run_log::entering(&task.id, &script));
            entered = entered.with("mounts", mounts);
        }
        let spec = self.mix.bench.roots.spec(&entered)?.into();
        self.step(task, self.mix.server.launch(&task.id, spec, query))
            .await
    }

    /// Returns the status if the container got to run, and otherwise sees it to its end.
    pub async fn start(&self, task: &Task) -> Result<Option<Status>> {
        let status = self.launch(task, "?wait=running").await?.status()?;
        if status.state == "running" {
            return Ok(Some(status));
        }
        self.finish(task).await.map(|_| None)
    }

    pub async fn act(&self, task: &Task, action: &str) -> Result<()> {
        self.step(task, self.mix.server.act(&task.id, action)).await
    }

    /// See [`Server::ask`].
    pub async fn ask(
        &self,
        task: &Task,
        method: Method,
        route: &str,
        body: Value,
    ) -> Result<Value> {
        self.step(task, self.mix.server.ask(method, &task.id, route, body))
            .await
    }

    /// Waits for the end, judges it, and has the record removed.
    pub async fn finish(&self, task: &Task) -> Result<Status> {
        let server = self.mix.server;
        let status = self.step(task, server.finished(&task.id)).await?;
        let runs = self.judge(task, &status).context(task.id.clone())?;
        self.record(&status, runs, format!("outcome {}", status.outcome()));
        self.step(task, server.forget(&task.id)).await?;
        Ok(status)
    }

    /// Counts a container that has been judged as one more `event`, and keeps `runs` for the audit.
    pub fn record(&self, status: &Status, runs: Runs, event: String) {
        let bench = self.mix.bench;
        bench.recorder.borrow_mut().record(self.ticket.due, status);
        bench.count(event);
        let Some(number) = bench.number_of(&status.id) else {
            return;
        };
        if runs == Runs::NEVER && self.is_disturbed() {
            self.mix
                .excuses
                .borrow_mut()
                .insert(number, status.to_string());
        }
        let mut judged = self.mix.judged.borrow_mut();
        if judged.len() <= number {
            judged.resize(number + 1, None);
        }
        judged[number] = Some(Judged {
            runs,
            episode: self.episode,
            began: self.mark,
        });
    }

    fn judge(&self, task: &Task, status: &Status) -> Result<Runs> {
        if let Err(wrong) = task.check_ending(status) {
            return match status.outcome() {
                "start_failed" if self.is_disturbed() => Ok(Runs::NEVER),
                "lost" if self.saw(&ENGINE_DEATHS) && status.times.running.is_none() => {
                    Ok(Runs::NEVER)
                }
                // A terminal hangs up when its engine dies.
                "signaled" | "exited"
                    if self.saw(&ENGINE_DEATHS) && task.fields.contains_key("tty") =>
                {
                    Ok(Runs::AT_MOST_ONCE)
                }
                // Its shell could not fork.
                "exited" if self.saw(&[Fault::Pids]) && status.exit_code == Some(2) => {
                    Ok(Runs::ONCE)
                }
                "exited"
                    if self.saw(&[Fault::Disk]) && status.exit_code == Some(COULD_NOT_WRITE) =>
                {
                    Ok(Runs::ONCE)
                }
                _ => Err(wrong),
            };
        }
        if status.output_complete {
            task.check_output(status)?;
        } else {
            let excused = self.is_disturbed() || status.outcome() == "output_exceeded";
            ensure!(excused, "its output is marked incomplete: it is {status}");
            self.mix.bench.count("output incomplete");
        }
        Ok(match task.ending {
            Ending::Code(_) | Ending::Signal(_) => Runs::ONCE,
            Ending::Outcome("start_failed") => Runs::NEVER,
            _ => Runs::AT_MOST_ONCE,
        })
    }

    /// Launches the task twice, as a scheduler that missed the first answer would.
    pub async fn run(&self, task: &Task) -> Result<Status> {
        self.launch(task, "")
            .await?
            .status()
            .context(task.id.clone())?;
        if let Launched::New(_) = self.launch(task, "?wait=finished").await? {
            bail!(
                "{}: its launch was acknowledged, but a retry made it anew",
                task.id
            );
        }
        self.finish(task).await
    }
}
