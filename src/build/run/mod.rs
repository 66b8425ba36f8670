//! A `RUN`: one container, and a layer of what it has written.

mod mounts;
mod runner;

use std::{fs, path::PathBuf};

use rustix::pipe::{PipeFlags, pipe_with};

use self::mounts::{Mounted, remove_mount_points};
pub use self::runner::Runner;
use super::{
    Event,
    copy::Copying,
    error::{Fault, Result},
    plan::Run,
    process::Builder,
};
use crate::{
    files::{
        archive::{IdMaps, Tree, Walk},
        error::{Context, failure_of},
        job::Job,
        tree::remove_tree,
    },
    image::{Image, StoredLayer, Workshop},
    launch::{Attached, GivenRoot},
    ring::Fd,
    rootfs::{KeptLayer, shifted_ids},
    spec::{Id, Outcome, Spec, Status},
};

/// As in Docker, a step gets these without an `ARG`, and they are no part of its key.
const PROXY_ARGS: [&str; 5] = [
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "FTP_PROXY",
    "NO_PROXY",
    "ALL_PROXY",
];
const PIECE_BYTES: usize = 64 << 10;

/// Runs the step with this `number` on the layers `lower`, and puts what it has written on top of `below`.
pub async fn run(
    builder: &Builder,
    run: &Run,
    number: u32,
    binds: Vec<Copying>,
    lower: &[StoredLayer],
    below: &[StoredLayer],
) -> Result<Option<StoredLayer>> {
    let folder = builder.workshop.scratch.directory()?;
    let id = Id::generate();
    let mut spec = spec_of(builder, run, &id);
    let mounted = Mounted::prepare(builder, &run.mounts, binds, &folder, &mut spec).await?;
    spec.validate().map_err(failure_of)?;
    let targets = spec
        .mounts
        .iter()
        .map(|it| &it.target)
        .chain(spec.tmpfs.iter().map(|it| &it.target));
    let targets = Vec::from_iter(targets.cloned());

    // The image's variables give way to the spec's.
    spec.env.retain(|name, _| {
        !mounted
            .secret_variables
            .iter()
            .any(|pair| pair.starts_with(&format!("{name}=")))
    });
    let lower = builder.workshop.directories(lower);
    let layer = KeptLayer::passing(&folder, &id);
    let (output, stdout) = pipe_with(PipeFlags::CLOEXEC).cannot("make a pipe for", "the step")?;
    let attached = Attached {
        stdin: None,
        stderr: stdout.try_clone().cannot("make a pipe for", "the step")?,
        stdout,
        terminal: None,
        keeps_logs: false,
        root: Some(GivenRoot {
            image: Image::of_layers(lower.clone(), mounted.secret_variables.clone()).into(),
            layer: layer.clone(),
        }),
    };
    let ended = builder.runner.launch(id, spec, attached).await?;
    let (status, ()) = tokio::join!(ended, relay(output.into(), number, builder));
    drop(mounted);
    let verdict = judge(&status?, run);
    let below = below.to_vec();
    let keep = move |workshop: &Workshop, job: &Job| {
        let kept = verdict.and_then(|()| keep(&layer, &lower, &below, targets, workshop, job));
        let _ = remove_tree(&folder);
        kept
    };
    builder.on_disk(keep).await
}

fn spec_of(builder: &Builder, run: &Run, id: &Id) -> Spec {
    let request = &builder.request;
    let is_proxy = |name: &String| {
        PROXY_ARGS
            .iter()
            .any(|it| name == it || *name == it.to_ascii_lowercase())
    };
    let proxies = request.args.iter().filter(|(name, _)| is_proxy(name));
    Spec {
        image: Some(GivenRoot::IMAGE.into()),
        layer: Some(id.clone()),
        command: run.command.clone(),
        env: proxies
            .chain(&run.env)
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect(),
        cwd: Some(run.cwd.clone().into()),
        user: Some(run.user.clone()).filter(|user| !user.is_empty()),
        hostname: Some("buildkitsandbox".into()),
        network: run.network.clone().unwrap_or(request.step.network.clone()),
        ..request.step.clone()
    }
}

async fn relay(output: Fd, step: u32, builder: &Builder) {
    let mut decoder = encoding_rs::UTF_8.new_decoder_without_bom_handling();
    loop {
        let bytes = output.read(PIECE_BYTES).await.unwrap_or_default();
        let mut text = String::with_capacity(
            decoder
                .max_utf8_buffer_length(bytes.len())
                .unwrap_or_default(),
        );
        let _ = decoder.decode_to_string(&bytes, &mut text, bytes.is_empty());
        if !text.is_empty() {
            builder.caller.tell(Event::Output { step, text }).await;
        }
        if bytes.is_empty() {
            return;
        }
    }
}

fn judge(status: &Status, run: &Run) -> Result<()> {
    let how = match (status.outcome, status.exit_code, &status.error) {
        (Some(Outcome::Exited), Some(0), None) => return Ok(()),
        (Some(Outcome::Exited), Some(code @ 1..), _) => format!("exit code: {code}"),
        (_, _, Some(error)) => error.message.clone(),
        (Some(Outcome::Signaled), ..) => format!("signal {}", status.signal.unwrap_or_default()),
        (outcome, ..) => outcome.map(|it| it.to_string()).unwrap_or_default(),
    };
    Err(Fault::Unsuccessful {
        command: format!("{:.500}", run.command.join(" ")),
        how,
    })
}

/// `None` if the step has changed nothing.
fn keep(
    layer: &KeptLayer,
    lower: &[PathBuf],
    below: &[StoredLayer],
    mount_points: Vec<PathBuf>,
    workshop: &Workshop,
    job: &Job,
) -> Result<Option<StoredLayer>> {
    let Some(upper) = layer.find() else {
        return Ok(None);
    };
    remove_mount_points(&upper, lower, mount_points)?;
    if fs::read_dir(&upper)
        .cannot("list", &upper)?
        .next()
        .is_none()
    {
        return Ok(None);
    }
    let ids = match upper == layer.place(true) {
        true => IdMaps {
            users: shifted_ids(),
            groups: shifted_ids(),
        },
        false => IdMaps::own_as_root(),
    };
    let fill = |tree: &mut Tree| Walk::new(tree, &ids, job).layer(&upper, lower, false);
    Ok(Some(workshop.add_layer(below, lower, job, fill)?))
}
