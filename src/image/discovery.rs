//! Asks a registry what it has: the tags of a repository, and the repositories that match a search.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    Settings,
    challenge::MAX_REPLY,
    credentials::nullable,
    error::Result,
    manifest::MAX_DOCUMENT,
    reference::{DOCKER_HUB, Reference, split_registry},
    registry::Registry,
};
use crate::files::{
    error::{failure, printable},
    http::{Request, header},
    job::Job,
};

const MAX_TAGS: usize = 100_000;
/// Docker Hub answers a search on another host than a pull.
const HUB_INDEX: &str = "index.docker.io";

#[derive(Deserialize)]
struct TagList {
    #[serde(default, deserialize_with = "nullable")]
    tags: Vec<String>,
}

/// The repository of `name` with each of its tags, in alphabetical order.
pub fn tags(name: &Reference, settings: &Settings, job: &Job) -> Result<Vec<Reference>> {
    let registry = Registry::new(name, settings, job);
    let mut tags = BTreeSet::new();
    let mut next = Some("tags/list".to_owned());
    while let Some(path) = next {
        let (link, json) = registry.client.retry(|| {
            let response = registry.get(&path, &Request::default())?;
            let link = header(&response, "link").map(String::from);
            Ok((link, registry.client.read(response, MAX_DOCUMENT)?))
        })?;
        let known = tags.len();
        tags.extend(parse::<TagList>(&json)?.tags);
        if tags.len() > MAX_TAGS {
            return Err(failure(format!("it has over {MAX_TAGS} tags (name one)")).into());
        }
        // Pages that bring nothing new might never end.
        let link = link.filter(|_| tags.len() > known);
        next = (link.as_deref().and_then(query_of_next_page)).map(|it| format!("tags/list?{it}"));
    }
    tags.iter().map(|tag| Ok(name.with_tag(tag)?)).collect()
}

/// From a `Link` header, which has entries such as `<URL>; rel="next"`.
fn query_of_next_page(links: &str) -> Option<&str> {
    let entries = links.split('<').filter_map(|entry| entry.split_once('>'));
    let mut next = entries.filter(|(_, relation)| relation.contains("next"));
    let (url, _) = next.next()?;
    url.split_once('?').map(|(_, query)| query)
}

/// A question for the search that Docker Hub and some other registries have.
pub struct Search {
    /// It has no repository.
    registry: Reference,
    words: String,
    limit: u8,
}

/// A repository that a search has found, with the names of Docker's fields.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Match {
    pub name: String,
    #[serde(deserialize_with = "nullable")]
    pub description: String,
    pub star_count: u64,
    pub is_official: bool,
}

#[derive(Deserialize)]
struct Matches {
    #[serde(deserialize_with = "nullable")]
    results: Vec<Match>,
}

impl Search {
    pub const DEFAULT_LIMIT: u8 = 25;
    const MAX_LIMIT: u8 = 100;

    /// `term` is `[REGISTRY/]WORDS`, and `limit` the most matches to ask for.
    pub fn new(term: &str, limit: i64) -> crate::files::error::Result<Self> {
        let in_range = u8::try_from(limit).ok();
        let in_range = in_range.filter(|limit| (1..=Self::MAX_LIMIT).contains(limit));
        let limit = in_range.ok_or_else(|| {
            let most = Self::MAX_LIMIT;
            failure(format!("limit {limit} is outside the range of [1, {most}]"))
        })?;
        if term.contains("://") {
            return Err(failure("a search has no scheme (write [REGISTRY/]WORDS)"));
        }
        let (registry, words) = split_registry(term.trim());
        let registry = Reference::of_registry(registry)?;
        let without_library = words.strip_prefix("library/");
        let words = (without_library.filter(|_| registry.registry == DOCKER_HUB)).unwrap_or(words);
        Ok(Self {
            registry,
            words: words.into(),
            limit,
        })
    }

    pub(super) fn run(&self, settings: &Settings, job: &Job) -> Result<Vec<Match>> {
        let registry = Registry::new(&self.registry, settings, job);
        let (host, target) = self.place();
        let json = registry.client.retry(|| {
            let response = registry.get_from(host, &target)?;
            registry.client.read(response, MAX_REPLY)
        })?;
        Ok(parse::<Matches>(&json)?.results)
    }

    /// The host to ask, and the path with its query.
    fn place(&self) -> (&str, String) {
        let host = match self.registry.registry.as_str() {
            DOCKER_HUB => HUB_INDEX,
            other => other,
        };
        let query = form_urlencoded::Serializer::new(String::new())
            .append_pair("q", &self.words)
            .append_pair("n", &self.limit.to_string())
            .finish();
        (host, format!("/v1/search?{query}"))
    }
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|error| {
        let cause = printable(&error.to_string());
        failure(format!("the registry's answer is not valid: {cause}")).into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_goes_to_the_registry_that_its_term_names() {
        for (term, host, words) in [
            ("debian", HUB_INDEX, "debian"),
            ("library/debian", HUB_INDEX, "debian"),
            ("docker.io/team/app", HUB_INDEX, "team%2Fapp"),
            (
                "localhost/library/a&n=1",
                "localhost",
                "library%2Fa%26n%3D1",
            ),
        ] {
            let expected = (host, format!("/v1/search?q={words}&n=7"));
            assert_eq!(Search::new(term, 7).unwrap().place(), expected);
        }
    }

    #[test]
    fn the_next_page_is_found_among_other_links() {
        let links =
            r#"</v2/a/tags/list?last=1>; rel="prev", <https://b/c?last=x%2C&n=2>; rel=next"#;
        assert_eq!(query_of_next_page(links), Some("last=x%2C&n=2"));
        assert_eq!(query_of_next_page(r#"<a?next=1>; rel="prev""#), None);
    }
}
