//! How the named execs of a container have ended, for a front that was not there to be told.
//!
//! `execs` in the container's folder has a checksummed line for each. When it is full it becomes
//! `execs.old`, so the two hold the last few thousand.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Seek, Write},
    path::Path,
};

use super::Ending;
use crate::{journal, spec::Id};

const CURRENT: &str = "execs";
const PREVIOUS: &str = "execs.old";
const FULL_BYTES: u64 = 256 << 10;

pub fn keep_ending(folder: &Path, name: &Id, ending: &Ending) -> io::Result<()> {
    let mut line = Vec::new();
    journal::encode(&(name, ending), &mut line)?;
    let path = folder.join(CURRENT);
    let mut file = File::options().append(true).create(true).open(&path)?;
    file.write_all(&line)?;
    if file.stream_position()? > FULL_BYTES {
        fs::rename(path, folder.join(PREVIOUS))?;
    }
    Ok(())
}

/// `None` if the exec still runs, or its engine has died under it. It blocks.
pub fn read_ending(folder: &Path, name: &Id) -> io::Result<Option<Ending>> {
    for file in [CURRENT, PREVIOUS] {
        let bytes = match fs::read(folder.join(file)) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            bytes => bytes?,
        };
        let lines = bytes.rsplit(|&byte| byte == b'\n');
        let mut endings = lines.filter_map(|line| journal::decode::<(Id, Ending)>(line).ok());
        if let Some((_, ending)) = endings.find(|(ended, _)| ended == name) {
            return Ok(Some(ending));
        }
    }
    Ok(None)
}
