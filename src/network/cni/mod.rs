//! CNI networks: resolves a name to an attachment, and runs its plugins for ADD, DEL and GC.

mod attachment;
mod config;
mod error;
#[cfg(any(test, feature = "internals"))]
pub mod fuzz;
mod host_local;
mod invoke;
mod publish;
mod roll;

use std::{
    cell::RefCell,
    collections::HashMap,
    io,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    rc::{Rc, Weak},
    time::Duration,
};

use serde_json::{Value, json};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, sleep},
};

pub use self::attachment::{Attachment, Dns};
use self::{
    attachment::{Object, Plugin, Version},
    error::Error,
    invoke::{Fault, Runner, Verb},
    roll::Roll,
};
pub(super) use self::{
    invoke::on_path,
    roll::{HOST_STATE, lock, open_folder},
};
use super::{Netns, Settings, reservation::reserve};
use crate::{
    spawn::Placement,
    spec::{Failure, Id, Spec, Stage},
};

/// GC is nobody's concern, so it may delay a container's end only this long for each plugin.
const GC_DEADLINE: Duration = Duration::from_secs(5);
/// The pauses before an ADD is tried again.
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(2);

/// One for each engine. Making it touches nothing on the host.
pub struct Cni {
    conf_dirs: Vec<PathBuf>,
    bin_dirs: Vec<PathBuf>,
    timeout: Duration,
    concurrency: usize,
    /// Tells this directory's containers from those of the same id in another.
    suffix: u32,
    lanes: RefCell<HashMap<String, Weak<Lanes>>>,
    /// By `CNI_CONTAINERID`.
    host_ports: RefCell<HashMap<String, Vec<OwnedFd>>>,
}

/// Bounds the plugins of one network. ADDs that hang must not keep DELs from running.
struct Lanes {
    add: Semaphore,
    del: Semaphore,
}

impl Cni {
    /// `directory` is sortie's own, in its canonical form.
    pub fn new(settings: &Settings, directory: &Path) -> Self {
        Self {
            conf_dirs: settings.conf_dirs(),
            bin_dirs: settings.bin_dirs(),
            timeout: settings.plugin_timeout(),
            concurrency: settings.concurrency(),
            suffix: crc32fast::hash(directory.as_os_str().as_bytes()),
            lanes: RefCell::default(),
            host_ports: RefCell::default(),
        }
    }

    /// Reads the network's configuration as it is now. It changes nothing, so the attachment can
    /// be recorded before [`Self::add`].
    pub fn resolve(&self, id: &Id, network: &str, spec: &Spec) -> Result<Attachment, Failure> {
        let attachment = self.attachment(id, network, spec);
        attachment.map_err(|error| Failure::new(Stage::Isolating, error.to_string()))
    }

    /// False only if no file describes the network.
    pub fn may_define(&self, network: &str) -> bool {
        !matches!(
            config::find(&self.conf_dirs, network),
            Err(Error::Unknown { .. })
        )
    }

    fn attachment(&self, id: &Id, network: &str, spec: &Spec) -> Result<Attachment, Error> {
        let mut config = config::find(&self.conf_dirs, network)?;
        if spec
            .publish
            .iter()
            .any(crate::spec::Publish::has_port_to_choose)
        {
            return Err(Error::AnyPort);
        }
        let mut arguments = spec.network_args.clone();
        if !spec.publish.is_empty() {
            let mappings = spec.publish.iter().map(publish::mapping).collect();
            arguments.insert(publish::CAPABILITY.into(), mappings);
            if !config.accepts(publish::CAPABILITY) {
                config.plugins.push(Object::from_iter([
                    ("type".into(), "portmap".into()),
                    ("capabilities".into(), json!({publish::CAPABILITY: true})),
                ]));
            }
        }
        if let Some(name) = arguments.keys().find(|name| !config.accepts(name)) {
            return Err(Error::UnusedArgument {
                network: network.into(),
                name: name.clone(),
            });
        }
        let bind = |plugin| config::bind(plugin, &arguments, &self.bin_dirs);
        Ok(Attachment {
            network: network.into(),
            version: config.version,
            container: format!("{id}-{:08x}", self.suffix),
            search: self.bin_dirs.clone(),
            plugins: (config.plugins.into_iter().map(bind)).collect::<Result<_, _>>()?,
            publish: spec.publish.clone(),
            built_in: false,
            collects_garbage: config.version >= Version::V1_1 && !config.disable_gc,
            reached: None,
            refusal: None,
            result: None,
        })
    }

