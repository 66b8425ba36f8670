//! Compiles a blueprint into the steps that a child runs.

use std::{
    borrow::Cow,
    ffi::{CString, OsStr},
    io,
    os::{
        fd::{OwnedFd, RawFd},
        unix::ffi::OsStrExt,
    },
};

use rustix::pipe::{PipeFlags, pipe_with};

use super::{
    Gate, Options, Placement, Shared,
    context::{Context, Report, Slot},
    descriptors::Table,
    id_maps::IdMaps,
    init::contract::{NOTE_FD, REPORT_FD},
    steps::{self, namespaces::Namespaces},
};
use crate::spec::{Failure, Stage, blueprint::Blueprint};

type Run = dyn Fn(&mut Context) -> rustix::io::Result<()> + Send + Sync;

pub(super) struct Step {
    /// Completes "cannot ...".
    pub what: Cow<'static, str>,
    pub run: Box<Run>,
}

/// What is needed of a plan for as long as the child is on its way.
#[derive(Default)]
pub(super) struct Script {
    pub steps: Vec<Step>,
    pub slots: usize,
    /// Its name, for errors.
    pub command: String,
    pub id_maps: Option<IdMaps>,
}

/// What the parent must let go of as soon as the child has its own copies.
#[derive(Default)]
pub(super) struct Start {
    /// `CLONE_NEW*` bits.
    pub namespaces: u64,
    pub gated: bool,
    /// The bounding set that the child may as well inherit.
    pub bounding: Option<u64>,
    /// It does inherit it.
    pub is_bounded: bool,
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
}

pub(super) type Compiled<T = ()> = Result<T, Failure>;

pub(super) fn text(text: impl AsRef<OsStr>) -> Compiled<CString> {
    let text = text.as_ref();
    CString::new(text.as_bytes())
        .map_err(|_| Failure::new(Stage::Starting, format!("{text:?} contains a NUL byte")))
}

pub(super) fn cannot<E: Into<io::Error>>(what: &str) -> impl FnOnce(E) -> Failure {
    move |error| super::starting::failure(what, error.into())
}

impl Plan {
    pub fn compile(blueprint: &Blueprint, options: &Options) -> Compiled<Self> {
        let namespaces = Namespaces::of(blueprint, options);
        let gated = namespaces.need_a_fork() || options.fork || !options.gates.is_empty();
        let mut plan = Self::begin(options, gated || options.hold.is_some())?;
        let process = &blueprint.process;
        let passed = steps::Passed::pass(&mut plan, blueprint, options, &namespaces)?;

        steps::process::prepare(&mut plan, process)?;
        let sysctls = steps::namespaces::enter(&mut plan, blueprint, &namespaces, &passed)?;
        plan.gate(options, Gate::Namespaces);
        steps::root::make(&mut plan, blueprint, options, &namespaces, &passed, sysctls)?;
        steps::process::restrict(&mut plan, process, options, &namespaces, &passed)?;
        steps::command::execute(&mut plan, process, options, &passed)?;
        Ok(plan)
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
        let mut plan = Self::begin(options, options.fork)?;
        steps::process::detach(&mut plan);
        steps::process::open_null_streams(&mut plan);
        steps::process::tie_to_parent(&mut plan, options);
        steps::command::execute_directly(&mut plan, program, arguments, environment)?;
        Ok(plan)
    }

    fn begin(options: &Options, gated: bool) -> Compiled<Self> {
        let mut plan = Self::default();
        plan.start.gated = gated;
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
        if gated || options.init.is_some() || options.die_with_parent {
            let (reader, writer) = pipe()?;
            plan.pipes.report = Some(reader);
            table.push_report(writer);
        }
        if let Some(note) = &options.init {
            const { assert!(NOTE_FD == REPORT_FD + 1) };
            if table.push(note.clone()) != NOTE_FD as RawFd {
                let message = "cannot pass further descriptors through the init";
                return Err(Failure::new(Stage::Starting, message));
            }
            table.inherit_all_so_far();
        }
        if gated {
            let (reader, writer) = pipe()?;
            plan.pipes.resume = Some(writer);
            table.push_resume(reader);
        }
        Ok(plan)
    }

    /// Adds a step. `run` is called in the child, so it must not allocate, lock or panic.
    pub(super) fn step(
        &mut self,
        what: impl Into<Cow<'static, str>>,
        run: impl Fn(&mut Context) -> rustix::io::Result<()> + Send + Sync + 'static,
    ) {
        let (what, run) = (what.into(), Box::new(run));
        self.script.steps.push(Step { what, run });
    }

    pub(super) fn slot(&mut self) -> Slot {
        self.script.slots += 1;
        Slot(self.script.slots - 1)
    }

    /// Returns the number that the child has it under, until the exec.
    pub(super) fn pass(&mut self, fd: &Shared) -> RawFd {
        self.start.table.push(fd.clone())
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
