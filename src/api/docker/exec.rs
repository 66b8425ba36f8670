//! Further commands in a running container. They are known only to the front that made them.

use std::{
    collections::{HashMap, VecDeque},
    future::pending,
    io,
    sync::Arc,
};

use bytes::Bytes;
use hyper::StatusCode;
use serde_json::json;
use tokio::{
    net::{
        UnixStream,
        unix::{ReadHalf, WriteHalf},
    },
    sync::watch,
};

use super::{
    App, Error, Result,
    http::{self, Call, DetachKeys, Fields, Input, Output, Typed, Words},
    registry::Held,
    translate,
};
use crate::{
    engine::exec::{Control, Ending, Frame},
    output::Stream,
    service::Shared,
    spec::{ExecSpec, Exit, Id, blueprint::TerminalSize},
};

/// For each container. Beyond that, the oldest that is not running is forgotten.
const KEPT: usize = 1024;
const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Created,
    Running,
    Ended(i32),
}

struct Exec {
    id: Id,
    container: Held,
    spec: ExecSpec,
    /// Stdin, stdout and stderr.
    attached: [bool; 3],
    keys: DetachKeys,
    phase: Shared<Phase>,
    size: watch::Sender<Option<TerminalSize>>,
}

#[derive(Default)]
pub struct Execs {
    by_id: Shared<HashMap<String, Arc<Exec>>>,
    by_container: Shared<HashMap<Id, VecDeque<Arc<Exec>>>>,
}

impl Execs {
    fn add(&self, exec: Arc<Exec>) {
        let (mut by_id, mut by_container) = (self.by_id.lock(), self.by_container.lock());
        let own = by_container.entry(exec.container.id.clone()).or_default();
        if own.len() >= KEPT
            && let Some(index) = own.iter().position(|it| *it.phase.lock() != Phase::Running)
        {
            own.remove(index).map(|old| by_id.remove(old.id.as_str()));
        }
        own.push_back(exec.clone());
        by_id.insert(exec.id.to_string(), exec);
    }

    fn find(&self, id: &str) -> Result<Arc<Exec>> {
        self.by_id
            .lock()
            .get(id)
            .cloned()
            .ok_or_else(|| Error::not_found(format_args!("No such exec instance: {id}")))
    }

    pub fn unfinished(&self, container: &Id) -> Vec<Id> {
        let all = self.by_container.lock();
        let unfinished = all
            .get(container)
            .into_iter()
            .flatten()
            .filter(|it| !matches!(*it.phase.lock(), Phase::Ended(_)));
        unfinished.map(|it| it.id.clone()).collect()
    }

    pub fn forget(&self, container: &Id) {
        for exec in self
            .by_container
            .lock()
            .remove(container)
            .into_iter()
            .flatten()
        {
            self.by_id.lock().remove(exec.id.as_str());
        }
    }
}

pub fn exit_code(ending: &Ending) -> i32 {
    let exit = ending
        .exit_code
        .map(Exit::Code)
        .or(ending.signal.map(Exit::Signal));
    let is_missing = ending
        .error
        .as_ref()
        .is_some_and(|it| it.errno == Some(libc::ENOENT));
    exit.map_or(
        if is_missing { NOT_FOUND } else { CANNOT_RUN },
        Exit::shell_code,
    )
}

fn console_size(fields: &mut Fields) -> Result<Option<TerminalSize>> {
    let [rows, columns] = fields.take("ConsoleSize")?;
    Ok((rows > 0 && columns > 0).then_some(TerminalSize { rows, columns }))
}

fn target(call: &Call, it: &Held) -> Result<Id> {
    match call.docker.status(it).is_some_and(|status| status.paused) {
        true => Err(Error::conflict(format_args!(
            "Container {} is paused, unpause the container before exec",
            it.id
        ))),
        false => it.running(),
    }
}

pub async fn create(call: Call, container: Held) -> Result {
    let mut fields = call.fields().await?;
    let spec = ExecSpec {
        command: fields
            .given::<Words>("Cmd")?
            .ok_or_else(|| Error::invalid("No exec command specified"))?
            .into(),
        env: translate::variables(fields.take("Env")?),
        cwd: fields.given("WorkingDir")?,
        user: fields.given("User")?,
        tty: fields.take("Tty")?,
        terminal_size: console_size(&mut fields)?,
        ..ExecSpec::default()
    };
    let attached = [
        fields.take("AttachStdin")?,
        fields.take("AttachStdout")?,
        fields.take("AttachStderr")?,
    ];
    let keys = fields
        .given::<String>("DetachKeys")?
        .map(|text| text.parse())
        .transpose();
    let keys = keys
        .map_err(|error| Error::invalid(format_args!("invalid DetachKeys: {error}")))?
        .unwrap_or_default();
    // Clients repeat here what the path and the start say.
    fields.pass(&["Container", "containerId", "Detach"]);
    fields.finish()?;
    spec.validate()?;
    target(&call, &container)?;
    let exec = Arc::new(Exec {
        id: Id::generate_long(),
        container,
        spec,
        attached,
        keys,
        phase: Shared::new(Phase::Created),
        size: watch::Sender::new(None),
    });
    exec.announce(&call.docker, "exec_create");
    call.docker.execs.add(exec.clone());
    Ok(http::created(&json!({"Id": exec.id})))
}

