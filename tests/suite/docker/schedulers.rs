//! Real schedulers and harnesses, unchanged. Their jobs are in `tests/schedulers`.

use std::net::UdpSocket;

use super::*;

impl Host<'_> {
    /// A script for the programs in `target/SET`, which starts in a copy of `tests/SET`. None of
    /// them may call home.
    pub(super) fn with_set(&self, set: &str, script: &str) -> Command {
        let compose = format!("{REPOSITORY}/target/schedulers/bin/docker-compose");
        let mut command = self.script(&format!(
            "mkdir -p client/cli-plugins; ln -sf {compose} client/cli-plugins/; cp -rn {REPOSITORY}/tests/{set}/. .
            export PATH={REPOSITORY}/target/{set}/bin:$PATH HOME=$PWD TMPDIR=$PWD
            {script}"
        ));
        command.envs([
            ("DO_NOT_TRACK", "1"),
            ("HARBOR_TELEMETRY", "off"),
            ("LITELLM_LOCAL_MODEL_COST_MAP", "True"),
            ("HF_HUB_OFFLINE", "1"),
            ("ACT_DISABLE_VERSION_CHECK", "1"),
            ("CHECKPOINT_DISABLE", "1"),
        ]);
        command
    }

    /// What such a script prints, which must succeed.
    #[track_caller]
    pub(super) fn run_set(&self, set: &str, script: &str) -> String {
        self.with_set(set, script).start().finish_slowly().ok()
    }
}

#[test]
fn inspects_sandbox_passes_its_self_check_as_a_user_who_is_not_root() {
    needs_client!("schedulers/bin/inspect");
    let rig = Rig::new();
    let host = Host::with_debian(&rig);
    assert_eq!(
        host.run_set("schedulers", "cd inspect; python self_check.py"),
        "50 of 50\n"
    );
    host.assert_empty();
}

#[test]
fn a_harbor_task_whose_solution_uses_sudo_gets_the_full_score() {
    needs_client!("schedulers/bin/harbor");
    let rig = Rig::new();
    let host = Host::with_debian(&rig);
    let script = "mkdir harbor/environment; harbor run -p harbor -a oracle -o jobs >&2
        cat jobs/*/*/exception.txt >&2 || true; cat jobs/*/*/verifier/reward.txt";
    assert_eq!(host.run_set("schedulers", script), "1\n");
    host.assert_empty();
}

/// Takes one question of DNS, and answers it with `address`.
fn answer_one(server: &UdpSocket, address: [u8; 4]) {
    let mut question = [0; 512];
    let (length, from) = server.recv_from(&mut question).unwrap();
    question[2..8].copy_from_slice(&[0x81, 0x80, 0, 1, 0, 1]);
    let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4];
    server
        .send_to(&[&question[..length], &record, &address].concat(), from)
        .unwrap();
}

#[test]
fn nomad_runs_a_batch_job_and_a_service_that_outlasts_the_front() {
    needs_client!("schedulers/bin/nomad");
    needs!("/usr/lib/cni/bridge");
    let rig = Rig::new();
    let mut host = Host::new(&rig);
    // The host's name server, on an address that a container can reach.
    let resolver = rig.write("resolv.conf", "nameserver 192.0.2.1\n");

    host.sh(&format!(
        "ip link add uplink type bridge; ip addr add 192.0.2.1/24 dev uplink; ip link set uplink up
        ip route add default dev uplink; mount --bind {resolver} /etc/resolv.conf
        docker pull $BOX; docker tag $BOX box:1; docker import -c 'CMD [\"sleep\", \"600\"]' box.tar pause:1"
    ));
    let names = UdpSocket::bind("192.0.2.1:53").unwrap();
    names.set_read_timeout(Some(patience())).unwrap();
    let agent = host
        .with_set(
            "schedulers",
            "exec nomad agent -dev -config nomad/agent.hcl",
        )
        .start();
    agent.wait_for_stdout("node registration complete");
    let nomad = |host: &Host, words: &str| {
        let mut command = host.command(&format!("{REPOSITORY}/target/schedulers/bin/nomad"));
        command.args(words.split(' ')).finish()
    };
    let allocation = |host: &Host, job: &str| {
        nomad(host, &format!("operator api /v1/job/{job}/allocations")).json()[0].clone()
    };
    let log = |host: &Host, job: &str| nomad(host, &format!("alloc logs -job {job}")).stdout;

    for job in ["batch", "service"] {
        nomad(&host, &format!("job run -detach nomad/{job}.hcl")).exits(0);
    }
    answer_one(&names, [192, 0, 2, 7]);
    // Nomad loses the output of a task that ends before its logger has started.
    wait_until("its output", || log(&host, "batch") == "42\n");
    nomad(&host, "alloc exec -i=false -job batch touch /local/seen");
    wait_until("the batch job", || {
        allocation(&host, "batch")["ClientStatus"] == "complete"
    });

    wait_until("the name", || log(&host, "service").contains("192.0.2.7"));
    let id = allocation(&host, "service")["ID"]
        .as_str()
        .unwrap()
        .to_owned();
    let shows_memory = |host: &Host| {
        let stats = nomad(
            host,
            &format!("operator api /v1/client/allocation/{id}/stats"),
        )
        .json();
        stats["ResourceUsage"]["MemoryStats"]["RSS"].as_u64() > Some(0)
    };
    wait_until("its memory", || shows_memory(&host));

    // As with dockerd, Nomad takes the end of its `wait` for the end of the task, and starts that again.
    host.server.kill_front();
    host.server.start();
    wait_until("the task to be taken up again", || {
        let task = allocation(&host, "service")["TaskStates"]["main"].take();
        task["Restarts"] == 1 && task["State"] == "running"
    });
    wait_until("an exec", || {
        nomad(&host, &format!("alloc exec -i=false {id} echo in")).stdout == "in\n"
    });
    wait_until("its memory", || shows_memory(&host));
    nomad(&host, "job stop -detach service").exits(0);
    host.assert_empty();
    agent.signal(rustix::process::Signal::INT);
    agent.finish();
    crate::neighbours::remove_cgroups(&rig);
}

#[test]
fn testcontainers_works_inside_a_container_and_its_reaper_tidies_up() {
    needs_client!("python/bin/python");
    let rig = Rig::new();
    let host = Host::with_debian(&rig);
    let script = format!(
        "docker create --name reaper deb:12 true >/dev/null; docker cp -q testcontainers/reaper.py reaper:/
        docker commit -c 'CMD [\"python\", \"-u\", \"/reaper.py\"]' reaper testcontainers/ryuk:0.8.1 >/dev/null
        docker rm reaper >/dev/null
        docker run --rm -v /var/run/docker.sock:/var/run/docker.sock -v $PWD/testcontainers:/job:ro \\
            -v $(echo {REPOSITORY}/target/python/lib/python3.*/site-packages):/packages:ro -e PYTHONPATH=/packages \\
            deb:12 python /job/inside.py"
    );
    assert_eq!(host.run_set("schedulers", &script), "200\n");
    host.assert_empty();
}
