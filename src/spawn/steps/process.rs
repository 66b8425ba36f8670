//! Makes the child the process that the blueprint describes, and takes its privileges away.

use std::{
    ffi::CStr,
    os::fd::{BorrowedFd, IntoRawFd},
    sync::{Arc, OnceLock},
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::{CWD, Mode, OFlags, ResolveFlags, openat2},
    io::{Errno, Result},
    process::{Gid, Uid, fchdir, setsid, umask},
    thread::{
        CapabilitySet, CapabilitySets, set_capabilities, set_thread_groups, set_thread_res_gid,
        set_thread_res_uid,
    },
};

use super::{Passed, namespaces::Namespaces, resolve, scheduling, terminal};
use crate::{
    spawn::{
        Keyring, Options, Plan,
        context::Slot,
        oom_score,
        plan::{Compiled, text},
        raw::{self, address},
    },
    spec::{
        Ulimit,
        blueprint::{Blueprint, Capabilities, Filter, Namespace, Process, Rlimit},
    },
};

pub fn clear_umask(plan: &mut Plan) {
    plan.step("clear the umask", |_| {
        umask(Mode::empty());
        Ok(())
    });
}

/// What needs the host's `/proc`, or privileges that a user namespace takes away.
pub fn prepare(plan: &mut Plan, process: &Process, options: &Options) -> Compiled {
    clear_umask(plan);
    let keyring = options.keyring;
    plan.step("join a new session keyring", move |context| {
        match (keyring, context.has_inherited) {
            (Keyring::Callers, _) | (Keyring::Empty, true) => Ok(()),
            // Past the user's quota it keeps the empty one that it has inherited.
            (Keyring::Own, true) => raw::allowing(Errno::DQUOT, join_new_keyring()),
            (_, false) => join_new_keyring(),
        }
    });
    if let Some(score) = process.oom_score_adj {
        write(
            plan,
            "set oom_score_adj",
            oom_score::FILE,
            score.to_string(),
        );
    } else if let Some(score) = oom_score::of_jobs() {
        plan.step("set oom_score_adj", move |_| {
            // Without root, the file is closed to a process that cannot be dumped.
            let written = raw::write_file(CWD, oom_score::FILE, score.as_bytes());
            raw::allowing(Errno::ACCESS, written)
        });
    }
    if let Some(profile) = &process.apparmor_profile {
        let file = c"/proc/self/attr/apparmor/exec";
        write(
            plan,
            "set the AppArmor profile",
            file,
            format!("exec {profile}"),
        );
    }
    if let Some(label) = &process.selinux_label {
        let file = c"/proc/self/attr/exec";
        write(plan, "set the SELinux label", file, label.clone());
    }
    for &limit in &process.rlimits {
        let ceiling = inherited_limit(limit.resource).map(|[_, hard]| hard);
        if limit.soft > limit.hard || ceiling < Some(limit.hard) {
            plan.step(describe(limit), move |_| raise_ceiling(limit));
        }
    }
    Ok(())
}

/// See [`Options::start_note`]. The host's `/proc` gives the pid as the host counts it.
pub fn write_start_note(plan: &mut Plan, passed: &Passed) {
    let Some(note) = passed.start_note else {
        return;
    };
    plan.script.start_note = Some(note);
    plan.step("note the start", move |context| {
        let mut stat = [b'?'; 1024];
        let opened = rustix::fs::open(c"/proc/self/stat", OFlags::CLOEXEC, Mode::empty());
        // A note that names nobody still says that the command may have run.
        let length = opened
            .and_then(|file| rustix::io::read(file, &mut stat[..]))
            .unwrap_or(1);
        rustix::io::write(context.get(note), &stat[..length]).map(drop)
    });
}

/// The soft and the hard limit that this process had at its first launch.
fn inherited_limit(resource: u32) -> Option<[u64; 2]> {
    static LIMITS: OnceLock<[Option<[u64; 2]>; Ulimit::NAMES.len()]> = OnceLock::new();
    let read = |resource| prlimit(resource as u32, None).ok();
    *LIMITS
        .get_or_init(|| std::array::from_fn(read))
        .get(resource as usize)?
}

