//! A passing lack of descriptors, memory or threads. What fails of it says nothing about the file.

use std::{io, time::Duration};

use tokio::time::{Instant, sleep};

const PAUSE: Duration = Duration::from_millis(50);

/// The kernel cancels a ring operation for which it cannot start a thread.
pub fn is_shortage(errno: Option<i32>) -> bool {
    matches!(
        errno,
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ECANCELED)
    )
}

/// Takes a shortage out of `result`, so that any other error may be read as an answer.
pub fn apart<T>(result: io::Result<T>) -> io::Result<io::Result<T>> {
    match result {
        Err(error) if is_shortage(error.raw_os_error()) => Err(error),
        result => Ok(result),
    }
}

/// Repeats `attempt` while it meets a shortage, for at most `timeout`.
pub async fn retry<T, F>(timeout: Duration, mut attempt: impl FnMut() -> F) -> io::Result<T>
where
    F: Future<Output = io::Result<T>>,
{
    let began = Instant::now();
    loop {
        match apart(attempt().await) {
            Err(_) if began.elapsed() < timeout => sleep(PAUSE).await,
            result => return result?,
        }
    }
}
