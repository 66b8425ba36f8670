//! A device that a container is given: a node of the host, or the name of a CDI device.

use std::{fmt, path::PathBuf};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{self, MapAccess, Visitor, value::MapAccessDeserializer},
};

use super::ValueError;

/// In JSON it is an object, or only its `source`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct Device {
    /// A path of the host, or a [`CdiName`].
    pub source: PathBuf,
    /// The same as `source` unless given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<PathBuf>,
    /// Some of `rwm`; all unless given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub permissions: Option<String>,
}

/// `vendor.com/class=name`, of the Container Device Interface.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CdiName<'a> {
    /// Or [`ANY_VENDOR`](Self::ANY_VENDOR).
    pub vendor: &'a str,
    pub class: &'a str,
    pub name: &'a str,
}

impl<'a> CdiName<'a> {
    /// Stands for the first vendor on the host that has the class.
    pub const ANY_VENDOR: &'static str = "*";
    /// Stands for every device of a class that has none of this name.
    pub const ALL: &'static str = "all";

    pub fn parse(text: &'a str) -> Option<Self> {
        let (kind, name) = text.split_once('=')?;
        let (vendor, class) = kind.split_once('/')?;
        let is_word = |word: &str, marks: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric())
                && (word.chars()).all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
        };
        let is_valid = (vendor == Self::ANY_VENDOR || is_word(vendor, "_-."))
            && is_word(class, "_-.")
            && is_word(name, "_-.:");
        is_valid.then_some(Self {
            vendor,
            class,
            name,
        })
    }
}

impl fmt::Display for CdiName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}={}", self.vendor, self.class, self.name)
    }
}

/// Which of the host's GPUs are wanted.
#[derive(Clone, Debug, PartialEq)]
pub enum Gpus {
    All,
    /// The first so many.
    Count(u16),
    /// By index or UUID.
    Named(Vec<String>),
}

impl Gpus {
    /// As Docker's `--gpus`: `all`, a count, or `device=0,2`.
    pub fn parse(text: &str) -> Result<Self, ValueError> {
        let text = text.trim().trim_matches(['"', '\'']);
        if let Some(names) = text.strip_prefix("device=") {
            let names = names.split(',').map(|name| name.trim().to_owned());
            return Ok(Self::Named(names.collect()));
        }
        match text.strip_prefix("count=").unwrap_or(text) {
            CdiName::ALL | "-1" => Ok(Self::All),
            count => (count.parse().map(Self::Count)).map_err(|_| ValueError::Gpus(text.into())),
        }
    }

    pub fn devices(self, vendor: &str) -> impl Iterator<Item = Device> {
        let names = match self {
            Self::All => vec![CdiName::ALL.into()],
            Self::Count(count) => (0..count).map(|index| index.to_string()).collect(),
            Self::Named(names) => names,
        };
        (names.into_iter()).map(move |name| Device::at(format!("{vendor}/gpu={name}")))
    }
}

impl Device {
    pub fn at(source: impl Into<PathBuf>) -> Self {
        Self {
            source: source.into(),
            ..Self::default()
        }
    }

    pub fn cdi_name(&self) -> Option<CdiName<'_>> {
        CdiName::parse(self.source.to_str()?)
    }
}

impl Serialize for Device {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, output)
    }
}

impl<'de> Deserialize<'de> for Device {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(EitherForm)
    }
}

struct EitherForm;

impl<'de> Visitor<'de> for EitherForm {
    type Value = Device;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object, a path, or a name such as \"vendor.com/class=name\"")
    }

    fn visit_str<E: de::Error>(self, source: &str) -> Result<Device, E> {
        Ok(Device::at(source))
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Device, A::Error> {
        Device::deserialize(MapAccessDeserializer::new(fields))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_told_from_a_path_and_is_written_as_it_was_read() {
        for path in ["/dev/a=b", "dev/null", "./a/b=c", "a/b/c=d", "a/b="] {
            assert_eq!(CdiName::parse(path), None, "{path}");
        }
        assert_eq!(CdiName::parse("a.com/gpu=0:1").unwrap().name, "0:1");
        let mut random = fastrand::Rng::with_seed(1);
        let parts = ["a.com", "*", "/", "/", "=", "=", "gpu", ":", "0", "é"];
        for _ in 0..5000 {
            let text = String::from_iter((0..5).map(|_| parts[random.usize(..parts.len())]));
            assert!(CdiName::parse(&text).is_none_or(|name| name.to_string() == text));
        }
    }

    #[test]
    fn gpus_are_asked_for_as_in_docker() {
        let names = |text| {
            let devices = Gpus::parse(text).unwrap().devices("*");
            Vec::from_iter(devices.map(|device| device.source.display().to_string())).join(" ")
        };
        assert_eq!(names("all"), "*/gpu=all");
        assert_eq!(names("2"), "*/gpu=0 */gpu=1");
        assert_eq!(names("\"device=1, GPU-ab\""), "*/gpu=1 */gpu=GPU-ab");
        assert!(Gpus::parse("some").is_err());
    }
}
