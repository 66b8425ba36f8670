//! The last step of a launch, and the first process from then until its release.

use std::{
    cell::RefCell,
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    rc::Rc,
    sync::Arc,
    time::{Duration, SystemTime},
};

use rustix::{
    fs::{self, MemfdFlags, Mode, OFlags, memfd_create},
    io::pread,
};

use super::{
    Isolated, Launcher, Observer, Resources, Route, Running, resources::Held, transfer::View,
};
use crate::{
    network::Netns,
    output::Report,
    rootfs::RootPin,
    spawn::{Abort, Child, Gate, Identity, InitStatus, InitUsage, Reach, Shared},
    spec::{Failure, Signal, Stage, Timestamp, blueprint::Namespace},
};

/// In a container's folder: where its init leaves the command's status and what the job has used.
pub const EXIT_FILE: &str = "exit";

#[derive(Default)]
pub(super) struct Spawned {
    /// `None` if a recovery has found no sign that the command ran.
    pub identity: Option<Identity>,
    /// The end of the first process is known to be the end of all.
    pub is_contained: bool,
    /// Open, unless an earlier engine has made it.
    pub exit_file: Option<Shared>,
    /// Held until the process's status is on record.
    pub running: Held<Running>,
    /// Held until `collect` is done.
    pub view: RefCell<Option<View>>,
}

fn socket_pair_if(wanted: bool) -> Result<(Option<UnixStream>, Option<Shared>), Failure> {
    let pair = wanted.then(UnixStream::pair).transpose();
    let pair = pair.map_err(Stage::Starting.cannot("create a socket"))?;
    Ok(pair
        .map(|(ours, theirs)| (ours, Arc::new(theirs.into())))
        .unzip())
}

impl Launcher {
    /// It is not to be dropped: `abort` ends it. A container that is `tied` dies with this process.
    /// Returns the process, and what has gone wrong with the output of a command that runs all the same.
    pub async fn start(
        &self,
        isolated: Isolated,
        tied: bool,
        abort: &Abort,
        resources: &Resources,
        observer: &impl Observer,
    ) -> Result<(Rc<Running>, Option<Failure>), Failure> {
        let Isolated {
            mut sandbox,
            mut unplaced,
            mut late_wiring,
        } = isolated;
        let options = &mut sandbox.options;
        options.die_with_parent = tied;
        let has_init = resources.spec.has_init();
        // No recovery looks for a container that dies with its engine.
        let exit_file = (has_init || !tied)
            .then(|| resources.create_exit_file())
            .transpose();
        let exit_file = exit_file
            .map_err(Stage::Starting.cannot("create a file"))?
            .map(Arc::new);
        match has_init {
            true => options.init = exit_file.clone(),
            false => options.start_note = exit_file.clone(),
        }
        let (terminal, theirs) = socket_pair_if(sandbox.blueprint.process.terminal.is_some())?;
        options.terminal_socket = theirs;
        let typed = options.stdio[0]
            .take_if(|_| terminal.is_some())
            .and_then(Arc::into_inner);
        let needs_view = View::is_needed(&resources.spec);
        let needs_pin = options.base.is_none() && RootPin::is_needed(&sandbox.blueprint);
        let (exposed, theirs) = socket_pair_if(needs_view || needs_pin || unplaced.is_some())?;
        options.expose = theirs.map(|socket| (socket, &[c"/"][..]));

        let hostname = sandbox.blueprint.hostname.clone();
        let is_contained = sandbox.blueprint.makes(Namespace::Pid);
        let mut view = None;
        let at_gate = async |gate, child: &Child| {
            if gate == Some(Gate::Namespaces)
                && let Some(wiring) = late_wiring.take()
            {
                let netns = Netns::of_process(child.pid())
                    .map_err(Stage::Starting.cannot("open the network namespace"))?;
                self.connect(&wiring, netns, resources, observer).await?;
                resources.write_name_files(hostname.as_deref())?;
            }
            if gate == Some(Gate::Ready)
                && let Some(socket) = &exposed
                && let Some(unplaced) = unplaced.take()
            {
                view = Some(
                    self.place_the_rest(*unplaced, resources, child, socket)
                        .await?,
                );
            }
            Ok(())
        };
        let running = sandbox.run(abort, at_gate).await;
        // Also after a failure, or closing the socket would unmount the root.
        let receive = || View::receive(&exposed?).ok();
        let view = view.or_else(|| receive().inspect(|view| resources.pin_root(view)));
        let running = running?;
        let spawned = resources.spawned.set(Spawned {
            identity: Some(running.child().identity()),
            is_contained,
            exit_file,
            running: Held::default(),
            view: view.filter(|_| needs_view).into(),
        });
        let trouble = terminal.and_then(|socket| resources.capture_terminal(socket, typed).err());
        Ok((spawned.running.set(running), trouble))
    }
}

