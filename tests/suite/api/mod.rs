//! The server's routes and client commands.

mod admission;
mod commands;
mod containers;
mod document;
pub mod front_thread;
mod launches;
mod retention;
mod serving;
mod shortages;
mod streams;
mod workloads;

use crate::harness::*;

pub const NONE: Value = Value::Null;

pub fn sh(script: &str) -> Value {
    json!({"command": ["sh", "-c", script]})
}

pub fn sleeper() -> Value {
    json!({"command": ["sleep", "600"]})
}

/// A folder that containers see as `/shared`, to count their starts and to tell them when to go on.
pub struct Shared(String);

impl Shared {
    /// Waits for [`Shared::release`].
    pub const WAIT: &str = "until [ -e /shared/go ]; do sleep 0.02; done";

    pub fn new(rig: &Rig) -> Self {
        Self(rig.mkdir("shared"))
    }

    pub fn spec(&self, script: &str) -> Value {
        let mut spec = sh(script);
        spec["mounts"] = json!([{"source": self.0, "target": "/shared"}]);
        spec
    }

    pub fn touch(&self, name: &str) {
        std::fs::write(format!("{}/{name}", self.0), "").unwrap();
    }

    pub fn release(&self) {
        self.touch("go");
    }

    pub fn read(&self, name: &str) -> Option<String> {
        std::fs::read_to_string(format!("{}/{name}", self.0)).ok()
    }
}

/// The types of one container's events, without the changes that depend on timing.
pub fn types(events: &[Value], id: &str) -> Vec<String> {
    let own = events.iter().filter(|event| event["status"]["id"] == id);
    let types = own.map(|event| event["type"].as_str().unwrap().to_owned());
    types.filter(|kind| kind != "changed").collect()
}
