//! Compiles the init, which the sortie binary carries inside itself, and links `sortie-oci`
//! statically.
#![allow(clippy::disallowed_methods, clippy::disallowed_types)]

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

fn main() {
    println!("cargo::rerun-if-changed=src/spawn/init");
    println!("cargo::rerun-if-changed=src/spawn/arch");
    let out = PathBuf::from(variable("OUT_DIR"));
    compile_init(&out);
    for argument in static_link_arguments(&out.join("static")).unwrap_or_default() {
        println!("cargo::rustc-link-arg-bin=sortie-oci={argument}");
    }
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

fn rustc(source: &Path, output: &Path) -> Command {
    let mut command = Command::new(variable("RUSTC"));
    command.args(["--edition=2024", "--target", &variable("TARGET")]);
    command.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    command.arg(source).arg("-o").arg(output);
    command
}

fn compile_init(out: &Path) {
    let status = rustc(Path::new("src/spawn/init/program.rs"), &out.join("init"))
        .args(["-Copt-level=s", "-Cpanic=abort", "-Clto", "-Cstrip=symbols"])
        .args(["-Crelocation-model=static", "-Crelro-level=off"])
        .args(["-Clink-arg=-nostdlib"])
        .args(["-Clink-arg=-nostartfiles", "-Clink-arg=-static"])
        .status()
        .expect("cannot run rustc");
    assert!(status.success(), "cannot compile the init");
}

/// `sortie-oci` starts twice for a container, and loading libraries would be an eighth of its time.
/// Cargo cannot set `crt-static` for one binary, so linker scripts stand in for the shared
/// libraries that rustc asks for. Gives nothing where the static C library is not installed.
fn static_link_arguments(folder: &Path) -> Option<Vec<String>> {
    fs::create_dir_all(folder).ok()?;
    for name in ["c", "dl", "gcc_s", "m", "pthread", "rt", "util"] {
        let archive = name.replace("gcc_s", "gcc_eh");
        let script = format!("GROUP(-l:lib{archive}.a -l:libgcc_eh.a -l:libgcc.a)");
        fs::write(folder.join(format!("lib{name}.so")), script).ok()?;
    }
    let arguments = vec!["-static-pie".into(), format!("-L{}", folder.display())];
    let (source, probe) = (folder.join("probe.rs"), folder.join("probe"));
    fs::write(&source, "fn main() {}").ok()?;
    let flags = variable("CARGO_ENCODED_RUSTFLAGS");
    let succeeds = |command: &mut Command| command.output().is_ok_and(|it| it.status.success());
    let links = succeeds(
        rustc(&source, &probe)
            .args(flags.split_terminator('\x1f'))
            .args(arguments.iter().map(|it| format!("-Clink-arg={it}"))),
    );
    let is_cross = variable("HOST") != variable("TARGET");
    (links && (is_cross || succeeds(&mut Command::new(probe)))).then_some(arguments)
}
