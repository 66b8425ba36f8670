//! Further commands in a running container, and terminals.

use std::{
    fs::File,
    io::{Read, Write},
    process::{Child, Stdio},
};

use rustix::{
    process::Signal,
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize},
};

use crate::{harness::*, ports::payload_mounts, server::Server};

fn serve_one(rig: &Rig, mut spec: Value) -> Server<'_> {
    let server = rig.serve(&["--engines", "1"]);
    spec["command"] = json!(["sleep", "600"]);
    assert_eq!(server.launch("job", spec)["error"], Value::Null);
    server
}

#[track_caller]
fn exec(rig: &Rig, args: &[&str]) -> Output {
    rig.sortie(&["exec"]).args(args).finish()
}

#[test]
fn a_command_has_the_containers_namespaces_limits_and_restrictions() {
    let rig = Rig::new();
    let mut server = rig.serve(&["--engines", "1"]);
    // Its cgroup namespace is another that shows the same.
    let look = "for n in /proc/self/ns/[!c]*; do readlink $n; done; cat /proc/self/cgroup; id; pwd; \
        grep -E '^(Cap|Seccomp:|NoNew|Umask|SigBlk)' /proc/self/status; ulimit -n; echo $A; ls /proc/self/fd /";
    let specs = [
        json!({"user": "1000:1000", "cwd": "/tmp"}),
        json!({"userns": {"uid_map": [{"container": 0, "host": 100000, "size": 65536}]}}),
        json!({"network": "host", "init": false, "cap_drop": ["CHOWN"], "stop_grace": 0}),
    ];
    let mut ids = Vec::new();
    for mut spec in specs {
        spec["rootfs"] = rig.rootfs().into();
        spec["env"] = json!({"A": "b"});
        spec["ulimits"] = json!({"nofile": {"soft": 77, "hard": 99}});
        ids.push(format!("job-{}", ids.len()));
        let script = format!("{look}; echo ready; exec sleep 600");
        server.launch_script(&ids[ids.len() - 1], &script, spec);
    }
    for _before_and_after_recovery in 0..2 {
        for id in &ids {
            assert_eq!(
                exec(&rig, &[id, "sh", "-c", look]).ok() + "ready\n",
                server.log(id)
            );
        }
        server.kill_all();
        server.start();
    }
}

#[test]
fn a_timeout_ends_all_that_the_command_started_and_nothing_else() {
    let rig = Rig::new();
    let server = serve_one(&rig, json!({}));
    let script = "setsid sleep 601 >/dev/null 2>&1 &";
    exec(&rig, &["job", "sh", "-c", script]).ok();
    let script = "(setsid sleep 602 &); echo started; sleep 602 | cat";
    let command = json!({"command": ["sh", "-c", script]});
    let answer = wait_for("a command that gets as far as its output", || {
        let answer = server
            .on("POST", "job/exec?timeout=500ms", command.clone())
            .is(200);
        (answer["stdout"]["text"] == "started\n").then_some(answer)
    });
    assert_has(
        &answer,
        json!({"timed_out": true, "signal": 9, "out_of_memory": false}),
    );
    let left = || {
        exec(
            &rig,
            &[
                "job",
                "sh",
                "-c",
                "cat /proc/[0-9]*/cmdline | tr '\\0' '\\n' | grep -x '60[12]'",
            ],
        )
        .stdout
    };
    wait_until("only the earlier command's child to be left", || {
        left() == "601\n"
    });
}

#[test]
fn a_command_that_is_killed_for_memory_says_so() {
    let rig = Rig::new();
    let server = serve_one(&rig, json!({"limits": {"memory": "20m"}}));
    let greedy = ["dd", "if=/dev/zero", "of=/dev/null", "bs=100M", "count=1"];
    let answer = server
        .on("POST", "job/exec", json!({"command": greedy}))
        .is(200);
    assert_has(&answer, json!({"signal": 9, "out_of_memory": true}));
    exec(&rig, &[&["job"][..], &greedy].concat()).fails(137, "killed for memory");
    let answer = server.on(
        "POST",
        "job/exec",
        json!({"command": ["sh", "-c", "kill -9 $$"]}),
    );
    assert_has(
        &answer.is(200),
        json!({"signal": 9, "out_of_memory": false}),
    );
}

