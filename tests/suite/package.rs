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

#[test]
#[ignore = "needs the package of the last release; scripts/test --upgrade builds it"]
fn an_upgrade_of_the_package_spares_the_last_releases_containers_in_guest() {
    let rig = Rig::new();
    rig.rootfs();
    let systemd = Systemd::boot(&rig);
    let run = |script: &str| {
        let setting = format!(
            "set -e; unset SORTIE_DIR; PATH=/usr/bin:/usr/sbin:{REPOSITORY}/target/docker/bin
            export DOCKER_HOST=unix:///var/lib/sortie/docker.sock
            # A database of its own, since the host's is slow to read from the guest.
            apply() {{ dpkg --admindir $PWD/dpkg --force-depends \"$@\" >&2; }}
            packages={REPOSITORY}/target/packages"
        );
        systemd.session(&format!("{setting}\n{script}")).ok()
    };
    run("mount -t tmpfs state /var/lib; mkdir -p dpkg/{info,updates}; touch dpkg/status
        for unit in sortie sortie-containers; do
          printf '[Unit]\\nDefaultDependencies=no\\n' | install -Dm644 /dev/stdin /run/systemd/system/$unit.service.d/bare.conf
        done
        apply -i $packages/previous/*.deb; systemctl start sortie
        tar -C rootfs -c . | docker import - box");
    run(
        "count='echo mine >/file; i=0; while :; do i=$((i+1)); echo $i; sleep 1; done'
        docker run -d --name web --restart always -m 64m -v data:/data box sh -c \"$count\"
        docker run --name done box sh -c 'echo bye; exit 4' || [ $? = 4 ]
        sortie launch --id job --image box sh -c \"$count\"",
    );
    let states =
        "docker inspect -f '{{.State.Status}} {{.State.Pid}} {{.State.ExitCode}}' web done";
    let before = run(states);
    let old_version = run("sortie --version");

    run("apply -i $packages/current/*.deb");
    assert_ne!(run("sortie --version"), old_version);
    let front = "readlink /proc/$(systemctl show -P MainPID sortie)/exe";
    assert_eq!(run(front), "/usr/bin/sortie\n");
    assert_eq!(run(states), before);
    let files = "docker exec web cat /file; sortie exec job cat /file; docker logs done";
    assert_eq!(run(files), "mine\nmine\nbye\n");
    for log in [run("docker logs web"), run("sortie logs job")] {
        let numbers = Vec::from_iter(log.lines().map(|line| line.parse::<usize>().unwrap()));
        assert_eq!(numbers, Vec::from_iter(1..=numbers.len().max(2)));
    }
    let again = "docker restart -t 0 web >/dev/null; docker exec web ls /file";
    assert_eq!(run(again), "/file\n");

    run("apply -r sortie");
    assert_eq!(run("find /sys/fs/cgroup -name 'sortie*'"), "");
}
