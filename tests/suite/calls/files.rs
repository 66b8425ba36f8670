//! `files`, `fetch` and `collect` in the sandbox and in the image's own tree.

use std::fs;

use super::*;

#[test]
fn files_are_the_jobs_own_wherever_they_go() {
    let rig = Rig::new();
    rig.write("rootfs/testbed/old.py", "old");
    rig.shell("mkdir rootfs/{bin,etc} && cp /bin/busybox rootfs/bin && rootfs/bin/busybox --install rootfs/bin && ln -s /testbed rootfs/link").ok();
    rig.shell("mkdir -p repo/src && printf fetched >repo/src/a && printf replaced >repo/b && tar -C repo -cf repo.tar .").ok();
    rig.import_base();
    let files = json!([
        {"path": "d/e/run", "text": "#!/bin/sh\nprintf ran", "executable": true}, {"path": "/link/old.py", "text": "new"},
        {"path": "/testbed/r/b", "base64": "Yg=="}, {"path": "/cache/c", "text": "c"},
    ]);
    let fetch = json!([{"url": rig.path("repo.tar"), "extract": true, "to": "/testbed/r"}]);
    let script = "d/e/run; cat /testbed/old.py /testbed/r/src/a /testbed/r/b /cache/c; stat -c ' %u:%g' d d/e/run /testbed/old.py /testbed/r/src /cache/c | uniq";
    for (user, more) in [
        ("0:0", json!({})),
        ("1000:1001", json!({})),
        (
            "5:6",
            json!({"userns": {"uid_map": [{"container": 0, "host": 100_000, "size": 100}]}}),
        ),
        ("0:0", json!({"cap_add": ["NET_ADMIN"]})),
    ] {
        let mut spec = job(script, more);
        for (name, value) in [
            ("image", json!("base")),
            ("user", json!(user)),
            ("files", files.clone()),
            ("fetch", fetch.clone()),
            ("tmpfs", json!([{"target": "/cache"}])),
        ] {
            spec[name] = value;
        }
        let status = rig.launch(spec);
        assert_has(&status, json!({"exit_code": 0, "error": null}));
        assert_eq!(log(&status, "stdout"), format!("rannewfetchedbc {user}\n"));
        assert_eq!(status["spec"]["files"][0]["text"], "***");
    }
    assert_eq!(
        rig.run(&["--image", "base", "cat", "/testbed/old.py"]).ok(),
        "old"
    );
}

#[test]
fn a_file_that_cannot_be_placed_fails_the_start_and_names_its_path() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let at = |path| {
        server.run(job(
            "cat /tmp/a",
            json!({"files": [{"path": path, "text": "x"}]}),
        ))
    };
    assert_eq!(printed(&at("/tmp/a")), "x");
    let status = at("/usr/bin/planted");
    assert_eq!(status["outcome"], "start_failed");
    let message = status["error"]["message"].as_str().unwrap();
    assert!(
        message.contains("/usr/bin/planted") && message.contains("read-only"),
        "{message}"
    );
}

#[test]
fn a_copy_keeps_its_holes_and_takes_the_place_of_no_device() {
    let rig = Rig::new();
    rig.run(&[
        "--collect",
        "f:holes",
        "sh",
        "-c",
        "echo a >f; truncate -s 1G f; echo b >>f",
    ])
    .ok();
    assert_eq!(
        rig.shell("stat -c %s holes; tail -c 2 holes; test $(stat -c %b holes) -lt 9999")
            .ok(),
        "1073741826\nb\n"
    );
    rig.shell("mknod null c 1 3; ln -s /proc/self/fd/1 stdout")
        .ok();
    for to in ["null", "stdout"] {
        let ran = rig.shell(&format!(
            "sortie run --collect f:{to} touch f >printed; test -c null -a -L stdout"
        ));
        assert!(ran.exits(0).stderr.contains("is a device"), "{ran:?}");
    }
}

#[test]
fn a_commit_keeps_a_blob_that_was_mounted() {
    let rig = Rig::new();
    rig.import_base();
    let server = rig.serve(&[]);
    let files = json!([{"path": "/m/large", "blob": server.upload(&vec![7; 2 << 20])}]);
    server.launch(
        "a",
        job("sleep 600", json!({"image": "base", "files": files})),
    );
    server
        .on("POST", "a/commit", json!({"name": "with"}))
        .is(200);
    let ran = server.run(job(
        "tr -cd '\\7' </m/large | wc -c",
        json!({"image": "with"}),
    ));
    assert_eq!(printed(&ran), "2097152\n");
}

