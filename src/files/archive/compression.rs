//! Undoes gzip, zstd, xz and bzip2, which are known by their first bytes.

use std::io::{self, BufRead, BufReader, Read};

use bzip2::bufread::BzDecoder;
use flate2::bufread::GzDecoder;
use liblzma::{bufread::XzDecoder, stream::Stream};

use super::{damaged, is_tar, peek};
use crate::files::error::Result;

/// Of the zeros after a member, with which a tar that writes to a pipe fills its last block.
const MAX_PADDING_BYTES: usize = 16 << 20;
/// As for zstd. `xz -9` needs 65 MiB.
const MAX_XZ_MEMORY_BYTES: u64 = 128 << 20;

/// Also tells whether there was any compression.
pub fn decompress<'a>(input: impl Read + 'a) -> Result<(Box<dyn Read + 'a>, bool)> {
    let (start, input) = peek(input)?;
    let input = BufReader::with_capacity(128 << 10, input);
    let first = match start[..] {
        _ if is_tar(&start) => return Ok((Box::new(input), false)),
        [0x1f, 0x8b, ..] => Member::gzip(input),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Member::zstd(input).map_err(damaged)?
        }
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Member::xz(input).map_err(damaged)?,
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => Member::bzip2(input),
        _ => return Ok((Box::new(input), false)),
    };
    Ok((Box::new(Members(Some(first))), true))
}

/// One of the parts, each compressed by itself, that a file is made of.
enum Member<R> {
    Gzip(Box<GzDecoder<R>>),
    Zstd(zstd::Decoder<'static, R>),
    Xz(XzDecoder<R>),
    Bzip2(BzDecoder<R>),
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

    fn xz(input: R) -> io::Result<Self> {
        let stream = Stream::new_stream_decoder(MAX_XZ_MEMORY_BYTES, 0)?;
        Ok(Self::Xz(XzDecoder::new_stream(input, stream)))
    }

    fn bzip2(input: R) -> Self {
        Self::Bzip2(BzDecoder::new(input))
    }

    /// For one that has been read to its end.
    fn next(self) -> io::Result<Option<Self>> {
        match self {
            Self::Gzip(done) => Ok(past_zeros(done.into_inner())?.map(Self::gzip)),
            Self::Zstd(done) => past_zeros(done.finish())?.map(Self::zstd).transpose(),
            Self::Xz(done) => past_zeros(done.into_inner())?.map(Self::xz).transpose(),
            Self::Bzip2(done) => Ok(past_zeros(done.into_inner())?.map(Self::bzip2)),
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
                Some(Member::Xz(member)) => member.read(buffer)?,
                Some(Member::Bzip2(member)) => member.read(buffer)?,
                None => return Ok(0),
            };
            if read > 0 || buffer.is_empty() {
                return Ok(read);
            }
            self.0 = self.0.take().map_or(Ok(None), Member::next)?;
        }
    }
}
