//! The network of a running container, for another that shares nothing else with it.

use std::{collections::BTreeMap, fs, io::ErrorKind, path::PathBuf};

use super::{Resources, namespaces};
use crate::{
    network::{Reach, write_names},
    rootfs::{self, NAME_FILES},
    spawn::Shared,
    spec::{
        Failure, Spec, Stage,
        blueprint::{Namespace, Process},
    },
};

/// It stays usable after its owner has ended.
pub struct SharedNetwork {
    /// Empty on the host's network. Without root, it has the user namespace that owns the network too.
    joins: BTreeMap<Namespace, Shared>,
    pub(super) hostname: String,
    /// The owner's folder, which has its name files unless it has only loopback.
    folder: PathBuf,
    /// The uid and gid of the owner's process.
    user: Option<(u32, u32)>,
}

impl SharedNetwork {
    pub fn of(owner: &Resources) -> Result<Self, Failure> {
        let id = &owner.id;
        let ended = || {
            Failure::new(
                Stage::Queued,
                format!("{id}, whose network it shares, has ended"),
            )
        };
        let running = owner.running().ok_or_else(ended)?;
        // Neither its namespace nor its root may go to a third container.
        owner.keep_from_recycling();
        let joins = namespaces::to_join(running.child().pid());
        // Only if the process still lives was the pid its own when the namespaces were opened.
        if running.child().has_ended() {
            return Err(ended());
        }
        let mut joins = joins.map_err(Stage::Queued.cannot("open the shared network"))?;
        let needs_user =
            joins.contains_key(&Namespace::Network) && !rustix::process::geteuid().is_root();
        joins.retain(|kind, _| {
            *kind == Namespace::Network || (*kind == Namespace::User && needs_user)
        });
        let default = || rootfs::hostname(&owner.spec, owner.spec.id.as_ref().unwrap_or(id));
        let hostname = owner.hostname().unwrap_or_else(default);
        Ok(Self {
            joins,
            hostname,
            folder: owner.folder.clone(),
            user: owner.process().map(|process| (process.uid, process.gid)),
        })
    }

    pub(super) fn is_hosts(&self) -> bool {
        self.joins.is_empty()
    }

    /// Gives the container in `folder` its name files, and returns the namespaces that it is to join.
    pub(super) fn join(
        self,
        folder: &std::path::Path,
        process: &Process,
    ) -> Result<BTreeMap<Namespace, Shared>, Failure> {
        if self.joins.contains_key(&Namespace::User)
            && self.user != Some((process.uid, process.gid))
        {
            let message = "without root, containers that share a network need the same `user`";
            return Err(Failure::new(Stage::Isolating, message));
        }
        // A hard link shows the owner's later changes, and outlasts its removal.
        for name in NAME_FILES {
            match fs::hard_link(self.folder.join(name), folder.join(name)) {
                Err(error) if error.kind() == ErrorKind::NotFound && name == NAME_FILES[0] => {
                    let reach = if self.is_hosts() {
                        Reach::Host
                    } else {
                        Reach::Loopback
                    };
                    write_names(folder, &self.hostname, reach, &Spec::default())?;
                    break;
                }
                linked => linked.map_err(Stage::Isolating.cannot("share the name files"))?,
            }
        }
        Ok(self.joins)
    }
}
