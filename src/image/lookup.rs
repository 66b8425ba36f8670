//! Finds the image that a user means by a name, an id or the start of an id.

use super::{
    ImageError, Name, Reference,
    error::Result,
    holds,
    layout::{self, Layout, Record},
    reference::Version,
    usage,
};
use crate::{files::error::Context, spec::Digest};

/// As in Docker. Anything shorter would too often be the name of an image that is yet to be pulled.
const MIN_ID_DIGITS: usize = 4;
const ID_DIGITS: usize = 64;

/// What a user's text stands for.
pub enum Meaning {
    /// A name that is in the store.
    Name(Reference),
    /// A whole id, whether the store has the image or not.
    Id(Digest),
    /// The image that a search has found: by the start of its id, or by the digest of its manifest.
    /// Later the same text may stand for another image, or for none.
    Match(Digest),
}

fn id_digits(image: &str) -> Option<&str> {
    let digits = image.strip_prefix("sha256:").unwrap_or(image);
    let is_hex = (digits.bytes()).all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
    (is_hex && (MIN_ID_DIGITS..=ID_DIGITS).contains(&digits.len())).then_some(digits)
}

/// As in Docker, a name goes before an id.
pub fn meaning(layout: &Layout, image: &str) -> Result<Meaning> {
    let image = image.trim();
    let reference: Reference = image.parse()?;
    let path = layout.name(&reference);
    if path.try_exists().cannot("open", &path)? {
        return Ok(Meaning::Name(reference));
    }
    if let Some(id) = pulled_by_tag(layout, &reference)? {
        return Ok(Meaning::Match(id));
    }
    let Some(digits) = id_digits(image.strip_prefix(holds::HELD).unwrap_or(image)) else {
        return Err(ImageError::UnknownName(reference));
    };
    if let Ok(id) = digits.parse() {
        return Ok(Meaning::Id(id));
    }
    let mut fitting = Vec::new();
    for id in layout.ids()? {
        if id.hex().starts_with(digits) && usage::is_kept(layout, id)? {
            fitting.push(id);
        }
    }
    match fitting[..] {
        [id] => Ok(Meaning::Match(id)),
        [] if digits == image => Err(ImageError::UnknownName(reference)),
        [] => Err(ImageError::UnknownId(digits.into())),
        _ => Err(ImageError::AmbiguousId(digits.into())),
    }
}

/// For `REPOSITORY@DIGEST`: the image that has a tag of that repository, and came from that manifest.
fn pulled_by_tag(layout: &Layout, wanted: &Reference) -> Result<Option<Digest>> {
    let Version::Digest(digest) = wanted.version else {
        return Ok(None);
    };
    let is_in_repository = |name: &Name| {
        name.name.parse().is_ok_and(|named: Reference| {
            named.registry == wanted.registry && named.repository == wanted.repository
        })
    };
    let mut names = layout.all_names()?.into_iter();
    let found = names.find(|name| name.digest == digest && is_in_repository(name));
    Ok(found.map(|name| name.id))
}

/// An image in the store.
pub struct Stored {
    pub id: Digest,
    /// The name that it was asked for by, if any.
    pub name: Option<Name>,
    pub record: Record,
    pub stamp: layout::Stamp,
}

pub fn stored(layout: &Layout, image: &str) -> Result<Stored> {
    let (id, name) = match meaning(layout, image)? {
        Meaning::Name(reference) => match layout::read::<Name>(&layout.name(&reference))? {
            Some((name, _)) => (name.id, Some(name)),
            None => return Err(ImageError::UnknownName(reference)),
        },
        Meaning::Id(id) | Meaning::Match(id) => (id, None),
    };
    match layout::read(&layout.record(id))? {
        Some((record, stamp)) if name.is_some() || usage::is_kept(layout, id)? => Ok(Stored {
            id,
            name,
            record,
            stamp,
        }),
        _ => Err(ImageError::UnknownId(id.hex())),
    }
}

impl Stored {
    /// The name that it was asked for by, or else its first.
    pub fn some_name(&self, layout: &Layout) -> Result<Option<Name>> {
        match &self.name {
            Some(name) => Ok(Some(name.clone())),
            None => Ok(layout.names_of(self.id)?.into_iter().find(Name::is_public)),
        }
    }
}
