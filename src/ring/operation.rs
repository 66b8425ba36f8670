//! One operation as a future. Dropping it cancels the operation.

use std::{
    cell::RefCell,
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use io_uring::squeue;

use super::{
    driver::{Buffer, Driver, Held},
    runtime,
};

pub struct Operation {
    driver: Rc<RefCell<Driver>>,
    id: Option<usize>,
}

impl Operation {
    /// # Safety
    /// Every descriptor and all memory that `entry` names must be owned by `held`.
    pub unsafe fn start(entry: squeue::Entry, held: Held) -> Self {
        let driver = runtime::driver();
        // SAFETY: passed on to the caller.
        let id = Some(unsafe { driver.borrow_mut().start(entry, held) });
        Self { driver, id }
    }
}

impl Future for Operation {
    type Output = io::Result<(usize, Buffer)>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        let id = self
            .id
            .expect("an operation is not polled after its result");
        let (result, buffer) = ready!(self.driver.borrow_mut().poll_result(id, context.waker()));
        self.id = None;
        Poll::Ready(match usize::try_from(result) {
            Ok(count) => Ok((count, buffer)),
            Err(_) => Err(io::Error::from_raw_os_error(-result)),
        })
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.driver.borrow_mut().abandon(id);
        }
    }
}
