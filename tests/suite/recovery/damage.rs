use std::io::Write;

use super::*;

#[test]
fn an_empty_or_torn_last_record_leaves_the_rest() {
    let rig = Rig::new();
    let mut server = rig.serve(&ONE_ENGINE);
    let job = server.launch("job", sleeper());
    for (round, tail) in [&b"1f3a9c07 {\"acce"[..], &[0; 4096], b"\n"]
        .into_iter()
        .enumerate()
    {
        server.kill_all();
        let file = fs::File::options().append(true).open(journal(&rig));
        file.unwrap().write_all(tail).unwrap();
        server.start();
        assert_has(
            &server.status("job"),
            json!({"state": "running", "pid": job["pid"]}),
        );
        server.launch(&round.to_string(), sleeper());
    }
    assert_eq!(server.ids("state=running"), ["0", "1", "2", "job"]);
}

#[test]
fn a_damaged_journal_is_reported_and_kept_and_its_ids_never_start_again() {
    let rig = Rig::new();
    let (mut server, shared) = (rig.serve(&ONE_ENGINE), Shared::new(&rig));
    let spec = shared.spec("echo >>/shared/starts; echo ready; sleep 600");
    let victim = server.launch("victim", spec.clone());
    server.wait_for_log("victim", "ready");
    let spared = server.launch("spared", sleeper());
    server.kill_all();
    let damaged = fs::read_to_string(journal(&rig))
        .unwrap()
        .replace("victim", "v1ctim");
    fs::write(journal(&rig), &damaged).unwrap();
    server.start();

    let warning = server.engines()[0]["warnings"][0].to_string();
    assert!(warning.contains("damaged at line"), "{warning}");
    assert!(server.front().stderr().contains("damaged at line"));
    assert_eq!(rig.shell("cat dir/damaged/*").ok(), damaged);
    assert_has(
        &server.status("spared"),
        json!({"state": "running", "pid": spared["pid"]}),
    );
    assert_has(
        &server.wait("victim"),
        json!({"outcome": "lost", "exit_code": null}),
    );
    wait_for_exit(&victim);
    assert_ne!(server.on("PUT", "victim", spec).code, 201);
    assert_eq!(shared.read("starts").unwrap(), "\n");
    server.on("DELETE", "victim", NONE).is(204);
}

#[test]
fn a_damaged_result_is_an_error_and_not_a_free_id() {
    let rig = Rig::new();
    let mut server = rig.serve(&[]);
    for id in ["bad", "good"] {
        server
            .on("PUT", &format!("{id}?wait=finished"), sh("true"))
            .is(201);
    }
    server.shutdown();
    fs::write(format!("{}/containers/bad/status.json", rig.dir), "{").unwrap();
    server.start();
    server
        .on("GET", "bad", NONE)
        .fails(500, "internal", "sortie rm bad");
    server
        .on("PUT", "bad", sh("true"))
        .fails(500, "internal", "damaged");
    assert_eq!(server.ids(""), ["good"]);
    server.on("DELETE", "bad", NONE).is(204);
    server.on("PUT", "bad", sh("true")).is(201);
}

#[test]
fn an_id_that_no_engine_accounts_for_can_be_freed_by_force() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    rig.write("dir/containers/stray/owner", "serve-gone");
    server.on("DELETE", "stray?force=true", NONE).is(204);
    server.launch("stray", sleeper());
}

#[test]
fn a_recorded_pid_that_is_now_another_process_is_neither_adopted_nor_signalled() {
    let rig = Rig::new();
    let bystander = rig.command("sleep").arg("600").start();
    let mut server = rig.serve(&ONE_ENGINE);
    // Start times count in hundredths of a second, and a pid is never reused within one.
    let ticks = || {
        fs::read_to_string("/proc/uptime")
            .unwrap()
            .split(' ')
            .next()
            .map(String::from)
    };
    let born = ticks();
    wait_until("the next tick", || ticks() != born);
    let job = server.launch("job", sleeper());
    server.kill_all();
    kill_and_wait(pid_of(&job));
    let [old, new] = [pid_of(&job), bystander.pid()].map(|pid| format!("\"pid\":{pid},"));
    let text = fs::read_to_string(journal(&rig)).unwrap();
    assert!(text.contains(&old));
    let rewrite = |line: &str| {
        let json = line[9..].replace(&old, &new);
        format!("{:08x} {json}\n", crc32fast::hash(json.as_bytes()))
    };
    fs::write(journal(&rig), text.lines().map(rewrite).collect::<String>()).unwrap();

    server.start();
    server.on("POST", "job/kill", NONE).is(200);
    assert_has(
        &server.wait("job"),
        json!({"state": "finished", "exit_code": null}),
    );
    assert_eq!(server.engines()[0]["warnings"], json!([]));
    assert!(is_alive(bystander.pid()));
}