#[test]
fn a_command_has_its_own_streams_settings_and_exit_code() {
    let rig = Rig::new();
    let server = serve_one(&rig, json!({}));
    let script = "echo $A $PWD $(id -u) > /dev/stdout; cat; echo bad >&2; exit 7";
    let ran = exec(
        &rig,
        &[
            "-e", "A=b", "-w", "/tmp", "-u", "1000", "job", "sh", "-c", script,
        ],
    );
    assert_eq!(
        (&*ran.exits(7).stdout, &*ran.stderr),
        ("b /tmp 1000\n", "bad\n")
    );
    exec(&rig, &["job", "sh", "-c", "kill -TERM $$"]).exits(143);
    // The engine's answer races the client's first frame.
    for _ in 0..rounds(10, 1) {
        exec(&rig, &["job", "absent"]).fails(127, "not found");
    }
    exec(&rig, &["job", "/tmp"]).fails(126, "permission denied");
    exec(&rig, &["-u", "nobody-at-all", "job", "true"]).fails(125, "unable to find user");
    exec(&rig, &["nobody", "true"]).fails(125, "no container");
    let bulk = "head -c 3000000 /dev/urandom > in; cat in | sortie exec -i job cat | cmp - in";
    rig.shell(bulk).ok();
    assert_eq!(rig.shell("yes | sortie exec -i job head -n 1").ok(), "y\n");
    assert_eq!(
        exec(&rig, &["job", "sh", "-c", "sleep 600 & echo left"]).ok(),
        "left\n"
    );
    assert_eq!(
        (server.status("job")["state"].as_str(), &*server.log("job")),
        (Some("running"), "")
    );
}

#[test]
fn a_command_leads_a_session_and_is_bound_by_the_filter_and_the_limit_on_processes() {
    let rig = Rig::new();
    let _server = serve_one(&rig, json!({"limits": {"pids": 4}}));
    let script = "read pid _ _ parent group session _ < /proc/$$/stat; \
        echo $parent $((group - pid)) $((session - pid))";
    assert_eq!(exec(&rig, &["job", "sh", "-c", script]).ok(), "0 0 0\n");
    exec(&rig, &["job", "unshare", "-U", "true"]).fails(1, "not permitted");
    // The init is not counted. This leaves room for one process, and an exec takes two.
    for _ in 0..2 {
        exec(&rig, &["-d", "job", "sleep", "600"]).ok();
    }
    exec(&rig, &["job", "true"]).fails(125, "cannot create the process");
}

#[test]
fn a_command_is_bound_by_the_memory_limit() {
    let rig = Rig::new();
    let mounts = payload_mounts();
    let _server = serve_one(&rig, json!({"limits": {"memory": "32m"}, "mounts": mounts}));
    exec(&rig, &["job", "/payload", "alloc", "64"]).exits(137);
}

#[test]
fn a_command_gets_its_clients_signals_and_ends_with_it() {
    let rig = Rig::new();
    let _server = serve_one(&rig, json!({}));
    let start = |script| {
        let mut command = rig.sortie(&["exec", "-i", "job", "sh", "-c", script]);
        let client = command.stdin(File::open("/dev/zero").unwrap()).start();
        client.wait_for_stdout("ready");
        client
    };
    let trapping = start("trap 'exit 9' TERM; echo ready; sleep 600 & wait");
    trapping.signal(Signal::TERM);
    trapping.finish().exits(9);
    drop(start("echo $$ > pid; echo ready; exec sleep 600"));
    wait_until("the command's end", || {
        exec(&rig, &["job", "sh", "-c", "kill -0 $(cat pid)"]).code == 1
    });
}

#[test]
fn a_client_that_reads_nothing_does_not_hold_up_the_containers_end() {
    let rig = Rig::new();
    let server = serve_one(&rig, json!({}));
    let flood = ["exec", "job", "sh", "-c", "touch up; exec cat /dev/zero"];
    let mut client = rig.sortie(&flood).stdout(Stdio::piped()).spawn().unwrap();
    wait_until("the command", || exec(&rig, &["job", "ls", "up"]).code == 0);
    server.on("POST", "job/stop", Value::Null);
    assert_eq!(server.wait("job")["state"], "finished");
    std::io::copy(client.stdout.as_mut().unwrap(), &mut std::io::sink()).unwrap();
    assert_eq!(client.wait().unwrap().code(), Some(143));
    exec(&rig, &["job", "true"]).fails(125, "finished");
}

