use std::{os::fd::AsRawFd, pin::pin, time::Duration};

use futures_util::{FutureExt, future::join_all};
use io_uring::{opcode, types};
use rustix::{
    event::{EventfdFlags, eventfd},
    fd::AsFd,
    pipe::{PipeFlags, pipe_with},
};
use tokio::{task::yield_now, time::timeout};

use super::*;

/// An emulated processor takes minutes for the longest test.
const DEADLINE: Duration = Duration::from_secs(600);

fn pipe() -> (Fd, std::os::fd::OwnedFd) {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC).unwrap();
    (reader.into(), writer)
}

fn run(test: impl Future<Output = ()>) {
    block_on(async {
        timeout(DEADLINE, test)
            .await
            .expect("an operation never completed")
    })
    .unwrap();
}

/// MESOS-9334: a wait is cancelled and closed while new pipes take the freed numbers.
#[test]
fn a_cancelled_wait_never_touches_the_next_owner_of_its_number() {
    run(async {
        let mut random = fastrand::Rng::with_seed(9334);
        for round in 0..5000u32 {
            let event = Fd::from(eventfd(0, EventfdFlags::CLOEXEC).unwrap());
            {
                let mut wait = pin!(event.read(8));
                assert!(wait.as_mut().now_or_never().is_none());
                // Half of the waits reach the kernel; the others are only queued.
                if random.bool() {
                    yield_now().await;
                }
            }
            match random.bool() {
                true => event.close().await,
                false => drop(event),
            }
            let (reader, writer) = pipe();
            rustix::io::write(&writer, &round.to_le_bytes()).unwrap();
            drop(writer);
            assert_eq!(*reader.read(8).await.unwrap(), round.to_le_bytes());
        }
    });
}

#[test]
fn a_descriptor_stays_open_until_its_cancel_completes() {
    run(async {
        let (reader, writer) = pipe();
        assert!(reader.read(1).now_or_never().is_none());
        let link = format!("/proc/self/fd/{}", reader.as_fd().as_raw_fd());
        let pipe_name = std::fs::read_link(&link).unwrap();
        let mut closing = pin!(reader.close());
        assert!(closing.as_mut().now_or_never().is_none());
        assert_eq!(std::fs::read_link(&link).unwrap(), pipe_name);
        closing.await;
        // Another test may take the number, but not for the reading end of this pipe.
        assert_ne!(std::fs::read_link(&link).ok(), Some(pipe_name));
        drop(writer);
    });
}

#[test]
fn more_reads_than_the_queues_hold_all_complete() {
    run(async {
        let event = Fd::from(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE).unwrap());
        rustix::io::write(&event, &6000u64.to_ne_bytes()).unwrap();
        for read in join_all((0..6000).map(|_| event.read(8))).await {
            assert_eq!(*read.unwrap(), 1u64.to_ne_bytes());
        }
    });
}

#[test]
fn a_panic_cancels_what_is_pending_and_leaves_later_bytes_alone() {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC).unwrap();
    let copy = reader.try_clone().unwrap();
    let panicked = std::panic::catch_unwind(|| {
        block_on(async {
            tokio::task::spawn_local(async { Fd::from(copy).read(8).await });
            tokio::time::sleep(Duration::from_millis(1)).await;
            std::panic::resume_unwind(Box::new(()))
        })
    });
    assert!(panicked.is_err());
    rustix::io::write(&writer, b"kept").unwrap();
    run(async { assert_eq!(*Fd::from(reader).read(8).await.unwrap(), *b"kept") });
}

#[test]
fn a_control_file_longer_than_a_page_is_read_whole() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let content = "12345\n".repeat(3000);
    std::fs::write(&file, &content).unwrap();
    run(async {
        assert_eq!(
            read_file(rustix::fs::CWD, file.path()).await.unwrap(),
            content
        )
    });
}

/// Cancels the one operation on `fd` without the driver's knowledge, once it is in the kernel.
async fn cancel_as_the_kernel(fd: &Fd) {
    loop {
        let target = types::CancelBuilder::fd(types::Fd(fd.as_fd().as_raw_fd()));
        let entry = opcode::AsyncCancel2::new(target).build();
        // SAFETY: the entry names no memory, and `fd` is borrowed until it has completed.
        match unsafe { operation::Operation::start(entry, Default::default()) }.await {
            Ok(_) => return,
            Err(error) => assert_eq!(error.raw_os_error(), Some(libc::ENOENT)),
        }
    }
}

#[test]
fn an_operation_that_the_kernel_cancels_by_itself_is_made_again() {
    run(async {
        let event = Fd::from(eventfd(0, EventfdFlags::CLOEXEC).unwrap());
        let interfere = async {
            for _ in 0..3 {
                cancel_as_the_kernel(&event).await;
            }
            rustix::io::write(&event, &7u64.to_ne_bytes()).map_err(std::io::Error::from)
        };
        let (read, _) = tokio::try_join!(event.read(8), interfere).unwrap();
        assert_eq!(*read, 7u64.to_ne_bytes());
    });
}

#[test]
fn an_operation_that_the_kernel_always_cancels_fails_in_the_end() {
    run(async {
        let event = Fd::from(eventfd(0, EventfdFlags::CLOEXEC).unwrap());
        let interfere = async {
            for _ in 0..=driver::RETRIES {
                cancel_as_the_kernel(&event).await;
            }
        };
        let (read, ()) = tokio::join!(event.read(8), interfere);
        assert_eq!(read.unwrap_err().raw_os_error(), Some(libc::ECANCELED));
    });
}
