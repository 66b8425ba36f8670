//! `POST /v1/run`, and what judges need around it: files, blobs, pipes and exact figures.

mod blobs;
mod figures;
mod files;
mod pipes;
mod runs;

use crate::{
    api::{NONE, sh},
    harness::*,
    server::*,
};

impl Api {
    #[track_caller]
    pub fn run(&self, request: Value) -> Value {
        self.call("POST", "/v1/run", request).is(200)
    }

    /// Gives the digest.
    #[track_caller]
    fn upload(&self, bytes: &[u8]) -> String {
        let answer = self.try_call("POST", "/v1/blobs", bytes).unwrap().is(200);
        assert_eq!(answer["size_bytes"], bytes.len());
        answer["blob"].as_str().unwrap().into()
    }
}

impl Rig {
    /// Imports this rig's root as the image `base`.
    pub fn import_base(&self) {
        let script = format!("tar -C {} -c . | sortie image import - base", self.rootfs());
        self.shell(&script).ok();
    }
}

/// A shell script with further fields.
pub fn job(script: &str, mut fields: Value) -> Value {
    fields["command"] = sh(script)["command"].take();
    fields
}

/// The text that a run has printed, which must have succeeded.
#[track_caller]
pub fn printed(status: &Value) -> &str {
    assert_has(
        status,
        json!({"outcome": "exited", "exit_code": 0, "error": null}),
    );
    status["stdout"]["text"].as_str().unwrap()
}
