//! The thread that writes a batch's results: with their output if that is wanted, and in the order
//! of their lines if that is.

use std::{
    collections::{BTreeMap, VecDeque},
    fs::File,
    io::{self, IsTerminal, Read, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::mpsc,
};

use clap::Args;
use indicatif::ProgressBar;
use serde::Serialize;

use crate::{
    batch::Slot,
    spec::{Content, Status},
};

/// Of each stream, in one result.
const MAX_OUTPUT_BYTES: u64 = 16 << 20;
/// So much is gathered for one write.
const WRITE_BYTES: usize = 256 << 10;

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print the results in the order of their lines
    #[arg(short, long)]
    pub keep_order: bool,
    /// Put what each job wrote into its result, as stdout and stderr
    #[arg(long, alias = "include-output")]
    output: bool,
}

pub enum Message {
    /// This line was read. Only sent with `--keep-order`.
    Expected(u64),
    Result(u64, Box<Status>, Option<Slot>),
}

#[derive(Serialize)]
struct Numbered<'a> {
    #[serde(flatten)]
    status: &'a Status,
    line: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    stdout: Option<Content>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stderr: Option<Content>,
}

pub struct Writer {
    format: Format,
    bar: Option<ProgressBar>,
    pending: Vec<u8>,
    /// Of the jobs whose results are pending.
    slots: Vec<Slot>,
    /// The lines whose results are yet to be written.
    expected: VecDeque<u64>,
    early: Early,
}

/// Results that wait for an earlier line. They are kept in a file, so that a slow job neither
/// holds up the others nor fills the memory.
struct Early {
    directory: PathBuf,
    file: Option<File>,
    end: u64,
    /// Offsets and lengths, by line.
    places: BTreeMap<u64, (u64, usize)>,
}

impl Early {
    fn keep(&mut self, line: u64, bytes: &[u8]) -> io::Result<()> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(tempfile::tempfile_in(&self.directory)?),
        };
        if self.places.is_empty() {
            self.end = 0;
        }
        file.write_all_at(bytes, self.end)?;
        self.places.insert(line, (self.end, bytes.len()));
        self.end += bytes.len() as u64;
        Ok(())
    }

    fn take(&mut self, line: u64) -> io::Result<Option<Vec<u8>>> {
        let (Some(file), Some((offset, length))) = (&self.file, self.places.remove(&line)) else {
            return Ok(None);
        };
        let mut bytes = vec![0; length];
        file.read_exact_at(&mut bytes, offset).map(|()| Some(bytes))
    }
}

impl Writer {
    /// `directory` is sortie's.
    pub fn new(format: Format, bar: ProgressBar, directory: &Path) -> Self {
        Self {
            format,
            bar: io::stdout().is_terminal().then_some(bar),
            pending: Vec::new(),
            slots: Vec::new(),
            expected: VecDeque::new(),
            early: Early {
                directory: directory.into(),
                file: None,
                end: 0,
                places: BTreeMap::new(),
            },
        }
    }

    pub fn run(mut self, queue: &mpsc::Receiver<Message>) -> io::Result<()> {
        while let Ok(first) = queue.recv() {
            for message in [first].into_iter().chain(queue.try_iter()) {
                self.handle(message)?;
            }
            self.flush()?;
        }
        // After an interruption some lines have no result.
        for line in std::mem::take(&mut self.expected) {
            self.early
                .take(line)?
                .map_or(Ok(()), |bytes| self.write(&bytes))?;
        }
        self.flush()
    }

    fn handle(&mut self, message: Message) -> io::Result<()> {
        let (line, status, slot) = match message {
            Message::Result(line, status, slot) => (line, status, slot),
            Message::Expected(line) => {
                self.expected.push_back(line);
                return Ok(());
            }
        };
        let bytes = self.render(line, *status)?;
        if self.expected.front().is_some_and(|first| *first != line) {
            return self.early.keep(line, &bytes);
        }
        self.slots.extend(slot);
        let mut next = Some(bytes);
        while let Some(bytes) = next {
            self.write(&bytes)?;
            self.expected.pop_front();
            next = self
                .expected
                .front()
                .map_or(Ok(None), |line| self.early.take(*line))?;
        }
        Ok(())
    }

    fn render(&self, line: u64, mut status: Status) -> io::Result<Vec<u8>> {
        let mut is_whole = true;
        let rotation = status.spec.log_rotate.is_some();
        let mut read = |path: &Option<PathBuf>| {
            let mut bytes = Vec::new();
            if let Some(path) = path.as_ref().filter(|path| path.exists()) {
                let read = File::open(path)
                    .and_then(|log| log.take(MAX_OUTPUT_BYTES + 1).read_to_end(&mut bytes));
                is_whole &= !rotation && read.is_ok_and(|length| length as u64 <= MAX_OUTPUT_BYTES);
                bytes.truncate(MAX_OUTPUT_BYTES as usize);
            }
            Content::of(bytes)
        };
        let [stdout, stderr] = [&status.stdout_path, &status.stderr_path]
            .map(|path| self.format.output.then(|| read(path)));
        status.output_complete &= is_whole;
        let status = &status.redacted();
        let mut bytes = serde_json::to_vec(&Numbered {
            status,
            line,
            stdout,
            stderr,
        })?;
        bytes.push(b'\n');
        Ok(bytes)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.pending.extend_from_slice(bytes);
        match self.pending.len() < WRITE_BYTES {
            true => Ok(()),
            false => self.flush(),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        let write = || io::stdout().write_all(&self.pending);
        match &self.bar {
            Some(bar) => bar.suspend(write)?,
            None => write()?,
        }
        self.pending.clear();
        self.slots.clear();
        Ok(())
    }
}
