//! Reads JSON that a user wrote, with errors that name the field.

use serde::de::DeserializeOwned;

use super::{Size, Spec, text};

/// Why a spec was refused, in one line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SpecError(pub String);

/// An error quotes what it was given, which may be most of a spec.
const MAX_FIELD_CHARS: usize = 100;
const MAX_REASON_CHARS: usize = 400;

/// What other launchers and sortie's own flags call the fields of a spec.
const SYNONYMS: [(&str, &[&str]); 13] = [
    ("command", &["args", "argv", "cmd"]),
    ("cwd", &["dir", "workdir", "working_dir"]),
    ("env", &["environment"]),
    ("id", &["name"]),
    ("limits", &["resources"]),
    ("limits.cpu_time", &["cpu_time"]),
    ("limits.cpus", &["cpu", "cpus"]),
    ("limits.disk", &["disk", "max_disk"]),
    ("limits.memory", &["mem", "memory"]),
    ("limits.output", &["max_output"]),
    ("limits.pids", &["pids", "pids_limit"]),
    ("limits.time", &["time", "timeout"]),
    ("mounts", &["volume", "volumes"]),
];

impl SpecError {
    /// Shortens the field and the reason apart, so that neither crowds out the other.
    pub(super) fn at(field: &str, reason: &str) -> Self {
        let reason = ends(reason, MAX_REASON_CHARS);
        let whole = match field {
            "" | "." | "?" => reason,
            _ => format!("{}: {reason}", ends(field, MAX_FIELD_CHARS)),
        };
        Self(text::printable(&whole).into())
    }
}

/// All of `text`, or `most` characters from its two ends.
fn ends(text: &str, most: usize) -> String {
    match text.chars().count().saturating_sub(most) {
        0 => text.to_owned(),
        excess => {
            let head = text.chars().take(most / 2).chain("...".chars());
            head.chain(text.chars().skip(most / 2 + excess)).collect()
        }
    }
}

/// Parses a spec, an update or another request.
pub fn from_json<T: DeserializeOwned>(json: &[u8]) -> Result<T, SpecError> {
    if json.len() > Spec::MAX_BYTES {
        let limit = Size(Spec::MAX_BYTES as u64);
        return Err(SpecError(format!("it is larger than the limit of {limit}")));
    }
    let json = text::decode(json)?;
    // Serde would fill a struct from a list, by position.
    if !json.trim_start().starts_with('{') {
        let example = r#"{"command": ["echo", "hello"]}"#;
        return Err(SpecError(format!(
            "expected a JSON object, as in {example}"
        )));
    }
    // Tracking the path costs an allocation for each field, so it is done only for an error.
    serde_json::from_str(&json).map_err(|plain| {
        let mut input = serde_json::Deserializer::from_str(&json);
        match serde_path_to_error::deserialize::<_, T>(&mut input) {
            Err(error) => explain(&error.path().to_string(), error.inner()),
            Ok(_) => explain("", &plain),
        }
    })
}

fn explain(field: &str, error: &serde_json::Error) -> SpecError {
    let text = error.to_string();
    let (reason, _) = text.rsplit_once(" at line ").unwrap_or((&text, ""));
    if !error.is_data() {
        let place = match (error.line(), error.column()) {
            (1, column) => format!("column {column}"),
            (line, column) => format!("line {line}, column {column}"),
        };
        return SpecError::at("", &format!("invalid JSON at {place}: {reason}"));
    }
    if matches!(field, "command" | "entrypoint") && reason.ends_with("expected a sequence") {
        let reason = r#"write a list of words, such as ["sh", "-c", "echo hello"]"#;
        return SpecError::at(field, reason);
    }
    SpecError::at(
        field,
        &suggest(reason).unwrap_or_else(|| in_json_words(reason)),
    )
}

/// Serde says what it expected by Rust's names.
fn in_json_words(reason: &str) -> String {
    let Some((found, expected)) = reason.rsplit_once(", expected ") else {
        return reason.into();
    };
    let expected = match expected {
        "a sequence" => "a list",
        "a boolean" => "true or false",
        "path string" => "a path",
        "i64" => "a whole number",
        "u16" => "a whole number from 0 to 65535",
        "u32" | "u64" => "a whole number, not negative",
        _ if expected == "a map" || expected.starts_with("struct ") => "an object",
        _ => expected,
    };
    let found = match found {
        "invalid type: sequence" => "invalid type: list",
        "invalid type: map" => "invalid type: object",
        _ => found,
    };
    format!("{found}, expected {expected}")
}

/// Rewrites serde's "unknown field `a`, expected one of `b`, `c`" to name the nearest, if one is near.
fn suggest(reason: &str) -> Option<String> {
    let rest = reason.strip_prefix("unknown field `")?;
    let (given, expected) = rest.rsplit_once("`, expected ")?;
    let known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
    let plain: String = given.chars().take(64).collect();
    let plain = plain.trim().to_lowercase().replace('-', "_");
    let synonyms = SYNONYMS
        .iter()
        .filter(|(_, names)| names.contains(&&*plain));
    let synonym = synonyms.map(|(field, _)| *field).find_map(|field| {
        let (outer, inner) = field.split_once('.').unwrap_or((field, field));
        let here = |name, shown| known.contains(&name).then_some(shown);
        here(outer, field).or(here(inner, inner))
    });
    Some(
        match synonym.or_else(|| text::nearest(&plain, known.iter().copied())) {
            Some(nearest) => format!("unknown field; did you mean {nearest}?"),
            None => format!("unknown field; the fields are {}", known.join(", ")),
        },
    )
}
