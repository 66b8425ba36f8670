//! Images as Docker's clients name and see them.

mod login;
mod pull;
mod push;
mod routes;
mod search;
mod transfer;
mod view;

use hyper::StatusCode;

pub use self::{
    login::{log_in, logins},
    push::{in_registry, push},
    routes::{history, inspect, list, prune, remove, summaries, tag},
    search::search,
    transfer::{create, error_line, load, save},
};
use super::{
    Error, Result,
    http::{Call, Object},
};
use crate::{
    build,
    image::{Content, ImageError, Reference},
    service::{Service, notices::Topic},
    spec::Platform,
};

/// What an image keeps of a container's configuration.
pub const CONFIG_FIELDS: [&str; 12] = [
    "Cmd",
    "Entrypoint",
    "Env",
    "ExposedPorts",
    "Healthcheck",
    "Labels",
    "OnBuild",
    "Shell",
    "StopSignal",
    "User",
    "Volumes",
    "WorkingDir",
];

/// What a commit or an import makes of an image: `config` with the call's `changes`, and its author and comment.
pub fn revision(
    call: &Call,
    mut config: Object,
) -> Result<impl FnOnce(&mut Content) + Send + use<>> {
    for text in call.all("changes") {
        build::apply_changes(&mut config, text).map_err(Error::invalid)?;
    }
    let author = call.text("author").unwrap_or_default().to_owned();
    let comment = call
        .text("comment")
        .or(call.text("message"))
        .unwrap_or_default()
        .to_owned();
    Ok(move |content: &mut Content| {
        content.set_settings(config);
        content.sign(&author, &comment);
    })
}

/// Without what Docker Hub's names leave out.
pub fn familiar(name: &str) -> &str {
    let name = name.strip_prefix("docker.io/").unwrap_or(name);
    name.strip_prefix("library/")
        .filter(|rest| !rest.contains('/'))
        .unwrap_or(name)
}

fn repository(name: &str) -> &str {
    name.split_once('@')
        .or(name.rsplit_once(':'))
        .map_or(name, |(repository, _)| repository)
}

fn reference(name: &str, tag: Option<&str>) -> std::result::Result<Reference, ImageError> {
    let named: Reference = name.parse()?;
    let Some(tag) = tag else {
        return Ok(named);
    };
    let mark = if tag.contains(':') { '@' } else { ':' };
    Ok(format!("{}/{}{mark}{tag}", named.registry, named.repository).parse()?)
}

/// Whether a request names one image, by a tag or a digest, and not a whole repository.
fn has_version(name: &str, tag: Option<&str>) -> bool {
    tag.is_some() || Reference::has_version(name)
}

/// From the parameters `repo` and `tag`.
pub fn new_name(call: &Call) -> Result<Option<Reference>> {
    let name = call
        .text("repo")
        .map(|name| reference(name, call.text("tag")))
        .transpose()?;
    name.iter()
        .try_for_each(|name| name.as_new_name().map(drop))
        .map_err(|failure| Error::invalid(failure.message))?;
    Ok(name)
}

pub fn check_platform(platform: Option<&str>) -> Result<()> {
    match platform.filter(|text| !Platform::HOST.is_named(text)) {
        None => Ok(()),
        Some(other) => Err(Error::invalid(format_args!(
            "invalid platform {other:?}: sortie runs only {}",
            Platform::HOST
        ))),
    }
}

/// Adds to Docker's events. `subject` is the image's id, or for a pull its name.
pub fn announce(
    service: &Service,
    action: &'static str,
    subject: impl ToString,
    name: impl ToString,
) {
    let attributes = vec![("name", name.to_string())];
    (service.notices).add(Topic::Image, action, subject.to_string(), attributes);
}

impl From<ImageError> for Error {
    fn from(error: ImageError) -> Self {
        match error {
            ImageError::NotAName(error) => {
                Self::invalid(format_args!("invalid reference format: {error}"))
            }
            ImageError::UnknownName(name) => Self::not_found(format_args!(
                "No such image: {}",
                familiar(&name.to_string())
            )),
            ImageError::UnknownId(digits) => {
                Self::not_found(format_args!("No such image: sha256:{digits}"))
            }
            ImageError::AmbiguousId(_) => Self::invalid(error),
            ImageError::UploadTooLarge(_) => Self::new(StatusCode::PAYLOAD_TOO_LARGE, error),
            _ => Self::internal(error),
        }
    }
}
