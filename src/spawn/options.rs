//! What a launch needs besides its blueprint: descriptors, and the way in which it is to start.

use std::{collections::BTreeMap, ffi::CStr, os::fd::OwnedFd, path::PathBuf, sync::Arc};

use super::Placement;
use crate::spec::{blueprint::Namespace, bundle::CgroupView};

pub type Shared = Arc<OwnedFd>;

#[derive(Debug, Default)]
pub struct Options {
    pub placement: Placement,
    /// Descriptors 0, 1 and 2. `None` is the container's own `/dev/null`.
    pub stdio: [Option<Shared>; 3],
    /// Descriptors 3 and up. Not together with `init`.
    pub preserved: Vec<Shared>,
    /// Namespaces to join, whatever the blueprint says of them. Each is a namespace or a pidfd.
    pub joins: BTreeMap<Namespace, Shared>,
    /// For a blueprint that enters its user namespace last: [one](super::user_namespace) with its maps.
    pub user_namespace: Option<Shared>,
    /// The host folder that the blueprint's overlay and `Scratch` mounts are in.
    pub scratch: PathBuf,
    pub base: Option<PreparedBase>,
    /// What a mount of type `cgroup` shows.
    pub cgroups: CgroupView,
    /// A Unix socket that gets the child's mount namespace, and then each of these directories in it.
    pub expose: Option<(Shared, &'static [&'static CStr])>,
    /// Run the command under the init, which leaves its [status](super::InitStatus) in this empty file.
    pub init: Option<Shared>,
    /// An empty file in which the child says [who it is](super::Identity::from_start_note), before it
    /// can execute the command. Without an init, nothing else tells that to whoever comes after a dead parent.
    /// A child whose set-up fails empties the file again.
    pub start_note: Option<Shared>,
    /// The seccomp filter may deny what the init needs, so it is to bind only the command.
    pub spare_the_init: bool,
    /// The seccomp filter is the default one, under which a thread of the launcher can work.
    pub inherit_filter: bool,
    /// The child is killed when this process ends.
    pub die_with_parent: bool,
    /// Where the child waits for its parent.
    pub gates: Vec<Gate>,
    /// Use the gated mode even if nothing else calls for it.
    pub fork: bool,
    /// A child that joins a PID namespace may use the fast mode all the same: it stays outside, and
    /// executes the relay, whose child enters. The filter must allow a plain fork.
    pub relay: bool,
    /// Copy the launcher's mount namespace and pivot in the copy, even if a minimal one would do.
    pub copy_mounts: bool,
    /// With `copy_mounts`, a root that is no host directory is put together on top of the scratch
    /// folder, where hooks can find it.
    pub root_on_scratch: bool,
    /// A Unix socket that gets the master of the blueprint's terminal.
    pub terminal_socket: Option<Shared>,
    /// A Unix socket that gets the seccomp listener, if the filter's flags ask for one.
    pub listener_socket: Option<Shared>,
    /// The child passes [`Gate::Held`] and then waits for a byte from here, not for its parent.
    pub hold: Option<Shared>,
    /// Enter the root by covering the old one, for a host on which `pivot_root` does not work.
    pub no_pivot: bool,
    pub keyring: Keyring,
    /// Where a program of the host starts, if that still exists.
    pub directory: Option<PathBuf>,
    /// What to execute, if the first of the process's arguments is only its name.
    pub program: Option<PathBuf>,
    pub trees: Trees,
}

/// A mount namespace in which a blueprint's [base](super::Plan::base) is already made.
#[derive(Clone, Debug)]
pub struct PreparedBase {
    pub namespace: Shared,
    /// Paths that exist in its root, and have no link in them.
    pub plain_paths: Arc<[PathBuf]>,
}

/// The [id-mapped mounts](super::mapped_trees) that the child cannot make by itself.
#[derive(Debug, Default)]
pub struct Trees {
    /// By their index among the blueprint's mounts.
    pub mounts: BTreeMap<usize, Shared>,
    /// The store of the root's layers.
    pub layers: Option<Shared>,
}

/// The child's session keyring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Keyring {
    #[default]
    Callers,
    /// An empty one that others share, for a child whose filter keeps it from adding a key. A user's
    /// quota of keyrings is too small for one each.
    Empty,
    Own,
}

/// A point in a plan, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    /// The final process exists, in all its namespaces but possibly that of its mounts.
    Namespaces,
    /// The mounts are made, and the root is not yet switched or read-only.
    Mounted,
    /// Only the exec is left.
    Ready,
    /// As `Ready`, and the command was found. The parent may exit.
    Held,
}

impl Gate {
    pub(super) const ALL: [Self; 4] = [Self::Namespaces, Self::Mounted, Self::Ready, Self::Held];
}
