//! The routes that bring images in and out: pull, import, load and save.

use std::{
    io::{self, Read},
    sync::Arc,
};

use axum::body::Body;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::sync::{mpsc, oneshot};

use super::{HELD, apply_changes, check_platform, draft_name, familiar, new_name, reference};
use crate::{
    api::docker::{
        App, Docker, Error, Result,
        http::{self, Call, Object},
    },
    api::{
        reply,
        transfer::{BodyReader, written_by},
    },
    files::{Progress, progress::Action},
    image::{Import, Login, Reference, Settings, Store},
    spec::Failure,
};

pub async fn create(call: Call) -> Result {
    check_platform(call.text("platform"))?;
    match (call.text("fromImage"), call.text("fromSrc")) {
        (Some(name), _) => {
            pull(
                call.docker.clone(),
                reference(name, call.text("tag"))?,
                login(&call)?,
            )
            .await
        }
        (None, Some("-")) => import(call).await,
        (None, Some(_)) => Err(Error::unsupported("a URL in fromSrc")),
        (None, None) => Err(Error::invalid("give fromImage or fromSrc")),
    }
}

/// Clients use both alphabets of base64, with and without padding.
fn login(call: &Call) -> Result<Option<Login>> {
    let Some(header) = call
        .headers
        .get("x-registry-auth")
        .filter(|it| !it.is_empty())
    else {
        return Ok(None);
    };
    let text = String::from_utf8_lossy(header.as_bytes())
        .replace('+', "-")
        .replace('/', "_");
    let json = URL_SAFE_NO_PAD.decode(text.trim_end_matches('=')).ok();
    let login = json.and_then(|json| serde_json::from_slice::<Option<Login>>(&json).ok());
    // The parser's message could quote a password.
    let login =
        login.ok_or_else(|| Error::invalid("X-Registry-Auth is not a login as JSON in base64"))?;
    Ok(login.filter(|it| !it.is_empty()))
}

fn store_with(docker: &Docker, login: Option<Login>) -> Store {
    let settings = Settings {
        login,
        ..docker.images.settings.clone()
    };
    Store::new(docker.core.directory().path(), settings)
}

/// Only checks the login. The client keeps it.
pub async fn log_in(call: Call) -> Result {
    let mut fields = call.fields().await?;
    let address = fields
        .given::<String>("serveraddress")?
        .unwrap_or_else(|| "docker.io".into());
    let address = address
        .split_once("://")
        .map_or(&*address, |(_, rest)| rest);
    let registry = address.split('/').next().unwrap_or(address);
    // The parser's message could quote a password.
    let login = serde_json::from_value(fields.to_object().into())
        .map_err(|_| Error::invalid("the body is not a login"))?;
    match store_with(&call.docker, Some(login))
        .check_login(registry)
        .await
    {
        Ok(()) => Ok(http::json(
            &json!({"Status": "Login Succeeded", "IdentityToken": ""}),
        )),
        Err(failure) if failure.errno == Some(libc::EKEYREJECTED) => Err(Error::new(
            hyper::StatusCode::UNAUTHORIZED,
            format_args!(
                "unauthorized: login attempt to {registry} failed: {}",
                failure.message
            ),
        )),
        Err(failure) => Err(failure.into()),
    }
}

