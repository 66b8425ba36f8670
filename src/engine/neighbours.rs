//! Finds the containers whose namespaces a new one shares. A PID or IPC namespace may be of a
//! container of any engine of the server, so its engine is asked for it.

use std::{io, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::timeout,
};

use super::{
    Engine, greet, pods,
    protocol::{Greeting, Reason, Refusal},
};
use crate::{
    journal::{Lookup, Role},
    launch::{NamespaceOwner, Neighbours},
    spec::{Failure, Id, Spec, Stage, blueprint::Namespace, cause},
};

/// The other engine may wait for a start that is under way.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

type Answer = Result<NamespaceOwner, Refusal>;

pub async fn find(engine: &Engine, spec: &Spec) -> Result<Neighbours, Failure> {
    let mut neighbours = Neighbours::default();
    if let Some(id) = spec.network.container() {
        neighbours.network = Some(pods::await_network(engine, id).await?);
    }
    for (kind, owner) in [
        (Namespace::Pid, &spec.pid_of),
        (Namespace::Ipc, &spec.ipc_of),
    ] {
        let Some(id) = owner else { continue };
        let refused = |why| Failure::new(Stage::Queued, format!("cannot join {id}: {why}"));
        if !rustix::process::geteuid().is_root() {
            return Err(refused("that needs root".into()));
        }
        let answer = ask(engine, id)
            .await
            .map_err(|error| refused(cause(&error)))?;
        let owner = answer.map_err(|refusal| refused(refusal.message))?;
        neighbours.add(kind, id, owner).await?;
    }
    Ok(neighbours)
}

async fn ask(engine: &Engine, id: &Id) -> io::Result<Answer> {
    let directory = engine.home.directory();
    let other = match directory.lookup(id)? {
        Lookup::Live(Some(name)) if name.role() == Role::Server => name,
        _ => return Ok(Err(not_running())),
    };
    let greeting = Greeting::Namespaces { id: id.clone() };
    let mut socket = greet(directory, &other, &greeting).await?;
    let mut answer = Vec::new();
    timeout(ANSWER_TIMEOUT, socket.read_to_end(&mut answer)).await??;
    if answer.is_empty() {
        let why = "its engine has died, or is of an earlier release (restart the container)";
        return Ok(Err(Reason::Disconnected.because(why)));
    }
    Ok(serde_json::from_slice(&answer)?)
}

/// Serves a [`Greeting::Namespaces`].
pub async fn offer(engine: &Engine, mut socket: UnixStream, id: &Id) -> io::Result<()> {
    let offered = async {
        let container = engine.find(id)?;
        container.require_running().await?;
        container
            .resources()
            .offer_namespaces()
            .ok_or_else(not_running)
    };
    let answer: Answer = offered.await;
    socket.write_all(&serde_json::to_vec(&answer)?).await
}

fn not_running() -> Refusal {
    Reason::WrongState.because("it is not a running container of the server")
}
