//! The name of an engine, which its folder and its cgroup subtree carry.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::spec::Id;

/// What becomes of an engine's containers when it dies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Of `run` or `batch`: they die with it, and the next command cleans up.
    Foreground,
    /// Of the server: they run on, and a new engine adopts them.
    Server,
}

impl Role {
    fn prefix(self) -> &'static str {
        match self {
            Self::Foreground => "run-",
            Self::Server => "serve-",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct EngineName(Arc<str>);

impl EngineName {
    pub fn generate(role: Role) -> Self {
        Self(format!("{}{}", role.prefix(), Id::generate()).into())
    }

    pub fn role(&self) -> Role {
        match self.0.starts_with(Role::Server.prefix()) {
            true => Role::Server,
            false => Role::Foreground,
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not the name of an engine")]
pub struct NotAnEngine(String);

impl FromStr for EngineName {
    type Err = NotAnEngine;

    fn from_str(text: &str) -> Result<Self, NotAnEngine> {
        let mut roles = [Role::Foreground, Role::Server].into_iter();
        match roles.find_map(|role| text.strip_prefix(role.prefix())) {
            Some(rest) if rest.parse::<Id>().is_ok() => Ok(Self(text.into())),
            _ => Err(NotAnEngine(text.into())),
        }
    }
}

impl TryFrom<String> for EngineName {
    type Error = NotAnEngine;

    fn try_from(text: String) -> Result<Self, NotAnEngine> {
        text.parse()
    }
}

impl fmt::Display for EngineName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0)
    }
}
