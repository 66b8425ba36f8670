use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::process::{Pid, Signal, kill_process};

use super::*;

#[test]
fn without_the_front_limits_are_enforced_and_results_output_and_events_kept() {
    let rig = Rig::new();
    let (mut server, shared) = (rig.serve(&[]), Shared::new(&rig));
    let jobs = [
        ("talks", "seq 100000; exit 3", json!({}), "exited"),
        (
            "grows",
            NEEDS_20M,
            json!({"limits": {"memory": "15m"}}),
            "out_of_memory",
        ),
        (
            "floods",
            "yes",
            json!({"limits": {"output": "1m"}}),
            "output_exceeded",
        ),
    ];
    let cursor = server.get("/v1/containers").is(200)["cursor"].take();
    let launch = |(id, script, more, _): &(&str, &str, Value, &str)| {
        server.launch(id, on_release(&shared, script, more.clone()))
    };
    let started = jobs.each_ref().map(launch);
    let stays = server.launch("stays", sleeper());
    server.kill_front();
    shared.release();
    started.iter().for_each(wait_for_exit);

    for _ in 0..2 {
        server.start();
        for (id, _, _, outcome) in &jobs {
            assert_eq!(server.wait(id)["outcome"], *outcome);
            let types = types(&server.events(cursor.as_str().unwrap()), id);
            assert_eq!(
                types.iter().filter(|it| *it == "finished").count(),
                1,
                "{types:?}"
            );
        }
        assert_has(
            &server.status("talks"),
            json!({"exit_code": 3, "output_complete": true}),
        );
        assert_eq!(server.log("talks"), format!("ready\n{}", numbers(100_000)));
        assert_eq!(server.status("stays"), stays);
        assert_eq!(
            types(&server.events("oldest"), "stays").last().unwrap(),
            "started"
        );
        server.end_front(Signal::TERM);
    }
    server.start();
}

#[test]
fn a_dead_engine_is_replaced_and_its_containers_adopted() {
    let rig = Rig::new();
    let (server, shared) = (rig.serve(&[]), Shared::new(&rig));
    let job = server.launch("job", on_release(&shared, "seq 100000; exit 3", json!({})));
    server.launch(
        "bare",
        on_release(&shared, "exit 4", json!({"init": false})),
    );
    server.launch("stopped", sleeper());
    let waiter = server.begin("GET", "/v1/containers/job/wait", 0).unwrap();
    for _ in 0..3 {
        server.kill_engines();
        assert_has(
            &server.status("job"),
            json!({"state": "running", "pid": job["pid"]}),
        );
    }
    server.kill_engines();
    let stopped = server
        .on("POST", "stopped/stop?wait=finished", NONE)
        .is(200);
    assert_has(&stopped, json!({"outcome": "stopped", "signal": 15}));
    shared.release();
    let waited = crate::server::Streamed::read_head(waiter).unwrap().finish();
    assert_has(
        &waited.unwrap().is(200),
        json!({"outcome": "exited", "exit_code": 3}),
    );
    assert_eq!(server.log("job"), format!("ready\n{}", numbers(100_000)));
    assert_has(
        &server.wait("bare"),
        json!({"outcome": "exited", "exit_code": 4}),
    );
    assert_eq!(
        types(&server.events("oldest"), "job"),
        ["created", "started", "finished"]
    );
    assert_eq!(
        server.on("PUT", "new?wait=finished", sh("exit 5")).is(201)["exit_code"],
        5
    );
}

#[test]
fn the_front_keeps_the_status_of_an_orphan_without_an_init_and_then_reaps_it() {
    let rig = Rig::new();
    let (server, shared) = (rig.serve(&[]), Shared::new(&rig));
    let job = server.launch("job", on_release(&shared, "exit 4", json!({"init": false})));
    let engines = server.engine_pids();
    server.front().signal(Signal::STOP);
    engines.iter().copied().for_each(kill_and_wait);
    shared.release();
    wait_for_exit(&job);
    server.front().signal(Signal::CONT);
    assert_has(
        &server.wait("job"),
        json!({"outcome": "exited", "exit_code": 4}),
    );
    for pid in engines.into_iter().chain([pid_of(&job)]) {
        wait_until("the reaping", || {
            !fs::exists(format!("/proc/{pid}")).unwrap()
        });
    }
}

