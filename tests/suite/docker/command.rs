//! The `docker` command.

use std::{io::Write, process::Stdio};

use super::*;

#[test]
fn run_passes_streams_and_exit_codes_and_leaves_nothing() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let ran = host
        .script(
            "docker run --rm $BOX sh -c 'echo $$ $PWD; ls /sys/class/net /; echo oops >&2; exit 3'",
        )
        .finish();
    let lines = Vec::from_iter(ran.exits(3).stdout.split_whitespace());
    assert!(
        lines.starts_with(&["1", "/"]) && lines.contains(&"eth0") && !lines.contains(&"sandbox"),
        "{ran:?}"
    );
    assert!(
        ran.stderr.contains("Downloaded newer image") && ran.stderr.ends_with("oops\n"),
        "{ran:?}"
    );
    assert_eq!(host.sh("head -c 3000000 /dev/urandom > in; docker run --rm -i $BOX cat < in | cmp - in && echo same"), "same\n");
    assert_ne!(
        host.sh("docker run --rm --init --network none $BOX sh -c 'echo $$'"),
        "1\n"
    );
    let quiet = "test $(docker run --name quiet --log-driver none $BOX echo seen) = seen; trap 'docker rm quiet' EXIT; docker logs quiet";
    host.refuses(quiet, 1, "does not support reading");
    host.refuses(
        "docker run --rm $BOX missing",
        127,
        "executable file not found",
    );
    host.refuses(
        "docker run --rm 127.0.0.1:5000/none true",
        125,
        "manifest unknown",
    );
    let flags = "--shm-size 8m --add-host db:192.0.2.5 --group-add 77 --sysctl net.core.somaxconn=9 -u me -w /new";
    let look = "df /dev/shm | grep -o 8192 | head -1; grep -w db /etc/hosts; id -G; cat /proc/sys/net/core/somaxconn; pwd";
    assert_eq!(
        host.sh(&format!("docker run --rm {flags} $BOX sh -c '{look}'")),
        "8192\n192.0.2.5\tdb\n1000 77\n9\n/new\n"
    );
    host.assert_empty();
}

#[test]
fn run_gives_a_terminal_with_its_size() {
    needs_client!("docker/bin/docker");
    needs!("script");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let mut session =
        host.script("script -qec 'stty rows 33 cols 99; docker run --rm -it $BOX sh' /dev/null");
    let mut session = session.stdin(Stdio::piped()).start();
    session.wait_for_stdout("/ #");
    session
        .child
        .stdin
        .as_ref()
        .unwrap()
        .write_all(b"echo size $(stty size) $(tty); exit 7\n")
        .unwrap();
    let _keyboard = session.child.stdin.take();
    assert!(
        session
            .finish()
            .exits(7)
            .stdout
            .contains("size 33 99 /dev/pts/0")
    );
    host.assert_empty();
}

#[test]
fn a_detached_container_is_reached_entered_watched_and_stopped() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    host.sh("docker run -d --name web -l team=a -m 64m -p 80 $BOX payload listen 0.0.0.0:80 say ready sleep 600");
    let following = host.script("docker logs -f web").start();
    following.wait_for_stdout("ready");
    assert_eq!(
        host.sh("rootfs/bin/payload connect 127.0.0.1:$(docker port web 80 | cut -d: -f2)"),
        "hello\n"
    );
    assert_eq!(
        host.sh("echo in | docker exec -i -u me -e A=b web sh -c 'cat; id -u; echo $A'"),
        "in\n1000\nb\n"
    );
    host.script("docker exec web sh -c 'exit 9'")
        .finish()
        .exits(9);
    assert_eq!(
        host.sh(
            "docker ps -f label=team=a --format '{{.Names}} {{.State}}'; docker ps -qf label=team=b"
        ),
        "web running\n"
    );
    assert!(
        host.sh("docker update -m 96m web; docker stats --no-stream web")
            .contains("/ 96MiB")
    );
    assert!(host.sh("docker top web").contains("payload listen"));
    assert_eq!(
        host.sh("docker run --rm --network container:web $BOX payload connect 127.0.0.1:80"),
        "hello\n"
    );
    assert_eq!(
        host.sh("docker pause web; docker inspect -f '{{.State.Status}}' web; docker unpause web"),
        "web\npaused\nweb\n"
    );
    host.refuses(
        "docker create --name web $BOX true",
        1,
        "is already in use by container",
    );
    host.refuses("docker rm web", 1, "container is running");
    assert_eq!(
        host.sh("docker rename web site; docker stop -t 0 site; docker wait site"),
        "site\n137\n"
    );
    assert_eq!(following.finish().ok(), "ready\n");
    let events = host.sh(
        "docker events --since 1h --until $(date +%s.%N) -f container=site --format '{{.Action}}'",
    );
    assert_eq!(events, "rename\nkill\ndie\nstop\n");
    assert!(
        host.sh("docker info; docker version; docker system df; docker container prune -f")
            .contains("Deleted Containers")
    );
    host.assert_empty();
}

