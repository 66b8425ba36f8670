//! `POST /build`, which has the context in its body, and the routes of the build cache.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    Error, Result,
    http::{self, Call, Fields, Gone, Object, Output},
    images::{self, announce, check_platform, error_line, familiar},
    translate::{self, Defaults},
};
use crate::{
    api::transfer::BodyReader,
    build::{Answer, Build, CachePolicy, Event, Message, Question, Recipe, Request, Source},
    image::{Login, Reference},
    service::Service,
    spec::{Digest, Limits, Size, Spec, Timestamp, Tmpfs},
};

/// The parameters that are fields of `HostConfig`, whose names Go reads in any case.
const LIMITS: [(&str, &str); 7] = [
    ("memory", "Memory"),
    ("memswap", "MemorySwap"),
    ("cpushares", "CpuShares"),
    ("cpuperiod", "CpuPeriod"),
    ("cpuquota", "CpuQuota"),
    ("cpusetcpus", "CpusetCpus"),
    ("cpusetmems", "CpusetMems"),
];

fn from_json<T: DeserializeOwned + Default>(call: &Call, name: &str) -> Result<T> {
    let read = serde_json::from_str::<Option<T>>(call.text(name).unwrap_or("null"));
    read.map(Option::unwrap_or_default)
        .map_err(|error| Error::invalid(format_args!("invalid {name}: {error}")))
}

/// Gives the steps what both ways of building say in the same words. `limit` has the value of one of [`LIMITS`].
pub async fn shape_steps<'a>(
    step: &mut Spec,
    service: &Service,
    network: Option<&str>,
    hosts: Vec<&str>,
    limit: impl Fn(&str) -> Option<&'a str>,
) -> Result<()> {
    let value = |name: &str, text: &str| match text.parse::<i64>() {
        Ok(number) if !name.starts_with("cpuset") => json!(number),
        _ => json!(text),
    };
    let given = LIMITS
        .iter()
        .filter_map(|(name, field)| Some((field.to_string(), value(name, limit(name)?))));
    let mut host = Fields::of("", Object::from_iter(given).into())?;
    let limits = translate::limits(&mut host, &Limits::default(), Defaults::of(&service.config))?;
    step.limits = Limits {
        pids: step.limits.pids,
        ..limits
    };
    if let Some(name) = network.filter(|name| *name != "default") {
        step.network = name.parse()?;
    }
    for entry in hosts {
        step.extra_hosts.push(match entry.split_once([':', '=']) {
            Some((name, "host-gateway")) => {
                format!("{name}:{}", service.host_address().await?).parse()?
            }
            Some((name, address)) => format!("{name}:{address}").parse()?,
            None => entry.parse()?,
        });
    }
    Ok(())
}

async fn request(call: &Call, context: Source) -> Result<Request> {
    let recipe = Recipe::InContext(call.text("dockerfile").unwrap_or("Dockerfile").into());
    let args: BTreeMap<String, Option<String>> = from_json(call, "buildargs")?;
    let mut request = Request {
        names: Some(call.all("t").into_iter().map(Into::into).collect()),
        args: args
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .collect(),
        labels: from_json(call, "labels")?,
        target: call.text("target").map(Into::into),
        cache: if call.flag("nocache") {
            CachePolicy::Ignore
        } else {
            CachePolicy::Use
        },
        pulls_again: call.flag("pull"),
        ..call.service.build_request(context, recipe)
    };
    let (step, network) = (&mut request.step, call.text("networkmode"));
    shape_steps(
        step,
        &call.service,
        network,
        call.all("extrahosts"),
        |name| call.text(name),
    )
    .await?;
    step.cgroup_parent = call.text("cgroupparent").map(Into::into);
    let shared_memory = call.parsed("shmsize")?.filter(|bytes| *bytes > 0);
    step.tmpfs
        .extend(shared_memory.map(|bytes| Tmpfs::shared_memory(Size(bytes))));
    let ulimits = from_json::<Vec<Value>>(call, "ulimits")?.into_iter();
    step.ulimits = ulimits
        .map(|it| translate::ulimit(Fields::of("ulimits", it)?))
        .collect::<Result<_>>()?;
    Ok(request)
}

