//! Turns the lines of a batch into jobs, reading no further ahead than a few of them.

use std::{
    fs::File,
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use indicatif::ProgressBar;
use tokio::sync::mpsc;

use super::template::Template;
use crate::{
    batch::Job,
    cli::{Error, Result},
    ring::Fd,
    spec::{Spec, text::Splitter},
};

const READ_BYTES: usize = 64 << 10;
const READ_AHEAD: usize = 16;

pub struct Input {
    path: PathBuf,
    file: File,
    /// None for a pipe.
    size: Option<u64>,
    template: Template,
}

impl Input {
    pub fn open(path: &Path, template: Template) -> Result<Self> {
        let open = || {
            let file = match path == Path::new("-") {
                true => io::stdin().as_fd().try_clone_to_owned()?.into(),
                false => File::open(path)?,
            };
            let about = file.metadata()?;
            if about.is_dir() {
                return Err(io::Error::from_raw_os_error(libc::EISDIR));
            }
            let path = path.into();
            let size = about.is_file().then_some(about.len());
            Ok(Self {
                path,
                file,
                size,
                template,
            })
        };
        open().map_err(|error| cannot_read(path, error))
    }

    /// Starts reading. The length of `bar` is a guess until the end is reached.
    pub fn jobs(self, bar: ProgressBar) -> mpsc::Receiver<Result<Job>> {
        let (sender, jobs) = mpsc::channel(READ_AHEAD);
        tokio::task::spawn_local(self.read(sender, bar));
        jobs
    }

    async fn read(self, jobs: mpsc::Sender<Result<Job>>, bar: ProgressBar) -> Option<()> {
        let file = Fd::from(std::os::fd::OwnedFd::from(self.file));
        let mut splitter = Splitter::new(Spec::MAX_BYTES);
        if self.template.is_sweep() {
            splitter.keep_spaces();
        }
        let mut bytes = 0;
        let mut newlines = 0;
        let mut count = 0;
        loop {
            let piece = match file.read(READ_BYTES).await {
                Ok(piece) => piece,
                Err(error) => return jobs.send(Err(cannot_read(&self.path, error))).await.ok(),
            };
            match piece.is_empty() {
                true => splitter.end(),
                false => splitter.push(&piece),
            }
            bytes += piece.len() as u64;
            newlines += piece.iter().filter(|byte| **byte == b'\n').count() as u64;
            if let Some(size) = self.size {
                bar.set_length((newlines as f64 * size as f64 / bytes as f64) as u64);
            }
            while let Some(line) = splitter.next_line() {
                count += 1;
                let number = line.number;
                let parse = |text: &str| self.template.spec(text, number);
                let job = Job::new(line, !self.template.is_sweep(), parse);
                jobs.send(Ok(job)).await.ok()?;
            }
            if piece.is_empty() {
                bar.set_length(count);
                return None;
            }
        }
    }
}

fn cannot_read(path: &Path, error: io::Error) -> Error {
    Error::io(format_args!("cannot read {path:?}"), error)
}
