//! `sortie batch`: a container for each line of its input, in memory that does not grow with it.

mod earlier;
mod engines;
mod halt;
mod input;
mod pins;

mod report;
mod running;
mod template;
mod unnamed;
mod writer;

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use clap::Args;
use tokio::sync::{mpsc, oneshot};

use super::{Error, Global, Result, error::warn, flags::SpecFlags, signals::Signals, sweep};
use crate::{
    batch::Job,
    cgroup,
    engine::{self, Setup, protocol::Command},
    journal::{EngineName, Role},
    ring,
    spec::Span,
    sys,
};
use engines::{Engines, Event};
use halt::Halt;
use input::Input;
use pins::Pins;

use report::Report;
use running::Running;
use template::Template;

const MAX_JOBS: i64 = 100_000;
const KILL_ALL: Command = Command::Shutdown {
    grace: Some(Span(Duration::ZERO)),
};

const COMMAND_HELP: &str = "Run this for each line, which replaces {} here and in the flags, or else is \
    added at the end. {.} is the line without its extension, {/} without its directory, {/.} \
    without both, {//} its directory and {#} its number";

#[derive(Args)]
#[command(
    after_help = r#"Each line is a spec, such as {"id": "a", "command": ["sleep", "1"], "limits": {"memory": "64m"}}.
With a command after --, each line is plain text instead, and takes the place of {} as one argument.
The flags of `run` are defaults for every line.
A status is printed as each finishes. Ctrl-C stops what runs, and a second one kills it. The exit
code is 0 if every container exited 0 or ended with its pod, 1 if not, and 125 if a line was invalid
or sortie failed.

