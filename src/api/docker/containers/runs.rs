//! Starts a container's runs, and follows each to its end, also after a restart of the front.

use std::{
    os::fd::{AsRawFd, OwnedFd},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use tokio::time::sleep;

use super::health;
use crate::{
    api::docker::{
        App, Docker, Error, Result, blocking, images,
        records::{Definition, MountPoint, Phase, Restart},
        registry::{Container, Held, SHORT_ID},
    },
    engine::Outline,
    service::{ApiError, Code, Followed},
    spec::{
        Endpoint, Exit, Mount, MountFrom, Network, Outcome, Spec, Stage, State, Status, Timestamp,
    },
};

/// The logs of earlier runs are removed.
pub const RUNS_KEPT: u32 = 64;
/// For a run whose exit status is not known.
const UNKNOWN_EXIT: i32 = 255;
const RETRY: Duration = Duration::from_millis(250);
/// The pause before a restart doubles from the first to the longest, until a run has been steady.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const STEADY: Duration = Duration::from_secs(10);

impl Definition {
    /// With all the names that it has on each.
    pub fn endpoints(&self) -> Vec<Endpoint> {
        let named = |mut endpoint: Endpoint| {
            if endpoint.network.as_str() != Network::BRIDGE {
                let own = [&self.name, &self.id.as_str()[..SHORT_ID]]
                    .into_iter()
                    .chain(self.spec.hostname.as_deref());
                endpoint.aliases.extend(own.map(String::from));
                endpoint.aliases.dedup();
            }
            endpoint
        };
        self.connections
            .iter()
            .map(|it| named(it.endpoint.clone()))
            .collect()
    }

    /// But for what depends on other containers, or on the files of a volume.
    pub fn to_spec(&self) -> Spec {
        let mount = |it: &MountPoint| Mount {
            source: it.source.clone(),
            target: it.target.clone(),
            read_only: it.read_only,
            from: MountFrom::Host,
            propagation: it.propagation,
            ..Mount::default()
        };
        let mut spec = Spec {
            mounts: self.mounts.iter().map(mount).collect(),
            ..self.spec.clone()
        };
        if let Network::Cni(first) = &mut spec.network {
            let endpoints = self.endpoints();
            endpoints
                .first()
                .inspect(|it| *first = it.network.to_string());
            spec.endpoints = Some(endpoints);
        }
        spec
    }

    /// With the folders of volumes as descriptors, which must stay open until the start: a path in
    /// a volume could be swapped for a link by another container.
    pub async fn to_held_spec(&self) -> Result<(Spec, Vec<OwnedFd>)> {
        let (mut spec, mut held) = (self.to_spec(), Vec::new());
        for (mount, point) in spec.mounts.iter_mut().zip(&self.mounts) {
            if point.makes_source {
                let source = point.source.clone();
                // If this fails, the start says why.
                let _ = blocking(move || std::fs::create_dir_all(source)).await;
            }
            let Some((volume, path)) = point
                .subpath
                .clone()
                .map(|path| (point.source.clone(), path))
            else {
                continue;
            };
            let opened = blocking(move || {
                let flags = OFlags::PATH | OFlags::CLOEXEC;
                let opened = rustix::fs::open(volume, flags, Mode::empty()).and_then(|it| {
                    rustix::fs::openat2(it, &path, flags, Mode::empty(), ResolveFlags::BENEATH)
                });
                opened.map_err(|error| {
                    Error::not_found(format_args!(
                        "cannot access path {path:?} in its volume: {error}"
                    ))
                })
            });
            let opened = opened.await?;
            mount.source = format!("/proc/{}/fd/{}", std::process::id(), opened.as_raw_fd()).into();
            held.push(opened);
        }
        Ok((spec, held))
    }
}

/// The exit code and the error of a run that never ran.
fn start_failure(status: &Status) -> (i32, Error) {
    let Some(failure) = &status.error else {
        return (
            128,
            Error::conflict("the container was stopped before it had started"),
        );
    };
    let (code, phrase) = match (failure.stage, failure.errno) {
        (Stage::Exec, Some(libc::ENOENT)) => (127, "executable file not found: "),
        (Stage::Exec, _) => (126, ""),
        (Stage::Isolating, Some(libc::EADDRINUSE)) => {
            return (
                128,
                Error::internal(format_args!(
                    "port is already allocated: {}",
                    failure.message
                )),
            );
        }
        _ => return (128, Error::internal(&failure.message)),
    };
    (
        code,
        Error::invalid(format_args!(
            "unable to start container process: {phrase}{}",
            failure.message
        )),
    )
}

impl Docker {
    /// Until then, the run before has the writable layer.
    pub(super) async fn require_layer(&self, it: &Container) -> Result<()> {
        match self
            .core
            .live_status(&it.run_id(it.progress().run))
            .and_then(|status| status.blocked_on)
        {
            Some(on) => Err(Error::conflict(format_args!(
                "the cleanup of container {} is blocked on {}",
                it.id, on.step
            ))),
            None => self.dismiss_stand_in(it).await,
        }
    }

    /// Gives the run once it has started, or ended without.
    async fn launch(&self, it: &Container) -> Result<Followed> {
        let (definition, run) = (it.definition(), it.progress().run + 1);
        let (mut spec, _held) = definition.to_held_spec().await?;
        self.add_neighbours(&definition, &mut spec).await?;
        self.require_layer(it).await?;
        if run > RUNS_KEPT {
            self.core.remove(&it.run_id(run - RUNS_KEPT)).await?;
        }
        self.advance(it, |progress| {
            (progress.run, progress.is_starting) = (run, true)
        })?;
        spec.id = Some(it.run_id(run));
        let launched = self.core.launch(spec).await;
        // After some errors an engine has the launch all the same.
        let mut followed = match launched {
            Ok(followed) => followed,
            Err(error) => self.find_run(it).await.ok_or(error)?,
        };
        follow(&mut followed, Outline::has_run).await;
        Ok(followed)
    }

    /// The latest run, however long its engine takes to recover.
    async fn find_run(&self, it: &Container) -> Option<Followed> {
        loop {
            match self.core.find(&it.run_id(it.progress().run)).await {
                Err(ApiError {
                    code: Code::Recovering,
                    ..
                }) => sleep(RETRY).await,
                found => return found.ok().flatten(),
            }
        }
    }

    fn note_failed_start(&self, it: &Container, code: i32, error: &Error) {
        self.note(it, |state| {
            let progress = &mut state.progress;
            (progress.is_starting, progress.exit_code, progress.error) =
                (false, code, error.message.clone());
            if progress.phase == Phase::Restarting {
                progress.phase = Phase::Exited;
            }
            state.ends += 1;
        });
    }
}

async fn follow(run: &mut Followed, is_done: impl Fn(&Outline) -> bool + Copy) {
    while let Err(ApiError {
        code: Code::Recovering,
        ..
    }) = run.until(is_done).await
    {
        sleep(RETRY).await;
    }
}

/// The caller has the container's turn, and it is not running.
pub async fn start(docker: &App, it: &Held) -> Result<()> {
    let (code, error) = match docker.launch(it).await {
        Ok(run) if run.outline().has_run() => {
            began(docker, it, run);
            return Ok(());
        }
        Ok(run) => start_failure(run.status()),
        Err(error) => (128, error),
    };
    docker.note_failed_start(it, code, &error);
    if it.definition().auto_remove {
        let _ = docker.discard(it, true).await;
    }
    Err(error)
}

fn began(docker: &App, it: &Held, run: Followed) {
    let started = run.outline().times.get(&State::Running).copied();
    docker.note(it, |state| {
        let progress = &mut state.progress;
        (progress.phase, progress.is_starting, progress.started) = (Phase::Running, false, started);
        (progress.exit_code, progress.oom_killed, progress.is_stopped) = (0, false, false);
        progress.error.clear();
    });
    docker.announce(it, "start");
    attend(docker, it, run);
}

fn attend(docker: &App, it: &Held, mut run: Followed) {
    if run.outline().is_settled {
        return ended(docker, it, Some(run.status()));
    }
    let checks = health::watch(docker.clone(), it.clone(), run.outline().id.clone());
    let (docker, it) = (docker.clone(), it.clone());
    tokio::spawn(async move {
        tokio::select! {
            () = follow(&mut run, |_| false) => {}
            never = checks => match never {},
        }
        ended(&docker, &it, Some(run.status()));
    });
}

/// `status` is missing if the run's record has been removed.
fn ended(docker: &App, it: &Held, status: Option<&Status>) {
    let (definition, before) = (it.definition(), it.progress());
    let exit = status.and_then(|it| it.exit_code.map(Exit::Code).or(it.signal.map(Exit::Signal)));
    let exit_code = exit.map_or(UNKNOWN_EXIT, Exit::shell_code);
    let oom_killed =
        status.is_some_and(|it| it.oom.is_some() || it.outcome == Some(Outcome::OutOfMemory));
    let restarts = !before.is_stopped
        && !before.is_removing
        && match definition.restart {
            Restart::No => false,
            Restart::Always | Restart::UnlessStopped => true,
            Restart::OnFailure(most) => exit_code != 0 && (most == 0 || before.restarts < most),
        };
    docker.note(it, |state| {
        let progress = &mut state.progress;
        progress.phase = if restarts {
            Phase::Restarting
        } else {
            Phase::Exited
        };
        progress.finished = status
            .and_then(|it| it.times.get(&State::Destroying).copied())
            .or(Some(Timestamp::now()));
        (progress.exit_code, progress.oom_killed) = (exit_code, oom_killed);
        progress.error = status
            .and_then(|it| it.error.clone())
            .map(|it| it.message)
            .unwrap_or_default();
        state.ends += 1;
    });
    if oom_killed {
        docker.announce(it, "oom");
    }
    docker.announce_with(it, "die", vec![("exitCode", exit_code.to_string())]);
    if restarts || definition.auto_remove {
        tokio::spawn(go_on(docker.clone(), it.clone()));
    }
}

/// Restarts or removes a container that has ended, if it is set up for that.
fn go_on(docker: App, it: Held) -> BoxFuture<'static, Result<()>> {
    let ended = it.progress();
    let lasted = ended
        .finished
        .zip(ended.started)
        .map(|(end, start)| end.since(start));
    let doublings = if lasted >= Some(STEADY) {
        0
    } else {
        ended.restarts.min(10)
    };
    async move {
        if ended.phase == Phase::Restarting {
            sleep((FIRST_PAUSE * (1 << doublings)).min(LONGEST_PAUSE)).await;
            while it.progress().phase == Phase::Restarting
                && !it.progress().is_removing
                && docker.awaits_a_neighbour(&it.definition())
            {
                sleep(RETRY).await;
            }
        }
        let _turn = it.turn().await?;
        match it.progress() {
            now if now.run != ended.run => Ok(()),
            // The next server restarts it.
            now if now.phase == Phase::Restarting && docker.core.is_shutting_down() => Ok(()),
            now if now.phase == Phase::Restarting => {
                docker.note(&it, |state| state.progress.restarts += 1);
                start(&docker, &it).await
            }
            now if now.is_removing
                || (now.phase == Phase::Exited && it.definition().auto_remove) =>
            {
                docker
                    .discard(&it, now.removes_volumes || it.definition().auto_remove)
                    .await
            }
            _ => Ok(()),
        }
    }
    .boxed()
}

