//! A run: containers that are launched together, answered for in one call, and never recorded.

use std::{collections::BTreeMap, fmt};

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{Error as _, IgnoredAny, MapAccess, Visitor},
};

use super::{Size, Spec, SpecError, parse::from_json_within};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Run {
    #[serde(deserialize_with = "distinct")]
    pub containers: BTreeMap<String, Spec>,
    #[serde(default, deserialize_with = "super::request::null_as_unset")]
    pub pipes: Vec<Pipe>,
}

/// A plain map would keep the last of two with one name, and never run the first.
fn distinct<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<String, Spec>, D::Error> {
    struct Containers;

    impl<'de> Visitor<'de> for Containers {
        type Value = BTreeMap<String, Spec>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a map")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
            let mut all = BTreeMap::new();
            while let Some((name, spec)) = entries.next_entry::<String, _>()? {
                if all.contains_key(&name) {
                    return Err(A::Error::custom(format!(
                        "containers: {name:.128?} is given twice"
                    )));
                }
                all.insert(name, spec);
            }
            Ok(all)
        }
    }
    input.deserialize_map(Containers)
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn pipes_are_accepted_exactly_if_each_joins_two_free_ends() {
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
        let spec = json!({"command": ["true"]});
        for _ in 0..1000 {
            let count = random.usize(..4);
            let mut name = || random.choice(["a", "b", "c", "nowhere"]).unwrap();
            let pipes = Vec::from_iter((0..count).map(|_| (name(), name())));
            let is_sound = pipes.iter().enumerate().all(|(index, &(from, to))| {
                let is_free = pipes[..index].iter().all(|it| it.0 != from && it.1 != to);
                is_free && from != to && ![from, to].contains(&"nowhere")
            });
            let pipes = Vec::from_iter(
                pipes
                    .iter()
                    .map(|(from, to)| json!({"from": from, "to": to})),
            );
            let request = json!({"containers": {"a": spec, "b": spec, "c": spec}, "pipes": pipes});
            match Run::from_json(request.to_string().as_bytes()) {
                Ok(run) => {
                    assert!(is_sound && json!(run) == request, "{request}");
                    accepted += 1;
                }
                Err(error) => assert!(!is_sound && error.0.starts_with("pipes."), "{error}"),
            }
        }
        assert!(accepted > 100);
    }

    #[test]
    fn a_name_that_is_given_twice_is_refused() {
        let twice = br#"{"containers": {"a": {"command": ["x"]}, "a": {"command": ["y"]}}}"#;
        let error = Run::from_json(twice).unwrap_err();
        assert!(
            error.0.contains(r#"containers: "a" is given twice"#),
            "{error}"
        );
    }
}
