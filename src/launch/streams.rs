//! Connects a container's three streams to logs, to a caller, or to a run's answer.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    ops::Range,
    os::{fd::OwnedFd, unix::net::UnixStream},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use rustix::process::{Gid, Uid, getegid, geteuid};
use tokio::sync::{Mutex, oneshot};

use super::{Resources, resources::Held};
use crate::{
    image::Image,
    output::{Caller, Capture, Destination, FifoPlace, Fifos, Outlet, Spool},
    ring::Fd,
    rootfs::{KeptLayer, Layout, SHIFTED_ROOT},
    spawn::{self, Shared},
    spec::{
        Failure, Stage,
        blueprint::{IdMap, TerminalSize},
    },
};

/// Where a container's output goes.
pub enum Route {
    Logs,
    /// The caller's streams are taken out when they are connected.
    Caller(RefCell<Option<Box<Attached>>>),
    Run(Rc<RunOutput>),
}

/// The caller of a foreground container.
pub struct Attached {
    /// Used unless the spec has its own.
    pub stdin: Option<OwnedFd>,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
    /// For a spec with `tty`.
    pub terminal: Option<AttachedTerminal>,
    /// The output goes into logs as well.
    pub keeps_logs: bool,
    pub root: Option<GivenRoot>,
}

/// In place of what the spec's `image` and `layer` name, for the step of a build. The caller keeps
/// the layers in the store.
#[derive(Clone)]
pub struct GivenRoot {
    pub image: Arc<Image>,
    pub layer: KeptLayer,
}

impl GivenRoot {
    /// What its spec has as the `image`. No image can have that name, so a recovery can tell that
    /// nobody waits for the layer.
    pub const IMAGE: &str = "<build>";
}

pub struct AttachedTerminal {
    pub size: TerminalSize,
    /// Gets a copy of the master, to change its size. The engine does the reading and typing.
    pub master: oneshot::Sender<OwnedFd>,
}

impl From<Attached> for Route {
    fn from(caller: Attached) -> Self {
        Self::Caller(RefCell::new(Some(caller.into())))
    }
}

/// Where the output and the inline files of a run go.
pub struct RunOutput {
    /// The ends of pipes that are its stdin and its stdout, until it has them.
    pub pipes: RefCell<[Option<OwnedFd>; 2]>,
    pub streams: [Rc<RefCell<Spool>>; 2],
    pub files: RefCell<Option<(Ranges, Spool)>>,
}

/// Where in a spool each file is, by its name.
type Ranges = BTreeMap<String, Range<u64>>;

pub(super) struct Streams {
    pub route: Route,
    pub capture: Held<Capture>,
    /// The engine's end of its stdin, or the master side of its terminal.
    pub input: Held<Fd>,
    /// Keeps the writes to `input` in order.
    pub typing: Mutex<()>,
}

impl Streams {
    pub fn new(route: Route) -> Self {
        Self {
            route,
            capture: Held::default(),
            input: Held::default(),
            typing: Mutex::default(),
        }
    }

    pub fn has_logs_alone(&self) -> bool {
        matches!(self.route, Route::Logs)
    }

    fn take_caller(&self) -> Option<Box<Attached>> {
        match &self.route {
            Route::Caller(caller) => caller.take(),
            _ => None,
        }
    }

    /// It is there until the streams are connected.
    pub fn given_root(&self) -> Option<GivenRoot> {
        match &self.route {
            Route::Caller(caller) => caller.borrow().as_ref()?.root.clone(),
            _ => None,
        }
    }

    pub fn terminal_size(&self) -> Option<TerminalSize> {
        match &self.route {
            Route::Caller(caller) => Some(caller.borrow().as_ref()?.terminal.as_ref()?.size),
            _ => None,
        }
    }

    /// A run's output so far, which is in no file of its folder.
    pub fn spooled_bytes(&self) -> u64 {
        match &self.route {
            Route::Run(output) => output
                .streams
                .iter()
                .map(|spool| spool.borrow().size())
                .sum(),
            _ => 0,
        }
    }

    /// Ends the streams of a container that never got them.
    pub fn close_unconnected(&self) {
        self.take_caller();
        if let Route::Run(output) = &self.route {
            output.pipes.take();
        }
    }
}

impl Resources {
    pub fn capture(&self) -> Option<Rc<Capture>> {
        self.streams.capture.get()
    }

