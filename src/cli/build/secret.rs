//! The value of `--secret`.

use std::{env, fs::File, io::Read, os::unix::ffi::OsStringExt, path::PathBuf, str::FromStr};

use crate::{build::Answer, spec::cause};

/// As in Docker.
const MAX_BYTES: u64 = 500 << 10;

#[derive(Clone)]
pub struct Secret {
    pub id: String,
    source: Source,
}

#[derive(Clone)]
enum Source {
    File(PathBuf),
    Variable(String),
}

#[derive(Debug, thiserror::Error)]
#[error("write id=NAME,src=FILE or id=NAME,env=VARIABLE")]
pub struct NotASecret;

impl FromStr for Secret {
    type Err = NotASecret;

    fn from_str(text: &str) -> Result<Self, NotASecret> {
        let (mut id, mut from, mut is_variable) = (None, None, None);
        for field in text.split(',') {
            match field.split_once('=').ok_or(NotASecret)? {
                ("id", name) => id = Some(name),
                ("src" | "source", path) => from = Some(path),
                ("env", name) => (from, is_variable) = (Some(name), Some(true)),
                ("type", kind @ ("env" | "file")) => is_variable = Some(kind == "env"),
                _ => return Err(NotASecret),
            }
        }
        let id = id.ok_or(NotASecret)?;
        // With only an id, it is the variable of that name if there is one, and else the file.
        let source = match is_variable.unwrap_or(from.is_none() && env::var_os(id).is_some()) {
            true => Source::Variable(from.unwrap_or(id).into()),
            false => Source::File(from.unwrap_or(id).into()),
        };
        Ok(Self {
            id: id.into(),
            source,
        })
    }
}

impl Secret {
    pub fn read(&self) -> Answer {
        let path = match &self.source {
            Source::Variable(name) => {
                return env::var_os(name)
                    .map_or(Answer::Nothing, |it| Answer::Secret(it.into_vec()));
            }
            Source::File(path) => path,
        };
        let mut bytes = Vec::new();
        match File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)) {
            Err(error) => Answer::Failed(format!(
                "cannot read the secret {path:?}: {}",
                cause(&error)
            )),
            Ok(length) if length as u64 > MAX_BYTES => {
                Answer::Failed(format!("the secret {path:?} is larger than 500 KiB"))
            }
            Ok(_) => Answer::Secret(bytes),
        }
    }
}
