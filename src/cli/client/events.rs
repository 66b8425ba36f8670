//! `sortie events`.

use std::process::ExitCode;

use bytes::Bytes;
use clap::Args;
use hyper::Method;
use serde::Deserialize;

use super::http::{Retry, Server, Trouble, escape, next_piece};
use crate::{
    cli::{Result, print},
    service::ErrorBody,
    spec::{Status, text::printable},
};

#[derive(Args)]
pub struct Events {
    /// Begin after this cursor, or with the `oldest` event that is kept [default: now]
    #[arg(long, value_name = "CURSOR")]
    since: Option<String>,
    /// End with the newest event instead of waiting for more
    #[arg(long)]
    no_follow: bool,
}

#[derive(Deserialize)]
struct Event {
    cursor: String,
    #[serde(rename = "type")]
    kind: String,
    status: Status,
}

impl Events {
    pub async fn run(mut self, server: &Server, json: bool) -> Result<ExitCode> {
        let mut retry = Retry::default();
        loop {
            match self.relay(server, json).await {
                Ok(printed) => return printed.map(|()| ExitCode::SUCCESS),
                Err(trouble) => retry.after(server, trouble).await?,
            }
        }
    }

    /// Keeps `since` at the last event that was printed.
    async fn relay(&mut self, server: &Server, json: bool) -> std::result::Result<Result, Trouble> {
        let since = escape(self.since.as_deref().unwrap_or_default());
        let path = format!("/v1/events?since={since}&follow={}", !self.no_follow);
        let response = server.open(Method::GET, &path, Bytes::new()).await?;
        let start = response.headers().get("sortie-cursor");
        self.since = start.and_then(|it| Some(it.to_str().ok()?.to_owned()));
        let (mut body, mut line) = (response.into_body(), Vec::new());
        while let Some(piece) = next_piece(&mut body).await? {
            for part in piece.split_inclusive(|&byte| byte == b'\n') {
                line.extend_from_slice(part);
                if line.pop_if(|byte| *byte == b'\n').is_none() {
                    continue;
                }
                let event = parse(&line)?;
                let printed = match json {
                    true => print::line(String::from_utf8_lossy(&line)),
                    false => print::line(printable(&describe(&event))),
                };
                if printed.is_err() {
                    return Ok(printed);
                }
                self.since = Some(event.cursor);
                line.clear();
            }
        }
        Ok(Ok(()))
    }
}

fn parse(line: &[u8]) -> std::result::Result<Event, Trouble> {
    serde_json::from_slice(line).map_err(|error| match serde_json::from_slice(line) {
        Ok(ErrorBody { error }) => Trouble::Refused(error),
        Err(_) => Trouble::Other(format!("cannot read an event: {error}")),
    })
}

fn describe(event: &Event) -> String {
    let status = &event.status;
    let details = [
        Some(
            status
                .outcome
                .map_or(status.state.to_string(), |it| it.to_string()),
        ),
        status.exit_code.map(|code| format!("code {code}")),
        status.signal.map(|signal| format!("signal {signal}")),
        status.paused.then(|| "paused".into()),
        (status.blocked_on.as_ref()).map(|on| format!("blocked on {}", on.step)),
        status.error.as_ref().map(ToString::to_string),
    ];
    let details: Vec<_> = details.into_iter().flatten().collect();
    let Event { cursor, kind, .. } = event;
    format!("{cursor} {kind:8} {} ({})", status.id, details.join(", "))
}