#[test]
fn with_the_front_and_the_engines_dead_every_result_is_true() {
    let rig = Rig::new();
    let (mut server, shared) = (rig.serve(&[]), Shared::new(&rig));
    let memory = json!({"limits": {"memory": "15m"}});
    let ending = [
        server.launch(
            "exits",
            on_release(&shared, "echo last words; exit 3", json!({})),
        ),
        server.launch("signaled", on_release(&shared, "kill -USR1 $$", json!({}))),
        server.launch("grows", on_release(&shared, NEEDS_20M, memory)),
        server.launch(
            "bare",
            on_release(&shared, "exit 4", json!({"init": false})),
        ),
    ];
    server.kill_all();
    shared.release();
    ending.iter().for_each(wait_for_exit);
    server.start();

    let exits = server.wait("exits");
    assert_has(&exits, json!({"outcome": "exited", "exit_code": 3}));
    assert_eq!(server.log("exits"), "ready\nlast words\n");
    assert_has(
        &server.wait("signaled"),
        json!({"outcome": "signaled", "signal": 10}),
    );
    assert_eq!(server.wait("grows")["outcome"], "out_of_memory");
    assert_has(
        &server.wait("bare"),
        json!({"outcome": "exited", "exit_code": 4}),
    );
    assert_eq!(
        types(&server.events("oldest"), "exits").last().unwrap(),
        "finished"
    );
}

#[test]
fn what_a_job_prints_between_its_engines_death_and_its_own_end_is_kept() {
    let rig = Rig::new();
    let (server, shared) = (rig.serve(&ONE_ENGINE), Shared::new(&rig));
    let script = "echo last; echo words >&2";
    let jobs = [("init", true), ("bare", false)]
        .map(|(id, init)| server.launch(id, on_release(&shared, script, json!({"init": init}))));
    // A keeper that dies is replaced.
    kill_and_wait(server.keeper_pids()[0]);
    let (engine, keeper) = (server.engine_pids()[0], server.keeper_pids()[0]);
    let words = fs::read_to_string(format!("/proc/{keeper}/cmdline")).unwrap();
    assert_eq!(words, "sortie\0__keeper\0");
    server.front().signal(Signal::STOP);
    kill_and_wait(engine);
    shared.release();
    jobs.iter().for_each(wait_for_exit);
    server.front().signal(Signal::CONT);
    for id in ["init", "bare"] {
        let status = server.wait(id);
        assert_has(
            &status,
            json!({"exit_code": 0, "output_complete": true, "error": null}),
        );
        let logs = [log(&status, "stdout"), log(&status, "stderr")];
        assert_eq!(logs, ["ready\nlast\n", "words\n"]);
    }
    wait_until("the keeper to leave", || !is_alive(keeper));
}

#[test]
fn a_job_that_writes_while_everything_is_down_is_not_killed_and_loses_nothing() {
    let rig = Rig::new();
    let (mut server, shared) = (rig.serve(&[]), Shared::new(&rig));
    let script = "echo early; touch /shared/wrote; seq 500000";
    let job = server.launch("job", on_release(&shared, script, json!({})));
    server.kill_all();
    shared.release();
    wait_for("its first write", || shared.read("wrote"));
    assert!(is_alive(pid_of(&job)));
    server.start();
    assert_has(
        &server.wait("job"),
        json!({"exit_code": 0, "output_complete": true}),
    );
    assert!(server.log("job") == format!("ready\nearly\n{}", numbers(500_000)));
}

#[test]
fn limits_and_a_stop_under_way_hold_after_a_restart() {
    let rig = Rig::new();
    let (mut server, shared) = (rig.serve(&[]), Shared::new(&rig));
    let limited = |script, limits: Value| on_release(&shared, script, json!({"limits": limits}));
    server.launch("grows", limited(NEEDS_20M, json!({"memory": "15m"})));
    server.launch("floods", limited("yes", json!({"output": "1m"})));
    server.launch(
        "spins",
        limited("while :; do :; done", json!({"cpu_time": 1})),
    );
    server.launch("lingers", limited("sleep 600", json!({"time": 1})));
    server.launch_script("stubborn", "trap '' TERM; echo ready; sleep 600", json!({}));
    server
        .on("POST", "stubborn/stop", json!({"grace": 1}))
        .is(200);
    server.kill_all();
    server.start();
    shared.release();
    let oom = json!({"scope": "container", "limit_bytes": 15 << 20});
    assert_has(
        &server.wait("grows"),
        json!({"outcome": "out_of_memory", "oom": oom}),
    );
    assert_eq!(server.wait("floods")["outcome"], "output_exceeded");
    assert_eq!(server.wait("spins")["outcome"], "cpu_time_exceeded");
    assert_eq!(server.wait("lingers")["outcome"], "timed_out");
    assert_has(
        &server.wait("stubborn"),
        json!({"outcome": "stopped", "stopped_by": "client"}),
    );
}

