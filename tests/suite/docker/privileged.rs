//! Privileged containers. They can change the host, so they run only in the guest.

use super::*;

/// Gives a container of [`IMAGE`] the programs of the host.
const HOSTS_PROGRAMS: &str = "-v /usr:/usr:ro -v /usr/lib:/lib:ro -v /usr/lib64:/lib64:ro -v /etc/alternatives:/etc/alternatives:ro";

#[test]
fn a_privileged_container_has_the_hosts_powers_and_runs_sortie_in_guest() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let job = "grep -E 'CapEff|Seccomp:' /proc/self/status | cut -f2; head -c1 /dev/vcs | wc -c
        grep -cE ' /sys(/fs/cgroup)? \\w+ rw' /proc/mounts; grep -c ' /proc/' /proc/mounts
        /sortie run --dir /data/dir --rootfs /box -m 32m cat /sys/fs/cgroup/memory.max";
    rig.write("job", job);
    let script = format!(
        "docker run --rm --privileged {HOSTS_PROGRAMS} -v {SORTIE}:/sortie:ro -v $PWD/rootfs:/box:ro --tmpfs /data:exec \\
            $BOX sh -c \"$(<job)\""
    );
    assert_eq!(
        host.slowly(&script),
        "000001ffffffffff\n0\n1\n2\n0\n33554432\n"
    );
    host.assert_empty();
}

#[test]
fn a_privileged_exec_has_all_capabilities_and_the_next_one_has_not_in_guest() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let script = "docker run -d --name c $BOX sleep 600 >/dev/null
        docker exec --privileged c ip link set lo mtu 9000; sortie exec c cat /sys/class/net/lo/mtu
        sortie exec c grep CapEff /proc/self/status | cut -f2";
    assert_eq!(host.slowly(script), "9000\n00000000a80425fb\n");
}

#[test]
#[ignore = "takes minutes; scripts/test --dockerd runs it"]
fn debians_dockerd_runs_a_container_inside_a_privileged_one_in_guest() {
    needs_client!("dockerd/usr/sbin/dockerd");
    let rig = Rig::new();
    let host = Host::new(&rig);
    // As in Docker's own image, the daemon first leaves the cgroup whose controllers it hands down.
    let daemon = "mkdir /sys/fs/cgroup/init; echo $$ >/sys/fs/cgroup/init/cgroup.procs
        sed 's/[^ ]*/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
        exec dockerd --data-root /data";
    rig.write("daemon", daemon);
    let script = format!(
        "docker run -d --name outer --privileged {HOSTS_PROGRAMS} -v {REPOSITORY}/target/dockerd/usr:/opt:ro \\
            -v $PWD/box.tar:/box.tar:ro --tmpfs /data:exec,dev,suid -e PATH=/opt/sbin:/opt/bin:/usr/sbin:/usr/bin:/bin \\
            $BOX /bin/sh -c \"$(<daemon)\" >/dev/null
        trap 'docker logs outer >&2; docker rm -f outer >/dev/null' EXIT
        until docker exec outer test -S /var/run/docker.sock; do docker top outer >/dev/null; sleep 2; done
        docker exec outer docker import /box.tar box >/dev/null
        docker exec outer docker run --rm -m 32m box sh -c 'cat /sys/fs/cgroup/memory.max; ls /sys/class/net'"
    );
    assert_eq!(host.slowly(&script), "33554432\neth0\nlo\n");
    host.assert_empty();
}