fn progress_lines(progress: &Progress) -> Vec<Value> {
    let line = |part: &crate::files::progress::Part| {
        let status = match part.action {
            Action::Waiting => "Waiting",
            Action::Downloading => "Downloading",
            Action::Checking => "Verifying Checksum",
            Action::Unpacking | Action::Copying => "Extracting",
            Action::Done => "Pull complete",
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

fn error_line(message: &str) -> Value {
    json!({"errorDetail": {"message": message}, "error": message})
}

fn refused_pull(name: &Reference, failure: Failure) -> Error {
    match failure.errno {
        Some(libc::ENOENT) => Error::not_found(format_args!(
            "manifest for {} not found: manifest unknown, or the repository does not exist: {}",
            familiar(&name.to_string()),
            failure.message
        )),
        Some(libc::EKEYREJECTED) => Error::not_found(format_args!(
            "pull access denied for {}, repository does not exist or may require 'docker login': {}",
            name.repository, failure.message
        )),
        _ => failure.into(),
    }
}

/// A failure before the first layer is the answer's status, and a later one its last line.
async fn pull(docker: App, name: Reference, login: Option<Login>) -> Result {
    let store = store_with(&docker, login);
    let (full, (reports, mut reported)) = (name.to_string(), mpsc::channel(1));
    let (before, wanted) = (
        docker.images.describe(&full).ok().map(|it| it.id),
        name.clone(),
    );
    let mut pulling = Box::pin(async move {
        let report = |progress: &Progress| {
            Some(progress_lines(progress))
                .filter(|it| !it.is_empty())
                .into_iter()
                .for_each(|lines| drop(reports.try_send(lines)))
        };
        store
            .pull(&wanted, report)
            .await
            .map_err(|failure| refused_pull(&wanted, failure))
    });
    let (mut lines, mut is_done) = tokio::select! {
        pulled = &mut pulling => pulled.map(|()| (Vec::new(), true))?,
        Some(lines) = reported.recv() => (lines, false),
    };
    lines.insert(0, json!({"status": format!("Pulling from {}", name.repository), "id": name.version.to_string()}));
    Ok(http::json_stream(async move |output| {
        let last = loop {
            for line in lines.drain(..) {
                output.line(&line).await?;
            }
            if is_done {
                break docker.images.find(&full).await;
            }
            tokio::select! {
                pulled = &mut pulling => match pulled {
                    Ok(()) => is_done = true,
                    Err(error) => break Err(error),
                },
                Some(more) = reported.recv() => lines = more,
            }
        };
        let image = match last {
            Ok(image) => image,
            Err(error) => return output.line(&error_line(&error.message)).await,
        };
        docker.events.add(
            "image",
            "pull",
            familiar(&full),
            vec![("name", familiar(&full).into())],
        );
        for it in image.names.iter().filter(|it| it.name == full) {
            output
                .line(&json!({"status": format!("Digest: {}", it.digest)}))
                .await?;
        }
        let outcome = if before == Some(image.description.id) {
            "Image is up to date"
        } else {
            "Downloaded newer image"
        };
        output
            .line(&json!({"status": format!("Status: {outcome} for {}", familiar(&full))}))
            .await
    }))
}

/// Stores an archive in a file that goes when it is dropped.
async fn receive(docker: &Docker, body: Body) -> Result<NamedTempFile> {
    let (mut file, most) = (
        NamedTempFile::new_in(docker.core.directory().trash())?,
        docker.images.settings.max_image_size,
    );
    let (mut body, (sender, received)) =
        (BodyReader::new(body).take(most.0 + 1), oneshot::channel());
    // Not one of the shared threads, which a slow client would keep.
    std::thread::Builder::new()
        .spawn(move || sender.send(io::copy(&mut body, &mut file).map(|size| (file, size))))?;
    match received.await.map_err(Error::internal)?? {
        (_, size) if size > most.0 => Err(Error::new(
            hyper::StatusCode::PAYLOAD_TOO_LARGE,
            format_args!("the archive is over {most} (raise --max-image-size)"),
        )),
        (file, _) => Ok(file),
    }
}

fn bad_archive(failure: Failure) -> Error {
    match failure.errno {
        None => Error::invalid(failure.message),
        Some(_) => failure.into(),
    }
}

async fn import(call: Call) -> Result {
    let (name, draft, mut config) = (new_name(&call)?, draft_name(), Object::new());
    apply_changes(&mut config, &call.all("changes"))?;
    let (images, archive) = (
        &call.docker.images,
        receive(&call.docker, call.take_body()).await?,
    );
    images
        .store
        .import(
            Import {
                path: archive.path().into(),
                select: None,
            },
            &draft,
            |_| {},
        )
        .await
        .map_err(bad_archive)?;
    let id = images.publish(&draft, name, config, None).await?;
    call.docker
        .events
        .add("image", "import", id, vec![("name", id.to_string())]);
    Ok(http::json(&json!({"status": id})))
}

pub async fn load(call: Call) -> Result {
    let (docker, mut lines) = (&call.docker, String::new());
    let archive = receive(docker, call.take_body()).await?;
    let loaded = docker
        .images
        .store
        .load(archive.path().into(), draft_name)
        .await;
    // As in Docker, a bad archive is told in the body.
    if let Err(failure) = &loaded {
        lines = format!("{}\n", error_line(&failure.message));
    }
    for name in loaded.unwrap_or_default() {
        let (name, id) = (
            name.to_string(),
            docker.images.describe(&name.to_string())?.id,
        );
        let text = if name.starts_with(HELD) {
            format!("Loaded image ID: {id}\n")
        } else {
            format!("Loaded image: {}\n", familiar(&name))
        };
        docker
            .events
            .add("image", "load", id, vec![("name", id.to_string())]);
        lines += &format!("{}\n", json!({"stream": text}));
    }
    Ok(http::json_stream(async move |output| {
        output.send(lines).await
    }))
}

pub async fn save(docker: &Docker, names: Vec<&str>) -> Result {
    if names.is_empty() {
        return Err(Error::invalid("the parameter names is required"));
    }
    for name in &names {
        docker.events.add(
            "image",
            "save",
            docker.images.describe(name)?.id,
            vec![("name", name.to_string())],
        );
    }
    let (store, names) = (
        Arc::clone(&docker.images.store),
        names.into_iter().map(String::from).collect(),
    );
    Ok(reply::typed(
        reply::TAR,
        written_by(async move |to| store.save(names, to, |_| {}).await),
    ))
}