pub async fn build(call: Call) -> Result {
    check_platform(call.text("platform"))?;
    // Any other build that asks for BuildKit here has its context in the body, as a classic one has.
    if call.text("remote") == Some("client-session") {
        return Err(Error::unimplemented(
            "a context from a session through /build",
            "use buildx, or set DOCKER_BUILDKIT=0",
        ));
    }
    if call.flag("squash") || !from_json::<Vec<Value>>(&call, "outputs")?.is_empty() {
        return Err(Error::unsupported(if call.flag("squash") {
            "squash"
        } else {
            "outputs"
        }));
    }
    let names = call.all("t").into_iter().map(|name| {
        Ok(name
            .parse::<Reference>()
            .map_err(crate::image::ImageError::from)?)
    });
    let names: Vec<Reference> = names.collect::<Result<_>>()?;
    let (service, logins) = (call.service.clone(), images::logins(&call)?);
    let (context, upload) = match call.text("remote") {
        Some(url) => (Source::Url(url.into()), None),
        None => {
            let upload = service
                .images
                .receive(BodyReader::new(call.take_body()))
                .await?;
            (Source::Archive(upload.archive.clone()), Some(upload))
        }
    };
    let build = service.build(request(&call, context).await?).await?;
    let is_quiet = call.flag("q");
    Ok(http::json_stream(async move |output| {
        let _upload = upload;
        let Some(id) = follow(build, logins, is_quiet, &output).await? else {
            return Ok(());
        };
        announce_image(&service, id, &names);
        output
            .line(&json!({"id": "moby.image.id", "aux": {"ID": id}}))
            .await?;
        if is_quiet {
            return say(&output, format!("{id}\n")).await;
        }
        say(&output, format!("Successfully built {}\n", id.short())).await?;
        for name in &names {
            say(
                &output,
                format!("Successfully tagged {}\n", familiar(&name.to_string())),
            )
            .await?;
        }
        Ok(())
    }))
}

pub fn announce_image(service: &Service, id: Digest, names: &[impl ToString]) {
    announce(service, "create", id, id);
    names
        .iter()
        .for_each(|name| announce(service, "tag", id, familiar(&name.to_string())));
}

async fn say(output: &Output, text: String) -> std::result::Result<(), Gone> {
    output.line(&json!({"stream": text})).await
}

/// Gives the image, unless the build has failed and the client has been told so.
async fn follow(
    mut build: Build,
    logins: BTreeMap<String, Login>,
    is_quiet: bool,
    output: &Output,
) -> std::result::Result<Option<Digest>, Gone> {
    loop {
        match build.next().await {
            Message::Event(_) if is_quiet => {}
            Message::Event(Event::Started { name, .. }) => {
                let place = name
                    .place
                    .map(|(index, count)| format!("Step {index}/{count} : "));
                say(
                    output,
                    format!("{}{}\n", place.unwrap_or_default(), name.text),
                )
                .await?
            }
            Message::Event(Event::Output { text, .. }) => say(output, text).await?,
            Message::Event(Event::Finished {
                is_cached: true, ..
            }) => say(output, " ---> Using cache\n".into()).await?,
            Message::Event(_) => {}
            Message::Question(question) => {
                let login = match question {
                    Question::Login { registry } => logins.get(&registry).cloned(),
                    _ => None,
                };
                build
                    .answer(&login.map_or(Answer::Nothing, Answer::Login))
                    .await
            }
            Message::Done(Ok(id)) => return Ok(id),
            Message::Done(Err(error)) => {
                return output
                    .line(&error_line(&error.message))
                    .await
                    .map(|()| None);
            }
        }
    }
}

/// For `system df`.
pub async fn cache(service: &Service) -> Result<Value> {
    let entries = service
        .images
        .build_cache()
        .await?
        .into_iter()
        .map(|entry| {
            let time = http::time(Some(entry.last_used));
            json!({
                "ID": entry.key, "Type": entry.kind(), "Size": entry.size_bytes,
                "CreatedAt": time, "LastUsedAt": time, "InUse": false, "Shared": false,
            })
        });
    Ok(entries.collect())
}

pub async fn prune(call: Call) -> Result {
    let filters = call.filters(&["until", "unused-for"])?;
    let until = filters
        .values("until")
        .iter()
        .chain(filters.values("unused-for"))
        .next();
    let until = until.map_or(Ok(Timestamp::now()), |text| http::moment(text))?;
    let (dropped, freed) = call.service.images.prune_build_cache(until).await?;
    let keys = Vec::from_iter(dropped.into_iter().map(|entry| entry.key));
    Ok(http::json(
        &json!({"CachesDeleted": keys, "SpaceReclaimed": freed}),
    ))
}
