//! The one place where a process is made, and where the child runs its plan.

use std::{
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering::SeqCst},
    },
    time::Instant,
};

use rustix::{
    io::{Errno, Result, retry_on_intr},
    process::{Signal, pidfd_send_signal},
};

use super::{
    Identity, arch,
    context::{Context, Report},
    descriptors,
    identity::ticks_since_boot,
    init::contract::EXEC_STEP,
    plan::{Script, Start},
    raw, seccomp,
    stack::Stack,
};

/// In a report, in place of a step's index.
pub const CGROUP_STEP: u32 = EXEC_STEP - 10;
pub const TABLE_STEP: u32 = EXEC_STEP - 11;

const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Kills a child that is still on its way, even while the clone has not returned.
#[derive(Clone, Default)]
pub struct Abort(Arc<Switch>);

struct Switch {
    withdrawn: AtomicBool,
    wanted: AtomicBool,
    /// The kernel writes it before the child runs.
    pidfd: AtomicI32,
    /// Held to use `pidfd`, or to take it away.
    lock: Mutex<()>,
    thrown: tokio::sync::Notify,
}

impl Default for Switch {
    fn default() -> Self {
        Self {
            withdrawn: false.into(),
            wanted: false.into(),
            pidfd: (-1).into(),
            lock: ().into(),
            thrown: Default::default(),
        }
    }
}

impl Abort {
    fn lock(&self) -> MutexGuard<'_, ()> {
        self.0.lock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps a child from setting out, and spares one that has: it may be the command by now.
    pub fn withdraw(&self) {
        self.0.withdrawn.store(true, SeqCst);
        self.0.thrown.notify_waiters();
    }

    /// For the thread that withdraws or aborts.
    pub async fn withdrawn(&self) {
        while !self.is_withdrawn() {
            self.0.thrown.notified().await;
        }
    }

    /// As [`withdrawn`](Self::withdrawn), for an abort.
    pub async fn wanted(&self) {
        while !self.is_wanted() {
            self.0.thrown.notified().await;
        }
    }

    pub fn is_withdrawn(&self) -> bool {
        self.0.withdrawn.load(SeqCst)
    }

    /// Either this finds the pidfd, or the child or [`Starting`](super::Starting) finds the wish.
    pub fn abort(&self) {
        self.withdraw();
        self.0.wanted.store(true, SeqCst);
        let _held = self.lock();
        if let pidfd @ 0.. = self.0.pidfd.load(SeqCst) {
            // SAFETY: nobody takes it away while the lock is held.
            let _ = pidfd_send_signal(unsafe { BorrowedFd::borrow_raw(pidfd) }, Signal::KILL);
        }
    }

    pub fn is_wanted(&self) -> bool {
        self.0.wanted.load(SeqCst)
    }
}

pub struct Cloned {
    pub pidfd: OwnedFd,
    pub identity: Identity,
    /// What a child in the fast mode failed at.
    pub failure: Option<Report>,
    /// When it got to its exec. On a busy host its parent hears of that much later.
    pub executed: Option<Instant>,
}

struct ChildArguments<'a> {
    script: &'a Script,
    start: &'a Start,
    abort: &'a Abort,
    anchor: Option<RawFd>,
    scratch: &'a mut [RawFd],
    failure: &'a AtomicU64,
    executed: Option<Instant>,
}

/// In the fast mode this returns when the child has executed or ended.
/// The calling thread must have every signal blocked.
pub fn clone(script: &Script, start: &Start, abort: &Abort) -> Result<Cloned> {
    Stack::with(|stack| clone_onto(script, start, abort, stack))
}

