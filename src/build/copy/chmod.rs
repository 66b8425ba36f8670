//! The value of `--chmod`: a mode in octal, or changes such as `u=rwX,go-w`.

use std::str::FromStr;

use crate::build::error::Fault;

#[derive(Clone, Debug)]
pub enum Chmod {
    Octal(u32),
    Symbolic(Vec<Clause>),
}

#[derive(Clone, Debug)]
pub struct Clause {
    /// The bits that it may touch.
    whose: u32,
    operator: char,
    permissions: String,
}

impl FromStr for Chmod {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        if let Ok(mode @ ..=0o7777) = u32::from_str_radix(text, 8) {
            return Ok(Self::Octal(mode));
        }
        let clauses: Option<Vec<_>> = text.split(',').map(clauses).collect();
        let invalid = || {
            Fault::invalid(format!(
                "--chmod={text} is not a mode such as 755 or u=rwX,go=rX"
            ))
        };
        Ok(Self::Symbolic(clauses.ok_or_else(invalid)?.concat()))
    }
}

fn clauses(text: &str) -> Option<Vec<Clause>> {
    let (who, changes) = text.split_at(text.find(['+', '-', '='])?);
    let bits = |letter| {
        [('u', 0o4700), ('g', 0o2070), ('o', 0o1007), ('a', 0o7777)]
            .into_iter()
            .find(|it| it.0 == letter)
    };
    let whose = who
        .chars()
        .try_fold(0, |all, letter| Some(all | bits(letter)?.1))?;
    let mut clauses = Vec::<Clause>::new();
    for letter in changes.chars() {
        match letter {
            '+' | '-' | '=' => clauses.push(Clause {
                whose: if whose == 0 { 0o7777 } else { whose },
                operator: letter,
                permissions: String::new(),
            }),
            'r' | 'w' | 'x' | 'X' | 's' | 't' | 'u' | 'g' | 'o' => {
                clauses.last_mut()?.permissions.push(letter)
            }
            _ => return None,
        }
    }
    Some(clauses)
}

impl Chmod {
    pub fn apply(&self, mode: u32, is_directory: bool) -> u32 {
        let clauses = match self {
            Self::Octal(mode) => return *mode,
            Self::Symbolic(clauses) => clauses,
        };
        clauses.iter().fold(mode & 0o7777, |mode, clause| {
            let bits_of = |letter| match letter {
                'r' => 0o444,
                'w' => 0o222,
                'X' if !is_directory && mode & 0o111 == 0 => 0,
                'x' | 'X' => 0o111,
                's' => 0o6000,
                't' => 0o1000,
                'u' => (mode >> 6 & 7) * 0o111,
                'g' => (mode >> 3 & 7) * 0o111,
                _ => (mode & 7) * 0o111,
            };
            let bits = clause
                .permissions
                .chars()
                .fold(0, |all, letter| all | bits_of(letter))
                & clause.whose;
            match clause.operator {
                '+' => mode | bits,
                '-' => mode & !bits,
                _ => mode & !clause.whose | bits,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_changes_a_mode_as_chmod_does() {
        for (text, before, is_directory, after) in [
            ("4750", 0o644, false, 0o4750),
            ("+x", 0o640, false, 0o751),
            ("u=rwX,go=rX", 0o600, false, 0o644),
            ("u=rwX,go=rX", 0o600, true, 0o755),
            ("g=u-w,u+s", 0o700, false, 0o4750),
        ] {
            assert_eq!(
                text.parse::<Chmod>().unwrap().apply(before, is_directory),
                after,
                "{text}"
            );
        }
        assert!(
            ["", "888", "17777", "z+x", "u+q"]
                .iter()
                .all(|text| text.parse::<Chmod>().is_err())
        );
    }
}
