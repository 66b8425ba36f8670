//! Errors and warnings in the formats of runc, which containerd and Podman read back.

use std::{
    fmt::Display,
    fs::File,
    io::{self, Write},
    path::PathBuf,
    sync::OnceLock,
    time::SystemTime,
};

use clap::{Args, ValueEnum};
use serde_json::json;

use super::{Result, cannot};
use crate::spec::text::printable;

#[derive(Args)]
pub struct Settings {
    /// Also log details
    #[arg(long)]
    debug: bool,
    /// A file to append to, in place of stderr
    #[arg(long, value_name = "PATH")]
    log: Option<PathBuf>,
    #[arg(long, default_value = "text")]
    log_format: Format,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Default)]
struct Log {
    debug: bool,
    file: Option<File>,
    format: Format,
}

static LOG: OnceLock<Log> = OnceLock::new();

pub fn open(settings: &Settings) -> Result {
    let path = settings.log.as_ref().filter(|path| *path != "/dev/stderr");
    let open = |path| {
        let file = File::options().create(true).append(true).open(path);
        file.map_err(cannot(format!("open the log {path:?}")))
    };
    let file = path.map(open).transpose()?;
    LOG.get_or_init(|| Log {
        debug: settings.debug,
        file,
        format: settings.log_format,
    });
    Ok(())
}

fn log() -> &'static Log {
    LOG.get_or_init(Log::default)
}

fn write(level: &str, message: impl Display) {
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let message = message.to_string();
    let line = match log().format {
        Format::Text => format!("time={time:?} level={level} msg={message:?}\n"),
        Format::Json => format!(
            "{}\n",
            json!({"level": level, "msg": message, "time": time})
        ),
    };
    let _ = match log().file.as_ref() {
        Some(mut file) => file.write_all(line.as_bytes()),
        None => io::stderr().write_all(line.as_bytes()),
    };
}

/// Goes to stderr too if the log is a file.
pub fn error(message: impl Display) {
    write("error", &message);
    if log().file.is_some() {
        let _ = writeln!(io::stderr(), "{}", printable(&message.to_string()));
    }
}

pub fn warn(message: impl Display) {
    write("warning", message);
}

pub fn debug(message: impl Display) {
    if log().debug {
        write("debug", message);
    }
}
