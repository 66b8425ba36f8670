//! What people publish has the names of variables, and neither their values nor passwords.

use crate::harness::*;

const SECRET: &str = "hunter2";

/// Its fetch fails: nothing listens in the test's own network namespace.
fn spec(id: &str) -> Value {
    let url = format!("http://me:{SECRET}@127.0.0.1:9/file?key={SECRET}");
    json!({"id": id, "command": ["true"], "env": {"TOKEN": SECRET}, "fetch": [{"url": url}]})
}

#[track_caller]
fn assert_redacted(text: &str) {
    assert!(text.contains(r#""TOKEN":"***""#), "{text}");
    assert!(text.contains("http://***@127.0.0.1:9/file?***"), "{text}");
    assert!(!text.contains(SECRET), "{text}");
}

#[test]
fn the_status_of_a_run_has_no_secrets() {
    let rig = Rig::new();
    let url = spec("a")["fetch"][0]["url"].as_str().unwrap().to_owned();
    let ran = rig.run(&[
        "--json",
        "-e",
        &format!("TOKEN={SECRET}"),
        "--fetch",
        &url,
        "true",
    ]);
    assert_redacted(&ran.status.to_string());
    assert_redacted(&format!("{}{}", ran.stdout, ran.stderr));
}

#[test]
fn results_of_a_batch_have_no_secrets_and_inspect_has_them() {
    let rig = Rig::new();
    let file = rig.batch_file(&[spec("a")]);
    // It runs, is refused as being on record, and is resumed.
    for flags in [&[][..], &[], &["--resume"]] {
        let output = rig.sortie(&["batch", &file]).args(flags).finish();
        assert_redacted(&(output.stdout + &output.stderr));
    }
    assert_redacted(&rig.sortie(&["ls", "--json"]).finish().ok());
    let inspected = rig.sortie(&["inspect", "a"]).finish().json();
    assert_has(&inspected, json!({"spec": spec("a")}));
}

#[test]
fn the_servers_events_and_batches_have_no_secrets() {
    let rig = Rig::new();
    let mut server = rig.serve(&[]);
    assert_redacted(&server.call("POST", "/v1/batch", spec("a")).body);
    assert_redacted(&rig.sortie(&["wait", "--json", "a"]).finish().stdout);
    assert_has(&server.status("a"), json!({"spec": spec("a")}));
    let events = server.events("oldest");
    assert_redacted(&json!(events).to_string());

    server.end_front(rustix::process::Signal::TERM);
    assert_redacted(&rig.shell("cat dir/events/*").ok());
    server.start();
    assert_eq!(server.events("oldest"), events);
}