#[test]
fn after_a_reboot_results_are_kept_and_the_rest_is_lost() {
    let rig = Rig::new();
    let mut server = rig.serve(&[]);
    let done = server
        .on("PUT", "done?wait=finished", sh("echo hello; exit 3"))
        .is(201);
    let live = server.launch_script("live", "echo ready; sleep 600", json!({}));
    server.kill_all();
    kill_and_wait(pid_of(&live));
    wait_until("the cgroups to go", || {
        rig.cgroups().iter().for_each(|it| drop(fs::remove_dir(it)));
        rig.cgroups().is_empty()
    });
    let boot = rig.write("boot_id", "0e1f9a52-7c0d-4b6e-9d35-5b1c8f2a7e44\n");
    rustix::mount::mount_bind(boot, "/proc/sys/kernel/random/boot_id").unwrap();
    // A result that had not reached its own file is still in the journal.
    fs::write(format!("{}/containers/done/status.json", rig.dir), "").unwrap();

    server.start();
    assert_eq!(server.status("done"), done);
    assert_has(
        &server.wait("live"),
        json!({"outcome": "lost", "exit_code": null, "signal": null}),
    );
    assert_eq!(
        [server.log("done"), server.log("live")],
        ["hello\n", "ready\n"]
    );
}

#[test]
fn the_server_cleans_up_after_a_killed_batch_when_asked_about_it() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let file = rig.batch_file(&[json!({"id": "theirs", "command": ["sleep", "600"]})]);
    let batch = rig.sortie(&["batch", &file]).start();
    wait_until("its start", || server.ids("state=running") == ["theirs"]);
    let running = server.status("theirs");
    drop(batch);
    wait_for_exit(&running);
    assert_has(
        &server.wait("theirs"),
        json!({"state": "finished", "exit_code": null}),
    );
}

#[test]
fn an_engine_that_does_not_answer_holds_up_only_its_own_containers() {
    let rig = Rig::new();
    let mut server = rig.serve(&["--engines", "1"]);
    server.launch("job", sleeper());
    let engine = Pid::from_raw(server.engine_pids()[0]).unwrap();
    server.kill_front();
    kill_process(engine, Signal::STOP).unwrap();
    server.spawn();
    let health = wait_for("the socket", || {
        server.try_call("GET", "/healthz", b"").ok()
    });
    health.fails(503, "recovering", "engine serve-");
    let asked = server.begin("GET", "/v1/containers/job", 0).unwrap();
    assert_eq!(
        server
            .on("PUT", "other?wait=finished", sh("exit 5"))
            .is(201)["exit_code"],
        5
    );
    let answer = crate::server::Streamed::read_head(asked).unwrap().finish();
    answer.unwrap().fails(503, "recovering", "job");
    kill_process(engine, Signal::CONT).unwrap();
    assert_eq!(server.status("job")["state"], "running");
}

