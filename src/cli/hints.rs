//! What to tell somebody who typed what Docker takes, or made a slip.

use std::path::PathBuf;

use clap::{
    ArgMatches,
    error::{ContextKind, ContextValue, ErrorKind},
};

use super::{Global, error::warn};
use crate::{
    image::{Settings, Store},
    spec::spelling,
};

/// Docker's commands and flags that sortie has under another name, or that resemble one of sortie's
/// with another meaning.
const FROM_DOCKER: [(&[&str], &str); 11] = [
    (
        &["save", "tag"],
        "use sortie image save, or sortie image tag",
    ),
    (&["import", "load"], "use sortie image import"),
    (&["info"], "use sortie doctor"),
    (&["top"], "use sortie stats, or sortie exec ID ps"),
    (&["version"], "use sortie --version"),
    (&["--cpu-period", "--cpu-quota"], "use --cpus"),
    (&["--filter"], "use --state, --outcome or --label"),
    (&["--format"], "use --json"),
    (&["--log-driver", "--log-opt"], "use --log-size"),
    (
        &["--memory-swap"],
        "--memory covers memory and swap, and --swap adds swap",
    ),
    (&["-P", "--publish-all"], "give -p PORT for each"),
];

/// Clap suggests any name that is somewhat alike, which is passed on only for a slip.
pub fn for_mistake(error: &clap::Error) -> Option<String> {
    let (given, suggested) = match error.kind() {
        ErrorKind::UnknownArgument => (ContextKind::InvalidArg, ContextKind::SuggestedArg),
        ErrorKind::InvalidSubcommand => (
            ContextKind::InvalidSubcommand,
            ContextKind::SuggestedSubcommand,
        ),
        ErrorKind::InvalidValue => (ContextKind::InvalidValue, ContextKind::SuggestedValue),
        _ => return None,
    };
    let words = |kind| match error.get(kind) {
        Some(ContextValue::String(word)) => std::slice::from_ref(word),
        Some(ContextValue::Strings(words)) => words,
        _ => &[],
    };
    let given = words(given).first()?.as_str();
    let known = FROM_DOCKER.iter().find(|(names, _)| names.contains(&given));
    if let Some((_, hint)) = known.filter(|_| error.kind() != ErrorKind::InvalidValue) {
        return Some((*hint).into());
    }
    let is_slip = |name: &&String| {
        spelling::is_slip(given.trim_start_matches('-'), name.trim_start_matches('-'))
    };
    let meant = words(suggested).iter().rfind(is_slip)?;
    Some(format!("did you mean '{meant}'?"))
}

/// The first word of a `run` or `launch` on the host's root. Docker has the image there.
pub fn program_on_the_host(matches: &ArgMatches) -> Option<String> {
    let ("run" | "launch" | "create", flags) = matches.subcommand()? else {
        return None;
    };
    let has_root = ["image", "rootfs", "bundle"].map(|flag| flags.contains_id(flag));
    let program = flags.get_one::<String>("command")?;
    (!has_root.contains(&true)).then(|| program.clone())
}

pub fn warn_if_an_image(program: &str, global: &Global) {
    let has_image = |path: PathBuf| Store::new(&path, Settings::default()).contains(program);
    if global.path().is_ok_and(has_image) {
        warn(format_args!(
            "{program} is taken as a program of the host; for the image, give --image {program}"
        ));
    }
}
