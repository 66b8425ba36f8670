//! Fields and parameters of Docker's API that few clients send, and the words that clients match on.

use std::os::unix::net::UnixStream;

use super::*;

#[test]
fn a_command_that_cannot_run_is_told_in_dockers_words() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    host.sh("docker run -d --name c $BOX sleep 600");
    let start = "OCI runtime exec failed: exec failed: unable to start container process: exec:";
    for (arguments, code, words) in [
        (
            "c /etc/passwd",
            126,
            format!("{start} \"/etc/passwd\": permission denied: unknown"),
        ),
        (
            "c none",
            127,
            format!("{start} \"none\": executable file not found in $PATH: unknown"),
        ),
        (
            "c /none",
            127,
            format!("{start} \"/none\": stat /none: no such file or directory"),
        ),
        (
            "-u none c true",
            126,
            "unable to find user none: no matching entries in passwd file".into(),
        ),
    ] {
        let output = host.script(&format!("docker exec {arguments}")).finish();
        assert!(output.exits(code).stdout.starts_with(&words), "{output:?}");
    }
    host.refuses(
        "docker run --rm $BOX /etc/passwd",
        126,
        "exec: \"/etc/passwd\": permission denied",
    );
}

#[test]
fn an_exec_takes_all_that_the_kernel_does_and_shows_its_pid() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let script = r#"docker run -d --name c $BOX sleep 600 >/dev/null
        word=$(head -c 65536 /dev/zero | tr '\0' '<'); words=(); for _ in {1..28}; do words+=("$word"); done
        for client in docker sortie; do
            $client exec c sh -c 'echo $# ${#1}' - "${words[@]}"
            $client exec c sh -c 'echo $#' - $(seq 50000)
        done
        docker exec -d c sleep 601; docker inspect -f '{{index .ExecIDs 0}}' c"#;
    let output = host.sh(script);
    let (counts, exec) = output.trim().rsplit_once('\n').unwrap();
    assert_eq!(counts, "28 65536\n50000\n28 65536\n50000");
    let pid = wait_for("its pid", || {
        host.api.get(&format!("/exec/{exec}/json")).is(200)["Pid"]
            .as_u64()
            .filter(|pid| *pid > 0)
    });
    assert_eq!(
        std::fs::read(format!("/proc/{pid}/cmdline")).unwrap(),
        b"sleep\x00601\0"
    );
}

#[test]
fn a_client_that_is_still_sending_gets_the_refusal_or_the_exit_code() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let body = vec![b' '; 8 << 20];
    for (api, method, path, code) in [
        (&host.api, "PUT", "/containers/none/archive?path=/", 404),
        (&host.api, "POST", "/v1.1/images/load", 400),
        (&host.api, "POST", "/plugins/create", 501),
        (&*host.server, "POST", "/v1/containers", 413),
        (&*host.server, "POST", "/v1/none", 404),
    ] {
        assert_eq!(
            api.try_call(method, path, &body).unwrap().code,
            code,
            "{path}"
        );
    }
    host.sh("docker run -d --name c $BOX sleep 600");
    let script = "set +o pipefail
        for command in 'run --rm -i '$BOX 'exec -i c'; do
            yes | docker $command sh -c 'head -n1; exit 3' 2>&1 || echo $?
        done";
    for _ in 0..rounds(5, 1) {
        assert_eq!(host.sh(script), "y\n3\ny\n3\n");
    }
}

