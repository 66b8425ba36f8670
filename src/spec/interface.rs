//! The name and the settings of a network interface in a container.

use std::{fmt, path::PathBuf, str::FromStr};

use super::{ValueError, text_form::serde_as_text};

const MAX_NAME_BYTES: usize = 15;
/// Stands for the interface in the name of a sysctl.
const PLACEHOLDER: &str = "IFNAME";

fn is_plain(text: &str, punctuation: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
        && (text.chars())
            .all(|letter| letter.is_ascii_alphanumeric() || punctuation.contains(letter))
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct InterfaceName(String);

impl InterfaceName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for InterfaceName {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        match text.len() <= MAX_NAME_BYTES && is_plain(text, "_-.") {
            true => Ok(Self(text.into())),
            false => Err(ValueError::InterfaceName(text.into())),
        }
    }
}

impl fmt::Display for InterfaceName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// A sysctl of one interface, such as `net.ipv4.conf.IFNAME.rp_filter`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct InterfaceSysctl {
    protocol: String,
    group: String,
    setting: String,
}

impl InterfaceSysctl {
    pub fn path(&self, interface: &str) -> PathBuf {
        PathBuf::from_iter([
            "/proc/sys/net",
            &self.protocol,
            &self.group,
            interface,
            &self.setting,
        ])
    }
}

impl FromStr for InterfaceSysctl {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        match text.split('.').collect::<Vec<_>>()[..] {
            [
                "net",
                protocol @ ("ipv4" | "ipv6" | "mpls"),
                group @ ("conf" | "neigh"),
                interface,
                setting,
            ] if interface.eq_ignore_ascii_case(PLACEHOLDER) && is_plain(setting, "_") => {
                Ok(Self {
                    protocol: protocol.into(),
                    group: group.into(),
                    setting: setting.into(),
                })
            }
            _ => Err(ValueError::InterfaceSysctl(text.into())),
        }
    }
}

impl fmt::Display for InterfaceSysctl {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            protocol,
            group,
            setting,
        } = self;
        write!(formatter, "net.{protocol}.{group}.{PLACEHOLDER}.{setting}")
    }
}

serde_as_text!(InterfaceName, "the name of an interface");
serde_as_text!(InterfaceSysctl, "the name of a sysctl");

#[cfg(test)]
mod tests {
    use std::path::{Component, Path};

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn no_name_leads_out_of_the_settings_of_one_interface(
            interface in "[a./]{0,3}",
            sysctl in r"net\.(ipv4|core)\.(conf|/)\.(IFNAME|all)\.[a_./]{0,3}",
        ) {
            let parsed = (interface.parse::<InterfaceName>(), sysctl.parse::<InterfaceSysctl>());
            if let (Ok(interface), Ok(parsed)) = parsed {
                let path = parsed.path(interface.as_str());
                let own = Path::new("/proc/sys/net/ipv4/conf").join(interface.as_str());
                prop_assert_eq!(path.parent(), Some(&*own));
                prop_assert_eq!(path.components().count(), 8);
                prop_assert!(!path.components().any(|part| part == Component::ParentDir));
                prop_assert_eq!(parsed.to_string(), sysctl);
            }
        }
    }
}
