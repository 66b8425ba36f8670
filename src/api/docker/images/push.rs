//! The routes that send an image to its registry, and that look at one there.

use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{
    announce, error_line, familiar, has_version, login::login, reference, repository,
    transfer::progress_lines,
};
use crate::{
    api::docker::{
        Error, Result,
        http::{self, Call, Gone, Output},
    },
    image::{ImageError, Pushed, Reference, Store},
    spec::Digest,
};

/// Without a tag it sends every image of the repository.
pub async fn push(call: Call, given: &str) -> Result {
    let name = reference(given, call.text("tag"))?;
    let (full, service) = (name.to_string(), call.service.clone());
    let names = match has_version(given, call.text("tag")) {
        true => Vec::from_iter(service.images.describe(&full).await.ok().map(|_| name)),
        false => {
            let all = service
                .images
                .catalog()
                .await?
                .into_iter()
                .flat_map(|(image, _)| image.names);
            let own = all
                .filter(|it| repository(&it.name) == repository(&full) && !it.name.contains('@'));
            own.flat_map(|it| it.name.parse()).collect()
        }
    };
    let store = service.images.store().with_login(login(&call)?);
    Ok(http::json_stream(async move |output| {
        let place = repository(&full);
        output
            .line(&json!({"status": format!("The push refers to repository [{place}]")}))
            .await?;
        if names.is_empty() {
            let message = format!(
                "An image does not exist locally with the tag: {}",
                familiar(place)
            );
            return output.line(&error_line(&message)).await;
        }
        for name in names {
            let pushed = match send(&store, &name, &output).await? {
                Ok(pushed) => pushed,
                Err(error) => return output.line(&error_line(&refusal(error))).await,
            };
            announce(
                &service,
                "push",
                familiar(&pushed.name),
                familiar(&pushed.name),
            );
            for line in summary(&name, &pushed) {
                output.line(&line).await?;
            }
        }
        Ok(())
    }))
}

async fn send(
    store: &Store,
    name: &Reference,
    output: &Output,
) -> std::result::Result<std::result::Result<Pushed, ImageError>, Gone> {
    let (reports, mut reported) = mpsc::channel(1);
    let mut pushing = std::pin::pin!(store.push(name, |progress| drop(
        reports.try_send(progress_lines(progress, "Pushed"))
    )));
    loop {
        tokio::select! {
            pushed = &mut pushing => return Ok(pushed),
            Some(lines) = reported.recv() => for line in lines {
                output.line(&line).await?;
            },
        }
    }
}

/// It begins with Docker's word, on which clients match.
fn refusal(error: ImageError) -> String {
    match error.registry_status() {
        Some(401) => format!("unauthorized: {error}"),
        Some(403) => format!("denied: {error}"),
        _ => error.to_string(),
    }
}

fn summary(name: &Reference, pushed: &Pushed) -> Vec<Value> {
    let Pushed {
        digest,
        manifest_bytes,
        ..
    } = pushed;
    let tag = name.version.to_string();
    let mut lines = Vec::from_iter(pushed.layers.iter().map(|(layer, is_sent)| {
        let status = if *is_sent {
            "Pushed"
        } else {
            "Layer already exists"
        };
        json!({"id": layer.short(), "status": status, "progressDetail": {}})
    }));
    lines.push(json!({"status": format!("{tag}: digest: {digest} size: {manifest_bytes}")}));
    lines.push(json!({"progressDetail": {}, "aux": {"Tag": tag, "Digest": digest, "Size": manifest_bytes}}));
    lines
}

pub async fn in_registry(call: Call, name: &str) -> Result {
    let store = call.service.images.store().with_login(login(&call)?);
    let manifest = store.manifest_in_registry(reference(name, None)?).await;
    let manifest = manifest.map_err(|error| match error.registry_status() {
        Some(401 | 403 | 404) => Error::forbidden(error),
        _ => error.into(),
    })?;
    let document: Value = serde_json::from_slice(&manifest).unwrap_or_default();
    let choices = document["manifests"].as_array().into_iter().flatten();
    Ok(http::json(&json!({
        "Descriptor": {"mediaType": document["mediaType"], "digest": Digest::of(&manifest), "size": manifest.len()},
        "Platforms": Vec::from_iter(choices.filter_map(|choice| choice.get("platform"))),
    })))
}
