//! Carries out the commands of the protocol.

use std::{rc::Rc, time::Duration};

use futures_util::future::{FutureExt, LocalBoxFuture, ready};

use super::{
    Engine,
    commit::commit,
    container::{Container, now},
    driver, exec, input,
    launch::unwritable,
    protocol::{Answer, Command, Reason, Refusal, Reply},
    steps, update,
};
use crate::{
    lifecycle::{Event, Fact, Pause, Step, Stop},
    spawn::Reach,
    spec::{Failure, Id, Signal, Stage, Stats, Usage},
};

/// How long a command that needs a running container waits for its start.
const START_TIMEOUT: Duration = Duration::from_secs(10);

type Later = LocalBoxFuture<'static, Reply>;

pub fn failed(failure: Failure) -> Refusal {
    Reason::Failed.because(failure.message)
}

pub fn by_client(signal: Option<Signal>, grace: Option<Duration>) -> Event {
    let by = Stop::CLIENT.into();
    Event::Stop(Stop { by, signal, grace })
}

impl Container {
    /// Waits out a start that is under way.
    pub async fn require_running(&self) -> Result<(), Refusal> {
        let started = self.until(|it| it.step() >= Step::Run || it.machine().intent().held);
        let _ = tokio::time::timeout(START_TIMEOUT, started).await;
        match self.step() {
            Step::Run => Ok(()),
            step => {
                let message = format!("{} is {}, not running", self.id(), step.state());
                Err(Reason::WrongState.because(message))
            }
        }
    }
}

impl Engine {
    /// Launches, stops and signals take effect whether or not the answer is awaited.
    pub fn call(&self, command: Command) -> Later {
        self.call_before(command, None)
    }

    /// As [`call`](Self::call), with [`Request::expires`](super::protocol::Request::expires).
    pub(super) fn call_before(&self, command: Command, expiry: Option<super::Expiry>) -> Later {
        (self.begin(command, expiry)).unwrap_or_else(|refusal| ready(Err(refusal)).boxed_local())
    }

    pub(super) fn find(&self, id: &Id) -> Result<Rc<Container>, Refusal> {
        let found = self.containers.borrow().get(id).cloned();
        found.ok_or_else(|| Reason::NotFound.because(format!("{id} is not a live container")))
    }

    fn begin(&self, command: Command, expiry: Option<super::Expiry>) -> Result<Later, Refusal> {
        let answer = match command {
            Command::Launch { id, spec } => {
                self.launch(id.clone(), spec, None, false, expiry)?;
                return Ok(self.clone().acknowledge(id).boxed_local());
            }
            Command::Create { id, spec } => {
                self.launch(id.clone(), spec, None, true, expiry)?;
                return Ok(self.clone().acknowledge(id).boxed_local());
            }
            Command::Start { id } => return self.start(&*self.find(&id)?),
            Command::Stop { id, signal, grace } => {
                let container = self.find(&id)?;
                container.send(self, by_client(signal, grace.map(|span| span.0)));
                self.show(&container)
            }
            Command::Kill { id, signal } => self.kill(&self.find(&id)?, signal, Reach::Command)?,
            Command::Inspect { id } => self.show(&*self.find(&id)?),
            Command::Stats { id } => return Ok(stats(self.find(&id)?).boxed_local()),
            Command::Counters { id } => return Ok(counters(self.find(&id)?).boxed_local()),
            Command::ExecPid { name } => Answer::Count(self.execs.pid(&name).unwrap_or(0) as u64),
            Command::Update { id, update } => {
                return self.change(&id, async move |engine, it| {
                    update::update(engine, it, &update).await
                });
            }
            Command::Pause { id } => {
                return self.change(&id, async |engine, it| {
                    update::pause(engine, it, Pause::ByClient).await
                });
            }
            Command::Resume { id } => return self.change(&id, update::resume),
            Command::Enter { id } => {
                return self.change(&id, async |_, it| {
                    it.resources().keep_from_recycling();
                    Ok(())
                });
            }
            Command::Commit { id, name } => {
                let (engine, container) = (self.clone(), self.find(&id)?);
                return Ok(async move { commit(&engine, &container, &name).await }.boxed_local());
            }
            Command::Input { id, bytes } => {
                return Ok(input::write(self.find(&id)?, bytes).boxed_local());
            }
            Command::Resize { id, size } => {
                return Ok(input::resize(self.find(&id)?, size).boxed_local());
            }
            Command::Layer { id } => {
                let resources = self.find(&id)?.resources().clone();
                resources.keep_from_recycling();
                Answer::Path(self.launcher.writable_layer(&resources))
            }
            Command::AwaitOutput { id, seen } => {
                return Ok(await_output(self.find(&id)?, seen).boxed_local());
            }
            Command::AwaitExec { name } => {
                let ended = self.execs.until_ended(&name);
                return Ok(ended.map(|()| Ok(Answer::Done)).boxed_local());
            }
            Command::KillExec { name } => {
                self.execs.kill(&name);
                Answer::Done
            }
            Command::Retire => self.retire(),
            Command::Shutdown { grace } => {
                self.shutting_down.set(true);
                for container in self.all() {
                    container.send(self, by_client(None, grace.map(|span| span.0)));
                }
                self.retire()
            }
        };
        Ok(ready(Ok(answer)).boxed_local())
    }

    fn start(&self, container: &Container) -> Result<Later, Refusal> {
        if container.step() > Step::Run {
            let message = format!("{} has ended", container.id());
            return Err(Reason::WrongState.because(message));
        }
        container.require_thawed(Reason::WrongState)?;
        container.send(self, Event::Start);
        let (engine, answer) = (self.clone(), self.show(container));
        Ok(async move { engine.sync().await.map(|()| answer) }.boxed_local())
    }

