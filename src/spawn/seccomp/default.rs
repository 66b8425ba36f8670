//! The default profile: an allow-list that runs what Docker's runs. Among what it never allows are
//! io_uring, the keyrings, userfaultfd, kexec, swap and the calls that Linux has retired.

use super::architectures;
use crate::spec::bundle::{
    Profile,
    profile::{Argument, Rule, Selector},
};

const FILES: &str = "
    access cachestat chdir chmod chown close close_range copy_file_range creat dup dup2 dup3
    faccessat faccessat2 fadvise64 fallocate fanotify_mark fchdir fchmod fchmodat fchmodat2 fchown
    fchownat fcntl fdatasync flock fstat fstatfs fsync ftruncate futimesat getcwd getdents
    getdents64 inotify_add_watch inotify_init inotify_init1 inotify_rm_watch ioctl lchown link
    linkat listmount lseek lstat mkdir mkdirat mknod mknodat name_to_handle_at newfstatat open
    openat openat2 pipe pipe2 pread64 preadv preadv2 pwrite64 pwritev pwritev2 read readahead
    readlink readlinkat readv rename renameat renameat2 rmdir sendfile splice stat statfs statmount
    statx symlink symlinkat sync sync_file_range syncfs tee truncate umask unlink unlinkat utime
    utimensat utimes vmsplice write writev
    fgetxattr flistxattr fremovexattr fsetxattr getxattr getxattrat lgetxattr listxattr listxattrat
    llistxattr lremovexattr lsetxattr removexattr removexattrat setxattr setxattrat";
const MEMORY: &str = "
    brk madvise map_shadow_stack membarrier memfd_create memfd_secret mincore mlock mlock2 mlockall
    mmap mprotect mremap mseal msync munlock munlockall munmap pkey_alloc pkey_free pkey_mprotect
    process_mrelease process_vm_readv process_vm_writev remap_file_pages";
const PROCESSES: &str = "
    arch_prctl execve execveat exit exit_group fork get_robust_list get_thread_area getcpu getpgid
    getpgrp getpid getppid getpriority getrandom getrlimit getrusage getsid gettid ioprio_get
    ioprio_set modify_ldt pidfd_open prctl prlimit64 ptrace restart_syscall rseq
    sched_get_priority_max sched_get_priority_min sched_getaffinity sched_getattr sched_getparam
    sched_getscheduler sched_rr_get_interval sched_setaffinity sched_setattr sched_setparam
    sched_setscheduler sched_yield set_robust_list set_thread_area set_tid_address setpgid
    setpriority setrlimit setsid sysinfo times uname uprobe uretprobe vfork wait4 waitid";
const CREDENTIALS: &str = "
    capget capset getegid geteuid getgid getgroups getresgid getresuid getuid landlock_add_rule
    landlock_create_ruleset landlock_restrict_self seccomp setfsgid setfsuid setgid setgroups
    setregid setresgid setresuid setreuid setuid";
const SIGNALS: &str = "
    kill pause pidfd_send_signal rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo
    rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sigaltstack signalfd signalfd4
    tgkill tkill";
const TIME: &str = "
    adjtimex alarm clock_adjtime clock_getres clock_gettime clock_nanosleep getitimer gettimeofday
    nanosleep setitimer time timer_create timer_delete timer_getoverrun timer_gettime timer_settime
    timerfd_create timerfd_gettime timerfd_settime";
const WAITING: &str = "
    epoll_create epoll_create1 epoll_ctl epoll_ctl_old epoll_pwait epoll_pwait2 epoll_wait
    epoll_wait_old eventfd eventfd2 futex futex_requeue futex_wait futex_waitv futex_wake io_cancel
    io_destroy io_getevents io_pgetevents io_setup io_submit poll ppoll pselect6 select";
const MESSAGES: &str = "
    accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg recvmsg
    sendmmsg sendmsg sendto setsockopt shutdown socketpair
    mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedsend mq_unlink msgctl msgget msgrcv
    msgsnd semctl semget semop semtimedop shmat shmctl shmdt shmget";
const ONLY_32_BIT: &str = "
    _llseek _newselect chown32 clock_adjtime64 clock_getres_time64 clock_gettime64
    clock_nanosleep_time64 fadvise64_64 fchown32 fcntl64 fstat64 fstatat64 fstatfs64 ftruncate64
    futex_time64 getegid32 geteuid32 getgid32 getgroups32 getresgid32 getresuid32 getuid32
    io_pgetevents_time64 ipc lchown32 lstat64 mmap2 mq_timedreceive_time64 mq_timedsend_time64
    ppoll_time64 pselect6_time64 recvmmsg_time64 rt_sigtimedwait_time64
    sched_rr_get_interval_time64 semtimedop_time64 sendfile64 setfsgid32 setfsuid32 setgid32
    setgroups32 setregid32 setresgid32 setresuid32 setreuid32 setuid32 sigprocmask sigreturn
    stat64 statfs64 timer_gettime64 timer_settime64 timerfd_gettime64 timerfd_settime64
    truncate64 ugetrlimit utimensat_time64 waitpid";
