//! Runs a seeded mix of episodes while faults strike, and judges each container.
//!
//! A command first appends its id to a shared file, the run log, which so tells how often it ran.
//! Only those of [`Episode::PlainWork`] do not.

use std::{cell::RefCell, collections::HashMap, fs, os::unix::fs::PermissionsExt, path::PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fastrand::Rng;
use hyper::Method;
use serde_json::{Value, json};

use super::{
    Fault,
    episodes::{self, Episode},
    faults::{self, History, Mark},
};
use crate::{
    case::Job,
    launcher::{Launched, Server},
    pace::{Pace, Ticket},
    status::Status,
    task::{Ending, Task},
    trial::Bench,
    work::COULD_NOT_WRITE,
};

/// What the file at [`Scene::input`] holds.
pub const INPUT_CODE: i32 = 42;
/// A kill can cut a write short where it crosses into a new page, which lines of this size never do.
const LINE_BYTES: usize = 32;
const ENGINE_DEATHS: [Fault; 2] = [Fault::Engine, Fault::All];
pub const SHORTAGES: [Fault; 3] = [Fault::Disk, Fault::Descriptors, Fault::Pids];

struct Mix<'a> {
    bench: &'a Bench<'a>,
    server: &'a Server,
    history: History,
    /// Holds the run log, and is mounted in every container.
    volume: PathBuf,
    judged: RefCell<HashMap<String, Judged>>,
}

/// A container whose status has been judged.
struct Judged {
    runs: Runs,
    episode: Episode,
    /// Where its episode began among the faults.
    began: Mark,
}

/// What a status implies about how often the command ran.
#[derive(Debug, PartialEq)]
enum Runs {
    Once,
    AtMostOnce,
    /// With the status that says so.
    Never(String),
    /// Once, but its shell could not fork.
    Starved,
}

pub async fn run<'a>(bench: &'a Bench<'a>, pace: &Pace) -> Result<()> {
    let mix = Mix {
        bench,
        server: bench.launcher.server()?,
        history: History::default(),
        volume: bench.dir.join("volume"),
        judged: RefCell::default(),
    };
    fs::create_dir(&mix.volume)?;
    fs::write(mix.volume.join("ran"), "")?;
    // For the jobs in user namespaces.
    fs::set_permissions(mix.volume.join("ran"), fs::Permissions::from_mode(0o666))?;
    fs::write(mix.volume.join("input"), format!("{INPUT_CODE}\n"))?;
    let play = async |ticket: Ticket| {
        let mut rng = Rng::with_seed(bench.settings.seed.rotate_left(32) ^ ticket.number);
        let jobs = &bench.case.jobs;
        let scene = Scene {
            mix: &mix,
            ticket,
            job: jobs[rng.usize(..jobs.len())],
            episode: episodes::choose(bench.settings.scenario, &mut rng),
            mark: mix.history.mark(),
        };
        let result = scene.episode.play(&scene, &mut rng).await;
        result.or_else(|error| mix.report(scene.episode, scene.mark, error))
    };
    tokio::try_join!(pace.drive(play), faults::inject(bench, pace, &mix.history))?;
    bench.figure("requests_retried", mix.server.retries() as f64);
    let run_log = fs::read_to_string(mix.volume.join("ran"))?;
    let judged = mix.judged.borrow();
    let logged = judged
        .iter()
        .filter(|(_, container)| container.episode.is_in_run_log());
    let expected = logged.map(|(id, it)| (id.as_str(), &it.runs));
    for (id, fault) in audit(&run_log, &expected.collect()) {
        match judged.get(id) {
            Some(it) => mix.report(it.episode, it.began, anyhow!("{id}: {fault}"))?,
            None => bench.tolerate::<()>(id, Err(anyhow!(fault)))?,
        }
    }
    Ok(())
}

impl Mix<'_> {
    fn report(&self, episode: Episode, began: Mark, problem: anyhow::Error) -> Result<()> {
        let origin = format!("{episode:?}{}", self.history.next_after(began));
        self.bench
            .tolerate::<()>(&origin.to_lowercase(), Err(problem))
    }
}

/// Without its line feed.
fn run_log_line(id: &str) -> String {
    format!("{id:0$}", LINE_BYTES - 1)
}

