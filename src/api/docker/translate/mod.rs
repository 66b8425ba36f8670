//! From the body of a request that creates a container to its definition. Every field that
//! Docker knows is either honoured or refused by name.

mod host;
mod limits;
mod mounts;
mod network;
mod privileges;

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, json};

pub use self::{
    host::{restart_policy, ulimit},
    limits::limits,
    mounts::Wanted,
    network::{driver_options, endpoint},
};
use super::{
    Error, Result,
    details::Details,
    http::{Fields, Object, Words},
};
use crate::{
    image::Description,
    service::{Config, workload::Definition},
    spec::{Endpoint, HealthCheck, Id, Name, OpenStdin, Restart, Span, Spec},
};

const MAX_WARNINGS: usize = 16;

/// Whose defaults a container gets.
#[derive(Clone, Copy, PartialEq)]
pub enum Defaults {
    Dockers,
    /// Those of sortie's own API.
    Strict,
}

impl Defaults {
    pub fn of(config: &Config) -> Self {
        match config.strict_docker {
            true => Self::Strict,
            false => Self::Dockers,
        }
    }
}

/// A definition, and what has yet to be looked up or made for it.
pub struct Draft {
    pub definition: Definition,
    pub details: Details,
    pub mounts: Vec<Wanted>,
    /// Containers, and whether their mounts are to be read-only.
    pub volumes_from: Vec<(String, bool)>,
    /// With the network as the client has named it.
    pub endpoints: Vec<(String, Endpoint)>,
    /// The container whose network it shares.
    pub network_of: Option<String>,
    /// The container whose PID namespace it shares.
    pub pid_of: Option<String>,
    /// The container whose IPC namespace it shares.
    pub ipc_of: Option<String>,
    /// Containers by alias.
    pub links: BTreeMap<String, String>,
    /// A seccomp profile.
    pub profile: Option<String>,
    pub warnings: Vec<String>,
}

/// `config` has had its `Image` read.
pub fn draft(
    id: Id,
    name: Option<Name>,
    mut config: Fields,
    image_name: &str,
    image: &Description,
    defaults: Defaults,
) -> Result<Draft> {
    let mut host = config.nested("HostConfig")?;
    let mut networking = config.nested("NetworkingConfig")?;
    // The libraries for Node and Java repeat here what the query and the headers say.
    config.pass(&["name", "platform", "authConfig"]);
    let short_id = id.short();
    let mut shown = with_image(config, &image.config)?;
    shown.insert("Image".into(), image_name.into());
    if shown.get("Hostname").is_none_or(|it| it == "") {
        shown.insert("Hostname".into(), short_id.into());
    }
    let mut config = Fields::of("", shown.clone().into())?;
    let details = Details {
        config: shown,
        host_config: host.to_object(),
        ..Details::default()
    };
    let spec = Spec {
        image: Some(image_name.into()),
        restart: restart_policy(&mut host)?.unwrap_or_default(),
        health: health_check(&mut config)?,
        ..process(&mut config)?
    };
    let definition = Definition {
        name: name.map_or_else(|| format!("sortie_{short_id}").parse(), Ok)?,
        prefix: id.clone(),
        image: Some(image.id),
        labels: config.take("Labels")?,
        has_own_layer: true,
        auto_remove: host.take("AutoRemove")?,
        ..Definition::new(id, spec)
    };
    if definition.auto_remove && definition.spec.restart != Restart::No {
        return Err(Error::invalid(
            "can't create 'AutoRemove' container with restart policy",
        ));
    }
    let mut draft = Draft {
        definition,
        details,
        mounts: Vec::new(),
        volumes_from: Vec::new(),
        endpoints: Vec::new(),
        network_of: None,
        pid_of: None,
        ipc_of: None,
        warnings: Vec::new(),
        links: BTreeMap::new(),
        profile: None,
    };
    mounts::read(&mut draft, &mut config, &mut host)?;
    network::read(&mut draft, &mut config, &mut host, &mut networking)?;
    host::read(&mut draft, &mut host, defaults)?;
    privileges::read(&mut draft, &mut host, defaults)?;
    // The SDK for Python repeats it here.
    config.allow("Runtime", &["runc", "sortie"])?;
    // The first three tell the client what to do, and the others are for builds.
    config.pass(&[
        "AttachStdin",
        "AttachStdout",
        "AttachStderr",
        "Image",
        "ArgsEscaped",
        "OnBuild",
        "Shell",
    ]);
    let unknown = [&config, &host, &networking]
        .into_iter()
        .flat_map(Fields::left_over);
    let warn = |field| format!("{field:.100} is no field of this API, and has no effect");
    draft.warnings.extend(unknown.take(MAX_WARNINGS).map(warn));
    Ok(draft)
}

fn variable_name(pair: &str) -> &str {
    pair.split_once('=').map_or(pair, |(name, _)| name)
}

