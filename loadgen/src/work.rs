//! What the containers of a churn do, and the shell scripts of the jobs that work.
//!
//! Each script uses only builtins, so a job is one process. A job that writes first checks that it
//! sees nothing of an earlier one.

use std::{fmt, str::FromStr, time::Duration};

use crate::{case::Root, options};

/// What a job exits with if it finds the files of an earlier job.
const SAW_EARLIER_JOB: i32 = 122;
/// What a job exits with if a write fails.
pub const COULD_NOT_WRITE: i32 = 123;

const FILE_IN_TMP: &str = "tmp/made";
/// The files that [`Work::Creates`] makes, relative to the root.
pub const CREATED_FILES: [&str; 2] = [FILE_IN_TMP, "made"];
/// The image's file to which [`Work::Changes`] appends, relative to the root.
pub const CHANGED_FILE: &str = "etc/notes";
/// The only line of [`CHANGED_FILE`]. It is short because a shell reads one byte at a time.
pub const ORIGINAL_LINE: &str = "a";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work {
    True,
    /// Print to both streams, sleep this long, and exit with a code.
    Echo(Duration),
    /// Print a line.
    Prints,
    /// Make a file in `/tmp` and one in `/`, and print a line.
    Creates,
    /// Append to a file of the image, and print a line.
    Changes,
}

impl Work {
    pub fn prints_one_line(self) -> bool {
        matches!(self, Self::Prints | Self::Creates | Self::Changes)
    }

    pub fn is_echo(self) -> bool {
        matches!(self, Self::Echo(_))
    }

    /// A bundle is read-only, and the host's root is so outside `/tmp`.
    pub fn is_possible_in(self, root: Root) -> bool {
        match self {
            Self::Creates => root != Root::Bundle,
            Self::Changes => !matches!(root, Root::Bundle | Root::Host),
            Self::True | Self::Echo(_) | Self::Prints => true,
        }
    }
}

pub fn printing(line: &str) -> String {
    format!("echo {line}")
}

pub fn creating(line: &str, root: Root) -> String {
    match root {
        Root::Host => creating_files(line, &[FILE_IN_TMP]),
        _ => creating_files(line, &CREATED_FILES),
    }
}

/// `script`, after commands that make files as [`creating`] does. They print nothing, and a failure
/// to write does not end the job.
pub fn leaving_files(line: &str, root: Root, script: &str) -> String {
    let folders: &[&str] = if root == Root::Host {
        &["/tmp"]
    } else {
        &["/tmp", ""]
    };
    let leave = |folder| {
        format!(
            "[ -e {folder}/begun ] && exit {SAW_EARLIER_JOB}; echo {line} 2>&- >{folder}/begun; "
        )
    };
    folders.iter().map(leave).collect::<String>() + script
}

/// Reads a line from the file `input`, writes it to `/tmp`, and prints it.
pub fn copying(input: &str) -> String {
    let create = creating_files("$line", &[FILE_IN_TMP]);
    format!("read line <{input}; {create}")
}

fn creating_files(line: &str, files: &[&str]) -> String {
    let mut script = String::new();
    for file in files {
        script += &format!("[ -e /{file} ] && exit {SAW_EARLIER_JOB}; ");
        script += &format!("echo {line} >/{file} || exit {COULD_NOT_WRITE}; ");
    }
    script + &printing(line)
}

pub fn changing(line: &str) -> String {
    format!(
        "{{ read first; read second; }} </{CHANGED_FILE}; \
         [ \"$first$second\" = {ORIGINAL_LINE} ] || exit {SAW_EARLIER_JOB}; \
         echo {line} >>/{CHANGED_FILE} || exit {COULD_NOT_WRITE}; \
         echo {line}"
    )
}

impl FromStr for Work {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim() {
            "true" => Ok(Self::True),
            "echo" => Ok(Self::Echo(Duration::ZERO)),
            "prints" => Ok(Self::Prints),
            "creates" => Ok(Self::Creates),
            "changes" => Ok(Self::Changes),
            span => options::span(span)
                .map(Self::Echo)
                .map_err(|_| "give prints, creates, changes, true, echo or a duration such as 1s"),
        }
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::True => f.write_str("true"),
            Self::Echo(Duration::ZERO) => f.write_str("echo"),
            Self::Echo(pause) => write!(f, "{}s", pause.as_secs_f64()),
            Self::Prints => f.write_str("prints"),
            Self::Creates => f.write_str("creates"),
            Self::Changes => f.write_str("changes"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_is_printed_as_it_is_read() {
        for text in ["true", "echo", "2s", "prints", "creates", "changes"] {
            assert_eq!(text.parse::<Work>().unwrap().to_string(), text);
        }
        assert!("writes".parse::<Work>().is_err());
    }
}
