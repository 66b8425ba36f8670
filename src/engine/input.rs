//! Input for a running container, and the size of its terminal.

use std::rc::Rc;

use super::{
    container::Container,
    exec,
    protocol::{Answer, Reason, Reply},
};
use crate::{
    lifecycle::Step,
    spec::{Base64, blueprint::TerminalSize, cause},
};

/// It waits for as long as the command does not read.
pub async fn write(container: Rc<Container>, bytes: Base64) -> Reply {
    let refuse = |why: &str| {
        Reason::WrongState.because(format!(
            "cannot write to the stdin of {}: {why}",
            container.id()
        ))
    };
    if container.spec().open_stdin.is_none() {
        return Err(refuse("it was launched without open_stdin"));
    }
    container.require_running().await?;
    tokio::select! {
        biased;
        written = container.resources().write_input(bytes::Bytes::from_owner(bytes.0)) => {
            written.map(|()| Answer::Done).map_err(|error| refuse(&cause(&error)))
        }
        () = container.until(|it| it.step() > Step::Kill) => Err(refuse("it has ended")),
    }
}

pub async fn resize(container: Rc<Container>, size: TerminalSize) -> Reply {
    container.require_running().await?;
    let none = || Reason::WrongState.because(format!("{} has no terminal", container.id()));
    exec::resize(&*container.resources().terminal().ok_or_else(none)?, size);
    Ok(Answer::Done)
}