#[test]
fn launches_that_are_repeated_through_random_deaths_run_once() {
    let rig = Rig::new();
    let (mut server, shared) = (rig.serve(&[]), Shared::new(&rig));
    let (api, next, jobs) = (server.api.clone(), AtomicUsize::new(0), rounds(200, 12));
    let run = |job: usize| {
        let script = format!(
            "echo {job} >>/shared/starts; echo {job}; exit {}",
            job % 100
        );
        let (path, spec) = (
            format!("/v1/containers/{job}?wait=finished"),
            shared.spec(&script),
        );
        wait_for("a result", || {
            let reply = api
                .try_call("PUT", &path, spec.to_string().as_bytes())
                .ok()?;
            assert!([200, 201, 503].contains(&reply.code), "{reply:?}");
            (reply.code != 503).then(|| (job, reply.is(reply.code)))
        })
    };
    let results: Vec<_> = std::thread::scope(|scope| {
        let taken = || std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        let work = move || Vec::from_iter(taken().take_while(|job| *job < jobs).map(run));
        let clients = [(); 8].map(|()| scope.spawn(work));
        let mut random = fastrand::Rng::with_seed(3);
        while next.load(Relaxed) < jobs {
            let goal = jobs.min(next.load(Relaxed) + random.usize(1..12));
            wait_until("progress", || next.load(Relaxed) >= goal);
            match random.u8(..3) {
                0 => server.kill_engines(),
                1 => (server.kill_front(), server.start()).0,
                _ => (server.kill_all(), server.start()).0,
            }
        }
        clients
            .into_iter()
            .flat_map(|it| it.join().unwrap())
            .collect()
    });
    let (starts, events) = (shared.read("starts").unwrap(), server.events("oldest"));
    for (job, status) in results {
        let id = job.to_string();
        let runs = starts.lines().filter(|line| *line == id).count();
        match status["outcome"].as_str().unwrap() {
            "exited" => assert_eq!((runs, &status["exit_code"]), (1, &json!(job % 100))),
            "start_failed" | "lost" => assert_eq!(runs, 0, "{status}"),
            _ => panic!("{status}"),
        }
        if runs == 1 && status["output_complete"] == true {
            assert_eq!(log(&status, "stdout"), format!("{job}\n"));
        }
        assert_eq!(types(&events, &id).last().unwrap(), "finished", "{id}");
    }
}

#[test]
fn without_an_init_a_start_that_its_engine_does_not_survive_has_its_true_result() {
    let rig = Rig::new();
    let server = rig.serve(&ONE_ENGINE);
    let shared = Shared::new(&rig);
    for round in 0..rounds(8, 1) {
        let ids = Vec::from_iter((0..24).map(|job| format!("{round}-{job}")));
        for id in &ids {
            let mut spec = shared.spec(&format!("echo >>/shared/{id}; exit 7"));
            spec["init"] = false.into();
            server
                .on("PUT", &format!("{id}?start=false&wait=created"), spec)
                .is(201);
        }
        let engine = server.engine_pids()[0];
        let _starts = Vec::from_iter(ids.iter().map(|id| {
            server
                .begin("POST", &format!("/v1/containers/{id}/start"), 0)
                .unwrap()
        }));
        wait_until("a command to run", || {
            ids.iter().any(|id| shared.read(id).is_some())
        });
        kill_and_wait(engine);
        for id in &ids {
            // The engine may have died before it heard of the start.
            wait_until("the start to be taken", || {
                server.on("POST", &format!("{id}/start"), NONE).code != 503
            });
            let status = server.wait(id);
            let expected = match shared.read(id) {
                None => json!({"outcome": "start_failed", "error": {"stage": "recovering"}}),
                Some(lines) => {
                    assert_eq!(lines, "\n");
                    assert!(
                        status["times"]["running"].is_string() && status["pid"].is_number(),
                        "{status}"
                    );
                    json!({"outcome": "exited", "exit_code": 7})
                }
            };
            assert_has(&status, expected);
        }
    }
}

#[test]
fn a_note_that_a_dead_engines_reaper_writes_during_the_shutdown_leaves_no_folder() {
    needs!("strace");
    let rig = Rig::new();
    let mut server = rig.serve(&ONE_ENGINE);
    server.launch("job", sleeper());
    let parent = rig.shell(&format!("ps -o ppid= {}", server.engine_pids()[0]));
    let reaper: i32 = parent.ok().trim().parse().unwrap();
    server.kill_engines();
    server.status("job");
    let engine = server.engine_pids()[0];
    let signal = |pid, signal| kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
    signal(reaper, Signal::STOP);

    // The engine is held between emptying its folder and removing it.
    let name = server.engines()[0]["name"].as_str().unwrap().to_owned();
    let owner = format!("{}/engines/{name}/owner", rig.dir);
    let strace = rig
        .command("strace")
        .args(["-e", "inject=?unlink,unlinkat:signal=STOP:when=1"])
        .args(["-P", &owner, "-p", &engine.to_string()])
        .start();
    wait_until("strace to attach", || strace.stderr().contains("attached"));
    let shutdown = rig.sortie(&["shutdown", "-t", "0"]).start();
    wait_until("the engine's stop", || {
        strace.stderr().contains("stopped by SIGSTOP")
    });
    signal(reaper, Signal::CONT);
    wait_until("the reaper's end", || !is_alive(reaper));
    signal(engine, Signal::CONT);

    shutdown.finish().ok();
    server.wait_for_end().exits(0);
    rig.assert_no_leaks();
}
