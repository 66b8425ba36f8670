//! Patterns for paths, as in a `.dockerignore` and in the sources of a `COPY`.

use std::path::{Component, Path, PathBuf};

use regex_lite::Regex;

use super::error::{Fault, Result};

const MAX_RULES: usize = 10_000;

/// `path` from the root, without `.` and `..`.
pub fn cleaned(path: impl AsRef<Path>) -> PathBuf {
    let mut clean = PathBuf::new();
    for part in path.as_ref().components() {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => drop(clean.pop()),
            _ => {}
        }
    }
    clean
}

pub fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// `*` and `?` stay within a name, `**` stands for any directories, and `[a-z]` for one letter.
#[derive(Clone, Debug)]
pub enum Pattern {
    Exact(String),
    Wild(Regex),
}

impl Pattern {
    pub fn new(text: &str) -> Result<Self> {
        if !has_wildcard(text) && !text.contains('\\') {
            return Ok(Self::Exact(text.into()));
        }
        let bad = || {
            Fault::invalid(format!(
                "{text:.200?} is not a pattern: a [ has no ], or a range is reversed"
            ))
        };
        let literal = |letter: char| regex_lite::escape(&letter.to_string());
        let mut expression = String::from("(?s)^");
        let mut letters = text.chars().peekable();
        while let Some(letter) = letters.next() {
            match letter {
                '*' if letters.next_if_eq(&'*').is_some() => {
                    let is_directories = letters.next_if_eq(&'/').is_some();
                    expression += if is_directories { "(?:.*/)?" } else { ".*" };
                }
                '*' => expression += "[^/]*",
                '?' => expression += "[^/]",
                '[' => {
                    expression += if letters.next_if_eq(&'^').is_some() {
                        "[^/"
                    } else {
                        "["
                    };
                    loop {
                        match letters.next().ok_or_else(bad)? {
                            ']' => break expression.push(']'),
                            '-' => expression.push('-'),
                            '\\' => expression += &literal(letters.next().ok_or_else(bad)?),
                            member => expression += &literal(member),
                        }
                    }
                }
                '\\' => expression += &literal(letters.next().unwrap_or(letter)),
                _ => expression += &literal(letter),
            }
        }
        Regex::new(&(expression + "$"))
            .map(Self::Wild)
            .map_err(|_| bad())
    }

    pub fn matches(&self, path: &Path) -> bool {
        match self {
            Self::Exact(text) => path.as_os_str() == text.as_str(),
            Self::Wild(regex) => regex.is_match(&path.to_string_lossy()),
        }
    }
}

/// Rules of which the last that fits a path, or a directory above it, decides.
#[derive(Clone, Debug, Default)]
pub struct Ignore {
    /// Each with whether it is an exception.
    rules: Vec<(Pattern, bool)>,
    /// The same, as lines.
    pub lines: Vec<String>,
}

impl Ignore {
    /// The text of a `.dockerignore`.
    pub fn parse(text: &str) -> Result<Self> {
        Self::of(
            text.split(['\n', '\r'])
                .filter(|line| !line.starts_with('#')),
        )
    }

    pub fn of<'a>(lines: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let mut ignore = Self::default();
        for line in lines.into_iter().map(str::trim) {
            let text = line.strip_prefix('!').unwrap_or(line).trim();
            let (clean, is_exception) = (cleaned(text), line.starts_with('!'));
            let clean = clean.to_string_lossy();
            if ignore.rules.len() == MAX_RULES {
                return Err(Fault::invalid(format!(
                    "it has more than {MAX_RULES} patterns"
                )));
            }
            if !clean.is_empty() && !text.starts_with("../") {
                ignore.rules.push((Pattern::new(&clean)?, is_exception));
                ignore
                    .lines
                    .push(format!("{}{clean}", if is_exception { "!" } else { "" }));
            }
        }
        Ok(ignore)
    }

    /// `path` is relative.
    pub fn excludes(&self, path: &Path) -> bool {
        let fits = |pattern: &Pattern| path.ancestors().any(|it| it != "" && pattern.matches(it));
        let last = self.rules.iter().rfind(|(pattern, _)| fits(pattern));
        last.is_some_and(|(_, is_exception)| !is_exception)
    }

    /// Whether something may be included below the excluded `directory`.
    pub fn may_include_below(&self, directory: &Path) -> bool {
        self.rules
            .iter()
            .any(|(pattern, is_exception)| match pattern {
                Pattern::Exact(text) => *is_exception && Path::new(text).starts_with(directory),
                Pattern::Wild(_) => *is_exception,
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_rule_that_fits_decides() {
        let rules = "# comment\n*.md\n!README*.md\nREADME-secret.md\n/*/temp?\n**/*.o\n./build/\n! build/keep\nv[0-9]\n.\n";
        let ignore = Ignore::parse(rules).unwrap();
        for path in [
            "a.md",
            "README-secret.md",
            "d/temp1/f",
            "x.o",
            "d/e/x.o",
            "build/f",
            "v1",
        ] {
            assert!(ignore.excludes(path.as_ref()), "{path}");
        }
        for path in [
            "README.md",
            "d/a.md",
            "temp1",
            "d/e/temp1",
            "build/keep/f",
            "vv",
            "# comment",
        ] {
            assert!(!ignore.excludes(path.as_ref()), "{path}");
        }
        assert!(Ignore::parse("a[").is_err());
    }

    #[test]
    fn an_escaped_name_fits_itself() {
        let mut random = fastrand::Rng::with_seed(1);
        let letters = ['a', '*', '?', '[', ']', '^', '-', '\\', '.', '(', '&', 'é'];
        for _ in 0..3000 {
            let name = String::from_iter((0..5).map(|_| letters[random.usize(..letters.len())]));
            let _ = Pattern::new(&name);
            let escaped = String::from_iter(name.chars().flat_map(|letter| ['\\', letter]));
            assert!(
                Pattern::new(&escaped).unwrap().matches(name.as_ref()),
                "{name}"
            );
        }
    }
}
