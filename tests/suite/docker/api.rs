//! What no ordinary client sends, and what a client cannot see.

use std::{
    io::{Read, Write},
    net::Shutdown,
    os::unix::{fs::PermissionsExt, net::UnixStream},
};

use super::*;

const NONE: Value = Value::Null;

impl Host<'_> {
    pub(super) fn pull(&self) {
        assert!(
            self.api
                .call(
                    "POST",
                    &format!("/images/create?fromImage={IMAGE}:latest"),
                    NONE
                )
                .body
                .contains("Downloaded")
        );
    }

    #[track_caller]
    pub(super) fn create(&self, name: &str, script: &str, host_config: Value) {
        let body = json!({"Image": IMAGE, "Cmd": ["sh", "-c", script], "HostConfig": host_config});
        self.api
            .call("POST", &format!("/containers/create?name={name}"), body)
            .is(201);
    }

    #[track_caller]
    pub(super) fn post(&self, rest: &str, code: u16) -> Value {
        self.api
            .call("POST", &format!("/containers/{rest}"), NONE)
            .is(code)
    }

    pub(super) fn inspect(&self, name: &str) -> Value {
        self.api.get(&format!("/containers/{name}/json")).is(200)
    }
}

#[test]
fn versions_are_negotiated_and_what_cannot_be_honoured_is_refused_by_name() {
    needs!("docker-registry", "skopeo");
    let rig = Rig::new();
    let host = Host::new(&rig);
    host.pull();
    assert_eq!(host.api.get("/_ping").header("api-version"), Some("1.47"));
    let create = |body: Value| {
        let mut body = body;
        (body["Image"], body["Cmd"]) = (json!(IMAGE), json!(["true"]));
        host.api.call("POST", "/v1.41/containers/create", body)
    };
    for (reply, code, words) in [
        (host.api.get("/v1.23/info"), 400, "too old"),
        (
            host.api.get("/v1.48/info"),
            400,
            "Maximum supported API version is 1.47",
        ),
        (
            host.api
                .call("POST", "/build?version=2&remote=client-session", NONE),
            501,
            "buildx",
        ),
        (host.api.get("/swarm"), 501, "Nomad"),
        (host.api.get("/plugins"), 501, "plugins"),
        (
            host.api.get("/containers/none/json"),
            404,
            "No such container: none",
        ),
        (
            host.api.get("/containers/json?filters=%7B%22what%22:[]%7D"),
            400,
            "invalid filter 'what'",
        ),
        (
            create(json!({"HostConfig": {"CpuCount": 1}})),
            400,
            "HostConfig.CpuCount",
        ),
        (
            create(json!({"HostConfig": {"Memory": "lots"}})),
            400,
            "HostConfig.Memory",
        ),
        (
            create(json!({"HostConfig": {"Sysctls": {"vm.swappiness": "1"}}})),
            400,
            "vm.swappiness",
        ),
        (
            create(json!({"HostConfig": {"PidMode": "mine"}})),
            400,
            "invalid PidMode",
        ),
        (
            create(json!({"HostConfig": {"Binds": ["../up:/x"]}})),
            400,
            "invalid characters",
        ),
        (
            create(json!({"Labels": {"big": "x".repeat(2 << 20)}})),
            413,
            "limit of 1 MiB",
        ),
    ] {
        assert!(
            reply.is(code)["message"].as_str().unwrap().contains(words),
            "{reply:?}"
        );
    }
    create(json!({"hostconfig": {"Unheard": 0, "Privileged": false, "DeviceRequests": null}}))
        .is(201);
    let warnings = &create(json!({"HostConfig": {"Unheard": 1}})).is(201)["Warnings"];
    assert_eq!(
        *warnings,
        json!(["HostConfig.Unheard is no field of this API, and has no effect"])
    );
    for version in ["1.24", "1.32"] {
        assert_eq!(
            host.api.get(&format!("/v{version}/info")).is(200)["OSType"],
            "linux"
        );
    }
    let mode = |socket: &str| std::fs::metadata(socket).unwrap().permissions().mode();
    assert_eq!(mode(&host.api.socket), mode(&host.server.socket));
}

