//! Users and groups, by the files of the container's own root and never the host's.

use std::{
    fs::File,
    io::{self, Read},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, Mode, OFlags, ResolveFlags},
    io::Errno,
};

use super::{failure, refusal, tree::by_descriptor};
use crate::{
    files::{Owner, layers::Layers, root::open_in_root_with},
    spec::{Failure, text::printable},
};

const MAX_FILE_BYTES: u64 = 4 << 20;
/// `NGROUPS_MAX`.
const MAX_GROUPS: usize = 65_536;

/// The content of `/etc/passwd` and `/etc/group`.
#[derive(Debug, Default)]
pub struct Accounts {
    pub passwd: String,
    pub group: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    /// The primary one first.
    pub groups: Vec<u32>,
    /// If the root knows the user.
    pub home: Option<String>,
}

/// The highest number means "no change" to the kernel, which would leave the job root.
fn id(text: &str) -> Option<u32> {
    let digits = text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|&id| digits && id != u32::MAX)
}

/// The name, the number and the further fields of each line that has them.
fn rows(file: &str) -> impl Iterator<Item = (&str, u32, std::str::Split<'_, char>)> {
    file.lines()
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| {
            let mut fields = line.trim().split(':');
            Some((fields.next()?, id(fields.nth(1)?)?, fields))
        })
}

impl Accounts {
    /// From `layers`, topmost first.
    pub fn read(layers: &[PathBuf]) -> Result<Self, Failure> {
        let read = |name| {
            read_topmost(layers, name)
                .map_err(|error| failure(format!("cannot read the root's {name}"), error))
        };
        Ok(Self {
            passwd: read("/etc/passwd")?,
            group: read("/etc/group")?,
        })
    }

    /// Resolves `USER[:GROUP]` as Docker does. No user is root, and a number needs no entry.
    pub fn find(&self, text: &str) -> Result<Account, Failure> {
        let (user, group) = text.split_once(':').unwrap_or((text, ""));
        let user = user.trim();
        let group = group.trim();
        let number = if user.is_empty() { Some(0) } else { id(user) };
        let mut row = rows(&self.passwd)
            .find(|(name, uid, _)| number.map_or(*name == user, |number| *uid == number));
        let uid = (row.as_ref().map(|row| row.1))
            .or(number)
            .or((user == "root").then_some(0))
            .ok_or_else(|| unknown("user", user, "passwd"))?;
        let own_gid = row.as_mut().and_then(|(_, _, rest)| id(rest.next()?));
        let home = row.as_mut().and_then(|(_, _, rest)| rest.nth(1));
        let groups = match group {
            "" => self.groups_of(row.map(|row| row.0), own_gid.unwrap_or(0)),
            name => vec![self.gid(name)?],
        };
        Ok(Account {
            uid,
            gid: groups[0],
            groups,
            home: home
                .filter(|home| !home.is_empty() && !home.contains('\0'))
                .map(Into::into),
        })
    }

    pub fn gid(&self, name: &str) -> Result<u32, Failure> {
        id(name)
            .or_else(|| rows(&self.group).find(|row| row.0 == name).map(|row| row.1))
            .or((name == "root").then_some(0))
            .ok_or_else(|| unknown("group", name, "group"))
    }

    fn groups_of(&self, user: Option<&str>, primary: u32) -> Vec<u32> {
        let others = rows(&self.group).filter_map(|(_, gid, mut rest)| {
            let member = rest
                .next()?
                .split(',')
                .any(|name| Some(name.trim()) == user);
            (member && gid != primary).then_some(gid)
        });
        [primary]
            .into_iter()
            .chain(others)
            .take(MAX_GROUPS)
            .collect()
    }
}

/// It begins as in Docker, since clients match on those words.
fn unknown(kind: &str, name: &str, file: &str) -> Failure {
    let name = printable(name);
    refusal(format!(
        "unable to find {kind} {name:.64}: no matching entries in {file} file (give a name from the \
         root's /etc/{file}, or a number below 4294967295)"
    ))
}

/// Links are resolved as if the layers were the root. Anything but a regular file reads as empty and
/// is never opened, since a FIFO or a device could hang.
fn read_topmost(layers: &[PathBuf], path: &str) -> io::Result<String> {
    // A single directory may be changing, so only the kernel can follow its links safely.
    let found = match layers {
        [only] => Some(find_in(only, path.as_ref())),
        _ => Layers(layers.into()).follow(path.as_ref())?.map(|file| {
            fs::open(
                file.on_host,
                OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
            )
        }),
    };
    let found = match found {
        None | Some(Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV)) => {
            return Ok(String::new());
        }
        Some(found) => File::from(found?),
    };
    let metadata = found.metadata()?;
    if !metadata.is_file() {
        return Ok(String::new());
    }
    if metadata.len() > MAX_FILE_BYTES {
        return Err(io::Error::other("it is over the limit of 4 MiB"));
    }
    let mut bytes = Vec::with_capacity(metadata.len() as usize);
    File::open(by_descriptor(&found))?
        .take(metadata.len())
        .read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn find_in(layer: &Path, path: &Path) -> Result<OwnedFd, Errno> {
    let root = fs::open(
        layer,
        OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    open_in_root_with(&root, path, OFlags::PATH, ResolveFlags::NO_XDEV)
}

/// Who `user` is in the open root of a container. It blocks.
pub fn owner_in(root: &OwnedFd, user: &str) -> Result<Owner, Failure> {
    let Account { uid, gid, .. } = Accounts::read(&[by_descriptor(root)])?.find(user)?;
    Ok(Owner { uid, gid })
}
