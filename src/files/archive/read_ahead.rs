//! Decompresses and hashes on a second thread, while the first one writes the files.

use std::{
    io::{self, Cursor, Read},
    sync::mpsc::{Receiver, SyncSender, sync_channel},
    thread,
};

use super::{Ending, decompress};
use crate::{
    files::{
        digest::{Digest, Hashing},
        error::{Result, failure},
    },
    spec::Stage,
};

const PIECE_BYTES: u64 = 256 << 10;
/// A run of small files takes the writer far longer than the reader, and a large file the opposite.
const PIECES_AHEAD: usize = 64;

/// The plain content of an archive.
pub struct ReadAhead {
    pieces: Receiver<io::Result<Vec<u8>>>,
    piece: Cursor<Vec<u8>>,
}

/// Gives the digest of the content, all of which `unpack` has to read.
pub fn read_ahead(
    input: impl Read + Send,
    unpack: impl FnOnce(ReadAhead, Ending) -> Result<()>,
) -> Result<Digest> {
    let (sender, pieces) = sync_channel(PIECES_AHEAD);
    let (tell_ending, ending) = sync_channel(1);
    let read = move || {
        let (content, is_compressed) = decompress(input)?;
        let _ = tell_ending.send(Ending::of(is_compressed));
        Ok(send_all(Hashing::new(content), sender))
    };
    thread::scope(|scope| {
        let reader = thread::Builder::new().spawn_scoped(scope, read);
        let reader = reader.map_err(Stage::Provisioning.cannot("start a thread"))?;
        if let Ok(ending) = ending.recv() {
            let piece = Cursor::default();
            unpack(ReadAhead { pieces, piece }, ending)?;
        }
        (reader.join()).unwrap_or_else(|_| Err(failure("cannot decompress it")))
    })
}

fn send_all(mut content: Hashing<impl Read>, pieces: SyncSender<io::Result<Vec<u8>>>) -> Digest {
    loop {
        let mut piece = Vec::with_capacity(PIECE_BYTES as usize);
        let read = content.by_ref().take(PIECE_BYTES).read_to_end(&mut piece);
        let is_last = piece.len() < PIECE_BYTES as usize;
        let is_taken = pieces.send(Ok(piece)).is_ok();
        if let Err(error) = read {
            let _ = pieces.send(Err(error));
        }
        if is_last || !is_taken {
            return content.digest();
        }
    }
}

impl Read for ReadAhead {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.position() == self.piece.get_ref().len() as u64 {
            match self.pieces.recv() {
                Ok(piece) => self.piece = Cursor::new(piece?),
                Err(_) => break,
            }
        }
        self.piece.read(buffer)
    }
}