/// Those of the process's limits that a child would not have anyway.
pub fn limits_to_set(process: &Process) -> impl Iterator<Item = Rlimit> {
    // An operator may change these with `prlimit` while the launcher runs.
    const TUNED: [u32; 2] = [libc::RLIMIT_NOFILE, libc::RLIMIT_CORE];
    process.rlimits.iter().copied().filter(|limit| {
        TUNED.contains(&limit.resource)
            || inherited_limit(limit.resource) != Some([limit.soft, limit.hard])
    })
}

fn write(plan: &mut Plan, what: &'static str, file: &'static CStr, content: String) {
    plan.step(what, move |_| {
        raw::write_file(CWD, file, content.as_bytes())
    });
}

fn describe(limit: Rlimit) -> String {
    let Rlimit {
        resource,
        soft,
        hard,
    } = limit;
    let name = Ulimit::NAMES.get(resource as usize).unwrap_or(&"unknown");
    format!("set the rlimit {name} to {}:{}", soft as i64, hard as i64)
}

/// Returns the earlier soft and hard limit.
fn prlimit(resource: u32, new: Option<&[u64; 2]>) -> Result<[u64; 2]> {
    let mut old = [0; 2];
    let new = new.map_or(0, address);
    let into = &raw mut old as usize;
    // SAFETY: reads and writes a pair of limits each.
    unsafe { raw::call(libc::SYS_prlimit64, [0, resource as usize, new, into]) }?;
    Ok(old)
}

/// The highest hard limit up to `wanted` that a child can have. This process's own is raised to it.
pub fn grantable(resource: u32, wanted: u64) -> u64 {
    let limit = Rlimit {
        resource,
        soft: 0,
        hard: wanted,
    };
    match raise_ceiling(limit) {
        Ok(()) => wanted,
        Err(_) => prlimit(resource, None).map_or(0, |[_, hard]| hard),
    }
}

/// The limit itself comes last, since it could stop the plan or the init from working.
fn raise_ceiling(limit: Rlimit) -> Result<()> {
    match prlimit(limit.resource, None)? {
        _ if limit.soft > limit.hard => Err(Errno::INVAL),
        [soft, hard] if hard < limit.hard => {
            prlimit(limit.resource, Some(&[soft, limit.hard])).map(drop)
        }
        _ => Ok(()),
    }
}

/// Frees the child from its launcher's terminal, and from the signals that it ignores.
pub fn detach(plan: &mut Plan) {
    static IGNORED: OnceLock<Vec<i32>> = OnceLock::new();
    let ignored = IGNORED.get_or_init(|| {
        // While this one is ignored, the kernel throws away every child's status.
        if raw::is_ignored(libc::SIGCHLD) {
            let _ = raw::restore_default_action(libc::SIGCHLD);
        }
        (1..=64).filter(|&signal| raw::is_ignored(signal)).collect()
    });
    plan.step("start a session", move |_| {
        (ignored.iter()).try_for_each(|&signal| raw::restore_default_action(signal))?;
        setsid().map(drop)
    });
}

pub fn enter_directory(plan: &mut Plan, process: &Process, root: Slot) -> Compiled {
    let path = process.cwd.as_os_str();
    let name = text(if path.is_empty() { "/".as_ref() } else { path })?;
    plan.step(
        format!("enter the working directory {name:?}"),
        move |context| fchdir(resolve::open(context.get(root), &name)?),
    );
    Ok(())
}

