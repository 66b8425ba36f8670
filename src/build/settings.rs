//! What an image says about running it, and the instructions that change that.

use std::{collections::BTreeMap, path::Path};

use serde_json::{Map, Value, json};

use super::{
    BuildError,
    dockerfile::{self, Command, Expander, Flag, Kind, Setting, split_raw},
    error::{Fault, Result},
    pattern::cleaned,
};
use crate::spec::{PortRange, Signal, Span};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const DURATIONS: [(&str, &str); 4] = [
    ("interval", "Interval"),
    ("timeout", "Timeout"),
    ("start-period", "StartPeriod"),
    ("start-interval", "StartInterval"),
];

/// The state of a stage, but for its files.
#[derive(Clone)]
pub struct Settings {
    /// The `config` of the image.
    pub fields: Map<String, Value>,
    /// Those that `ARG` has declared, and that have a value.
    pub args: BTreeMap<String, String>,
    pub escape: char,
    /// The command is this stage's own, so an `ENTRYPOINT` leaves it.
    pub has_own_command: bool,
}

impl Settings {
    pub fn new(fields: Map<String, Value>, escape: char) -> Self {
        Self {
            fields,
            args: BTreeMap::new(),
            escape,
            has_own_command: false,
        }
    }

    pub fn list(&self, field: &str) -> Vec<String> {
        serde_json::from_value(self.fields.get(field).cloned().unwrap_or_default())
            .unwrap_or_default()
    }

    pub fn text(&self, field: &str) -> &str {
        self.fields
            .get(field)
            .and_then(Value::as_str)
            .unwrap_or_default()
    }

    fn set(&mut self, field: &str, value: impl Into<Value>) {
        self.fields.insert(field.into(), value.into());
    }

    pub fn add(&mut self, field: &str, entries: impl IntoIterator<Item = (String, Value)>) {
        let known = self.fields.get(field).and_then(Value::as_object);
        let mut all = known.cloned().unwrap_or_default();
        all.extend(entries);
        self.set(field, all);
    }

    /// `ENV` goes before `ARG`.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let mut all = self.args.clone();
        let env = self.list("Env");
        let pairs = env.iter().filter_map(|pair| pair.split_once('='));
        all.extend(pairs.map(|(name, value)| (name.into(), value.into())));
        all
    }

    /// Calls `work` with what expands the variables of this moment.
    pub fn expanding<T>(&self, work: impl FnOnce(&Expander) -> T) -> T {
        let variables = self.variables();
        work(&Expander {
            escape: self.escape,
            variable: &|name| variables.get(name).cloned(),
        })
    }

    pub fn word(&self, text: &str) -> Result<String> {
        Ok(self.expanding(|expander| expander.word(text))?)
    }

    fn set_variable(&mut self, name: &str, value: &str) {
        let mut env = self.list("Env");
        match env
            .iter_mut()
            .find(|pair| pair.split('=').next() == Some(name))
        {
            Some(pair) => *pair = format!("{name}={value}"),
            None => env.push(format!("{name}={value}")),
        }
        self.set("Env", env);
    }

    pub fn ensure_path(&mut self) {
        if !self
            .list("Env")
            .iter()
            .any(|pair| pair.starts_with("PATH="))
        {
            self.set_variable("PATH", DEFAULT_PATH);
        }
    }

    /// A path of the image, which starts at the working directory unless it is absolute.
    pub fn absolute(&self, path: &str) -> String {
        let clean = cleaned(Path::new(self.text("WorkingDir")).join(path));
        format!("/{}", clean.display())
    }

    pub fn change_directory(&mut self, word: &str) -> Result<()> {
        let path = self.absolute(&self.word(word)?);
        self.set("WorkingDir", path);
        Ok(())
    }

    pub fn words_of(&self, command: &Command) -> Vec<String> {
        match command {
            Command::Exec(words) => words.clone(),
            Command::Shell(text) => {
                let shell = Some(self.list("Shell")).filter(|words| !words.is_empty());
                [
                    shell.unwrap_or(vec!["/bin/sh".into(), "-c".into()]),
                    vec![text.clone()],
                ]
                .concat()
            }
        }
    }

    /// `NAME=VALUE ...`, or one name and the rest of the line.
    fn pairs(&self, text: &str) -> Result<Vec<(String, String)>> {
        let words = split_raw(text, self.escape);
        let written = match words[..] {
            [name, _, ..] if !name.contains('=') => vec![Ok((name, text[name.len()..].trim()))],
            _ => Vec::from_iter(words.iter().map(|word| {
                let unpaired =
                    || Fault::invalid(format!("{word:.200?} is not of the form NAME=VALUE"));
                word.split_once('=').ok_or_else(unpaired)
            })),
        };
        self.expanding(|expander| {
            let expand = |pair: Result<(&str, &str)>| match pair? {
                ("", _) => Err(Fault::invalid("a name is missing before =")),
                (name, value) => Ok((expander.word(name)?, expander.word(value)?)),
            };
            written.into_iter().map(expand).collect()
        })
    }

    pub fn apply(&mut self, setting: &Setting) -> Result<()> {
        match setting {
            Setting::Cmd(command) => {
                self.set("Cmd", self.words_of(command));
                self.has_own_command = true;
            }
            Setting::Entrypoint(command) => {
                self.set("Entrypoint", self.words_of(command));
                if !self.has_own_command {
                    self.fields.remove("Cmd");
                }
            }
            Setting::Env(text) => {
                for (name, value) in self.pairs(text)? {
                    self.set_variable(&name, &value);
                }
            }
            Setting::Label(text) => {
                let pairs = self.pairs(text)?.into_iter();
                self.add("Labels", pairs.map(|(name, value)| (name, value.into())));
            }
            Setting::Expose(words) => {
                for word in words {
                    for ports in self.word(word)?.split_whitespace() {
                        self.add(
                            "ExposedPorts",
                            exposed(ports)?.map(|port| (port, json!({}))),
                        );
                    }
                }
            }
            Setting::Volume(words) => {
                for word in words {
                    match self.word(word)? {
                        path if path.is_empty() => {
                            return Err(Fault::invalid("a volume's path is empty"));
                        }
                        path => self.add("Volumes", [(path, json!({}))]),
                    }
                }
            }
            Setting::Healthcheck(flags, command) => {
                self.set("Healthcheck", health_check(flags, command.as_ref())?)
            }
            Setting::Onbuild(trigger) => self.set(
                "OnBuild",
                [self.list("OnBuild"), vec![trigger.clone()]].concat(),
            ),
            Setting::Shell(words) => self.set("Shell", words.clone()),
            Setting::StopSignal(word) => {
                let name = self.word(word)?;
                name.parse::<Signal>().map_err(Fault::invalid)?;
                self.set("StopSignal", name);
            }
            Setting::User(word) => self.set("User", self.word(word)?),
        }
        Ok(())
    }
}

