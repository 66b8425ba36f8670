//! The quotes, escapes and variables in the words of an instruction.

use std::{iter::Peekable, str::Chars};

use regex_lite::{NoExpand, Regex};

/// Of one word after its expansion. A variable can double with each line.
const MAX_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 32;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum WordError {
    #[error("a {0} is missing at the end")]
    Unclosed(char),
    #[error("bad substitution: write ${{NAME}}, perhaps with :-, :+, :?, #, % or / after the name")]
    BadSubstitution,
    #[error("{0}: {1}")]
    Required(String, String),
    #[error("a word grows to over 1 MiB, or has over {MAX_DEPTH} levels of variables")]
    TooLarge,
}

type Result<T> = std::result::Result<T, WordError>;

/// Splits at the spaces outside quotes, and leaves the words as they are.
pub fn split_raw(text: &str, escape: char) -> Vec<&str> {
    let (mut words, mut start, mut quote) = (Vec::new(), None, None);
    let mut letters = text.char_indices();
    while let Some((at, letter)) = letters.next() {
        if letter.is_whitespace() && quote.is_none() {
            words.extend(start.take().map(|start| &text[start..at]));
            continue;
        }
        start.get_or_insert(at);
        match quote {
            Some(open) if open == letter => quote = None,
            None | Some('"') if letter == escape => drop(letters.next()),
            None if letter == '"' || letter == '\'' => quote = Some(letter),
            _ => {}
        }
    }
    words.extend(start.map(|start| &text[start..]));
    words
}

pub struct Expander<'a> {
    pub escape: char,
    pub variable: &'a dyn Fn(&str) -> Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Word,
    DoubleQuotes,
    /// Quotes are like other letters.
    Document,
    /// An escape is left for the pattern to read.
    Pattern,
}

impl Expander<'_> {
    pub fn word(&self, text: &str) -> Result<String> {
        self.until(&mut text.chars().peekable(), None, Place::Word, 0)
    }

    /// The body of a here-document.
    pub fn document(&self, text: &str) -> Result<String> {
        let shell = Expander {
            escape: '\\',
            ..*self
        };
        shell.until(&mut text.chars().peekable(), None, Place::Document, 0)
    }

    /// Takes the letters up to `end`, and that too.
    fn until(
        &self,
        letters: &mut Peekable<Chars>,
        end: Option<char>,
        place: Place,
        depth: usize,
    ) -> Result<String> {
        let has_quotes = matches!(place, Place::Word | Place::Pattern);
        let mut result = String::new();
        while result.len() <= MAX_BYTES && depth <= MAX_DEPTH {
            match letters.next() {
                letter if letter == end => return Ok(result),
                None => return Err(WordError::Unclosed(end.unwrap_or_default())),
                Some('$') => result += &self.dollar(letters, depth)?,
                Some('"') if has_quotes => {
                    result += &self.until(letters, Some('"'), Place::DoubleQuotes, depth + 1)?
                }
                Some('\'') if has_quotes => loop {
                    match letters.next().ok_or(WordError::Unclosed('\''))? {
                        '\'' => break,
                        letter => result.push(letter),
                    }
                },
                Some(letter) if letter == self.escape => {
                    let is_special = |next: &char| {
                        has_quotes
                            || ['$', letter].contains(next)
                            || *next == '"' && place == Place::DoubleQuotes
                    };
                    let escaped = letters.next_if(is_special);
                    if place == Place::Pattern || escaped.is_none() && !has_quotes {
                        result.push(letter);
                    }
                    result.extend(escaped);
                }
                Some(letter) => result.push(letter),
            }
        }
        Err(WordError::TooLarge)
    }

    fn dollar(&self, letters: &mut Peekable<Chars>, depth: usize) -> Result<String> {
        let has_braces = letters.next_if_eq(&'{').is_some();
        let name = name(letters);
        let value = (self.variable)(&name);
        match (has_braces, name.is_empty()) {
            (true, true) => return Err(WordError::BadSubstitution),
            (false, true) => return Ok("$".into()),
            (false, false) => return Ok(value.unwrap_or_default()),
            (true, false) => {}
        }
        let has_colon = letters.next_if_eq(&':').is_some();
        let operator = letters.next().ok_or(WordError::Unclosed('}'))?;
        let is_doubled = "#%/".contains(operator) && letters.next_if_eq(&operator).is_some();
        let mut word = |end, place| self.until(letters, Some(end), place, depth + 1);
        let value = value.filter(|value| !(has_colon && value.is_empty()));
        Ok(match (operator, has_colon) {
            ('}', false) => value.unwrap_or_default(),
            ('-', _) => value.unwrap_or(word('}', Place::Word)?),
            ('+', _) => value.and(Some(word('}', Place::Word)?)).unwrap_or_default(),
            ('?', _) => {
                let message = Some(word('}', Place::Word)?).filter(|it| !it.is_empty());
                let usual = if has_colon {
                    "is not allowed to be empty"
                } else {
                    "is not allowed to be unset"
                };
                value.ok_or_else(|| WordError::Required(name, message.unwrap_or(usual.into())))?
            }
            ('#', false) => {
                let start = regex(&word('}', Place::Pattern)?, is_doubled, "^", "")?;
                start.replace(&value.unwrap_or_default(), "").into()
            }
            ('%', false) => {
                // The more that the start may take, the less is left for the pattern.
                let kept = if is_doubled { "^(.*?)" } else { "^(.*)" };
                let whole = regex(&word('}', Place::Pattern)?, true, kept, "$")?;
                whole.replace(&value.unwrap_or_default(), "$1").into()
            }
            ('/', false) => {
                let pattern = regex(&word('/', Place::Pattern)?, true, "", "")?;
                let (value, with) = (value.unwrap_or_default(), word('}', Place::Word)?);
                let most = if is_doubled {
                    pattern.find_iter(&value).count()
                } else {
                    1
                };
                if most.saturating_mul(with.len()) > MAX_BYTES {
                    return Err(WordError::TooLarge);
                }
                pattern.replacen(&value, most, NoExpand(&with)).into()
            }
            _ => return Err(WordError::BadSubstitution),
        })
    }
}

