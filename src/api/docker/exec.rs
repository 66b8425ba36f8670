//! The routes of execs.

use std::{future::pending, sync::Arc};

use bytes::Bytes;
use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{json, value::to_raw_value};

use super::{
    Error, Result,
    error::exec_error,
    http::{self, Call, DetachKeys, Fields, Input, Output, Typed, Words},
    translate,
};
use crate::{
    engine::exec::{Control, Frame},
    output::Stream,
    service::{
        Shared,
        execs::{Exec, ExecInput, ExecOutput, ExecState, Session},
        workload::Workload,
    },
    spec::{ExecSpec, Id, blueprint::TerminalSize},
};

/// What a client has said about its own end of an exec. It is the exec's `api_data`, and on disk.
#[derive(Default, Serialize, Deserialize)]
struct Attachment {
    stdin: bool,
    stdout: bool,
    stderr: bool,
    detach_keys: Option<String>,
    #[serde(default)]
    privileged: bool,
}

impl Attachment {
    fn of(exec: &Exec) -> Self {
        let stored = exec.record.api_data.as_ref();
        stored
            .and_then(|json| serde_json::from_str(json.get()).ok())
            .unwrap_or_default()
    }

    fn keys(&self) -> Result<DetachKeys> {
        let keys = self.detach_keys.as_deref().map(str::parse).transpose();
        let invalid = |error| Error::invalid(format_args!("invalid DetachKeys: {error}"));
        Ok(keys.map_err(invalid)?.unwrap_or_default())
    }
}

fn find(call: &Call, id: &str) -> Result<Arc<Exec>> {
    let found = call.service.execs.get(id);
    found.ok_or_else(|| Error::not_found(format_args!("No such exec instance: {id}")))
}

fn console_size(fields: &mut Fields) -> Result<Option<TerminalSize>> {
    let [rows, columns] = fields.take("ConsoleSize")?;
    Ok((rows > 0 && columns > 0).then_some(TerminalSize { rows, columns }))
}

/// The attempt that an exec would run in.
fn target(container: &Workload) -> Result<Id> {
    match container.snapshot().is_paused() {
        true => Err(Error::conflict(format_args!(
            "Container {} is paused, unpause the container before exec",
            container.id
        ))),
        false => Ok(container.running()?),
    }
}

pub async fn create(call: Call, container: Arc<Workload>) -> Result {
    let mut fields = call.fields_within(ExecSpec::MAX_BYTES).await?;
    let command = fields.given::<Words>("Cmd")?;
    let spec = ExecSpec {
        command: command
            .ok_or_else(|| Error::invalid("No exec command specified"))?
            .into(),
        env: translate::variables(fields.take("Env")?),
        cwd: fields.given("WorkingDir")?,
        user: fields.given("User")?,
        tty: fields.take("Tty")?,
        privileged: fields.take("Privileged")?,
        terminal_size: console_size(&mut fields)?,
        ..ExecSpec::default()
    };
    let attachment = Attachment {
        stdin: fields.take("AttachStdin")?,
        stdout: fields.take("AttachStdout")?,
        stderr: fields.take("AttachStderr")?,
        detach_keys: fields.given("DetachKeys")?,
        privileged: spec.privileged,
    };
    attachment.keys()?;
    spec.validate()?;
    target(&container)?;
    let service = &call.service;
    let exec = service
        .execs
        .create(container.id.clone(), spec, to_raw_value(&attachment).ok());
    service.notice_exec(
        &exec,
        format!("exec_create: {}", exec.record.command.join(" ")),
        None,
    );
    Ok(http::created(&json!({"Id": exec.record.id})))
}

pub async fn start(call: Call, id: &str) -> Result {
    let mut fields = call.fields().await?;
    let exec = find(&call, id)?;
    let is_detached = fields.take("Detach")?;
    let is_raw = fields.take("Tty")?;
    if let Some(size) = console_size(&mut fields)? {
        exec.size.send_replace(Some(size));
    }
    let attempt = target(&*call.container(exec.record.container.as_str()).await?)?;
    let session = call.service.start_exec(&exec, &attempt, false).await?;
    if is_detached {
        tokio::spawn(attend(
            exec,
            session,
            Input::none(),
            Output::nowhere(),
            is_raw,
        ));
        return http::status(StatusCode::OK);
    }
    let has_input = Attachment::of(&exec).stdin;
    Ok(call.hijack(is_raw, has_input, move |input, output| {
        attend(exec, session, input, output, is_raw)
    }))
}