/// The container's configuration, with the image's wherever that says nothing.
pub fn with_image(mut own: Fields, image: &Object) -> Result<Object> {
    let mut image = Fields::of("the image's Config", image.clone().into())?;
    let mut merged = Object::new();
    let words =
        |from: &mut Fields, name| Ok::<_, Error>(from.take::<Option<Words>>(name)?.map(Vec::from));
    let (entrypoint, mut command) = (words(&mut own, "Entrypoint")?, words(&mut own, "Cmd")?);
    if entrypoint.as_ref().is_none_or(Vec::is_empty) && command.as_ref().is_none_or(Vec::is_empty) {
        command = words(&mut image, "Cmd")?;
    }
    let entrypoint = entrypoint
        .or(words(&mut image, "Entrypoint")?)
        .filter(|words| *words != [""]);
    let (mut env, inherited): (Vec<String>, Vec<String>) = (own.take("Env")?, image.take("Env")?);
    let is_new = |pair: &&String| {
        env.iter()
            .all(|own| variable_name(own) != variable_name(pair))
    };
    env.extend(Vec::from_iter(inherited.iter().filter(is_new).cloned()));
    merged.extend([
        ("Entrypoint".into(), json!(entrypoint)),
        ("Cmd".into(), json!(command)),
        ("Env".into(), json!(env)),
    ]);
    for name in ["User", "WorkingDir", "StopSignal"] {
        merged.extend(
            own.given::<Value>(name)?
                .or(image.given(name)?)
                .map(|value| (name.into(), value)),
        );
    }
    for name in ["Labels", "Volumes", "ExposedPorts", "Healthcheck"] {
        let (mut all, mut given): (Object, Object) = (image.take(name)?, own.take(name)?);
        given.retain(|_, value| {
            name != "Healthcheck" || !(value.is_null() || *value == 0 || *value == json!([]))
        });
        all.extend(given);
        merged.extend((!all.is_empty()).then(|| (name.into(), all.into())));
    }
    merged.extend(own.to_object());
    Ok(merged)
}

/// A name without a value sets nothing.
pub fn variables(pairs: Vec<String>) -> BTreeMap<String, String> {
    pairs
        .iter()
        .filter_map(|pair| pair.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

fn process(config: &mut Fields) -> Result<Spec> {
    let (entrypoint, command): (Vec<String>, Vec<String>) =
        (config.take("Entrypoint")?, config.take("Cmd")?);
    if entrypoint.is_empty() && command.is_empty() {
        return Err(Error::invalid("no command specified"));
    }
    let (hostname, mut env): (String, _) =
        (config.take("Hostname")?, variables(config.take("Env")?));
    env.entry("HOSTNAME".into()).or_insert(hostname.clone());
    let (is_open, once, tty) = (
        config.take("OpenStdin")?,
        config.take("StdinOnce")?,
        config.take("Tty")?,
    );
    Ok(Spec {
        entrypoint: Some(entrypoint),
        command,
        env,
        hostname: Some(hostname),
        domainname: config.given("Domainname")?,
        docker_files: true,
        user: config.given("User")?,
        cwd: Some(
            std::path::Path::new("/")
                .join(config.take::<String>("WorkingDir")?)
                .components()
                .collect(),
        ),
        open_stdin: bool::then_some(
            is_open,
            if once {
                OpenStdin::Once
            } else {
                OpenStdin::Always
            },
        ),
        tty,
        stop_signal: config.given("StopSignal")?,
        stop_grace: config.take::<Option<i64>>("StopTimeout")?.map(grace),
        log_times: true,
        keep: true,
        ..Spec::default()
    })
}

/// Docker's -1 is for ever.
pub fn grace(seconds: i64) -> Span {
    Span(
        u64::try_from(seconds)
            .map_or(Span::MAX, Duration::from_secs)
            .min(Span::MAX),
    )
}

fn health_check(config: &mut Fields) -> Result<Option<HealthCheck>> {
    let mut check = config.nested("Healthcheck")?;
    let test: Vec<String> = check.take("Test")?;
    let command = match test.split_first().map(|(kind, rest)| (kind.as_str(), rest)) {
        None | Some(("NONE", _)) => return Ok(None),
        Some(("CMD", words @ [_, ..])) => words.into(),
        Some(("CMD-SHELL", words @ [_, ..])) => {
            let shell = config
                .given("Shell")?
                .unwrap_or_else(|| vec!["/bin/sh".to_owned(), "-c".into()]);
            [&shell, words].concat()
        }
        Some(_) => {
            return Err(Error::invalid(
                "invalid Healthcheck.Test: give NONE, or CMD or CMD-SHELL and a command",
            ));
        }
    };
    let defaults = HealthCheck::default();
    let retries = check.given("Retries")?.unwrap_or(defaults.retries);
    let mut span = |name, default| match check.given(name)?.map(Duration::from_nanos) {
        Some(short) if short < HealthCheck::SHORTEST => Err(Error::invalid(format_args!(
            "{name} in Healthcheck cannot be less than 1ms"
        ))),
        given => Ok(given.map_or(default, |span| Span(span.min(Span::MAX)))),
    };
    let read = HealthCheck {
        command,
        retries,
        interval: span("Interval", defaults.interval)?,
        timeout: span("Timeout", defaults.timeout)?,
        start_period: span("StartPeriod", defaults.start_period)?,
        start_interval: span("StartInterval", defaults.start_interval)?,
    };
    Ok(Some(read))
}
