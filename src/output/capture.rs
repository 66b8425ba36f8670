//! The output of one container, from before its start until all is delivered.

use std::{cell::RefCell, io, os::fd::OwnedFd, path::Path, rc::Rc, sync::Arc, time::Duration};

use smallvec::SmallVec;
use tokio::task::JoinHandle;

use super::{
    Report, Spool, Stream, feed,
    fifo::{Fifo, Owner, Place},
    log::Log,
    meter::Meter,
    relay::{self, Outlet, Relay},
    times::Times,
};
use crate::spec::{Failure, LogRotate, Stage};

/// Copies in tasks of its own from the moment that it is made, so no byte depends on a caller's
/// future being polled. Dropping it stops them and leaves the FIFOs for [`Capture::reopen`].
pub struct Capture {
    meter: Rc<Meter>,
    copiers: RefCell<SmallVec<[JoinHandle<()>; 2]>>,
    /// See [`Caller::same_user`].
    same_user: bool,
    /// Open until the result is on record, or a recovery would take them for lost.
    fifos: Option<[Arc<OwnedFd>; 2]>,
}

/// Where the output of a foreground container or a terminal is kept, and how much there may be.
#[derive(Clone, Copy, Debug, Default)]
pub struct Destination<'a> {
    /// The container's directory, if logs are kept.
    pub logs: Option<&'a Path>,
    pub limit: Option<u64>,
    pub rotate: Option<LogRotate>,
}

/// The FIFOs that lead to a container's logs.
#[derive(Clone, Copy)]
pub struct Fifos<'a> {
    pub place: Place<'a>,
    pub owner: Owner,
    /// How long the first bytes may wait in them. A job that ends meanwhile costs one wake-up.
    pub delay: Duration,
}

/// Those who read a foreground container.
#[derive(Debug)]
pub struct Caller {
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
    /// The job has the caller's uid on the host, so it could reopen the caller's pipes as
    /// `/dev/stdout`.
    pub same_user: bool,
}

impl Destination<'_> {
    fn log(&self, stream: Stream) -> io::Result<Option<Log>> {
        let create = |dir| Log::create(stream.path(dir), self.rotate);
        self.logs.map(create).transpose()
    }
}

fn cannot_prepare(error: io::Error) -> Failure {
    Failure::io(Stage::Provisioning, "cannot set up the output", error)
}

impl Capture {
    /// With no stream yet.
    pub fn new(limit: Option<u64>) -> Self {
        let meter = Rc::<Meter>::default();
        meter.set_limit(limit);
        Self {
            meter,
            copiers: RefCell::default(),
            same_user: false,
            fifos: None,
        }
    }

    fn start(&self, copier: impl Future<Output = ()> + 'static) {
        let copier = tokio::task::spawn_local(copier);
        self.copiers.borrow_mut().push(copier);
    }

    /// Makes the empty logs in `dir`, ahead of [`create`](Self::create).
    pub fn make_logs(dir: &Path) -> Result<(), Failure> {
        let make = |stream: Stream| Log::create(stream.path(dir), None).map(drop);
        Stream::BOTH
            .into_iter()
            .try_for_each(make)
            .map_err(cannot_prepare)
    }

    /// Into logs in `dir`, by a way that survives this process. Also returns the container's
    /// stdout and stderr.
    pub fn create(
        dir: &Path,
        fifos: Fifos,
        limit: Option<u64>,
        rotate: Option<LogRotate>,
    ) -> Result<(Self, [Arc<OwnedFd>; 2]), Failure> {
        let mut capture = Self::new(limit);
        let connect = |stream: Stream| {
            let log = Log::new(stream.path(dir), rotate);
            let (fifo, theirs) =
                Fifo::create(log, fifos.place, fifos.owner).map_err(cannot_prepare)?;
            capture.start(fifo.copy(capture.meter.clone(), fifos.delay));
            Ok::<_, Failure>(theirs)
        };
        let ends = [connect(Stream::Stdout)?, connect(Stream::Stderr)?];
        capture.fifos = Some(ends.clone());
        Ok((capture, ends))
    }

    /// Takes over from an earlier engine. What cannot be taken over shows in the report. The FIFOs
    /// are beside the logs, or else in `spares`.
    pub fn reopen(
        dir: &Path,
        spares: &Path,
        limit: Option<u64>,
        rotate: Option<LogRotate>,
    ) -> Self {
        let capture = Self::new(None);
        for stream in Stream::BOTH {
            let (meter, path) = (&capture.meter, stream.path(dir));
            match Log::reopen(path.clone(), rotate).and_then(|log| Fifo::reopen(log, spares, meter))
            {
                Ok(Some(fifo)) => capture.start(fifo.copy(meter.clone(), Duration::ZERO)),
                Ok(None) => {}
                Err(error) => meter.fail(format!("cannot reopen {path:?}"), error),
            }
        }
        capture.set_limit(limit);
        capture
    }

