//! Hooks: when and where they run, and what their failure does.

use std::fs;

use rustix::process::Signal;

use super::*;

fn hook(script: &str) -> Value {
    json!([{"path": "/bin/sh", "args": ["sh", "-c", script]}])
}

#[test]
fn each_hook_runs_at_its_time_and_in_its_place() {
    let oci = Runtime::new();
    let log = oci.write("shared/log", "");
    let note = |name: &str, log: &str| {
        let status = r#"$(sed 's/.*"status":"\([a-z]*\)".*/\1/')"#;
        hook(&format!(
            "echo {name} {status} $(test $(hostname) = sortie && echo in) >>{log}"
        ))
    };
    let mut hooks = json!({"startContainer": note("startContainer", "/tmp/log")});
    for name in [
        "prestart",
        "createRuntime",
        "createContainer",
        "poststart",
        "poststop",
    ] {
        hooks[name] = note(name, &log);
    }
    let mounts =
        json!([{"destination": "/tmp", "source": oci.path("shared"), "options": ["bind"]}]);
    oci.bundle("c", "", json!({"hooks": hooks, "mounts": mounts}));
    let expected = "prestart creating\ncreateRuntime creating\ncreateContainer creating in\n\
        startContainer created in\npoststart running\npoststop stopped\n";
    oci.call(&["run", "-b", "c", "c"]).ok();
    assert_eq!(fs::read_to_string(&log).unwrap(), expected);

    oci.call(&["create", "-b", "c", "c"]).ok();
    oci.call(&["start", "c"]).ok();
    oci.remove("c");
    assert_eq!(fs::read_to_string(&log).unwrap(), expected.repeat(2));
}

#[test]
fn a_create_container_hook_can_mount_into_the_root() {
    let oci = Runtime::new();
    let file = oci.write("driver", "from the host");
    let hooks = json!({"createContainer": hook(&format!("touch dev/driver; mount --bind {file} dev/driver"))});
    assert_eq!(
        oci.run("cat /dev/driver", json!({"hooks": hooks})).ok(),
        "from the host"
    );
}

#[test]
fn a_hook_that_fails_or_hangs_ends_the_creation() {
    let oci = Runtime::new();
    let failing = json!({"hooks": {"createRuntime": hook("echo no GPU >&2; exit 3")}});
    oci.run("echo ran", failing)
        .fails(1, "createRuntime hook #0: exit status 3, output: no GPU");
    oci.assert_nothing_is_left();

    let mut hanging = hook("touch hangs; exec sleep 600");
    oci.bundle("c", "", json!({"hooks": {"prestart": hanging}}));
    let create = oci.oci(&["create", "-b", "c", "c"]).start();
    wait_until("the hook", || fs::exists(oci.path("c/hangs")).unwrap());
    assert_eq!(oci.state("c")["status"], "creating");
    create.signal(Signal::INT);
    create.finish().fails(1, "interrupted by SIGINT");
    oci.assert_nothing_is_left();

    hanging[0]["timeout"] = json!(1);
    oci.run("", json!({"hooks": {"prestart": hanging}}))
        .fails(1, "timeout of 1s");
    oci.assert_nothing_is_left();
}

#[test]
fn what_a_killed_create_leaves_can_be_deleted() {
    let oci = Runtime::new();
    oci.bundle(
        "c",
        "",
        json!({"hooks": {"prestart": hook("kill -9 $PPID")}}),
    );
    oci.call(&["create", "-b", "c", "c"]).exits(-9);
    oci.await_stop("c");
    oci.call(&["delete", "c"]).ok();
    oci.assert_nothing_is_left();
}
