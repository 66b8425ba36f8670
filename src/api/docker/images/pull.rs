//! A pull, and the lines that tell its client how it goes.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{
    announce, familiar, has_version,
    login::login,
    reference, repository,
    transfer::{error_line, progress_lines},
};
use crate::{
    api::docker::{
        Error, Result,
        http::{self, Call, Gone},
    },
    files::Progress,
    image::{ImageError, Reference, Store},
    service::Service,
};

/// Without a tag it takes every image of the repository. A failure before the first layer is the
/// answer's status, and a later one its last line.
pub async fn pull(call: &Call, given: &str) -> Result {
    let name = reference(given, call.text("tag"))?;
    let wants_all = !has_version(given, call.text("tag"));
    let (lines, mut to_send) = mpsc::channel(1);
    let pull = Pull {
        service: call.service.clone(),
        store: call.service.images.store().with_login(login(call)?),
        lines,
    };
    tokio::spawn(async move {
        tokio::select! {
            () = pull.lines.closed() => {}
            last = pull.run(name, wants_all) => drop(pull.lines.send(last).await),
        }
    });
    let mut next = to_send.recv().await.transpose()?.map(Ok);
    Ok(http::json_stream(async move |output| {
        while let Some(lines) = next {
            for line in lines.unwrap_or_else(|error: Error| vec![error_line(&error.message)]) {
                output.line(&line).await?;
            }
            next = to_send.recv().await;
        }
        Ok::<_, Gone>(())
    }))
}

struct Pull {
    service: Arc<Service>,
    store: Store,
    /// It is closed when the client has gone.
    lines: mpsc::Sender<Result<Vec<Value>>>,
}

impl Pull {
    /// Gives the last line.
    async fn run(&self, name: Reference, wants_all: bool) -> Result<Vec<Value>> {
        let full = name.to_string();
        let (subject, names) = match wants_all {
            true => {
                let names = self.store.tags(name.clone()).await;
                (repository(&full), names.map_err(|it| refused(&name, it))?)
            }
            false => (full.as_str(), vec![name]),
        };
        let mut has_changed = false;
        for name in &names {
            has_changed |= self.pull_one(name).await?;
        }
        let outcome = match has_changed {
            true => "Downloaded newer image",
            false => "Image is up to date",
        };
        let status = format!("Status: {outcome} for {}", familiar(subject));
        Ok(vec![json!({"status": status})])
    }

    /// Whether the name now stands for another image than before.
    async fn pull_one(&self, name: &Reference) -> Result<bool> {
        let (images, full) = (&self.service.images, name.to_string());
        let before = images.describe(&full).await.ok().map(|image| image.id);
        let mut heading = Some(json!({
            "status": format!("Pulling from {}", name.repository),
            "id": name.version.to_string(),
        }));
        // A slow client misses some of these reports.
        let report = |progress: &Progress| {
            let layers = progress_lines(progress, "Pull complete");
            if !layers.is_empty()
                && let Ok(room) = self.lines.try_reserve()
            {
                room.send(Ok(heading.take().into_iter().chain(layers).collect()));
            }
        };
        let pulled = self.store.pull(name, report).await;
        pulled.map_err(|error| refused(name, error))?;

        let image = images.entry(&full).await?;
        announce(&self.service, "pull", familiar(&full), familiar(&full));
        let stored = image.names.iter().find(|stored| stored.name == full);
        let digest = stored.map(|stored| json!({"status": format!("Digest: {}", stored.digest)}));
        let lines = heading.into_iter().chain(digest).collect();
        let _ = self.lines.send(Ok(lines)).await;
        Ok(before != Some(image.description.id))
    }
}

fn refused(name: &Reference, error: ImageError) -> Error {
    match error.registry_status() {
        Some(404) => Error::not_found(format_args!(
            "manifest for {} not found: manifest unknown, or the repository does not exist: {error}",
            familiar(&name.to_string())
        )),
        Some(401 | 403) => Error::not_found(format_args!(
            "pull access denied for {}, repository does not exist or may require 'docker login': \
             {error}",
            name.repository
        )),
        _ => error.into(),
    }
}
