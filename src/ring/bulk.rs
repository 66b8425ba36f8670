//! Copies regular files on a tokio-uring thread, away from the engine's ring.
//!
//! tokio-uring cannot cancel an operation, and frees buffers that are in flight when its runtime is
//! dropped. So a job always runs to its end, whether or not its caller still waits, and the thread,
//! which starts on first use, lasts as long as the process. Never give it a pipe or a socket.

use std::{
    fs::File,
    io,
    sync::{Mutex, PoisonError},
    thread,
};

use tokio::sync::{mpsc, oneshot};
use tokio_uring::buf::BoundedBuf;

use super::driver::RETRIES;

const CHUNK_BYTES: u64 = 256 << 10;

type Job = Box<dyn FnOnce() + Send>;

static QUEUE: Mutex<Option<mpsc::UnboundedSender<Job>>> = Mutex::new(None);

/// Copies the first `length` bytes of `from`, and blocks until nothing more will be written.
/// `before_chunk` is told how many are done, and ends the copy by failing.
pub fn copy(
    from: &File,
    to: &File,
    length: u64,
    before_chunk: impl Fn(u64) -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let files = [from.try_clone()?, to.try_clone()?];
    let answer = submit(move || async move {
        let [from, to] = files.map(tokio_uring::fs::File::from_std);
        let copied = copy_chunks(&from, &to, length, before_chunk).await;
        // A file that is still open for writing cannot be executed.
        copied.and(to.close().await).and(from.close().await)
    });
    answer?.blocking_recv().map_err(io::Error::other)?
}

async fn copy_chunks(
    from: &tokio_uring::fs::File,
    to: &tokio_uring::fs::File,
    length: u64,
    before_chunk: impl Fn(u64) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(length.min(CHUNK_BYTES) as usize);
    let mut done = 0;
    while done < length {
        before_chunk(done)?;
        let wanted = (length - done).min(CHUNK_BYTES) as usize;
        let (read, chunk) = retrying(buffer.slice(..wanted), |it| from.read_at(it, done)).await;
        let read = read?;
        if read == 0 {
            return Err(io::Error::other("the file shrank while it was copied"));
        }
        let chunk = chunk.into_inner().slice(..read);
        let (written, chunk) = retrying(chunk, |it| to.write_all_at(it, done)).await;
        written?;
        buffer = chunk.into_inner();
        done += read as u64;
    }
    Ok(())
}

/// Makes `operation` again if the kernel cancels it unasked; see [`RETRIES`].
async fn retrying<T, B, F>(mut buffer: B, operation: impl Fn(B) -> F) -> (io::Result<T>, B)
where
    F: Future<Output = (io::Result<T>, B)>,
{
    for _ in 0..RETRIES {
        match operation(buffer).await {
            (Err(error), back) if error.raw_os_error() == Some(libc::ECANCELED) => buffer = back,
            ended => return ended,
        }
    }
    operation(buffer).await
}

fn submit<F>(job: impl FnOnce() -> F + Send + 'static) -> io::Result<oneshot::Receiver<F::Output>>
where
    F: Future<Output: Send> + 'static,
{
    let (reply, answer) = oneshot::channel();
    let job = Box::new(move || {
        tokio_uring::spawn(async move { drop(reply.send(job().await)) });
    });
    let mut queue = QUEUE.lock().unwrap_or_else(PoisonError::into_inner);
    let queue = match &mut *queue {
        Some(queue) => queue,
        empty => empty.insert(start()?),
    };
    match queue.send(job) {
        Ok(()) => Ok(answer),
        Err(_) => Err(io::Error::other("the thread for file work has ended")),
    }
}

fn start() -> io::Result<mpsc::UnboundedSender<Job>> {
    let (queue, mut jobs) = mpsc::unbounded_channel::<Job>();
    let (report, started) = std::sync::mpsc::channel();
    thread::Builder::new().name("bulk".into()).spawn(move || {
        match tokio_uring::Runtime::new(&tokio_uring::builder()) {
            Err(error) => drop(report.send(Err(error))),
            Ok(runtime) => runtime.block_on(async {
                drop(report.send(Ok(())));
                while let Some(job) = jobs.recv().await {
                    job();
                }
            }),
        }
    })?;
    started.recv().map_err(io::Error::other)??;
    Ok(queue)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    fn file_of(bytes: &[u8]) -> File {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).unwrap();
        file
    }

    #[test]
    fn only_an_unasked_cancel_is_retried_and_not_for_ever() {
        let tries_until_end = |errno, failures: u8| {
            let operation = |tries: u8| async move {
                let error = io::Error::from_raw_os_error(errno);
                (
                    if tries < failures { Err(error) } else { Ok(()) },
                    tries + 1,
                )
            };
            let (result, tries) = crate::ring::block_on(retrying(0, operation)).unwrap();
            (result.is_ok(), tries)
        };
        assert_eq!(tries_until_end(libc::ECANCELED, 3), (true, 4));
        assert_eq!(tries_until_end(libc::ECANCELED, 255), (false, RETRIES + 1));
        assert_eq!(tries_until_end(libc::EIO, 3), (false, 1));
    }

    #[test]
    fn a_copy_takes_exactly_its_length_or_fails() {
        let mut random = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = (0..700_000).map(|_| random.u8(..)).collect();
        let (from, mut to) = (file_of(&bytes), file_of(b""));
        copy(&from, &to, 600_001, |_| Ok(())).unwrap();
        let mut copied = Vec::new();
        to.read_to_end(&mut copied).unwrap();
        assert!(copied == bytes[..600_001]);
        assert!(copy(&from, &to, 700_001, |_| Ok(())).is_err());
    }
}
