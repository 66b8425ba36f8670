//! Asks one of Docker's credential helpers for a login.

use std::time::Duration;

use serde::Deserialize;

use crate::{
    files::{error::printable, job::Job},
    ring,
    spawn::{Helper, HelperError},
    spec::Exit,
};

const DEADLINE: Duration = Duration::from_secs(60);
const MAX_OUTPUT_BYTES: usize = 1 << 20;
/// The protocol has no other sign for it than this answer.
const NOT_FOUND: &[u8] = b"credentials not found in native keychain";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Reply {
    #[serde(default, alias = "username")]
    pub username: String,
    #[serde(alias = "secret")]
    pub secret: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Ring(#[from] ring::Unavailable),
    #[error(transparent)]
    Run(#[from] HelperError),
    #[error("it said: {0}")]
    Failed(String),
    /// The answer is not shown, since it may hold the secret.
    #[error("its answer is not a login")]
    Garbled,
    #[error("cancelled")]
    Cancelled,
}

/// Gives nothing if `program` has no login for `server`. Blocks.
pub fn get(program: &str, server: &str, job: &Job) -> Result<Option<Reply>, Error> {
    let helper = Helper {
        program: program.into(),
        args: vec!["get".into()],
        env: std::env::vars_os().collect(),
        stdin: server.to_owned().into(),
        deadline: DEADLINE,
        max_output: MAX_OUTPUT_BYTES,
        ..Helper::default()
    };
    let (cancel, cancelled) = tokio::sync::oneshot::channel();
    job.on_cancel(move || _ = cancel.send(()));
    let output = ring::block_on(async {
        tokio::select! {
            output = helper.run() => Ok(output?),
            _ = cancelled => Err(Error::Cancelled),
        }
    })??;
    match (output.exit, output.stdout.trim_ascii()) {
        (Exit::Code(0), reply) => serde_json::from_slice(reply)
            .map(Some)
            .or(Err(Error::Garbled)),
        (_, NOT_FOUND) => Ok(None),
        (_, said) => {
            let said = if said.is_empty() {
                &output.stderr
            } else {
                said
            };
            Err(Error::Failed(printable(&String::from_utf8_lossy(said))))
        }
    }
}