pub async fn start(call: Call, id: &str) -> Result {
    let (mut fields, exec) = (call.fields().await?, call.docker.execs.find(id)?);
    let (is_detached, is_raw, size) = (
        fields.take("Detach")?,
        fields.take("Tty")?,
        console_size(&mut fields)?,
    );
    // The libraries for Node and Java send their own options along.
    fields.pass(&["stdin", "stdout", "stderr", "hijack", "execId"]);
    fields.finish()?;
    let run = target(&call, &exec.container)?;
    match &mut *exec.phase.lock() {
        phase @ Phase::Created => *phase = Phase::Running,
        Phase::Running => {
            return Err(Error::conflict(format_args!(
                "exec command {id} is already running"
            )));
        }
        Phase::Ended(_) => {
            return Err(Error::conflict(format_args!(
                "exec command {id} has already run"
            )));
        }
    }
    let (docker, spec) = (
        call.docker.clone(),
        ExecSpec {
            terminal_size: size.or(exec.spec.terminal_size),
            ..exec.spec.clone()
        },
    );
    let engine = docker
        .core
        .exec(&run, spec)
        .await
        .inspect_err(|_| *exec.phase.lock() = Phase::Ended(CANNOT_RUN))?;
    exec.announce(&docker, "exec_start");
    if is_detached {
        tokio::spawn(exec.attend(docker, engine, Input::none(), Output::nowhere(), is_raw));
        return http::status(StatusCode::OK);
    }
    Ok(call.hijack(is_raw, move |input, output| {
        exec.attend(docker, engine, input, output, is_raw)
    }))
}

impl Exec {
    fn announce(&self, docker: &App, action: &str) {
        docker.announce_with(
            &self.container,
            format!("{action}: {}", self.spec.command.join(" ")),
            vec![("execID", self.id.to_string())],
        );
    }

    /// The command goes on if its client leaves. Its exit code is there before its output ends.
    async fn attend(
        self: Arc<Self>,
        docker: App,
        mut engine: UnixStream,
        input: Input,
        output: Output,
        is_raw: bool,
    ) {
        let ((reader, writer), output) = (engine.split(), Shared::new(output));
        let code = tokio::select! {
            code = self.pass_output(reader, &output, is_raw) => code.unwrap_or(CANNOT_RUN),
            never = async {
                let _ = self.pass_input(writer, input, &output).await;
                pending().await
            } => never,
        };
        *self.phase.lock() = Phase::Ended(code);
        docker.announce_with(
            &self.container,
            "exec_die",
            vec![
                ("execID", self.id.to_string()),
                ("exitCode", code.to_string()),
            ],
        );
    }

    async fn pass_output(
        &self,
        mut engine: ReadHalf<'_>,
        output: &Shared<Output>,
        is_raw: bool,
    ) -> io::Result<i32> {
        let send = async |stream, bytes: &[u8]| {
            let (mut frame, output) = (Vec::new(), output.lock().clone());
            http::frame(&mut frame, is_raw, stream, &[bytes]);
            let _ = output.send(frame).await;
        };
        loop {
            match Frame::read(&mut engine).await? {
                Frame::Stdout(bytes) if self.attached[1] => send(Stream::Stdout, &bytes).await,
                Frame::Stderr(bytes) if self.attached[2] => send(Stream::Stderr, &bytes).await,
                Frame::Control(Control::Ended(ending)) => {
                    if let Some(failure) = &ending.error {
                        send(
                            Stream::Stdout,
                            format!("exec failed: {}\r\n", failure.message).as_bytes(),
                        )
                        .await;
                    }
                    return Ok(exit_code(&ending));
                }
                _ => {}
            }
        }
    }

    async fn pass_input(
        &self,
        mut engine: WriteHalf<'_>,
        mut input: Input,
        output: &Shared<Output>,
    ) -> io::Result<()> {
        let (mut sizes, mut is_open) = (self.size.subscribe(), true);
        sizes.mark_changed();
        if !self.attached[0] {
            input = Input::none();
        } else if self.spec.tty {
            input.detach_on(self.keys.clone());
        }
        loop {
            let frame = tokio::select! {
                Ok(()) = sizes.changed() => sizes.borrow().map(|size| Frame::Control(Control::Resize(size))),
                typed = input.next(), if is_open => {
                    is_open = matches!(typed, Typed::Bytes(_));
                    match typed {
                        Typed::Bytes(bytes) => Some(Frame::Stdin(bytes)),
                        // A terminal has no end of its input.
                        Typed::End => (!self.spec.tty).then_some(Frame::Stdin(Bytes::new())),
                        Typed::Detach => {
                            *output.lock() = Output::nowhere();
                            None
                        }
                    }
                }
            };
            if let Some(frame) = frame {
                frame.write(&mut engine).await?;
            }
        }
    }
}

pub fn resize(call: Call, id: &str) -> Result {
    call.docker
        .execs
        .find(id)?
        .size
        .send_replace(Some(call.terminal_size()?));
    http::status(StatusCode::OK)
}

pub fn inspect(call: Call, id: &str) -> Result {
    let exec = call.docker.execs.find(id)?;
    let (phase, spec, [stdin, stdout, stderr]) = (*exec.phase.lock(), &exec.spec, exec.attached);
    let exit_code = match phase {
        Phase::Ended(code) => Some(code),
        _ => None,
    };
    Ok(http::json(&json!({
        "ID": exec.id, "ContainerID": exec.container.id, "Running": phase == Phase::Running, "ExitCode": exit_code, "Pid": 0, "CanRemove": false,
        "OpenStdin": stdin, "OpenStdout": stdout, "OpenStderr": stderr, "DetachKeys": "",
        "ProcessConfig": {"tty": spec.tty, "entrypoint": spec.command.first(), "arguments": spec.command.get(1..), "privileged": false, "user": spec.user.as_deref().unwrap_or_default()},
    })))
}
