//! The front's log. A thread writes it, so that a stderr which nobody reads holds up no request.

use std::{
    io::{self, Write},
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

/// While so many lines wait, further ones are dropped.
const MAX_LINES: usize = 1024;
/// How long the last lines may take when the front ends.
const LAST_LINES: Duration = Duration::from_secs(1);

/// Takes one line with each write. An empty one ends the log.
struct Queue(mpsc::SyncSender<Vec<u8>>);

impl Write for &Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = self.0.try_send(line.into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Dropping it waits for the lines that are not yet written.
pub struct Log {
    queue: Arc<Queue>,
    written: mpsc::Receiver<()>,
}

impl Log {
    pub fn start() -> io::Result<Self> {
        let (queue, lines) = mpsc::sync_channel::<Vec<u8>>(MAX_LINES);
        let (done, written) = mpsc::channel();
        thread::Builder::new().name("log".into()).spawn(move || {
            for line in lines.iter().take_while(|line| !line.is_empty()) {
                let _ = io::stderr().write_all(&line);
            }
            done.send(())
        })?;
        let queue = Arc::new(Queue(queue));
        let log = tracing_subscriber::fmt().with_writer(queue.clone());
        let _ = log.with_target(false).try_init();
        Ok(Self { queue, written })
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let _ = self.queue.0.try_send(Vec::new());
        let _ = self.written.recv_timeout(LAST_LINES);
    }
}
