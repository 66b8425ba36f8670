//! The kind of machine that sortie runs on, in the words of images and of Docker.

use std::fmt;

#[derive(Clone, Copy, Debug)]
pub struct Platform {
    pub architecture: &'static str,
    /// The kernel's name for the processor, which some tools write instead.
    machine: &'static str,
    /// The variant that every processor of this architecture runs.
    base_variant: &'static str,
}

impl Platform {
    pub const AMD64: Self = Self {
        architecture: "amd64",
        machine: "x86_64",
        base_variant: "v1",
    };
    pub const ARM64: Self = Self {
        architecture: "arm64",
        machine: "aarch64",
        base_variant: "v8",
    };
    pub const HOST: Self = if cfg!(target_arch = "aarch64") {
        Self::ARM64
    } else {
        Self::AMD64
    };

    /// What an image does not state is taken to fit.
    pub fn runs(self, os: &str, architecture: &str) -> bool {
        matches!(os, "" | "linux") && ["", self.architecture, self.machine].contains(&architecture)
    }

    /// Whether a value of Docker's `--platform` means this one.
    pub fn is_named(self, text: &str) -> bool {
        match text.split('/').collect::<Vec<_>>()[..] {
            [either] => self.runs(either, "") || self.runs("", either),
            [os, architecture] => self.runs(os, architecture),
            [os, architecture, variant] => {
                self.runs(os, architecture) && variant == self.base_variant
            }
            _ => false,
        }
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "linux/{}", self.architecture)
    }
}

#[cfg(test)]
mod tests {
    use super::Platform;

    #[test]
    fn a_platform_answers_to_its_own_names_only() {
        let cases = [
            ("linux", [true, true]),
            ("amd64", [true, false]),
            ("linux/x86_64", [true, false]),
            ("linux/amd64/v1", [true, false]),
            ("linux/aarch64", [false, true]),
            ("linux/arm64/v8", [false, true]),
            ("linux/amd64/v3", [false, false]),
            ("linux/arm/v8", [false, false]),
            ("windows/arm64", [false, false]),
        ];
        for (text, expected) in cases {
            let named = [Platform::AMD64, Platform::ARM64].map(|platform| platform.is_named(text));
            assert_eq!(named, expected, "{text}");
        }
    }
}
