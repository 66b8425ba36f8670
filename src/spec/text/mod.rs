//! The one way to read what people save as text: UTF-8 or UTF-16, with or without a byte order
//! mark, with any line ending, and never without a bound on its size.

use std::{borrow::Cow, fs::File, io::Read, path::Path};

use super::{Size, SpecError, cause};

const BOM: char = '\u{feff}';

#[derive(Clone, Copy, Debug, PartialEq)]
enum Encoding {
    Utf8,
    Utf16 { big_endian: bool },
}

impl Encoding {
    /// Without a mark, UTF-16 shows by the zero byte of its first character.
    fn of(start: &[u8]) -> Self {
        match start {
            [0xff, 0xfe, ..] | [1..0x80, 0, ..] => Self::Utf16 { big_endian: false },
            [0xfe, 0xff, ..] | [0, 1..0x80, ..] => Self::Utf16 { big_endian: true },
            _ => Self::Utf8,
        }
    }

    fn width(self) -> usize {
        if self == Self::Utf8 { 1 } else { 2 }
    }

    fn unit(self, bytes: &[u8]) -> u16 {
        match self {
            Self::Utf8 => bytes[0].into(),
            Self::Utf16 { big_endian: true } => u16::from_be_bytes([bytes[0], bytes[1]]),
            Self::Utf16 { big_endian: false } => u16::from_le_bytes([bytes[0], bytes[1]]),
        }
    }

    /// Strict, since a replaced character would silently change a command or a path.
    fn decode(self, bytes: &[u8]) -> Result<String, SpecError> {
        let text = match self {
            Self::Utf8 => str::from_utf8(bytes).ok().map(str::to_owned),
            _ if !bytes.len().is_multiple_of(2) => None,
            _ => {
                let units = bytes.chunks_exact(2).map(|pair| self.unit(pair));
                char::decode_utf16(units).map(Result::ok).collect()
            }
        };
        text.filter(|text| !text.contains('\0'))
            .ok_or_else(|| SpecError("it is not UTF-8 or UTF-16 text: save it as UTF-8".into()))
    }
}

/// A whole document, without its byte order mark and with `\n` for every line ending.
pub fn decode(bytes: &[u8]) -> Result<String, SpecError> {
    let mut text = Encoding::of(bytes).decode(bytes)?;
    if text.starts_with(BOM) {
        text.remove(0);
    }
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n");
    }
    Ok(text)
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
    encoding: Option<Encoding>,
    buffer: Vec<u8>,
    /// Where the current line starts, and how far it is known to have no end.
    start: usize,
    scanned: usize,
    lines_ended: u64,
    after_carriage_return: bool,
    /// The current line was reported as too long, and the rest of it is dropped.
    skipping: bool,
    ended: bool,
}

impl Splitter {
    pub fn new(max_line_bytes: usize) -> Self {
        Self {
            max_line_bytes,
            encoding: None,
            buffer: Vec::new(),
            start: 0,
            scanned: 0,
            lines_ended: 0,
            after_carriage_return: false,
            skipping: false,
            ended: false,
        }
    }

    pub fn push(&mut self, piece: &[u8]) {
        self.buffer.drain(..self.start);
        self.scanned -= self.start;
        self.start = 0;
        self.buffer.extend_from_slice(piece);
    }

    /// No more will be pushed, so a last line needs no ending.
    pub fn end(&mut self) {
        self.ended = true;
    }

    /// `None` until more is pushed, or for good after [`end`](Self::end).
    pub fn next_line(&mut self) -> Option<Line> {
        if self.encoding.is_none() && self.buffer.len() < 2 && !self.ended {
            return None;
        }
        let encoding = *self.encoding.get_or_insert(Encoding::of(&self.buffer));
        let width = encoding.width();
        while let Some(bytes) = self.buffer.get(self.scanned..self.scanned + width) {
            let unit = u8::try_from(encoding.unit(bytes));
            let end = self.scanned;
            self.scanned += width;
            let after_return =
                std::mem::replace(&mut self.after_carriage_return, unit == Ok(b'\r'));
            let line = match unit {
                Ok(b'\n') if after_return => {
                    self.start = self.scanned;
                    None
                }
                Ok(b'\n' | b'\r') => self.cut(encoding, end),
                _ => self.refuse_if_long(width),
            };
            if line.is_some() {
                return line;
            }
        }
        if !self.ended {
            return None;
        }
        self.scanned = self.buffer.len();
        self.cut(encoding, self.scanned)
    }

    fn refuse_if_long(&mut self, width: usize) -> Option<Line> {
        if !self.skipping && self.scanned - self.start <= self.max_line_bytes * width {
            return None;
        }
        self.start = self.scanned;
        let limit = Size(self.max_line_bytes as u64);
        (!std::mem::replace(&mut self.skipping, true)).then(|| Line {
            number: self.lines_ended + 1,
            text: Err(SpecError(format!("it is longer than the limit of {limit}"))),
        })
    }

    fn cut(&mut self, encoding: Encoding, end: usize) -> Option<Line> {
        let bytes = &self.buffer[self.start..end];
        self.start = self.scanned;
        self.lines_ended += 1;
        self.skipping = false;
        // Files that were joined with `cat` have marks in the middle.
        let blank = |c: char| c.is_whitespace() || c == BOM;
        let text = (encoding.decode(bytes)).map(|text| text.trim_matches(blank).to_owned());
        (text.as_deref() != Ok("")).then_some(Line {
            number: self.lines_ended,
            text,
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
                None if !splitter.ended => {}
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