/// `PORT[-PORT][/PROTOCOL]`. As in Docker, a port of the host before it is ignored.
fn exposed(text: &str) -> Result<impl Iterator<Item = String> + use<>> {
    let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    let protocol = protocol.to_ascii_lowercase();
    let range = ports
        .rsplit(':')
        .next()
        .unwrap_or(ports)
        .parse::<PortRange>()
        .ok();
    let range = range.filter(|_| ["tcp", "udp", "sctp"].contains(&&*protocol));
    let range = range
        .ok_or_else(|| Fault::invalid(format!("{text:.200?} is not PORT or PORT/PROTOCOL")))?;
    Ok((range.first..=range.last).map(move |port| format!("{port}/{protocol}")))
}

fn health_check(flags: &[Flag], command: Option<&Command>) -> Result<Value> {
    let mut check = json!({"Test": match command {
        None => vec!["NONE".into()],
        Some(Command::Exec(words)) => [&["CMD".into()], &words[..]].concat(),
        Some(Command::Shell(text)) => vec!["CMD-SHELL".into(), text.clone()],
    }});
    for Flag { name, value } in flags {
        let value = value.as_deref().unwrap_or_default();
        let invalid = |error: &dyn std::error::Error| Fault::invalid(format!("--{name}: {error}"));
        match DURATIONS.iter().find(|(flag, _)| flag == name) {
            Some((_, field)) => {
                let Span(time) = value.parse().map_err(|error| invalid(&error))?;
                check[field] = json!(time.as_nanos() as u64);
            }
            None if name == "retries" => {
                check["Retries"] = value
                    .parse::<u32>()
                    .map_err(|error| invalid(&error))?
                    .into()
            }
            None => return Err(Fault::unsupported(format!("HEALTHCHECK --{name}"))),
        }
    }
    Ok(check)
}

/// Applies the instructions in `text` to the `config` of an image, as a commit or an import does.
pub fn apply_changes(fields: &mut Map<String, Value>, text: &str) -> Result<(), BuildError> {
    let mut settings = Settings::new(fields.clone(), '\\');
    // Unlike in a stage, the command is the container's own.
    settings.has_own_command = true;
    let mut apply = || {
        dockerfile::instructions(text, '\\')?
            .iter()
            .try_for_each(|instruction| match &instruction.kind {
                Kind::Setting(setting) => settings.apply(setting),
                Kind::Workdir(word) => settings.change_directory(word),
                _ => Err(Fault::invalid(format!(
                    "{:?} is not a valid change command",
                    instruction.line.text
                ))),
            })
    };
    apply().map_err(|fault| BuildError {
        message: fault.to_string(),
    })?;
    *fields = settings.fields;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_instruction_changes_its_own_field() {
        let mut fields = Map::from_iter([("Env".into(), json!(["A=1", "B=2"]))]);
        let changes =
            "env A='x y' C=$A\nCMD [\"a\"]\nENTRYPOINT b c\nEXPOSE 80-81 53/udp\nLABEL k v w";
        apply_changes(&mut fields, changes).unwrap();
        let expected = json!({
            "Env": ["A=x y", "B=2", "C=1"], "Cmd": ["a"], "Entrypoint": ["/bin/sh", "-c", "b c"],
            "ExposedPorts": {"80/tcp": {}, "81/tcp": {}, "53/udp": {}}, "Labels": {"k": "v w"},
        });
        assert_eq!(Value::from(fields.clone()), expected);
        let refusal = apply_changes(&mut fields, "RUN true").unwrap_err();
        assert!(refusal.message.contains("RUN true"));
    }
}
