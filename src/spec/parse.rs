//! Reads JSON that a user wrote, with errors that name the field.

use serde::de::DeserializeOwned;

/// Why a spec was refused, in one line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SpecError(pub String);

/// Parses a spec, an update or another request.
pub fn from_json<T: DeserializeOwned>(json: &[u8]) -> Result<T, SpecError> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    let mut input = serde_json::Deserializer::from_slice(json);
    let value = serde_path_to_error::deserialize(&mut input)
        .map_err(|error| SpecError(format!("{}: {}", error.path(), error.inner())))?;
    input.end().map_err(|error| SpecError(error.to_string()))?;
    Ok(value)
}
