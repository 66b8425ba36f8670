//! `sortie batch`, with specs going into one pipe and statuses coming out of another.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::process::Signal;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::unix::pipe,
    sync::{Mutex as AsyncMutex, oneshot},
};

use super::{Sortie, last_words};
use crate::{
    host::processes::{Child, Process},
    status::Status,
};

pub struct Batch {
    sortie: Sortie,
    child: Child,
    input: AsyncMutex<Option<pipe::Sender>>,
    waiting: Waiting,
}

#[derive(Default)]
struct Replies {
    by_id: HashMap<String, oneshot::Sender<Status>>,
    /// The output has ended, with what was wrong with it if anything.
    end: Option<Result<()>>,
}

#[derive(Clone, Default)]
struct Waiting(Arc<Mutex<Replies>>);

impl Waiting {
    fn lock(&self) -> MutexGuard<'_, Replies> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn deliver(&self, output: pipe::Receiver) -> Result<()> {
        let mut lines = BufReader::new(output).lines();
        while let Some(line) = lines.next_line().await? {
            let status: Status = serde_json::from_str(&line)
                .with_context(|| format!("it printed what is no status: {line}"))?;
            let waiter = self.lock().by_id.remove(&status.id);
            let waiter = waiter.with_context(|| format!("it printed a status too many: {line}"))?;
            // The waiter is gone only after its deadline, which was reported.
            let _ = waiter.send(status);
        }
        Ok(())
    }
}

impl Batch {
    pub fn start(sortie: Sortie, concurrency: u32) -> Result<Self> {
        let ((input, stdin), (stdout, output)) = (pipe::pipe()?, pipe::pipe()?);
        let mut command = sortie.daemon("batch")?;
        command.args(["-j", &concurrency.to_string(), "-"]);
        command
            .stdin(stdin.into_blocking_fd()?)
            .stdout(stdout.into_blocking_fd()?);
        let child = Child::spawn(command)?;
        let waiting = Waiting::default();
        let shared = waiting.clone();
        tokio::spawn(async move {
            let end = shared.deliver(output).await;
            *shared.lock() = Replies {
                by_id: HashMap::new(),
                end: Some(end),
            };
        });
        Ok(Self {
            sortie,
            child,
            input: AsyncMutex::new(Some(input)),
            waiting,
        })
    }

    pub async fn run(&self, id: &str, mut line: Vec<u8>) -> Result<Status> {
        let (waiter, status) = oneshot::channel();
        ensure!(self.waiting.lock().end.is_none(), self.broken());
        self.waiting.lock().by_id.insert(id.into(), waiter);
        line.push(b'\n');
        if let Some(input) = self.input.lock().await.as_mut() {
            input.write_all(&line).await.map_err(|_| self.broken())?;
        }
        status.await.map_err(|_| self.broken())
    }

    fn broken(&self) -> anyhow::Error {
        match &self.waiting.lock().end {
            Some(Err(cause)) => anyhow!("sortie batch: {cause:#}"),
            _ => anyhow!("sortie batch ended early: {}", last_words(&self.sortie.log)),
        }
    }

    /// The batch, and any engines that it runs as processes.
    pub fn processes(&self) -> Vec<Process> {
        let batch = self.child.process;
        let mut all = batch.children();
        all.retain(|child| child.program() == batch.program());
        all.push(batch);
        all
    }

    pub async fn stop(&self) -> Result<()> {
        if !self.waiting.lock().by_id.is_empty() {
            Process::signal_all(&[self.child.process], Signal::INT);
        }
        self.input.lock().await.take();
        let exit = self.child.clone().wait().await?;
        if !matches!(exit.code(), Some(0 | 1)) {
            bail!(
                "sortie batch ended with {exit}: {}",
                last_words(&self.sortie.log)
            );
        }
        let garbled = matches!(self.waiting.lock().end, Some(Err(_)));
        ensure!(!garbled, self.broken());
        Ok(())
    }
}
