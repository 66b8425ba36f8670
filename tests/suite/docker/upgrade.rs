//! The records that release 0.2 kept of Docker's containers.

use super::*;

/// As that release wrote it, for a container that was stopped once and runs for the second time.
const RECORDS: &str = include_str!("released-0.2-containers.jsonl");

#[test]
fn the_records_of_release_0_2_are_taken_over_while_their_container_runs() {
    needs_client!("docker/bin/docker");
    let rig = Rig::new();
    let mut host = Host::new(&rig);
    let script = "docker run -d --name web -v data:/data $BOX sh -c 'echo up; sleep 600'
        docker exec web touch /mine; docker restart -t 0 web >/dev/null
        docker image inspect -f '{{.Id}}' $BOX; docker inspect -f '{{.State.Pid}}' web";
    let made = host.sh(script);
    let [id, image, pid] = Vec::from_iter(made.lines())[..] else {
        panic!("{made}");
    };
    host.server.kill_front();
    let records = RECORDS
        .replace("@ID", id)
        .replace("@IMAGE", image)
        .replace("@DIR", &rig.dir);
    let line = |json: &str| format!("{:08x} {json}\n", crc32fast::hash(json.as_bytes()));
    rig.write(
        "dir/docker/containers",
        String::from_iter(records.lines().map(line)),
    );
    host.sh("rm -r dir/service");

    for _ in 0..2 {
        host.server.start();
        let expected = json!({
            "Name": "/web",
            "State": {"Status": "running", "Pid": pid.parse::<u32>().unwrap()},
            "Config": {"Labels": {"team": "a"}, "Image": IMAGE},
            "HostConfig": {"RestartPolicy": {"Name": "on-failure", "MaximumRetryCount": 2}},
        });
        assert_has(&host.inspect("web"), expected);
        host.refuses("sortie volume rm data", 125, "in use");
        host.sh("test ! -e dir/docker/containers");
        host.server.kill_front();
    }
    host.server.start();
    wait_until("a probe", || {
        host.inspect("web")["State"]["Health"]["Status"] == "healthy"
    });
    let script = "docker restart -t 0 web; docker exec web ls /mine /data/seed; docker rm -f web";
    assert_eq!(host.sh(script), "web\n/data/seed\n/mine\nweb\n");
    host.assert_empty();
}
