//! Checks of single values, each with the limit on its size.

use std::{
    collections::BTreeMap,
    fmt::Display,
    ops::RangeInclusive,
    path::{Component, Path},
};

use crate::spec::SpecError;

pub type Checked = Result<(), SpecError>;

pub const MAX_WORDS: usize = 16_384;
pub const MAX_VARIABLES: usize = 4096;
/// Each takes a pointer of the kernel's 2 MiB. An exec may have as many.
pub const MAX_KERNEL_STRINGS: usize = 1 << 18;
/// The kernel's `MAX_ARG_STRLEN`, less the terminator.
pub const MAX_WORD_BYTES: usize = (128 << 10) - 1;
const MAX_PATH_BYTES: usize = 4095;
/// Of any list or map without a limit of its own.
const MAX_ENTRIES: usize = 1024;

pub fn require(holds: bool, field: &str, reason: impl Display) -> Checked {
    match holds {
        true => Ok(()),
        false => Err(SpecError::at(field, &reason.to_string())),
    }
}

pub fn count(field: &str, count: usize, most: usize) -> Checked {
    let reason = format_args!("{count} entries are more than the limit of {most}");
    require(count <= most, field, reason)
}

/// Checks a list's length and each of its items.
pub fn each<I: IntoIterator<IntoIter: ExactSizeIterator>>(
    field: &str,
    items: I,
    check: impl FnMut(I::Item) -> Checked,
) -> Checked {
    let mut items = items.into_iter();
    count(field, items.len(), MAX_ENTRIES)?;
    items.try_for_each(check)
}

pub fn within<T: PartialOrd + Display>(
    field: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Checked {
    let Some(value) = value else { return Ok(()) };
    let reason = format_args!("{value} is not from {} to {}", range.start(), range.end());
    require(range.contains(&value), field, reason)
}

/// Text that can become a C string.
pub fn text(field: &str, text: &str, most: usize) -> Checked {
    let reason = format_args!("{} bytes are more than the limit of {most}", text.len());
    require(text.len() <= most, field, reason)?;
    require(!text.contains('\0'), field, "it has a NUL character")
}

pub fn name(field: &str, name: &str, most: usize) -> Checked {
    require(!name.is_empty(), field, "it is empty")?;
    text(field, name, most)
}

/// The name of a variable or a label, which `NAME=VALUE` must be able to spell.
pub fn key(field: &str, key: &str, most: usize) -> Checked {
    // What follows a = may be a secret.
    let shown = key.split_inclusive('=').next().unwrap_or_default();
    let reason = format_args!("{shown:?} is not a name: it is empty or has a = in it");
    require(!key.is_empty() && !key.contains('='), field, reason)?;
    text(field, key, most)
}

pub fn words(field: &str, words: &[String]) -> Checked {
    count(field, words.len(), MAX_WORDS)?;
    (words.iter()).try_for_each(|word| text(field, word, MAX_WORD_BYTES))
}

pub fn environment(variables: &BTreeMap<String, String>) -> Checked {
    count("env", variables.len(), MAX_KERNEL_STRINGS)?;
    variables.iter().try_for_each(|(name, value)| {
        key("env", name, MAX_PATH_BYTES)?;
        text("env", value, MAX_WORD_BYTES - name.len() - 1)
    })
}

pub fn user(user: &str) -> Checked {
    text("user", user, 256)?;
    let parts = || user.split(':');
    let reason = format_args!("{user:?} is not USER or USER:GROUP");
    require(
        parts().count() <= 2 && !parts().any(str::is_empty),
        "user",
        reason,
    )
}

fn path(field: &str, path: &Path) -> Checked {
    require(path.to_str().is_some(), field, "the path is not UTF-8")?;
    name(field, path.to_str().unwrap_or_default(), MAX_PATH_BYTES)
}

pub fn absolute(field: &str, given: &Path) -> Checked {
    path(field, given)?;
    let reason = format_args!("{given:?} is not an absolute path");
    require(given.is_absolute(), field, reason)
}

/// A path that stays below the folder that it is taken from.
pub fn below(field: &str, given: &Path) -> Checked {
    path(field, given)?;
    let climbs = given.components().any(|part| part == Component::ParentDir);
    require(
        !climbs,
        field,
        format_args!("{given:?} may not have .. in it"),
    )
}

/// Where something is mounted in a container.
pub fn target(field: &str, given: &Path) -> Checked {
    absolute(field, given)?;
    below(field, given)?;
    let reason = "nothing can be mounted on /: give rootfs instead";
    require(given.parent().is_some(), field, reason)
}

/// Whether the text is a list such as `0-3,7`.
pub fn is_cpu_list(text: &str) -> bool {
    text.split(',').all(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        matches!((first.parse::<u16>(), last.parse::<u16>()), (Ok(first), Ok(last)) if first <= last)
    })
}

/// How many lists and objects deep a value is.
pub fn depth(value: &serde_json::Value) -> usize {
    match value {
        serde_json::Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        serde_json::Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
