//! The Debian package and its systemd units.

use crate::{harness::*, systemd::Systemd};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_package_has_programs_that_run_and_their_manuals() {
    needs!("dpkg-deb", "strip");
    let rig = Rig::new();
    let (programs, _) = SORTIE.rsplit_once('/').unwrap();
    let unpack = format!("dpkg-deb -x $({REPOSITORY}/scripts/make-deb --from {programs} .) root");
    rig.shell(&unpack).ok();
    assert_eq!(
        rig.shell("root/usr/bin/sortie run echo hello").ok(),
        "hello\n"
    );
    rig.shell("root/usr/bin/sortie-oci features").ok();
    rig.shell("zgrep -q 'max\\\\-output' root/usr/share/man/man1/sortie-run.1.gz")
        .ok();
    let complete = "source root/usr/share/bash-completion/completions/sortie
        COMP_WORDS=(sortie batch --pin) COMP_CWORD=2; _sortie sortie --pin batch; echo $COMPREPLY";
    assert_eq!(rig.shell(complete).ok(), "--pin-cpus\n");
}

/// One test, because a boot takes a while.
#[test]
fn restarting_the_unit_spares_containers_in_guest() {
    needs!("/lib/systemd/systemd", "dbus-daemon");
    let rig = Rig::new();
    let systemd = Systemd::boot(&rig);
    let script = format!(
        "set -ex; unset SORTIE_DIR
        for unit in sortie sortie-containers; do
          install -D -m 644 -t /run/systemd/system {REPOSITORY}/scripts/package/$unit.service
          mkdir /run/systemd/system/$unit.service.d
          printf '[Unit]\\nDefaultDependencies=no\\n' >/run/systemd/system/$unit.service.d/bare.conf
        done
        install -D -t /etc/sortie {REPOSITORY}/scripts/package/server.toml
        mount -t tmpfs state /var/lib; ln -sf {SORTIE} /usr/bin/sortie
        systemctl daemon-reload; systemctl start sortie
        sortie launch --id job -m 64m sh -c 'trap \"exec tail /dev/zero\" USR1; touch ready; sleep 600 & wait'
        until [ -e /var/lib/sortie/containers/job/sandbox/ready ]; do sleep 0.1; done
        systemctl restart sortie
        sortie ls -q --state running
        sortie kill --signal USR1 job >/dev/null; sortie wait job || sortie ls -q --outcome out_of_memory
        sortie launch --id later -m 64m true; sortie wait later
        sortie shutdown; systemctl stop sortie-containers"
    );
    let printed = systemd.session(&script).ok();
    assert_eq!(
        printed.split_whitespace().collect::<Vec<_>>(),
        ["job", "job", "job", "later"]
    );
}
