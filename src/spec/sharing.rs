//! What a container may have of the host beyond the usual: namespaces, later mounts, and ranges of devices.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{
    ValueError,
    blueprint::{self, Namespace, PropagationKind},
    resources::{DeviceKind, DeviceRule},
    text_form::serde_as_text,
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HostNamespace {
    Pid,
    Ipc,
    Uts,
    Cgroup,
    /// The job's root is the host's, also where it would not have to be.
    User,
}

impl From<HostNamespace> for Namespace {
    fn from(kind: HostNamespace) -> Self {
        match kind {
            HostNamespace::Pid => Self::Pid,
            HostNamespace::Ipc => Self::Ipc,
            HostNamespace::Uts => Self::Uts,
            HostNamespace::Cgroup => Self::Cgroup,
            HostNamespace::User => Self::User,
        }
    }
}

/// How later mounts below a volume pass between the host and the container, as in `mount(8)`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Propagation {
    Slave,
    Rslave,
    Shared,
    Rshared,
}

impl Propagation {
    pub fn named(name: &str) -> Option<Self> {
        serde_json::from_value(name.into()).ok()
    }
}

impl From<Propagation> for blueprint::Propagation {
    fn from(given: Propagation) -> Self {
        let kind = match given {
            Propagation::Slave | Propagation::Rslave => PropagationKind::Slave,
            Propagation::Shared | Propagation::Rshared => PropagationKind::Shared,
        };
        Self {
            kind,
            recursive: matches!(given, Propagation::Rslave | Propagation::Rshared),
        }
    }
}

/// Devices that a cgroup allows, as the kernel writes them: `c 7:* rwm`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeviceAccess(pub DeviceRule);

const KINDS: [(&str, Option<DeviceKind>); 3] = [
    ("a", None),
    ("b", Some(DeviceKind::Block)),
    ("c", Some(DeviceKind::Char)),
];

fn parse(text: &str) -> Option<DeviceRule> {
    let [kind, numbers, access] = *Vec::from_iter(text.split_whitespace()) else {
        return None;
    };
    let number = |text: &str| {
        if text == "*" {
            Some(None)
        } else {
            text.parse().ok().map(Some)
        }
    };
    let ((major, minor), (_, kind)) = (
        numbers.split_once(':')?,
        KINDS.into_iter().find(|it| it.0 == kind)?,
    );
    let [read, write, mknod] = ['r', 'w', 'm'].map(|letter| access.contains(letter));
    let rule = DeviceRule {
        allow: true,
        kind,
        major: number(major)?,
        minor: number(minor)?,
        read,
        write,
        mknod,
    };
    access
        .chars()
        .all(|letter| "rwm".contains(letter))
        .then_some(rule)
}

impl FromStr for DeviceAccess {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        parse(text)
            .map(Self)
            .ok_or_else(|| ValueError::DeviceAccess(text.into()))
    }
}

impl fmt::Display for DeviceAccess {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let DeviceRule {
            kind,
            major,
            minor,
            read,
            write,
            mknod,
            ..
        } = self.0;
        let kind = KINDS.iter().find(|it| it.1 == kind).map_or("a", |it| it.0);
        let [major, minor] =
            [major, minor].map(|it| it.map_or("*".into(), |number| number.to_string()));
        let access = [(read, 'r'), (write, 'w'), (mknod, 'm')]
            .into_iter()
            .filter(|it| it.0);
        write!(
            f,
            "{kind} {major}:{minor} {}",
            String::from_iter(access.map(|it| it.1))
        )
    }
}

serde_as_text!(DeviceAccess, "a rule such as \"c 7:* rwm\"");
