//! Seccomp: a profile becomes a BPF program, quickly enough to compile at each start.

mod assemble;
mod cache;
mod default;
mod keyed;
mod policy;
mod spans;
#[cfg(test)]
mod tests;

pub use cache::{Cache, default_filter};
pub(super) use keyed::{key, with_key};
pub use policy::{ACTIONS, FLAGS, OPERATORS};

use super::arch::{HOST, Processor};
use crate::spec::{SpecError, blueprint::Filter, bundle::Profile};

/// The ABIs of this processor, as a profile names them.
pub fn architectures() -> Vec<&'static str> {
    HOST.abis.iter().map(|abi| abi.name).collect()
}

/// `capabilities`, the bounding set, decides the `includes` and `excludes` of Docker's format.
pub fn compile(profile: &Profile, capabilities: u64) -> Result<Filter, SpecError> {
    compile_for(HOST, profile, capabilities)
}

fn compile_for(
    processor: &Processor,
    profile: &Profile,
    capabilities: u64,
) -> Result<Filter, SpecError> {
    let policy = policy::Policy::new(processor, profile, capabilities)?;
    let instructions = assemble::program(processor, &policy);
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
