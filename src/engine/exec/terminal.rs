//! What the holder of a terminal's master does besides reading and writing.

use std::{io, os::fd::AsFd};

use bytes::Bytes;
use rustix::termios::{SpecialCodeIndex, Winsize, tcgetattr, tcsetwinsize};

use crate::{ring::Fd, spec::blueprint::TerminalSize};

/// A terminal that has been hung up needs no size.
pub fn resize(master: impl AsFd, size: TerminalSize) {
    let size = Winsize {
        ws_row: size.rows,
        ws_col: size.columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    let _ = tcsetwinsize(master, size);
}

/// Types the end-of-file key twice, since after an unfinished line the first only sends that line.
pub async fn end_input(master: &Fd) -> io::Result<()> {
    let key = tcgetattr(master)?.special_codes[SpecialCodeIndex::VEOF];
    master.write_all(Bytes::from(vec![key; 2])).await
}
