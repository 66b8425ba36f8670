//! Prepares a container's root, files and streams.

use std::{os::fd::OwnedFd, sync::Arc};

use super::{Attached, Engine, container::Container};
use crate::{
    files::{Owner, Progress},
    image::Image,
    output::{Caller, Capture, Destination},
    rootfs::{self, ImageRoot, Prepared, Request},
    spawn::Options,
    spec::{
        Failure, Spec, Stage,
        blueprint::{Blueprint, Filter},
        capability,
        resources::Resources,
    },
};

/// What is known of a launch before its spawn.
pub struct Draft {
    pub blueprint: Blueprint,
    pub resources: Resources,
    pub options: Options,
}

pub async fn provision(engine: &Engine, container: &Container) -> Result<(), Failure> {
    let (spec, folder) = (container.spec(), &container.folder);
    let explain = |progress: &Progress| container.explain(engine, &progress.to_string());
    // The logs come first, so that they exist however the launch ends.
    let logged = container.attached.borrow().is_none() && !spec.tty;
    let logs = logged.then(|| capture_logs(container, &spec)).transpose()?;

    let image = match &spec.image {
        Some(name) => Some(engine.images.acquire(name, folder, explain).await?),
        None => None,
    };
    container.holdings.borrow_mut().stop_signal = image.as_ref().and_then(|it| it.stop_signal);
    let parent = container.parent.get();
    let parent_sandbox = parent.and_then(|it| it.machine.borrow().status.sandbox_path.clone());
    let mut prepared = engine.roots.prepare(Request {
        id: &container.id,
        spec: &spec,
        dir: folder,
        image: image.as_deref().map(image_root),
        parent_sandbox: parent_sandbox.as_deref(),
        seccomp: filter(engine, &spec)?,
    })?;
    let resources = resources(engine, &spec, &mut prepared)?;
    container.machine.borrow_mut().status.sandbox_path = prepared.sandbox_path.clone();

    let (uid, gid) = prepared.owner;
    if let Some(sandbox) = prepared.sandbox_path.filter(|_| !spec.fetch.is_empty()) {
        (engine
            .files
            .fetch(&spec.fetch, &sandbox, Owner { uid, gid }, explain))
        .await?;
    }
    let stdin = rootfs::stdin(&spec, folder).await?;
    let attached = container.attached.borrow_mut().take_if(|_| !spec.tty);
    let stdio = match (logs, attached) {
        (Some([stdout, stderr]), _) => [stdin, Some(stdout), Some(stderr)],
        (None, Some(attached)) => attach(container, *attached, stdin, uid)?,
        (None, None) => [stdin, None, None],
    };
    container.draft.replace(Some(Box::new(Draft {
        blueprint: prepared.blueprint,
        resources,
        options: Options {
            stdio: stdio.map(|stream| stream.map(Arc::new)),
            die_with_parent: !engine.serves(),
            spare_the_init: spec.seccomp.is_some() || spec.bundle.is_some(),
            ..Options::default()
        },
    })));
    Ok(())
}

fn image_root(image: &Image) -> ImageRoot {
    let variables = image.env.iter();
    ImageRoot {
        lower: image.lower.clone(),
        entrypoint: image.entrypoint.clone(),
        cmd: image.cmd.clone(),
        env: variables
            .map(|(key, value)| format!("{key}={value}"))
            .collect(),
        user: image.user.clone(),
        cwd: image.cwd.clone(),
    }
}

fn filter(engine: &Engine, spec: &Spec) -> Result<Option<Arc<Filter>>, Failure> {
    if spec.bundle.is_some() && spec.seccomp.is_none() {
        return Ok(None);
    }
    let refuse = |message| Failure::new(Stage::Provisioning, message);
    let capabilities = capability::adjusted(&spec.cap_add, &spec.cap_drop).map_err(refuse)?;
    let filter = (engine.filters.borrow_mut()).filter(spec.seccomp.as_deref(), capabilities);
    filter.map_err(|error| refuse(error.0))
}

fn resources(engine: &Engine, spec: &Spec, prepared: &mut Prepared) -> Result<Resources, Failure> {
    let parent = engine.cgroups.parent();
    let rules = std::mem::take(&mut prepared.device_rules);
    let mut resources = match prepared.bundle_resources.take() {
        Some(mut resources) => {
            if let Some(devices) = &mut resources.devices {
                devices.extend(rules);
            }
            resources.overlaid(&spec.limits)?
        }
        None => {
            let mut resources = Resources::from_limits(&spec.limits)?;
            parent.add_defaults(&mut resources, rules);
            resources
        }
    };
    if spec.has_init() {
        resources.allow_for_init();
    }
    super::update::check_watched_limits(engine, spec)?;
    Ok(resources)
}

pub fn output_limit(spec: &Spec) -> Option<u64> {
    spec.limits.output.map(|size| size.0)
}

pub fn destination(container: &Container) -> Destination<'_> {
    let spec = container.spec();
    Destination {
        logs: (!container.holdings.borrow().fleeting).then_some(&container.folder),
        limit: output_limit(&spec),
        rotate: spec.log_rotate,
    }
}

fn capture_logs(container: &Container, spec: &Spec) -> Result<[OwnedFd; 2], Failure> {
    let (capture, ends) = Capture::create(&container.folder, output_limit(spec), spec.log_rotate)?;
    container.capture.set(capture);
    Ok(ends)
}

/// `uid` is the job's on the host.
fn attach(
    container: &Container,
    to: Attached,
    own_stdin: Option<OwnedFd>,
    uid: u32,
) -> Result<[Option<OwnedFd>; 3], Failure> {
    let caller = Caller {
        stdout: to.stdout,
        stderr: to.stderr,
        same_user: uid == rustix::process::geteuid().as_raw(),
    };
    let (capture, [stdout, stderr]) = Capture::foreground(caller, destination(container))?;
    let capture = container.capture.set(capture);
    let stdin = match (own_stdin, to.stdin) {
        (None, Some(callers)) => Some(capture.feed(callers)?),
        (own, _) => own,
    };
    Ok([stdin, Some(stdout), Some(stderr)])
}
