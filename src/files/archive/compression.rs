//! Undoes gzip and zstd, which are known by their first bytes.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::GzDecoder;

use super::{damaged, is_tar, peek};
use crate::files::error::{Result, failure};

/// Of the zeros after a member, with which a tar that writes to a pipe fills its last block.
const MAX_PADDING_BYTES: usize = 16 << 20;

/// Also tells whether there was any compression.
pub fn decompress<'a>(input: impl Read + 'a) -> Result<(Box<dyn Read + 'a>, bool)> {
    let (start, input) = peek(input)?;
    let input = BufReader::with_capacity(128 << 10, input);
    let unsupported = |name| {
        Err(failure(format!(
            "{name} compression is not supported (use gzip or zstd)"
        )))
    };
    let first = match start[..] {
        _ if is_tar(&start) => return Ok((Box::new(input), false)),
        [0x1f, 0x8b, ..] => Member::gzip(input),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Member::zstd(input).map_err(damaged)?
        }
        [0xfd, b'7', b'z', b'X', b'Z', ..] => return unsupported("xz"),
        [b'B', b'Z', b'h', ..] => return unsupported("bzip2"),
        _ => return Ok((Box::new(input), false)),
    };
    Ok((Box::new(Members(Some(first))), true))
}

/// One of the parts, each compressed by itself, that a file is made of.
enum Member<R> {
    Gzip(Box<GzDecoder<R>>),
    Zstd(zstd::Decoder<'static, R>),
}

impl<R: BufRead> Member<R> {
    fn gzip(input: R) -> Self {
        Self::Gzip(GzDecoder::new(input).into())
    }

    fn zstd(input: R) -> io::Result<Self> {
        Ok(Self::Zstd(
            zstd::Decoder::with_buffer(input)?.single_frame(),
        ))
    }

    /// For one that has been read to its end.
    fn next(self) -> io::Result<Option<Self>> {
        match self {
            Self::Gzip(done) => Ok(past_zeros(done.into_inner())?.map(Self::gzip)),
            Self::Zstd(done) => past_zeros(done.finish())?.map(Self::zstd).transpose(),
        }
    }
}

/// Gives `input` back if anything else follows.
fn past_zeros<R: BufRead>(mut input: R) -> io::Result<Option<R>> {
    let mut skipped = 0;
    while skipped <= MAX_PADDING_BYTES {
        let ahead = input.fill_buf()?;
        let zeros = ahead.iter().take_while(|byte| **byte == 0).count();
        if zeros == 0 {
            return Ok((!ahead.is_empty()).then_some(input));
        }
        input.consume(zeros);
        skipped += zeros;
    }
    Err(io::Error::other("over 16 MiB of zeros follow its end"))
}

struct Members<R>(Option<Member<R>>);

impl<R: BufRead> Read for Members<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = match &mut self.0 {
                Some(Member::Gzip(member)) => member.read(buffer)?,
                Some(Member::Zstd(member)) => member.read(buffer)?,
                None => return Ok(0),
            };
            if read > 0 || buffer.is_empty() {
                return Ok(read);
            }
            self.0 = self.0.take().map_or(Ok(None), Member::next)?;
        }
    }
}
