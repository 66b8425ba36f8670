use clap::Parser;
use serde_json::{Value, json};

use super::*;
use crate::spec::from_json;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    spec: SpecFlags,
}

#[track_caller]
fn same(flags: &str, json: Value) {
    let words = shlex::split(&format!("sortie {flags}")).unwrap();
    let from_flags = Flags::try_parse_from(words).unwrap().spec.into_spec();
    let mut from_json: Spec = from_json(json.to_string().as_bytes()).unwrap();
    from_json.make_absolute(&here());
    assert_eq!(from_flags.unwrap(), from_json);
}

#[test]
fn what_follows_the_command_belongs_to_it() {
    same(
        "ls -l --id x",
        json!({"command": ["ls", "-l", "--id", "x"]}),
    );
    same("--id x -- -l", json!({"id": "x", "command": ["-l"]}));
}

#[test]
fn process_flags_give_the_spec_that_json_does() {
    same(
        "--name a -l k=v=w --keep --entrypoint '' -e A=1=2 -e B= -w /w -u 1:2 --hostname h \
         --stdin in -t --no-init --stop-signal sigint --stop-grace 1m --ulimit NOFILE=1:unlimited x",
        json!({"id": "a", "labels": {"k": "v=w"}, "keep": true, "entrypoint": [],
            "env": {"A": "1=2", "B": ""}, "cwd": "/w", "user": "1:2", "hostname": "h",
            "stdin": {"path": "in"}, "tty": true, "init": false, "stop_signal": 2, "stop_grace": 60,
            "ulimits": {"nofile": {"soft": 1, "hard": -1}}, "command": ["x"]}),
    );
}

#[test]
fn file_flags_give_the_spec_that_json_does() {
    same(
        "--rootfs r --read-only --parent p -v a:/a -v b:/b:ro,parent --tmpfs /t:size=1m,exec \
         --fetch http://h/a,b,extract,to=c --fetch extract --collect o:p,max=1k --log-size 1m x",
        json!({"rootfs": "r", "read_only": true, "parent": "p", "command": ["x"],
            "mounts": [{"source": "a", "target": "/a"},
                {"source": "b", "target": "/b", "read_only": true, "from": "parent"}],
            "tmpfs": [{"target": "/t", "options": ["size=1m", "exec"]}],
            "fetch": [{"url": "http://h/a,b", "extract": true, "to": "c"}, {"url": "extract"}],
            "collect": [{"path": "o", "to": "p", "max_bytes": 1024}], "log_rotate": {"size": "1m"}}),
    );
}

#[test]
fn limit_and_privilege_flags_give_the_spec_that_json_does() {
    same(
        "-m 1.5g --cpus .5 --timeout 250ms --device-read-bps /dev/a:b:1m --hugetlb 2MB:4m \
         --net host --ports 80,90-91 --ports 7 --cap-drop chown,kill --device /dev/fuse:r \
         --userns 0:1000:10 --seccomp unconfined x",
        json!({"limits": {"memory": "1536MiB", "cpus": "500m", "time": 0.25,
                "device_read_bps": {"/dev/a:b": 1048576}, "hugetlb": {"2MB": "4M"}},
            "network": "host", "ports": [80, "90-91", "7"], "cap_drop": ["chown", "kill"],
            "devices": [{"source": "/dev/fuse", "permissions": "r"}], "seccomp": "unconfined",
            "userns": {"uid_map": [{"container": 0, "host": 1000, "size": 10}]}, "command": ["x"]}),
    );
    let none_allowed = json!({"network": "host", "ports": [], "pod": true});
    same("--network host --ports '' --pod", none_allowed);
}

#[test]
fn dockers_spellings_mean_what_they_do_there() {
    same(
        "-h db --pids-limit -1 --ulimit stack=256m:-1 x",
        json!({"hostname": "db", "limits": {"pids": -1}, "command": ["x"],
            "ulimits": {"stack": {"soft": 268435456, "hard": -1}}}),
    );
}

#[test]
fn a_published_range_is_a_mapping_for_each_port() {
    let publish = ["1:2", "[::1]:7000:80/udp", "[::1]:7001:81/udp"];
    same(
        "--net bridge -p 1:2 -p [::1]:7000-7001:80-81/udp x",
        json!({"network": "bridge", "publish": publish, "command": ["x"]}),
    );
    assert!(
        values::publish("7000-7002:80-81")
            .unwrap_err()
            .to_string()
            .contains("differ in length")
    );
}

#[test]
fn an_env_file_may_be_written_for_docker_or_for_a_shell() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = "\u{feff}# note\r\nA=1\r\n\r\n export B = two words \nexport C=\" x \"\nD='a'\nE=#\nUNSET_\n";
    std::fs::write(&file, text).unwrap();
    let env = json!({"A": "flag", "B": "two words", "C": " x ", "D": "'a'", "E": "#"});
    same(
        &format!("-e A=flag --env-file {} x", file.path().display()),
        json!({"env": env, "command": ["x"]}),
    );
}
