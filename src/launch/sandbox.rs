//! A container that has all its kernel objects and no process yet, and the making of that process.

use std::{
    os::{fd::OwnedFd, unix::net::UnixStream},
    rc::Rc,
    sync::Arc,
};

use super::{
    Created, Launcher, Observer, Resources, Running,
    bundle::{self, Extras, Listener, Phase, Status},
    cgroups, network,
    transfer::View,
};
use crate::{
    cgroup::Cgroup,
    network::Netns,
    output::{Capture, Outlet},
    spawn::{self, Abort, Child, Gate, Options, Plan, Starting},
    spec::{
        Failure, Stage,
        blueprint::{Blueprint, Namespace},
        bundle::{Bundle, mounts::is_cgroup},
    },
};

pub struct Sandbox {
    pub(super) id: String,
    pub(super) blueprint: Blueprint,
    pub(super) bundle: Option<Arc<Bundle>>,
    pub(super) cgroup: Rc<Cgroup>,
    pub(super) options: Options,
}

impl Sandbox {
    /// For a caller that brings its own cgroup and streams. `bundle` is
    /// [complete](crate::rootfs::complete_bundle). It blocks while it maps the ids of mounts.
    pub fn of_bundle(
        id: &str,
        bundle: Arc<Bundle>,
        cgroup: Cgroup,
        options: Options,
    ) -> Result<Self, Failure> {
        let options = Options {
            trees: spawn::mapped_trees(&bundle.blueprint)?,
            gates: bundle::gates(&bundle),
            // With `memory.oom.group`, a kill would reach all who share the child's memory.
            fork: !bundle.resources.unified.is_empty(),
            ..options
        };
        let (id, blueprint) = (id.into(), bundle.blueprint.clone());
        Ok(Self {
            id,
            blueprint,
            bundle: Some(bundle),
            cgroup: cgroup.into(),
            options,
        })
    }

    /// Makes the process, which then waits for a byte from `fifo` before it executes the command.
    /// `reached` is told of each gate that the process gets to, before anything else is done there.
    pub async fn create(
        mut self,
        fifo: OwnedFd,
        abort: &Abort,
        reached: impl AsyncFnMut(Option<Gate>, &Child) -> Result<(), Failure>,
    ) -> Result<Created, Failure> {
        self.options.hold = Some(fifo.into());
        // Its `startContainer` hooks wait for the start as well.
        self.options.gates.retain(|gate| *gate != Gate::Ready);
        Ok(Created::new(self.spawn(abort, reached).await?))
    }

    /// Creates and starts in one go, which in the fast mode is one `vfork`. `reached` is also told,
    /// with no gate, when the command runs.
    pub async fn run(
        self,
        abort: &Abort,
        reached: impl AsyncFnMut(Option<Gate>, &Child) -> Result<(), Failure>,
    ) -> Result<Running, Failure> {
        self.spawn(abort, reached).await
    }

    /// After a failure the process is dead and reaped.
    async fn spawn(
        mut self,
        abort: &Abort,
        mut reached: impl AsyncFnMut(Option<Gate>, &Child) -> Result<(), Failure>,
    ) -> Result<Running, Failure> {
        let extras = (self.bundle.as_ref()).and_then(|bundle| Extras::of(&self.id, bundle));
        let listener = Listener::open(extras.as_deref(), &mut self.options)?;
        self.options.placement = self.cgroup.placement()?;
        if self.blueprint.mounts.iter().any(is_cgroup) {
            self.options.cgroups = cgroups::view(&self.cgroup).await;
        }
        let plan = Plan::compile(&self.blueprint, &self.options)?;
        let is_held = self.options.hold.is_some();
        drop(self.options);
        let mut starting = Starting::begin(plan, abort).await?;
        loop {
            let gate = starting.advance_unless(abort.wanted()).await?;
            let at_gate = async {
                let child = starting.child();
                if gate.is_none() && is_held {
                    return Err(Failure::new(
                        Stage::Starting,
                        "container init was killed (is the memory limit too low?)",
                    ));
                }
                reached(gate, child).await?;
                let (Some(bundle), Some(extras)) = (&self.bundle, &extras) else {
                    return Ok(());
                };
                let phases: &[_] = match gate {
                    Some(Gate::Namespaces) => {
                        return bundle::move_interfaces(&bundle.net_devices, child);
                    }
                    Some(Gate::Mounted) => &[
                        Phase::Prestart,
                        Phase::CreateRuntime,
                        Phase::CreateContainer,
                    ],
                    Some(Gate::Ready) => {
                        if let Some(listener) = &listener {
                            listener
                                .hand_over(child, Status::Creating, child.pid())
                                .await?;
                        }
                        if is_held {
                            &[]
                        } else {
                            &[Phase::StartContainer]
                        }
                    }
                    Some(Gate::Held) => &[],
                    None => &[Phase::Poststart],
                };
                for &phase in phases {
                    extras.run_hooks(phase, bundle, child, &self.cgroup).await?;
                }
                Ok(())
            };
            // A command that has begun is for its owner to stop.
            let unwanted = async {
                if gate.is_some() {
                    abort.withdrawn().await
                } else {
                    abort.wanted().await
                }
            };
            let passed = tokio::select! {
                biased;
                passed = at_gate => passed,
                () = unwanted => match gate {
                    Some(_) => Err(Failure::new(Stage::Starting, "it was still waiting for its network, its files or a hook")),
                    None => Ok(()),
                },
            };
            if passed.is_err() {
                starting.abandon().await;
            }
            if let (Some(Gate::Held) | None, ()) = (gate, passed?) {
                return Ok(Running::executed_by(starting, extras));
            }
        }
    }
}

