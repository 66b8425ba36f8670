//! The integration tests: the real programs against the real kernel, as one binary so that it is
//! linked once. `docs/contributing.md` says how to run and to write them.

// Tests start programs in the ordinary way.
#![allow(clippy::disallowed_methods)]

#[macro_use]
mod harness;

mod api;
mod batch;
mod batch_pods;
mod builds;
mod bundle;
mod calls;
mod cdi;
mod cgroups;
mod destroy;
mod docker;
mod docker_words;
mod doctor;
mod examples;
mod exec;
mod files;
mod hung_paths;
mod images;
mod inputs;
mod isolation;
mod kubernetes;
mod like_docker;
mod limits;
mod manual;
mod neighbours;
mod networks;
mod oci;
mod oom;
mod outages;
mod output;
mod package;
mod pods;
mod ports;
mod real_roots;
mod records;
mod recovery;
mod recycled_roots;
mod results;
mod rootless;
mod roots;
mod roots_disk;
mod run;
mod seccomp;
mod secrets;
mod server;
mod shared_networks;
mod signals;
mod snapshots;
mod sweeps;
mod systemd;
mod undone_roots;
mod userns;
mod volumes;
