use std::{
    fs::{self, File},
    io::{Read, Seek, Write},
    os::fd::OwnedFd,
    path::Path,
    time::Duration,
};

use rustix::pty::{self, OpenptFlags};
use tokio::task::{JoinHandle, spawn_blocking};

use super::*;
use crate::spec::{LogRotate, Size};

const WHOLE: Report = Report {
    complete: true,
    exceeded: false,
    error: None,
};

fn run(test: impl AsyncFnOnce(&Path)) {
    let dir = tempfile::tempdir().unwrap();
    let test = async { tokio::time::timeout(Duration::from_secs(60), test(dir.path())).await };
    crate::ring::block_on(test)
        .unwrap()
        .expect("it never ended");
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

/// Writes as a job would, from another thread, and gives the descriptor back.
fn write(fd: OwnedFd, bytes: &[u8]) -> JoinHandle<OwnedFd> {
    let (mut file, bytes) = (File::from(fd), bytes.to_vec());
    spawn_blocking(move || {
        file.write_all(&bytes).unwrap();
        file.into()
    })
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// The offset of the first byte that is kept from `offset` on, and all the bytes from there.
fn stdout_from(dir: &Path, offset: u64) -> (u64, Vec<u8>) {
    let mut transcript = Transcript::of_stream(Stream::Stdout, true);
    transcript.skip_to(offset);
    let start = transcript.skip_what_is_gone(dir).unwrap();
    let chunks = read_all(dir, &mut transcript);
    (start, chunks.into_iter().flat_map(|it| it.bytes).collect())
}

fn read_all(dir: &Path, transcript: &mut Transcript) -> Vec<Chunk> {
    let reads = std::iter::repeat_with(|| transcript.read(dir, true, Access::Blocking).unwrap());
    reads
        .take_while(|read| !read.is_empty())
        .flatten()
        .collect()
}

fn names(dir: &Path) -> Vec<String> {
    let name = |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string();
    let mut names: Vec<_> = fs::read_dir(dir).unwrap().flat_map(name).collect();
    names.sort();
    names
}

fn rotation(size: u64, files: u32) -> Option<LogRotate> {
    let size = Size(size);
    Some(LogRotate { size, files })
}

fn caller(stdout: impl Into<OwnedFd>, stderr: impl Into<OwnedFd>) -> Caller {
    Caller {
        stdout: stdout.into(),
        stderr: stderr.into(),
        same_user: true,
    }
}

#[test]
fn both_streams_reach_their_logs_and_the_fifos_go() {
    run(async |dir| {
        let (capture, [out, err]) = create(dir, None, None).unwrap();
        let bytes = noise(3 << 20);
        // A holder that stays does not delay the end.
        let _held = write(out, &bytes).await.unwrap();
        write(err, b"last").await.unwrap();
        assert_eq!(capture.finish().await, WHOLE);
        assert_eq!(capture.bytes(), (3 << 20) + 4);
        assert!(fs::read(dir.join("stdout")).unwrap() == bytes);
        assert_eq!(fs::read(dir.join("stderr")).unwrap(), b"last");
        assert_eq!(names(dir), ["stderr", "stdout"]);
    });
}

#[test]
fn the_limit_counts_both_streams_and_allows_exactly_itself() {
    for (limit, exceeded) in [(2000, false), (1999, true)] {
        run(async |dir| {
            let (capture, [out, err]) = create(dir, Some(limit), None).unwrap();
            for stream in [out, err] {
                File::from(stream).write_all(&noise(1000)).unwrap();
            }
            if exceeded {
                capture.watch().await;
            }
            let report = capture.finish().await;
            assert_eq!((report.exceeded, report.complete), (exceeded, !exceeded));
            let sizes = Stream::BOTH.map(|stream| stream.path(dir).metadata().unwrap().len());
            assert_eq!(sizes[0] + sizes[1], limit);
        });
    }
}

#[test]
fn lowering_the_limit_below_the_count_exceeds_it() {
    run(async |dir| {
        let (capture, [out, _]) = create(dir, None, None).unwrap();
        write(out, b"12345").await.unwrap();
        until(|| capture.bytes() == 5).await;
        capture.set_limit(Some(4));
        capture.watch().await;
        assert!(capture.finish().await.exceeded);
    });
}

#[test]
fn engines_that_come_and_go_lose_no_byte() {
    let dir = tempfile::tempdir().unwrap();
    let (dir, bytes, rotate) = (dir.path(), noise(4 << 20), None);
    let created = async { create(dir, None, rotate).unwrap().1 };
    let [out, _err] = crate::ring::block_on(created).unwrap();
    let mut out = File::from(out);
    for chunk in bytes.chunks(60_000) {
        out.write_all(chunk).unwrap();
        run(async |_| {
            let capture = Capture::reopen(dir, dir, None, rotate);
            let before = capture.bytes();
            until(|| capture.bytes() > before).await;
        });
    }
    run(async |_| {
        assert_eq!(
            Capture::reopen(dir, dir, None, rotate).finish().await,
            WHOLE
        )
    });
    assert!(fs::read(dir.join("stdout")).unwrap() == bytes);
}

#[test]
fn output_is_not_called_complete_if_its_last_holder_went_unseen() {
    let dir = tempfile::tempdir().unwrap();
    run(async |_| drop(create(dir.path(), None, None).unwrap()));
    run(async |_| {
        assert!(
            !Capture::reopen(dir.path(), dir.path(), None, None)
                .finish()
                .await
                .complete
        )
    });
    assert_eq!(names(dir.path()), ["stderr", "stdout"]);
}

#[test]
fn offsets_stay_valid_across_rotation() {
    let kept: [(u32, u64, &[&str]); 2] = [
        (3, 8000, &["stdout.10000", "stdout.9000"]),
        (1, 10_000, &["stdout.10000"]),
    ];
    for (files, oldest, rotated) in kept {
        run(async |dir| {
            let (capture, [out, _]) = create(dir, None, rotation(1000, files)).unwrap();
            let bytes = noise(10_500);
            write(out, &bytes).await.unwrap();
            assert_eq!(capture.finish().await, WHOLE);
            assert_eq!(names(dir)[2..], *rotated);
            for offset in [0, 8000, 8999, 9000, 10_000, 10_499, 10_500] {
                let start = offset.max(oldest);
                let expected = (start, bytes[start as usize..].to_vec());
                assert_eq!(stdout_from(dir, offset), expected);
            }
            assert_eq!(stdout_from(dir, u64::MAX).1, b"");
            assert_eq!(Capture::reopen(dir, dir, None, None).bytes(), 10_500);
        });
    }
}

#[test]
fn a_follower_gets_every_byte_through_many_rotations() {
    run(async |dir| {
        let (capture, [out, _]) = create(dir, None, rotation(7001, 1000)).unwrap();
        let bytes = noise(1 << 20);
        let _writing = write(out, &bytes);
        let mut transcript = Transcript::of_stream(Stream::Stdout, true);
        let mut read = Vec::new();
        let mut seen = None;
        while read.len() < bytes.len() {
            seen = Some(capture.until_grown(seen).await);
            read.extend(
                read_all(dir, &mut transcript)
                    .into_iter()
                    .flat_map(|it| it.bytes),
            );
        }
        assert!(read == bytes);
    });
}

#[test]
fn the_last_lines_of_both_streams_come_in_the_order_of_their_writes() {
    for seed in 0..20 {
        run(async |dir| {
            let mut random = fastrand::Rng::with_seed(seed);
            let rotate = rotation(100, 1000).filter(|_| random.bool());
            let (capture, ends) = create(dir, None, rotate).unwrap();
            capture.note_times(dir, rotate, false);
            let mut lines = Vec::new();
            let mut seen = 0;
            for _ in 0..random.usize(..30) {
                let stream = usize::from(random.u8(..4) == 0);
                let first = lines.len();
                lines.extend((first..=first + random.usize(..3)).map(|n| format!("{n}\n")));
                rustix::io::write(&ends[stream], lines[first..].concat().as_bytes()).unwrap();
                while capture.bytes() < lines.concat().len() as u64 {
                    seen = capture.until_grown(Some(seen)).await;
                }
            }
            capture.finish().await;
            let spec = crate::spec::Spec {
                log_times: true,
                log_rotate: rotate,
                ..Default::default()
            };
            for count in 0..lines.len() + 2 {
                let mut transcript = Transcript::new(&spec, [true; 2], None);
                let missing = transcript.skip_to_last(dir, count as u64).unwrap();
                assert_eq!(missing, count.checked_sub(lines.len()).map(|n| n as u64));
                let read = read_all(dir, &mut transcript)
                    .into_iter()
                    .flat_map(|it| it.bytes);
                let expected = lines[lines.len().saturating_sub(count)..].concat();
                assert_eq!(
                    String::from_utf8(read.collect()).unwrap(),
                    expected,
                    "seed {seed}"
                );
            }
        });
    }
}

#[test]
fn a_callers_pipe_is_handed_over_and_a_file_is_not() {
    run(async |dir| {
        let (_reader, writer) = std::io::pipe().unwrap();
        let pipe = OwnedFd::from(writer.try_clone().unwrap());
        let file = File::create(dir.join("file")).unwrap();
        let (capture, [out, err]) =
            Capture::foreground(caller(writer, file), Destination::default()).unwrap();
        assert!(relay::is_same_file(&out, &pipe));
        assert!(relay::is_harmless(&err));
        write(err, b"relayed").await.unwrap();
        assert_eq!(capture.finish().await, WHOLE);
        assert_eq!(fs::read(dir.join("file")).unwrap(), b"relayed");
    });
}

#[test]
fn a_reader_that_goes_away_breaks_the_jobs_pipe() {
    run(async |dir| {
        let (reader, writer) = std::io::pipe().unwrap();
        let to = Destination {
            logs: Some(dir),
            ..Default::default()
        };
        let both = caller(writer.try_clone().unwrap(), writer);
        let (capture, [out, _]) = Capture::foreground(both, to).unwrap();
        drop(reader);
        let flood = move || std::io::copy(&mut std::io::repeat(0), &mut File::from(out));
        let error = spawn_blocking(flood).await.unwrap().unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::BrokenPipe);
        assert_eq!(capture.finish().await.error, None);
    });
}

#[test]
fn a_file_on_stdin_is_left_where_the_job_stopped_reading() {
    run(async |dir| {
        let bytes = noise(1 << 20);
        fs::write(dir.join("input"), &bytes).unwrap();
        let mut input = File::open(dir.join("input")).unwrap();
        let (capture, _) = create(dir, None, None).unwrap();
        let mut stdin = File::from(capture.feed(input.try_clone().unwrap().into()).unwrap());
        let read = spawn_blocking(move || {
            let mut read = vec![0; 100_001];
            stdin.read_exact(&mut read).map(|()| read)
        });
        assert!(read.await.unwrap().unwrap() == bytes[..100_001]);
        capture.finish().await;
        assert_eq!(input.stream_position().unwrap(), 100_001);
    });
}

#[test]
fn a_terminal_is_drained_after_its_last_writer_has_gone() {
    run(async |dir| {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags).unwrap();
        pty::unlockpt(&master).unwrap();
        let slave = pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        let to = Destination {
            logs: Some(dir),
            ..Default::default()
        };
        let capture = Capture::terminal(master, None, None, to).unwrap();
        write(slave, "line\n".repeat(50_000).as_bytes())
            .await
            .unwrap();
        assert_eq!(capture.finish().await, WHOLE);
        assert!(fs::read_to_string(dir.join("stdout")).unwrap() == "line\r\n".repeat(50_000));
    });
}

