//! One run of one plugin, and the reading of its answer.

use std::{
    ffi::OsString,
    fmt,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;

use super::attachment::{Attachment, Object, Plugin};
use crate::{
    network::Netns,
    spawn::{Helper, HelperError, Output, Placement},
    spec::Exit,
};

pub const INTERFACE: &str = "eth0";
const MAX_OUTPUT_BYTES: usize = 1 << 20;
const MAX_MESSAGE_CHARS: usize = 600;
/// Searched after the launcher's own `PATH`, which often lacks the folder of iptables.
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Never inherited, also by a call for which sortie leaves one unset.
const OWN_VARIABLES: [&str; 7] = [
    "CNI_ARGS",
    "CNI_COMMAND",
    "CNI_CONTAINERID",
    "CNI_IFNAME",
    "CNI_NETNS",
    "CNI_PATH",
    "PATH",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Add,
    Del,
    Gc,
}

impl fmt::Display for Verb {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Add => "ADD",
            Self::Del => "DEL",
            Self::Gc => "GC",
        })
    }
}

/// Why a run failed.
#[derive(Debug, Default)]
pub struct Fault {
    pub message: String,
    /// From an error reply.
    pub code: Option<u32>,
    pub timed_out: bool,
}

impl From<String> for Fault {
    fn from(message: String) -> Self {
        Self {
            message,
            ..Self::default()
        }
    }
}

impl Fault {
    pub fn container_is_unknown(&self) -> bool {
        self.code == Some(3)
    }

    /// The plugin says "try again later".
    pub fn is_transient(&self) -> bool {
        self.code == Some(11)
    }

    /// The same call could end in another way.
    pub fn may_pass(&self) -> bool {
        self.timed_out || self.is_transient()
    }

    /// The plugin rejects the version, a field, the environment or the configuration.
    pub fn is_permanent(&self) -> bool {
        matches!(self.code, Some(1 | 2 | 4 | 6 | 7))
    }
}

/// Where and for how long helpers run.
#[derive(Clone, Copy)]
pub struct Runner<'a> {
    pub placement: &'a Placement,
    pub deadline: Duration,
}

impl Runner<'_> {
    /// Returns what the plugin printed, if it succeeded.
    pub async fn plugin(
        self,
        verb: Verb,
        attachment: &Attachment,
        plugin: &Plugin,
        netns: Option<&Netns>,
        request: Object,
    ) -> Result<Vec<u8>, Fault> {
        let search = std::env::join_paths(&attachment.search).map_err(|error| error.to_string())?;
        let mut env = vec![
            ("CNI_COMMAND", verb.to_string().into()),
            ("CNI_PATH", search),
        ];
        if verb != Verb::Gc {
            env.push(("CNI_CONTAINERID", attachment.container.clone().into()));
            env.push(("CNI_ARGS", arguments()));
            env.push(("CNI_IFNAME", INTERFACE.into()));
            env.extend(netns.map(|netns| ("CNI_NETNS", netns.path().into())));
        }
        let request = serde_json::Value::from(request).to_string();
        let output = self.program(&plugin.program, &[], env, request).await?;
        match output.exit {
            Exit::Code(0) => Ok(output.stdout),
            _ => Err(refusal(&output)),
        }
    }

    pub async fn program(
        self,
        program: &Path,
        args: &[&str],
        mut env: Vec<(&str, OsString)>,
        stdin: String,
    ) -> Result<Output, Fault> {
        env.push(("PATH", path()));
        let own = env.into_iter().map(|(key, value)| (key.into(), value));
        let is_inherited = |name: &OsString| !OWN_VARIABLES.iter().any(|own| name == own);
        let inherited = std::env::vars_os().filter(|(name, _)| is_inherited(name));
        let helper = Helper {
            program: program.into(),
            args: args.iter().map(OsString::from).collect(),
            env: own.chain(inherited).collect(),
            stdin: stdin.into(),
            placement: self.placement.clone(),
            deadline: self.deadline,
            max_output: MAX_OUTPUT_BYTES,
        };
        helper.run().await.map_err(|error| match error {
            HelperError::TimedOut(_) => Fault {
                message: format!(
                    "no answer within {} (see --cni-timeout)",
                    humantime::format_duration(self.deadline)
                ),
                code: None,
                timed_out: true,
            },
            error => error.to_string().into(),
        })
    }
}

/// Without `IgnoreUnknown`, a plugin refuses an argument that is meant for another in its chain.
fn arguments() -> OsString {
    let given = std::env::var_os("CNI_ARGS").filter(|given| !given.is_empty());
    let all = ["IgnoreUnknown=1".into()].into_iter().chain(given);
    Vec::from_iter(all).join(";".as_ref())
}

fn path() -> OsString {
    let own = std::env::var_os("PATH").filter(|path| !path.is_empty());
    match own {
        Some(own) => [own, SYSTEM_PATH.into()].join(":".as_ref()),
        None => SYSTEM_PATH.into(),
    }
}

pub fn on_path(name: &str) -> Option<PathBuf> {
    let path = path();
    let mut candidates = std::env::split_paths(&path).map(|folder| folder.join(name));
    candidates.find(|path| path.is_absolute() && path.is_file())
}

/// The result of an ADD.
pub fn result(stdout: &[u8]) -> Result<Object, Fault> {
    let garbage = || format!("its answer is not a CNI result: {:?}", excerpt(stdout));
    serde_json::from_slice(stdout).map_err(|_| garbage().into())
}

#[derive(Deserialize)]
struct ErrorReply {
    code: Option<u32>,
    msg: String,
    details: Option<String>,
}

/// What a program that failed had to say.
pub fn refusal(output: &Output) -> Fault {
    if let Ok(reply) = serde_json::from_slice::<ErrorReply>(&output.stdout) {
        let words = match reply.details.filter(|details| !details.is_empty()) {
            Some(details) => format!("{}; {details}", reply.msg),
            None => reply.msg,
        };
        return Fault {
            message: excerpt(words.as_bytes()),
            code: reply.code,
            timed_out: false,
        };
    }
    let end = match output.exit {
        Exit::Code(code) => format!("exit code {code}"),
        Exit::Signal(signal) => format!("killed by signal {signal}"),
    };
    let mut said = [&output.stderr, &output.stdout]
        .map(|text| excerpt(text))
        .into_iter();
    match said.find(|words| !words.is_empty()) {
        Some(words) => format!("{end}: {words}").into(),
        None => end.into(),
    }
}

/// The start of a program's text, as one line that is safe to print.
fn excerpt(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(4 * MAX_MESSAGE_CHARS)]);
    let words = text.split(|c: char| c.is_whitespace() || c.is_control());
    let line = Vec::from_iter(words.filter(|word| !word.is_empty())).join(" ");
    line.chars().take(MAX_MESSAGE_CHARS).collect()
}