#[test]
fn what_is_in_the_sandbox_is_collected_after_an_end_that_no_engine_saw() {
    let rig = Rig::new();
    rig.import_base();
    let mut server = rig.serve(&["--engines", "1"]);
    let collect = json!([{"path": "/report", "to": rig.path("report")}, {"path": "own", "to": rig.path("own")}]);
    let status = server.launch_script(
        "a",
        "echo 1 | tee /report >own; echo ready; sleep 600",
        json!({"image": "base", "collect": collect}),
    );
    server.kill_all();
    crate::server::kill_and_wait(status["pid"].as_i64().unwrap() as i32);
    server.start();
    assert!(
        server.wait("a")["error"]["message"]
            .to_string()
            .contains("/report")
    );
    assert_eq!(fs::read_to_string(rig.path("own")).unwrap(), "1\n");
}

#[test]
fn patterns_absolute_paths_and_optional_files_are_collected() {
    let rig = Rig::new();
    rig.import_base();
    let server = rig.serve(&[]);
    let script = "mkdir -p /testbed/r/deep d; cd /testbed; echo 1 >r/a.xml; echo 2 >r/deep/b.xml; echo 3 >r/c.txt; touch r/.d.xml; ln -s /etc/hosts r/link.xml; cd /sandbox; echo 4 >'[x]'; echo 5 >x; echo 6 >d/f";
    let collect = json!([
        {"path": "/testbed/r/*.xml", "as": "inline"}, {"path": "/testbed/**/*.xml", "to": rig.path("out")},
        {"path": "[x]", "as": "inline"}, {"path": "d", "as": "inline"},
        {"path": "none", "as": "inline", "optional": true}, {"path": "/none/*", "to": rig.path("none"), "optional": true},
    ]);
    let status = server.run(job(script, json!({"image": "base", "collect": collect})));
    assert!(
        status["error"]["message"].to_string().contains("link.xml"),
        "{status}"
    );
    assert_eq!(
        status["collected"],
        json!({"/testbed/r/a.xml": {"text": "1\n"}, "[x]": {"text": "4\n"}, "d/f": {"text": "6\n"}})
    );
    assert_eq!(
        rig.shell("find out -type f -o -type l | sort").ok(),
        "out/r/a.xml\nout/r/deep/b.xml\nout/r/link.xml\n"
    );

    let collect = json!([{"path": "*.xml", "as": "inline"}, {"path": "x", "as": "inline"}]);
    let status = server.run(job("echo >x", json!({"collect": collect})));
    assert_has(
        &status,
        json!({"exit_code": 0, "error": {"stage": "collecting"}, "collected": {"x": {"text": "\n"}}}),
    );
    let collect = json!([{"path": "*", "to": rig.path("odd")}, {"path": "*", "as": "inline"}]);
    let status = server.run(job(
        r"echo 7 >$(printf 'a\377')",
        json!({"collect": collect}),
    ));
    assert!(
        status["error"]["message"].to_string().contains("not UTF-8"),
        "{status}"
    );
    assert_eq!(rig.shell("cat odd/*").ok(), "7\n");
    let flags = [
        "--image",
        "base",
        "--collect",
        "/etc/hostname:name",
        "--collect",
        "no:no,optional",
        "--collect",
        "/etc/hostname,as=blob",
        "-h",
        "me",
        "true",
    ];
    let ran = rig.run(&flags);
    assert_eq!(
        (ran.code, fs::read_to_string(rig.path("name")).unwrap()),
        (0, "me\n".into())
    );
    assert!(ran.status["collected"]["/etc/hostname"]["blob"].is_string());
}

#[test]
fn no_link_of_the_job_leads_a_collect_to_the_host() {
    let rig = Rig::new();
    rig.import_base();
    let (server, secret) = (rig.serve(&[]), rig.write("host/secret", "secret"));
    let script = format!(
        "ln -s {0}/host /out; ln -s ../../../../../../..{0}/host /up; ln -s {secret} /file; ln -s /proc/1/root /magic",
        rig.root
    );
    for path in [
        "/out/secret",
        "/up/secret",
        "/file",
        "/out/*",
        &format!("/magic{secret}"),
    ] {
        let status = server.run(job(
            &script,
            json!({"image": "base", "collect": [{"path": path, "as": "inline"}]}),
        ));
        assert_has(
            &status,
            json!({"exit_code": 0, "error": {"stage": "collecting"}}),
        );
        assert_eq!(status["collected"], json!({}), "{path}");
    }
}
