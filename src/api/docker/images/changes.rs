//! The Dockerfile instructions that a commit or an import applies to an image's configuration.

use serde_json::{Value, json};

use crate::api::docker::{Error, Result, http::Object};

/// What an image keeps of a container's configuration.
pub const CONFIG_FIELDS: [&str; 11] = [
    "Cmd",
    "Entrypoint",
    "Env",
    "ExposedPorts",
    "Healthcheck",
    "Labels",
    "Shell",
    "StopSignal",
    "User",
    "Volumes",
    "WorkingDir",
];

/// `NAME=VALUE ...`, or one name and the rest of the line.
fn pairs(text: &str) -> Option<Vec<(String, String)>> {
    match text.split_once(char::is_whitespace) {
        Some((name, value)) if !name.contains('=') => {
            Some(vec![(name.into(), value.trim().into())])
        }
        _ => shlex::split(text)?
            .iter()
            .map(|word| {
                word.split_once('=')
                    .map(|(name, value)| (name.into(), value.into()))
            })
            .collect(),
    }
}

fn add(config: &mut Object, field: &str, entries: impl Iterator<Item = (String, Value)>) {
    let mut all = config
        .get(field)
        .and_then(Value::as_object)
        .cloned()
        .unwrap_or_default();
    all.extend(entries);
    config.insert(field.into(), all.into());
}

fn apply(config: &mut Object, line: &str) -> Option<()> {
    let (instruction, text) = line
        .split_once(char::is_whitespace)
        .map(|(word, rest)| (word.to_ascii_uppercase(), rest.trim()))?;
    let listed = serde_json::from_str::<Vec<String>>(text).ok();
    let mut set = |field: &str, value: Value| drop(config.insert(field.into(), value));
    let command = || {
        listed
            .clone()
            .map_or_else(|| json!(["/bin/sh", "-c", text]), Value::from)
    };
    match &*instruction {
        "CMD" => set("Cmd", command()),
        "ENTRYPOINT" => set("Entrypoint", command()),
        "USER" => set("User", text.into()),
        "WORKDIR" => set("WorkingDir", text.into()),
        "STOPSIGNAL" => set("StopSignal", text.into()),
        "LABEL" => add(
            config,
            "Labels",
            pairs(text)?
                .into_iter()
                .map(|(name, value)| (name, value.into())),
        ),
        "VOLUME" => add(
            config,
            "Volumes",
            listed
                .or_else(|| shlex::split(text))?
                .into_iter()
                .map(|path| (path, json!({}))),
        ),
        "EXPOSE" => add(
            config,
            "ExposedPorts",
            text.split_whitespace().map(|port| {
                (
                    if port.contains('/') {
                        port.into()
                    } else {
                        format!("{port}/tcp")
                    },
                    json!({}),
                )
            }),
        ),
        "ENV" => {
            let mut env: Vec<String> = config
                .get("Env")
                .and_then(|env| serde_json::from_value(env.clone()).ok())
                .unwrap_or_default();
            for (name, value) in pairs(text)? {
                env.retain(|pair| pair.split('=').next() != Some(&name));
                env.push(format!("{name}={value}"));
            }
            config.insert("Env".into(), env.into());
        }
        _ => return None,
    }
    Some(())
}

pub fn apply_changes(config: &mut Object, changes: &[&str]) -> Result<()> {
    let mut lines = changes
        .iter()
        .flat_map(|text| text.lines())
        .map(str::trim)
        .filter(|line| !line.is_empty());
    let known = "CMD, ENTRYPOINT, ENV, EXPOSE, LABEL, STOPSIGNAL, USER, VOLUME or WORKDIR";
    lines.try_for_each(|line| {
        apply(config, line).ok_or_else(|| {
            Error::invalid(format_args!(
                "{line:?} is not a valid change command: use {known}"
            ))
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_instruction_changes_its_own_field() {
        let mut config = Object::from_iter([("Env".into(), json!(["A=1", "B=2"]))]);
        apply_changes(
            &mut config,
            &[
                "env A='x y' C=3\nCMD [\"a\"]",
                "ENTRYPOINT b c",
                "EXPOSE 80 53/udp",
                "LABEL k v w",
            ],
        )
        .unwrap();
        let expected = json!({
            "Env": ["B=2", "A=x y", "C=3"], "Cmd": ["a"], "Entrypoint": ["/bin/sh", "-c", "b c"],
            "ExposedPorts": {"80/tcp": {}, "53/udp": {}}, "Labels": {"k": "v w"},
        });
        assert_eq!(Value::from(config.clone()), expected);
        assert!(
            apply_changes(&mut config, &["RUN true"])
                .unwrap_err()
                .message
                .contains("RUN true")
        );
    }
}
