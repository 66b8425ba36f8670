//! Finds the names in the store that a user means by a name, an id or the start of one.

use super::{
    Reference,
    layout::{self, Layout, Name},
};
use crate::files::{
    digest::Digest,
    error::{Context, Result, failure, failure_of},
};

/// As in Docker. Anything shorter would too often be the name of an image that is yet to be pulled.
const MIN_ID_DIGITS: usize = 4;
const ID_DIGITS: usize = 64;

pub enum Found {
    Name(Reference),
    /// All the names of the one image that has the id: at least one.
    Id(Vec<Reference>),
    /// A name that is not in the store.
    Missing(Reference),
}

/// Whether `image` is a whole id, which can never come to mean another image.
pub fn is_whole_id(image: &str) -> bool {
    id_digits(image).is_some_and(|digits| digits.len() == ID_DIGITS)
}

/// Whether `image` is the id `id`, or its start.
pub fn has_id(id: Digest, image: &str) -> bool {
    id_digits(image).is_some_and(|digits| id.hex().starts_with(digits))
}

fn id_digits(image: &str) -> Option<&str> {
    let image = image.trim();
    let digits = image.strip_prefix("sha256:").unwrap_or(image);
    let is_hex = (digits.bytes()).all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
    (is_hex && (MIN_ID_DIGITS..=ID_DIGITS).contains(&digits.len())).then_some(digits)
}

/// As in Docker, a name goes before an id.
pub fn find(layout: &Layout, image: &str) -> Result<Found> {
    let reference: Reference = image.parse().map_err(failure_of)?;
    let path = layout.name(&reference);
    if path.try_exists().cannot("open", &path)? {
        return Ok(Found::Name(reference));
    }
    let Some(digits) = id_digits(image) else {
        return Ok(Found::Missing(reference));
    };
    let mut names = layout::names(layout)?;
    names.retain(|name| has_id(name.id, image));
    match &names[..] {
        [] if is_whole_id(image) || digits != image.trim() => {
            Err(super::store::no_image(format_args!("with the id {digits}")))
        }
        [] => Ok(Found::Missing(reference)),
        [first, others @ ..] if others.iter().any(|other| other.id != first.id) => Err(failure(
            format!("the ids of several images start with {digits} (give more digits)"),
        )),
        _ => {
            let parse = |name: &Name| name.name.parse().map_err(failure_of);
            names
                .iter()
                .map(parse)
                .collect::<Result<_>>()
                .map(Found::Id)
        }
    }
}