#[test]
fn stats_top_and_df_have_true_figures() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    host.sh(
        "docker run -d --name c --memory-reservation 32m --pids-limit 50 $BOX sleep 600
        docker exec c dd if=/dev/zero of=/dev/shm/kept bs=1M count=8",
    );
    let stats = host
        .api
        .get("/containers/c/stats?stream=0&one-shot=1")
        .is(200);
    let memory = &stats["memory_stats"]["stats"];
    assert_eq!(memory["shmem"].as_u64().unwrap() >> 20, 8, "{stats}");
    assert!(memory["inactive_file"].is_u64(), "{stats}");
    assert!(
        memory[if cgroup_v2() { "anon" } else { "rss" }].is_u64(),
        "{stats}"
    );
    assert_has(&stats, json!({"pids_stats": {"current": 1, "limit": 50}}));
    let cpu = |name: &str| stats["cpu_stats"]["cpu_usage"][name].as_u64().unwrap();
    assert!(
        cpu("total_usage").abs_diff(cpu("usage_in_kernelmode") + cpu("usage_in_usermode")) <= 1
    );

    let pid = &host.inspect("c")["State"]["Pid"];
    assert_eq!(
        host.sh("docker top c -eo pid,comm | xargs"),
        format!("PID COMMAND {pid} sleep\n")
    );
    host.refuses("docker top c -eo comm", 1, "find PID field");

    let size = || host.api.get("/system/df?type=image").is(200);
    let base = size()["LayersSize"].as_u64().unwrap();
    host.sh("for n in 1 2 3; do docker exec c touch /$n; docker commit c copy:$n; done");
    let usage = size();
    assert!(
        usage["LayersSize"].as_u64().unwrap() < base + (1 << 20),
        "{usage}"
    );
    for image in usage["Images"].as_array().unwrap() {
        assert_eq!(image["SharedSize"], base);
    }
}

#[test]
fn a_volume_can_be_a_folder_of_the_host_or_a_file_system_of_its_own() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let script = "mkdir folder; docker volume create -o type=none -o o=bind -o device=$PWD/folder bound
        docker run --rm -v bound:/data $BOX touch /data/made; docker volume inspect -f '{{.Options.o}}' bound
        docker volume rm bound; ls folder
        fast=type=volume,src=fast,dst=/v,volume-opt=type=tmpfs,volume-opt=device=tmpfs,volume-opt=o=size=1m
        docker run -d --name c --mount $fast $BOX sh -c 'echo shared >/v/f; sleep 600' >/dev/null
        docker run --rm -v fast:/v $BOX sh -c 'until [ -s /v/f ]; do :; done; cat /v/f; df /v | grep -c \"^tmpfs *1024 \"'
        docker rm -f c; docker volume rm fast; ls dir/volumes; grep -c dir/ /proc/self/mounts || true";
    assert_eq!(
        host.sh(script),
        "bound\nbind\nbound\nmade\nseed\nshared\n1\nc\nfast\n0\n"
    );
    host.refuses(
        "docker volume create -o type=none v",
        1,
        "missing required option: \"device\"",
    );
}

#[test]
fn rare_fields_of_a_container_are_honoured() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    rig.tmpfs(&rig.path("tree/below"), "");
    rig.write("tree/below/f", "");
    let script = "name=$(printf 'n%.0s' {1..150}); echo mine >f
        docker network create -o com.docker.network.bridge.host_binding_ipv4=127.0.0.1 -o own=value net >/dev/null
        docker network inspect -f '{{.Options.own}}' net
        docker run -d --name $name --network net -u me -h a --domainname b.test -p 7100-7101:80 \\
            --log-opt mode=non-blocking --log-opt tag=x --security-opt label=type:x $BOX sleep 600 >/dev/null
        docker cp -qa f $name:/; docker exec $name sh -c 'stat -c %u /f; cat /proc/sys/kernel/domainname; grep -c \"a.b.test a\" /etc/hosts'
        docker port $name 80; docker port $(docker run -d -p 127.0.0.1:7100-7101:80 $BOX sleep 600) 80
        for depth in disabled writable; do
            docker run --rm --mount type=bind,src=$PWD/tree,dst=/t,ro,bind-recursive=$depth $BOX sh -c 'rm /t/below/f 2>/dev/null; echo $?'
        done";
    assert_eq!(
        host.sh(script),
        "value\n1000\nb.test\n1\n127.0.0.1:7100\n127.0.0.1:7101\n1\n0\n"
    );
    host.refuses(
        "docker run --rm -p 127.0.0.1:7100-7101:80 $BOX true",
        125,
        "port is already allocated",
    );
    let waits = "docker run --rm -m 32m --oom-kill-disable $BOX sh -c 'head -1 /sys/fs/cgroup/memory/memory.oom_control || true'";
    assert_eq!(
        host.sh(waits),
        if cgroup_v2() {
            ""
        } else {
            "oom_kill_disable 1\n"
        }
    );
    let unlinked = "docker run -d --name db $BOX sleep 600; docker create --name app --link db:store $BOX grep store /etc/hosts
        docker start -a app; docker rm --link app/store; ! docker start -a app";
    host.sh(unlinked);
}

