//! Compiles a blueprint into the steps that a child runs.

use std::{
    borrow::Cow,
    ffi::{CString, OsStr},
    io,
    os::{
        fd::{OwnedFd, RawFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use rustix::pipe::{PipeFlags, pipe_with};

use super::{
    Gate, Keyring, Options, Placement, Shared,
    context::{Context, Report, Slot},
    descriptors::Table,
    id_maps::IdMaps,
    init::{
        self,
        contract::{REPORT_FD, RESUME_FD, STATUS_FD},
    },
    steps::{self, namespaces::Namespaces},
    threads::Inheritance,
};
use crate::spec::{
    Failure, Stage,
    blueprint::{Blueprint, Process},
};

type Run = dyn Fn(&mut Context) -> rustix::io::Result<()> + Send + Sync;

pub(super) struct Step {
    /// Completes "cannot ...".
    pub what: Cow<'static, str>,
    /// Follows that, in quotes.
    pub path: Option<PathBuf>,
    pub kind: Kind,
    pub run: Box<Run>,
}

impl Step {
    /// Completes "cannot ...".
    pub fn describe(&self) -> String {
        match &self.path {
            Some(path) => format!("{} {path:?}", self.what),
            None => self.what.to_string(),
        }
    }
}

/// Decides what remedy a step's failure names.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// It makes a process or namespaces.
    Create,
    /// It mounts procfs or sysfs.
    MountKernelFiles,
    Other,
}

/// What is needed of a plan for as long as the child is on its way.
#[derive(Default)]
pub(super) struct Script {
    pub steps: Vec<Step>,
    /// What each holds at the start.
    pub slots: Vec<RawFd>,
    /// Its name, for errors.
    pub command: String,
    pub id_maps: Option<IdMaps>,
    /// See [`Options::start_note`].
    pub start_note: Option<Slot>,
}

/// What the parent must let go of as soon as the child has its own copies.
#[derive(Default)]
pub(super) struct Start {
    /// `CLONE_NEW*` bits.
    pub namespaces: u64,
    pub gated: bool,
    /// The child's end raises no `SIGCHLD`, and only a wait with `__WALL` finds it.
    pub is_silent: bool,
    /// What the child may as well inherit.
    pub inheritance: Inheritance,
    /// It does inherit it.
    pub has_inherited: bool,
    pub placement: Placement,
    pub table: Table,
}

/// The parent's ends of the pipes to a child.
#[derive(Default)]
pub(super) struct Pipes {
    pub report: Option<OwnedFd>,
    pub resume: Option<OwnedFd>,
}

/// All that one child will do between its clone and its exec.
#[derive(Default)]
pub struct Plan {
    pub(super) script: Script,
    pub(super) start: Start,
    pub(super) pipes: Pipes,
    /// Which of descriptors 0, 1 and 2 are to be `/dev/null`.
    pub(super) null_streams: [bool; 3],
    /// See [`Options::relay`].
    pub(super) is_relayed: bool,
}

/// How a child comes to be the command.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Fast,
    Relayed,
    Gated,
}

impl Mode {
    fn of(process: &Process, options: &Options, namespaces: &Namespaces) -> Self {
        let waits = !options.gates.is_empty() || options.hold.is_some();
        // The relay passes on three streams, and neither a terminal nor a tie to the parent.
        let is_plain = options.preserved.is_empty()
            && options.init.is_none()
            && !options.die_with_parent
            && process.terminal.is_none();
        // A host may forbid programs in memory, and still run containers that have no init.
        if options.relay && namespaces.suit_a_relay() && is_plain && !waits && init::relay().is_ok()
        {
            Self::Relayed
        } else if namespaces.need_a_fork() || options.fork || waits {
            Self::Gated
        } else {
            Self::Fast
        }
    }
}

pub(super) type Compiled<T = ()> = Result<T, Failure>;

pub(super) fn text(text: impl AsRef<OsStr>) -> Compiled<CString> {
    let text = text.as_ref();
    CString::new(text.as_bytes())
        .map_err(|_| Failure::new(Stage::Starting, format!("{text:?} contains a NUL byte")))
}

pub(super) fn cannot<E: Into<io::Error>>(what: &str) -> impl FnOnce(E) -> Failure {
    move |error| super::starting::failure(what, Kind::Other, error.into())
}

impl Plan {
    pub fn compile(blueprint: &Blueprint, options: &Options) -> Compiled<Self> {
        let namespaces = Namespaces::of(blueprint, options);
        let process = &blueprint.process;
        let mut plan = Self::begin(options, Mode::of(process, options, &namespaces))?;
        let passed = steps::Passed::pass(&mut plan, blueprint, options, &namespaces)?;

        let inheritance = &mut plan.start.inheritance;
        inheritance.empty_keyring = options.keyring != Keyring::Callers;
        inheritance.filter =
            (process.seccomp.clone()).filter(|_| options.inherit_filter && !plan.start.gated);
        steps::process::prepare(&mut plan, process, options)?;
        let sysctls = steps::namespaces::enter(&mut plan, blueprint, &namespaces, &passed)?;
        plan.gate(options, Gate::Namespaces);
        steps::process::write_start_note(&mut plan, &passed);
        steps::root::make(&mut plan, blueprint, options, &namespaces, &passed, sysctls)?;
        steps::process::restrict(&mut plan, blueprint, options, &namespaces, &passed)?;
        steps::command::execute(&mut plan, process, options, &passed)?;
        Ok(plan)
    }

    /// A plan for a child that makes only the blueprint's base, in a mount namespace of its own,
    /// [exposes](Options::expose) that, and exits. Such a namespace serves as [`Options::base`].
    /// If the options have one already, the child gives that a new root, and keeps its `/dev`.
    pub fn base(blueprint: &Blueprint, options: &Options) -> Compiled<Self> {
        let namespaces = Namespaces::of(blueprint, options);
        let mut plan = Self::begin(options, Mode::Fast)?;
        let passed = steps::Passed::pass(&mut plan, blueprint, options, &namespaces)?;
        steps::process::clear_umask(&mut plan);
        match options.base {
            None => steps::root::make_base(&mut plan, blueprint, options, &passed)?,
            Some(_) => steps::root::replace_in_base(&mut plan, blueprint, options, &passed)?,
        }
        plan.step("exit", |_| super::raw::exit(0));
        Ok(plan)
    }

    /// A plan for a child that makes all of the blueprint's mounts, [exposes](Options::expose) them, and exits.
    pub fn mounts_only(blueprint: &Blueprint, options: &Options) -> Compiled<Self> {
        let namespaces = Namespaces::of(blueprint, options);
        let mut plan = Self::begin(options, Mode::of(&blueprint.process, options, &namespaces))?;
        let passed = steps::Passed::pass(&mut plan, blueprint, options, &namespaces)?;
        steps::process::clear_umask(&mut plan);
        let sysctls = steps::namespaces::enter(&mut plan, blueprint, &namespaces, &passed)?;
        steps::root::make(&mut plan, blueprint, options, &namespaces, &passed, sysctls)?;
        plan.step("exit", |_| super::raw::exit(0));
        Ok(plan)
    }

    /// Whether such a container can start from a [base](Self::base) that was made earlier.
    pub fn can_take_base(blueprint: &Blueprint, options: &Options) -> bool {
        steps::root::template_for(blueprint, options, &Namespaces::of(blueprint, options)).is_some()
    }

    /// A plan for a program of the host, which is isolated from nothing but descriptors and
    /// signals. `arguments` starts with its name. Without a slash, `program` is looked up in the
    /// `PATH` of `environment`.
    pub fn host_program(
        program: &OsStr,
        arguments: &[impl AsRef<OsStr>],
        environment: &[impl AsRef<OsStr>],
        options: &Options,
    ) -> Compiled<Self> {
        let mode = if options.fork {
            Mode::Gated
        } else {
            Mode::Fast
        };
        let mut plan = Self::begin(options, mode)?;
        if let Some(directory) = options.directory.as_ref().map(text).transpose()? {
            plan.step("enter a directory", move |_| {
                super::raw::allowing(rustix::io::Errno::NOENT, rustix::process::chdir(&directory))
            });
        }
        steps::process::detach(&mut plan);
        steps::process::open_null_streams(&mut plan);
        steps::process::tie_to_parent(&mut plan, options);
        steps::command::execute_directly(&mut plan, program, arguments, environment)?;
        Ok(plan)
    }

    fn begin(options: &Options, mode: Mode) -> Compiled<Self> {
        let mut plan = Self::default();
        (plan.start.gated, plan.is_relayed) = (mode == Mode::Gated, mode == Mode::Relayed);
        plan.start.placement = options.placement.clone();
        let table = &mut plan.start.table;
        for (stream, null) in options.stdio.iter().zip(&mut plan.null_streams) {
            *null = stream.is_none();
            table.push(stream.clone().map_or_else(steps::placeholder, Ok)?);
        }
        for fd in &options.preserved {
            table.push(fd.clone());
        }
        table.inherit_all_so_far();
        let pipe = || pipe_with(PipeFlags::CLOEXEC).map_err(cannot("create a pipe"));
        // Otherwise the child's memory is its parent's, and a failure is left there.
        if mode != Mode::Fast || options.init.is_some() || options.die_with_parent {
            let (reader, writer) = pipe()?;
            plan.pipes.report = Some(reader);
            table.push_report(writer);
        }
        if let Some(status) = &options.init {
            const { assert!(STATUS_FD == REPORT_FD + 1) };
            if table.push(status.clone()) != STATUS_FD as RawFd {
                let message = "cannot pass further descriptors through the init";
                return Err(Failure::new(Stage::Starting, message));
            }
            table.inherit_all_so_far();
        }
        if mode != Mode::Fast {
            let (reader, writer) = pipe()?;
            plan.pipes.resume = Some(writer);
            table.push_resume(reader);
        }
        if mode == Mode::Relayed {
            const { assert!(RESUME_FD == REPORT_FD + 1) };
            table.inherit_all_so_far();
        }
        Ok(plan)
    }

    /// Adds a step. `run` is called in the child, so it must not allocate, lock or panic.
    pub(super) fn step(
        &mut self,
        what: impl Into<Cow<'static, str>>,
        run: impl Fn(&mut Context) -> rustix::io::Result<()> + Send + Sync + 'static,
    ) {
        self.script.steps.push(Step {
            what: what.into(),
            path: None,
            kind: Kind::Other,
            run: Box::new(run),
        });
    }

    /// As [`step`](Self::step). The words for `path` are found only if it fails.
    pub(super) fn step_on(
        &mut self,
        what: &'static str,
        path: &Path,
        run: impl Fn(&mut Context) -> rustix::io::Result<()> + Send + Sync + 'static,
    ) {
        self.script.steps.push(Step {
            what: what.into(),
            path: Some(path.into()),
            kind: Kind::Other,
            run: Box::new(run),
        });
    }

    /// Says of what kind the step is that was added last.
    pub(super) fn mark(&mut self, kind: Kind) {
        if let Some(step) = self.script.steps.last_mut() {
            step.kind = kind;
        }
    }

    pub(super) fn slot(&mut self) -> Slot {
        self.script.slots.push(-1);
        Slot(self.script.slots.len() - 1)
    }

    /// The child has it until the exec.
    pub(super) fn pass(&mut self, fd: &Shared) -> Slot {
        let slot = self.slot();
        self.script.slots[slot.0] = self.start.table.push(fd.clone());
        slot
    }

    pub(super) fn gate(&mut self, options: &Options, gate: Gate) {
        if options.gates.contains(&gate) {
            self.step("wait for the launcher", move |context| {
                context.tell(Report::At(gate))?;
                context.await_parent()
            });
        }
    }
}
