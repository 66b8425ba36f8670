//! Plans, clone3, the child that runs a plan, and the init.

pub mod seccomp;
