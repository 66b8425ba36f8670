//! How the kernel treats the command: its scheduler, CPUs, memory nodes and personality.

use crate::{
    spawn::{
        Plan,
        raw::{self, address},
    },
    spec::blueprint::{Process, Scheduler},
};

/// Above what any kernel is built for.
const MAX_BITS: u32 = 1 << 16;

fn mask(bits: &[u32]) -> Vec<u64> {
    let highest = bits.iter().max().map_or(0, |&bit| bit.min(MAX_BITS));
    let mut words = vec![0; highest as usize / 64 + 1];
    for bit in bits.iter().map(|&bit| bit.min(MAX_BITS)) {
        words[bit as usize / 64] |= 1 << (bit % 64);
    }
    words
}

pub fn add(plan: &mut Plan, process: &Process) {
    if let Some(scheduler) = process.scheduler {
        plan.step("set the scheduler", move |_| set_scheduler(scheduler));
    }
    if let Some(priority) = process.io_priority {
        const IOPRIO_WHO_PROCESS: usize = 1;
        plan.step("set the I/O priority", move |_| {
            let arguments = [IOPRIO_WHO_PROCESS, 0, priority as usize];
            // SAFETY: takes numbers.
            unsafe { raw::call(libc::SYS_ioprio_set, arguments) }.map(drop)
        });
    }
    if let Some(personality) = process.personality {
        plan.step("set the personality", move |_| {
            // SAFETY: takes a number.
            unsafe { raw::call(libc::SYS_personality, [personality as usize]) }.map(drop)
        });
    }
    if let Some(cpus) = process.cpu_affinity.as_deref().map(mask) {
        plan.step("set the CPU affinity", move |_| {
            let arguments = [0, size_of_val(&*cpus), address(&*cpus)];
            // SAFETY: reads the mask.
            unsafe { raw::call(libc::SYS_sched_setaffinity, arguments) }.map(drop)
        });
    }
    if let Some(policy) = &process.memory_policy {
        let mode = policy.mode as usize;
        let nodes = mask(&policy.nodes);
        plan.step("set the memory policy", move |_| {
            let arguments = [mode, address(&*nodes), nodes.len() * 64 + 1];
            // SAFETY: reads one bit fewer than it is told, which is the mask.
            unsafe { raw::call(libc::SYS_set_mempolicy, arguments) }.map(drop)
        });
    }
}

fn set_scheduler(scheduler: Scheduler) -> rustix::io::Result<()> {
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: scheduler.policy,
        sched_flags: scheduler.flags,
        sched_nice: scheduler.nice,
        sched_priority: scheduler.priority,
        sched_runtime: scheduler.runtime,
        sched_deadline: scheduler.deadline,
        sched_period: scheduler.period,
    };
    // SAFETY: reads the attributes.
    unsafe { raw::call(libc::SYS_sched_setattr, [0, address(&attributes)]) }.map(drop)
}