#[test]
fn a_cgroup_without_a_record_is_destroyed_unless_it_is_another_directorys() {
    let rig = Rig::new();
    let other = rig.sibling();
    let mut command = other.sortie(&["serve"]);
    command.env("SORTIE_CGROUP_PARENT", &rig.cgroup_parent);
    let mut neighbour = other.serve_with(command);
    let theirs = neighbour.launch("job", sleeper());
    neighbour.kill_all();

    let mut server = rig.serve(&ONE_ENGINE);
    let ours = server.launch("job", sleeper());
    server.kill_all();
    fs::write(journal(&rig), "").unwrap();
    fs::remove_dir_all(format!("{}/containers/job", rig.dir)).unwrap();
    server.start();
    wait_for_exit(&ours);
    server.shutdown();

    neighbour.start();
    assert_has(
        &neighbour.status("job"),
        json!({"state": "running", "pid": theirs["pid"]}),
    );
}

/// The journal names an id before the claim is tried, and may never learn that it failed.
#[test]
fn a_repeated_launch_that_was_refused_is_not_started_by_a_recovery() {
    let rig = Rig::new();
    let (mut server, shared) = (rig.serve(&ONE_ENGINE), Shared::new(&rig));
    let spec = shared.spec("echo >>/shared/starts");
    for id in ["removed", "unsigned"] {
        let put = || server.on("PUT", &format!("{id}?wait=finished"), spec.clone());
        put().is(201);
        put().is(200);
        server.on("DELETE", id, NONE).is(204);
    }
    server.kill_all();
    let text = fs::read_to_string(journal(&rig)).unwrap();
    let (refusals, rest): (Vec<_>, Vec<_>) =
        (text.split_inclusive('\n')).partition(|line| line[9..].starts_with(r#"{"dropped""#));
    assert_eq!(refusals.len(), 2);
    fs::write(journal(&rig), rest.concat()).unwrap();
    // As after a claim or a removal that was cut short.
    rig.mkdir("dir/containers/unsigned");

    server.start();
    assert_eq!(server.ids(""), [""; 0]);
    assert_eq!(shared.read("starts").unwrap(), "\n\n");
    server.launch("unsigned", sleeper());
}

#[test]
fn a_kept_layer_survives_the_loss_of_its_containers_records() {
    let rig = Rig::new();
    rig.import_base();
    let mut server = rig.serve(&ONE_ENGINE);
    let layer = json!({"image": "base", "layer": "work"});
    let lost_lines = [r#"{"spec""#, r#"{"state""#, "{"];
    for (round, start) in lost_lines.into_iter().enumerate() {
        let id = format!("victim-{round}");
        server.launch_script(&id, "echo >>/lines; echo ready; sleep 600", layer.clone());
        server.kill_all();
        let damage = |line: &str| match line.contains(&id) && line[9..].starts_with(start) {
            true => line.replace("victim", "v1ctim"),
            false => line.into(),
        };
        let text = fs::read_to_string(journal(&rig)).unwrap();
        fs::write(
            journal(&rig),
            String::from_iter(text.split_inclusive('\n').map(damage)),
        )
        .unwrap();
        server.start();
        assert_eq!(server.wait(&id)["outcome"], "lost");
        let kept = rig.run(&["--image", "base", "--layer", "work", "cat", "/lines"]);
        assert_eq!(kept.ok(), "\n".repeat(round + 1));
    }
}

#[test]
fn an_engine_does_not_crash_on_a_log_that_has_no_room() {
    // With no front on its stdin, it logs an error and gives up.
    let engine = format!("{SORTIE} __engine </dev/null 2>/dev/full");
    Rig::new().shell(&engine).exits(125);
}
