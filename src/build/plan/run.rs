//! What a `RUN` asks for.

use std::{collections::BTreeMap, path::Path};

use super::{Copy, Flags, Planner, switch};
use crate::{
    build::{
        dockerfile::{Command, Line, split_raw},
        error::{Fault, Result},
        settings::Settings,
    },
    files::archive::{Attributes, Owner},
    spec::{Network, Size},
};

#[derive(Clone, Debug)]
pub struct Run {
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: String,
    pub user: String,
    /// The build's unless given.
    pub network: Option<Network>,
    pub mounts: Vec<Mount>,
}

#[derive(Clone, Debug)]
pub struct Mount {
    /// Absolute. A secret that is only a variable has none.
    pub target: Option<String>,
    pub is_read_only: bool,
    pub kind: MountKind,
}

#[derive(Clone, Debug)]
pub enum MountKind {
    /// The step gets a copy, at [`Mount::BOUND`] in a folder of its own.
    Bind(Copy),
    Cache {
        id: String,
        sharing: Sharing,
        attributes: Attributes,
    },
    Tmpfs {
        size: Option<Size>,
    },
    Secret {
        id: String,
        variable: Option<String>,
        is_required: bool,
        attributes: Attributes,
    },
    /// A here-document with `#!`.
    Script(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sharing {
    Shared,
    /// A second step at the same time gets another folder.
    Private,
    /// A second step waits.
    Locked,
}

impl Mount {
    pub const BOUND: &str = "bound";
}

/// The `NAME=VALUE` fields of one `--mount`.
struct Fields(BTreeMap<String, String>);

impl Fields {
    fn take(&mut self, names: &[&str]) -> Option<String> {
        names
            .iter()
            .fold(None, |found, name| found.or(self.0.remove(*name)))
    }

    fn switch(&mut self, names: &[&str]) -> Result<Option<bool>> {
        self.take(names)
            .map(|value| switch(names[0], &value))
            .transpose()
    }

    fn attributes(&mut self, mode: u32) -> Result<Attributes> {
        let mut number = |name, radix, default| match self.take(&[name]) {
            Some(text) => u32::from_str_radix(&text, radix)
                .map_err(|_| Fault::invalid(format!("{name}={text} is not a number"))),
            None => Ok(default),
        };
        let owner = Owner {
            uid: number("uid", 10, 0)?,
            gid: number("gid", 10, 0)?,
        };
        Ok(Attributes {
            owner,
            ..Attributes::with_mode(number("mode", 8, mode)?)
        })
    }
}

impl Planner<'_> {
    pub(super) async fn run(
        &mut self,
        mut flags: Flags<'_>,
        command: &Command,
        line: &Line,
        settings: &Settings,
        stage: usize,
    ) -> Result<Run> {
        let mut mounts = Vec::new();
        for text in flags.all("mount") {
            mounts.push(self.mount(&text, settings, stage).await?);
        }
        let network = match flags.one("network")?.as_deref() {
            None | Some("default") => None,
            Some("none") => Some(Network::None),
            Some("host") => Some(Network::Host),
            Some(other) => {
                return Err(Fault::invalid(format!(
                    "--network={other} is not default, none or host"
                )));
            }
        };
        if let Some(other) = flags.one("security")?.filter(|mode| mode != "sandbox") {
            return Err(Fault::unsupported(format!("RUN --security={other}")));
        }
        flags.finish()?;
        let is_only_word = |text| split_raw(text, '\\').len() == 1 && str::starts_with(text, "<<");
        let command = match (command, &line.documents[..]) {
            (Command::Shell(text), [script])
                if is_only_word(text) && script.content().starts_with("#!") =>
            {
                let target = "/dev/pipes/script".to_owned();
                let kind = MountKind::Script(script.content());
                mounts.push(Mount {
                    target: Some(target.clone()),
                    is_read_only: true,
                    kind,
                });
                Command::Shell(target)
            }
            (Command::Shell(text), [script]) if is_only_word(text) => {
                Command::Shell(script.content())
            }
            (Command::Shell(text), _) => Command::Shell(line.with_documents(text)),
            (words, _) => words.clone(),
        };
        Ok(Run {
            command: settings.words_of(&command),
            env: settings.variables(),
            cwd: settings.absolute(""),
            user: settings.text("User").into(),
            network,
            mounts,
        })
    }

    async fn mount(&mut self, text: &str, settings: &Settings, stage: usize) -> Result<Mount> {
        let pairs = text
            .split_terminator(',')
            .map(|field| field.split_once('=').unwrap_or((field, "true")));
        let mut fields = Fields(
            pairs
                .map(|(name, value)| (name.to_ascii_lowercase(), value.into()))
                .collect(),
        );
        let kind = fields.take(&["type"]).unwrap_or("bind".into());
        let mut target = fields
            .take(&["target", "dst", "destination"])
            .map(|path| settings.absolute(&path));
        let is_writable = fields.switch(&["rw", "readwrite"])?;
        let is_read_only = fields
            .switch(&["ro", "readonly"])?
            .or(is_writable.map(|it| !it));
        let missing = |what| Fault::invalid(format!("a mount of the type {kind} needs {what}"));
        if kind != "secret" && kind != "ssh" && target.as_deref().is_none_or(|path| path == "/") {
            return Err(missing("a target other than /"));
        }
        let mounted = match &*kind {
            "bind" => {
                let origin = self.origin(fields.take(&["from"]), stage).await?;
                let source = fields.take(&["source", "src"]).unwrap_or_default();
                MountKind::Bind(Copy::plain(origin, source, format!("/{}", Mount::BOUND)))
            }
            "cache" => MountKind::Cache {
                id: fields.take(&["id"]).or(target.clone()).unwrap_or_default(),
                sharing: match fields.take(&["sharing"]).as_deref() {
                    None | Some("shared") => Sharing::Shared,
                    Some("private") => Sharing::Private,
                    Some("locked") => Sharing::Locked,
                    Some(_) => return Err(missing("shared, private or locked as its sharing")),
                },
                attributes: fields.attributes(0o755)?,
            },
            "tmpfs" => MountKind::Tmpfs {
                size: fields
                    .take(&["size"])
                    .map(|text| text.parse())
                    .transpose()
                    .map_err(Fault::invalid)?,
            },
            "secret" => {
                let last_name =
                    |path: &str| Some(Path::new(path).file_name()?.to_string_lossy().into_owned());
                let id = fields
                    .take(&["id", "source", "src"])
                    .or_else(|| last_name(target.as_ref()?));
                let (id, variable) = (id.ok_or_else(|| missing("an id"))?, fields.take(&["env"]));
                if variable.is_none() {
                    target.get_or_insert(format!(
                        "/run/secrets/{}",
                        last_name(&id).ok_or_else(|| missing("an id"))?
                    ));
                }
                let is_required = fields.switch(&["required"])?.unwrap_or(false);
                MountKind::Secret {
                    id,
                    variable,
                    is_required,
                    attributes: fields.attributes(0o400)?,
                }
            }
            other => return Err(Fault::unsupported(format!("RUN --mount=type={other}"))),
        };
        if let Some(name) = fields.0.keys().next() {
            return Err(Fault::unsupported(format!(
                "a mount of the type {kind} with {name}"
            )));
        }
        Ok(Mount {
            target,
            is_read_only: is_read_only.unwrap_or(kind == "bind" || kind == "secret"),
            kind: mounted,
        })
    }
}