impl Resources {
    /// That of a run is in memory, since no later engine will ask for it.
    fn create_exit_file(&self) -> rustix::io::Result<OwnedFd> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
        match self.streams.route {
            Route::Run(_) => memfd_create(EXIT_FILE, MemfdFlags::CLOEXEC),
            _ => fs::open(self.folder.join(EXIT_FILE), flags, Mode::RUSR | Mode::WUSR),
        }
    }

    /// Open, unless an earlier engine has made it or the start has failed.
    pub fn exit_file(&self) -> Option<Shared> {
        self.spawned.get()?.exit_file.clone()
    }

    /// What its init has recorded, and when.
    pub fn status_by_init(&self) -> io::Result<(InitStatus, Timestamp)> {
        let file = match self.exit_file() {
            Some(file) => fs::fstat(file)?,
            None => fs::stat(self.folder.join(EXIT_FILE))?,
        };
        let written = Duration::new(file.st_mtime.max(0) as u64, file.st_mtime_nsec as u32);
        let status = InitStatus::from_length(file.st_size as u64);
        Ok((status, Timestamp(SystemTime::UNIX_EPOCH + written)))
    }

    /// `None` if it had no init, or one that was killed.
    pub fn usage_by_init(&self) -> Option<InitUsage> {
        let mut bytes = [0; InitUsage::BYTES];
        let length = match self.exit_file() {
            _ if !self.spec.has_init() => return None,
            Some(file) => pread(file.as_fd(), &mut bytes[..], 0),
            None => pread(
                File::open(self.folder.join(EXIT_FILE)).ok()?,
                &mut bytes[..],
                0,
            ),
        };
        (length == Ok(bytes.len())).then(|| InitUsage::parse(&bytes))?
    }

    pub fn running(&self) -> Option<Rc<Running>> {
        self.spawned.get()?.running.get()
    }

    /// Who its first process is or was, if that is known to have begun the command.
    pub fn identity(&self) -> Option<Identity> {
        self.spawned.get()?.identity
    }

    pub(super) fn is_contained(&self) -> bool {
        self.spawned
            .get()
            .is_some_and(|spawned| spawned.is_contained)
    }

    /// Without an init it reaches only the first process.
    pub fn signal(&self, signal: Signal, reach: Reach) -> Result<(), Failure> {
        let reach = if self.spec.has_init() {
            reach
        } else {
            Reach::Command
        };
        let sent = self.running().map_or(Ok(()), |running| {
            running.child().signal_through(signal, reach)
        });
        sent.map_err(Stage::Destroying.cannot("send a signal"))
    }

    /// Kills the job and spares its init, which then reaps it and tells what it has used. False if
    /// that cannot be done.
    pub async fn kill_through_init(&self) -> bool {
        let is_told = self.spec.has_init()
            && self.is_contained()
            && self.signal(Signal::KILL, Reach::All).is_ok();
        // On a busy host the job would run on while the init waits for a processor.
        if is_told && let Some((cgroup, running)) = self.cgroup().zip(self.running()) {
            let _ = cgroup.kill_all_but(running.child().pid()).await;
        }
        is_told
    }

    /// Once its first process has ended: kills what is left, and delivers the output.
    pub async fn drain(&self) -> Option<Report> {
        self.streams.close_unconnected();
        self.close_input();
        if self.ports().is_some() {
            self.wiring.take();
        }
        if !self.is_contained() {
            // Whatever survives this is met again when the cgroup is removed.
            let _ = self.kill_the_rest().await;
        }
        Some(self.capture()?.finish().await)
    }

    /// Lets go of its output, and of the zombie that has told its status until now.
    pub fn release_process(&self) {
        self.streams.capture.take();
        if let Some(running) = self
            .spawned
            .get()
            .and_then(|spawned| spawned.running.take())
        {
            running.child().reap();
        }
    }
}
