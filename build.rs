//! Compiles the init, which the sortie binary carries inside itself.
#![allow(clippy::disallowed_methods, clippy::disallowed_types)]

use std::{env, path::PathBuf, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=src/spawn/init");
    println!("cargo::rerun-if-changed=src/spawn/x86_64.rs");
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}"));
    let status = Command::new(variable("RUSTC"))
        .args(["src/spawn/init/program.rs", "--edition=2024", "--target"])
        .arg(variable("TARGET"))
        .args(["-Copt-level=s", "-Cpanic=abort", "-Clto", "-Cstrip=symbols"])
        .args(["-Crelocation-model=static", "-Crelro-level=off"])
        .args(["-Clink-arg=-nostdlib"])
        .args(["-Clink-arg=-nostartfiles", "-Clink-arg=-static", "-o"])
        .arg(PathBuf::from(variable("OUT_DIR")).join("init"))
        .status()
        .expect("cannot run rustc");
    assert!(status.success(), "cannot compile the init");
}
