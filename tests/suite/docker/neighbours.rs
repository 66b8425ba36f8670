//! Containers that depend on other containers, on the host's folders, or on the server itself.

use super::*;

#[test]
fn a_link_gives_the_names_and_ports_that_gitlab_waits_for() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let script = "docker run -d --name db -h inner --expose 5432 --expose 80/udp -e A=b $BOX sleep 600 >/dev/null
        at=$(docker inspect -f '{{.NetworkSettings.IPAddress}}' db)
        docker run --rm --link db:my-db $BOX sh -c 'env | grep ^MY_DB_[EP] | grep -v UDP | sort; grep -c inner /etc/hosts' | sed s/$at/AT/
        docker run --rm --network container:db $BOX hostname
        name=$(docker run --rm --network host $BOX hostname); [[ $(uname -n) =~ ^$name$|[^A-Za-z0-9_.-] ]]
        docker rm -f db >/dev/null";
    assert_eq!(
        Vec::from_iter(host.sh(script).lines()),
        [
            "MY_DB_ENV_A=b",
            "MY_DB_PORT=udp://AT:80",
            "MY_DB_PORT_5432_TCP=tcp://AT:5432",
            "MY_DB_PORT_5432_TCP_ADDR=AT",
            "MY_DB_PORT_5432_TCP_PORT=5432",
            "MY_DB_PORT_5432_TCP_PROTO=tcp",
            "1",
            "inner"
        ]
    );
    host.assert_empty();
}

#[test]
fn only_the_network_is_shared_and_a_restart_waits_for_its_owner() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let script = "docker run -d --name a -m 16m $BOX sleep 600 >/dev/null
        docker run --rm --network container:a $BOX dd if=/dev/zero of=/dev/null bs=40M count=1
        docker run -d --name b --restart always --network container:a $BOX \\
            sh -c 'until rm /go; do sleep 0.05; done' >/dev/null
        docker stop -t 0 a; docker exec b echo alive; docker exec -d b touch /go";
    assert_eq!(host.sh(script), "a\nalive\n");
    let state = || host.sh("docker inspect -f '{{.State.Status}} {{.RestartCount}}' b");
    wait_until("the end of b", || state() == "restarting 0\n");
    host.sh("docker start a");
    wait_until("b to run again", || state() == "running 1\n");
    host.sh(
        "[ $(docker exec a readlink /proc/1/ns/net) = $(docker exec b readlink /proc/1/ns/net) ]",
    );
    host.sh("docker rm -f b a");
    host.assert_empty();
}

#[test]
fn a_missing_folder_is_made_at_each_start_and_dockers_socket_is_sorties() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let script = "docker create --name a -v $PWD/work:/w -v /var/run/docker.sock:/s $BOX stat -c %i /s >/dev/null
        docker start -a a >/dev/null; rmdir work; docker start -a a; docker rm a >/dev/null; ls -d work";
    assert_eq!(
        host.sh(script),
        host.sh("stat -c %i dir/docker.sock; echo work")
    );
}

#[test]
fn containers_on_two_created_networks_do_not_reach_each_other() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let host = Host::new(&rig);
    let script = "docker network create one >/dev/null; docker network create two >/dev/null
        docker run -d --name a --network one -v /anonymous $BOX sleep 600 >/dev/null
        at=$(docker inspect -f '{{.NetworkSettings.Networks.one.IPAddress}}' a)
        for network in one two; do
            docker run --rm --network $network $BOX sh -c \"nc -w 1 $at 9 2>&1 | grep -c refused\" || true
        done
        docker rm -f a >/dev/null; docker network prune -f | grep -cx 'one\\|two'; docker volume prune -f >/dev/null; ls dir/volumes";
    assert_eq!(host.sh(script), "1\n0\n2\n");
}
