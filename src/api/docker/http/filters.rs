//! The `filters` parameter of lists, prunes and events.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::{
    api::docker::{Error, Result},
    spec::Timestamp,
};

#[derive(Deserialize)]
#[serde(untagged, expecting = "a list of strings")]
enum Values {
    List(Vec<String>),
    Set(BTreeMap<String, bool>),
}

pub struct Filters {
    values: BTreeMap<String, Vec<String>>,
    until: Option<Timestamp>,
}

impl Filters {
    pub fn parse(json: &str, known: &[&str]) -> Result<Self> {
        let given: Option<BTreeMap<String, Values>> = serde_json::from_str(json)
            .map_err(|error| Error::invalid(format_args!("invalid filter: {error}")))?;
        let mut values = BTreeMap::new();
        for (name, given) in given.into_iter().flatten() {
            if !known.contains(&&*name) {
                return Err(Error::invalid(format_args!(
                    "invalid filter '{name}' (there are: {})",
                    known.join(", ")
                )));
            }
            values.insert(
                name,
                match given {
                    Values::List(list) => list,
                    Values::Set(set) => set
                        .into_iter()
                        .filter_map(|(value, on)| on.then_some(value))
                        .collect(),
                },
            );
        }
        let until = values
            .get("until")
            .and_then(|it: &Vec<String>| it.first())
            .map(|it| super::moment(it))
            .transpose()?;
        Ok(Self { values, until })
    }

    pub fn values(&self, name: &str) -> &[String] {
        self.values.get(name).map_or(&[], Vec::as_slice)
    }

    /// Whether the filter is unset, or one of its values `fits`.
    pub fn any(&self, name: &str, fits: impl Fn(&str) -> bool) -> bool {
        self.values(name).is_empty() || self.values(name).iter().any(|value| fits(value))
    }

    pub fn is(&self, name: &str, actual: &str) -> bool {
        self.any(name, |wanted| wanted == actual)
    }

    pub fn switch(&self, name: &str) -> Result<Option<bool>> {
        match self
            .values(name)
            .first()
            .map(|it| it.to_ascii_lowercase())
            .as_deref()
        {
            None => Ok(None),
            Some("true" | "1") => Ok(Some(true)),
            Some("false" | "0") => Ok(Some(false)),
            Some(other) => Err(Error::invalid(format_args!(
                "invalid filter '{name}={other}'"
            ))),
        }
    }

    /// A test for a filter whose values are regular expressions.
    pub fn pattern(&self, name: &str) -> Result<impl Fn(&str) -> bool + use<>> {
        let compile = |text: &String| {
            regex_lite::Regex::new(text).map_err(|error| {
                Error::invalid(format_args!("invalid filter '{name}={text}': {error}"))
            })
        };
        let patterns = self
            .values(name)
            .iter()
            .map(compile)
            .collect::<Result<Vec<_>>>()?;
        Ok(move |text: &str| patterns.is_empty() || patterns.iter().any(|it| it.is_match(text)))
    }

    /// `label` and `label!`.
    pub fn labels(&self, labels: &BTreeMap<String, String>) -> bool {
        let has = |wanted: &String| match wanted.split_once('=') {
            Some((key, value)) => labels.get(key).is_some_and(|it| it == value),
            None => labels.contains_key(wanted),
        };
        self.values("label").iter().all(has) && !self.values("label!").iter().any(has)
    }

    /// Those and `until`.
    pub fn prunes(&self, labels: &BTreeMap<String, String>, created: Timestamp) -> bool {
        self.labels(labels) && self.until.is_none_or(|until| created < until)
    }
}
