//! A container that has all its kernel objects and no process yet, and the making of that process.

use std::{os::fd::OwnedFd, rc::Rc, sync::Arc};

use super::{
    Created, Running,
    bundle::{self, Extras, Listener, Phase, Status},
    cgroups,
};
use crate::{
    cgroup::Cgroup,
    spawn::{self, Abort, Child, Gate, Options, Plan, Starting},
    spec::{
        Failure, Stage,
        blueprint::Blueprint,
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
        Ok(Self {
            id: id.into(),
            blueprint: bundle.blueprint.clone(),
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
