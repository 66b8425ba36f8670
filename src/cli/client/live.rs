//! What `ls`, `inspect`, `logs` and `rm` ask of the server. Each gives `None` if there is none.

use std::io::Write;

use bytes::Bytes;
use hyper::Method;
use serde::Deserialize;

use super::{
    block_on,
    http::{Retry, Server, Trouble, escape, next_piece},
};
use crate::{
    cli::{Error, Global, Result, error::warn},
    output::Stream,
    spec::{Id, State, Status},
};

fn with_server<T>(
    global: &Global,
    job: impl AsyncFnOnce(&Server) -> Result<T>,
) -> Result<Option<T>> {
    let server = Server::new(global.path()?);
    block_on(async {
        match server.connect().await {
            Err(Trouble::Absent(_)) => return Ok(None),
            connected => drop(connected?),
        }
        job(&server).await.map(Some)
    })
}

/// Those in any of `states` that have all of `labels`, each `NAME=VALUE` or `NAME`.
pub fn list(global: &Global, states: &[State], labels: &[String]) -> Result<Option<Vec<Status>>> {
    #[derive(Deserialize)]
    struct Page {
        containers: Vec<Status>,
        next: Option<Id>,
    }
    let states = states.iter().map(|state| format!("&state={state}"));
    let labels = labels.iter().map(|it| format!("&label={}", escape(it)));
    let filter: String = states.chain(labels).collect();
    with_server(global, async |server| {
        let (mut all, mut after) = (Vec::new(), String::new());
        loop {
            let path = format!("/v1/containers?limit=10000&after={after}{filter}");
            let page: Page = server.get(&path).await?;
            all.extend(page.containers);
            match page.next {
                Some(next) => after = next.to_string(),
                None => return Ok(all),
            }
        }
    })
}

pub fn inspect(global: &Global, id: &Id) -> Result<Option<Status>> {
    let path = format!("/v1/containers/{id}");
    with_server(global, async |server| Ok(server.get(&path).await?))
}

pub fn remove(global: &Global, id: &Id, force: bool) -> Result<Option<()>> {
    let path = format!("/v1/containers/{id}?force={force}");
    with_server(global, async |server| {
        Ok(server.ask(Method::DELETE, &path, &()).await?)
    })
}

pub fn warn_of_rotation(id: &Id, stream: Stream, start: u64) {
    let name = stream.name();
    warn(format_args!(
        "{id}: rotation has removed the first {start} bytes of {name}"
    ));
}

/// Goes on from where it was if the server restarts.
pub fn logs(
    global: &Global,
    id: &Id,
    stream: Stream,
    (mut offset, mut tail): (u64, Option<u64>),
    follow: bool,
    output: &mut dyn Write,
) -> Result<Option<()>> {
    let path = format!("/v1/containers/{id}/logs?stream={}", stream.name());
    with_server(global, async |server| {
        let mut retry = Retry::default();
        loop {
            let lines = tail.map(|it| it.to_string()).unwrap_or_default();
            let path = format!("{path}&follow={follow}&offset={offset}&tail={lines}");
            let on_start = |asked, start| {
                if tail.take().is_none() && asked < start {
                    warn_of_rotation(id, stream, start);
                }
            };
            match copy_log(server, &path, &mut offset, on_start, output).await {
                Ok(written) => return written.map_err(Error::output),
                Err(trouble) => retry.after(server, trouble).await?,
            }
        }
    })
}

async fn copy_log(
    server: &Server,
    path: &str,
    offset: &mut u64,
    on_start: impl FnOnce(u64, u64),
    output: &mut dyn Write,
) -> std::result::Result<std::io::Result<()>, Trouble> {
    let response = server.open(Method::GET, path, Bytes::new()).await?;
    let start = response.headers().get("sortie-offset");
    let start = (start.and_then(|it| it.to_str().ok()?.parse().ok())).unwrap_or(*offset);
    on_start(std::mem::replace(offset, start), start);
    let mut body = response.into_body();
    while let Some(piece) = next_piece(&mut body).await? {
        if let Err(error) = output.write_all(&piece).and_then(|()| output.flush()) {
            return Ok(Err(error));
        }
        *offset += piece.len() as u64;
    }
    Ok(Ok(()))
}
