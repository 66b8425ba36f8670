//! Takes the child into its namespaces, and sets up those that are new.

use std::{collections::BTreeMap, fmt::Write, os::fd::AsRawFd};

use rustix::{
    fs::{CWD, Mode, OFlags, open},
    io::Result,
    net::{AddressFamily, SocketFlags, SocketType, socket_with},
    process::{Gid, Uid, geteuid},
    thread::{
        CapabilitySets, capabilities, set_capabilities, set_thread_res_gid, set_thread_res_uid,
    },
};

use super::{Passed, sysctls::Sysctls};
use crate::{
    spawn::{
        Options, Plan,
        context::{Context, Report},
        id_maps::IdMaps,
        plan::{Compiled, Kind, text},
        raw,
    },
    spec::blueprint::{Blueprint, Membership, Namespace},
};

/// `CLONE_NEW*` bits.
pub struct Namespaces {
    new: u64,
    joined: u64,
}

fn flag(kind: Namespace) -> u64 {
    (match kind {
        Namespace::User => libc::CLONE_NEWUSER,
        Namespace::Pid => libc::CLONE_NEWPID,
        Namespace::Network => libc::CLONE_NEWNET,
        Namespace::Ipc => libc::CLONE_NEWIPC,
        Namespace::Uts => libc::CLONE_NEWUTS,
        Namespace::Cgroup => libc::CLONE_NEWCGROUP,
        Namespace::Time => libc::CLONE_NEWTIME,
        Namespace::Mount => libc::CLONE_NEWNS,
    }) as u64
}

impl Namespaces {
    pub fn of(blueprint: &Blueprint, options: &Options) -> Self {
        let mut joined: u64 = options.joins.keys().copied().map(flag).sum();
        let mut new = 0;
        for (kind, membership) in &blueprint.namespaces {
            match membership {
                Membership::New => new |= flag(*kind),
                Membership::Join(_) => joined |= flag(*kind),
            }
        }
        Self {
            new: new & !joined,
            joined,
        }
    }

    pub fn is_new(&self, kind: Namespace) -> bool {
        self.new & flag(kind) != 0
    }

    fn is_joined(&self, kind: Namespace) -> bool {
        self.joined & flag(kind) != 0
    }

    pub fn is_own(&self, kind: Namespace) -> bool {
        self.is_new(kind) || self.is_joined(kind)
    }

    /// Whether the clone cannot make the final process: a PID or time namespace is entered only by
    /// a further child, and a user namespace must come after the joins and before the new ones.
    fn need_a_respawn(&self) -> bool {
        self.is_joined(Namespace::Pid)
            || self.is_own(Namespace::Time)
            || (self.is_own(Namespace::User) && self.joined != 0)
    }

    /// Whether a further child is needed for the PID namespace alone.
    pub fn suit_a_relay(&self) -> bool {
        self.is_joined(Namespace::Pid)
            && !self.is_own(Namespace::Time)
            && !self.is_new(Namespace::User)
    }

    pub fn need_a_fork(&self) -> bool {
        self.need_a_respawn() || self.is_own(Namespace::User)
    }
}

/// A new mount namespace that starts from the template is left to [`root`](super::root).
pub fn enter(
    plan: &mut Plan,
    blueprint: &Blueprint,
    namespaces: &Namespaces,
    passed: &Passed,
) -> Compiled<Sysctls> {
    let sysctls = Sysctls::open(plan, blueprint);
    let mut new = namespaces.new;
    if passed.template.is_some() {
        new &= !flag(Namespace::Mount);
    }
    let respawn = namespaces.need_a_respawn();
    // A cgroup namespace takes its root from where the child is, so it must follow the move.
    let late = if respawn {
        new
    } else {
        new & flag(Namespace::Cgroup)
    };
    plan.start.namespaces = new & !late;
    if plan.start.gated && !namespaces.is_new(Namespace::User) {
        hide(plan);
    }
    join(plan, blueprint, passed)?;
    if late != 0 {
        // SAFETY: the flags name namespaces.
        plan.step("create the namespaces", move |_| unsafe {
            raw::unshare(late)
        });
        plan.mark(Kind::Create);
    }
    if namespaces.is_new(Namespace::User) {
        plan.script.id_maps = Some(IdMaps::of(blueprint));
        plan.step("wait for the id maps", |context| {
            context.tell(Report::Unmapped)?;
            context.await_parent()
        });
        hide(plan);
    }
    if namespaces.is_new(Namespace::Time) && !blueprint.time_offsets.is_empty() {
        set_time_offsets(plan, &blueprint.time_offsets);
    }
    if respawn && !plan.is_relayed {
        plan.step("create a process in the namespaces", hand_over);
        plan.mark(Kind::Create);
    }
    if namespaces.is_new(Namespace::Network) {
        plan.step("bring up the loopback interface", |_| bring_up_loopback());
    }
    if namespaces.is_own(Namespace::Uts) {
        set_names(plan, blueprint);
    }
    Ok(sysctls)
}