/// Brings one container's state in line with what has become of its run.
async fn resume(docker: App, it: Held) -> Result<()> {
    let _turn = it.turn().await?;
    let progress = it.progress();
    if progress.is_starting {
        let Some(mut run) = docker.find_run(&it).await else {
            docker.note(&it, |state| state.progress.is_starting = false);
            tokio::spawn(go_on(docker.clone(), it.clone()));
            return Ok(());
        };
        follow(&mut run, Outline::has_run).await;
        match run.outline().has_run() {
            true => began(&docker, &it, run),
            false => {
                let (code, error) = start_failure(run.status());
                docker.note_failed_start(&it, code, &error);
            }
        }
    } else if progress.phase == Phase::Running {
        match docker.find_run(&it).await {
            Some(run) => attend(&docker, &it, run),
            None => ended(&docker, &it, None),
        }
    } else if !progress.is_removing {
        tokio::spawn(go_on(docker.clone(), it.clone()));
    }
    match progress.is_removing {
        true => docker.discard(&it, progress.removes_volumes).await,
        false => docker.dismiss_stand_in(&it).await,
    }
}

pub async fn recover(docker: App) {
    /// After this, a container whose engine is silent holds up only the requests that change it.
    const TIMEOUT: Duration = Duration::from_secs(5);
    docker.core.until_serving().await;
    let all = docker.registry.lock().all();
    let resumed = join_all(
        all.into_iter()
            .map(|it| tokio::spawn(resume(docker.clone(), it))),
    );
    let _ = tokio::time::timeout(TIMEOUT, resumed).await;
    docker.recovered.send_replace(true);
    images::release_unused(docker).await
}