    /// Runs ADD down the chain. However it ends, dropped included, [`Self::del`] must follow in
    /// time with the same `attachment`. `progress` is told what is being waited for.
    pub async fn add(
        &self,
        attachment: &mut Attachment,
        netns: &Netns,
        placement: &Placement,
        progress: &dyn Fn(&str),
    ) -> Result<(), Failure> {
        attachment.reached = Some(0);
        self.reserve_ports(attachment)?;
        let lanes = self.lanes(&attachment.network);
        let _turn = turn(&lanes.add, &attachment.plugins[0], Verb::Add, progress).await;
        let runner = self.runner(placement);
        let no_roll = |error| roll_failure(Stage::Isolating, error);
        let roll = Roll::share(&attachment.network).await.map_err(no_roll)?;
        roll.enter(&attachment.container).map_err(no_roll)?;
        for index in 0..attachment.plugins.len() {
            attachment.reached = Some(index + 1);
            let plugin = &attachment.plugins[index];
            progress(&step(plugin, Verb::Add));
            let answer = add_retrying(runner, attachment, plugin, netns);
            match answer.await.and_then(|stdout| invoke::result(&stdout)) {
                Ok(result) => attachment.result = Some(result),
                Err(fault) => {
                    let failure = failure(plugin, Verb::Add, &fault);
                    attachment.refusal = (!fault.may_pass()).then_some(fault.message);
                    return Err(failure);
                }
            }
        }
        Ok(())
    }

    /// Takes over the attachment of a live container from an engine that has died.
    pub fn adopt(&self, attachment: &Attachment) {
        if let Err(failure) = self.reserve_ports(attachment) {
            tracing::warn!("{}: {}", attachment.container, failure.message);
        }
    }

    /// One attempt at DEL, up the chain, which may be repeated. No process of an earlier ADD or
    /// DEL may be left in `placement`.
    pub async fn del(
        &self,
        attachment: &Attachment,
        netns: Option<&Netns>,
        placement: &Placement,
        progress: &dyn Fn(&str),
    ) -> Result<(), Failure> {
        let plugins = &attachment.plugins;
        let reached =
            (attachment.reached.and_then(|count| plugins.get(..count))).unwrap_or(plugins);
        if let Some(last) = reached.last() {
            let lanes = self.lanes(&attachment.network);
            let _turn = turn(&lanes.del, last, Verb::Del, progress).await;
            let no_roll = |error| roll_failure(Stage::Destroying, error);
            let roll = Roll::share(&attachment.network).await.map_err(no_roll)?;
            let runner = self.runner(placement);
            for plugin in reached.iter().rev() {
                progress(&step(plugin, Verb::Del));
                let request = attachment.request(plugin, attachment.version >= Version::V0_4);
                let answer = runner.plugin(Verb::Del, attachment, plugin, netns, request);
                if let Err(fault) = answer.await
                    && !holds_nothing(attachment, std::ptr::eq(plugin, last), &fault)
                {
                    return Err(failure(plugin, Verb::Del, &fault));
                }
            }
            free_blank_leases(&attachment.network, reached).await;
            roll.strike(&attachment.container).map_err(no_roll)?;
        }
        self.host_ports.borrow_mut().remove(&attachment.container);
        if attachment.collects_garbage && !reached.is_empty() {
            self.collect_garbage(attachment, placement, progress).await;
        }
        Ok(())
    }

    async fn collect_garbage(
        &self,
        attachment: &Attachment,
        placement: &Placement,
        progress: &dyn Fn(&str),
    ) {
        let Some(roll) = Roll::for_gc(&attachment.network) else {
            return;
        };
        let Ok(containers) = roll.containers() else {
            return;
        };
        let entry = |container| json!({"containerID": container, "ifname": invoke::INTERFACE});
        let valid: Value = containers.into_iter().map(entry).collect();
        let deadline = self.timeout.min(GC_DEADLINE);
        let runner = Runner {
            placement,
            deadline,
        };
        for plugin in &attachment.plugins {
            progress(&step(plugin, Verb::Gc));
            let mut request = attachment.request(plugin, false);
            request.remove("runtimeConfig");
            // The specification has used both names.
            for key in ["cni.dev/valid-attachments", "cni.dev/attachments"] {
                request.insert(key.into(), valid.clone());
            }
            if let Err(fault) = (runner.plugin(Verb::Gc, attachment, plugin, None, request)).await {
                tracing::warn!("{}: {}", step(plugin, Verb::Gc), fault.message);
            }
        }
    }

