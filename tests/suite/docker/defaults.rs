//! What a job can do inside a Docker container that asks for nothing, and what it cannot.

use super::*;

#[test]
fn root_has_dockers_capabilities_and_files_and_the_hosts_proc_is_out_of_reach() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let job = r#"grep -E 'CapEff|NoNewPrivs' /proc/self/status | cut -f2
        ping -c1 127.0.0.1 >/dev/null && echo ping
        mknod /tmp/null c 1 3 && echo x >/tmp/null && echo mknod
        mknod /tmp/disk b 7 0 && head -c1 /tmp/disk 2>&1 | grep -c 'not permitted'
        for name in hosts hostname resolv.conf; do echo mine >>/etc/$name; tail -n1 /etc/$name; done
        ls /.dockerenv; readlink /etc/mtab; cat /proc/self/uid_map | wc -l
        echo 500 >/proc/self/oom_score_adj || echo 1000 >/proc/self/oom_score_adj
        for path in /proc/[a-z]*; do
            [ -L $path -o -c $path ] || ! chmod $(stat -c %a $path) $path 2>/dev/null || echo reached $path
        done
        { cat /proc/sys/vm/swappiness >/proc/sys/vm/swappiness; } 2>&1 | grep -c Read-only"#;
    rig.write("job", job);
    for network in ["none", "bridge", "none", "bridge"] {
        assert_eq!(
            host.sh(&format!(
                "docker run --rm --network {network} $BOX sh -c \"$(<job)\""
            )),
            "00000000a80425fb\n0\nping\nmknod\n1\nmine\nmine\nmine\n/.dockerenv\n/proc/mounts\n1\n1\n"
        );
    }
    let dropped = "docker run --rm --cap-drop net_raw --security-opt no-new-privileges $BOX \
        grep -E 'CapBnd|NoNewPrivs' /proc/self/status | cut -f2";
    assert_eq!(host.sh(dropped), "00000000a80405fb\n1\n");
    host.assert_empty();
}

#[test]
fn a_mode_that_root_changes_in_proc_net_reaches_no_later_container() {
    let rig = Rig::new();
    let job = |script: &str, network: &str| json!({"command": ["sh", "-c", script], "network": network, "cap_add": ["NET_RAW", "MKNOD"]});
    let server = rig.serve(&["--engines", "1"]);
    let run = |script, network| {
        let status = server.call("POST", "/v1/containers?wait=finished", job(script, network));
        status.is(201)
    };
    for network in ["none", "bridge"] {
        let look = "stat -c %a /proc/net/udp";
        wait_until("a namespace that is used again", || {
            run(look, network)["recycled"]
                .to_string()
                .contains("network")
        });
        for _ in 0..4 {
            assert_eq!(run("chmod 400 /proc/net/udp", network)["exit_code"], 0);
            assert_eq!(log(&run(look, network), "stdout"), "444\n");
        }
    }
}

#[test]
fn sudo_and_file_capabilities_work_unless_the_server_is_strict() {
    needs_client!("docker/bin/docker");
    needs!("sudo", "setcap");
    let rig = Rig::new();
    let host = Host::with_debian(&rig);
    let script = "docker run -d --name c -u dev deb:12 sh -c 'sudo id -u; sleep 600' >/dev/null
        docker exec c sudo sh -c 'cp /bin/cat /usr/local/cat; chmod 600 /etc/sudoers.d/README; echo secret >/root/f; chmod 600 /root/f'
        setcap cap_dac_override+ep /proc/$(docker inspect -f {{.State.Pid}} c)/root/usr/local/cat
        docker exec c /usr/local/cat /root/f; docker exec -t c sudo id -un
        until docker logs c | grep .; do :; done; docker rm -f c >/dev/null";
    assert_eq!(host.sh(script), "secret\nroot\r\n0\n");
    let own = "sortie run --image deb:12 -u dev";
    assert_eq!(
        host.sh(&format!(
            "{own} --security-opt no-new-privileges=false sudo id -u"
        )),
        "0\n"
    );
    host.refuses(&format!("{own} sudo id -u"), 1, "no new privileges");
}

