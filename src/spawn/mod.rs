//! Plans, clone3, the child that runs a plan, and the init.

mod placement;
pub mod seccomp;

pub use placement::Placement;