    fn runner<'a>(&self, placement: &'a Placement) -> Runner<'a> {
        Runner {
            placement,
            deadline: self.timeout,
        }
    }

    fn reserve_ports(&self, attachment: &Attachment) -> Result<(), Failure> {
        let sockets = attachment
            .publish
            .iter()
            .map(|publish| reserve(publish, false).map(|(socket, _)| socket));
        let sockets = sockets.filter_map(Result::transpose);
        let sockets: Vec<_> = sockets.collect::<Result<_, _>>()?;
        if !sockets.is_empty() {
            (self.host_ports.borrow_mut()).insert(attachment.container.clone(), sockets);
        }
        Ok(())
    }

    fn lanes(&self, network: &str) -> Rc<Lanes> {
        let mut all = self.lanes.borrow_mut();
        all.get(network).and_then(Weak::upgrade).unwrap_or_else(|| {
            let lanes = Rc::new(Lanes {
                add: Semaphore::new(self.concurrency),
                del: Semaphore::new(self.concurrency),
            });
            all.retain(|_, lanes| lanes.strong_count() > 0);
            all.insert(network.into(), Rc::downgrade(&lanes));
            lanes
        })
    }
}

/// Asks again, for as long as one run may take, while the plugin answers "try again later".
async fn add_retrying(
    runner: Runner<'_>,
    attachment: &Attachment,
    plugin: &Plugin,
    netns: &Netns,
) -> Result<Vec<u8>, Fault> {
    let run = |verb, with_result| {
        let request = attachment.request(plugin, with_result);
        runner.plugin(verb, attachment, plugin, Some(netns), request)
    };
    let began = Instant::now();
    let mut pause = FIRST_RETRY;
    loop {
        let fault = match run(Verb::Add, true).await {
            Err(fault) if fault.is_transient() && began.elapsed() + pause < runner.deadline => {
                fault
            }
            answer => return answer,
        };
        // The specification allows no second ADD without a DEL in between.
        match run(Verb::Del, attachment.version >= Version::V0_4).await {
            Err(refusal) if !refusal.is_transient() && !refusal.container_is_unknown() => {
                return Err(fault);
            }
            _ => sleep(pause).await,
        }
        pause = (pause * 2).min(LONGEST_RETRY);
    }
}

async fn turn<'a>(
    lane: &'a Semaphore,
    first: &Plugin,
    verb: Verb,
    progress: &dyn Fn(&str),
) -> Option<SemaphorePermit<'a>> {
    progress(&format!("a turn at {}", step(first, verb)));
    lane.acquire().await.ok()
}

/// What this misses is found after the network's next DEL.
async fn free_blank_leases(network: &str, plugins: &[Plugin]) {
    for leases in (plugins.iter()).filter_map(|plugin| host_local::leases(plugin, network)) {
        let freed = tokio::time::timeout(GC_DEADLINE, host_local::free_blank(leases)).await;
        if let Err(error) = freed.unwrap_or_else(|late| Err(late.into())) {
            tracing::warn!("cannot free the blank leases of the network {network}: {error}");
        }
    }
}

/// Whether a failed DEL means that the plugin has nothing to release. A configuration that it
/// cannot use fails DEL just as it failed ADD, and would be retried for ever.
fn holds_nothing(attachment: &Attachment, was_last_asked: bool, fault: &Fault) -> bool {
    let refused = attachment.refusal.as_ref().filter(|_| was_last_asked);
    let never_added = refused.is_some() || attachment.result.is_none();
    fault.container_is_unknown()
        || refused == Some(&fault.message)
        || (never_added && fault.is_permanent())
}

fn step(plugin: &Plugin, verb: Verb) -> String {
    format!("CNI plugin {} ({verb})", plugin.kind)
}

fn failure(plugin: &Plugin, verb: Verb, fault: &Fault) -> Failure {
    let stage = match verb {
        Verb::Add => Stage::Isolating,
        Verb::Del | Verb::Gc => Stage::Destroying,
    };
    Failure::new(stage, format!("{}: {}", step(plugin, verb), fault.message))
}

fn roll_failure(stage: Stage, error: io::Error) -> Failure {
    let failure = Failure::io(stage, format!("cannot use {}", roll::HOST_STATE), error);
    match failure.errno {
        Some(libc::EACCES) => {
            failure.with_remedy("CNI networks need root; use --network none or host")
        }
        _ => failure,
    }
}
