//! Cuts a Dockerfile into instructions: joins continued lines, and sets here-documents apart.
//!
//! The parser's crate knows a here-document only as the first word of a `RUN`, so this is done first.

use super::words::split_raw;
use crate::build::error::{Fault, Result};

/// One instruction as it was written.
#[derive(Clone, Debug)]
pub struct Line {
    pub number: usize,
    pub text: String,
    pub documents: Vec<HereDocument>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HereDocument {
    pub name: String,
    /// As it was written.
    pub body: String,
    /// Its name has no quotes.
    pub expands: bool,
    /// It began with `<<-`.
    strips_tabs: bool,
}

impl HereDocument {
    /// The one that `word` begins, without its body yet.
    fn begun_by(word: &str) -> Option<Self> {
        let rest = word
            .trim_start_matches(|c: char| c.is_ascii_digit())
            .strip_prefix("<<")?;
        let marker = rest.strip_prefix('-').unwrap_or(rest);
        let name = marker.replace(['"', '\'', '\\'], "");
        (!name.is_empty() && !name.contains('<')).then(|| Self {
            expands: name == marker,
            strips_tabs: rest != marker,
            name,
            body: String::new(),
        })
    }

    fn shown<'a>(&self, line: &'a str) -> &'a str {
        if self.strips_tabs {
            line.trim_start_matches('\t')
        } else {
            line
        }
    }

    pub fn content(&self) -> String {
        self.body
            .split_inclusive('\n')
            .map(|line| self.shown(line))
            .collect()
    }
}

impl Line {
    /// With its here-documents, as a shell or a Dockerfile would have it.
    pub fn with_documents(&self, start: &str) -> String {
        let documents = self
            .documents
            .iter()
            .map(|it| format!("\n{}{}", it.body, it.name));
        start.to_owned() + &String::from_iter(documents)
    }
}

/// The line without the mark that continues it. `None` if it has none.
fn continued(line: &str, escape: char) -> Option<&str> {
    let start = line.trim_end_matches([' ', '\t']).strip_suffix(escape)?;
    (!start.ends_with(escape)).then_some(start)
}

fn is_blank(line: &str) -> bool {
    line.trim_start()
        .chars()
        .next()
        .is_none_or(|first| first == '#')
}

pub fn split(text: &str, escape: char, most: usize) -> Result<Vec<Line>> {
    let physical = Vec::from_iter(text.lines());
    let (mut next, mut lines) = (0, Vec::new());
    while let Some(first) = physical.get(next) {
        next += 1;
        if is_blank(first) {
            continue;
        }
        let number = next;
        if lines.len() == most {
            return Err(
                Fault::invalid(format!("there are more than {most} instructions")).at(number),
            );
        }
        let (mut text, mut piece) = (String::new(), first.trim_start());
        while let Some(start) = continued(piece, escape) {
            text += start;
            next += physical[next..]
                .iter()
                .take_while(|line| is_blank(line))
                .count();
            piece = physical.get(next).copied().unwrap_or_default();
            next = physical.len().min(next + 1);
        }
        text += piece;
        text.truncate(text.trim_end().len());
        let mut documents = Vec::new();
        for (mut document, is_certain) in begun_in(&text) {
            let rest = &physical[next..];
            match rest
                .iter()
                .position(|line| document.shown(line).trim_end() == document.name)
            {
                Some(length) => {
                    document
                        .body
                        .extend(rest[..length].iter().flat_map(|line| [line, "\n"]));
                    documents.push(document);
                    next += length + 1;
                }
                None if is_certain => {
                    let name = document.name;
                    return Err(
                        Fault::invalid(format!("the here-document {name} has no end")).at(number),
                    );
                }
                None => {}
            }
        }
        lines.extend((!text.is_empty()).then_some(Line {
            number,
            text,
            documents,
        }));
    }
    Ok(lines)
}

/// Each with whether it is sure to be one. `<< 2` may be a shift.
fn begun_in(text: &str) -> Vec<(HereDocument, bool)> {
    let words = split_raw(text, '\\');
    let is = |word: &str, keyword: &str| word.eq_ignore_ascii_case(keyword);
    let mut rest = words.iter().copied().skip_while(|word| is(word, "ONBUILD"));
    let takes_them = rest
        .next()
        .is_some_and(|word| ["RUN", "COPY", "ADD"].iter().any(|it| is(word, it)));
    let mut begun = Vec::new();
    while let Some(word) = rest.next().filter(|_| takes_them) {
        begun.extend(match word {
            "<<" | "<<-" => {
                let joined = format!("{word}{}", rest.next().unwrap_or_default());
                HereDocument::begun_by(&joined).map(|it| (it, false))
            }
            _ => HereDocument::begun_by(word).map(|it| (it, true)),
        });
    }
    begun
}
