//! `sortie serve`: its flags, its file, and the start of the front.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{Args, FromArgMatches};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Error, Global, Result, error::Mistake};
use crate::{
    cgroup,
    engine::{Settings, Setup},
    journal::{EngineName, Role},
    ring, server,
    service::Config,
    spec::{spelling, text},
};

const MAX_FILE_BYTES: usize = 1 << 20;

const EXAMPLES: &str = "\
Examples:
  sortie serve
  sortie serve --socket-group jobs --retain-age 1d
  sortie serve --config /etc/sortie/server.toml";

/// Serve the API on DIR/sortie.sock and Docker's on DIR/docker.sock; SIGTERM ends it and leaves the containers running
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Serve {
    /// A TOML file whose keys are these flags, such as retain_age = "1d"; a flag overrides its key
    #[arg(long, value_name = "FILE", env = "SORTIE_CONFIG")]
    config: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

#[derive(Args, Serialize, Deserialize)]
struct Options {
    #[command(flatten)]
    server: Config,
    #[command(flatten)]
    engine: Settings,
}

impl Serve {
    pub fn run(self, global: &Global) -> Result<ExitCode> {
        let Options { server, engine } = match &self.config {
            Some(path) => read_file(path)?.overridden_by(&self.options)?,
            None => self.options,
        };
        let directory = global.directory()?;
        let _log = server::Log::start().map_err(Error::thread)?;
        // A task that panicked would leave the front half alive. A dead front loses nothing.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            std::process::abort();
        }));
        ring::block_on(async {
            let cgroups = cgroup::Parent::discover(engine.cgroup_parent.as_deref()).await?;
            let setup = Setup {
                directory,
                name: EngineName::generate(Role::Server),
                cgroups: cgroups.clone(),
                settings: engine,
            };
            let served = server::serve(server, setup).await;
            cgroups.leave().await;
            served
        })??;
        Ok(ExitCode::SUCCESS)
    }
}

impl Options {
    fn overridden_by(&self, flags: &Self) -> Result<Self> {
        let merge = || {
            let mut merged = serde_json::to_value(self)?;
            overlay(&mut merged, serde_json::to_value(flags)?);
            serde_json::from_value(merged)
        };
        Ok(merge().map_err(|error| error.to_string())?)
    }
}

fn overlay(below: &mut Value, above: Value) {
    match (below, above) {
        (Value::Object(below), Value::Object(above)) => {
            for (name, value) in above {
                overlay(below.entry(name).or_insert(Value::Null), value);
            }
        }
        (below, above) => *below = above,
    }
}

fn read_file(path: &Path) -> Result<Options> {
    let text = text::read_file(path, MAX_FILE_BYTES)?;
    Ok(parse(&text).map_err(|reason| format!("{path:?}: {reason}"))?)
}

#[derive(Debug, thiserror::Error)]
enum FileError {
    #[error("line {line}, {shown:?}: {message}")]
    Syntax {
        line: usize,
        shown: String,
        message: String,
    },
    #[error("{0:.100}: unknown key; did you mean {1}?")]
    Misspelled(String, String),
    #[error("{0:.100}: unknown key; the keys are the flags of sortie serve --help")]
    UnknownKey(String),
    #[error("{0}: write a string, a number, true or false")]
    Type(String),
    #[error(transparent)]
    Value(#[from] Mistake),
}

/// The keys become flags, so that both have the same names, parsers and errors.
fn parse(text: &str) -> std::result::Result<Options, FileError> {
    let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start));
        let line = before.unwrap_or_default().matches('\n').count() + 1;
        // Quoted, so that a character that cannot be seen shows as an escape.
        let shown = text.lines().nth(line - 1).unwrap_or_default();
        let shown: String = shown.chars().take(80).collect();
        let message = error.message().trim().into();
        FileError::Syntax {
            line,
            shown,
            message,
        }
    })?;
    let command = Options::augment_args(clap::Command::new("serve").no_binary_name(true));
    let command = super::without_empty_variables(command);
    let mut flags = Vec::new();
    for (key, value) in &table {
        let name = key.to_lowercase().replace('_', "-");
        let longs = || command.get_arguments().filter_map(|flag| flag.get_long());
        if !longs().any(|long| long == name) {
            return Err(match spelling::nearest(&name, longs()) {
                Some(nearest) => FileError::Misspelled(key.clone(), nearest.replace('-', "_")),
                None => FileError::UnknownKey(key.clone()),
            });
        }
        let values = value
            .as_array()
            .map_or(std::slice::from_ref(value), |it| it);
        for value in values {
            flags.extend(match value {
                toml::Value::Boolean(on) => on.then(|| format!("--{name}")),
                toml::Value::String(text) => Some(format!("--{name}={text}")),
                toml::Value::Integer(_) | toml::Value::Float(_) => {
                    Some(format!("--{name}={value}"))
                }
                _ => return Err(FileError::Type(key.clone())),
            });
        }
    }
    let matches = command.try_get_matches_from(flags);
    let options = matches.and_then(|matches| Options::from_arg_matches(&matches));
    Ok(options.map_err(Mistake::from)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_overrides_its_key_and_no_other() {
        let file = "engines = 3\nretain-age = '1d'\nno_recycle = true\ncni_bin_dir = ['/a', '/b']";
        let flags = parse("engines = 1\ncni_timeout = 1.5").unwrap();
        let merged = parse(file).unwrap().overridden_by(&flags).unwrap();
        assert_eq!(merged.server.engines, 1.try_into().ok());
        assert_eq!(merged.server.retain_age, "24h".parse().ok());
        assert!(merged.engine.no_recycle);
        assert_eq!(merged.engine.network.cni_bin_dir.len(), 2);
        assert_eq!(merged.engine.network.cni_timeout, "1500ms".parse().ok());
    }

    #[test]
    fn a_mistake_is_named_in_one_line() {
        for (text, words) in [
            ("retain_cuont = 3", "did you mean retain_count?"),
            ("\n\nengines = = 3", "line 3"),
            ("retain_age = 'soon'", "is not a time"),
            ("engines =\u{a0}1", "\\u{a0}"),
            ("engines = 0", "--engines"),
            ("[engines]\nx = 1", "engines: write a string"),
            ("help = true", "unknown key"),
        ] {
            let error = parse(text).err().unwrap().to_string();
            assert!(error.contains(words) && !error.contains('\n'), "{error}");
        }
    }
}
