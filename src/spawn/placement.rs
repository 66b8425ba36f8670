//! The cgroups that a child starts in.

use std::{os::fd::OwnedFd, sync::Arc};

/// The default leaves a child in its parent's cgroups.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// A cgroup v2 directory, for `CLONE_INTO_CGROUP`.
    pub unified: Option<Arc<OwnedFd>>,
    /// cgroup v1 `tasks` files, to which the child writes `0`.
    pub tasks: Vec<Arc<OwnedFd>>,
}
