//! The reaper: the parent of a server's engine. If the engine dies, its containers become the reaper's
//! children, so their exit statuses are kept whatever becomes of the front.

use std::{fs::File, io, os::fd::AsFd, path::Path, process::ExitCode, sync::Arc};

use rustix::process::{getpid, set_child_subreaper};

use super::boot::own_program;
use crate::{
    ring,
    spawn::{self, Options, Orphans},
    spec::cause,
};

/// The hidden command `__reaper`. The engine gets its stdin and stderr, and has `home` as its directory.
pub fn reaper_main(home: &Path) -> ExitCode {
    match run(home) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("the reaper of {home:?}: {}", cause(&error));
            ExitCode::from(125)
        }
    }
}

fn run(home: &Path) -> io::Result<()> {
    rustix::thread::set_name(c"sortie-reaper")?;
    set_child_subreaper(Some(getpid()))?;
    let control = io::stdin().as_fd().try_clone_to_owned()?;
    let log = io::stderr().as_fd().try_clone_to_owned()?;
    // The front learns of the engine's death by the end of that connection.
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    let options = Options {
        stdio: [Some(control), None, Some(log)].map(|stream| stream.map(Arc::new)),
        ..Options::default()
    };
    let plan = own_program(&["__engine".as_ref()], &options).map_err(io::Error::other)?;
    drop(options);
    let engine = ring::block_on(async { spawn::spawn(plan).await.map(|child| child.identity()) });
    let engine = engine
        .map_err(io::Error::other)?
        .map_err(io::Error::other)?;
    Orphans(home).reap_after(engine)
}
