//! `sortie-oci` by itself. `neighbours` has it under the programs that call it.

mod exec;
mod hooks;
mod lifecycle;
mod protections;
mod settings;

use std::{
    fs::File, io::IoSliceMut, mem::MaybeUninit, ops::Deref, os::unix::net::UnixListener,
    process::Command,
};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use crate::harness::*;

pub const OCI: &str = env!("CARGO_BIN_EXE_sortie-oci");

/// A rig with a state folder, and bundles made from what `sortie-oci spec` writes.
pub struct Runtime {
    rig: Rig,
    config: Value,
}

impl Deref for Runtime {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

/// Objects are merged, and lists are appended to. Null clears.
fn merge(base: &mut Value, patch: Value) {
    match (base, patch) {
        (Value::Object(base), Value::Object(patch)) => {
            for (key, value) in patch {
                merge(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (Value::Array(base), Value::Array(more)) => base.extend(more),
        (base, patch) => *base = patch,
    }
}

impl Runtime {
    pub fn new() -> Self {
        Self::with_spec(&[])
    }

    fn with_spec(flags: &[&str]) -> Self {
        let rig = Rig::new();
        rig.command(OCI).arg("spec").args(flags).finish().ok();
        let written = std::fs::read(rig.path("config.json")).unwrap();
        let mut config: Value = serde_json::from_slice(&written).unwrap();
        merge(
            &mut config,
            json!({"root": {"path": rig.rootfs()}, "process": {"terminal": false}}),
        );
        Self { rig, config }
    }

    /// Writes the bundle of the container `id`, which runs a shell script, and gives its folder.
    pub fn bundle(&self, id: &str, script: &str, patch: Value) -> String {
        let mut config = self.config.clone();
        config["process"]["args"] = json!(["sh", "-c", script]);
        config["linux"]["cgroupsPath"] = json!(format!("{}/{id}", self.cgroup_parent));
        merge(&mut config, patch);
        self.write(&format!("{id}/config.json"), config.to_string());
        self.path(id)
    }

    fn oci(&self, args: &[&str]) -> Command {
        let mut command = self.command(OCI);
        command.args(["--root", &self.path("state")]).args(args);
        command
    }

    #[track_caller]
    fn call(&self, args: &[&str]) -> Output {
        self.oci(args).finish()
    }

    /// Runs a script to its end.
    #[track_caller]
    fn run(&self, script: &str, patch: Value) -> Output {
        self.call(&["run", "-b", &self.bundle("job", script, patch), "job"])
    }

    /// Starts a container that sleeps, and gives its pid.
    #[track_caller]
    fn sleeper(&self, id: &str, patch: Value) -> i64 {
        self.call(&[
            "run",
            "-d",
            "-b",
            &self.bundle(id, "exec sleep 600", patch),
            id,
        ])
        .ok();
        self.state(id)["pid"].as_i64().unwrap()
    }

    #[track_caller]
    fn state(&self, id: &str) -> Value {
        self.call(&["state", id]).exits(0).json()
    }

    #[track_caller]
    fn await_stop(&self, id: &str) {
        wait_until("the container to stop", || {
            self.state(id)["status"] == "stopped"
        });
    }

    #[track_caller]
    fn remove(&self, id: &str) {
        self.call(&["delete", "--force", id]).ok();
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        let left = std::fs::read_dir(self.path("state")).map_or(0, Iterator::count);
        assert_eq!(left, 0, "folders of containers");
        self.assert_no_leaks();
    }
}

/// The message and the descriptor that the first client has sent.
fn receive(listener: &UnixListener) -> (String, File) {
    listener.set_nonblocking(true).unwrap();
    let (socket, _) = wait_for("a connection", || listener.accept().ok());
    socket.set_read_timeout(Some(patience())).unwrap();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, mut text) = (RecvAncillaryBuffer::new(&mut space), [0; 4096]);
    let buffers = &mut [IoSliceMut::new(&mut text)];
    let count = recvmsg(&socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)
        .unwrap()
        .bytes;
    let Some(RecvAncillaryMessage::ScmRights(mut fds)) = control.drain().next() else {
        panic!("no descriptor came");
    };
    (
        String::from_utf8_lossy(&text[..count]).into(),
        fds.next().unwrap().into(),
    )
}
