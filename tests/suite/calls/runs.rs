//! One container in one call, which leaves nothing.

use std::{fs, io::Write, os::unix::net::UnixStream};

use super::*;

fn begin(server: &Api, spec: &Value) -> UnixStream {
    let body = spec.to_string();
    let mut stream = server.begin("POST", "/v1/run", body.len()).unwrap();
    stream.write_all(body.as_bytes()).unwrap();
    stream
}

fn sleepers(rig: &Rig, mark: &str) -> usize {
    let found = rig
        .command("pgrep")
        .args(["-fx", &format!("sleep {mark}")])
        .finish();
    found.stdout.lines().count()
}

fn metric(server: &Api, name: &str) -> u64 {
    let text = server.get("/metrics").body;
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    value.map_or(0, |value| value.parse().unwrap())
}

#[test]
fn a_spec_goes_in_and_the_result_comes_back_and_nothing_is_kept() {
    let rig = Rig::new();
    rig.import_base();
    let server = rig.serve(&["--engines", "1"]);
    let journal = format!(
        "{}/engines/{}/journal",
        rig.dir,
        server.engines()[0]["name"].as_str().unwrap()
    );
    let before = fs::read(&journal).unwrap();
    let script = r"cat in - >out; cat out; printf '\377' >&2; exit 3";
    let fields = json!({"id": "mine", "image": "base", "stdin": {"base64": "w6k="},
        "files": [{"path": "in", "text": "\"a\"\n"}], "collect": [{"path": "out", "as": "inline"}]});
    for _ in 0..3 {
        assert_has(
            &server.run(job(script, fields.clone())),
            json!({
                "id": "mine", "state": "finished", "outcome": "exited", "exit_code": 3, "error": null,
                "stdout": {"text": "\"a\"\né"}, "stderr": {"base64": "/w=="}, "output_complete": true,
                "collected": {"out": {"text": "\"a\"\né"}}, "stdout_path": null, "sandbox_path": null,
            }),
        );
    }
    assert_eq!((server.ids(""), server.events("oldest")), (vec![], vec![]));
    assert_eq!(
        fs::read_dir(format!("{}/containers", rig.dir))
            .unwrap()
            .count(),
        0
    );
    assert_eq!(fs::read(journal).unwrap(), before);
    assert_eq!(
        metric(&server, "sortie_finished_total{outcome=\"exited\"}"),
        3
    );
}

#[test]
fn limits_and_outcomes_are_those_of_any_container() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    for (script, limits, outcome) in [
        ("sleep 600", json!({"time": "100ms"}), "timed_out"),
        (
            "while :; do :; done",
            json!({"cpu_time": "100ms"}),
            "cpu_time_exceeded",
        ),
        (
            "exec dd if=/dev/zero of=/dev/null bs=20M count=1",
            json!({"memory": "15m"}),
            "out_of_memory",
        ),
        ("yes", json!({"output": "100k"}), "output_exceeded"),
        (
            "head -c 2m /dev/zero >f || head -c 2M /dev/zero >f",
            json!({"disk": "1m"}),
            "disk_exceeded",
        ),
        ("kill -SEGV $$", json!({}), "signaled"),
    ] {
        assert_has(
            &server.run(job(script, json!({"limits": limits}))),
            json!({"outcome": outcome}),
        );
    }
    let missing = server.run(json!({"command": ["missing"]}));
    assert_has(
        &missing,
        json!({"outcome": "start_failed", "error": {"stage": "exec"}, "stdout": {"text": ""}}),
    );
    assert_eq!(
        printed(&server.run(job("test -t 1 && echo hi", json!({"tty": true})))),
        "hi\r\n"
    );
    let bundle = rig.bundle(&["echo", "bundled"], |_| {});
    assert_eq!(printed(&server.run(json!({"bundle": bundle}))), "bundled\n");
    assert_eq!((server.ids(""), server.events("oldest")), (vec![], vec![]));
}

#[test]
fn no_run_sees_anything_of_the_one_before() {
    let rig = Rig::new();
    rig.import_base();
    let server = rig.serve(&["--engines", "1"]);
    let look = job(
        "ls -A . /tmp; stat -c '%a %u' .; test $(stat -c %Y .) -gt 99",
        json!({"image": "base"}),
    );
    let fresh = printed(&server.run(look.clone())).to_owned();
    for litter in [
        "touch a .b; ln -s / c",
        "mkdir -p d/e",
        "touch /tmp/f",
        "touch -d @1 .; chown 7 .; chmod 0 .",
        "seq 300 | xargs touch",
    ] {
        printed(&server.run(job(litter, json!({"image": "base"}))));
        assert_eq!(printed(&server.run(look.clone())), fresh, "after {litter}");
    }
    let attributes = |script: &str| {
        server.run(json!({"command": ["python3", "-c", format!("import os; {script}")]}))
    };
    printed(&attributes("os.setxattr('.', 'user.note', b'x')"));
    assert_eq!(printed(&attributes("print(os.listxattr('.'))")), "[]\n");
}

