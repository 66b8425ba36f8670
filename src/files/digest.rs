//! A reader or writer that takes the digest of what passes through it.

use std::io;

use sha2::{Digest as _, Sha256};

pub use crate::spec::Digest;

pub struct Hashing<R>(R, Sha256);

impl<R> Hashing<R> {
    pub fn new(input: R) -> Self {
        Self(input, Sha256::new())
    }

    /// Of what has passed so far.
    pub fn digest(self) -> Digest {
        self.1.into()
    }
}

impl<R: io::Read> Hashing<R> {
    /// Reads the rest, and gives the digest of it all.
    pub fn finish(mut self) -> io::Result<Digest> {
        io::copy(&mut self, &mut io::sink())?;
        Ok(self.digest())
    }
}

impl<R: io::Read> io::Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(buffer)?;
        self.1.update(&buffer[..read]);
        Ok(read)
    }
}

impl<W: io::Write> io::Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.write(bytes)?;
        self.1.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
