//! Programs that a test starts: waited for with a deadline, and never left running.

use std::time::Duration;
use std::{
    fs::File,
    os::unix::{fs::FileExt, process::ExitStatusExt},
    process::{Child, Command},
};

use rustix::process::{Pid, Signal, kill_process};

use super::{Value, patience, poll};

/// Both methods capture stdout and stderr, in files, which never fill up or wait for a daemon.
pub trait Launch {
    fn start(&mut self) -> Process;

    #[track_caller]
    fn finish(&mut self) -> Output {
        self.start().finish()
    }
}

impl Launch for Command {
    fn start(&mut self) -> Process {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        self.stdout(stdout.try_clone().unwrap());
        self.stderr(stderr.try_clone().unwrap());
        let words = std::iter::once(self.get_program()).chain(self.get_args());
        let name = format!("{:?}", words.collect::<Vec<_>>());
        let child = self.spawn().unwrap_or_else(|e| panic!("{name}: {e}"));
        Process {
            child,
            name,
            stdout,
            stderr,
        }
    }
}

/// Killed when dropped.
pub struct Process {
    pub child: Child,
    name: String,
    stdout: File,
    stderr: File,
}

fn contents(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

impl Process {
    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// What it has written so far.
    pub fn stdout(&self) -> String {
        contents(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        contents(&self.stderr)
    }

    #[track_caller]
    pub fn wait_for_stdout(&self, text: &str) {
        let seen = poll(patience(), || self.stdout().contains(text).then_some(()));
        assert!(seen.is_some(), "no {text:?} from {}", self.describe());
    }

    /// Closes its stdin, if that is a pipe, and waits for its end.
    #[track_caller]
    pub fn finish(self) -> Output {
        self.finish_within(patience())
    }

    /// The same for a program that does a long job, such as a scheduler.
    #[track_caller]
    pub fn finish_slowly(self) -> Output {
        self.finish_within(patience() * 8)
    }

    #[track_caller]
    fn finish_within(mut self, patience: Duration) -> Output {
        drop(self.child.stdin.take());
        let Some(status) = poll(patience, || self.child.try_wait().unwrap()) else {
            panic!("gave up waiting for the end of {}", self.describe());
        };
        Output {
            code: status.code().unwrap_or_else(|| -status.signal().unwrap()),
            stdout: self.stdout(),
            stderr: self.stderr(),
            name: self.name.clone(),
        }
    }

    fn describe(&self) -> String {
        let (name, stdout, stderr) = (&self.name, self.stdout(), self.stderr());
        format!("{name}\nstdout: {stdout:.4000}\nstderr: {stderr:.4000}")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub struct Output {
    /// Minus the signal, if the program itself was killed.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    name: String,
}

impl Output {
    /// It has exited with `code`, and has `words` among all that it has written to stderr.
    #[track_caller]
    pub fn says(&self, code: i32, words: &str) {
        assert!(
            self.exits(code).stderr.contains(words),
            "no {words:?} in {self:?}"
        );
    }

    #[track_caller]
    pub fn exits(&self, code: i32) -> &Self {
        let (name, stdout, stderr) = (&self.name, &self.stdout, &self.stderr);
        assert_eq!(
            self.code, code,
            "{name}\nstdout: {stdout:.4000}\nstderr: {stderr:.4000}"
        );
        self
    }

    /// Asserts success, and gives stdout.
    #[track_caller]
    pub fn ok(&self) -> String {
        self.exits(0).stdout.clone()
    }

    /// Asserts this exit code, and one line on stderr that has `words` in it.
    #[track_caller]
    pub fn fails(&self, code: i32, words: &str) {
        self.exits(code);
        let clear = self.stderr.contains(words) && self.stderr.lines().count() == 1;
        assert!(clear, "expected one line with {words:?}: {self:?}");
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_str(&self.stdout) {
            Ok(value) => value,
            Err(error) => panic!("{error}: {self:?}"),
        }
    }

    pub fn json_lines(&self) -> Vec<Value> {
        let parse = |line| serde_json::from_str(line).unwrap_or_else(|e| panic!("{e}: {line}"));
        self.stdout.lines().map(parse).collect()
    }
}
