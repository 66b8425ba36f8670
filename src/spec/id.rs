//! What containers, networks and volumes are called, which is also the name of their folders.

use std::{borrow::Borrow, fmt, str::FromStr, sync::Arc};

use super::{ValueError, text_form::serde_as_text};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Identifier<const MAX_LENGTH: usize>(Arc<str>);

/// Of a container. It leaves room for more in a file's name.
pub type Id = Identifier<128>;
/// Of a network or a volume. Docker's clients make these from a container's name and more.
pub type Name = Identifier<255>;

impl<const MAX_LENGTH: usize> Identifier<MAX_LENGTH> {
    pub const MAX_LENGTH: usize = MAX_LENGTH;
    /// Lists show so many characters of a long generated id.
    pub const SHORT_LENGTH: usize = 12;

    /// 64 random bits in hexadecimal.
    pub fn generate() -> Self {
        Self(format!("{:016x}", rand_bits()).into())
    }

    /// 256 bits in hexadecimal, as Docker's ids are.
    pub fn generate_long() -> Self {
        Self(
            [(); 4]
                .map(|()| format!("{:016x}", rand_bits()))
                .concat()
                .into(),
        )
    }

    /// The first characters, as lists show them.
    pub fn short(&self) -> &str {
        self.0.get(..Self::SHORT_LENGTH).unwrap_or(&self.0)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// `RandomState` is seeded by the kernel, so processes that start together do not collide.
fn rand_bits() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one(0u8)
}

impl<const MAX_LENGTH: usize> FromStr for Identifier<MAX_LENGTH> {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
        if text.len() <= Self::MAX_LENGTH
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(allowed)
        {
            return Ok(Self(text.into()));
        }
        let shown: String = text.chars().take(Self::MAX_LENGTH + 1).collect();
        Err(ValueError::Id(shown, MAX_LENGTH))
    }
}

impl From<Id> for Name {
    fn from(id: Id) -> Self {
        Self(id.0)
    }
}

impl<const MAX_LENGTH: usize> Borrow<str> for Identifier<MAX_LENGTH> {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl<const MAX_LENGTH: usize> fmt::Display for Identifier<MAX_LENGTH> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0)
    }
}

serde_as_text!(Id, "an id");
serde_as_text!(Name, "a name");