fn clone_onto(script: &Script, start: &Start, abort: &Abort, stack: &Stack) -> Result<Cloned> {
    let failure = AtomicU64::new(0);
    let mut scratch = script.slots.clone();
    scratch.resize(script.slots.len() + start.table.end() as usize, -1);
    let mut child = ChildArguments {
        script,
        start,
        abort,
        anchor: (!start.gated).then(descriptors::anchor).flatten(),
        scratch: &mut scratch,
        failure: &failure,
        executed: None,
    };
    // SAFETY: it is plain numbers.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    arguments.flags = start.namespaces | libc::CLONE_PIDFD as u64 | CLONE_CLEAR_SIGHAND;
    if !start.gated {
        // The OOM killer spares a child in a vfork. Any other that shares memory with the engine
        // would take the engine with it.
        arguments.flags |= (libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES) as u64;
    }
    if let Some(cgroup) = &start.placement.unified {
        arguments.flags |= CLONE_INTO_CGROUP;
        arguments.cgroup = cgroup.as_raw_fd() as u64;
    }
    arguments.pidfd = abort.0.pidfd.as_ptr() as u64;
    if !start.is_silent {
        arguments.exit_signal = libc::SIGCHLD as u64;
    }
    (arguments.stack, arguments.stack_size) = stack.bounds();
    let call = [
        raw::address(&arguments),
        size_of_val(&arguments),
        seccomp::key(),
    ];
    let earliest = ticks_since_boot();
    // SAFETY: the child has a copy of all that it uses, or this thread waits while it uses them.
    let pid = raw::checked(unsafe {
        arch::clone_onto_stack(libc::SYS_clone3 as _, call, entry, &raw mut child as usize)
    });
    let _held = abort.lock();
    let pidfd = abort.0.pidfd.swap(-1, SeqCst);
    let identity = Identity::born_since(pid? as i32, earliest);
    let executed = child.executed;
    let failure = failure.into_inner();
    Ok(Cloned {
        // SAFETY: the clone made it, and nobody else has it now.
        pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) },
        identity,
        executed,
        failure: (failure != 0).then(|| Report::decode(failure)),
    })
}

unsafe extern "C" fn entry(arguments: usize) -> ! {
    // SAFETY: `clone` passes its `ChildArguments`.
    let child = unsafe { &mut *(arguments as *mut ChildArguments) };
    let (slots, moved) = child.scratch.split_at_mut(child.script.slots.len());
    let mut context = Context {
        slots,
        report: child.start.table.first_report(),
        resume: None,
        has_inherited: child.start.has_inherited,
    };
    let (step, errno) = 'run: {
        if child.abort.is_withdrawn() {
            break 'run (TABLE_STEP, Errno::CANCELED);
        }
        // Until it has its own table the child holds its engine's lock, so a recovery that gets
        // the lock finds every child in its cgroup.
        for tasks in &child.start.placement.tasks {
            if let Err(errno) = retry_on_intr(|| rustix::io::write(tasks, b"0")) {
                break 'run (CGROUP_STEP, errno);
            }
        }
        // SAFETY: this is the child, and its steps use only what the table gives them.
        if let Err(errno) = unsafe { child.start.table.install(&mut context, child.anchor, moved) }
        {
            break 'run (TABLE_STEP, errno);
        }
        let steps = &child.script.steps;
        for (index, step) in steps.iter().enumerate() {
            let is_exec = index + 1 == steps.len();
            if is_exec {
                child.executed = Some(Instant::now());
            }
            match (step.run)(&mut context) {
                Err(errno) if is_exec => break 'run (EXEC_STEP, errno),
                Err(errno) => break 'run (index as u32, errno),
                Ok(()) => {}
            }
        }
        (EXEC_STEP, Errno::NOEXEC)
    };
    if let Some(note) = child.script.start_note
        && ![TABLE_STEP, CGROUP_STEP].contains(&step)
    {
        let _ = rustix::fs::ftruncate(context.get(note), 0);
    }
    let errno = errno.raw_os_error();
    let report = Report::Failed { step, errno };
    child.failure.store(report.encode(), SeqCst);
    let _ = context.tell(report);
    raw::exit(match (step, errno) {
        (EXEC_STEP, libc::ENOENT) => 127,
        (EXEC_STEP, _) => 126,
        _ => 125,
    })
}
