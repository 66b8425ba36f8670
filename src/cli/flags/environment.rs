//! `-e` and `--env-file`.

use std::{
    collections::BTreeMap,
    env::{self, VarError},
    path::PathBuf,
};

use clap::Args;

use crate::{
    cli::{Error, Result, error::warn},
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

#[derive(Debug, thiserror::Error)]
enum Mistake<'a> {
    #[error("expected NAME=VALUE, with no space in the name")]
    NoVariable,
    #[error("the quote of {0} is not closed; a value is one line")]
    OpenQuote(&'a str),
    #[error("the value of {0} is not UTF-8")]
    NotUnicode(&'a str),
}

/// A line that means something else to dotenv. Its value may be a secret, and so is not shown.
#[derive(Debug, thiserror::Error)]
enum Doubt<'a> {
    #[error("the quotes are part of the value of {0}, as in Docker (remove them if they are not)")]
    Quotes(&'a str),
    #[error(
        "the # and what follows are part of the value of {0}, as in Docker (give a comment its own line)"
    )]
    Comment(&'a str),
}

impl EnvFlags {
    /// Those whose values are written on the command line.
    pub fn typed_names(&self) -> Vec<String> {
        let names = self.env.iter().filter_map(|flag| flag.split_once('='));
        names.map(|(name, _)| name.into()).collect()
    }

    /// A later file outranks an earlier one, and `-e` outranks both.
    pub fn into_variables(self) -> Result<Variables> {
        let mut variables = Variables::new();
        for path in &self.env_file {
            let contents = text::read_file(path, Spec::MAX_BYTES)?;
            for (number, line) in (1..).zip(contents.lines()) {
                let place = format_args!("{path:?}, line {number}");
                match read_line(line, &mut variables) {
                    Ok(None) => {}
                    Ok(Some(doubt)) => warn(format_args!("{place}: {doubt}")),
                    Err(mistake) => return Err(Error::Message(format!("{place}: {mistake}"))),
                }
            }
        }
        for flag in &self.env {
            match flag.split_once('=') {
                Some((name, value)) => _ = variables.insert(name.into(), value.into()),
                None => pass_on(flag, &mut variables)
                    .map_err(|error| Error::Message(error.to_string()))?,
            }
        }
        Ok(variables)
    }
}

fn pass_on<'a>(name: &'a str, variables: &mut Variables) -> std::result::Result<(), Mistake<'a>> {
    match env::var(name) {
        Ok(value) => _ = variables.insert(name.into(), value),
        Err(VarError::NotPresent) => {}
        Err(VarError::NotUnicode(_)) => return Err(Mistake::NotUnicode(name)),
    }
    Ok(())
}

/// As in Docker, quotes are part of a value, except after `export`, which shows that the line was
/// written for a shell. Nothing is expanded.
fn read_line<'a>(
    line: &'a str,
    variables: &mut Variables,
) -> std::result::Result<Option<Doubt<'a>>, Mistake<'a>> {
    let line = line.trim_start_matches('\u{feff}').trim();
    if line.is_empty() || line.starts_with('#') {
        return Ok(None);
    }
    let exported = line.strip_prefix("export ");
    let line = exported.unwrap_or(line);
    let (name, value) = match line.split_once('=') {
        Some((name, value)) => (name.trim(), Some(value)),
        None => (line.trim(), None),
    };
    if name.is_empty() || name.contains(char::is_whitespace) {
        return Err(Mistake::NoVariable);
    }
    let Some(value) = value else {
        return pass_on(name, variables).map(|()| None);
    };
    let has_comment = value.contains(" #") || value.contains("\t#");
    let value = value.trim();
    let quote = value.chars().next().filter(|c| matches!(c, '"' | '\''));
    let quoted = quote.and_then(|quote| value[1..].strip_suffix(quote));
    let (value, doubt) = match (exported, quote, quoted) {
        (Some(_), _, Some(inside)) => (inside, None),
        (Some(_), Some(quote), None) if !value[1..].contains(quote) => {
            return Err(Mistake::OpenQuote(name));
        }
        (_, Some(_), _) => (value, Some(Doubt::Quotes(name))),
        (_, None, _) => (value, has_comment.then_some(Doubt::Comment(name))),
    };
    variables.insert(name.into(), value.into());
    Ok(doubt)
}