/// The command goes on if its client leaves. Its exit code is there before its output ends.
async fn attend(exec: Arc<Exec>, mut session: Session, input: Input, output: Output, is_raw: bool) {
    let attachment = Attachment::of(&exec);
    let output = Shared::new(output);
    tokio::select! {
        () = pass_output(&exec, &mut session.output, &attachment, &output, is_raw) => {}
        () = pass_input(&exec, &mut session.input, &attachment, input, &output) => {}
    }
}

async fn pass_output(
    exec: &Exec,
    engine: &mut ExecOutput,
    attachment: &Attachment,
    output: &Shared<Output>,
    is_raw: bool,
) {
    let client = || output.lock().clone();
    let send = async |stream, bytes: &[u8]| {
        let mut frame = Vec::new();
        http::frame(&mut frame, is_raw, stream, &[bytes]);
        let _ = client().send(frame).await;
    };
    loop {
        match engine.next().await {
            Ok(Frame::Stdout(bytes)) if attachment.stdout => send(Stream::Stdout, &bytes).await,
            Ok(Frame::Stderr(bytes)) if attachment.stderr => send(Stream::Stderr, &bytes).await,
            Ok(Frame::Control(Control::Ended(ending))) => {
                if let Some(failure) = &ending.error {
                    let program = exec.record.command.first().map_or("", String::as_str);
                    let line = exec_error(failure, program) + "\r\n";
                    send(Stream::Stdout, line.as_bytes()).await;
                }
                return;
            }
            Ok(_) => {}
            Err(error) => return client().fail(is_raw, error.into()).await,
        }
    }
}

/// It never returns.
async fn pass_input(
    exec: &Exec,
    engine: &mut ExecInput,
    attachment: &Attachment,
    mut input: Input,
    output: &Shared<Output>,
) {
    let tty = exec.record.tty;
    let mut sizes = exec.size.subscribe();
    sizes.mark_changed();
    if !attachment.stdin {
        input = Input::none();
    } else if tty {
        input.detach_on(attachment.keys().unwrap_or_default());
    }
    let mut is_open = true;
    loop {
        let frame = tokio::select! {
            Ok(()) = sizes.changed() => sizes.borrow().map(|size| Frame::Control(Control::Resize(size))),
            typed = input.next(), if is_open => {
                is_open = matches!(typed, Typed::Bytes(_));
                match typed {
                    Typed::Bytes(bytes) => Some(Frame::Stdin(bytes)),
                    // A terminal has no end of its input.
                    Typed::End => (!tty).then_some(Frame::Stdin(Bytes::new())),
                    Typed::Detach => {
                        *output.lock() = Output::nowhere();
                        None
                    }
                }
            }
            else => pending().await,
        };
        if let Some(frame) = frame {
            engine.send(frame).await;
        }
    }
}

pub fn resize(call: Call, id: &str) -> Result {
    find(&call, id)?
        .size
        .send_replace(Some(call.terminal_size()?));
    http::status(StatusCode::OK)
}

pub async fn inspect(call: Call, id: &str) -> Result {
    let exec = find(&call, id)?;
    let pid = call.service.exec_pid(&exec).await;
    let record = &exec.record;
    let attachment = Attachment::of(&exec);
    let exit_code = match exec.state() {
        ExecState::Ended(ending) => Some(ending.shell_code()),
        ExecState::Created(_) | ExecState::Running(_) => None,
    };
    Ok(http::json(&json!({
        "ID": record.id,
        "ContainerID": record.container,
        "Running": exec.is_running(),
        "ExitCode": exit_code,
        "Pid": pid.unwrap_or(0),
        "CanRemove": false,
        "OpenStdin": attachment.stdin,
        "OpenStdout": attachment.stdout,
        "OpenStderr": attachment.stderr,
        "DetachKeys": "",
        "ProcessConfig": {
            "tty": record.tty,
            "entrypoint": record.command.first(),
            "arguments": record.command.get(1..),
            "privileged": attachment.privileged,
            "user": record.user.as_deref().unwrap_or_default(),
        },
    })))
}
