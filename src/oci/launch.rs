//! `create` and `run`: from a bundle to a container's first process.

use std::{path::Path, sync::Arc};

use super::{
    Result,
    arguments::{Create, Run},
    cannot, cgroups,
    container::{Container, Status},
    control, foreground,
    hooks::{self, Phase},
    interfaces, log,
    process::{self, Listener},
    streams::Streams,
};
use crate::{
    spawn::{self, Abort, Child, Gate, Options, Plan, Signals, Starting},
    spec::bundle::Bundle,
};

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// The command waits for `start`.
    Held,
    Detached,
    Foreground,
}

struct Launch {
    container: Container,
    bundle: Bundle,
    streams: Streams,
    signals: Signals,
}

pub async fn create(root: &Path, create: Create, systemd: bool) -> Result {
    Launch::perform(root, create, systemd, Mode::Held)
        .await
        .map(drop)
}

pub async fn run(root: &Path, run: Run, systemd: bool) -> Result<u8> {
    let mode = if run.detach {
        Mode::Detached
    } else {
        Mode::Foreground
    };
    let (launch, child) = Launch::perform(root, run.create, systemd, mode).await?;
    if run.detach {
        return Ok(0);
    }
    let code = foreground::attend(&child, &launch.streams, &launch.signals).await;
    if !run.keep
        && let Err(error) = control::destroy(&launch.container, &launch.bundle.hooks).await
    {
        log::error(error);
    }
    code
}

impl Launch {
    async fn perform(
        root: &Path,
        create: Create,
        systemd: bool,
        mode: Mode,
    ) -> Result<(Self, Child)> {
        let (mut bundle, config) = Bundle::load_with_text(&create.bundle)?;
        bundle.warnings.iter().for_each(log::warn);
        let mut command = std::mem::take(&mut bundle.blueprint.process);
        process::complete(&mut command, &bundle)?;
        let detached = mode != Mode::Foreground;
        let mut streams = Streams::open(&create.connections, &mut command, detached)?;
        bundle.blueprint.process = command;
        streams.hand_pipes_to(&bundle.blueprint, bundle.blueprint.process.uid);
        // Hooks and the options of mounts count on it.
        std::env::set_current_dir(&bundle.directory).map_err(cannot("enter the bundle"))?;
        let signals = Signals::catch().map_err(cannot("catch signals"))?;
        let mut container = Container::claim(root, &create.id, &bundle, &config).await?;
        let options = Options {
            copy_mounts: true,
            // With `memory.oom.group`, a kill would reach all who share the child's memory.
            fork: !bundle.resources.unified.is_empty(),
            no_pivot: create.no_pivot,
            new_keyring: !create.no_new_keyring,
            ..streams.options()
        };
        let start = async {
            let place = cgroups::make(&mut container, &mut bundle, systemd).await?;
            let options = Options {
                placement: place.placement.clone(),
                ..options
            };
            let child = start(&mut container, &bundle, options, mode).await?;
            drop(place);
            streams.announce(&child)?;
            if mode != Mode::Held {
                hooks::run(&container, &bundle, Phase::Poststart).await?;
            }
            Ok(child)
        };
        match foreground::unless_interrupted(start, &signals).await {
            Ok(child) => Ok((
                Self {
                    container,
                    bundle,
                    streams,
                    signals,
                },
                child,
            )),
            Err(error) => {
                control::destroy(&container, &bundle.hooks)
                    .await
                    .unwrap_or_else(log::warn);
                Err(error)
            }
        }
    }
}

/// Without a gate, the process is made in the fast mode.
fn gates(bundle: &Bundle, mode: Mode) -> Vec<Gate> {
    let hooks = &bundle.hooks;
    let while_mounting = [
        &hooks.prestart,
        &hooks.create_runtime,
        &hooks.create_container,
    ];
    let wanted = [
        (Gate::Namespaces, !bundle.net_devices.is_empty()),
        (
            Gate::Mounted,
            while_mounting.iter().any(|hooks| !hooks.is_empty()),
        ),
        (
            Gate::Ready,
            mode != Mode::Held && !hooks.start_container.is_empty(),
        ),
    ];
    wanted
        .into_iter()
        .filter_map(|(gate, wanted)| wanted.then_some(gate))
        .collect()
}

async fn start(
    container: &mut Container,
    bundle: &Bundle,
    mut options: Options,
    mode: Mode,
) -> Result<Child> {
    options.gates = gates(bundle, mode);
    options.trees = spawn::mapped_trees(&bundle.blueprint).await?;
    if mode == Mode::Held {
        options.hold = Some(Arc::new(container.make_fifo()?.into()));
    }
    let listener = Listener::open(bundle, &mut options)?;
    let plan = Plan::compile(&bundle.blueprint, &options)?;
    drop(options);
    let mut starting = Starting::begin(plan, &Abort::default()).await?;
    loop {
        let gate = starting.advance().await?;
        container.record.process = Some(starting.child().identity());
        match gate {
            Some(Gate::Namespaces) => interfaces::move_all(&bundle.net_devices, starting.child())?,
            Some(Gate::Mounted) => {
                container.save()?;
                for phase in [
                    Phase::Prestart,
                    Phase::CreateRuntime,
                    Phase::CreateContainer,
                ] {
                    hooks::run(container, bundle, phase).await?;
                }
            }
            Some(Gate::Ready) => {
                if let Some(listener) = &listener {
                    listener.hand_over(starting.child(), container.state(Status::Creating))?;
                }
                if mode != Mode::Held {
                    hooks::run(container, bundle, Phase::StartContainer).await?;
                }
            }
            None if mode == Mode::Held => {
                return super::refuse("container init was killed (is the memory limit too low?)");
            }
            Some(Gate::Held) | None => return container.created().map(|()| starting.into_child()),
        }
    }
}
