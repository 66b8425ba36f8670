//! The routes that bring images in and out: pull, import, load and save.

use serde_json::{Value, json};

use super::{announce, check_platform, familiar, new_name, pull::pull, revision};
use crate::{
    api::{
        docker::{
            Error, Result,
            http::{self, Call, Object},
        },
        reply,
        transfer::{BodyReader, written_by},
    },
    files::{Progress, progress::Action},
    image::{ImageError, Reference},
    service::Service,
};

pub async fn create(call: Call) -> Result {
    check_platform(call.text("platform"))?;
    match (call.text("fromImage"), call.text("fromSrc")) {
        (Some(name), _) => pull(&call, name).await,
        (None, Some(source)) => import(&call, source).await,
        (None, None) => Err(Error::invalid("give fromImage or fromSrc")),
    }
}

/// `done` is the word for a layer that has been transferred.
pub fn progress_lines(progress: &Progress, done: &str) -> Vec<Value> {
    let line = |part: &crate::files::progress::Part| {
        let status = match part.action {
            Action::Waiting => "Waiting",
            Action::Downloading => "Downloading",
            Action::Checking => "Verifying Checksum",
            Action::Unpacking => "Extracting",
            Action::Copying => "Preparing",
            Action::Uploading => "Pushing",
            Action::Skipped => "Layer already exists",
            Action::Done => done,
        };
        let detail = part.total_bytes.map_or(
            json!({}),
            |total| json!({"current": part.done_bytes, "total": total}),
        );
        Some(
            json!({"id": part.name.strip_prefix("layer ")?, "status": status, "progressDetail": detail}),
        )
    };
    progress.parts.iter().filter_map(line).collect()
}

pub fn error_line(message: &str) -> Value {
    json!({"errorDetail": {"message": message}, "error": message})
}

async fn import(call: &Call, source: &str) -> Result {
    let name = new_name(call)?;
    let config = revision(call, Object::new())?;
    let images = &call.service.images;
    let upload = match source {
        "-" => images.receive(BodyReader::new(call.take_body())).await?,
        url => images.download(url).await?,
    };
    let id =
        images
            .import(upload, name, config)
            .await
            .map_err(|error| match error.innermost() {
                ImageError::Failed(failure) if failure.errno.is_some() => Error::internal(error),
                // No system call has failed, so the archive is at fault.
                _ => Error::invalid(error),
            })?;
    announce(&call.service, "import", id, id);
    Ok(http::json(&json!({"status": id})))
}

pub async fn load(call: Call) -> Result {
    let images = &call.service.images;
    let upload = images.receive(BodyReader::new(call.take_body())).await?;
    let report = |(id, name): (crate::spec::Digest, Option<Reference>)| {
        announce(&call.service, "load", id, id);
        let text = match name {
            Some(name) => format!("Loaded image: {}\n", familiar(&name.to_string())),
            None => format!("Loaded image ID: {id}\n"),
        };
        format!("{}\n", json!({"stream": text}))
    };
    let lines: String = match images.load(upload).await {
        Ok(loaded) => loaded.into_iter().map(report).collect(),
        // As in Docker, a bad archive is told in the body.
        Err(error) => format!("{}\n", error_line(&error.to_string())),
    };
    Ok(http::json_stream(async move |output| {
        output.send(lines).await
    }))
}

pub async fn save(service: &Service, names: Vec<&str>) -> Result {
    if names.is_empty() {
        return Err(Error::invalid("the parameter names is required"));
    }
    let names = Vec::from_iter(names.into_iter().map(String::from));
    for name in &names {
        let id = service.images.describe(name).await?.id;
        announce(service, "save", id, name);
    }
    let store = service.images.store().clone();
    let archive = written_by(async move |to| store.save(names, to, |_| {}).await);
    Ok(reply::typed(reply::TAR, archive))
}
