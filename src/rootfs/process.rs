//! The command, and who and what it runs as.

use std::{collections::BTreeMap, path::Path};

use super::{
    ImageRoot,
    account::{Account, Accounts},
    refusal, rlimits,
};
use crate::spec::{
    ExecSpec, Failure, SANDBOX, Spec, Ulimit,
    blueprint::{Capabilities, Process, Rlimit, TerminalSize},
    capability,
};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A program that carries it as a file capability, such as `ping`, is refused unless it is in the
/// bounding set. With `no_new_privs` the program still does not get it.
const BOUNDING_ONLY: u64 = capability::known(&["NET_RAW"]);

/// The process of a container that is not a bundle.
pub fn standard(
    spec: &Spec,
    image: Option<&ImageRoot>,
    account: &Account,
) -> Result<Process, Failure> {
    let (entrypoint, cmd) =
        image.map_or((&[][..], &[][..]), |image| (&image.entrypoint, &image.cmd));
    let mut process = Process {
        args: arguments(spec, entrypoint, cmd)?,
        env: image.map(|image| image.env.clone()).unwrap_or_default(),
        capabilities: capabilities(spec, account.uid)?,
        rlimits: rlimits::defaults().into(),
        no_new_privileges: !gains_privileges(spec),
        apparmor_profile: spec.apparmor.clone(),
        ..Process::default()
    };
    process.cwd = image
        .map_or(SANDBOX.as_ref(), |image| {
            working_directory(spec, image, &process.args)
        })
        .into();
    become_user(&mut process, account);
    set_default(&mut process.env, "PATH", PATH);
    set_default(
        &mut process.env,
        "HOME",
        account
            .home
            .as_deref()
            .unwrap_or(if spec.has_sandbox() { SANDBOX } else { "/" }),
    );
    overlay(&mut process, spec)?;
    Ok(process)
}

/// As in Docker, unless the job's files come or go through the sandbox.
fn working_directory<'a>(spec: &Spec, image: &'a ImageRoot, arguments: &[String]) -> &'a Path {
    let program = arguments
        .first()
        .filter(|&word| image.entrypoint.first().or(image.cmd.first()) == Some(word));
    let starts_from_root =
        program.is_some_and(|program| program.contains('/') && !program.starts_with('/'));
    let mounts_in_sandbox = spec
        .mounts
        .iter()
        .any(|mount| mount.target.starts_with(SANDBOX));
    let uses_sandbox = spec.moves_files_through_sandbox() || mounts_in_sandbox;
    let default = if uses_sandbox && !starts_from_root {
        SANDBOX
    } else {
        "/"
    };
    image.cwd.as_deref().unwrap_or(default.as_ref())
}

/// As under runc, a bundle's process that sets no `HOME` gets its user's.
pub fn add_home(process: &mut Process, root: &Path) {
    if !process.env.iter().any(|pair| key(pair) == "HOME") {
        let account =
            Accounts::read(&[root.into()]).and_then(|all| all.find(&process.uid.to_string()));
        let home = account.ok().and_then(|account| account.home);
        set(&mut process.env, "HOME", home.as_deref().unwrap_or("/"));
    }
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
        let add = |set, name: &String| {
            capability::parse(name)
                .map(|one| set | one)
                .map_err(refusal)
        };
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

/// The process for a command in a running container, which was launched with `spec` and whose own is
/// `first`. Its root is reached through `root`, such as `/proc/7/root`. It may block if `exec`
/// names a user.
pub fn exec_process(
    spec: &Spec,
    first: &Process,
    exec: &ExecSpec,
    root: &Path,
) -> Result<Process, Failure> {
    let mut process = Process {
        args: exec.command.clone(),
        terminal: None,
        ..first.clone()
    };
    if let Some(user) = &exec.user {
        let account = Accounts::read(&[root.into()])?.find(user)?;
        become_user(&mut process, &account);
        let bounding = first.capabilities.bounding;
        process.capabilities = match spec.bundle {
            Some(_) => held_by(account.uid, bounding, bounding),
            None => capabilities(spec, account.uid)?,
        };
        // Where the first process has no groups, they may be impossible to set.
        process.groups.retain(|_| !first.groups.is_empty());
        if let Some(home) = &account.home {
            set(&mut process.env, "HOME", home);
        }
    }
    if exec.privileged {
        process.capabilities = held_by(process.uid, capability::ALL, capability::ALL);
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
        (Some(entrypoint), command) if *entrypoint == [""] => [&[], command],
        (Some(entrypoint), command) => [entrypoint, command],
        (None, []) => [entrypoint, command],
        (None, command) => [entrypoint, command],
    };
    match parts.concat() {
        none if none.is_empty() => Err(refusal("the image or bundle has no command: give one")),
        arguments => Ok(arguments),
    }
}

fn gains_privileges(spec: &Spec) -> bool {
    spec.new_privileges || spec.privileged
}

fn capabilities(spec: &Spec, uid: u32) -> Result<Capabilities, Failure> {
    let set = spec.capabilities().map_err(refusal)?;
    if gains_privileges(spec) {
        return Ok(held_by(uid, set, set));
    }
    let dropped = spec
        .cap_drop
        .iter()
        .flat_map(|name| capability::parse(name))
        .fold(0, |all, one| all | one);
    Ok(held_by(uid, set, set | BOUNDING_ONLY & !dropped))
}

/// A user who is not root starts with none.
fn held_by(uid: u32, set: u64, bounding: u64) -> Capabilities {
    let held = if uid == 0 { set } else { 0 };
    Capabilities {
        bounding,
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
    process.oom_score_adj = spec.oom_score_adj.or(process.oom_score_adj);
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

pub(super) fn set(env: &mut Vec<String>, name: &str, value: &str) {
    env.retain(|pair| key(pair) != name);
    set_default(env, name, value);
}

fn set_default(env: &mut Vec<String>, name: &str, value: &str) {
    if !env.iter().any(|pair| key(pair) == name) {
        env.push(format!("{name}={value}"));
    }
}