#[test]
fn an_image_is_imported_from_a_url() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let _files = host
        .script("exec busybox httpd -f -p 127.0.0.1:8000")
        .start();
    let script = "until curl -sI 127.0.0.1:8000/box.tar >/dev/null; do :; done
        docker import http://127.0.0.1:8000/box.tar fetched >/dev/null; docker run --rm fetched cat /data/seed";
    assert_eq!(host.sh(script), "from the image\n");
    host.refuses("docker import http://127.0.0.1:8000/none.tar", 1, "404");
}

#[test]
fn a_websocket_carries_the_input_and_the_output() {
    use tokio_tungstenite::tungstenite::{Message, client};
    needs!("docker-registry", "skopeo");
    let rig = Rig::new();
    let host = Host::new(&rig);
    host.pull();
    let body = json!({"Image": IMAGE, "Cmd": ["head", "-n1"], "OpenStdin": true});
    (host.api.call("POST", "/containers/create?name=c", body)).is(201);
    host.post("c/start", 204);
    let stream = UnixStream::connect(&host.api.socket).unwrap();
    stream.set_read_timeout(Some(patience())).unwrap();
    let url = "ws://docker/containers/c/attach/ws?stream=1&stdin=1&stdout=1";
    let (mut socket, _) = client(url, stream).unwrap();
    socket.send(Message::text("hello\n")).unwrap();
    assert_eq!(socket.read().unwrap(), Message::binary("hello\n"));
    assert!(socket.read().unwrap().is_close());
}

#[test]
fn the_options_of_a_network_and_of_an_endpoint_reach_the_interface() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let script = r#"network=com.docker.network; endpoint=driver-opt=$network.endpoint
        docker network create --subnet 10.9.0.0/24 -o $network.container_iface_prefix=lan \
            -o $network.bridge.enable_icc=false -o $network.bridge.enable_ip_masquerade=false one >/dev/null
        docker network create --subnet 10.9.1.0/24 two >/dev/null
        docker run -d --name c --network name=one,link-local-ip=169.254.8.8,link-local-ip=fe80::8 \
            --network name=two,$endpoint.ifname=back,$endpoint.sysctls=net.ipv4.conf.IFNAME.arp_ignore=2 \
            $BOX sleep 600 >/dev/null
        docker exec c busybox ip -o address | awk '$4 ~ /^(10|169|fe80::8)/ { print $2, $4 }' | sort
        docker exec c cat /proc/sys/net/ipv4/conf/{back,lan0}/arp_ignore
        docker inspect c | jq -c '.[0].NetworkSettings.Networks | .one.IPAMConfig, .two.DriverOpts'
        sortie network ls --json | jq -cS .options.traffic"#;
    let expected = [
        "back 10.9.1.2/24",
        "lan0 10.9.0.2/24",
        "lan0 169.254.8.8/16",
        "lan0 fe80::8/64",
        "2",
        "0",
        r#"{"LinkLocalIPs":["169.254.8.8","fe80::8"]}"#,
        r#"{"com.docker.network.endpoint.ifname":"back","com.docker.network.endpoint.sysctls":"net.ipv4.conf.IFNAME.arp_ignore=2"}"#,
        r#"{"isolated":true,"source":"own"}"#,
        "null",
    ];
    assert_eq!(Vec::from_iter(host.sh(script).lines()), expected);
    let run = "docker run --rm --network name=two";
    let sysctls = "driver-opt=com.docker.network.endpoint.sysctls";
    for (option, words) in [
        (
            "link-local-ip=10.0.0.1".into(),
            "is not a link-local address",
        ),
        (
            format!("{sysctls}=net.ipv4.conf.all.forwarding=1"),
            "is not a sysctl of an interface",
        ),
        (
            format!("{sysctls}=net.ipv4.conf.IFNAME.none=1"),
            "net.ipv4.conf.IFNAME.none: No such file",
        ),
    ] {
        let output = host.script(&format!("{run},{option} $BOX true")).finish();
        assert!(output.stderr.contains(words), "{output:?}");
    }
}
