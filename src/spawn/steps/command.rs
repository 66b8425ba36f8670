//! The end of a plan: the exec of the command, or of the init that then runs it.

use std::{
    ffi::{CString, OsStr},
    fmt::Write,
    io::IoSlice,
    os::{fd::AsRawFd, unix::ffi::OsStrExt},
    path::Path,
};

use rustix::{
    fs::{Access, AtFlags, CWD, FileType, accessat, stat},
    io::{Errno, Result},
};

use super::{Passed, process};
use crate::{
    spawn::{
        Gate, Options, Plan,
        context::{Report, Slot, await_byte},
        init::contract::{EXEC_STEP, RELAY, search},
        plan::{Compiled, text},
        raw::{self, address},
    },
    spec::{blueprint::Process, capability},
};

const DEFAULT_PATH: &[u8] = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A list as `execve` takes it.
struct Strings {
    _strings: Vec<CString>,
    addresses: Vec<usize>,
}

impl Strings {
    fn new(strings: impl IntoIterator<Item = Compiled<CString>>) -> Compiled<Self> {
        let strings = strings.into_iter().collect::<Compiled<Vec<_>>>()?;
        let addresses = strings.iter().map(|string| string.as_ptr() as usize);
        Ok(Self {
            addresses: addresses.chain([0]).collect(),
            _strings: strings,
        })
    }

    fn address(&self) -> usize {
        self.addresses.as_ptr() as usize
    }
}

/// The paths that `program` may have.
fn candidates(program: &OsStr, environment: &[impl AsRef<OsStr>]) -> Compiled<Vec<CString>> {
    match program.as_bytes() {
        [] => return Ok(Vec::new()),
        name if name.contains(&b'/') => return Ok(vec![text(program)?]),
        _ => {}
    }
    let mut variables = environment.iter().map(|entry| entry.as_ref().as_bytes());
    let path = variables.find_map(|entry| entry.strip_prefix(b"PATH="));
    let directories = path.unwrap_or(DEFAULT_PATH).split(|&byte| byte == b':');
    let join = |directory| text(Path::new(OsStr::from_bytes(directory)).join(program));
    directories.map(join).collect()
}

fn errno_of<T>(result: Result<T>) -> usize {
    result
        .err()
        .map_or(0, |errno| errno.raw_os_error() as usize)
}

pub fn execute(plan: &mut Plan, process: &Process, options: &Options, passed: &Passed) -> Compiled {
    let program = OsStr::new(process.args.first().map_or("", String::as_str));
    let program = options.program.as_deref().map_or(program, Path::as_os_str);
    // Its listener must reach the parent while that is still there.
    let filter_early = passed.listener_socket.is_some();
    if process.no_new_privileges && filter_early {
        process::filter(plan, process, passed);
    }
    plan.gate(options, Gate::Ready);
    if let Some(pipe) = passed.hold {
        hold(plan, candidates(program, &process.env)?, pipe);
    }
    // The init wants every signal blocked, as they are until now.
    if passed.init.is_none() {
        unblock_signals(plan);
    }
    // A job that may trace its init could make the denied calls through that.
    let may_trace = process.capabilities.bounding & capability::known(&["SYS_PTRACE"]) != 0;
    let filter_late = process.no_new_privileges && !filter_early;
    let by_init = filter_late && passed.init.is_some() && options.spare_the_init && !may_trace;
    if filter_late && !by_init {
        process::filter(plan, process, passed);
    }
    match passed.init {
        Some(init) => execute_init(plan, program, process, init, by_init),
        None => execute_last(plan, program, &process.args, &process.env, passed.hold),
    }
}

pub fn execute_directly(
    plan: &mut Plan,
    program: &OsStr,
    arguments: &[impl AsRef<OsStr>],
    environment: &[impl AsRef<OsStr>],
) -> Compiled {
    unblock_signals(plan);
    execute_last(plan, program, arguments, environment, None)
}

fn unblock_signals(plan: &mut Plan) {
    plan.step("unblock signals", |_| raw::set_signal_mask(0).map(drop));
}

