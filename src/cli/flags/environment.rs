//! `-e` and `--env-file`.

use std::{
    collections::BTreeMap,
    env::{self, VarError},
    path::PathBuf,
};

use clap::Args;

use crate::{
    cli::Result,
    spec::{Spec, text},
};

#[derive(Args)]
pub struct EnvFlags {
    /// Set a variable; a bare NAME passes on the caller's; repeatable
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Read variables from a file of NAME=VALUE lines; repeatable
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
}

type Variables = BTreeMap<String, String>;

impl EnvFlags {
    /// A later file outranks an earlier one, and `-e` outranks both.
    pub fn into_variables(self) -> Result<Variables> {
        let mut variables = Variables::new();
        for path in &self.env_file {
            let contents = text::read_file(path, Spec::MAX_BYTES)?;
            for (number, line) in (1..).zip(contents.lines()) {
                read_line(line, &mut variables)
                    .map_err(|reason| format!("{path:?}, line {number}: {reason}"))?;
            }
        }
        for flag in &self.env {
            match flag.split_once('=') {
                Some((name, value)) => _ = variables.insert(name.into(), value.into()),
                None => pass_on(flag, &mut variables)?,
            }
        }
        Ok(variables)
    }
}

fn pass_on(name: &str, variables: &mut Variables) -> std::result::Result<(), String> {
    match env::var(name) {
        Ok(value) => _ = variables.insert(name.into(), value),
        Err(VarError::NotPresent) => {}
        Err(VarError::NotUnicode(_)) => return Err(format!("the value of {name} is not UTF-8")),
    }
    Ok(())
}

/// As in Docker, quotes are part of a value, except after `export`, which shows that the line was
/// written for a shell. Nothing is expanded.
fn read_line(line: &str, variables: &mut Variables) -> std::result::Result<(), String> {
    let line = line.trim_start_matches('\u{feff}').trim();
    if line.is_empty() || line.starts_with('#') {
        return Ok(());
    }
    let exported = line.strip_prefix("export ");
    let line = exported.unwrap_or(line);
    let (name, value) = match line.split_once('=') {
        Some((name, value)) => (name.trim(), Some(value.trim())),
        None => (line.trim(), None),
    };
    if name.is_empty() || name.contains(char::is_whitespace) {
        return Err("expected NAME=VALUE, with no space in the name".into());
    }
    let Some(value) = value else {
        return pass_on(name, variables);
    };
    let quote = value.chars().next().filter(|c| matches!(c, '"' | '\''));
    let value = match exported.and(quote) {
        Some(quote) if !value[1..].contains(quote) => {
            return Err(format!(
                "the quote of {name} is not closed; a value is one line"
            ));
        }
        Some(quote) => value[1..].strip_suffix(quote).unwrap_or(value),
        None => value,
    };
    variables.insert(name.into(), value.into());
    Ok(())
}