fn name(letters: &mut Peekable<Chars>) -> String {
    if let Some(special) = letters.next_if(|letter| "@*#?-$!".contains(*letter)) {
        return special.into();
    }
    let is_number = letters.peek().is_some_and(char::is_ascii_digit);
    let belongs =
        |it: &char| it.is_ascii_digit() || !is_number && (it.is_alphabetic() || *it == '_');
    std::iter::from_fn(|| letters.next_if(belongs)).collect()
}

/// For a shell's `pattern`, between two pieces of a regular expression.
fn regex(pattern: &str, is_greedy: bool, before: &str, after: &str) -> Result<Regex> {
    let mut expression = format!("(?s){before}");
    let mut letters = pattern.chars();
    while let Some(letter) = letters.next() {
        match letter {
            '*' => expression += if is_greedy { ".*" } else { ".*?" },
            '?' => expression += ".",
            '\\' => expression += &regex_lite::escape(&String::from_iter(letters.next())),
            _ => expression += &regex_lite::escape(&letter.to_string()),
        }
    }
    Regex::new(&(expression + after)).map_err(|_| WordError::TooLarge)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(text: &str) -> Result<String> {
        let variable = |name: &str| match name {
            "v" => Some("foobarbaz".into()),
            "empty" => Some(String::new()),
            _ => None,
        };
        Expander {
            escape: '\\',
            variable: &variable,
        }
        .word(text)
    }

    #[test]
    fn each_form_gives_what_the_reference_says() {
        for (text, expected) in [
            (
                r#"$v.${v}_ '$v' "$v \$v \n" \$v $ $none"#,
                r"foobarbaz.foobarbaz_ $v foobarbaz $v \n $v $ ",
            ),
            (
                "${none:-a} ${empty:-a} ${empty-a} ${v:-a}",
                "a a  foobarbaz",
            ),
            (
                "${none:+a}.${empty:+a}.${empty+a}.${v:+${v}!}",
                "..a.foobarbaz!",
            ),
            (
                "${v#f*b} ${v##f*b} ${v%b*} ${v%%b*} ${v%x}",
                "arbaz az foobar foo foobarbaz",
            ),
            (
                "${v/ba/fo} ${v//ba/fo} ${v/o?/}",
                "fooforbaz fooforfoz fbarbaz",
            ),
        ] {
            assert_eq!(expand(text).unwrap(), expected, "{text}");
        }
        assert_eq!(
            expand("${none:?set it}").unwrap_err().to_string(),
            "none: set it"
        );
        assert_eq!(expand("\"a"), Err(WordError::Unclosed('"')));
        assert_eq!(expand("${v:1}"), Err(WordError::BadSubstitution));
        assert_eq!(expand(&"${a:-".repeat(9999)), Err(WordError::TooLarge));
    }

    #[test]
    fn any_text_in_single_quotes_is_one_word_and_stays_as_it_is() {
        let mut random = fastrand::Rng::with_seed(1);
        let parts = [
            "$", "{", "}", "v", ":", "-", "#", "%", "/", "*", "\"", "\\", " ", "é",
        ];
        for _ in 0..5000 {
            let text = String::from_iter((0..8).map(|_| parts[random.usize(..parts.len())]));
            let _ = expand(&text);
            let quoted = format!("'{text}'");
            assert_eq!(split_raw(&quoted, '\\'), [&quoted]);
            assert_eq!(expand(&quoted), Ok(text));
        }
    }
}
