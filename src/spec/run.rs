//! A run: containers that are launched together, answered for in one call, and never recorded.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::{Size, Spec, SpecError, parse::from_json_within};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Run {
    pub containers: BTreeMap<String, Spec>,
    #[serde(default, deserialize_with = "super::request::null_as_unset")]
    pub pipes: Vec<Pipe>,
}

/// Joins one container's stdout to another's stdin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pipe {
    pub from: String,
    pub to: String,
}

impl Run {
    /// Of a request's JSON. Apart from inline files and stdin, each spec has the usual limit.
    pub const MAX_BYTES: usize = 128 << 20;
    /// Of one container's stdout and stderr together.
    pub const MAX_OUTPUT: Size = Size(128 << 20);
    /// Of the files that are collected inline from one container.
    pub const MAX_INLINE: Size = Size(128 << 20);
    pub const MAX_CONTAINERS: usize = 16;
    /// The name of the container of a request that is only a spec. No request can give it.
    pub const LONE: &str = "";

    /// Reads either form of a request, and checks it.
    pub fn from_json(json: &[u8]) -> Result<Self, SpecError> {
        #[derive(Deserialize)]
        struct Shape {
            containers: Option<IgnoredAny>,
            pipes: Option<IgnoredAny>,
        }
        // The usual request is read once. A group fails here at its first field.
        let lone = serde_json::from_slice(json)
            .ok()
            .filter(|_| json.trim_ascii_start().starts_with(b"{"));
        let lone = match lone {
            Some(spec) => spec,
            None => match from_json_within(json, Self::MAX_BYTES)? {
                Shape {
                    containers: None,
                    pipes: None,
                } => from_json_within(json, Self::MAX_BYTES)?,
                _ => {
                    let group: Self = from_json_within(json, Self::MAX_BYTES)?;
                    return group.validate().map(|()| group);
                }
            },
        };
        Spec::validate_for_run(&lone)?;
        Ok(Self {
            containers: [(Self::LONE.into(), lone)].into(),
            pipes: Vec::new(),
        })
    }

    pub fn is_lone(&self) -> bool {
        self.containers.contains_key(Self::LONE)
    }
}
