//! Faults that strike the whole server, on a seeded schedule.

use std::{
    cell::{Cell, RefCell},
    fs::{self, File},
    io::{self, Read},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::ValueEnum;
use fastrand::Rng;
use rustix::{
    mount::{MountFlags, mount_remount},
    process::{Resource, Rlimit, Signal, getrlimit, prlimit},
};
use tokio::time::{sleep, timeout};

use super::fixtures::DISK_OPTIONS;
use crate::{
    case::name_of,
    host::{cgroups, processes::Process},
    launcher::Server,
    pace::Pace,
    trial::Bench,
};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Fault {
    /// kill -9 of the front, which is started again
    Front,
    /// kill -9 of one engine
    Engine,
    /// kill -9 of the front and every engine at once
    All,
    /// SIGSTOP of one engine, for a moment or until the front reports it
    Stop,
    /// sortie's directory is full for a moment
    Disk,
    /// The front and the engines can open nothing more for a moment
    Descriptors,
    /// No process can be made for a moment
    Pids,
}

const POLL: Duration = Duration::from_millis(5);
/// How long a shortage lasts.
const SHORTAGE_MILLIS: std::ops::Range<u64> = 20..200;

/// The faults so far, which strike one at a time, to tell which ones a container lived through.
#[derive(Default)]
pub struct History {
    begun: RefCell<Vec<Fault>>,
    ended: Cell<usize>,
}

/// How many faults were over at some moment.
#[derive(Clone, Copy)]
pub struct Mark(usize);

impl History {
    pub fn mark(&self) -> Mark {
        Mark(self.ended.get())
    }

    pub fn any_since(&self, mark: Mark, kinds: &[Fault]) -> bool {
        (self.begun.borrow()[mark.0..].iter()).any(|kind| kinds.contains(kind))
    }

    /// For a problem's line: the first faults that were not over at `mark`.
    pub fn next_after(&self, mark: Mark) -> String {
        let next = Vec::from_iter(self.begun.borrow()[mark.0..].iter().take(3).map(name_of));
        match next.is_empty() {
            true => String::new(),
            false => format!(" (from fault {} on: {})", mark.0 + 1, next.join(", ")),
        }
    }
}

/// Spreads the faults over the load by its progress, so their number is the same on any host.
pub async fn inject(bench: &Bench<'_>, pace: &Pace, history: &History) -> Result<()> {
    let settings = bench.settings;
    let mut rng = Rng::with_seed(settings.seed);
    let mut deck = Vec::new();
    for index in 0..settings.fault_count {
        // The last tenth of a slot is spared, so that the final fault still meets some load.
        let moment = (index as f64 + rng.f64() * 0.9) / settings.fault_count as f64;
        while pace.progress() < moment {
            sleep(Duration::from_millis(3)).await;
        }
        if deck.is_empty() {
            deck.clone_from(&settings.faults);
            rng.shuffle(&mut deck);
        }
        let fault = deck.pop().context("there is no kind of fault")?;
        let name = name_of(&fault);
        let is_first = !history.any_since(Mark(0), &[fault]);
        history.begun.borrow_mut().push(fault);
        let strike = timeout(
            settings.common.deadline,
            strike(bench, fault, is_first, rng.fork()),
        )
        .await;
        let struck = strike.context("the server did not get over it").flatten();
        struck.with_context(|| format!("fault {} ({name})", index + 1))?;
        history.ended.update(|count| count + 1);
        bench.count(format!("fault {name}"));
    }
    Ok(())
}

/// `is_first` says that no fault of this kind has struck yet.
async fn strike(bench: &Bench<'_>, fault: Fault, is_first: bool, mut rng: Rng) -> Result<()> {
    let server = bench.launcher.server()?;
    let shortage = sleep(Duration::from_millis(rng.u64(SHORTAGE_MILLIS)));
    match fault {
        Fault::Front | Fault::All => {
            let engines = match fault {
                Fault::All => server.engines().await?,
                _ => Vec::new(),
            };
            server.kill_front(&engines).await?;
            sleep(Duration::from_millis(rng.u64(..20))).await;
            server.start_front().await
        }
        Fault::Engine => kill_an_engine(server, &mut rng).await,
        Fault::Stop => {
            let stopped = StoppedEngine::stop(choose_an_engine(server, &mut rng).await?);
            // A report takes seconds, in which most of the load stands still.
            if is_first || rng.u8(..8) == 0 {
                let silent = || server.engines_where(|state| state == "silent");
                while server.engines().await?.contains(&stopped.0)
                    && !silent().await?.contains(&stopped.0)
                {
                    sleep(POLL * 20).await;
                }
            }
            sleep(Duration::from_millis(rng.u64(SHORTAGE_MILLIS))).await;
            Ok(())
        }
        Fault::Disk => {
            let _full = FullDisk::fill(bench)?;
            shortage.await;
            Ok(())
        }
        Fault::Descriptors => {
            let _lowered = NoDescriptors::impose(server.processes().await?);
            shortage.await;
            Ok(())
        }
        Fault::Pids => {
            let cgroup = bench
                .fixtures
                .pids
                .as_ref()
                .context("there is no cgroup to limit")?;
            cgroups::write(cgroup.path(), "pids.max", "0")?;
            let _limited = NoPids(cgroup);
            shortage.await;
            Ok(())
        }
    }
}

async fn choose_an_engine(server: &Server, rng: &mut Rng) -> Result<Process> {
    loop {
        match rng.choice(server.engines().await?) {
            Some(engine) => return Ok(engine),
            None => sleep(POLL).await,
        }
    }
}

/// Returns once the front has noticed.
async fn kill_an_engine(server: &Server, rng: &mut Rng) -> Result<()> {
    let victim = choose_an_engine(server, rng).await?;
    Process::signal_all(&[victim], Signal::KILL);
    while server.engines().await?.contains(&victim) {
        sleep(POLL).await;
    }
    Ok(())
}

/// An engine that stands still until this is dropped.
struct StoppedEngine(Process);

impl StoppedEngine {
    fn stop(engine: Process) -> Self {
        Process::signal_all(&[engine], Signal::STOP);
        Self(engine)
    }
}

impl Drop for StoppedEngine {
    fn drop(&mut self) {
        Process::signal_all(&[self.0], Signal::CONT);
    }
}

/// Each of these ends its shortage when dropped, also if the run is interrupted.
struct FullDisk(PathBuf);
struct NoDescriptors(Vec<(Process, Rlimit)>);
struct NoPids<'a>(&'a cgroups::Owned);

