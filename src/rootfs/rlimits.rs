//! The resource limits of a job that sets none, which are the same whoever has started sortie.

use std::sync::OnceLock;

use libc::{
    RLIMIT_CORE, RLIMIT_MEMLOCK, RLIMIT_MSGQUEUE, RLIMIT_NICE, RLIMIT_NOFILE, RLIMIT_RTPRIO,
    RLIMIT_SIGPENDING, RLIMIT_STACK,
};

use crate::{
    spawn,
    spec::{Ulimit, blueprint::Rlimit},
};

const NONE: u64 = u64::MAX;

fn wanted(resource: u32) -> (u64, u64) {
    match resource {
        RLIMIT_STACK => (8 << 20, NONE),
        RLIMIT_CORE => (0, NONE),
        RLIMIT_NOFILE => (1 << 16, 1 << 19),
        RLIMIT_MEMLOCK => (8 << 20, 8 << 20),
        RLIMIT_SIGPENDING => (1 << 15, 1 << 15),
        RLIMIT_MSGQUEUE => (819_200, 819_200),
        RLIMIT_NICE | RLIMIT_RTPRIO => (0, 0),
        _ => (NONE, NONE),
    }
}

/// A launcher that may not raise its own hard limits cannot grant more than those.
pub fn defaults() -> &'static [Rlimit] {
    static DEFAULTS: OnceLock<[Rlimit; Ulimit::NAMES.len()]> = OnceLock::new();
    DEFAULTS.get_or_init(|| {
        std::array::from_fn(|resource| {
            let (resource, (soft, hard)) = (resource as u32, wanted(resource as u32));
            let hard = spawn::grantable(resource, hard);
            Rlimit {
                resource,
                soft: soft.min(hard),
                hard,
            }
        })
    })
}
