//! The blob store.

use super::*;

#[test]
fn a_blob_is_stored_under_its_digest_until_it_is_removed() {
    let rig = Rig::new();
    let mut server = rig.serve(&[]);
    let blob = server.upload(b"hello");
    assert_eq!(
        blob,
        "sha256:2cf24dba5fb0a30e26e83b2ac5b9e29e1b161e5c1fa7425e73043362938b9824"
    );
    assert_eq!(server.upload(b"hello"), blob);
    server.kill_all();
    server.start();
    let (route, spec) = (
        format!("/v1/blobs/{blob}"),
        json!({"command": ["cat"], "stdin": {"blob": blob}}),
    );
    assert_eq!(server.get(&route).body, "hello");
    let head = Streamed::read_head(server.begin("HEAD", &route, 0).unwrap())
        .unwrap()
        .reply;
    assert_eq!((head.code, head.header("content-length")), (200, Some("5")));
    assert_eq!(printed(&server.run(spec.clone())), "hello");
    server
        .on("PUT", "early?wait=finished", spec.clone())
        .is(201);
    assert_eq!(log(&rig.launch(spec.clone()), "stdout"), "hello");

    server.call("DELETE", &route, NONE).is(204);
    server.get(&route).fails(404, "not_found", &blob);
    server
        .call("POST", "/v1/run", spec.clone())
        .fails(409, "blob_missing", &blob);
    server
        .on("PUT", "late", spec.clone())
        .fails(409, "blob_missing", "stdin");
    server.on("PUT", "early", spec.clone()).is(200);
    assert_eq!(rig.launch(spec)["outcome"], "start_failed");
    server
        .get("/v1/blobs/abc")
        .fails(400, "invalid_request", "digest");
}

#[test]
fn a_large_blob_is_not_copied_and_no_job_changes_any() {
    let rig = Rig::new();
    rig.import_base();
    let server = rig.serve(&[]);
    for size in [100, 2 << 20] {
        let content = "x".repeat(size);
        let blob = server.upload(content.as_bytes());
        let inode = std::os::unix::fs::MetadataExt::ino(
            &std::fs::metadata(format!("{}/blobs/v1/{}", rig.dir, &blob[7..])).unwrap(),
        );
        let files = json!([{"path": "d/in", "blob": blob}, {"path": "/opt/in", "blob": blob}]);
        let script = "stat -c %i d/in; wc -c </opt/in; for f in d/in /opt/in /dev/stdin; do chmod 777 $f; echo y >>$f; done; touch d/new";
        let fields = json!({"image": "base", "files": files, "stdin": {"blob": blob}, "collect": [{"path": "d/in", "as": "blob"}]});
        let status = server.run(job(script, fields));
        let (seen, length) = printed(&status).split_once('\n').unwrap();
        assert_eq!(
            (seen == inode.to_string(), length.trim().parse()),
            (size > 100, Ok(size))
        );
        assert_eq!(status["collected"]["d/in"]["blob"] == blob, size > 100);
        assert!(server.get(&format!("/v1/blobs/{blob}")).body == content);
    }
}

#[test]
fn a_program_is_collected_once_and_run_from_its_blob() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let fields =
        json!({"fetch": [{"url": "/bin/busybox"}], "collect": [{"path": "echo", "as": "blob"}]});
    let built = server
        .on("PUT", "build?wait=finished", job("cp busybox echo", fields))
        .is(201);
    server.on("DELETE", "build", NONE).is(204);
    for (executable, outcome) in [(true, "exited"), (false, "start_failed")] {
        let file = json!({"path": "echo", "blob": built["collected"]["echo"]["blob"], "executable": executable});
        let status =
            server.run(json!({"command": ["./echo", "hi"], "files": [file], "user": "1000"}));
        assert_has(
            &status,
            json!({"outcome": outcome, "stdout": {"text": if executable { "hi\n" } else { "" }}}),
        );
    }
}

#[test]
fn the_store_is_bounded_and_the_least_recently_used_go_first() {
    let rig = Rig::new();
    let server = rig.serve(&["--blob-store-size", "1m", "--max-blob-size", "300k"]);
    let add = |byte| format!("/v1/blobs/{}", server.upload(&vec![byte; 300 << 10]));
    let routes = [add(b'a'), add(b'b'), add(b'c')];
    rig.shell("cd $SORTIE_DIR/blobs/v1; n=0; for f in $(ls -tr | grep '.\\{64\\}'); do touch -ad @$((++n)) $f; done").ok();
    assert_eq!(server.get(&routes[0]).code, 200);
    let last = add(b'd');
    let codes = routes.each_ref().map(|route| server.get(route).code);
    assert_eq!(
        (codes[0], codes[1] + codes[2], server.get(&last).code),
        (200, 200 + 404, 200)
    );
    let refused = server
        .try_call("POST", "/v1/blobs", &vec![0; 301 << 10])
        .unwrap();
    refused.fails(413, "too_large", "--max-blob-size");
    let status = server.run(job(
        "head -c 301K /dev/zero >f",
        json!({"collect": [{"path": "f", "as": "blob"}]}),
    ));
    assert!(
        status["error"]["message"]
            .as_str()
            .unwrap()
            .contains("--max-blob-size")
    );
}

#[test]
fn blobs_are_stored_on_an_overlay_and_an_abandoned_draft_goes() {
    let rig = Rig::new();
    crate::roots::put_directory_on_an_overlay(&rig);
    let server = rig.serve(&[]);
    server.upload(b"first");
    let drafts = format!("{}/blobs/v1/drafts", rig.dir);
    std::fs::write(format!("{drafts}/abandoned"), "half").unwrap();
    let blob = server.upload(b"second");
    assert_eq!(std::fs::read_dir(drafts).unwrap().count(), 0);
    let spec = json!({"command": ["cat"], "stdin": {"blob": blob}});
    assert_eq!(printed(&server.run(spec)), "second");
}