pub fn open_null_streams(plan: &mut Plan) {
    let streams = plan.null_streams;
    if !streams.contains(&true) {
        return;
    }
    plan.step("open /dev/null", move |_| {
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let resolve = ResolveFlags::NO_MAGICLINKS;
        // The exec closes it.
        let null = openat2(CWD, c"/dev/null", flags, Mode::empty(), resolve)?.into_raw_fd();
        let mut wanted = (0..3).filter(|&stream| streams[stream as usize]);
        // SAFETY: these streams hold a placeholder.
        wanted.try_for_each(|stream| unsafe { raw::dup3(null, stream, 0) })
    });
}

pub fn restrict(
    plan: &mut Plan,
    blueprint: &Blueprint,
    options: &Options,
    namespaces: &Namespaces,
    passed: &Passed,
) -> Compiled {
    let process = &blueprint.process;
    open_null_streams(plan);
    scheduling::add(plan, process);
    let mask = Mode::from_raw_mode(process.umask.unwrap_or(0o022));
    plan.step("set the umask", move |_| {
        umask(mask);
        Ok(())
    });
    if passed.init.is_none() {
        for limit in limits_to_set(process) {
            let pair = [limit.soft, limit.hard];
            plan.step(describe(limit), move |_| {
                prlimit(limit.resource, Some(&pair)).map(drop)
            });
        }
    }
    if blueprint.enters_user_namespace_last() {
        let namespace = passed.user_namespace;
        plan.step("enter the user namespace", move |context| {
            raw::setns(
                context.get(namespace.ok_or(Errno::BADF)?),
                libc::CLONE_NEWUSER as u64,
            )
        });
    }
    // Without no_new_privs, a filter takes a capability that is about to go.
    if !process.no_new_privileges {
        filter(plan, process, passed);
    }
    let capabilities = process.capabilities;
    // A user namespace starts with a full set again.
    let keeps_set = !namespaces.is_own(Namespace::User) && !blueprint.enters_user_namespace_last();
    plan.start.inheritance.bounding = keeps_set.then_some(capabilities.bounding);
    plan.step("drop capabilities", move |context| {
        match keeps_set && context.has_inherited {
            true => Ok(()),
            false => drop_bounding(capabilities.bounding),
        }
    });
    change_ids(plan, process, namespaces.is_own(Namespace::User));
    plan.step("set the capabilities", move |_| {
        set(capabilities, keeps_set)
    });
    if process.no_new_privileges {
        plan.step("set no_new_privs", |_| {
            rustix::thread::set_no_new_privs(true)
        });
    }
    tie_to_parent(plan, options);
    Ok(())
}

/// Of the calling thread.
pub fn join_new_keyring() -> Result<()> {
    // SAFETY: takes a number, and no name.
    match unsafe {
        raw::call(
            libc::SYS_keyctl,
            [libc::KEYCTL_JOIN_SESSION_KEYRING as usize, 0],
        )
    } {
        // Where the launcher has no keyrings, neither has the container.
        Err(Errno::NOSYS | Errno::PERM) => Ok(()),
        joined => joined.map(drop),
    }
}

fn bits(set: u64) -> impl Iterator<Item = usize> {
    (0..64).filter(move |bit| set >> bit & 1 == 1)
}

/// Of the calling thread.
pub fn drop_bounding(kept: u64) -> Result<()> {
    for capability in bits(!kept) {
        // SAFETY: the option takes a number.
        match unsafe { raw::prctl(libc::PR_CAPBSET_DROP, capability, 0) } {
            // Past the last that this kernel knows.
            Err(Errno::INVAL) => break,
            dropped => dropped?,
        }
    }
    Ok(())
}

fn change_ids(plan: &mut Plan, process: &Process, user_namespace: bool) {
    let uid = process.uid;
    let gid = process.gid;
    let groups = process.groups.iter().copied();
    let groups: Vec<_> = groups.map(Gid::from_raw_unchecked).collect();
    plan.step(format!("become user {uid}:{gid}"), move |_| {
        // To the kernel this number means "leave as it is", which would be root.
        if uid == u32::MAX || gid == u32::MAX {
            return Err(Errno::INVAL);
        }
        match set_thread_groups(&groups) {
            // A namespace that was mapped without privilege cannot change its groups.
            Err(Errno::PERM) if user_namespace => {}
            set => set?,
        }
        let uid = Uid::from_raw(uid);
        let gid = Gid::from_raw(gid);
        if !uid.is_root() {
            rustix::thread::set_keep_capabilities(true)?;
        }
        set_thread_res_gid(gid, gid, gid)?;
        set_thread_res_uid(uid, uid, uid)
    });
}

