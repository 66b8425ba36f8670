//! The command, and who and what it runs as.

use std::{collections::BTreeMap, path::Path};

use super::{
    ImageRoot,
    account::{Account, Accounts},
    refusal,
};
use crate::spec::{
    ExecSpec, Failure, Spec, Ulimit,
    blueprint::{Capabilities, Process, Rlimit, TerminalSize},
    capability,
};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const SANDBOX: &str = "/sandbox";

/// The process of a container that is not a bundle.
pub fn standard(spec: &Spec, image: &ImageRoot, account: &Account) -> Result<Process, Failure> {
    let set = capability::adjusted(&spec.cap_add, &spec.cap_drop).map_err(refusal)?;
    let mut process = Process {
        args: arguments(spec, &image.entrypoint, &image.cmd)?,
        env: image.env.clone(),
        cwd: Path::new("/").join(image.cwd.as_deref().unwrap_or(Path::new(SANDBOX))),
        capabilities: capabilities(set, account.uid),
        no_new_privileges: true,
        ..Process::default()
    };
    become_user(&mut process, account);
    set_default(&mut process.env, "PATH", PATH);
    set_default(
        &mut process.env,
        "HOME",
        account.home.as_deref().unwrap_or(SANDBOX),
    );
    overlay(&mut process, spec)?;
    Ok(process)
}

/// Changes in a bundle's process what `spec` names, and nothing else.
pub fn over_bundle(
    process: &mut Process,
    spec: &Spec,
    account: Option<&Account>,
) -> Result<(), Failure> {
    process.args = arguments(spec, &[], &process.args)?;
    if let Some(account) = account {
        become_user(process, account);
    }
    let named = |names: &[String]| {
        let add = |set, name: &String| Ok(set | capability::parse(name).map_err(refusal)?);
        names.iter().try_fold(0, add)
    };
    let (added, dropped): (u64, u64) = (named(&spec.cap_add)?, named(&spec.cap_drop)?);
    // As in Docker, a name outranks `ALL`.
    let added = if added == capability::ALL {
        added & !dropped
    } else {
        added
    };
    let sets = &mut process.capabilities;
    for set in [&mut sets.bounding, &mut sets.effective, &mut sets.permitted] {
        *set = *set & !dropped | added;
    }
    for set in [&mut sets.inheritable, &mut sets.ambient] {
        *set &= !dropped | added;
    }
    overlay(process, spec)
}

/// The process for a command in a running container, whose own is `first` and whose root is
/// reached through `root`, such as `/proc/7/root`.
pub fn exec_process(first: &Process, exec: &ExecSpec, root: &Path) -> Result<Process, Failure> {
    let mut process = Process {
        args: exec.command.clone(),
        terminal: None,
        ..first.clone()
    };
    if let Some(user) = &exec.user {
        let account = Accounts::read(&[root.into()])?.find(user)?;
        become_user(&mut process, &account);
        process.capabilities = capabilities(first.capabilities.bounding, account.uid);
        // Where the first process has no groups, they may be impossible to set.
        process.groups.retain(|_| !first.groups.is_empty());
        if let Some(home) = &account.home {
            set(&mut process.env, "HOME", home);
        }
    }
    set_surroundings(&mut process, &exec.env, exec.cwd.as_deref(), exec.tty);
    Ok(process)
}

/// As in Docker, a new entrypoint also sets aside the image's command.
fn arguments(
    spec: &Spec,
    entrypoint: &[String],
    command: &[String],
) -> Result<Vec<String>, Failure> {
    let parts = match (&spec.entrypoint, &spec.command[..]) {
        _ if spec.pod => return Ok(Vec::new()),
        (Some(entrypoint), command) => [entrypoint, command],
        (None, []) => [entrypoint, command],
        (None, command) => [entrypoint, command],
    };
    match parts.concat() {
        none if none.is_empty() => Err(refusal("the image or bundle has no command: give one")),
        arguments => Ok(arguments),
    }
}

/// A user who is not root starts with none.
fn capabilities(set: u64, uid: u32) -> Capabilities {
    let held = if uid == 0 { set } else { 0 };
    Capabilities {
        bounding: set,
        effective: held,
        permitted: held,
        ..Capabilities::default()
    }
}

fn become_user(process: &mut Process, account: &Account) {
    (process.uid, process.gid) = (account.uid, account.gid);
    process.groups = account.groups.clone();
}

fn overlay(process: &mut Process, spec: &Spec) -> Result<(), Failure> {
    set_surroundings(process, &spec.env, spec.cwd.as_deref(), spec.tty);
    for (name, limit) in &spec.ulimits {
        let resource = Ulimit::NAMES
            .iter()
            .position(|known| known.eq_ignore_ascii_case(name));
        let resource = resource.ok_or_else(|| {
            refusal(format!(
                "{name:?} is not a ulimit: use one of {}",
                Ulimit::NAMES.join(", ")
            ))
        })? as u32;
        let [soft, hard] =
            [limit.soft, limit.hard].map(|bound| bound.try_into().unwrap_or(u64::MAX));
        process.rlimits.retain(|other| other.resource != resource);
        process.rlimits.push(Rlimit {
            resource,
            soft,
            hard,
        });
    }
    Ok(())
}

fn set_surroundings(
    process: &mut Process,
    env: &BTreeMap<String, String>,
    cwd: Option<&Path>,
    tty: bool,
) {
    if tty {
        process.terminal.get_or_insert(TerminalSize::default());
        set_default(&mut process.env, "TERM", "xterm");
    }
    process.env.retain(|pair| !env.contains_key(key(pair)));
    (process.env).extend(env.iter().map(|(key, value)| format!("{key}={value}")));
    if let Some(cwd) = cwd {
        process.cwd = process.cwd.join(cwd);
    }
}

fn key(pair: &str) -> &str {
    pair.split_once('=').map_or(pair, |(key, _)| key)
}

fn set(env: &mut Vec<String>, name: &str, value: &str) {
    env.retain(|pair| key(pair) != name);
    set_default(env, name, value);
}

fn set_default(env: &mut Vec<String>, name: &str, value: &str) {
    if !env.iter().any(|pair| key(pair) == name) {
        env.push(format!("{name}={value}"));
    }
}
