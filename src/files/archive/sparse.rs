//! Where the data of a sparse file lies, in the four forms that GNU tar has had for saying so.

use std::io::{self, Read};

use tar::{GnuExtSparseHeader, GnuHeader, GnuSparseHeader};

use super::{
    damaged,
    tar::{BLOCK, decimal, malformed},
};
use crate::files::error::{Result, failure};

const MAX_EXTENTS: usize = 1_000_000;
/// The digits of the largest 64-bit number.
const MAX_DIGITS: usize = 20;

/// A run of data between holes. The archive holds only these, one after another.
pub struct Extent {
    pub offset: u64,
    pub length: u64,
}

pub struct Map {
    /// Of the file, holes included.
    pub size: u64,
    /// In order, and within the size.
    pub extents: Vec<Extent>,
}

impl Map {
    /// The GNU form: in the header, and in as many blocks after it as it takes.
    pub fn of_gnu(header: &GnuHeader, input: &mut impl Read) -> Result<Self> {
        let mut map = Self::new(header.real_size().map_err(damaged)?);
        map.add_fields(&header.sparse)?;
        let mut more = header.is_extended();
        while more {
            let mut block = GnuExtSparseHeader::new();
            input.read_exact(block.as_mut_bytes()).map_err(damaged)?;
            if block.sparse[0].is_empty() {
                return Err(bad());
            }
            map.add_fields(&block.sparse)?;
            more = block.is_extended();
        }
        Ok(map)
    }

    /// The PAX forms 0.0 and 0.1: offsets and lengths in turn, from the extended header.
    pub fn of_numbers<'a>(size: u64, mut numbers: impl Iterator<Item = &'a [u8]>) -> Result<Self> {
        let mut map = Self::new(size);
        while let Some(offset) = numbers.next() {
            let extent = decimal(offset).zip(numbers.next().and_then(decimal));
            let (offset, length) = extent.ok_or_else(bad)?;
            map.add(offset, length)?;
        }
        Ok(map)
    }

    /// The PAX form 1.0: a count and the same numbers, a line each, in whole blocks before the data.
    pub fn of_lines(size: u64, input: &mut impl Read) -> Result<Self> {
        let mut block = [0; BLOCK];
        let mut at = BLOCK;
        let mut number = || {
            let mut line = Vec::new();
            while line.len() <= MAX_DIGITS {
                if at == BLOCK {
                    input.read_exact(&mut block).map_err(damaged)?;
                    at = 0;
                }
                at += 1;
                match block[at - 1] {
                    b'\n' => return decimal(&line).ok_or_else(bad),
                    digit => line.push(digit),
                }
            }
            Err(bad())
        };
        let mut map = Self::new(size);
        for _ in 0..number()? {
            map.add(number()?, number()?)?;
        }
        Ok(map)
    }

    /// Fails unless the extents are exactly the `stored_bytes` that the archive has for them.
    pub fn holding(self, stored_bytes: u64) -> Result<Self> {
        let mapped: u64 = self.extents.iter().map(|extent| extent.length).sum();
        (mapped == stored_bytes).then_some(self).ok_or_else(bad)
    }

    fn new(size: u64) -> Self {
        let extents = Vec::new();
        Self { size, extents }
    }

    fn add_fields(&mut self, fields: &[GnuSparseHeader]) -> Result<()> {
        for field in fields.iter().take_while(|field| !field.is_empty()) {
            let read = || io::Result::Ok((field.offset()?, field.length()?));
            let (offset, length) = read().map_err(damaged)?;
            self.add(offset, length)?;
        }
        Ok(())
    }

    fn add(&mut self, offset: u64, length: u64) -> Result<()> {
        if self.extents.len() == MAX_EXTENTS {
            return Err(failure(format!(
                "a sparse file has over {MAX_EXTENTS} parts (make the archive without --sparse)"
            )));
        }
        let start = (self.extents.last()).map_or(0, |last| last.offset + last.length);
        if offset < start || offset.checked_add(length).is_none_or(|end| end > self.size) {
            return Err(bad());
        }
        self.extents.push(Extent { offset, length });
        Ok(())
    }
}

fn bad() -> crate::spec::Failure {
    malformed("sparse")
}