#[test]
fn what_the_libraries_for_node_and_java_repeat_in_a_body_is_passed_over() {
    needs!("docker-registry", "skopeo");
    let rig = Rig::new();
    let host = Host::new(&rig);
    host.pull();
    let post = |path: &str, body| host.api.call("POST", path, body);
    let body = json!({"Image": IMAGE, "Cmd": ["sleep", "600"], "name": "a", "authConfig": {"password": "hidden"}});
    post("/containers/create?name=a", body).is(201);
    assert!(!host.inspect("a").to_string().contains("hidden"));
    host.post("a/start", 204);
    let exec = post(
        "/containers/a/exec",
        json!({"Cmd": ["true"], "containerId": "a"}),
    )
    .is(201);
    let path = format!("/exec/{}/start", exec["Id"].as_str().unwrap());
    assert_eq!(
        post(
            &path,
            json!({"Detach": true, "stdin": true, "hijack": true})
        )
        .code,
        200
    );
}

#[test]
fn a_client_that_stops_reading_holds_up_nobody() {
    needs!("docker-registry", "skopeo");
    let rig = Rig::new();
    let host = Host::new(&rig);
    host.pull();
    host.create(
        "flood",
        "head -c 20000000 /dev/zero; echo last >&2; exit 4",
        json!({"NetworkMode": "none"}),
    );
    let ask = |request: &str| {
        let mut stream = UnixStream::connect(&host.api.socket).unwrap();
        write!(
            stream,
            "{request} HTTP/1.1\r\nconnection: upgrade\r\nupgrade: tcp\r\n\r\n"
        )
        .unwrap();
        stream
    };
    let _attached =
        crate::server::Streamed::read_head(ask("POST /containers/flood/attach?stream=1&stdout=1"))
            .unwrap();
    host.post("flood/start", 204);
    let _following = ask("GET /containers/flood/logs?follow=1&stdout=1");
    assert_eq!(host.post("flood/wait", 200)["StatusCode"], 4);
    assert_eq!(
        host.api.get("/containers/flood/logs?stderr=1").body,
        "\x02\0\0\0\0\0\0\x05last\n"
    );
    host.api.call("DELETE", "/containers/flood", NONE).is(204);
    host.assert_empty();
}

#[test]
fn the_streams_of_a_log_keep_their_order_and_their_times() {
    needs!("docker-registry", "skopeo");
    let rig = Rig::new();
    let host = Host::new(&rig);
    host.pull();
    let gates = rig.mkdir("gates");
    let script = "say() { echo $1; until [ -e /gates/$1 ]; do sleep 0.01; done; }; say a; say b >&2; say c; say d >&2";
    host.create("job", script, json!({"Binds": [format!("{gates}:/gates")]}));
    host.post("job/start", 204);
    let log = |query: &str| {
        let body = host
            .api
            .get(&format!("/containers/job/logs?stdout=1&stderr=1&{query}"))
            .body;
        String::from_iter(body.chars().filter(char::is_ascii_lowercase))
    };
    let mut middle = 0.0;
    for line in ["a", "b", "c", "d"] {
        wait_until("the line", || log("").ends_with(line));
        if line == "b" {
            middle = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        }
        rig.write(&format!("gates/{line}"), "");
    }
    host.post("job/wait", 200);
    let queries = [
        "".into(),
        "tail=3".into(),
        format!("since={middle}"),
        format!("until={middle}"),
    ];
    assert_eq!(
        queries.map(|query| log(&query)),
        ["abcd", "bcd", "cd", "ab"]
    );
}

