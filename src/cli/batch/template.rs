//! How a line becomes a spec: over the defaults that the flags give, or into their `{}`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value};

use crate::{
    cli::{Result, flags::here},
    spec::{Spec, SpecError, from_json},
};

/// A line that names one of these replaces the default of all.
const ROOTS: [&str; 3] = ["image", "rootfs", "bundle"];
/// A line adds to these by key. Any other field it replaces.
const MAPS: [&str; 5] = ["env", "labels", "limits", "network_args", "ulimits"];

type Fill = fn(&str, u64) -> String;

/// As in GNU parallel. Each is given the line and its number.
const PLACEHOLDERS: [(&str, Fill); 6] = [
    ("{}", |line, _| line.into()),
    ("{.}", |line, _| without_extension(line).into()),
    ("{/}", |line, _| file_name(line).into()),
    ("{/.}", |line, _| without_extension(file_name(line)).into()),
    ("{//}", |line, _| match line.rsplit_once('/') {
        Some(("", _)) => "/".into(),
        Some((directory, _)) => directory.into(),
        None => ".".into(),
    }),
    ("{#}", |_, number| number.to_string()),
];

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn without_extension(path: &str) -> &str {
    let extension = Path::new(file_name(path)).extension();
    &path[..path.len() - extension.map_or(0, |extension| extension.len() + 1)]
}

pub struct Template {
    /// The fields that the flags set.
    defaults: Map<String, Value>,
    /// Of a sweep: the variables from a file or from the caller, in which braces are only text.
    literal: BTreeMap<String, String>,
    /// What relative paths start from.
    base: PathBuf,
}

impl Template {
    /// Refuses flags that would make every line invalid. `typed` names the variables that may have placeholders.
    pub fn new(mut flags: Spec, typed: &[String]) -> Result<Self> {
        if flags.id.is_some() {
            return Err("--id would give all lines one id: put an id into each line".into());
        }
        let is_sweep = !flags.command.is_empty();
        let literal = flags
            .env
            .extract_if(.., |name, _| is_sweep && !typed.contains(name))
            .collect();
        let mut defaults = fields(&flags)?;
        let mut has_placeholder = false;
        each_text(defaults.values_mut(), &mut |text| {
            has_placeholder |= PLACEHOLDERS.iter().any(|(name, _)| text.contains(name));
        });
        if is_sweep && !has_placeholder {
            flags.command.push("{}".into());
            defaults = fields(&flags)?;
        }
        flags.require_no_policy()?;
        let base = here();
        if !is_sweep {
            flags.limits.make_absolute(&base);
            flags.limits.validate()?;
        } else if !has_placeholder || flags.cwd.as_ref().is_none_or(|cwd| cwd.is_absolute()) {
            flags.make_absolute(&base);
            flags.validate()?;
        }
        Ok(Self {
            defaults,
            literal,
            base,
        })
    }

    /// Whether the lines are plain text for a command, and not specs.
    pub fn is_sweep(&self) -> bool {
        self.defaults.contains_key("command")
    }

    pub fn spec(&self, line: &str, number: u64) -> std::result::Result<Spec, SpecError> {
        let mut spec = match self.is_sweep() {
            true => self.filled(line, number)?,
            false => self.under(line)?,
        };
        spec.make_absolute(&self.base);
        spec.require_no_policy()?;
        spec.validate().map(|()| spec)
    }

    fn filled(&self, line: &str, number: u64) -> std::result::Result<Spec, SpecError> {
        let mut fields = self.defaults.clone();
        each_text(fields.values_mut(), &mut |text| {
            *text = fill(text, line, number)
        });
        let mut spec = parse(fields)?;
        spec.env.extend(self.literal.clone());
        Ok(spec)
    }

    fn under(&self, line: &str) -> std::result::Result<Spec, SpecError> {
        if line.starts_with('[') || line == "{" {
            let reason =
                "a batch has one whole JSON object on each line; jq -c '.[]' makes that of a list";
            return Err(SpecError(reason.into()));
        }
        let alone: Spec = from_json(line.as_bytes())?;
        if self.defaults.is_empty() {
            return Ok(alone);
        }
        let mut fields = self.defaults.clone();
        let mut own = from_json::<Map<_, _>>(line.as_bytes())?;
        own.retain(|_, value| !value.is_null());
        if ROOTS.iter().any(|root| own.contains_key(*root)) {
            fields.retain(|name, _| !ROOTS.contains(&name.as_str()));
        }
        if alone.parent.is_some() {
            // A child has its parent's.
            fields
                .retain(|name, _| !["network", "network_args", "publish"].contains(&name.as_str()));
        }
        for (name, value) in own {
            match (fields.get_mut(&name), value) {
                (Some(Value::Object(all)), Value::Object(more))
                    if MAPS.contains(&name.as_str()) =>
                {
                    all.extend(more.into_iter().filter(|(_, value)| !value.is_null()));
                }
                (_, value) => drop(fields.insert(name, value)),
            }
        }
        parse(fields)
    }
}

fn fields(spec: &Spec) -> Result<Map<String, Value>> {
    match serde_json::to_value(spec) {
        Ok(Value::Object(fields)) => Ok(fields),
        _ => Err("a path in the flags is not UTF-8".into()),
    }
}

/// By way of its text, to which the limit on a spec's size applies.
fn parse(fields: Map<String, Value>) -> std::result::Result<Spec, SpecError> {
    from_json(Value::Object(fields).to_string().as_bytes())
}

fn each_text<'a>(values: impl Iterator<Item = &'a mut Value>, visit: &mut dyn FnMut(&mut String)) {
    for value in values {
        match value {
            Value::String(text) => visit(text),
            Value::Array(items) => each_text(items.iter_mut(), visit),
            Value::Object(fields) => each_text(fields.values_mut(), visit),
            _ => {}
        }
    }
}

/// In one pass, so that braces in the line stay as they are.
fn fill(mut text: &str, line: &str, number: u64) -> String {
    let mut filled = String::new();
    while let Some(next) = text.chars().next() {
        let found = PLACEHOLDERS.iter().find(|(name, _)| text.starts_with(name));
        match found {
            Some((_, value)) => filled += &value(line, number),
            None => filled.push(next),
        }
        text = &text[found.map_or(next.len_utf8(), |(name, _)| name.len())..];
    }
    filled
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_take_the_parts_of_a_path() {
        let all = "{} {.} {/} {/.} {//} {#} {x}";
        assert_eq!(
            fill(all, "a.d/b.tar.gz", 7),
            "a.d/b.tar.gz a.d/b.tar b.tar.gz b.tar a.d 7 {x}"
        );
        assert_eq!(fill(all, ".rc", 1), ".rc .rc .rc .rc . 1 {x}");
        assert_eq!(fill("{.} {//}", "/a.b/", 1), "/a.b/ /a.b");
    }

    #[test]
    fn any_line_is_put_in_as_it_is() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let pick = |_| random.choice(['{', '}', '.', '/', '#', 'é', ' ']).unwrap();
            let line: String = (0..6).map(pick).collect();
            assert_eq!(fill("<{}>", &line, 1), format!("<{line}>"));
            assert!(line.starts_with(&fill("{.}", &line, 1)));
        }
    }
}
