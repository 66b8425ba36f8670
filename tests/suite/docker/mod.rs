//! Docker's API: with its real clients against a registry on loopback, and by hand.

mod api;
mod builders;
mod builds;
mod command;
mod compose;
mod defaults;
mod faults;
mod fields;
mod harnesses;
mod images;
mod neighbours;
mod one_product;
mod privileged;
mod python;
mod schedulers;
mod upgrade;

use std::process::Command;

use crate::{
    harness::*,
    images::registry,
    server::{Api, Server},
};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");
const IMAGE: &str = "127.0.0.1:5000/box";

/// Skips the test unless `scripts/test` has installed this program below `target`.
macro_rules! needs_client {
    ($path:literal) => {
        needs!(
            "docker-registry",
            "skopeo",
            concat!(env!("CARGO_MANIFEST_DIR"), "/target/", $path)
        )
    };
}
use needs_client;

/// A server, and a registry that has [`IMAGE`].
struct Host<'a> {
    rig: &'a Rig,
    server: Server<'a>,
    /// On the second socket.
    api: Api,
    _registry: Process,
}

impl<'a> Host<'a> {
    fn new(rig: &'a Rig) -> Self {
        Self::with_flags(rig, &[])
    }

    fn with_flags(rig: &'a Rig, flags: &[&str]) -> Self {
        rig.tmpfs("/run/sortie-cni", "");
        // Where skopeo keeps its cache.
        rig.tmpfs("/var/lib", "");
        let host = Self {
            rig,
            _registry: registry::serve(rig, "127.0.0.1:5000", ""),
            server: rig.serve(&[&["--engines", "2"], flags].concat()),
            api: Api {
                socket: format!("{}/docker.sock", rig.dir),
            },
        };
        rig.write(
            "rootfs.in/etc/passwd",
            "root:x:0:0::/root:/bin/sh\nme:x:1000:1000::/home:/bin/sh\n",
        );
        rig.write("rootfs.in/data/seed", "from the image\n");
        rig.rootfs();
        host.sh(&format!(
            "cp -r rootfs.in/. rootfs; tar -C rootfs -cf box.tar .
            skopeo copy -q --dest-tls-verify=false tarball:box.tar docker://{IMAGE}"
        ));
        host
    }

    /// It also has the image `deb:12`, of this host's Debian packages, whose user `dev` may use sudo.
    fn with_debian(rig: &'a Rig) -> Self {
        // First, since dpkg's records are in /var/lib, which is then hidden.
        let mut pack = rig.command("bash");
        pack.arg("-c").arg(format!("{REPOSITORY}/tests/real_roots/pack adduser diffutils git gzip iputils-ping mawk ncurses-base python3 sudo tmux >deb.tar"));
        pack.start().finish_slowly().ok();
        let host = Self::new(rig);
        host.slowly(
            r#"mkdir -p more/{etc/sudoers.d,home/dev,root,tmp,usr/local/bin}; chmod 1777 more/tmp; chown 1500:1500 more/home/dev
            tar -C more -xf deb.tar etc/passwd etc/group etc/shadow
            echo dev:x:1500:1500::/home/dev:/bin/bash >>more/etc/passwd
            echo dev:x:1500: >>more/etc/group
            echo 'dev:*:::::::' >>more/etc/shadow
            echo 'dev ALL=(ALL) NOPASSWD: ALL' >more/etc/sudoers.d/dev
            ln -s /usr/bin/python3 more/usr/local/bin/python; ln -s /bin/busybox more/usr/local/bin/ip
            install -D /bin/busybox more/usr/bin/busybox
            tar -C more --numeric-owner -rf deb.tar etc home root tmp usr
            sortie image import deb.tar deb:12; rm deb.tar"#
        );
        host
    }

    /// As [`sh`](Self::sh), for a script that may take minutes.
    #[track_caller]
    fn slowly(&self, script: &str) -> String {
        self.script(script).start().finish_slowly().ok()
    }

    /// With the clients on its `PATH`, and the image's name in `$BOX`.
    fn command(&self, program: &str) -> Command {
        let (mut command, path) = (self.rig.command(program), std::env::var("PATH").unwrap());
        let (own, _) = SORTIE.rsplit_once('/').unwrap();
        command.env(
            "PATH",
            format!("{REPOSITORY}/target/docker/bin:{REPOSITORY}/target/python/bin:{own}:{path}"),
        );
        command.env("DOCKER_HOST", format!("unix://{}", self.api.socket));
        command
            .env("DOCKER_CONFIG", self.rig.path("client"))
            .env("NO_PROXY", "*")
            .env("BOX", IMAGE);
        command
    }

    fn script(&self, script: &str) -> Command {
        let mut shell = self.command("bash");
        shell.args(["-euo", "pipefail", "-c", script]);
        shell
    }

    /// What a script prints, which must succeed.
    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.script(script).finish().ok()
    }

    #[track_caller]
    fn refuses(&self, script: &str, code: i32, words: &str) {
        self.script(script).finish().says(code, words);
    }

    /// With every container removed, nothing of one is left in the directory.
    #[track_caller]
    fn assert_empty(&self) {
        wait_until("the containers to go", || {
            self.api.get("/containers/json?all=1").is(200) == json!([])
        });
        let left =
            "find dir/containers dir/layers dir/service/lease=* -name +open -prune -o -print";
        let left = format!("{left} 2>/dev/null | grep -vx 'dir/containers\\|dir/layers' || true");
        assert_eq!(self.sh(&left), "");
    }
}