/// A fork holds a copy of its parent's memory, which no container may read.
fn hide(plan: &mut Plan) {
    plan.step("become undumpable", |_| raw::become_undumpable());
}

fn join(plan: &mut Plan, blueprint: &Blueprint, passed: &Passed) -> Compiled {
    let mut opened = passed.joins.clone();
    for (&kind, membership) in &blueprint.namespaces {
        if let (Membership::Join(path), None) = (membership, passed.joins.get(&kind)) {
            let slot = plan.slot();
            let name = text(path)?;
            plan.step(format!("open the namespace {path:?}"), move |context| {
                let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
                context.put(slot, open(&name, flags, Mode::empty())?)
            });
            opened.insert(kind, slot);
        }
    }
    let mut kinds = Vec::from_iter(opened);
    // Root gives up its power over the host's namespaces by joining a user namespace, and anybody
    // else has no power until then.
    let user_last = geteuid().is_root();
    kinds.sort_by_key(|&(kind, _)| ((kind == Namespace::User) == user_last, kind));
    for (kind, slot) in kinds {
        let what = format!("join the {kind:?} namespace").to_lowercase();
        plan.step(what, move |context| {
            raw::setns(context.get(slot), flag(kind))
        });
    }
    Ok(())
}

/// Leaves the rest of the plan to a sibling, and exits.
fn hand_over(context: &mut Context) -> Result<()> {
    // SAFETY: it is plain numbers.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    let mut pidfd = -1;
    arguments.flags = (libc::CLONE_PARENT | libc::CLONE_PIDFD) as u64;
    arguments.pidfd = &raw mut pidfd as u64;
    let call = [raw::address(&arguments), size_of_val(&arguments)];
    // SAFETY: a plain fork of a process with one thread.
    match unsafe { raw::call(libc::SYS_clone3, call) }? {
        0 => context.await_parent(),
        pid => {
            context.tell(Report::Respawned { pid: pid as i32 })?;
            raw::exit(0)
        }
    }
}

fn set_time_offsets(plan: &mut Plan, offsets: &BTreeMap<String, (i64, u32)>) {
    let mut lines = String::new();
    for (clock, (seconds, nanoseconds)) in offsets {
        let _ = writeln!(lines, "{clock} {seconds} {nanoseconds}");
    }
    plan.step("set the time offsets", move |_| {
        raw::write_file(CWD, c"/proc/self/timens_offsets", lines.as_bytes())
    });
}

fn bring_up_loopback() -> Result<()> {
    let flags = SocketFlags::CLOEXEC;
    let socket = socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?;
    // SAFETY: it is plain numbers.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as _;
    let fd = socket.as_raw_fd() as usize;
    let set = libc::SIOCSIFFLAGS as usize;
    // SAFETY: reads the request.
    unsafe { raw::call(libc::SYS_ioctl, [fd, set, raw::address(&request)]) }.map(drop)
}

fn set_names(plan: &mut Plan, blueprint: &Blueprint) {
    if let Some(name) = blueprint.hostname.clone() {
        let set = move |_: &mut Context| raw::set_hostname(&name);
        plan.step("set the host name", set);
    }
    if let Some(name) = blueprint.domainname.clone() {
        let set = move |_: &mut Context| raw::set_domainname(&name);
        plan.step("set the domain name", set);
    }
}

/// In a user namespace the child keeps its launcher's ids for as long as it opens the host's
/// paths. It needs mapped ones to make files and to set sysctls.
pub fn settle(plan: &mut Plan, blueprint: &Blueprint, namespaces: &Namespaces) {
    if namespaces.is_own(Namespace::User) {
        let uid = blueprint.process.uid;
        let gid = blueprint.process.gid;
        let take = |uid, gid| {
            let uid = Uid::from_raw_unchecked(uid);
            let gid = Gid::from_raw_unchecked(gid);
            set_thread_res_gid(gid, gid, gid)?;
            set_thread_res_uid(uid, uid, uid)
        };
        // Root may not be mapped. The capabilities stay, since the child was not root there before.
        let what = format!("find user {uid}:{gid} in the user namespace");
        plan.step(what, move |_| take(0, 0).or_else(|_| take(uid, gid)));
    }
    make_files_as_owner(plan, blueprint);
}

/// Before it enters its user namespace last, the child makes its files as that namespace's root.
pub fn make_files_as_owner(plan: &mut Plan, blueprint: &Blueprint) {
    if !blueprint.enters_user_namespace_last() {
        return;
    }
    let (uid, gid) = blueprint.owner();
    let (uid, gid) = blueprint.ids_while_mounting(uid, gid);
    plan.step("make files as the container's root", move |_| {
        for (call, id) in [(libc::SYS_setfsgid, gid), (libc::SYS_setfsuid, uid)] {
            // SAFETY: takes a number.
            unsafe { raw::call(call, [id as usize]) }?;
        }
        // The change has taken away its power over files.
        let sets = capabilities(None)?;
        set_capabilities(
            None,
            CapabilitySets {
                effective: sets.permitted,
                ..sets
            },
        )
    });
}