    /// Lets the job's root hand these pipes on to another user, as many an entrypoint does.
    pub fn give_to_root<'a>(&self, pipes: impl Iterator<Item = &'a Shared>) {
        for pipe in pipes.filter(|_| self.is_shifted()) {
            let _ = std::os::unix::fs::fchown(pipe, Some(SHIFTED_ROOT), Some(SHIFTED_ROOT));
        }
    }

    pub(super) fn destination(&self, keeps_logs: bool) -> Destination<'_> {
        Destination {
            logs: keeps_logs.then_some(&self.folder),
            limit: self.spec.limits.output.map(|size| size.0),
            rotate: self.spec.log_rotate,
        }
    }

    /// For a capture that has just been made, or `reopened`.
    pub(super) fn note_times(&self, capture: &Capture, reopened: bool) {
        if self.spec.log_times {
            capture.note_times(&self.folder, self.spec.log_rotate, reopened);
        }
    }

    /// Gives the container's ends of the FIFOs that lead to its logs.
    pub(super) fn capture_logs(
        &self,
        place: FifoPlace,
        delay: Duration,
    ) -> Result<[Shared; 2], Failure> {
        let owner = match self.is_shifted() {
            true => (Uid::from_raw(SHIFTED_ROOT), Gid::from_raw(SHIFTED_ROOT)),
            false => (geteuid(), getegid()),
        };
        let to = self.destination(true);
        let (capture, ends) = Capture::create(
            &self.folder,
            Fifos {
                place,
                owner,
                delay,
            },
            to.limit,
            to.rotate,
        )?;
        self.note_times(&self.streams.capture.set(capture), false);
        Ok(ends)
    }

    /// Fills in what `stdio` still lacks for a container without a terminal. `own_stdin` is the spec's.
    pub(super) fn connect_streams(
        &self,
        stdio: &mut [Option<Shared>; 3],
        own_stdin: Option<OwnedFd>,
        layout: &Layout,
    ) -> Result<(), Failure> {
        let mut stdin = own_stdin;
        let mut outputs = None;
        let mut is_piped = false;
        if let Some(attached) = self.streams.take_caller() {
            let map = if layout.is_shifted {
                &[][..]
            } else {
                &layout.blueprint.uid_map
            };
            let owner_of_files = IdMap::to_host(map, layout.blueprint.process.uid);
            let caller = Caller {
                stdout: attached.stdout,
                stderr: attached.stderr,
                same_user: owner_of_files == Some(geteuid().as_raw()),
            };
            let (capture, ends) =
                Capture::foreground(caller, self.destination(attached.keeps_logs))?;
            let capture = self.streams.capture.set(capture);
            outputs = Some(ends);
            if let Some(callers) = attached.stdin.filter(|_| stdin.is_none()) {
                stdin = Some(capture.feed(callers)?);
                is_piped = true;
            }
        } else if let Route::Run(output) = &self.streams.route {
            let [from_other, to_other] = output.pipes.take();
            let capture = self
                .streams
                .capture
                .set(Capture::new(self.destination(false).limit));
            let stdout = to_other.map_or_else(|| capture.gather(output.streams[0].clone()), Ok)?;
            outputs = Some([stdout, capture.gather(output.streams[1].clone())?]);
            stdin = from_other.or(stdin);
        } else if self.spec.open_stdin.is_some() {
            stdin = Some(
                self.open_input()
                    .map_err(Stage::Provisioning.cannot("set up the input"))?,
            );
            is_piped = true;
        }
        stdio[0] = stdin.map(Arc::new);
        self.give_to_root(stdio[0].iter().filter(|_| is_piped));
        if let Some(outputs) = outputs {
            [stdio[1], stdio[2]] = outputs.map(|end| Some(end.into()));
            self.give_to_root(stdio[1..].iter().flatten());
        }
        Ok(())
    }

    /// `socket` brings the terminal's master. `typed` is the spec's own stdin, which goes before the caller's.
    pub(super) fn capture_terminal(
        &self,
        socket: UnixStream,
        mut typed: Option<OwnedFd>,
    ) -> Result<(), Failure> {
        let unavailable = Stage::Starting.cannot("get the terminal");
        let master = spawn::receive_descriptor(socket).map_err(unavailable)?;
        let copy_master = || master.try_clone().map_err(unavailable);
        let (outlet, keeps_logs) = match (self.streams.take_caller(), &self.streams.route) {
            (Some(attached), _) => {
                typed = typed.or(attached.stdin);
                if let Some(terminal) = attached.terminal {
                    let _ = terminal.master.send(copy_master()?);
                }
                (Some(attached.stdout.into()), attached.keeps_logs)
            }
            (None, Route::Run(output)) => (Some(Outlet::Spool(output.streams[0].clone())), false),
            (None, _) => {
                self.streams.input.set(copy_master()?.into());
                (None, true)
            }
        };
        let capture = Capture::terminal(master, typed, outlet, self.destination(keeps_logs))?;
        self.note_times(&self.streams.capture.set(capture), false);
        Ok(())
    }
}