#[test]
fn each_run_has_its_own_host_name_in_a_reused_root() {
    let rig = Rig::new();
    rig.import_base();
    let (server, mut random) = (rig.serve(&["--engines", "1"]), fastrand::Rng::with_seed(1));
    for _ in 0..rounds(40, 6) {
        let id = random
            .choice([None, Some("second"), Some("eighth")])
            .unwrap();
        let spec = job(
            "hostname; cat /etc/hostname",
            json!({"image": "base", "id": id}),
        );
        let name = id.unwrap_or("sortie");
        assert_eq!(printed(&server.run(spec)), format!("{name}\n{name}\n"));
    }
}

#[test]
fn a_run_dies_with_its_connection_and_counts_in_admission() {
    let rig = Rig::new();
    let server = rig.serve(&["--max-containers", "1"]);
    let stream = begin(&server, &json!({"command": ["sleep", "6001"]}));
    wait_until("the job", || sleepers(&rig, "6001") == 1);
    assert_eq!(metric(&server, "sortie_run_containers"), 1);
    server
        .call("POST", "/v1/run", sh("true"))
        .fails(429, "host_full", "--max-containers");
    drop(stream);
    wait_until("the end of the job", || sleepers(&rig, "6001") == 0);
    printed(&server.run(sh("true")));
}

#[test]
fn the_death_of_an_engine_or_the_front_ends_its_runs_and_leaks_nothing() {
    let rig = Rig::new();
    rig.import_base();
    let mut server = rig.serve(&[]);
    // With a limit on disk, a run is in the journal.
    let specs = [json!({}), json!({"disk": "1g"})]
        .map(|limits| json!({"image": "base", "command": ["sleep", "6002"], "limits": limits}));
    let start = |server: &Api| {
        let streams = specs.each_ref().map(|spec| begin(server, spec));
        wait_until("the jobs", || sleepers(&rig, "6002") == 2);
        streams
    };
    let streams = start(&server);
    server.kill_engines();
    for stream in streams {
        Streamed::read_head(stream)
            .unwrap()
            .finish()
            .unwrap()
            .fails(500, "internal", "lost the engine");
    }
    wait_until("the end of the jobs", || sleepers(&rig, "6002") == 0);
    let streams = start(&server);
    server.kill_front();
    assert!(
        streams
            .into_iter()
            .all(|stream| Streamed::read_head(stream).is_err())
    );
    wait_until("the end of the jobs", || sleepers(&rig, "6002") == 0);
    server.start();
    let holds = || rig.sortie(&["image", "ls", "--json"]).finish().json()["containers"].take();
    wait_until("the image to be free", || holds() == 0);
    wait_until("the folders to go", || {
        fs::read_dir(format!("{}/containers", rig.dir))
            .unwrap()
            .count()
            == 0
    });
    assert!(server.events("oldest").is_empty());
}

#[test]
fn an_image_that_is_removed_stays_for_the_run_that_has_it() {
    let rig = Rig::new();
    rig.import_base();
    let server = rig.serve(&[]);
    let stream = begin(
        &server,
        &job(
            "sleep 6003; cat /bin/payload >/dev/null",
            json!({"image": "base"}),
        ),
    );
    let pid = wait_for("the job", || {
        rig.command("pgrep")
            .args(["-fx", "sleep 6003"])
            .finish()
            .stdout
            .trim()
            .parse()
            .ok()
    });
    rig.shell("sortie image rm base").ok();
    kill_and_wait(pid);
    printed(
        &Streamed::read_head(stream)
            .unwrap()
            .finish()
            .unwrap()
            .is(200),
    );
}

#[test]
fn tens_of_mebibytes_go_in_and_out_unchanged() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let text = "aé€𝄞\"\\\n\u{1}".repeat(rounds(1 << 20, 1 << 15));
    let fields = json!({"stdin": {"text": text}, "files": [{"path": "f", "text": text}], "collect": [{"path": "f", "as": "inline"}]});
    let status = server.run(job(r"cat; printf '\303' >>f", fields));
    assert!(printed(&status) == text);
    let collected = status["collected"]["f"]["base64"].as_str().unwrap();
    let decoded =
        base64::Engine::decode(&base64::engine::general_purpose::STANDARD, collected).unwrap();
    assert!(decoded == [text.as_bytes(), b"\xc3"].concat());
    wait_until("the copies to go", || {
        fs::read_dir(format!("{}/blobs/v1/tmp", rig.dir))
            .unwrap()
            .count()
            == 0
    });
}

