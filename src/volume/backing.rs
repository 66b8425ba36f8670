//! A volume whose files are elsewhere: in a folder of the host, or on a file system of its own. It
//! has the options of Docker's `local` driver.

use std::{
    collections::BTreeMap,
    ffi::CString,
    fs::File,
    io,
    net::ToSocketAddrs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use rustix::mount::{MountFlags, mount};
use serde::{Deserialize, Serialize};

use crate::rootfs::VolumeFolder;

/// The words of `mount(8)` that the kernel takes as flags.
const FLAGS: [(&str, MountFlags); 8] = [
    ("defaults", MountFlags::empty()),
    ("noatime", MountFlags::NOATIME),
    ("nodev", MountFlags::NODEV),
    ("nodiratime", MountFlags::NODIRATIME),
    ("noexec", MountFlags::NOEXEC),
    ("nosuid", MountFlags::NOSUID),
    ("relatime", MountFlags::RELATIME),
    ("ro", MountFlags::RDONLY),
];

/// The arguments of a mount.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Backing {
    #[serde(rename = "type")]
    kind: String,
    device: String,
    #[serde(default, rename = "o", skip_serializing_if = "String::is_empty")]
    options: String,
}

/// In Docker's words.
#[derive(Debug, thiserror::Error)]
pub enum OptionError {
    #[error("invalid option: {0:.40?} (a volume takes type, device and o)")]
    Unknown(String),
    #[error("missing required option: {0:?}")]
    Missing(&'static str),
    #[error("invalid option: the device of a bind must be an absolute path")]
    Relative,
}

impl Backing {
    /// `None` if there are no options.
    pub fn of(mut options: BTreeMap<String, String>) -> Result<Option<Self>, OptionError> {
        if options.is_empty() {
            return Ok(None);
        }
        let [kind, device, words] = ["type", "device", "o"].map(|name| options.remove(name));
        if let Some((name, _)) = options.pop_first() {
            return Err(OptionError::Unknown(name));
        }
        let backing = Self {
            device: device.ok_or(OptionError::Missing("device"))?,
            kind: kind.ok_or(OptionError::Missing("type"))?,
            options: words.unwrap_or_default(),
        };
        match backing.is_bind() && !backing.device.starts_with('/') {
            true => Err(OptionError::Relative),
            false => Ok(Some(backing)),
        }
    }

    fn words(&self) -> impl Iterator<Item = &str> {
        self.options.split_terminator(',').map(str::trim)
    }

    fn is_bind(&self) -> bool {
        self.words().any(|word| ["bind", "rbind"].contains(&word))
    }

    /// Gives the folder that has the files. A file system is mounted on `data`, unless it is there already.
    pub(super) fn open(&self, data: PathBuf) -> io::Result<VolumeFolder> {
        let is_read_only = self.words().any(|word| word == "ro");
        if self.is_bind() {
            let path = self.device.clone().into();
            return Ok(VolumeFolder { path, is_read_only });
        }
        // Its own lock, since a fill keeps that of the folder while it calls this.
        let record = File::open(data.with_file_name(super::RECORD))?;
        record.lock()?;
        if data.metadata()?.dev() == data.with_file_name(".").metadata()?.dev() {
            self.mount_on(&data)?;
        }
        Ok(VolumeFolder {
            path: data,
            is_read_only,
        })
    }

    fn mount_on(&self, target: &Path) -> io::Result<()> {
        let mut flags = MountFlags::empty();
        let mut own = Vec::new();
        for word in self.words() {
            if let Some((_, flag)) = FLAGS.iter().find(|(name, _)| *name == word) {
                flags |= *flag;
            } else if let Some(server) = word.strip_prefix("addr=") {
                // The kernel looks up no names.
                let address = (server, 0).to_socket_addrs()?.next();
                let address = address.ok_or(io::ErrorKind::HostUnreachable)?;
                own.push(format!("addr={}", address.ip()));
            } else {
                own.push(word.into());
            }
        }
        let own = CString::new(own.join(","))?;
        Ok(mount(&self.device, target, &self.kind, flags, &*own)?)
    }
}