#[test]
fn files_stay_between_runs_and_are_copied_in_every_state() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let script = "docker create --name job $BOX sh -c 'cat /in >> /out; rm -f /data/seed; wc -l < /out; echo err >&2' >/dev/null
        echo one > in; docker cp in job:/in; docker start -a job; docker start -a job
        docker cp job:/out out; cat out; docker diff job | sort
        docker logs --tail 2 job 2>&1 | sort; docker logs -t job 2>/dev/null | grep -c '^20.*Z [12]$'
        docker commit -c 'CMD [\"cat\", \"/out\"]' job saved:1 >/dev/null; docker rm job; docker run --rm saved:1
        docker run -d --name live saved:1 sleep 600 >/dev/null; docker cp in live:/tmp/; docker restart -t 0 live
        docker cp live:/tmp/in - | tar -xO; docker rm -f live";
    let expected = "1\n2\none\none\nA /in\nA /out\nC /data\nD /data/seed\n2\nerr\n2\njob\none\none\nlive\none\nlive\n";
    assert_eq!(host.sh(script), expected);
    host.assert_empty();
}

#[test]
fn volumes_are_filled_from_the_image_and_outlast_their_containers() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let script = "docker run --rm -v kept:/data $BOX sh -c 'cat /data/seed; echo mine > /data/seed'
        docker run --rm -v kept:/other:ro -v $PWD/made:/made --tmpfs /fast $BOX sh -c 'cp /other/seed /made; ! touch /other/x'
        cat made/seed; docker import -c 'VOLUME /data' box.tar with-volume >/dev/null
        docker run --name job with-volume cat /data/seed; docker volume ls -q | wc -l; docker rm -v job; docker volume ls -q
        docker create --name user -v kept:/data $BOX true >/dev/null";
    assert_eq!(
        host.sh(script),
        "from the image\nmine\nfrom the image\n2\njob\nkept\n"
    );
    host.refuses("docker volume rm kept", 1, "volume is in use");
    assert_eq!(
        host.sh("docker rm user; docker volume rm kept; ls dir/volumes"),
        "user\nkept\n"
    );
}

#[test]
fn networks_are_connected_and_disconnected_while_a_container_runs() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    host.sh("docker network create shop; docker run -d --name app $BOX sleep 600
        docker run -d --name db --network shop --network-alias store $BOX payload listen 0.0.0.0:80 say ready sleep 600
        until docker logs db | grep ready; do :; done");
    let script = "docker network connect shop app; docker exec app payload connect store:80 connect db:80
        docker network inspect shop -f '{{len .Containers}}'; docker network disconnect shop app; docker exec app ls /sys/class/net";
    assert_eq!(host.sh(script), "hello\nhello\n2\neth0\nlo\n");
    host.refuses("docker network rm shop", 1, "has active endpoints");
    assert_eq!(
        host.sh("docker rm -f db >/dev/null; docker network rm shop"),
        "shop\n"
    );
}

#[test]
fn a_copy_goes_to_the_end_of_a_chain_of_links_and_replaces_none() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let script = "docker run -d --name c $BOX sleep 600 >/dev/null; echo copied >f
        docker exec c sh -c 'mkdir -p /dir /a/b; ln -s l2 /l1; ln -s a/b/../../dir /l2; ln -s m2 /m1; ln -s /dir/new /m2'
        docker cp -q f c:/l1; docker cp -q f c:/m1; docker cp -qL c:/m1 back
        docker exec c sh -c 'cat /dir/f /dir/new; test -L /l2 -a -L /m2'; cat back";
    assert_eq!(host.sh(script), "copied\n".repeat(3));
}

#[test]
fn a_start_and_an_end_are_told_for_each_network_and_volume() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let mut host = Host::new(&rig);
    // Another process than the front makes this network.
    host.sh("sortie network create back
        docker create --name web -v data:/data:ro $BOX sleep 600; docker network connect back web");
    let events = r#"docker events --since 1h --until $(date +%s.%N) --format json |
        jq -r --arg id $(docker inspect -f '{{.Id}}' web) '.Actor.Attributes as $a |
            select($a.container == $id or .Action == "start" or .Action == "die") |
            [.Action, $a.name // .Actor.ID, $a.destination, $a["read/write"]] | map(values) | join(" ")'"#;
    host.sh("docker start web");
    let expected = "connect bridge\nconnect back\nmount data /data false\nstart web\n";
    assert_eq!(host.sh(events), expected);

    host.server.end_front(rustix::process::Signal::TERM);
    host.server.start();
    host.sh("docker stop -t 0 web");
    let expected = "disconnect bridge\ndisconnect back\nunmount data\ndie web\n";
    // A new front may tell of the start again.
    let told = host.sh(events);
    assert!(told.ends_with(expected), "{told}");
    let ids =
        "docker events --since 1h --until $(date +%s.%N) -f network=back --format '{{.Actor.ID}}'";
    assert_eq!(
        host.sh(&format!("{ids} | uniq")),
        host.sh("docker network inspect -f '{{.Id}}' back")
    );
}

#[test]
fn inspect_has_the_paths_of_the_files_for_names() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let script = "docker run -d --name web -h own --dns 192.0.2.53 $BOX sleep 600 >/dev/null
        path() { docker inspect -f \"{{.$1Path}}\" web; }
        cat $(path Hostname); grep nameserver $(path ResolvConf)
        echo '192.0.2.7 added' >>$(path Hosts); docker exec web tail -n1 /etc/hosts";
    assert_eq!(
        host.sh(script),
        "own\nnameserver 192.0.2.53\n192.0.2.7 added\n"
    );
}