    pub(super) async fn exec_target(&self, id: &Id) -> Result<exec::Target, Refusal> {
        let container = self.find(id)?;
        container.require_running().await?;
        container.require_thawed(Reason::WrongState)?;
        let (resources, unknown) = (container.resources(), || {
            Reason::Failed.because(format!("the record of {id} is damaged"))
        });
        resources.keep_from_recycling();
        Ok(exec::Target {
            arrival: container.family().arrival(),
            resources: resources.clone(),
            running: resources.running().ok_or_else(unknown)?,
            cgroup: resources.cgroup().ok_or_else(unknown)?,
            spec: container.spec(),
            process: Rc::unwrap_or_clone(resources.process().ok_or_else(unknown)?),
        })
    }

    /// The start has not waited for the sync, so a launch that is refused here has to be ended.
    async fn acknowledge(self, id: Id) -> Reply {
        let synced = self.sync().await;
        if let (Err(refusal), Ok(container)) = (&synced, self.find(&id)) {
            let why = Failure::new(Stage::Queued, refusal.message.clone());
            container.observe(&self, Fact::Error(why));
            container.send(&self, by_client(None, Some(Duration::ZERO)));
        }
        synced.map(|()| Answer::Done)
    }

    /// A foreground engine promises nothing past the death of the host.
    pub(super) async fn sync(&self) -> Result<(), Refusal> {
        match self.serves() {
            true => (self.journal.sync().await).map_err(|error| unwritable(self, &error)),
            false => Ok(()),
        }
    }

    fn show(&self, container: &Container) -> Answer {
        Answer::Record(container.record(self).into())
    }

    fn retire(&self) -> Answer {
        self.retiring.set(true);
        self.settling.notify_waiters();
        Answer::Done
    }

    pub(super) fn kill(
        &self,
        container: &Rc<Container>,
        signal: Signal,
        reach: Reach,
    ) -> Result<Answer, Refusal> {
        if signal.number() == libc::SIGSTOP && container.spec().has_init() {
            return Err(Reason::Invalid.because("the init cannot pass on STOP (use sortie pause)"));
        }
        // The command may run, and be seen to, before its spawn has reported back.
        if container.step() == Step::Spawn && signal != Signal::KILL {
            let (engine, container) = (self.clone(), container.clone());
            tokio::task::spawn_local(async move {
                let _ = container.require_running().await;
                let _ = engine.signal_or_stop(&container, signal, reach);
            });
        } else {
            self.signal_or_stop(container, signal, reach)
                .map_err(failed)?;
        }
        Ok(self.show(container))
    }

    fn signal_or_stop(
        &self,
        container: &Container,
        signal: Signal,
        reach: Reach,
    ) -> Result<(), Failure> {
        if container.step() < Step::Run {
            container.send(self, by_client(Some(signal), Some(Duration::ZERO)));
        }
        container.resources().signal(signal, reach)?;
        if signal == Signal::KILL {
            steps::thaw(self, container)?;
        }
        Ok(())
    }

    /// Changes a running container, one change at a time.
    fn change(
        &self,
        id: &Id,
        change: impl AsyncFnOnce(&Engine, &Container) -> Result<(), Refusal> + 'static,
    ) -> Result<Later, Refusal> {
        let (engine, container) = (self.clone(), self.find(id)?);
        let changed = async move {
            let _alone = container.alone().await;
            container.require_running().await?;
            change(&engine, &container).await?;
            driver::compact_if_due(&engine);
            if container.step() != Step::Finished {
                container.publish(&engine);
            }
            Ok(engine.show(&container))
        };
        Ok(changed.boxed_local())
    }
}

async fn await_output(container: Rc<Container>, seen: Option<u64>) -> Reply {
    container.until(|it| it.step() >= Step::Run).await;
    let Some(capture) = container.resources().capture() else {
        return Ok(Answer::Done);
    };
    tokio::select! {
        count = capture.until_grown(seen) => Ok(Answer::Count(count)),
        () = container.until(Container::is_settled) => Ok(Answer::Done),
    }
}

async fn counters(container: Rc<Container>) -> Reply {
    match container.resources().cgroup() {
        Some(cgroup) if container.step().has_process() => {
            Ok(Answer::Counters(cgroup.details().await))
        }
        _ => Err(Reason::WrongState.because(format!("{} is not running", container.id()))),
    }
}

async fn stats(container: Rc<Container>) -> Reply {
    let mut stats = Stats {
        output_bytes: container
            .resources()
            .capture()
            .map_or(0, |capture| capture.bytes()),
        usage: container.machine().status().usage.unwrap_or_default(),
        ..Stats::default()
    };
    if let Some(cgroup) = container
        .resources()
        .cgroup()
        .filter(|_| container.step().has_process())
    {
        let counters;
        (counters, stats.memory_bytes, stats.pids) =
            tokio::join!(cgroup.usage(), cgroup.memory_bytes(), cgroup.task_count());
        let init = u64::from(container.spec().has_init());
        stats.pids = stats.pids.map(|pids| pids.saturating_sub(init));
        stats.usage = Usage {
            wall_seconds: container.machine().wall_time(now()).as_secs_f64(),
            cpu_seconds: counters.cpu_time.map(|time| time.as_secs_f64()),
            peak_memory_bytes: counters.peak_memory_bytes,
            ..Usage::default()
        };
    }
    Ok(Answer::Stats(stats))
}
