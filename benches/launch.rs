//! What the parts of a launch cost: ring operations, plan compilation and the spawn.
//! Run as root: `cargo bench --features internals`.

use std::{
    hint::black_box,
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use criterion::{Bencher, Criterion, criterion_group, criterion_main};
use futures_util::FutureExt;
use rustix::event::{EventfdFlags, PollFlags, eventfd};
use sortie::internals::{Blueprint, Bundle, Exit, Fd, Options, Plan, block_on, read_file, spawn};

/// Times `round` on one ring, whose set-up is left out.
fn on_ring<T>(bencher: &mut Bencher, set_up: impl Fn() -> T, round: impl AsyncFn(&T)) {
    bencher.iter_custom(|rounds| {
        let timed = async {
            let (subject, began) = (set_up(), Instant::now());
            for _ in 0..rounds {
                round(&subject).await;
            }
            began.elapsed()
        };
        block_on(timed).unwrap()
    });
}

fn ring(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("ring");
    group.bench_function("read a pipe", |bencher| {
        let pipe =
            || std::io::pipe().map(|(reader, writer)| (Fd::from(OwnedFd::from(reader)), writer));
        on_ring(
            bencher,
            || pipe().unwrap(),
            async |(reader, writer)| {
                rustix::io::write(writer, &[0; 64]).unwrap();
                assert_eq!(reader.read(64).await.unwrap().len(), 64);
            },
        );
    });
    group.bench_function("read a control file", |bencher| {
        on_ring(
            bencher,
            || (),
            async |()| {
                black_box(
                    read_file(rustix::fs::CWD, "/proc/self/cgroup")
                        .await
                        .unwrap(),
                );
            },
        );
    });
    group.bench_function("cancel a wait and close", |bencher| {
        on_ring(
            bencher,
            || (),
            async |()| {
                let alarm = Fd::from(eventfd(0, EventfdFlags::CLOEXEC).unwrap());
                assert!(alarm.poll(PollFlags::IN).now_or_never().is_none());
                alarm.close().await;
            },
        );
    });
}

/// loadgen's bundle, in a busybox root.
fn blueprint(folder: &std::path::Path) -> Blueprint {
    let programs = folder.join("rootfs/bin");
    std::fs::create_dir_all(&programs).unwrap();
    std::fs::copy("/bin/busybox", programs.join("true")).expect("install busybox-static");
    let config = concat!(env!("CARGO_MANIFEST_DIR"), "/loadgen/bundle.json");
    let config = std::fs::read_to_string(config).unwrap();
    Bundle::parse(folder.into(), &config).unwrap().blueprint
}

fn launch(criterion: &mut Criterion) {
    let folder = tempfile::tempdir().unwrap();
    let blueprint = blueprint(folder.path());
    criterion.bench_function("compile a plan", |bencher| {
        bencher.iter(|| Plan::compile(black_box(&blueprint), &Options::default()).unwrap());
    });
    let mut group = criterion.benchmark_group("spawn and reap");
    for (name, fork) in [("fast", false), ("gated", true)] {
        let options = || Options {
            fork,
            ..Options::default()
        };
        group.bench_function(name, |bencher| {
            on_ring(bencher, options, async |options| {
                let child = spawn(Plan::compile(&blueprint, options).unwrap())
                    .await
                    .unwrap();
                assert_eq!(child.wait().await.unwrap(), Exit::Code(0));
            });
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2));
    targets = ring, launch
}
criterion_main!(benches);
