//! Finds out what came of a spawn whose engine died, for a container without an init.
//!
//! The child writes a [start note](crate::spawn::Options::start_note) before it can execute the command.
//! The note names the process, and the kernel knows whether that has executed anything, even of a zombie.

use std::{
    fs,
    io::{self, ErrorKind},
    time::{Duration, Instant},
};

use super::{
    Engine,
    container::Container,
    watch::{lost, never_ran},
};
use crate::{
    launch::EXIT_FILE,
    lifecycle::{End, Fate},
    spawn::{Child, Identity, Orphans, Remains},
    spec::Timestamp,
};

/// A child that has not reached its exec by then is stuck, and is killed.
const PATIENCE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(5);

pub async fn find(engine: &Engine, container: &Container) -> io::Result<Fate> {
    let began = Instant::now();
    while began.elapsed() < 2 * PATIENCE {
        if let Some(found) = look(engine, container).await? {
            return Ok(found);
        }
        if began.elapsed() > PATIENCE {
            let _ = container.resources().kill_the_rest().await;
        }
        tokio::time::sleep(PAUSE).await;
    }
    Ok(ended(lost("its process does not obey a kill")))
}

fn ended(end: End) -> Fate {
    Fate::Ended { end, at: None }
}

/// `None` while the child is on its way to the exec.
async fn look(engine: &Engine, container: &Container) -> io::Result<Option<Fate>> {
    let resources = container.resources();
    // The cgroup is read first: a child that has left it by now has written all that it ever will.
    let is_vacant = match resources.cgroup() {
        Some(cgroup) => cgroup.pids().await?.is_empty(),
        None => true,
    };
    let path = resources.folder().join(EXIT_FILE);
    let read_note = || match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        note => note,
    };
    let note = read_note()?;
    if note.is_empty() {
        return Ok(is_vacant.then(|| ended(never_ran())));
    }
    let identity = Identity::from_start_note(&String::from_utf8_lossy(&note));
    let note_start = |pid| -> io::Result<()> {
        container.note_start(pid, Timestamp(fs::metadata(&path)?.modified()?));
        Ok(())
    };
    // For a child that has been reaped. It may have failed and taken its note back since that was read.
    let unwatched = || {
        let remains =
            identity.and_then(|it| Some((it.pid, Orphans(&engine.home.path()).find(it)?)));
        Ok(Some(ended(match remains {
            Some((
                pid,
                Remains {
                    has_executed: true,
                    exit,
                },
            )) => note_start(pid).map(|()| End::Exit(exit))?,
            None if !read_note()?.is_empty() => lost("it ended while no engine watched it"),
            _ => never_ran(),
        })))
    };
    let child = match identity {
        Some(identity) => Child::adopt(identity).await?,
        None => None,
    };
    let Some(child) = child else {
        return unwatched();
    };
    let has_ended = child.has_ended();
    match child.has_executed().await? {
        None => return unwatched(),
        Some(false) => return Ok(has_ended.then(|| ended(never_ran()))),
        Some(true) => {}
    }
    let pid = child.pid();
    if !has_ended {
        note_start(pid)?;
        engine.launcher.adopt(resources, child, true);
        return Ok(Some(Fate::Alive { pid }));
    }
    match child.peek().await {
        Ok(exit) => note_start(pid).map(|()| Some(ended(End::Exit(exit)))),
        Err(_) => unwatched(),
    }
}