/// No child can have a capability that its launcher lacks, so those are left out. One that is not
/// `of_launcher` has entered a user namespace, which has given it all, and none that is ambient.
fn set(capabilities: Capabilities, of_launcher: bool) -> Result<()> {
    let held = match of_launcher {
        true => rustix::thread::capabilities(None)?.permitted,
        false => CapabilitySet::from_bits_retain(u64::MAX),
    };
    let within = |bits| CapabilitySet::from_bits_retain(bits) & held;
    let sets = CapabilitySets {
        effective: within(capabilities.effective & capabilities.permitted),
        permitted: within(capabilities.permitted),
        inheritable: within(capabilities.inheritable),
    };
    set_capabilities(None, sets)?;
    // SAFETY: the option takes numbers.
    let change = |how: i32, capability| unsafe {
        raw::prctl(libc::PR_CAP_AMBIENT, how as usize, capability)
    };
    if of_launcher {
        change(libc::PR_CAP_AMBIENT_CLEAR_ALL, 0)?;
    }
    let ambient = capabilities.ambient & (sets.permitted & sets.inheritable).bits();
    bits(ambient).try_for_each(|capability| change(libc::PR_CAP_AMBIENT_RAISE, capability))
}

/// Comes after the change of ids, which would undo it.
pub fn tie_to_parent(plan: &mut Plan, options: &Options) {
    if !options.die_with_parent {
        return;
    }
    plan.step("follow the launcher's end", |context| {
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        // A parent that died before that has closed its end of the pipe.
        let report = context.pipe(context.report)?;
        let mut pipe = [PollFd::new(&report, PollFlags::empty())];
        match poll(&mut pipe, Some(&Default::default()))? {
            0 => Ok(()),
            _ => Err(Errno::PIPE),
        }
    });
}

pub fn filter(plan: &mut Plan, process: &Process, passed: &Passed) {
    if let Some(filter) = &process.seccomp {
        let filter = Arc::clone(filter);
        let socket = passed.listener_socket;
        let may_inherit = plan.start.inheritance.filter.is_some();
        plan.step("load the seccomp filter", move |context| {
            match may_inherit && context.has_inherited {
                true => Ok(()),
                false => load(&filter, socket.map(|socket| context.get(socket))),
            }
        });
    }
}

/// Onto the calling thread.
pub fn load(filter: &Filter, listener_socket: Option<BorrowedFd>) -> Result<()> {
    let program = libc::sock_fprog {
        len: u16::try_from(filter.instructions.len()).map_err(|_| Errno::TOOBIG)?,
        filter: filter.instructions.as_ptr().cast_mut().cast(),
    };
    // The filter may kill the child before its exec, and a core dump would hold the launcher's memory.
    raw::become_undumpable()?;
    let mode = libc::SECCOMP_SET_MODE_FILTER as usize;
    let arguments = [mode, filter.flags as usize, address(&program)];
    // SAFETY: reads the program, whose instructions have the layout of `sock_filter`.
    let listener = unsafe { raw::call(libc::SYS_seccomp, arguments) }?;
    let listens = u64::from(filter.flags) & libc::SECCOMP_FILTER_FLAG_NEW_LISTENER != 0;
    match listener_socket.filter(|_| listens) {
        Some(socket) => {
            // SAFETY: the call made it, and it stays open until the exec.
            let listener = unsafe { BorrowedFd::borrow_raw(listener as _) };
            terminal::send_descriptor(socket, b"seccomp", listener).map(drop)
        }
        None => Ok(()),
    }
}