/// After a `hold` the parent is gone, so a failure is told on stderr, and by a byte in that pipe.
fn execute_last(
    plan: &mut Plan,
    program: &OsStr,
    arguments: &[impl AsRef<OsStr>],
    environment: &[impl AsRef<OsStr>],
    hold: Option<Slot>,
) -> Compiled {
    let paths = candidates(program, environment)?;
    let arguments = Strings::new(arguments.iter().map(text))?;
    let environment = Strings::new(environment.iter().map(text))?;
    plan.script.command = program.to_string_lossy().into();
    let complaint = hold.map(|pipe| (pipe, format!("exec {}: ", plan.script.command)));
    plan.step("execute the command", move |context| {
        let errno = search(paths.iter(), |path| {
            let call = [address(&**path), arguments.address(), environment.address()];
            // SAFETY: reads a string and two lists of strings.
            errno_of(unsafe { raw::call(libc::SYS_execve, call) })
        });
        if let Some((pipe, complaint)) = &complaint {
            let _ = rustix::io::write(context.get(*pipe), &[0]);
            let line =
                [complaint, reason(errno as i32), "\n"].map(|part| IoSlice::new(part.as_bytes()));
            let _ = rustix::io::writev(rustix::stdio::stderr(), &line);
        }
        Err(Errno::from_raw_os_error(errno as i32))
    });
    Ok(())
}

fn reason(errno: i32) -> &'static str {
    match errno {
        libc::ENOENT => "no such file or directory",
        libc::ENOEXEC => "exec format error",
        libc::EACCES => "permission denied",
        libc::EPERM => "operation not permitted",
        libc::E2BIG => "argument list too long",
        libc::EAGAIN => "resource temporarily unavailable",
        libc::ENOMEM => "cannot allocate memory",
        _ => "the kernel refused it",
    }
}

fn execute_init(
    plan: &mut Plan,
    program: &OsStr,
    process: &Process,
    init: Slot,
    loads_filter: bool,
) -> Compiled {
    let mut numbers = String::new();
    if let Some(filter) = process.seccomp.as_ref().filter(|_| loads_filter) {
        for word in [filter.flags.into()].iter().chain(&filter.instructions) {
            let _ = write!(numbers, "{word:08} ");
        }
    }
    let mut rlimits = String::new();
    for limit in process::limits_to_set(process) {
        let _ = write!(rlimits, "{} {} {} ", limit.resource, limit.soft, limit.hard);
    }
    let paths = candidates(program, &process.env)?.into_iter().map(Ok);
    let settings = [text(rlimits), text(numbers)]
        .into_iter()
        .chain(paths)
        .chain([text("")]);
    let environment = Strings::new(settings.chain(process.env.iter().map(text)))?;
    let name = [text(if plan.is_relayed {
        RELAY
    } else {
        "sortie-init"
    })]
    .into_iter();
    let arguments = Strings::new(name.chain(process.args.iter().map(text)))?;
    plan.script.command = program.to_string_lossy().into();
    plan.step("execute the init", move |context| {
        let init = context.get(init).as_raw_fd();
        let arguments = arguments.address();
        let environment = environment.address();
        let flags = libc::AT_EMPTY_PATH as usize;
        let call = [init as usize, address(c""), arguments, environment, flags];
        // SAFETY: reads a string and two lists of strings.
        unsafe { raw::call(libc::SYS_execveat, call) }.map(drop)
    });
    Ok(())
}

/// Nobody may be there to hear of a failed exec, so the command is looked for first.
fn hold(plan: &mut Plan, paths: Vec<CString>, pipe: Slot) {
    plan.step("wait for the start", move |context| {
        let errno = search(paths.iter(), |path| {
            errno_of(
                match FileType::from_raw_mode(stat(path).map_or(0, |file| file.st_mode)) {
                    FileType::Directory => Err(Errno::ACCESS),
                    _ => accessat(CWD, path, Access::EXEC_OK, AtFlags::empty()),
                },
            )
        });
        if errno != 0 {
            let step = EXEC_STEP;
            let errno = errno as i32;
            context.tell(Report::Failed { step, errno })?;
            raw::exit(127);
        }
        context.tell(Report::At(Gate::Held))?;
        await_byte(context.get(pipe))
    });
}
