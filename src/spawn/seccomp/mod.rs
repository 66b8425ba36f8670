//! Seccomp: a profile becomes a BPF program, quickly enough to compile at each start.

mod assemble;
mod cache;
mod default;
mod keyed;
mod numbers;
mod policy;
mod spans;
#[cfg(test)]
mod tests;

pub use cache::{Cache, default_filter};
pub(super) use keyed::{key, with_key};
pub use numbers::ABIS;
pub use policy::{ACTIONS, FLAGS, OPERATORS};

use crate::spec::{SpecError, blueprint::Filter, bundle::Profile};

/// `capabilities`, the bounding set, decides the `includes` and `excludes` of Docker's format.
pub fn compile(profile: &Profile, capabilities: u64) -> Result<Filter, SpecError> {
    let policy = policy::Policy::new(profile, capabilities)?;
    let instructions = assemble::program(&policy);
    if instructions.len() > libc::BPF_MAXINSNS as usize {
        return Err(SpecError(format!(
            "seccomp: the profile needs {} instructions and the kernel allows {}: use fewer conditions",
            instructions.len(),
            libc::BPF_MAXINSNS
        )));
    }
    Ok(Filter {
        instructions,
        flags: policy.flags,
    })
}