impl FullDisk {
    /// Shrinks the tmpfs to a little more than it holds, and fills the rest.
    fn fill(bench: &Bench) -> Result<Self> {
        const SLACK_BYTES: u64 = 16 << 20;
        let disk = bench
            .fixtures
            .disk
            .as_ref()
            .context("there is no disk to fill")?;
        let full = Self(disk.0.clone());
        let usage = rustix::fs::statvfs(&full.0)?;
        let size = (usage.f_blocks - usage.f_bfree) * usage.f_frsize + SLACK_BYTES;
        mount_remount(&full.0, MountFlags::empty(), format!("size={size}"))?;
        match io::copy(
            &mut io::repeat(0).take(size),
            &mut File::create(full.ballast())?,
        ) {
            Err(error) if error.kind() != io::ErrorKind::StorageFull => Err(error.into()),
            _ => Ok(full),
        }
    }

    fn ballast(&self) -> PathBuf {
        self.0.join(".ballast")
    }
}

impl Drop for FullDisk {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.ballast());
        let _ = mount_remount(&self.0, MountFlags::empty(), DISK_OPTIONS);
    }
}

impl NoDescriptors {
    fn impose(sortie: Vec<Process>) -> Self {
        let lower = |process: Process| {
            let limit = Rlimit {
                current: Some(process.descriptor_count()),
                maximum: getrlimit(Resource::Nofile).maximum,
            };
            let before = prlimit(Some(process.pid().ok()?), Resource::Nofile, limit);
            Some((process, before.ok()?))
        };
        Self(
            sortie
                .into_iter()
                .filter(|it| it.is_ours())
                .filter_map(lower)
                .collect(),
        )
    }
}

impl Drop for NoDescriptors {
    fn drop(&mut self) {
        for (process, limit) in self.0.iter().filter(|(process, _)| process.is_ours()) {
            let _ = process
                .pid()
                .map(|pid| prlimit(Some(pid), Resource::Nofile, *limit));
        }
    }
}

impl Drop for NoPids<'_> {
    fn drop(&mut self) {
        let _ = cgroups::write(self.0.path(), "pids.max", "max");
    }
}