    /// To a caller. Also returns the container's stdout and stderr, which are the caller's own
    /// where that is harmless and nothing has to be counted or kept.
    pub fn foreground(caller: Caller, to: Destination) -> Result<(Self, [OwnedFd; 2]), Failure> {
        let mut capture = Self::new(to.limit);
        capture.same_user = caller.same_user;
        let untouched = caller.same_user && to.limit.is_none() && to.logs.is_none();
        // One pipe for both keeps their order, as on a terminal or after `2>&1`.
        let joined = to.logs.is_none() && relay::is_same_file(&caller.stdout, &caller.stderr);
        let connect = |stream, outlet: OwnedFd| {
            if untouched && relay::is_harmless(&outlet) {
                return Ok(relay::hand_over(outlet));
            }
            let (ours, theirs) = feed::pipe()?;
            capture.relay(ours, Some(outlet.into()), to.log(stream)?);
            Ok(theirs)
        };
        let stdout = connect(Stream::Stdout, caller.stdout).map_err(cannot_prepare)?;
        let stderr = match joined {
            true => stdout.try_clone(),
            false => connect(Stream::Stderr, caller.stderr),
        };
        Ok((capture, [stdout, stderr.map_err(cannot_prepare)?]))
    }

    /// Adds a stream that goes into `spool`, and returns the container's end.
    pub fn gather(&self, spool: Rc<RefCell<Spool>>) -> Result<OwnedFd, Failure> {
        let (ours, theirs) = feed::pipe().map_err(cannot_prepare)?;
        self.relay(ours, Some(Outlet::Spool(spool)), None);
        Ok(theirs)
    }

    /// From the master side of a container's terminal, as its stdout. `input` is typed into it, and
    /// `outlet` gets a copy of what it shows.
    pub fn terminal(
        master: OwnedFd,
        input: Option<OwnedFd>,
        outlet: Option<Outlet>,
        to: Destination,
    ) -> Result<Self, Failure> {
        let capture = Self::new(to.limit);
        let connect = || {
            rustix::io::ioctl_fionbio(&master, true)?;
            if let Some(input) = input {
                let master = master.try_clone()?.into();
                capture.start(feed::into_terminal(input, master, capture.meter.clone()));
            }
            to.log(Stream::Stderr)?;
            capture.relay(master, outlet, to.log(Stream::Stdout)?);
            Ok(())
        };
        connect().map_err(cannot_prepare)?;
        Ok(capture)
    }

    fn relay(&self, source: OwnedFd, outlet: Option<Outlet>, log: Option<Log>) {
        let relay = Relay {
            source: source.into(),
            outlet,
            log,
        };
        self.start(relay.copy(self.meter.clone()));
    }

    /// Turns the caller's stdin into the container's. A job of the same user gets a pipe as it is,
    /// and so takes no more of it than it reads.
    pub fn feed(&self, stdin: OwnedFd) -> Result<OwnedFd, Failure> {
        if self.same_user && relay::is_harmless(&stdin) {
            return Ok(relay::hand_over(stdin));
        }
        let fed = feed::through_pipe(stdin, self.meter.clone());
        let (theirs, copier) = fed.map_err(cannot_prepare)?;
        self.start(copier);
        Ok(theirs)
    }

    /// Keeps the order and the times of what goes into the logs in `dir`, for a
    /// [`Transcript`](super::Transcript). Call it before anything is awaited.
    pub fn note_times(&self, dir: &Path, rotate: Option<LogRotate>, reopened: bool) {
        // Without them the logs are still whole.
        if let Ok(times) = Times::open(dir, rotate, reopened) {
            let _ = self.meter.times.set(Box::new(times.into()));
        }
    }

    /// Returns once the container has written more than its limit.
    pub async fn watch(&self) {
        self.meter.until_exceeded().await
    }

    /// Waits until the logs have grown more often than `seen` says, and gives how often they have.
    pub async fn until_grown(&self, seen: Option<u64>) -> u64 {
        self.meter.until_grown(seen).await
    }

    pub fn set_limit(&self, limit: Option<u64>) {
        self.meter.set_limit(limit);
    }

    /// Of both streams, rotated and discarded bytes included.
    pub fn bytes(&self) -> u64 {
        self.meter.bytes()
    }

    /// Call it when the container's processes are dead: delivers what is left and removes the
    /// FIFOs. It may be dropped and called again. A caller who does not read holds it up.
    pub async fn finish(&self) -> Report {
        self.meter.end();
        std::future::poll_fn(|context| {
            let mut copiers = self.copiers.borrow_mut();
            while let Some(copier) = copiers.last_mut() {
                if std::task::ready!(std::pin::Pin::new(copier).poll(context)).is_err() {
                    self.meter.lose();
                }
                copiers.pop();
            }
            std::task::Poll::Ready(self.meter.report())
        })
        .await
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.copiers.get_mut().iter().for_each(JoinHandle::abort);
    }
}
