//! A running `sortie serve`, and a plain HTTP client for it.

#![allow(dead_code)]

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::net::UnixStream,
    process::Command,
};

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::*;

/// Dropping it shuts everything down, so make it after the rig.
pub struct Server<'a> {
    rig: &'a Rig,
    /// What the next start runs.
    pub command: Command,
    front: Option<Process>,
    pub api: Api,
}

/// Can be cloned and sent to other threads.
#[derive(Clone)]
pub struct Api {
    pub socket: String,
}

#[derive(Debug)]
pub struct Reply {
    pub code: u16,
    head: String,
    pub body: String,
}

/// An answer whose body is still coming.
pub struct Streamed {
    pub reply: Reply,
    body: BufReader<UnixStream>,
}

impl std::ops::Deref for Server<'_> {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Rig {
    /// `sortie serve` with these flags, once it is healthy.
    #[track_caller]
    pub fn serve(&self, flags: &[&str]) -> Server<'_> {
        let mut command = self.sortie(&["serve"]);
        command.args(flags);
        self.serve_with(command)
    }

    #[track_caller]
    pub fn serve_with(&self, command: Command) -> Server<'_> {
        let socket = format!("{}/sortie.sock", self.dir);
        let mut server = Server {
            rig: self,
            command,
            front: None,
            api: Api { socket },
        };
        server.start();
        server
    }
}

/// Sends SIGKILL, and waits until the process holds nothing any more.
pub fn kill_and_wait(pid: i32) {
    let _ = kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL);
    wait_until("the end of a killed process", || !is_alive(pid));
}

/// A zombie is not.
pub fn is_alive(pid: i32) -> bool {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task"));
    threads.into_iter().flatten().flatten().any(|thread| {
        let stat = std::fs::read_to_string(thread.path().join("stat")).unwrap_or_default();
        let state = stat.rsplit_once(") ").map(|(_, rest)| rest);
        state.is_some_and(|state| !state.starts_with(['Z', 'X']))
    })
}

impl Server<'_> {
    /// Starts the front, and waits until it is healthy.
    #[track_caller]
    pub fn start(&mut self) {
        self.spawn();
        wait_until("a healthy server", || {
            let front = self.front.as_mut().unwrap();
            let ended = front.child.try_wait().unwrap();
            assert!(ended.is_none(), "the server ended: {}", front.stderr());
            (self.api.try_call("GET", "/healthz", b"")).is_ok_and(|reply| reply.code == 200)
        });
    }

    /// Starts the front without waiting for it.
    pub fn spawn(&mut self) {
        assert!(self.front.is_none(), "the front is still running");
        self.front = Some(self.command.start());
    }

    pub fn front(&self) -> &Process {
        self.front.as_ref().expect("the front is not running")
    }

    /// Ends only the front.
    #[track_caller]
    pub fn end_front(&mut self, signal: Signal) -> Output {
        self.front().signal(signal);
        self.front.take().unwrap().finish()
    }

    pub fn kill_front(&mut self) {
        self.end_front(Signal::KILL);
    }

    pub fn kill_engines(&self) {
        self.engine_pids().into_iter().for_each(kill_and_wait);
    }

    /// Those of the live engines.
    pub fn keeper_pids(&self) -> Vec<i32> {
        let keeper_of = |engine: i32| {
            let is_its_keeper = |pid: &i32| {
                let status = std::fs::read_to_string(format!("/proc/{pid}/status"));
                let status = status.unwrap_or_default();
                is_alive(*pid)
                    && status.contains("sortie-keeper")
                    && status.contains(&format!("PPid:\t{engine}\n"))
            };
            wait_for("a keeper", || {
                self.rig.processes().into_iter().find(is_its_keeper)
            })
        };
        self.engine_pids().into_iter().map(keeper_of).collect()
    }

    /// The front and the engines, so that nothing replaces those.
    pub fn kill_all(&mut self) {
        let engines = self.engine_pids();
        self.kill_front();
        engines.into_iter().for_each(kill_and_wait);
    }

    /// Kills the containers and waits for the end of the front, which is started if it is down.
    #[track_caller]
    pub fn shutdown(&mut self) -> Output {
        if self.front.is_none() {
            self.start();
        }
        self.rig.sortie(&["shutdown", "-t", "0"]).finish().ok();
        self.wait_for_end()
    }

    #[track_caller]
    pub fn wait_for_end(&mut self) -> Output {
        self.front.take().unwrap().finish()
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        match &self.front {
            Some(front) if std::thread::panicking() => eprintln!("server: {}", front.stderr()),
            Some(_) => {
                let ended = self.shutdown();
                assert!(!ended.exits(0).stderr.contains("panicked"), "{ended:?}");
            }
            None => {}
        }
    }
}

impl Api {
    /// Sends the head of a request for a body of `length` bytes. It is HTTP/1.0, so the answer has
    /// no chunks and ends with the connection.
    pub fn begin(&self, method: &str, path: &str, length: usize) -> io::Result<UnixStream> {
        let mut stream = UnixStream::connect(&self.socket)?;
        stream.set_read_timeout(Some(patience()))?;
        let head = format!("{method} {path} HTTP/1.0\r\ncontent-length: {length}\r\n\r\n");
        stream.write_all(head.as_bytes())?;
        Ok(stream)
    }

