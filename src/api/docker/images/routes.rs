//! The routes that list, name and remove images.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
};

use hyper::StatusCode;
use serde_json::{Value, json};

use super::{announce, familiar, new_name, reference, repository, view};
use crate::{
    api::docker::{
        Error, Result,
        http::{self, Call},
    },
    image::{Entry, Name},
    service::Service,
    spec::{Digest, Id},
};

/// `*` stands for any characters and `?` for one, but neither for a slash.
fn fits(pattern: &str, name: &str) -> bool {
    let expression = regex_lite::escape(familiar(pattern))
        .replace(r"\*", "[^/]*")
        .replace(r"\?", "[^/]");
    regex_lite::Regex::new(&format!("^{expression}$"))
        .is_ok_and(|whole| whole.is_match(name) || whole.is_match(repository(name)))
}

/// A container and its running attempt both hold a lease, and count once.
fn containers_of(service: &Service, holders: &BTreeSet<Id>) -> BTreeSet<Id> {
    let container = |holder| service.workloads.container_of(holder);
    holders.iter().map(container).collect()
}

/// Every image with the number of its containers, the newest first.
async fn all(service: &Service) -> Result<Vec<(Entry, usize)>> {
    let catalog = service.images.catalog().await?.into_iter();
    let counted = catalog.map(|(image, holders)| (image, containers_of(service, &holders).len()));
    let mut all = Vec::from_iter(counted);
    all.sort_by_key(|(image, _)| Reverse(view::created(image)));
    Ok(all)
}

/// For `system df`: the size of all layers, each counted once, and the summary of each image.
pub async fn summaries(service: &Service) -> Result<(u64, Vec<Value>)> {
    let all = all(service).await?;
    let mut images_of = HashMap::<Digest, usize>::new();
    for layer in all.iter().flat_map(|(image, _)| &image.description.layers) {
        *images_of.entry(*layer).or_default() += 1;
    }
    let layers = images_of.keys().copied().collect();
    let sizes = service.images.layer_sizes(layers).await?;
    let summaries = all.iter().map(|(image, users)| {
        let layers = image.description.layers.iter();
        let shared = layers.filter(|layer| images_of[layer] > 1);
        let mut summary = view::summary(image, *users);
        summary["SharedSize"] = shared.map(|layer| sizes[layer]).sum::<u64>().into();
        summary
    });
    Ok((sizes.values().sum(), summaries.collect()))
}

pub async fn list(call: Call) -> Result {
    let filters = call.filters(&["before", "dangling", "label", "reference", "since", "until"])?;
    let mut bounds = [None; 2];
    for (bound, name) in bounds.iter_mut().zip(["before", "since"]) {
        if let Some(image) = filters.values(name).first() {
            *bound = Some(view::created(&call.service.images.entry(image).await?));
        }
    }
    let [before, since] = bounds;
    let dangling = filters.switch("dangling")?;
    let mut listed = Vec::new();
    for (mut image, containers) in all(&call.service).await? {
        let created = view::created(&image);
        let is_dangling = image.names.is_empty();
        let is_wanted =
            |name: &Name| filters.any("reference", |pattern| fits(pattern, familiar(&name.name)));
        image.names.retain(is_wanted);
        if (filters.values("reference").is_empty() || !image.names.is_empty())
            && filters.prunes(&view::labels(&image), created)
            && dangling.is_none_or(|wanted| wanted == is_dangling)
            && before.is_none_or(|before| created < before)
            && since < Some(created)
        {
            listed.push(view::summary(&image, containers));
        }
    }
    Ok(http::json(&listed.into()))
}

pub async fn inspect(call: Call, name: &str) -> Result {
    let image = call.service.images.entry(name).await?;
    Ok(http::json(&view::details(&image)))
}

pub async fn history(call: Call, name: &str) -> Result {
    let image = call.service.images.entry(name).await?;
    let changes = call
        .service
        .images
        .history(&image.description.id.to_string())
        .await?;
    Ok(http::json(&view::history(&image, changes)))
}

pub async fn tag(call: Call, image: &str) -> Result {
    let name = new_name(&call)?.ok_or_else(|| Error::invalid("the parameter repo is required"))?;
    let id = call.service.images.store().tag(image, &name).await?;
    announce(&call.service, "tag", id, familiar(&name.to_string()));
    http::status(StatusCode::CREATED)
}

/// Removes `names` of an image, and gives Docker's report. With `delete` the image goes too.
async fn untag(
    service: &Service,
    image: &Entry,
    names: &[Name],
    delete: bool,
) -> Result<Vec<Value>> {
    let id = image.description.id;
    match delete {
        true => service.images.discard(id).await?,
        false => service.images.untag(image, names.to_vec()).await?,
    }
    let mut report = Vec::new();
    for name in names.iter().map(|name| familiar(&name.name)) {
        report.push(json!({"Untagged": name}));
        announce(service, "untag", id, name);
    }
    if delete {
        report.push(json!({"Deleted": id}));
        announce(service, "delete", id, id);
    }
    Ok(report)
}

pub async fn remove(call: Call, given: &str) -> Result {
    let service = &call.service;
    let image = service.images.entry(given).await?;
    let id = image.description.id;
    let full_name = reference(given, None)?.to_string();
    let named = image.names.iter().find(|name| name.name == full_name);
    let has_several_names = image.names.len() > 1;
    if let Some(name) = named.filter(|_| has_several_names) {
        let report = untag(service, &image, std::slice::from_ref(name), false).await?;
        return Ok(http::json(&report.into()));
    }

    let users = containers_of(service, &service.images.holders(id).await?);
    // A holder that does not last across starts has its lease only while it is live.
    let is_running = |user: &&Id| {
        let workload = service.workloads.get(user);
        workload.is_none_or(|workload| workload.state().is_running())
    };
    let force = call.flag("force");
    let obstacle = match (users.iter().find(is_running), users.first()) {
        (Some(user), _) if named.is_none() => Some((
            "cannot be forced",
            format!("being used by running container {:.12}", user.as_str()),
        )),
        (_, Some(user)) if !force => Some((
            "must be forced",
            format!("being used by container {:.12}", user.as_str()),
        )),
        _ if has_several_names && !force => Some((
            "must be forced",
            "referenced in multiple repositories".into(),
        )),
        _ => None,
    };
    if let Some((remedy, reason)) = obstacle {
        let short = id.short();
        return Err(Error::conflict(format_args!(
            "conflict: unable to delete {given} ({remedy}) - image {short} is {reason}"
        )));
    }
    let report = untag(service, &image, &image.names, users.is_empty()).await?;
    service.images.prune_later();
    Ok(http::json(&report.into()))
}

pub async fn prune(call: Call) -> Result {
    let filters = call.filters(&["dangling", "label", "label!", "until"])?;
    let only_dangling = filters.switch("dangling")?.unwrap_or(true);
    let mut report = Vec::new();
    for (image, containers) in all(&call.service).await? {
        if containers == 0
            && (image.names.is_empty() || !only_dangling)
            && filters.prunes(&view::labels(&image), view::created(&image))
        {
            report.extend(untag(&call.service, &image, &image.names, true).await?);
        }
    }
    let freed = call.service.images.prune().await?;
    Ok(http::json(
        &json!({"ImagesDeleted": report, "SpaceReclaimed": freed}),
    ))
}
