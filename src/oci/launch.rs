//! `create` and `run`: from a bundle to a container's first process.

use std::{path::Path, sync::Arc};

use super::{
    Result,
    arguments::{Create, Run},
    cgroups,
    container::Container,
    control, foreground, log,
    streams::Streams,
};
use crate::{
    launch::{Running, Sandbox},
    network::NetnsAhead,
    rootfs,
    spawn::{Abort, Child, Gate, Keyring, Options, Signals},
    spec::{blueprint::Namespace, bundle::Bundle},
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
    bundle: Arc<Bundle>,
    streams: Streams,
    /// Unless its command waits.
    running: Option<Running>,
}

pub async fn create(root: &Path, create: Create, systemd: bool, signals: &Signals) -> Result {
    Launch::perform(root, create, systemd, Mode::Held, signals)
        .await
        .map(drop)
}

pub async fn run(root: &Path, run: Run, systemd: bool, signals: &Signals) -> Result<u8> {
    let mode = if run.detach {
        Mode::Detached
    } else {
        Mode::Foreground
    };
    let launch = Launch::perform(root, run.create, systemd, mode, signals).await?;
    let Some(running) = launch.running.filter(|_| !run.detach) else {
        return Ok(0);
    };
    let code = foreground::attend(running.child(), &launch.streams, signals).await;
    if !run.keep
        && let Err(error) = control::destroy(&launch.container, &launch.bundle).await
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
        signals: &Signals,
    ) -> Result<Self> {
        let (bundle, config) = Bundle::load_with_text(&create.bundle)?;
        let mut bundle = rootfs::complete_bundle(bundle)?;
        let network = NetnsAhead::begin_for(&bundle.blueprint);
        bundle.warnings.iter().for_each(log::warn);
        let (rootfs, command) = (bundle.root().to_owned(), &mut bundle.blueprint.process);
        rootfs::add_home(command, &rootfs);
        let mut streams = Streams::open(&create.connections, command, mode != Mode::Foreground)?;
        streams.hand_pipes_to(&bundle.blueprint, bundle.blueprint.process.uid);
        let bundle = Arc::new(bundle);
        let mut container = Container::claim(root, &create.id, &bundle, &config).await?;
        let mut options = Options {
            // For one container, an empty namespace to start from would cost as much as it saves.
            copy_mounts: true,
            no_pivot: create.no_pivot,
            keyring: if create.no_new_keyring {
                Keyring::Callers
            } else {
                Keyring::Own
            },
            ..streams.options()
        };
        let abort = Abort::default();
        let start = async {
            let (cgroup, _placeholder) = cgroups::make(&mut container, &bundle, systemd).await?;
            if let Some(network) = network
                && let Some(netns) = network.finish().await
            {
                options.joins.insert(Namespace::Network, netns.fd().clone());
            }
            let sandbox = Sandbox::of_bundle(&create.id, bundle.clone(), cgroup, options)?;
            let fifo = (mode == Mode::Held)
                .then(|| container.make_fifo())
                .transpose()?;
            let reached = async |gate, child: &Child| {
                container.record.process = Some(child.identity());
                Ok(match gate {
                    Some(Gate::Mounted) => container.save(),
                    Some(Gate::Held) | None => {
                        container.created().and_then(|()| streams.announce(child))
                    }
                    Some(_) => Ok(()),
                }?)
            };
            Ok(match fifo {
                Some(fifo) => sandbox
                    .create(fifo.into(), &abort, reached)
                    .await
                    .map(|_| None),
                None => sandbox.run(&abort, reached).await.map(Some),
            }?)
        };
        match foreground::unless_interrupted(start, &abort, signals).await {
            Ok(running) => Ok(Self {
                container,
                bundle,
                streams,
                running,
            }),
            Err(error) => {
                control::destroy(&container, &bundle)
                    .await
                    .unwrap_or_else(log::warn);
                Err(error)
            }
        }
    }
}
