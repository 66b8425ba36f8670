//! Output for people and for programs. A failed write is an error, never a panic.

use std::{
    fmt::Display,
    io::{self, BufWriter, Write},
    time::Duration,
};

use serde::Serialize;

use super::{Error, Result};
use crate::spec::text::printable;

pub fn line(text: impl Display) -> Result {
    writeln!(io::stdout(), "{text}").map_err(Error::output)
}

/// On one line.
pub fn json(value: &impl Serialize) -> Result {
    line(serde_json::to_string(value).map_err(|error| error.to_string())?)
}

/// Indented.
pub fn pretty_json(value: &impl Serialize) -> Result {
    line(serde_json::to_string_pretty(value).map_err(|error| error.to_string())?)
}

/// Aligned columns, with the control characters in each cell escaped.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result {
    let escaped = |row: [String; N]| row.map(|cell| printable(&cell).into_owned());
    let rows: Vec<_> = std::iter::once(header.map(String::from))
        .chain(rows.into_iter().map(escaped))
        .collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let mut output = BufWriter::new(io::stdout().lock());
    for row in &rows {
        let cells = row.iter().zip(widths);
        let text: String = cells
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        writeln!(output, "{}", text.trim_end()).map_err(Error::output)?;
    }
    output.flush().map_err(Error::output)
}

/// Roughly, in its largest unit: `45s`, `3h`.
pub fn age(age: Duration) -> String {
    let seconds = age.as_secs();
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let fitting = units.into_iter().find(|(length, _)| seconds >= 2 * length);
    let (length, unit) = fitting.unwrap_or((1, 's'));
    format!("{}{unit}", seconds / length)
}

/// Roughly: `1.5 MiB`.
pub fn bytes(count: u64) -> String {
    indicatif::HumanBytes(count).to_string()
}