/// The containers whose status disagrees with the run log, and how.
fn audit<'a>(run_log: &'a str, expected: &HashMap<&'a str, &Runs>) -> Vec<(&'a str, String)> {
    let mut runs: HashMap<&str, u32> = expected.keys().map(|id| (*id, 0)).collect();
    let (lines, torn): (Vec<_>, Vec<_>) =
        run_log.lines().partition(|it| it.len() == LINE_BYTES - 1);
    for line in lines {
        *runs.entry(line.trim_end()).or_default() += 1;
    }
    let torn = torn
        .into_iter()
        .map(|line| ("the run log", format!("it has the torn line {line:?}")));
    let disagreement = |(id, runs)| match (runs, expected.get(id)) {
        (2.., _) => Some((id, format!("it ran {runs} times"))),
        (0, Some(Runs::Once)) => Some((id, "it has a result, but never ran".into())),
        (0, Some(Runs::Starved)) => Some((id, "it exited with 2, but never ran".into())),
        (1, Some(Runs::Never(status))) => Some((id, format!("it ran, but it is {status}"))),
        _ => None,
    };
    torn.chain(runs.into_iter().filter_map(disagreement))
        .collect()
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

    pub fn input(&self) -> PathBuf {
        self.mix.volume.join("input")
    }

    /// Whether a fault may have kept a container of this episode from starting.
    fn is_disturbed(&self) -> bool {
        self.saw(&ENGINE_DEATHS) || self.saw(&SHORTAGES)
    }

    pub fn saw(&self, kinds: &[Fault]) -> bool {
        self.mix.history.any_since(self.mark, kinds)
    }

    async fn step<T>(&self, task: &Task, step: impl Future<Output = Result<T>>) -> Result<T> {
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
            let line = run_log_line(&task.id);
            entered.script = Some(format!("echo '{line}' >>/volume/ran; {script}"));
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
        let (bench, server) = (self.mix.bench, self.mix.server);
        let status = self.step(task, server.finished(&task.id)).await?;
        bench.recorder.borrow_mut().record(self.ticket.due, &status);
        let runs = self.judge(task, &status).context(task.id.clone())?;
        bench.count(format!("outcome {}", status.outcome()));
        let judged = Judged {
            runs,
            episode: self.episode,
            began: self.mark,
        };
        self.mix.judged.borrow_mut().insert(task.id.clone(), judged);
        self.step(task, server.forget(&task.id)).await?;
        Ok(status)
    }

    fn judge(&self, task: &Task, status: &Status) -> Result<Runs> {
        let never = || Runs::Never(status.to_string());
        if let Err(wrong) = task.check_ending(status) {
            return match status.outcome() {
                "start_failed" if self.is_disturbed() => Ok(never()),
                "lost" if self.saw(&ENGINE_DEATHS) && status.times.running.is_none() => Ok(never()),
                // A terminal hangs up when its engine dies.
                "signaled" | "exited"
                    if self.saw(&ENGINE_DEATHS) && task.fields.contains_key("tty") =>
                {
                    Ok(Runs::AtMostOnce)
                }
                "exited" if self.saw(&[Fault::Pids]) && status.exit_code == Some(2) => {
                    Ok(Runs::Starved)
                }
                "exited"
                    if self.saw(&[Fault::Disk]) && status.exit_code == Some(COULD_NOT_WRITE) =>
                {
                    Ok(Runs::Once)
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
            Ending::Code(_) | Ending::Signal(_) => Runs::Once,
            Ending::Outcome("start_failed") => never(),
            _ => Runs::AtMostOnce,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_run_log_exposes_a_double_start_a_made_up_result_and_a_denied_run() {
        let never = Runs::Never("lost".into());
        let expected = HashMap::from([
            ("fine", &Runs::Once),
            ("stopped", &Runs::AtMostOnce),
            ("twice", &Runs::AtMostOnce),
            ("made-up", &Runs::Once),
            ("denied", &never),
        ]);
        let run_log = ["fine", "twice", "denied", "twice"]
            .map(|id| run_log_line(id) + "\n")
            .concat();
        let faults = audit(&run_log, &expected);
        let mut ids: Vec<_> = faults.into_iter().map(|(id, _)| id).collect();
        ids.sort_unstable();
        assert_eq!(ids, ["denied", "made-up", "twice"]);
    }

    #[test]
    fn no_line_of_the_run_log_crosses_a_page_and_a_torn_one_is_named() {
        let line = run_log_line("lg1a2b1ffb453-100000000") + "\n";
        assert_eq!(4096 % line.len(), 0);
        let (run_log, expected) = (format!("lg1a{line}"), HashMap::new());
        let faults = audit(&run_log, &expected);
        assert!(matches!(&faults[..], [("the run log", what)] if what.contains("torn")));
    }
}
