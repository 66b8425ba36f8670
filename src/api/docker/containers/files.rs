//! A container's files: archives into and out of it, its changes, and an image of it.

use std::{path::Path, sync::Arc};

use hyper::StatusCode;
use serde_json::json;

use crate::{
    api::{
        docker::{
            Error, Result,
            details::Details,
            http::{self, Call, Fields},
            images, translate,
        },
        transfer::{BodyReader, archive},
    },
    files::{archive::differences, root::Found},
    service::{Code, files::Files, lookup::Container, workload::Workload},
};

async fn find(
    call: &Call,
    container: &Arc<Workload>,
    path: &Path,
    with_mounts: bool,
) -> Result<(Files, Found)> {
    let files = call
        .service
        .files(&Container::Workload(container.clone()), with_mounts)
        .await?;
    match files.find(path).await {
        Ok(found) => Ok((files, found)),
        Err(error) if error.code == Code::NotFound => Err(Error::not_found(format_args!(
            "Could not find the file {} in container {}",
            path.display(),
            container.definition().name
        ))),
        Err(error) => Err(error.into()),
    }
}

pub async fn get_archive(call: Call, container: Arc<Workload>, with_body: bool) -> Result {
    let (files, found) = find(&call, &container, call.required("path")?.as_ref(), true).await?;
    container.notice("archive-path");
    Ok(archive(&call.service, files, found, with_body).await)
}

pub async fn put_archive(call: Call, container: Arc<Workload>) -> Result {
    let body = BodyReader::new(call.take_body());
    let user = container.definition().spec.user.clone();
    let user = user.filter(|_| call.flag("copyUIDGID"));
    let path = Path::new(call.required("path")?);
    let (files, _) = find(&call, &container, path, true).await?;
    call.service.unpack(&files, path, user, body).await?;
    container.notice("extract-to-dir");
    http::status(StatusCode::OK)
}

pub async fn export(call: Call, container: Arc<Workload>) -> Result {
    let (files, found) = find(&call, &container, "/.".as_ref(), false).await?;
    container.notice("export");
    Ok(archive(&call.service, files, found, true).await)
}

pub async fn changes(call: Call, container: Arc<Workload>) -> Result {
    let upper = call.service.writable_layer(&container).await;
    let Some((upper, image)) = upper.zip(container.definition().attempt_spec().image) else {
        return Ok(http::json(&json!([])));
    };
    let lower = call.service.images.describe(&image).await?.lower.clone();
    let changes = differences(upper, lower).await?.into_iter();
    let shown =
        changes.map(|(path, kind)| json!({"Path": path.to_string_lossy(), "Kind": kind as u8}));
    Ok(http::json(&shown.collect()))
}

pub async fn commit(call: Call) -> Result {
    let given = Fields::of("", call.fields().await?.to_object().into())?;
    let container = call.container(call.required("container")?).await?;
    let definition = container.definition();
    let mut config = translate::with_image(given, &Details::of(&definition).config)?;
    config.retain(|field, _| images::CONFIG_FIELDS.contains(&field.as_str()));
    let config = images::revision(&call, config)?;
    let service = &call.service;
    let source = &Container::Workload(container.clone());
    let commit = |draft: String| async move { service.commit(source, &draft).await };
    let name = images::new_name(&call)?;
    let id = service
        .images
        .commit_as(commit, name, config, definition.image)
        .await?;
    container.notice("commit");
    Ok(http::created(&json!({"Id": id})))
}
