//! Compiles seccomp profiles into programs.
