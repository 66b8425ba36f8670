//! Resource limits of a process, each in the unit of its resource.

use std::{
    collections::{BTreeMap, btree_map},
    marker::PhantomData,
    ops::Deref,
};

use serde::{Deserialize, Deserializer, Serialize, de::Error};

use super::{Size, Span, ValueError, text_form::TextVisitor};

/// A resource limit, where -1 is none.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Ulimit {
    pub soft: i64,
    pub hard: i64,
}

impl Ulimit {
    /// In the order of their `RLIMIT_*` numbers.
    pub const NAMES: [&str; 16] = [
        "cpu",
        "fsize",
        "data",
        "stack",
        "core",
        "rss",
        "nproc",
        "nofile",
        "memlock",
        "as",
        "locks",
        "sigpending",
        "msgqueue",
        "nice",
        "rtprio",
        "rttime",
    ];

    /// A size may have a unit, and so may the seconds of `cpu`. A count may not, since `1m` would
    /// be a guess.
    pub fn parse(name: &str, soft: &str, hard: &str) -> Result<Self, ValueError> {
        let amount = |text: &str| match (name, text.trim()) {
            (_, "unlimited" | "-1") => Ok(-1),
            ("as" | "core" | "data" | "fsize" | "memlock" | "msgqueue" | "rss" | "stack", size) => {
                size.parse().map(|Size(bytes)| bytes as i64)
            }
            (_, number) => number.parse().or_else(|_| match number.parse() {
                Ok(Span(time)) if name == "cpu" && time.subsec_nanos() == 0 => {
                    Ok(time.as_secs() as i64)
                }
                _ => Err(ValueError::Ulimit(number.into())),
            }),
        };
        Ok(Self {
            soft: amount(soft)?,
            hard: amount(hard)?,
        })
    }
}

/// By name, which says how the amounts are read.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Ulimits(BTreeMap<String, Ulimit>);

/// A number or a string, as text.
struct Amount(String);

impl<'de> Deserialize<'de> for Amount {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let visitor = TextVisitor("a number, or a size such as \"256m\"", PhantomData);
        input.deserialize_any(visitor).map(Self)
    }
}

/// A [`Ulimit`] in JSON.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    soft: Amount,
    hard: Amount,
}

impl<'de> Deserialize<'de> for Ulimits {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let read = |(name, Written { soft, hard }): (String, Written)| {
            let limit = Ulimit::parse(&name, &soft.0, &hard.0);
            let limit = limit.map_err(|error| D::Error::custom(format_args!("{name}: {error}")))?;
            Ok((name, limit))
        };
        BTreeMap::deserialize(input)?
            .into_iter()
            .map(read)
            .collect()
    }
}

impl FromIterator<(String, Ulimit)> for Ulimits {
    fn from_iter<I: IntoIterator<Item = (String, Ulimit)>>(limits: I) -> Self {
        Self(limits.into_iter().collect())
    }
}

impl Deref for Ulimits {
    type Target = BTreeMap<String, Ulimit>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<'a> IntoIterator for &'a Ulimits {
    type Item = (&'a String, &'a Ulimit);
    type IntoIter = btree_map::Iter<'a, String, Ulimit>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}
