//! Reads JSON that a user wrote, with errors that name the field.

use serde::de::DeserializeOwned;

use super::{
    Size, Spec,
    diagnose::{Mismatch, Reader},
    spelling, text,
};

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
    from_json_within(json, Spec::MAX_BYTES)
}

pub fn from_json_within<T: DeserializeOwned>(json: &[u8], most: usize) -> Result<T, SpecError> {
    if json.len() > most {
        let limit = Size(most as u64);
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
    serde_json::from_str(&json).map_err(|error| explain::<T>(&json, &error))
}

impl Spec {
    /// The `id`, `parent` and `essential` of a line that is no valid spec, as far as they can be
    /// read. They still say which result is its own, and who waits for it.
    pub fn outline(json: &str) -> Self {
        fn field<T: DeserializeOwned>(fields: &serde_json::Value, name: &str) -> Option<T> {
            T::deserialize(&fields[name]).ok()
        }
        let fields = from_json(json.as_bytes()).unwrap_or_default();
        Self {
            id: field(&fields, "id"),
            parent: field(&fields, "parent"),
            essential: field(&fields, "essential").unwrap_or(false),
            ..Self::default()
        }
    }
}

/// Finding the field costs a second reading, so it is done only for an error.
fn explain<T: DeserializeOwned>(json: &str, error: &serde_json::Error) -> SpecError {
    let value = match serde_json::from_str(json) {
        Ok(value) => value,
        Err(error) => return located("invalid JSON", &error),
    };
    let Err(error) = serde_path_to_error::deserialize::<_, T>(Reader(&value)) else {
        // Such as a field that is given twice, of which `value` has the last.
        return located("a mistake", error);
    };
    let field = error.path().to_string();
    let reason = match error.into_inner() {
        Mismatch::UnknownField { given, known } => suggest(&given, known),
        Mismatch::NotAList { .. } if matches!(&*field, "command" | "entrypoint") => {
            r#"write a list of words, such as ["sh", "-c", "echo hello"]"#.into()
        }
        mismatch => mismatch.to_string(),
    };
    SpecError::at(&field, &reason)
}

/// Puts the place first, and leaves out the line where there is only one, as in a batch.
fn located(what: &str, error: &serde_json::Error) -> SpecError {
    let (text, line, column) = (error.to_string(), error.line(), error.column());
    let reason = text.trim_end_matches(&format!(" at line {line} column {column}"));
    let place = match line {
        1 => format!("column {column}"),
        _ => format!("line {line}, column {column}"),
    };
    SpecError::at("", &format!("{what} at {place}: {reason}"))
}

/// Names the field that was meant, or else all of them.
fn suggest(given: &str, known: &[&'static str]) -> String {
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
    match synonym.or_else(|| spelling::nearest(&plain, known.iter().copied())) {
        Some(nearest) => format!("unknown field; did you mean {nearest}?"),
        None => format!("unknown field; the fields are {}", known.join(", ")),
    }
}
