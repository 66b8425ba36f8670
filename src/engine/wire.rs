//! JSON Lines on a socket, written in batches.

use std::{io, os::fd::AsRawFd, path::PathBuf};

use serde::Serialize;
use tokio::{io::AsyncWriteExt, net::unix::OwnedWriteHalf, sync::mpsc};

use super::protocol::SOCKET;

/// Bounds one write.
pub const BATCH_BYTES: usize = 256 << 10;

pub fn push_line(buffer: &mut Vec<u8>, value: &impl Serialize) -> io::Result<()> {
    let start = buffer.len();
    serde_json::to_writer(&mut *buffer, value).inspect_err(|_| buffer.truncate(start))?;
    buffer.push(b'\n');
    Ok(())
}

/// Writes what `queue` yields until it is closed, with one system call for all that is waiting.
pub async fn write_lines<T: Serialize>(
    mut queue: mpsc::UnboundedReceiver<T>,
    mut socket: OwnedWriteHalf,
) -> io::Result<()> {
    let mut buffer = Vec::new();
    while let Some(first) = queue.recv().await {
        push_line(&mut buffer, &first)?;
        while let Some(Ok(next)) = (buffer.len() < BATCH_BYTES).then(|| queue.try_recv()) {
            push_line(&mut buffer, &next)?;
        }
        socket.write_all(&buffer).await?;
        buffer.clear();
        buffer.shrink_to(BATCH_BYTES);
    }
    Ok(())
}

/// A path to the socket in an engine's folder that fits a socket address, however deep that is.
pub fn socket_in(folder: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()).into()
}