#[test]
fn a_strict_server_gives_dockers_containers_its_own_defaults() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::with_flags(&rig, &["--strict-docker"]);
    let job = "grep -E \"CapEff|NoNewPrivs\" /proc/self/status | cut -f2; touch /etc/hosts || echo kept; ls /.dockerenv";
    assert_eq!(
        host.sh(&format!("docker run --rm $BOX sh -c '{job}'")),
        "00000000a00405fb\n1\nkept\n/.dockerenv\n"
    );
}

#[test]
fn the_pid_and_ipc_namespaces_of_a_container_are_joined_from_any_engine() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    // Each launch goes to the engine with the fewest containers.
    let script = "for name in a b; do
            docker run -d --name $name $BOX sh -c \"echo $name >/dev/shm/f; exec sleep 60$((16#$name))\" >/dev/null
            until docker exec $name test -s /dev/shm/f; do :; done
        done
        docker restart -t0 b >/dev/null; until docker exec b test -s /dev/shm/f; do :; done
        for pair in a:b b:a; do
            docker run --rm --init --network container:a --pid container:${pair%:*} --ipc container:${pair#*:} $BOX \\
                sh -c 'xargs -0 </proc/1/cmdline; cat /dev/shm/f; readlink /proc/self/ns/ipc' >seen
            head -2 seen; [ $(tail -1 seen) = $(docker exec ${pair#*:} readlink /proc/1/ns/ipc) ]
        done
        docker run -d --name c --pid container:a $BOX sleep 600 >/dev/null; docker rm -f a; docker wait c";
    assert_eq!(host.sh(script), "sleep 6010\nb\nsleep 6011\na\na\n137\n");
    host.refuses("docker start c", 1, "not a running container");
    host.sh("docker rm -f b c");
    host.assert_empty();
}

#[test]
fn the_hosts_cgroup_namespace_a_cgroup_parent_and_masks_are_as_asked() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let parent = format!("{}/given", rig.cgroup_parent);
    let script = format!(
        "id=$(docker run -d --cgroupns host --userns host --cgroup-parent {parent} -m 32m $BOX sleep 600)
        docker exec $id grep -E 'memory|^0::' /proc/1/cgroup | cut -d: -f3 | sort -u | sed s/$id/ID/
        docker rm -f $id >/dev/null"
    );
    assert_eq!(host.sh(&script), format!("{parent}/ID\n"));
    for folder in rig.cgroup_folders() {
        let _ = std::fs::remove_dir(folder.join("given"));
    }
    let unmasked = "docker run --rm $@ $BOX sh -c 'test -s /proc/interrupts || head -c1 /proc/interrupts | wc -c'";
    let script =
        format!("look() {{ {unmasked}; }}; look; look --security-opt systempaths=unconfined");
    assert_eq!(host.sh(&script), "0\n1\n");
    let paths = json!({"MaskedPaths": ["/data/seed"], "ReadonlyPaths": ["/tmp"]});
    host.create("own", "wc -c </data/seed; touch /tmp/f || echo kept", paths);
    assert_eq!(host.sh("docker start -a own"), "0\nkept\n");
}

#[test]
fn gpus_and_other_devices_come_by_cdi() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    crate::cdi::install_toolkit(&rig);
    let host = Host::new(&rig);
    for (flags, nodes) in [
        ("--gpus all", "nvidia0 nvidia1"),
        ("--gpus device=1", "nvidia1"),
        ("--device nvidia.com/gpu=0", "nvidia0"),
    ] {
        let script = format!("docker run --rm {flags} $BOX sh -c '{}'", crate::cdi::LOOK);
        assert_eq!(
            host.sh(&script),
            format!("{nodes} nvidiactl void\ndriver\n")
        );
    }
    host.refuses(
        "rm /run/cdi/*; docker run --rm --gpus all $BOX true",
        125,
        "could not select device driver",
    );
    host.assert_empty();
}
