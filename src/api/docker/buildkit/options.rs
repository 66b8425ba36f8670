//! From the options of BuildKit's frontend for Dockerfiles to a request for a build.

use std::collections::{BTreeMap, HashMap};

use bollard_buildkit_proto::moby::buildkit::v1::SolveRequest;
use tonic::Status;

use super::{Result, unsupported};
use crate::{
    api::docker::build::shape_steps,
    build::{CachePolicy, Recipe, Request, Source, is_dockers_frontend},
    service::Service,
    spec::{Platform, Size, Tmpfs, Ulimit},
};

/// Stands for the host's address on the bridge, which is not known before a bridge is.
pub const GATEWAY: &str = "0.0.0.1";

pub struct Options(pub HashMap<String, String>);

impl Options {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0
            .get(name)
            .map(String::as_str)
            .filter(|value| !value.is_empty())
    }

    fn list(&self, name: &str) -> Vec<&str> {
        self.get(name)
            .into_iter()
            .flat_map(|all| all.split(','))
            .collect()
    }

    fn with_prefix(&self, prefix: &str) -> BTreeMap<String, String> {
        let own = |(name, value): (&String, &String)| {
            Some((name.strip_prefix(prefix)?.into(), value.clone()))
        };
        self.0.iter().filter_map(own).collect()
    }

    pub fn check(&self, frontend: &str) -> Result<()> {
        let frontend = if frontend == "gateway.v0" {
            self.get("source").unwrap_or(frontend)
        } else {
            frontend
        };
        if frontend != "dockerfile.v0" && !is_dockers_frontend(frontend) {
            return Err(unsupported(format_args!("with the frontend {frontend:?}")));
        }
        if let Some(other) = self
            .get("platform")
            .filter(|it| !Platform::HOST.is_named(it))
        {
            return Err(unsupported(format_args!(
                "for the platform {other}, but only for {}",
                Platform::HOST
            )));
        }
        match (
            self.get("requestid"),
            self.get("cache-imports").or(self.get("cache-from")),
        ) {
            (Some(call), _) => Err(unsupported(format_args!("with --call or --check ({call})"))),
            (_, Some(_)) => Err(unsupported("with a remote cache (leave out --cache-from)")),
            _ => Ok(()),
        }
    }

    /// `context` is given if the client has sent an archive.
    pub async fn request(
        &self,
        solve: &SolveRequest,
        context: Option<Source>,
        service: &Service,
    ) -> Result<Request> {
        let caller = |key, usual: &str| Source::Caller(self.get(key).unwrap_or(usual).into());
        let context = context.or(self.get("context").map(|url| Source::Url(url.into())));
        let name = self.get("filename").unwrap_or("Dockerfile").into();
        let recipe = match context.is_some() && self.get("dockerfilekey").is_none() {
            true => Recipe::InContext(name),
            false => Recipe::In(caller("dockerfilekey", "dockerfile"), name),
        };
        let named = |(name, text): (String, String)| match text.strip_prefix("local:") {
            Some(local) => Ok((name, Source::Caller(local.into()))),
            None => (Source::remote(&text)
                .filter(|_| !text.starts_with("oci-layout:"))
                .map(|source| (name, source)))
            .ok_or_else(|| unsupported(format_args!("with the context {text:?}"))),
        };
        let mut request = Request {
            named_contexts: self
                .with_prefix("context:")
                .into_iter()
                .map(named)
                .collect::<Result<_>>()?,
            names: names(solve)?,
            args: self.with_prefix("build-arg:"),
            labels: self.with_prefix("label:"),
            target: self.get("target").map(Into::into),
            cache: match self.0.get("no-cache").map(String::as_str) {
                None => CachePolicy::Use,
                Some("") => CachePolicy::Ignore,
                Some(stages) => CachePolicy::IgnoreFor(stages.split(',').map(Into::into).collect()),
            },
            pulls_again: self.get("image-resolve-mode") == Some("pull"),
            ..service.build_request(
                context.unwrap_or_else(|| caller("contextkey", "context")),
                recipe,
            )
        };
        let hosts = self.list("add-hosts").into_iter();
        let hosts = Vec::from_iter(hosts.map(|entry| match entry.split_once('=') {
            Some((name, GATEWAY)) => format!("{name}=host-gateway"),
            _ => entry.into(),
        }));
        let (step, network) = (&mut request.step, self.get("force-network-mode"));
        shape_steps(
            step,
            service,
            network,
            hosts.iter().map(String::as_str).collect(),
            |name| self.get(name),
        )
        .await?;
        step.cgroup_parent = self.get("cgroup-parent").map(Into::into);
        let invalid = |name| Status::invalid_argument(format!("invalid {name}"));
        let shared_memory = self.get("shm-size").map(str::parse::<Size>).transpose();
        step.tmpfs.extend(
            shared_memory
                .map_err(|_| invalid("shm-size"))?
                .map(Tmpfs::shared_memory),
        );
        let ulimit = |text: &str| {
            let (name, limits) = text.split_once('=')?;
            let (soft, hard) = limits.split_once(':').unwrap_or((limits, limits));
            Some((
                name.to_owned(),
                Ulimit {
                    soft: soft.parse().ok()?,
                    hard: hard.parse().ok()?,
                },
            ))
        };
        step.ulimits = self
            .list("ulimit")
            .into_iter()
            .map(|text| ulimit(text).ok_or_else(|| invalid("ulimit")))
            .collect::<Result<_>>()?;
        Ok(request)
    }
}

/// `None` if no image is wanted.
fn names(solve: &SolveRequest) -> Result<Option<Vec<String>>> {
    let cache = solve
        .cache
        .iter()
        .flat_map(|cache| cache.imports.iter().chain(&cache.exports));
    // An inline cache is a hint in the image for other builders.
    if let Some(remote) = cache.into_iter().find(|entry| entry.r#type != "inline") {
        return Err(unsupported(format_args!(
            "with a remote cache of the type {} (leave out --cache-from and --cache-to)",
            remote.r#type
        )));
    }
    let mut names = None::<Vec<String>>;
    for exporter in &solve.exporters {
        if !["moby", "image", "docker"].contains(&&*exporter.r#type) {
            return Err(unsupported(format_args!(
                "an output of the type {}, but only an image",
                exporter.r#type
            )));
        }
        let own = exporter
            .attrs
            .get("name")
            .into_iter()
            .flat_map(|all| all.split_terminator(','));
        names.get_or_insert_default().extend(own.map(String::from));
    }
    Ok(names)
}