Examples:
  sortie batch -j 100 jobs.jsonl > results.jsonl
  sortie batch --resume --retry jobs.jsonl
  make-jobs | sortie batch --pin-cpus -
  ls tests/* | sortie batch -k --output --image py -m 256m --fetch {} -- python3 {/}"#,
    mut_arg("command", |flag| flag.trailing_var_arg(false).last(true).help(COMMAND_HELP)),
    mut_arg("id", |flag| flag.hide(true)),
    mut_arg("hostname", |flag| flag.short(None)),
    mut_arg("help", |flag| flag.short('h'))
)]
pub struct Batch {
    #[command(flatten)]
    options: Options,
    #[command(flatten, next_help_heading = "Defaults")]
    defaults: SpecFlags,
}

#[derive(Args)]
struct Options {
    /// JSON Lines of specs, or plain lines for a command [default: -, which is stdin]
    file: Option<PathBuf>,
    /// How many run at once [default: the number of processors]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_JOBS))]
    jobs: Option<u32>,
    #[command(flatten)]
    policy: earlier::Policy,
    /// After a failure start no more jobs (soon), or also stop those that run (now); now,fail=3
    /// waits for the third
    #[arg(long, value_name = "WHEN", num_args = 0..=1, default_missing_value = "soon")]
    halt: Option<String>,
    #[command(flatten)]
    format: writer::Format,
    /// Give each job a processor of its own
    #[arg(long)]
    pin_cpus: bool,
    /// Show no progress bar
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    settings: engine::Settings,
}

impl Batch {
    pub fn run(self, global: &Global) -> Result<ExitCode> {
        let typed = self.defaults.env().typed_names();
        self.options
            .run(Template::new(self.defaults.assemble()?, &typed)?, global)
    }
}

impl Options {
    /// `--halt` needs no value, so the word after it may be the file.
    fn take_halt(&mut self) -> Result<Option<Halt>> {
        let is_file = |word: &mut String| {
            word.parse::<Halt>().is_err() && (word == "-" || Path::new(word).exists())
        };
        if self.file.is_none()
            && let Some(file) = self.halt.take_if(is_file)
        {
            (self.file, self.halt) = (Some(file.into()), Some("soon".into()));
        }
        let halt = self.halt.take().map(|word| word.parse::<Halt>());
        Ok(halt.transpose().map_err(|error| error.to_string())?)
    }

    fn run(mut self, template: Template, global: &Global) -> Result<ExitCode> {
        let halt = self.take_halt()?;
        if self.file.is_none() && io::stdin().is_terminal() {
            return Err("give a file of lines, or pipe them in (see --help)".into());
        }
        let input = Input::open(self.file.as_deref().unwrap_or(Path::new("-")), template)?;
        ring::block_on(async {
            let directory = global.directory()?;
            let cgroups = cgroup::Parent::discover(self.settings.cgroup_parent.as_deref()).await?;
            sweep(&directory).await;
            let setup = Setup {
                directory,
                name: EngineName::generate(Role::Foreground),
                settings: self.settings.clone(),
                cgroups: cgroups.clone(),
            };
            let code = self.work(input, halt, setup).await;
            cgroups.leave().await;
            code
        })?
    }

    async fn work(&self, input: Input, halt: Option<Halt>, setup: Setup) -> Result<ExitCode> {
        let cores = sys::processors();
        let jobs = self.jobs.map_or(cores, |jobs| jobs as usize);
        let pins = self.pin_cpus.then(Pins::of_this_process).transpose()?;
        if let Some(most) = pins.as_ref().map(Pins::count).filter(|most| jobs > *most) {
            return Err(format!("--pin-cpus has {most} processors: give -j {most} or less").into());
        }
        let signals = Signals::catch(&[libc::SIGHUP, libc::SIGINT, libc::SIGTERM])?;
        let (report, writer) = Report::start(self.quiet, self.format, setup.directory.path())?;
        let (engines, events) = Engines::new(setup, cores);
        let course = Course {
            jobs: Some(input.jobs(report.bar.clone())),

            running: Running::new(engines, report, self.policy, pins, jobs),
            events,
            signals,
            writer: Some(writer),
            halt,
            interrupted: false,
            error: None,
        };
        course.follow().await
    }
}

/// All that can happen next in a batch.
struct Course {
    /// None once no more are taken.
    jobs: Option<mpsc::Receiver<Result<Job>>>,

    running: Running,
    events: mpsc::UnboundedReceiver<Event>,
    signals: Signals,
    writer: Option<oneshot::Receiver<Result>>,
    /// None once it has had its effect.
    halt: Option<Halt>,
    interrupted: bool,
    error: Option<Error>,
}

impl Course {
    async fn follow(mut self) -> Result<ExitCode> {
        while !self.running.is_done() {
            self.step().await;
        }
        // A retiring engine would wait for a cleanup that is overdue.
        self.running.stop(&KILL_ALL);
        while !self.running.engines.is_empty() {
            self.step().await;
        }
        let code = self.running.report.finish(self.interrupted);
        if let Some(writer) = self.writer {
            tokio::select! {
                written = writer => written.map_err(|error| error.to_string())??,
                _ = self.signals.next() => return Err("interrupted with statuses unwritten".into()),
            }
        }
        if self.interrupted {
            warn(format_args!(
                "interrupted; {}",
                self.running.policy.advice()
            ));
        }
        self.error.map_or(Ok(code), Err)
    }

    /// Whatever fails ends the admission, and what runs already is still seen through.
    async fn step(&mut self) {
        let has_room = self.running.schedule.has_room();
        let done = tokio::select! {
            biased;
            _ = self.signals.next() => {
                let again = std::mem::replace(&mut self.interrupted, true);
                self.stop(&if again { KILL_ALL } else { Command::Shutdown { grace: None } });
                Ok(())
            }
            Some(Ok(written)) = async { Some(self.writer.as_mut()?.await) } => {
                self.writer = None;
                self.stop(&KILL_ALL);
                written
            }
            Some(event) = self.events.recv() => self.running.handle(event).await,
            Some((job, slot)) = self.running.schedule.next() => self.running.admit(job, slot).await,
            Some(job) = async { Some(self.jobs.as_mut()?.recv().await) }, if has_room => self.take(job),
        };
        if let Err(error) = done {
            self.error.get_or_insert(error);
            self.drop_input();
        }
        self.halt_if_due();
        if self.jobs.is_none() && !self.running.schedule.has_waiting() {
            self.running.close();
        }
    }

    fn halt_if_due(&mut self) {
        let failures = self.running.report.failures();
        let Some(halt) = self.halt.take_if(|halt| failures >= halt.failures.get()) else {
            return;
        };
        self.running
            .report
            .warn(&format!("halting, since {failures} failed"));
        match halt.at_once {
            true => self.stop(&Command::Shutdown { grace: None }),
            false => {
                self.drop_input();
                self.running.abandon_teams();
            }
        }
    }

    fn take(&mut self, job: Option<Result<Job>>) -> Result {
        match job.transpose()? {
            Some(job) => {
                self.running.report.expect(job.line);
                self.running.schedule.push(job);
            }
            None => self.jobs = None,
        }
        Ok(())
    }

    fn drop_input(&mut self) {
        self.jobs = None;
        self.running.schedule.drop_waiting();
    }

    fn stop(&mut self, command: &Command) {
        self.drop_input();
        self.running.stop(command);
    }
}
