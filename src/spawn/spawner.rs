//! Has another thread clone a child. A vfork suspends its caller, so the ring's thread must not.

use std::{io, os::fd::AsFd, sync::Arc, thread, time::Duration};

use rustix::{
    event::PollFlags,
    process::{Signal, WaitId, WaitIdOptions, pidfd_send_signal, waitid},
};

use super::{
    clone::{Abort, Cloned, clone},
    plan::{Script, Start},
    threads::Queue,
};
use crate::ring::Fd;

static CLONES: Queue = Queue::new(Duration::from_millis(200));

/// Kills a child that is still on its way when its caller goes away.
struct Waiting<'a>(Option<&'a Abort>);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.inspect(|abort| abort.abort());
    }
}

/// Kills and reaps a child that arrives after its caller has gone.
struct Unclaimed(Option<Cloned>);

impl Drop for Unclaimed {
    fn drop(&mut self) {
        if let Some(Cloned { pidfd, .. }) = self.0.take() {
            let _ = pidfd_send_signal(&pidfd, Signal::KILL);
            let reap = move || waitid(WaitId::PidFd(pidfd.as_fd()), WaitIdOptions::EXITED).is_ok();
            let _ = thread::Builder::new().spawn(reap);
        }
    }
}

/// `report` is the pipe from the child, if it has one.
pub async fn run(
    script: Arc<Script>,
    mut start: Start,
    report: Option<&Fd>,
    abort: &Abort,
) -> io::Result<Cloned> {
    // The clone has returned by the time that the child has something to say, or has closed it.
    let child_has_reported = async {
        if let Some(pipe) = report {
            tokio::select! {
                biased;
                _ = pipe.poll(PollFlags::IN) => {}
                () = abort.withdrawn() => {}
            }
        }
    };
    let inheritance = start.inheritance.clone();
    let switch = abort.clone();
    let mut waiting = Waiting(Some(abort));
    let work = move |has_inherited| {
        if switch.is_withdrawn() {
            return Err(rustix::io::Errno::CANCELED);
        }
        start.has_inherited = has_inherited;
        clone(&script, &start, &switch).map(|cloned| Unclaimed(Some(cloned)))
    };
    let cloned = CLONES.run(inheritance, work, child_has_reported).await;
    waiting.0 = None;
    cloned??.0.take().ok_or(io::ErrorKind::NotFound.into())
}
