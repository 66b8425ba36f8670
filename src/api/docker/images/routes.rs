//! The routes that list, name and remove images.

use hyper::StatusCode;
use serde_json::{Value, json};

use super::{Image, familiar, new_name, reference, repository};
use crate::api::docker::{
    Docker, Error, Result,
    http::{self, Call},
    registry::SHORT_ID,
};

/// `*` and `?` stand for any characters, and for one, but a slash.
fn fits(pattern: &str, name: &str) -> bool {
    let expression = regex_lite::escape(familiar(pattern))
        .replace(r"\*", "[^/]*")
        .replace(r"\?", "[^/]");
    regex_lite::Regex::new(&format!("^{expression}$"))
        .is_ok_and(|it| it.is_match(name) || it.is_match(repository(name)))
}

pub async fn list(call: Call) -> Result {
    let (docker, filters) = (
        &call.docker,
        call.filters(&["before", "dangling", "label", "reference", "since", "until"])?,
    );
    let mut bounds = [None; 2];
    for (bound, name) in bounds.iter_mut().zip(["before", "since"]) {
        if let Some(image) = filters.values(name).first() {
            *bound = Some(docker.images.find(image).await?.created());
        }
    }
    let ([before, since], dangling, mut all) = (
        bounds,
        filters.switch("dangling")?,
        docker.images.all().await?,
    );
    all.retain_mut(|it| {
        let (created, is_dangling) = (it.created(), it.shown_names().next().is_none());
        it.names
            .retain(|own| filters.any("reference", |pattern| fits(pattern, familiar(&own.name))));
        !it.names.is_empty()
            && filters.prunes(&it.labels(), created)
            && dangling.is_none_or(|wanted| wanted == is_dangling)
            && before.is_none_or(|it| created < it)
            && since < Some(created)
    });
    Ok(http::json(
        &all.iter().map(|it| it.summary(docker)).collect(),
    ))
}

pub async fn inspect(call: Call, name: &str) -> Result {
    let image = call.docker.images.find(name).await?;
    let it = &image.description;
    Ok(http::json(&json!({
        "Id": it.id, "RepoTags": image.tags(), "RepoDigests": image.digests(), "Parent": it.parent.map(String::from).unwrap_or_default(),
        "Comment": "", "Author": "", "DockerVersion": "", "Created": http::time(Some(image.created())), "Config": it.config,
        "Architecture": "amd64", "Os": "linux", "Size": it.size_bytes, "VirtualSize": it.size_bytes,
        "GraphDriver": {"Name": "overlay2", "Data": {}}, "RootFS": {"Type": "layers", "Layers": it.layers},
        "Metadata": {"LastTagTime": http::time(image.shown_names().map(|it| it.added).max())},
    })))
}

pub async fn tag(call: Call, image: &str) -> Result {
    let (images, name) = (
        &call.docker.images,
        new_name(&call)?.ok_or_else(|| Error::invalid("the parameter repo is required"))?,
    );
    let id = images.describe(image)?.id;
    images.store.tag(image, &name).await?;
    call.docker.events.add(
        "image",
        "tag",
        id,
        vec![("name", familiar(&name.to_string()).into())],
    );
    http::status(StatusCode::CREATED)
}

/// Removes the name `only`, or else all. An image that a container uses stays, without a tag.
async fn untag(docker: &Docker, image: &Image, only: Option<&str>) -> Result<Vec<Value>> {
    let (id, mut report) = (image.description.id, Vec::new());
    let mut names = Vec::from_iter(
        image
            .shown_names()
            .map(|it| it.name.clone())
            .filter(|it| only.is_none_or(|only| only == it)),
    );
    for name in names.iter().map(|name| familiar(name)) {
        report.push(json!({"Untagged": name}));
        docker
            .events
            .add("image", "untag", id, vec![("name", name.into())]);
    }
    if names.len() == image.shown_names().count() && image.users(docker).is_empty() {
        names = image.names.iter().map(|it| it.name.clone()).collect();
        report.push(json!({"Deleted": id}));
        docker
            .events
            .add("image", "delete", id, vec![("name", id.to_string())]);
    }
    docker.images.forget(names).await.map(|()| report)
}

pub async fn remove(call: Call, given: &str) -> Result {
    let (docker, force) = (&call.docker, call.flag("force"));
    let alone = docker.images.in_use.write().await;
    let (image, name) = (
        docker.images.find(given).await?,
        reference(given, None)?.to_string(),
    );
    let (only, count) = (
        image
            .shown_names()
            .any(|it| it.name == name)
            .then_some(&*name),
        image.shown_names().count(),
    );
    let (short, users) = (image.description.id.short(), image.users(docker));
    let refuse = |remedy, reason: &str| {
        Err(Error::conflict(format_args!(
            "conflict: unable to delete {given} ({remedy}) - image {short} is {reason}"
        )))
    };
    let is_running = |id: &&crate::spec::Id| {
        docker
            .registry
            .lock()
            .find(id.as_str())
            .is_ok_and(|it| it.state.borrow().is_running())
    };
    match (users.iter().find(is_running), users.first()) {
        _ if only.is_some() && count > 1 => {}
        (Some(id), _) if only.is_none() => {
            return refuse(
                "cannot be forced",
                &format!("being used by running container {id:.SHORT_ID$}"),
            );
        }
        (_, Some(id)) if !force => {
            return refuse(
                "must be forced",
                &format!("being used by container {id:.SHORT_ID$}"),
            );
        }
        _ if count > 1 && !force => {
            return refuse("must be forced", "referenced in multiple repositories");
        }
        _ => {}
    }
    let report = untag(docker, &image, only).await?;
    drop(alone);
    docker.images.sweep().await?;
    Ok(http::json(&report.into()))
}

pub async fn prune(call: Call) -> Result {
    let (docker, filters) = (
        &call.docker,
        call.filters(&["dangling", "label", "label!", "until"])?,
    );
    let (only_dangling, mut report) = (filters.switch("dangling")?.unwrap_or(true), Vec::new());
    let alone = docker.images.in_use.write().await;
    for it in docker.images.all().await? {
        let is_unused =
            it.users(docker).is_empty() && it.names.iter().all(|name| name.containers == 0);
        if is_unused
            && filters.prunes(&it.labels(), it.created())
            && !(only_dangling && it.shown_names().next().is_some())
        {
            report.extend(untag(docker, &it, None).await?);
        }
    }
    drop(alone);
    let freed = docker.images.sweep().await?;
    Ok(http::json(
        &json!({"ImagesDeleted": report, "SpaceReclaimed": freed}),
    ))
}
