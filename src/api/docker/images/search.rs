//! The route of `docker search`.

use serde_json::json;

use super::login::login;
use crate::{
    api::docker::{
        Error, Result,
        http::{self, Call},
    },
    image::Search,
};

pub async fn search(call: Call) -> Result {
    let filters = call.filters(&["is-automated", "is-official", "stars"])?;
    let official = filters.switch("is-official")?;
    // No repository counts as automated any more.
    let wants_automated = filters.switch("is-automated")? == Some(true);
    let mut least_stars = 0;
    for text in filters.values("stars") {
        let invalid = |_| Error::invalid(format_args!("invalid filter 'stars={text}'"));
        least_stars = text.parse::<u64>().map_err(invalid)?.max(least_stars);
    }
    let limit = call.parsed("limit")?.filter(|limit| *limit != 0);
    let limit = limit.unwrap_or(Search::DEFAULT_LIMIT.into());
    let search = Search::new(call.required("term")?, limit)
        .map_err(|failure| Error::invalid(failure.message))?;

    let store = call.service.images.store().with_login(login(&call)?);
    let mut matches = store.search(search).await?;
    matches.retain(|found| {
        !wants_automated
            && found.star_count >= least_stars
            && official.is_none_or(|wanted| found.is_official == wanted)
    });
    let shown = matches.iter().map(|found| {
        let mut shown = json!(found);
        shown["is_automated"] = false.into();
        shown
    });
    Ok(http::json(&shown.collect()))
}
