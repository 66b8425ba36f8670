//! `sortie logs`.

use std::{
    io::{self, Write},
    process::ExitCode,
    thread,
    time::Duration,
};

use clap::Args;

use super::{directory_of, find_workload, unknown};
use crate::{
    cli::{Error, Global, Result, client::live},
    journal::{Directory, EngineDirectory, Lookup, Role},
    output::{Access, Stream, Transcript},
    spec::Id,
};

/// Without a server, nothing says when a log has grown.
const POLL: Duration = Duration::from_millis(50);

#[derive(Args, Clone)]
#[command(after_help = "\
The container's stdout goes to stdout and its stderr to stderr, byte for byte.

Examples:
  sortie logs job-42
  sortie logs --follow --stream stderr job-42")]
pub struct Logs {
    /// The container
    id: Id,
    /// Go on until the container has finished
    #[arg(short, long)]
    follow: bool,
    /// Print only stdout or stderr, on stdout
    #[arg(long)]
    stream: Option<Stream>,
    /// Skip this many bytes of the stream
    #[arg(
        long,
        value_name = "BYTES",
        requires = "stream",
        default_value_t,
        hide_default_value = true
    )]
    offset: u64,
    /// Begin with the last so many lines of each stream
    #[arg(short = 'n', long, value_name = "N", conflicts_with = "offset")]
    tail: Option<u64>,
}

impl Logs {
    pub fn following(id: Id) -> Self {
        Self {
            id,
            follow: true,
            stream: None,
            offset: 0,
            tail: None,
        }
    }

    pub fn run(self, global: &Global) -> Result<ExitCode> {
        if global.json {
            return Err("logs are raw bytes, and have no --json".into());
        }
        let stdout = || self.copy(global, self.stream.unwrap_or_default(), &mut io::stdout());
        let stderr = || self.copy(global, Stream::Stderr, &mut io::stderr());
        match (self.stream, self.follow) {
            (Some(_), _) => stdout()?,
            (None, false) => stdout().and_then(|()| stderr())?,
            (None, true) => {
                let (logs, global) = (self.clone(), global.clone());
                // Not scoped: if stdout fails, the other stream is not waited for.
                let follow = move || logs.copy(&global, Stream::Stderr, &mut io::stderr());
                let other = thread::Builder::new()
                    .spawn(follow)
                    .map_err(Error::thread)?;
                stdout()?;
                other.join().map_err(|_| "cannot follow stderr")??;
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    fn copy(&self, global: &Global, stream: Stream, output: &mut dyn Write) -> Result {
        let Self {
            id, follow, offset, ..
        } = self;
        if live::logs(global, id, stream, (*offset, self.tail), *follow, output)?.is_some() {
            return Ok(());
        }
        let directory = directory_of(global, id)?;
        let ids = match find_workload(global, &directory, id)? {
            Some((definition, progress)) => definition.kept_attempts(progress.attempt).collect(),
            None if matches!(directory.read(id)?, Lookup::Absent) => return Err(unknown(id)),
            None => vec![id.clone()],
        };
        let cannot_read = |error| {
            Error::io(
                format_args!("{id}: cannot read its {}", stream.name()),
                error,
            )
        };
        let mut parts = Vec::from_iter(
            ids.iter()
                .map(|id| (directory.container(id), Transcript::of_stream(stream, true))),
        );
        let mut missing = self.tail;
        for (folder, transcript) in parts.iter_mut().rev().filter(|_| self.tail.is_some()) {
            let lines = missing.unwrap_or(0);
            missing = transcript
                .skip_to_last(folder, lines)
                .map_err(cannot_read)?;
        }
        let mut passed = 0;
        for ((folder, mut transcript), part) in parts.into_iter().zip(&ids) {
            let wanted = transcript.skip_to(offset.saturating_sub(passed));
            let start = transcript.skip_what_is_gone(&folder).map_err(cannot_read)?;
            if start > wanted {
                live::warn_of_rotation(id, stream, start);
            }
            loop {
                // Asked first, so that the last look comes after the last write.
                let is_live = *follow && may_write(&directory, part);
                let mut chunks = transcript
                    .read(&folder, true, Access::Blocking)
                    .map_err(cannot_read)?;
                match chunks.pop() {
                    Some(chunk) => (output.write_all(&chunk.bytes).and_then(|()| output.flush()))
                        .map_err(Error::output)?,
                    None if is_live => thread::sleep(POLL),
                    None => break,
                }
            }
            passed += transcript.length(&folder).map_err(cannot_read)?;
        }
        Ok(())
    }
}

/// A container whose `run` or `batch` was killed stays live on record until the next sweep.
fn may_write(directory: &Directory, id: &Id) -> bool {
    match directory.lookup(id) {
        Ok(Lookup::Live(Some(owner))) if owner.role() == Role::Foreground => {
            matches!(EngineDirectory::take_existing(directory, &owner), Ok(None))
        }
        found => matches!(found, Ok(Lookup::Live(_)) | Err(_)),
    }
}
