//! One line of a log: the CRC-32 of the JSON in eight hexadecimal digits, a space, and the JSON.

use serde::{Serialize, de::DeserializeOwned};

const PREFIX_BYTES: usize = 9;

/// Appends `value` to `buffer` as a line.
pub fn encode(value: &impl Serialize, buffer: &mut Vec<u8>) -> serde_json::Result<()> {
    let start = buffer.len();
    buffer.extend_from_slice(&[b' '; PREFIX_BYTES]);
    serde_json::to_writer(&mut *buffer, value).inspect_err(|_| buffer.truncate(start))?;
    end_line(buffer, start);
    Ok(())
}

/// As [`encode`], for a value that is JSON already: `parts`, one after the other.
pub fn encode_json(parts: &[&[u8]], buffer: &mut Vec<u8>) {
    let start = buffer.len();
    buffer.extend_from_slice(&[b' '; PREFIX_BYTES]);
    parts.iter().for_each(|part| buffer.extend_from_slice(part));
    end_line(buffer, start);
}

fn end_line(buffer: &mut Vec<u8>, start: usize) {
    let sum = crc32fast::hash(&buffer[start + PREFIX_BYTES..]);
    hex::encode_to_slice(sum.to_be_bytes(), &mut buffer[start..start + 8])
        .expect("four bytes are eight digits");
    buffer.push(b'\n');
}

#[derive(Debug, thiserror::Error)]
pub enum BadLine {
    #[error("too short")]
    TooShort,
    #[error("wrong checksum")]
    Checksum,
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

/// Reads a line, with or without its line feed.
pub fn decode<T: DeserializeOwned>(line: &[u8]) -> Result<T, BadLine> {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let (sum, json) = line
        .split_at_checked(PREFIX_BYTES)
        .ok_or(BadLine::TooShort)?;
    if sum != format!("{:08x} ", crc32fast::hash(json)).as_bytes() {
        return Err(BadLine::Checksum);
    }
    Ok(serde_json::from_slice(json)?)
}
