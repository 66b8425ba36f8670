//! A Linux container launcher. The stable interfaces are the command lines, the HTTP API and the
//! stored formats; this library only carries the two programs.

mod cgroup;
mod cli;
mod files;
mod image;
mod network;
mod oci;
mod ring;
mod server;
mod spawn;
mod spec;
