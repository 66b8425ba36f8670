use super::*;
use crate::server::Api;

fn finish(api: &Api, id: &str, spec: Value) -> Value {
    api.on("PUT", &format!("{id}?wait=finished"), spec).is(201)
}

#[track_caller]
fn wait_for_ids(api: &Api, ids: &[&str]) {
    wait_until(&format!("only {ids:?} to be left"), || api.ids("") == ids);
}

#[test]
fn the_oldest_results_go_first_and_kept_or_live_ones_never() {
    let rig = Rig::new();
    let server = rig.serve(&["--retain-count", "2"]);
    server.launch("live", sleeper());
    finish(&server, "kept", json!({"command": ["true"], "keep": true}));
    let statuses = ["d", "c", "b", "a"].map(|id| finish(&server, id, sh("echo; touch file")));
    wait_for_ids(&server, &["a", "b", "kept", "live"]);
    server.on("GET", "c", NONE).is(404);
    assert!(!std::fs::exists(statuses[0]["sandbox_path"].as_str().unwrap()).unwrap());
    assert_eq!(
        types(&server.events("oldest"), "d").last().unwrap(),
        "removed"
    );
}

#[test]
fn a_removal_that_broke_off_is_finished_while_the_server_runs() {
    needs!("chattr");
    let rig = Rig::new();
    rig.tmpfs(&rig.dir, "");
    let server = rig.serve(&[]);
    finish(&server, "a", sh("touch file"));
    rig.shell("chattr +i dir/containers/a/sandbox/file").ok();
    server
        .on("DELETE", "a", NONE)
        .fails(500, "internal", "cannot remove");
    rig.shell("chattr -i dir/trash/*/sandbox/file").ok();
    wait_until("the trash to go", || {
        rig.shell("ls dir/trash").ok().is_empty()
    });
}

#[test]
fn an_id_that_is_used_again_counts_from_its_new_end() {
    let rig = Rig::new();
    let server = rig.serve(&["--retain-count", "2"]);
    for id in ["again", "b"] {
        finish(&server, id, sh("true"));
    }
    server.on("DELETE", "again", NONE).is(204);
    for id in ["again", "c"] {
        finish(&server, id, sh("true"));
    }
    wait_for_ids(&server, &["again", "c"]);
}

#[test]
fn results_go_at_their_age_also_those_of_an_earlier_server() {
    let rig = Rig::new();
    let mut server = rig.serve(&[]);
    finish(&server, "earlier", sh("true"));
    server.shutdown();
    let half_removed = rig.write("dir/trash/cut-short/sandbox/file", "");
    server.command.args(["--retain-age", "200ms"]);
    server.start();
    wait_until("the trash to go", || {
        !std::fs::exists(&half_removed).unwrap()
    });
    wait_for_ids(&server, &[]);
    finish(&server, "later", sh("true"));
    wait_for_ids(&server, &[]);
}

#[test]
fn logs_and_sandboxes_count_against_the_bytes() {
    let rig = Rig::new();
    let server = rig.serve(&["--retain-bytes", "2.5m"]);
    finish(&server, "a", sh("head -c 1048576 /dev/zero"));
    finish(
        &server,
        "b",
        sh("mkdir deep; head -c 1048576 /dev/zero >deep/file"),
    );
    finish(&server, "c", sh("head -c 1048576 /dev/zero >&2"));
    wait_for_ids(&server, &["b", "c"]);
    finish(&server, "huge", sh("head -c 4000000 /dev/zero"));
    wait_for_ids(&server, &["huge"]);
}
