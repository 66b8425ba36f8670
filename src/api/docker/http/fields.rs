//! Reads a JSON object field by field, as Go does. What is left over is ignored, as in Docker.

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::api::docker::{Error, Result};

pub type Object = Map<String, Value>;

/// A list of strings, for which Docker also takes one string.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a list of strings")]
pub enum Words {
    One(String),
    Many(Vec<String>),
}

impl From<Words> for Vec<String> {
    fn from(words: Words) -> Self {
        match words {
            Words::One(word) => vec![word],
            Words::Many(words) => words,
        }
    }
}

#[derive(Clone, Default)]
pub struct Fields {
    /// Ends with a dot, unless it is empty.
    path: String,
    unread: Object,
}

/// As Go's zero values are, which clients send for all that is unset.
fn is_default(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(on) => !on,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_default),
    }
}

impl Fields {
    pub fn of(name: &str, value: Value) -> Result<Self> {
        let path = if name.is_empty() {
            String::new()
        } else {
            format!("{name}.")
        };
        match value {
            Value::Null => Ok(Self {
                path,
                unread: Object::new(),
            }),
            Value::Object(unread) => Ok(Self { path, unread }),
            _ => Err(Error::invalid(format_args!(
                "{} must be a JSON object",
                if name.is_empty() { "the body" } else { name }
            ))),
        }
    }

    /// Those that have not been read, without nulls.
    pub fn to_object(&self) -> Object {
        self.unread
            .iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect()
    }

    pub fn name(&self, field: &str) -> String {
        format!("{}{field}", self.path)
    }

    /// As in Go, the case of a name does not matter.
    fn remove(&mut self, field: &str) -> Value {
        let spelled_otherwise = |all: &mut Object| {
            let key = all
                .keys()
                .find(|key| key.eq_ignore_ascii_case(field))?
                .clone();
            all.remove(&key)
        };
        self.unread
            .remove(field)
            .or_else(|| spelled_otherwise(&mut self.unread))
            .unwrap_or_default()
    }

    fn read<T: DeserializeOwned>(&self, field: &str, value: Value) -> Result<T> {
        serde_json::from_value(value)
            .map_err(|error| Error::invalid(format_args!("invalid {}: {error}", self.name(field))))
    }

    /// The default if it is missing or null.
    pub fn take<T: DeserializeOwned + Default>(&mut self, field: &str) -> Result<T> {
        let value = self.remove(field);
        self.read::<Option<T>>(field, value)
            .map(Option::unwrap_or_default)
    }

    /// `None` if it is zero or empty.
    pub fn given<T: DeserializeOwned>(&mut self, field: &str) -> Result<Option<T>> {
        let value = self.remove(field);
        (!is_default(&value))
            .then(|| self.read(field, value))
            .transpose()
    }

    pub fn nested(&mut self, field: &str) -> Result<Self> {
        Self::of(&self.name(field), self.remove(field))
    }

    pub fn list(&mut self, field: &str) -> Result<Vec<Self>> {
        let items: Vec<Value> = self.take(field)?;
        items
            .into_iter()
            .map(|item| Self::of(&self.name(field), item))
            .collect()
    }

    /// For a text field with values that all mean what sortie does anyway.
    pub fn allow(&mut self, field: &str, values: &[&str]) -> Result<()> {
        match self.given::<String>(field)? {
            Some(value) if !values.contains(&&*value) => Err(self.refuse(field, &value)),
            _ => Ok(()),
        }
    }

    /// For fields that ask nothing of the server.
    pub fn pass(&mut self, fields: &[&str]) {
        fields.iter().for_each(|field| drop(self.remove(field)));
    }

    pub fn refuse(&self, field: &str, value: &str) -> Error {
        Error::unsupported(format_args!("{} {value:.200?}", self.name(field)))
    }

    /// For fields that Docker honours and sortie cannot.
    pub fn forbid(&mut self, fields: &[&str]) -> Result<()> {
        match fields.iter().find(|field| !is_default(&self.remove(field))) {
            Some(field) => Err(Error::unsupported(self.name(field))),
            None => Ok(()),
        }
    }

    /// The names of those that are set and have not been read.
    pub fn left_over(&self) -> impl Iterator<Item = String> {
        let set = self.unread.iter().filter(|(_, value)| !is_default(value));
        set.map(|(field, _)| self.name(field))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_forbidden_field_is_refused_by_name_unless_it_holds_its_default() {
        let read = |extra: Value| {
            let mut fields = Fields::of("HostConfig", json!({"memory": 7, "New": extra}))?;
            assert_eq!(fields.take::<u64>("Memory")?, 7);
            fields.forbid(&["New"])
        };
        for default in [
            json!(null),
            json!(0),
            json!(""),
            json!([]),
            json!({"A": false}),
        ] {
            read(default).unwrap();
        }
        for set in [json!(1), json!("a"), json!([0]), json!({"A": true})] {
            assert!(read(set).unwrap_err().message.contains("HostConfig.New"));
        }
    }
}
