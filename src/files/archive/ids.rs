//! Translates the ids in a file's attributes between a container and the host.

use std::{io, os::fd::AsFd};

use rustix::{
    fs::{Gid, Uid},
    thread,
};

use super::{Attributes, Owner, attributes::PRIVILEGED};
use crate::{ring, spec::blueprint::IdMap};

/// A file capability of revision 3 is one of revision 2, followed by the id of its namespace's root.
const CAPABILITY_BYTES: usize = 20;
const ACL_USER: u8 = 2;
const ACL_GROUP: u8 = 8;

/// An id that is in no range stays as it is.
#[derive(Clone, Debug, Default)]
pub struct IdMaps {
    pub users: Vec<IdMap>,
    pub groups: Vec<IdMap>,
}

impl IdMaps {
    /// Those of the process whose directory in `/proc` this is.
    pub async fn of_process(process: impl AsFd) -> io::Result<Self> {
        let read = async |name| {
            let text = ring::read_file(&process, name).await?;
            let numbers = Vec::from_iter(text.split_whitespace().flat_map(str::parse));
            let range = |&[container, host, size]: &[u32; 3]| IdMap {
                container,
                host,
                size,
            };
            io::Result::Ok(numbers.as_chunks().0.iter().map(range).collect())
        };
        Ok(Self {
            users: read("uid_map").await?,
            groups: read("gid_map").await?,
        })
    }

    /// Takes this process's user and group for root. An unprivileged store has no other owners.
    pub fn own_as_root() -> Self {
        let root = |host| {
            vec![IdMap {
                container: 0,
                host,
                size: 1,
            }]
        };
        Self {
            users: root(rustix::process::geteuid().as_raw()),
            groups: root(rustix::process::getegid().as_raw()),
        }
    }

    pub(super) fn to_host(&self, attributes: Attributes) -> Attributes {
        self.translate(attributes, to_host)
    }

    pub(super) fn to_container(&self, attributes: Attributes) -> Attributes {
        self.translate(attributes, |ranges, id| {
            let inside = |range: &IdMap| {
                let offset = id
                    .checked_sub(range.host)
                    .filter(|offset| *offset < range.size)?;
                Some(range.container + offset)
            };
            ranges.iter().find_map(inside).unwrap_or(id)
        })
    }

    fn translate(&self, mut attributes: Attributes, map: fn(&[IdMap], u32) -> u32) -> Attributes {
        let Owner { uid, gid } = &mut attributes.owner;
        (*uid, *gid) = (map(&self.users, *uid), map(&self.groups, *gid));
        for (name, value) in &mut attributes.xattrs {
            if name == "security.capability"
                && let Some(Ok(root)) = value.get(CAPABILITY_BYTES..).map(TryInto::try_into)
                && map(&self.users, u32::from_le_bytes(root)) == 0
            {
                value.truncate(CAPABILITY_BYTES);
                value[3] = 2;
            } else if name.as_encoded_bytes().starts_with(b"system.posix_acl_") {
                // A version, and then entries of a tag, permissions and an id.
                let entries = value.get_mut(4..).unwrap_or_default().as_chunks_mut::<8>();
                for [tag, _, _, _, id @ ..] in entries.0 {
                    let ranges = match *tag {
                        ACL_USER => &self.users,
                        ACL_GROUP => &self.groups,
                        _ => continue,
                    };
                    *id = map(ranges, u32::from_le_bytes(*id)).to_le_bytes();
                }
            }
        }
        attributes
    }

    /// Makes the calling thread create files as an id of the container, for good, and keeps its
    /// capabilities. An id-mapped mount takes no file from an id that it does not map.
    pub(super) fn assume(&self) -> io::Result<()> {
        let (Some(users), Some(groups)) = (self.users.first(), self.groups.first()) else {
            return Ok(());
        };
        // It is asked here at the latest, while this thread is still root.
        if !*PRIVILEGED || (users.host, groups.host) == (0, 0) {
            return Ok(());
        }
        let capabilities = thread::capabilities(None)?;
        thread::set_thread_res_gid(None, Gid::from_raw(groups.host), None)?;
        thread::set_thread_res_uid(None, Uid::from_raw(users.host), None)?;
        Ok(thread::set_capabilities(None, capabilities)?)
    }
}

fn to_host(ranges: &[IdMap], id: u32) -> u32 {
    IdMap::to_host(ranges, id).unwrap_or(id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn owners_capabilities_and_access_lists_lose_the_ids_of_the_host() {
        let ranges = vec![IdMap {
            container: 0,
            host: 1000,
            size: 10,
        }];
        let maps = IdMaps {
            users: ranges.clone(),
            groups: ranges,
        };
        let capability =
            |revision, root: &[u8]| [&[1, 0, 0, revision][..], &[7; 16], root].concat();
        let list = |id: u32| [&[2, 0, 0, 0, ACL_USER, 0, 6, 0][..], &id.to_le_bytes()].concat();
        let seen = maps.to_container(Attributes {
            owner: Owner { uid: 1003, gid: 77 },
            xattrs: vec![
                (
                    "security.capability".into(),
                    capability(3, &1000u32.to_le_bytes()),
                ),
                ("system.posix_acl_access".into(), list(1005)),
            ],
            ..Attributes::default()
        });
        assert_eq!(seen.owner, Owner { uid: 3, gid: 77 });
        assert_eq!(seen.xattrs[0].1, capability(2, &[]));
        assert_eq!(seen.xattrs[1].1, list(5));
    }
}
