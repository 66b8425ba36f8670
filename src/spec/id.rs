//! The name of a container, which is also the name of its folder.

use std::{borrow::Borrow, fmt, str::FromStr, sync::Arc};

use super::{ValueError, text_form::serde_as_text};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(Arc<str>);

impl Id {
    pub const MAX_LENGTH: usize = 128;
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

impl FromStr for Id {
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
        Err(ValueError::Id(shown))
    }
}

impl Borrow<str> for Id {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0)
    }
}

serde_as_text!(Id, "an id");