fn socket_pair() -> Result<(UnixStream, spawn::Shared), Failure> {
    let (ours, theirs) = UnixStream::pair().map_err(Stage::Starting.cannot("create a socket"))?;
    Ok((ours, Arc::new(theirs.into())))
}

impl Launcher {
    /// The last step. It is not to be dropped: `abort` ends it. Returns the pid, and what has gone
    /// wrong with the output of a command that runs all the same.
    pub async fn start(
        &self,
        mut sandbox: Sandbox,
        tied: bool,
        abort: &Abort,
        it: &Resources,
        observer: &impl Observer,
    ) -> Result<(i32, Option<Failure>), Failure> {
        let options = &mut sandbox.options;
        options.die_with_parent = tied;
        // A container that dies with its engine is never looked for.
        if it.spec.has_init() || !tied {
            let file = it
                .create_exit_file()
                .map_err(Stage::Starting.cannot("create a file"))?;
            match it.spec.has_init() {
                true => options.init = Some(file),
                false => options.start_note = Some(file),
            }
        }
        let terminal = (sandbox.blueprint.process.terminal)
            .map(|_| socket_pair())
            .transpose()?;
        let (terminal, theirs) = terminal.unzip();
        options.terminal_socket = theirs;
        let typed = options.stdio[0]
            .take_if(|_| terminal.is_some())
            .and_then(Arc::into_inner);
        let (view, theirs) = (View::is_needed(&it.spec) || it.unplaced.borrow().is_some())
            .then(socket_pair)
            .transpose()?
            .unzip();
        options.expose = theirs.map(|socket| (socket, &[c"/"][..]));
        let (hostname, own_pids) = (
            sandbox.blueprint.hostname.clone(),
            sandbox.blueprint.makes(Namespace::Pid),
        );
        let connect = async |gate, child: &Child| {
            if let (Some(Gate::Ready), Some(socket)) = (gate, &view) {
                return self.place_the_rest(it, child, socket).await;
            }
            if gate != Some(Gate::Namespaces)
                || it.netns.borrow().is_some()
                || !it.inventory().is_networked()
            {
                return Ok(());
            }
            let netns = Netns::of_process(child.pid())
                .map_err(Stage::Starting.cannot("open the network namespace"))?;
            self.add(netns, it, observer).await?;
            network::write_name_files(it, &hostname)
        };
        let running = it.running.set(sandbox.run(abort, connect).await?);
        it.inventory.borrow_mut().process = Some(running.child().identity());
        it.is_contained.set(own_pids);
        if let Some(view) = view.and_then(|socket| View::receive(&socket).ok()) {
            it.view.replace(Some(view));
        }
        Ok((
            running.child().pid(),
            terminal.and_then(|socket| it.capture_terminal(socket, typed).err()),
        ))
    }
}

impl Resources {
    /// `typed` is the spec's own stdin, which goes before the caller's.
    fn capture_terminal(&self, socket: UnixStream, typed: Option<OwnedFd>) -> Result<(), Failure> {
        let unavailable = Stage::Starting.cannot("get the terminal");
        let master = spawn::receive_descriptor(socket).map_err(unavailable)?;
        let (mut input, mut outlet, mut keeps_logs) = (typed, None, true);
        if let Some(gathered) = self.gathered.get() {
            (outlet, keeps_logs) = (Some(Outlet::Spool(gathered.streams[0].clone())), false);
        }
        if let Some(attached) = self.attached.take() {
            (input, outlet, keeps_logs) = (
                input.or(attached.stdin),
                Some(attached.stdout.into()),
                attached.keeps_logs,
            );
            if let Some(terminal) = attached.terminal {
                let _ = terminal
                    .master
                    .send(master.try_clone().map_err(unavailable)?);
            }
        }
        if outlet.is_none() {
            self.input
                .set(master.try_clone().map_err(unavailable)?.into());
        }
        let capture = Capture::terminal(master, input, outlet, self.destination(keeps_logs))?;
        self.note_times(&self.capture.set(capture), false);
        Ok(())
    }
}
