//! Starts, measures and ends processes. Only loadgen's own descendants are ever signalled.

use std::{
    fs,
    os::fd::OwnedFd,
    path::PathBuf,
    process::{Command, ExitStatus, Stdio},
    sync::mpsc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitOptions, getpid, pidfd_open, pidfd_send_signal, wait,
};
use tokio::sync::watch;

use super::{field, read};
use crate::raw;

/// Reaps what the kernel hands to loadgen as a subreaper, which all goes to the main thread.
/// Children of its own are started and awaited by other threads, and so left alone.
pub async fn reap_orphans() {
    let options = WaitOptions::NOHANG | WaitOptions::from_bits_retain(libc::__WNOTHREAD as u32);
    loop {
        while let Ok(Some(_)) = wait(options) {}
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub fn cannot_run(command: &Command) -> String {
    format!("cannot run {}", command.get_program().display())
}

/// Runs a short command that must succeed, and returns what it printed.
pub async fn output_of(mut command: Command) -> Result<String> {
    tokio::task::spawn_blocking(move || {
        let output = command.stdin(Stdio::null()).output();
        let output = output.with_context(|| cannot_run(&command))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        let program = command.get_program().display();
        let status = output.status;
        ensure!(
            status.success(),
            "{program} failed ({status}): {}",
            complaint.trim()
        );
        Ok(String::from_utf8_lossy(&output.stdout).into())
    })
    .await?
}

/// A long-lived child.
#[derive(Clone)]
pub struct Child {
    pub process: Process,
    exit: watch::Receiver<Option<ExitStatus>>,
}

impl Child {
    pub fn spawn(mut command: Command) -> Result<Self> {
        let (tell_start, start) = mpsc::channel();
        let (tell_exit, exit) = watch::channel(None);
        std::thread::Builder::new().spawn(move || {
            let child = command.spawn().with_context(|| cannot_run(&command));
            // It holds the child's ends of any pipes.
            drop(command);
            match child {
                Ok(mut child) => {
                    let _ = tell_start.send(Ok(Process(child.id() as i32)));
                    tell_exit.send_replace(child.wait().ok());
                }
                Err(error) => drop(tell_start.send(Err(error))),
            }
        })?;
        let process = start.recv()??;
        Ok(Self { process, exit })
    }

    pub fn exit(&self) -> Option<ExitStatus> {
        *self.exit.borrow()
    }

    pub async fn wait(mut self) -> Result<ExitStatus> {
        let exit = *self.exit.wait_for(Option::is_some).await?;
        exit.context("a child vanished")
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process(pub i32);

impl Process {
    fn path(self, file: &str) -> PathBuf {
        format!("/proc/{}/{file}", self.0).into()
    }

    pub fn pid(self) -> Result<Pid> {
        Pid::from_raw(self.0.max(0)).ok_or_else(|| anyhow!("{} is not a pid", self.0))
    }

    fn parent(self) -> Option<Self> {
        let parent = field(&read(self.path("status")), "PPid:");
        (parent != 0).then_some(Self(parent as i32))
    }

    pub fn descends_from(self, ancestor: Self) -> bool {
        std::iter::successors(self.parent(), |it| it.parent()).any(|it| it == ancestor)
    }

    pub fn is_ours(self) -> bool {
        self.descends_from(Self(getpid().as_raw_pid()))
    }

    /// A handle that cannot come to mean another process, if this one is alive and ours.
    fn open(self) -> Option<OwnedFd> {
        let handle = pidfd_open(self.pid().ok()?, PidfdFlags::empty()).ok()?;
        self.is_ours().then_some(handle)
    }

    /// Signals all at as nearly the same moment as can be. Those that are gone are skipped.
    pub fn signal_all(processes: &[Self], signal: Signal) {
        let handles: Vec<_> = processes.iter().filter_map(|it| it.open()).collect();
        for handle in handles {
            let _ = pidfd_send_signal(handle, signal);
        }
    }

    pub fn name(self) -> String {
        let command = read(self.path("cmdline")).replace('\0', " ");
        let name = read(self.path("comm"));
        format!("{} ({}) {}", self.0, name.trim(), command.trim())
    }

    pub fn program(self) -> Option<PathBuf> {
        fs::read_link(self.path("exe")).ok()
    }

    /// Resident memory that no file backs.
    pub fn memory_kib(self) -> u64 {
        let status = read(self.path("status"));
        field(&status, "RssAnon:") + field(&status, "RssShmem:")
    }

    /// Memory that no other process shares.
    pub fn private_kib(self) -> u64 {
        let maps = read(self.path("smaps_rollup"));
        field(&maps, "Private_Clean:") + field(&maps, "Private_Dirty:")
    }

    fn entries(self, dir: &str) -> impl Iterator<Item = PathBuf> {
        let entries = fs::read_dir(self.path(dir)).into_iter().flatten().flatten();
        entries.map(|entry| entry.path())
    }

    /// Of all its threads, also those that have ended, and of none of its children.
    pub fn cpu_time(self) -> Duration {
        let time = self.pid().ok().and_then(raw::cpu_time);
        time.unwrap_or_default()
    }

    pub fn descriptor_count(self) -> u64 {
        // Since Linux 6.2 the size of the directory is the count.
        match fs::metadata(self.path("fd")).map_or(0, |dir| dir.len()) {
            0 => self.entries("fd").count() as u64,
            count => count,
        }
    }

    /// What each descriptor refers to.
    pub fn descriptors(self) -> Vec<String> {
        let describe = |link: PathBuf| {
            let target = fs::read_link(&link).ok()?.to_string_lossy().into_owned();
            let info = || {
                read(
                    self.path("fdinfo")
                        .join(link.file_name().unwrap_or_default()),
                )
            };
            let stale = target.contains("pidfd") && info().contains("Pid:\t-1");
            Some(if stale { STALE_PIDFD.into() } else { target })
        };
        self.entries("fd").filter_map(describe).collect()
    }

    pub fn children(self) -> Vec<Self> {
        let lists: Vec<_> = self
            .entries("task")
            .map(|it| read(it.join("children")))
            .collect();
        let pids = lists.iter().flat_map(|list| list.split_whitespace());
        pids.filter_map(|pid| pid.parse().ok().map(Self)).collect()
    }
}

pub const STALE_PIDFD: &str = "the pidfd of a reaped process";

/// Every process that loadgen started, directly or not, and that is still there.
pub fn descendants() -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.map(Process)
        .filter(|process| process.is_ours())
        .collect()
}