#[test]
fn one_request_runs_a_command_and_gives_its_output() {
    let rig = Rig::new();
    let server = serve_one(&rig, json!({}));
    let post = |query: &str, body| server.on("POST", &format!("job/exec{query}"), body);
    let body = json!({"command": ["sh", "-c", "cat; echo b >&2; exit 3"], "stdin": {"text": "a"}});
    let expected = json!({
        "exit_code": 3, "signal": null, "error": null,
    "stdout": {"text": "a"}, "stderr": {"text": "b\n"},
        "output_complete": true, "timed_out": false, "out_of_memory": false,
    });
    assert_has(&post("", body).is(200), expected);
    let blob = server
        .try_call("POST", "/v1/blobs", &[0xff; 300_000])
        .unwrap()
        .is(200);
    let body = json!({"command": ["tail", "-c", "3"], "stdin": {"blob": blob["blob"]}});
    assert_eq!(post("", body).is(200)["stdout"], json!({"base64": "////"}));
    let flood = post(
        "",
        json!({"command": ["sh", "-c", "yes | head -c 2000000"]}),
    )
    .is(200);
    assert_eq!(flood["stdout"]["text"].as_str().unwrap().len(), 1 << 20);
    assert_eq!(flood["output_complete"], false);
    let late = post("?timeout=50ms", json!({"command": ["sleep", "600"]})).is(200);
    assert_has(&late, json!({"signal": 9, "timed_out": true}));
    let absent = post("", json!({"command": ["absent"]})).is(200);
    assert_has(
        &absent,
        json!({"exit_code": null, "error": {"stage": "exec", "errno": 2}}),
    );
    post("", json!({"comand": ["true"]})).is(400);
    post("", Value::Null).is(400);
}

/// Sortie on a terminal of the test's own.
struct Terminal {
    master: File,
    sortie: Child,
    shown: String,
}

impl Terminal {
    fn open(rig: &Rig, args: &[&str]) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        rustix::io::ioctl_fionbio(&master, true).unwrap();
        Self::resize(&master, 30, 100);
        let end = || ioctl_tiocgptpeer(&master, flags).unwrap();
        let mut command = rig.command("setsid");
        command.args(["--ctty", SORTIE]).args(args);
        let sortie = command.stdin(end()).stdout(end()).stderr(end()).spawn();
        Self {
            sortie: sortie.unwrap(),
            master,
            shown: String::new(),
        }
    }

    fn resize(master: &File, ws_row: u16, ws_col: u16) {
        let (ws_xpixel, ws_ypixel) = (0, 0);
        tcsetwinsize(
            master,
            Winsize {
                ws_row,
                ws_col,
                ws_xpixel,
                ws_ypixel,
            },
        )
        .unwrap();
    }

    fn is_raw(&self) -> bool {
        !(tcgetattr(&self.master).unwrap().local_modes).contains(LocalModes::ICANON)
    }

    #[track_caller]
    fn expect(&mut self, text: &str) {
        wait_until(text, || {
            let _ = self.master.read_to_string(&mut self.shown);
            self.shown.contains(text)
        });
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        eprintln!("the terminal showed {:?}", self.shown);
        let _ = self.sortie.kill();
        let _ = self.sortie.wait();
    }
}

#[test]
fn a_terminal_passes_keys_and_sizes_and_is_restored() {
    let rig = Rig::new();
    let _server = serve_one(&rig, json!({}));
    let script = "trap 'stty size' WINCH; trap 'echo interrupted; exit 5' INT; \
        echo $(tty) $(stty size); read -r line; echo got $line; while :; do sleep 0.05; done";
    for way in [&["exec", "-it", "job"][..], &["run", "-it"]] {
        let mut terminal = Terminal::open(&rig, &[way, &["sh", "-c", script]].concat());
        terminal.expect("/dev/pts/0 30 100\r");
        wait_until("raw mode", || terminal.is_raw());
        terminal.master.write_all(b"hix\x7f\r").unwrap();
        terminal.expect("got hi\r\n");
        Terminal::resize(&terminal.master, 40, 120);
        terminal.expect("40 120\r\n");
        terminal.master.write_all(b"\x03").unwrap();
        terminal.expect("interrupted\r\n");
        assert_eq!(terminal.sortie.wait().unwrap().code(), Some(5));
        assert!(!terminal.is_raw());
    }
}