fn create(
    dir: &Path,
    limit: Option<u64>,
    rotate: Option<LogRotate>,
) -> Result<(Capture, [OwnedFd; 2]), crate::spec::Failure> {
    Capture::make_logs(dir)?;
    let (capture, ends) = Capture::create(dir, fifos(FifoPlace::BesideLogs), limit, rotate)?;
    Ok((capture, ends.map(|end| end.try_clone().unwrap())))
}

fn fifos(place: FifoPlace) -> Fifos {
    Fifos {
        place,
        owner: (rustix::process::geteuid(), rustix::process::getegid()),
        delay: Duration::ZERO,
    }
}

#[test]
fn a_spare_fifo_is_reused_unless_bytes_are_left_in_it() {
    run(async |dir| {
        let spares = tempfile::tempdir_in(dir).unwrap();
        let place = FifoPlace::Spares(spares.path());
        let connect = || Capture::create(dir, fifos(place), Some(0), None).unwrap();
        let inode = |end: &OwnedFd| rustix::fs::fstat(end).unwrap().st_ino;
        let (capture, [first, _]) = connect();
        capture.finish().await;
        let (capture, [held, _]) = connect();
        assert_eq!(inode(&held), inode(&first));
        rustix::io::write(&held, b"past the limit").unwrap();
        capture.finish().await;
        let (_capture, [out, _]) = connect();
        assert_ne!(inode(&out), inode(&first));
    });
}
