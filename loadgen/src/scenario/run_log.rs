//! The run log: a shared file to which a command first appends its id, and which so tells how often
//! each ran. What the results imply is kept in a few bytes for each container, and compared with the
//! file at the end.

use std::io::{self, BufRead};

/// Where containers see the file.
const PATH: &str = "/volume/ran";
/// A kill can cut a write short where it crosses into a new page, which lines of this size never do.
const LINE_BYTES: usize = 32;

/// `script`, after a command that appends `id` to the run log.
pub fn entering(id: &str, script: &str) -> String {
    format!("echo '{id:0$}' >>{PATH}; {script}", LINE_BYTES - 1)
}

/// How often a container's result says that its command ran.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Runs {
    pub least: u8,
    pub most: u8,
}

impl Runs {
    pub const NEVER: Self = Self { least: 0, most: 0 };
    pub const AT_MOST_ONCE: Self = Self { least: 0, most: 1 };
    pub const ONCE: Self = Self { least: 1, most: 1 };

    /// How `seen` runs disagree with this, if they do.
    pub fn disagreement(self, seen: u8) -> Option<String> {
        let Self { least, most } = self;
        match seen {
            _ if (least..=most).contains(&seen) => None,
            0 => Some("it has a result, but never ran".into()),
            _ if most == 0 => Some("it ran, but its result says that it did not".into()),
            _ if least == most => Some(format!("it ran {seen} times instead of {most}")),
            _ => Some(format!("it ran {seen} times instead of {least} to {most}")),
        }
    }
}

/// What the file says.
#[derive(Default)]
pub struct Tally {
    /// By the number of a container's id.
    pub runs: Vec<u8>,
    /// Those that are torn, or have no id of this trial.
    pub bad_lines: Vec<String>,
}

impl Tally {
    pub fn read(log: impl BufRead, number_of: impl Fn(&str) -> Option<usize>) -> io::Result<Self> {
        let mut tally = Self::default();
        for line in log.lines() {
            let line = line?;
            match number_of(line.trim_end()).filter(|_| line.len() == LINE_BYTES - 1) {
                Some(number) => {
                    tally.runs.resize(tally.runs.len().max(number + 1), 0);
                    tally.runs[number] = tally.runs[number].saturating_add(1);
                }
                None => tally.bad_lines.push(line),
            }
        }
        Ok(tally)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_counted_by_id_and_a_torn_one_is_set_apart() {
        let line = |id: &str| format!("{id:0$}\n", LINE_BYTES - 1);
        let log = [
            line("2"),
            line("0"),
            "2 \n".into(),
            line("2"),
            line("other"),
        ]
        .concat();
        let tally = Tally::read(log.as_bytes(), |id| id.parse().ok()).unwrap();
        assert_eq!(tally.runs, [1, 0, 2]);
        assert_eq!(tally.bad_lines.len(), 2);
    }

    #[test]
    fn a_run_too_many_or_too_few_is_a_disagreement() {
        let restarted = Runs { least: 3, most: 4 };
        let agrees =
            |runs: Runs| [0, 1, 2, 3, 4, 5].map(|seen| u8::from(runs.disagreement(seen).is_none()));
        assert_eq!(agrees(Runs::NEVER), [1, 0, 0, 0, 0, 0]);
        assert_eq!(agrees(Runs::AT_MOST_ONCE), [1, 1, 0, 0, 0, 0]);
        assert_eq!(agrees(Runs::ONCE), [0, 1, 0, 0, 0, 0]);
        assert_eq!(agrees(restarted), [0, 0, 0, 1, 1, 0]);
    }
}