#[test]
fn nothing_in_an_archive_is_written_outside_the_container() {
    needs!("docker-registry", "skopeo");
    let rig = Rig::new();
    let host = Host::new(&rig);
    host.pull();
    host.create("job", "true", json!({}));
    let outside = rig.mkdir("outside");
    host.sh(&format!(
        "ln -s {outside} link; echo x > file; tar -cf link.tar link; tar -rf link.tar --transform s,file,link/file, file
        tar -cPf climb.tar --transform s,file,../../../../../../..{outside}/file, file"
    ));
    for name in ["link.tar", "climb.tar"] {
        let archive = std::fs::read(rig.path(name)).unwrap();
        let reply = host
            .api
            .try_call("PUT", "/containers/job/archive?path=/tmp", &archive)
            .unwrap();
        assert!(reply.code < 500, "{reply:?}");
    }
    assert_eq!(host.sh("ls -A outside"), "");
    assert_eq!(
        host.api
            .call("HEAD", "/containers/job/archive?path=/tmp/link", NONE)
            .code,
        200
    );
}

#[test]
fn what_ends_while_no_front_runs_is_reported_removed_or_restarted() {
    needs!("docker-registry", "skopeo");
    let rig = Rig::new();
    let mut host = Host::new(&rig);
    host.pull();
    let binds = json!([format!("{}:/gates", rig.mkdir("gates"))]);
    let script =
        "echo >> /runs; until [ -e /gates/go ]; do sleep 0.01; done; exit $(wc -l < /runs)";
    host.create("plain", script, json!({"Binds": binds}));
    host.create(
        "passing",
        script,
        json!({"Binds": binds, "AutoRemove": true}),
    );
    host.create(
        "stubborn",
        script,
        json!({"Binds": binds, "RestartPolicy": {"Name": "on-failure", "MaximumRetryCount": 2}}),
    );
    host.create("waiting", script, json!({}));
    let pids = ["plain", "passing", "stubborn"].map(|name| {
        host.post(&format!("{name}/start"), 204);
        host.inspect(name)["State"]["Pid"].as_i64().unwrap() as i32
    });
    host.server.kill_front();
    rig.write("gates/go", "");
    wait_until("their ends", || {
        !pids.into_iter().any(crate::server::is_alive)
    });
    host.server.start();

    assert_eq!(host.post("plain/wait", 200)["StatusCode"], 1);
    assert_eq!(host.inspect("waiting")["State"]["Status"], "created");
    wait_until("the removal", || {
        host.api.get("/containers/passing/json").code == 404
    });
    wait_until("the last restart", || {
        host.inspect("stubborn")["State"]["Status"] == "exited"
    });
    assert_has(
        &host.inspect("stubborn"),
        json!({"RestartCount": 2, "State": {"ExitCode": 3}}),
    );
}

#[test]
fn input_arrives_from_a_client_that_asks_for_no_upgrade() {
    needs!("docker-registry", "skopeo");
    let rig = Rig::new();
    let host = Host::new(&rig);
    host.pull();
    let converse = |path: &str, body: &str, between: &dyn Fn()| {
        let mut stream = UnixStream::connect(&host.api.socket).unwrap();
        stream.set_read_timeout(Some(patience())).unwrap();
        let length = body.len();
        let request =
            format!("POST {path} HTTP/1.1\r\ncontent-length: {length}\r\n\r\n{body}early ");
        stream.write_all(request.as_bytes()).unwrap();
        let mut status = [0; 15];
        stream.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 200 OK");
        between();
        stream.write_all(b"and late").unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        let answer = std::io::read_to_string(stream).unwrap();
        let (_, frames) = answer.split_once("\r\n\r\n").unwrap();
        assert_eq!(frames, "\x01\0\0\0\0\0\0\x0314\n");
    };

    host.create("a", "sleep 600", json!({}));
    host.post("a/start", 204);
    let exec = json!({"Cmd": ["wc", "-c"], "AttachStdin": true, "AttachStdout": true});
    let exec = host.api.call("POST", "/containers/a/exec", exec).is(201);
    let path = format!("/exec/{}/start", exec["Id"].as_str().unwrap());
    converse(&path, "{}", &|| {});

    let body = json!({"Image": IMAGE, "Cmd": ["wc", "-c"], "OpenStdin": true, "StdinOnce": true});
    (host.api.call("POST", "/containers/create?name=b", body)).is(201);
    let path = "/containers/b/attach?stream=1&stdin=1&stdout=1";
    converse(path, "", &|| drop(host.post("b/start", 204)));
}
