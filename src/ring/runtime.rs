//! Runs futures on this thread, with a ring beside a single-threaded tokio runtime.

use std::{cell::RefCell, future::poll_fn, io, rc::Rc, task::Poll, time::Duration};

use tokio::io::{Interest, unix::AsyncFd};

use super::driver::Driver;

thread_local! {
    static DRIVER: RefCell<Option<Rc<RefCell<Driver>>>> = const { RefCell::new(None) };

}

pub fn driver() -> Rc<RefCell<Driver>> {
    let driver = DRIVER.with_borrow(Clone::clone);
    driver.expect("ring operations run inside ring::block_on")
}

/// This host gives the process no usable io_uring.
#[derive(Debug, thiserror::Error)]
#[error("cannot set up io_uring: {0} ({remedy})", remedy = remedy(.0))]
pub struct Unavailable(#[from] io::Error);

fn remedy(error: &io::Error) -> &'static str {
    let setting = std::fs::read_to_string("/proc/sys/kernel/io_uring_disabled");
    let disabled = setting.is_ok_and(|value| value.trim() != "0");
    match error.raw_os_error() {
        Some(libc::EPERM) if disabled => {
            "it is switched off on this host; run sysctl kernel.io_uring_disabled=0"
        }
        Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => {
            "a seccomp profile such as Docker's blocks it, or the kernel lacks CONFIG_IO_URING; \
             allow io_uring_setup, io_uring_enter and io_uring_register"
        }
        Some(libc::ENOMEM) => "raise the limit on locked memory with ulimit -l",
        Some(libc::EMFILE | libc::ENFILE) => "raise the limit on descriptors with ulimit -n",
        _ => "sortie needs Linux 6.1 or later",
    }
}

/// Runs `future` to its end. Inside it, use `tokio::task::spawn_local` and tokio's timers, sockets
/// and signals. Tasks that are left are dropped, and their operations cancelled and awaited.
pub fn block_on<T>(future: impl Future<Output = T>) -> Result<T, Unavailable> {
    let driver = Rc::new(RefCell::new(Driver::new()?));
    let _current = Current(DRIVER.replace(Some(driver.clone())));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;

    let tasks = tokio::task::LocalSet::new();
    // So that a task of `tokio::spawn`, which runs on this thread too, can start a local one.
    let entered = tasks.enter();
    let output = tasks.block_on(&runtime, async {
        let number = driver.borrow().raw_fd();
        // SAFETY: the ring stays open for as long as it is registered, because `_current` holds
        // the driver until the task below and the runtime are gone.
        let ring = unsafe { AsyncFd::register_with_interest(number, Interest::READABLE) };
        let ring = ring.map_err(io::Error::from)?;
        tokio::task::spawn_local(drive(driver, ring));
        Ok(future.await)
    });
    drop(entered);
    drop(tasks);

    output
}

/// Puts back the thread's earlier ring, also during a panic.
struct Current(Option<Rc<RefCell<Driver>>>);

impl Drop for Current {
    fn drop(&mut self) {
        DRIVER.set(self.0.take());
    }
}

async fn drive(driver: Rc<RefCell<Driver>>, ring: AsyncFd<std::os::fd::RawFd>) {
    loop {
        let error = poll_fn(|context| {
            while let Poll::Ready(Ok(mut ready)) = ring.poll_read_ready(context) {
                ready.clear_ready();
            }
            let mut driver = driver.borrow_mut();
            driver.wake_on_entry(context.waker());
            driver.turn().err().map_or(Poll::Pending, Poll::Ready)
        });
        // The kernel is short of memory. The entries stay queued.
        let error = error.await;
        tracing::warn!("cannot submit to io_uring: {error}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