#[test]
fn answers_that_nobody_reads_are_not_in_memory() {
    let rig = Rig::new();
    let mut server = rig.serve(&[]);
    let pids = [server.engine_pids(), vec![server.front().pid()]].concat();
    let anonymous_kib = || -> u64 {
        let of = |pid| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
            let line = status
                .lines()
                .find(|line| line.starts_with("RssAnon"))
                .unwrap();
            line.split_whitespace()
                .nth(1)
                .unwrap()
                .parse::<u64>()
                .unwrap()
        };
        pids.iter().map(of).sum()
    };
    let before = anonymous_kib();
    let count = rounds(40, 10) as u64;
    let streams: Vec<_> = (0..count)
        .map(|_| begin(&server, &sh(r"head -c 8M /dev/zero | tr '\0' '\377'")))
        .collect();
    let heads: Vec<_> = streams
        .into_iter()
        .map(|it| Streamed::read_head(it).unwrap())
        .collect();
    assert!(heads.iter().all(|head| head.reply.code == 200));
    let grown = anonymous_kib().saturating_sub(before);
    assert!(
        grown < count * (8 << 10) / 3,
        "{grown} KiB for {count} answers of 8 MiB"
    );
    printed(&server.run(sh("true")));
    server.shutdown().ok();
}

#[test]
fn a_run_whose_output_would_fill_the_disk_is_ended() {
    let rig = Rig::new();
    rig.tmpfs(&rig.dir, "size=16m");
    let server = rig.serve(&[]);
    let status = server.run(sh("while yes | head -c 200000; do sleep 0.01; done"));
    assert_eq!(status["outcome"], "disk_exceeded");
    printed(&server.run(sh("true")));
}

#[test]
fn a_bad_request_is_refused_with_the_name_of_its_field() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let file = |path| json!({"path": path, "text": ""});
    for (fields, words) in [
        (json!({"files": [file("../a")]}), "files.path"),
        (
            json!({"files": [file("a"), file("/sandbox/./a")]}),
            "is given twice",
        ),
        (
            json!({"files": [file("a"), file("a/b")]}),
            "both a file and a directory",
        ),
        (json!({"files": [file("a/")]}), "names a directory"),
        (json!({"files": [file("/proc/sys/a")]}), "the kernel's"),
        (
            json!({"files": [{"path": "a", "base64": "*"}]}),
            "files[0].base64: it is not base64",
        ),
        (
            json!({"files": [{"path": "a", "blob": "1"}]}),
            "files[0].blob",
        ),
        (
            json!({"files": [{"path": "a"}]}),
            "files[0]: give exactly one of",
        ),
        (json!({"stdin": {"base64": "*"}}), "stdin.base64"),
        (
            json!({"collect": [{"path": "a", "as": "blob", "to": "/a"}]}),
            "collect[0]: give exactly one",
        ),
        (
            json!({"collect": [{"path": "/a/../..", "as": "blob"}]}),
            "collect.path",
        ),
        (json!({"limits": {"output": "1g"}}), "limits.output"),
        (
            json!({"collect": [{"path": "a", "as": "blob"}, {"path": "a", "as": "inline"}]}),
            "collect.path: \"a\" is given twice",
        ),
        (json!({"keep": true}), "keep"),
        (json!({"open_stdin": "always"}), "open_stdin: a run is"),
        (json!({"file": []}), "did you mean files?"),
    ] {
        server
            .call("POST", "/v1/run", job("true", fields))
            .fails(400, "invalid_spec", words);
    }
    let inline = job("true", json!({"collect": [{"path": "a", "as": "inline"}]}));
    server
        .on("PUT", "a", inline)
        .fails(400, "invalid_spec", "collect.as");
    server
        .call("POST", "/v1/run", NONE)
        .fails(400, "invalid_spec", "expected a JSON object");
    server
        .call("POST", "/v1/run?timeout=1s", sh("true"))
        .fails(400, "invalid_request", "timeout");
    let huge = server.begin("POST", "/v1/run", 129 << 20).unwrap();
    Streamed::read_head(huge)
        .unwrap()
        .finish()
        .unwrap()
        .fails(413, "too_large", "128 MiB");
}