    pub fn try_call(&self, method: &str, path: &str, body: &[u8]) -> io::Result<Reply> {
        let mut stream = self.begin(method, path, body.len())?;
        // A refusal may come before the body is taken.
        let _ = stream.write_all(body);
        Streamed::read_head(stream)?.finish()
    }

    /// A null body is none.
    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: Value) -> Reply {
        let body = (!body.is_null()).then(|| body.to_string());
        let reply = self.try_call(method, path, body.unwrap_or_default().as_bytes());
        reply.unwrap_or_else(|error| panic!("{method} {path}: {error}"))
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.call("GET", path, Value::Null)
    }

    /// `rest` follows `/v1/containers/`.
    #[track_caller]
    pub fn on(&self, method: &str, rest: &str, body: Value) -> Reply {
        self.call(method, &format!("/v1/containers/{rest}"), body)
    }

    #[track_caller]
    pub fn stream(&self, path: &str) -> Streamed {
        Streamed::read_head(self.begin("GET", path, 0).unwrap()).unwrap()
    }

    /// Launches a new container, and gives its status once it runs or has failed to.
    #[track_caller]
    pub fn launch(&self, id: &str, spec: Value) -> Value {
        self.on("PUT", &format!("{id}?wait=running"), spec).is(201)
    }

    /// Launches a shell script, and waits until it has printed `ready`.
    #[track_caller]
    pub fn launch_script(&self, id: &str, script: &str, mut spec: Value) -> Value {
        spec["command"] = json!(["sh", "-c", script]);
        let status = self.launch(id, spec);
        assert_eq!(status["error"], Value::Null);
        self.wait_for_log(id, "ready");
        status
    }

    #[track_caller]
    pub fn wait_for_log(&self, id: &str, text: &str) {
        wait_until(&format!("{text:?} from {id}"), || {
            self.log(id).contains(text)
        });
    }

    #[track_caller]
    pub fn log(&self, id: &str) -> String {
        let reply = self.on("GET", &format!("{id}/logs"), Value::Null);
        assert_eq!(reply.code, 200, "{reply:?}");
        reply.body
    }

    #[track_caller]
    pub fn status(&self, id: &str) -> Value {
        self.on("GET", id, Value::Null).is(200)
    }

    /// The final status.
    #[track_caller]
    pub fn wait(&self, id: &str) -> Value {
        self.on("GET", &format!("{id}/wait"), Value::Null).is(200)
    }

    /// The ids on the first page.
    #[track_caller]
    pub fn ids(&self, query: &str) -> Vec<String> {
        let page = self.get(&format!("/v1/containers?{query}")).is(200);
        let statuses = page["containers"].as_array().unwrap().iter();
        (statuses.map(|status| status["id"].as_str().unwrap().into())).collect()
    }

    /// The events after a cursor, up to the present.
    #[track_caller]
    pub fn events(&self, since: &str) -> Vec<Value> {
        (self.get(&format!("/v1/events?follow=false&since={since}"))).json_lines()
    }

    #[track_caller]
    pub fn engines(&self) -> Vec<Value> {
        let info = self.get("/v1/info").is(200);
        info["engines"].as_array().unwrap().clone()
    }

    /// Once every engine has a process.
    #[track_caller]
    pub fn engine_pids(&self) -> Vec<i32> {
        let pid = |engine: &Value| Some(engine["pid"].as_i64()? as i32).filter(|it| is_alive(*it));
        wait_for("the engines", || self.engines().iter().map(pid).collect())
    }
}

impl Streamed {
    pub fn read_head(stream: UnixStream) -> io::Result<Self> {
        let (mut body, mut head) = (BufReader::new(stream), String::new());
        while !head.ends_with("\r\n\r\n") {
            if body.read_line(&mut head)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let reply = Reply {
            code: head[9..12].parse().unwrap(),
            head,
            body: String::new(),
        };
        Ok(Self { reply, body })
    }

    /// Empty at the end.
    #[track_caller]
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.body.read_line(&mut line).unwrap();
        line
    }

    #[track_caller]
    pub fn json(&mut self) -> Value {
        serde_json::from_str(&self.line()).unwrap()
    }

    pub fn finish(mut self) -> io::Result<Reply> {
        let length = self.reply.header("content-length").map(str::parse::<u64>);
        let length = length.map(Result::unwrap);
        let mut body = self.body.take(length.unwrap_or(u64::MAX));
        let read = body.read_to_string(&mut self.reply.body)?;
        match length {
            Some(length) if length != read as u64 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(self.reply),
        }
    }
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut lines = self.head.lines();
        lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    /// Asserts the status code, and gives the JSON, or null for an empty body.
    #[track_caller]
    pub fn is(&self, code: u16) -> Value {
        assert_eq!(self.code, code, "{}", self.body);
        match self.body.as_str() {
            "" => Value::Null,
            body => serde_json::from_str(body).unwrap(),
        }
    }

    /// Asserts an error with this code, whose message has `words` in it.
    #[track_caller]
    pub fn fails(&self, status: u16, code: &str, words: &str) {
        let error = &self.is(status)["error"];
        assert_eq!(error["code"], code, "{error}");
        let message = error["message"].as_str().unwrap();
        assert!(message.contains(words), "no {words:?} in {message:?}");
    }

    #[track_caller]
    pub fn json_lines(&self) -> Vec<Value> {
        assert_eq!(self.code, 200, "{}", self.body);
        let parse = |line| serde_json::from_str(line).unwrap();
        self.body.lines().map(parse).collect()
    }
}
