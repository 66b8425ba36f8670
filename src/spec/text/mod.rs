//! The one way to read what people save as text: UTF-8, or UTF-16 with its byte order mark, with any
//! line ending, and never without a bound on its size.

use std::{borrow::Cow, fs::File, io::Read, path::Path};

use encoding_rs::{Decoder, DecoderResult, UTF_8};

use super::{Size, SpecError, cause};

const BOM: char = '\u{feff}';

fn not_text() -> SpecError {
    SpecError("it is not UTF-8, or UTF-16 with a byte order mark: save it as UTF-8".into())
}

/// A whole document, without its byte order mark and with `\n` for every line ending.
pub fn decode(bytes: &[u8]) -> Result<String, SpecError> {
    let (text, _, replaced) = UTF_8.decode(bytes);
    // A replaced character would silently change a command or a path.
    if replaced || text.contains('\0') {
        return Err(not_text());
    }
    Ok(match text.contains('\r') {
        true => text.replace("\r\n", "\n").replace('\r', "\n"),
        false => text.into(),
    })
}

/// [`decode`]s a file of at most `max_bytes`. The error names the file.
pub fn read_file(path: &Path, max_bytes: usize) -> Result<String, SpecError> {
    read_opened(File::open(path), path, max_bytes)
}

/// For a caller that looks at the result of opening `path` first.
pub(crate) fn read_opened(
    file: std::io::Result<File>,
    path: &Path,
    max_bytes: usize,
) -> Result<String, SpecError> {
    let read = || {
        let mut bytes = Vec::new();
        file.and_then(|file| file.take(max_bytes as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| SpecError(cause(&error)))?;
        if bytes.len() > max_bytes {
            let limit = Size(max_bytes as u64);
            return Err(SpecError(format!("it is larger than the limit of {limit}")));
        }
        decode(&bytes)
    };
    read().map_err(|reason| SpecError(format!("cannot read {path:?}: {reason}")))
}

/// Users' text with escapes for whatever a terminal would act on instead of showing.
pub fn printable(text: &str) -> Cow<'_, str> {
    let reorders = |c| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let acts = |c: char| c.is_control() || reorders(c);
    if !text.contains(acts) {
        return text.into();
    }
    let shown = |c: char| match acts(c) {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    text.chars().map(shown).collect()
}

/// The known name that `given` is most likely a slip for, if it is like any.
pub fn nearest<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    const ALIKE: f64 = 0.75;
    let given: String = given.chars().take(64).collect();
    let scored = known
        .into_iter()
        .map(|name| (strsim::jaro_winkler(name, &given), name));
    let (likeness, name) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (likeness >= ALIKE).then_some(name)
}

/// A line that is not blank, without the space around it.
#[derive(Debug, PartialEq)]
pub struct Line {
    /// From 1, as an editor counts.
    pub number: u64,
    /// A line that is too long or not text is an error of its own; those after it are still read.
    pub text: Result<String, SpecError>,
}

/// Cuts a stream that arrives in pieces into [`Line`]s. It holds one piece and one line at most,
/// provided that the lines are taken after each piece.
pub struct Splitter {
    max_line_bytes: usize,
    /// None once the input has ended.
    decoder: Option<Decoder>,
    /// A NUL stands for what could not be decoded.
    buffer: String,
    /// Where the current line starts, and how far it is known to have no end.
    start: usize,
    scanned: usize,
    lines_ended: u64,
    after_carriage_return: bool,
    /// The current line was reported as too long, and the rest of it is dropped.
    skipping: bool,
    keeps_spaces: bool,
}

impl Splitter {
    pub fn new(max_line_bytes: usize) -> Self {
        Self {
            max_line_bytes,
            decoder: Some(UTF_8.new_decoder()),
            buffer: String::new(),
            start: 0,
            scanned: 0,
            lines_ended: 0,
            after_carriage_return: false,
            skipping: false,
            keeps_spaces: false,
        }
    }

    /// Leaves the space around a line that is not blank, which may be part of a file's name.
    pub fn keep_spaces(&mut self) {
        self.keeps_spaces = true;
    }

    pub fn push(&mut self, piece: &[u8]) {
        self.buffer.drain(..self.start);
        self.scanned -= self.start;
        self.start = 0;
        self.append(piece, false);
    }

    /// No more will be pushed, so a last line needs no ending.
    pub fn end(&mut self) {
        self.append(&[], true);
        self.decoder = None;
    }

    fn append(&mut self, mut bytes: &[u8], last: bool) {
        while let Some(decoder) = &mut self.decoder {
            self.buffer.reserve(bytes.len() + size_of::<char>());
            let (result, read) =
                decoder.decode_to_string_without_replacement(bytes, &mut self.buffer, last);
            bytes = &bytes[read..];
            match result {
                DecoderResult::InputEmpty => return,
                DecoderResult::OutputFull => {}
                DecoderResult::Malformed(..) => self.buffer.push('\0'),
            }
        }
    }

    /// `None` until more is pushed, or for good after [`end`](Self::end).
    pub fn next_line(&mut self) -> Option<Line> {
        while let Some(next) = self.buffer[self.scanned..].chars().next() {
            let end = self.scanned;
            self.scanned += next.len_utf8();
            let after_return = std::mem::replace(&mut self.after_carriage_return, next == '\r');
            let line = match next {
                '\n' if after_return => {
                    self.start = self.scanned;
                    None
                }
                '\n' | '\r' => self.cut(end),
                _ => self.refuse_if_long(),
            };
            if line.is_some() {
                return line;
            }
        }
        match self.decoder {
            Some(_) => None,
            None => self.cut(self.scanned),
        }
    }

    fn refuse_if_long(&mut self) -> Option<Line> {
        if !self.skipping && self.scanned - self.start <= self.max_line_bytes {
            return None;
        }
        self.start = self.scanned;
        let limit = Size(self.max_line_bytes as u64);
        (!std::mem::replace(&mut self.skipping, true)).then(|| Line {
            number: self.lines_ended + 1,
            text: Err(SpecError(format!("it is longer than the limit of {limit}"))),
        })
    }

    fn cut(&mut self, end: usize) -> Option<Line> {
        let line = &self.buffer[self.start..end];
        self.start = self.scanned;
        self.lines_ended += 1;
        self.skipping = false;
        // Files that were joined with `cat` have marks in the middle.
        let trimmed = line.trim_matches(|c: char| c.is_whitespace() || c == BOM);
        let line = if self.keeps_spaces {
            line.trim_matches(BOM)
        } else {
            trimmed
        };
        (!trimmed.is_empty()).then(|| Line {
            number: self.lines_ended,
            text: (!line.contains('\0'))
                .then(|| line.into())
                .ok_or_else(not_text),
        })
    }
}

/// The lines of a file or pipe, each as soon as it is complete.
#[cfg(any(test, feature = "internals"))]
pub fn lines(
    mut input: impl Read,
    max_line_bytes: usize,
) -> impl Iterator<Item = std::io::Result<Line>> {
    let mut splitter = Splitter::new(max_line_bytes);
    let mut piece = vec![0; 64 << 10];
    std::iter::from_fn(move || {
        loop {
            match splitter.next_line() {
                None if splitter.decoder.is_some() => {}
                line => return line.map(Ok),
            }
            match input.read(&mut piece) {
                Ok(0) => splitter.end(),
                Ok(count) => splitter.push(&piece[..count]),
                Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
                Err(error) => return Some(Err(error)),
            }
        }
    })
}

#[cfg(test)]
mod tests;
