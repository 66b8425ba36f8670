//! Shows the steps of a build on stderr, as `docker build --progress plain` does.

use std::{
    collections::{HashMap, VecDeque},
    io::{self, Write},
    time::Instant,
};

use crate::build::{Event, StepName};

/// Of a failed step, when nothing else is shown.
const LAST_LINES: usize = 20;
/// A longer line is shown in parts.
const MAX_LINE_BYTES: usize = 64 << 10;

pub struct Progress {
    is_quiet: bool,
    steps: HashMap<u32, Step>,
}

struct Step {
    name: StepName,
    began: Instant,
    /// A line that has no end yet.
    partial: String,
    last_lines: VecDeque<String>,
}

fn say(text: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

impl Step {
    /// Takes the lines that are whole, and at the `end` the rest too.
    fn lines(&mut self, end: bool) -> Vec<String> {
        let whole = match end || self.partial.len() > MAX_LINE_BYTES {
            true => self.partial.len(),
            false => self.partial.rfind('\n').map_or(0, |last| last + 1),
        };
        let text = String::from_iter(self.partial.drain(..whole));
        text.lines().map(Into::into).collect()
    }
}

impl Progress {
    pub fn new(is_quiet: bool) -> Self {
        Self {
            is_quiet,
            steps: HashMap::new(),
        }
    }

    pub fn show(&mut self, event: Event) {
        match event {
            Event::Started { step, name } => {
                self.tell(step, &name);
                let (partial, last_lines) = Default::default();
                self.steps.insert(
                    step,
                    Step {
                        name,
                        began: Instant::now(),
                        partial,
                        last_lines,
                    },
                );
            }
            Event::Output { step, text } => self.output(step, &text, false),
            Event::Finished { step, is_cached } => {
                self.output(step, "", true);
                match self.steps.remove(&step) {
                    Some(_) if is_cached => self.tell(step, "CACHED"),
                    Some(done) => self.tell(
                        step,
                        format_args!("DONE {:.1}s", done.began.elapsed().as_secs_f64()),
                    ),
                    None => {}
                }
            }
            Event::Failed { step, .. } => {
                self.output(step, "", true);
                self.tell(step, "ERROR");
                if let Some(failed) = self.steps.remove(&step).filter(|_| self.is_quiet) {
                    say(failed.name);
                    failed.last_lines.iter().for_each(say);
                }
            }
        }
    }

    fn tell(&self, step: u32, text: impl std::fmt::Display) {
        if !self.is_quiet {
            say(format_args!("#{step} {text}"));
        }
    }

    fn output(&mut self, number: u32, text: &str, end: bool) {
        let Some(step) = self.steps.get_mut(&number) else {
            return;
        };
        step.partial += text;
        for line in step.lines(end) {
            if !self.is_quiet {
                say(format_args!(
                    "#{number} {:.3} {line}",
                    step.began.elapsed().as_secs_f64()
                ));
            } else if step.last_lines.len() == LAST_LINES {
                step.last_lines.pop_front();
            }
            step.last_lines.extend(self.is_quiet.then_some(line));
        }
    }
}
