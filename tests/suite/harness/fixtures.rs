//! Things to run: a busybox root, a bundle and the payload program.

use std::{fs, os::unix::fs::symlink, path::Path, process::Command, sync::LazyLock};

use super::{Launch, Rig, Value, json};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// The host path of `tests/payload/payload.rs` as a static program, built on first use. Where
/// there is no compiler, `SORTIE_TEST_PAYLOAD` names one that was built before.
pub fn payload() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        if let Ok(built) = std::env::var("SORTIE_TEST_PAYLOAD") {
            return built;
        }
        let source = format!("{REPOSITORY}/tests/payload/payload.rs");
        let texts = [&source, &source.replace("payload.rs", "files.rs")]
            .map(|path| fs::read(path).unwrap());
        let sum = crc32fast::hash(&texts.concat());
        let path = format!("{}/payload-{sum:08x}", env!("CARGO_TARGET_TMPDIR"));
        if !Path::new(&path).exists() {
            let work = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
            let mut rustc = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"));
            rustc.args(["--edition=2024", "-Ctarget-feature=+crt-static"]);
            rustc.args(["-Cpanic=abort", "-Cstrip=symbols", &source, "--out-dir"]);
            rustc.arg(work.path()).finish().ok();
            fs::rename(work.path().join("payload"), &path).unwrap();
        }
        path
    });
    &PATH
}

impl Rig {
    /// A value for `-v` that puts the payload at `/payload`, whatever the root.
    pub fn payload_volume(&self) -> String {
        format!("{}:/payload:ro", payload())
    }

    /// This rig's own root, with busybox and `payload` in `/bin`. A test may change it.
    pub fn rootfs(&self) -> String {
        let root = self.path("rootfs");
        if !Path::new(&root).exists() {
            self.fill_root("rootfs");
        }
        root
    }

    fn fill_root(&self, name: &str) {
        for folder in ["bin", "dev", "etc", "proc", "sys", "tmp"] {
            self.mkdir(&format!("{name}/{folder}"));
        }
        let bin = self.path(&format!("{name}/bin"));
        for (from, to) in [("/bin/busybox", "busybox"), (payload(), "payload")] {
            let to = format!("{bin}/{to}");
            self.command("cp").args([from, &to]).finish().ok();
        }
        let applets = self.command("/bin/busybox").arg("--list").finish().ok();
        for applet in applets.lines().filter(|applet| *applet != "busybox") {
            symlink("busybox", format!("{bin}/{applet}")).unwrap();
        }
    }

    /// A new bundle as `scripts/make-bundle` writes it, with `payload` in `/bin`, and its
    /// `config.json` changed by `edit`.
    pub fn bundle(&self, command: &[&str], edit: impl FnOnce(&mut Value)) -> String {
        let bundle = self.path(&format!("bundle-{:x}", fastrand::u32(..)));
        let mut make = self.command(format!("{REPOSITORY}/scripts/make-bundle"));
        make.arg(&bundle).finish().ok();
        let copy = format!("{bundle}/rootfs/bin/payload");
        self.command("cp").args([payload(), &copy]).finish().ok();
        let file = format!("{bundle}/config.json");
        let mut config: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        config["process"]["args"] = json!(command);
        edit(&mut config);
        fs::write(file, config.to_string()).unwrap();
        bundle
    }
}