const ONLY_ARM: &str = "
    arm_fadvise64_64 arm_sync_file_range breakpoint cacheflush recv send set_tls";

/// What a capability is of no use without.
const BY_CAPABILITY: [(&str, &str); 14] = [
    ("BPF", "bpf"),
    ("DAC_READ_SEARCH", "open_by_handle_at"),
    ("PERFMON", "perf_event_open"),
    ("SYSLOG", "syslog"),
    (
        "SYS_ADMIN",
        "bpf clone clone3 fanotify_init fsconfig fsmount fsopen fspick lookup_dcookie
         lsm_get_self_attr lsm_list_modules lsm_set_self_attr mount mount_setattr move_mount
         open_tree perf_event_open quotactl quotactl_fd setdomainname sethostname setns syslog
         umount umount2 unshare",
    ),
    ("SYS_BOOT", "reboot"),
    ("SYS_CHROOT", "chroot"),
    ("SYS_MODULE", "delete_module finit_module init_module"),
    (
        "SYS_NICE",
        "get_mempolicy mbind set_mempolicy set_mempolicy_home_node",
    ),
    ("SYS_PACCT", "acct"),
    ("SYS_PTRACE", "kcmp pidfd_getfd process_madvise"),
    ("SYS_RAWIO", "ioperm iopl"),
    (
        "SYS_TIME",
        "clock_settime clock_settime64 settimeofday stime",
    ),
    ("SYS_TTY_CONFIG", "vhangup"),
];

const NEW_NAMESPACES: i32 = libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWUTS;
/// `PER_LINUX32` and `UNAME26`.
const PERSONALITY_BITS: u64 = 8 | 0x2_0000;
const PERSONALITY_QUERY: u64 = 0xffff_ffff;
/// The form of `socketcall` that makes a socket. Its family is behind a pointer, out of a filter's
/// sight, so a 32-bit program has to call `socket` itself.
const SYS_SOCKET: u64 = 1;
/// `AF_ALG` opens the kernel's crypto code to any user, and a vsock reaches the hypervisor from any
/// network namespace. In ascending order.
const REFUSED_FAMILIES: [i32; 2] = [libc::AF_ALG, libc::AF_VSOCK];
/// `AF_MCTP`. An open-ended test would pass any family with junk in the bits that the kernel drops.
const LAST_FAMILY: i32 = 45;

fn allow(names: &str) -> Rule {
    Rule {
        names: names.split_whitespace().map(String::from).collect(),
        action: "SCMP_ACT_ALLOW".into(),
        ..Rule::default()
    }
}

/// Allows a call if its first argument passes.
fn allow_if(name: &str, operator: &str, value: u64) -> Rule {
    let condition = Argument {
        op: operator.into(),
        value,
        ..Argument::default()
    };
    Rule {
        args: vec![condition],
        ..allow(name)
    }
}

pub fn profile() -> Profile {
    let plain = [
        FILES,
        MEMORY,
        PROCESSES,
        CREDENTIALS,
        SIGNALS,
        TIME,
        WAITING,
        MESSAGES,
        ONLY_32_BIT,
        ONLY_ARM,
    ];
    // First, so that it stands for the case that each socket call would add.
    let mut rules = vec![allow_if("socketcall", "SCMP_CMP_GT", SYS_SOCKET)];
    rules.extend(plain.map(allow));
    rules.extend(BY_CAPABILITY.map(|(capability, names)| Rule {
        includes: Selector {
            caps: vec![capability.into()],
            ..Selector::default()
        },
        ..allow(names)
    }));
    rules.push(allow_if(
        "personality",
        "SCMP_CMP_MASKED_EQ",
        !PERSONALITY_BITS,
    ));
    rules.push(allow_if("personality", "SCMP_CMP_EQ", PERSONALITY_QUERY));
    let first_refused = REFUSED_FAMILIES[0];
    rules.push(allow_if("socket", "SCMP_CMP_LT", first_refused as u64));
    let later_families =
        (first_refused..=LAST_FAMILY).filter(|family| !REFUSED_FAMILIES.contains(family));
    rules.extend(later_families.map(|family| allow_if("socket", "SCMP_CMP_EQ", family as u64)));
    rules.push(allow_if(
        "clone",
        "SCMP_CMP_MASKED_EQ",
        NEW_NAMESPACES as u64,
    ));
    // Its flags are out of a filter's sight. On ENOSYS the C library falls back to clone.
    rules.push(Rule {
        action: "SCMP_ACT_ERRNO".into(),
        errno_ret: Some(libc::ENOSYS as u16),
        ..allow("clone3")
    });
    Profile {
        default_action: "SCMP_ACT_ERRNO".into(),
        architectures: architectures().into_iter().map(String::from).collect(),
        syscalls: rules,
        ..Profile::default()
    }
}
