use std::{
    alloc::{GlobalAlloc, Layout, System},
    fs::File,
    hint::black_box,
    io::Read,
    os::fd::OwnedFd,
    sync::atomic::{AtomicI32, Ordering::Relaxed},
    time::Duration,
};

use super::*;
use crate::{
    ring,
    spec::{Exit, Failure, Stage, blueprint::*},
};

/// Ends a child that allocates, so that every test of a plan in this crate also checks that.
struct OnlyInParent;

const ALLOCATED: i32 = 99;

#[global_allocator]
static ALLOCATOR: OnlyInParent = OnlyInParent;

impl OnlyInParent {
    fn check() {
        static PARENT: AtomicI32 = AtomicI32::new(0);
        let own = rustix::process::getpid().as_raw_pid();
        if PARENT
            .compare_exchange(0, own, Relaxed, Relaxed)
            .is_err_and(|parent| parent != own)
        {
            raw::exit(ALLOCATED);
        }
    }
}

// SAFETY: it passes each call on to the system's allocator.
unsafe impl GlobalAlloc for OnlyInParent {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        Self::check();
        // SAFETY: by the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        Self::check();
        // SAFETY: by the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn end_of(step: impl Fn() + Send + Sync + 'static, gated: bool) -> Exit {
    let mut plan = Plan::default();
    plan.start.gated = gated;
    plan.step("try", move |_| {
        // Its core would be that of the tests.
        raw::become_undumpable()?;
        step();
        raw::exit(0)
    });
    ring::block_on(async { spawn(plan).await.unwrap().wait().await.unwrap() }).unwrap()
}

#[test]
fn a_child_that_allocates_is_caught() {
    for gated in [false, true] {
        assert_eq!(end_of(|| (), gated), Exit::Code(0));
        assert_eq!(
            end_of(|| drop(black_box(Box::new(1))), gated),
            Exit::Code(ALLOCATED)
        );
    }
}

#[test]
fn a_child_that_runs_off_its_stack_dies_alone() {
    fn descend(depth: u32) -> u8 {
        let frame = black_box([0; 4096]);
        if depth == 0 {
            frame[0]
        } else {
            descend(depth - 1) | black_box(frame)[1]
        }
    }
    assert_eq!(end_of(|| _ = descend(4), false), Exit::Code(0));
    assert_eq!(
        end_of(|| _ = descend(100), false),
        Exit::Signal(libc::SIGSEGV)
    );
}

fn mount(target: &str, source: Source) -> Mount {
    Mount {
        target: target.into(),
        source,
        attributes: Attributes::default(),
        recursive_attributes: Attributes::default(),
        propagation: None,
    }
}

/// The host's programs on a tmpfs, running `script`.
fn blueprint(script: &str) -> Blueprint {
    use Namespace::*;
    let new = |kind: &str, target| {
        let options = Vec::from_iter((kind == "tmpfs").then(|| "mode=755".into()));
        let (kind, device) = (kind.into(), kind.into());
        mount(
            target,
            Source::Filesystem {
                kind,
                device,
                options,
            },
        )
    };
    let bind = |path: &str| {
        mount(
            path,
            Source::Bind {
                path: path.into(),
                recursive: true,
            },
        )
    };
    let folders = ["/usr", "/bin", "/lib", "/lib64"].into_iter();
    let present = folders.filter(|folder| std::path::Path::new(folder).exists());
    let programs = Vec::from_iter(present.map(bind));
    Blueprint {
        namespaces: [Pid, Network, Ipc, Uts, Cgroup, Mount]
            .map(|kind| (kind, Membership::New))
            .into(),
        mounts: [&programs[..], &[new("proc", "/proc"), new("tmpfs", "/dev")]].concat(),
        base: Base {
            nodes: Node::standard().collect(),
            ..Base::default()
        },
        masked_paths: vec!["/proc/uptime".into(), "/proc/tty".into(), "/absent".into()],
        read_only_paths: vec!["/proc/sys".into()],
        hostname: Some("inside".into()),
        root_read_only: true,
        process: Process {
            args: ["sh", "-c", script].map(String::from).into(),
            cwd: "/work/here".into(),
            no_new_privileges: true,
            ..Process::default()
        },
        ..Blueprint::default()
    }
}

fn run(blueprint: &Blueprint, mut options: Options) -> Result<(Exit, String), Failure> {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let writer = Shared::new(writer.into());
    options.stdio = [None, Some(writer.clone()), Some(writer)];
    let plan = Plan::compile(blueprint, &options)?;
    drop(options);
    let exit = ring::block_on(async { Ok::<_, Failure>(spawn(plan).await?.wait().await.unwrap()) })
        .unwrap()?;
    let mut output = String::new();
    reader.read_to_string(&mut output).unwrap();
    Ok((exit, output))
}

fn every_way() -> [Options; 3] {
    [(false, false), (true, false), (false, true)].map(|(fork, copy_mounts)| Options {
        fork,
        copy_mounts,
        ..Options::default()
    })
}

const LOOK_AROUND: &str = "echo $$ $(uname -n) $PWD; cat /proc/uptime; ls /proc/tty; \
    echo $(ls /proc/self/fd); touch /x 2>/dev/null || echo read-only; \
    grep -E 'SigIgn|CapBnd' /proc/self/status | cut -f2";
const SEEN: &str = "1 inside /work/here\n0 1 2 3\nread-only\n0000000000000000\n0000000000000000\n";

#[test]
fn every_way_of_starting_gives_the_same_container() {
    for options in every_way() {
        let result = run(&blueprint(LOOK_AROUND), options);
        assert_eq!(result, Ok((Exit::Code(0), SEEN.into())));
    }
}

#[test]
fn a_user_namespace_gives_the_same_container_with_or_without_a_respawn() {
    let mut blueprint = blueprint(LOOK_AROUND);
    let map = IdMap {
        container: 0,
        host: 100_000,
        size: 1000,
    };
    (blueprint.uid_map, blueprint.gid_map) = (vec![map], vec![map]);
    for kind in [Namespace::User, Namespace::Time] {
        blueprint.namespaces.insert(kind, Membership::New);
        let result = run(&blueprint, Options::default());
        assert_eq!(result, Ok((Exit::Code(0), SEEN.into())));
    }
}

#[test]
fn an_overlay_takes_the_writes_and_a_dangling_link_stays_inside() {
    for (memory, copy_mounts) in [(false, false), (false, true), (true, false)] {
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        for name in ["lower", "top", "upper", "work"] {
            std::fs::create_dir(folder.path().join(name)).unwrap();
        }
        let lower = folder.path().join("lower");
        std::os::unix::fs::symlink("../../elsewhere/deep", lower.join("work")).unwrap();
        let mut blueprint = blueprint("pwd -P >/file; cat /file");
        blueprint.base.root = Root::Overlay(Overlay {
            store: folder.path().into(),
            layers: ["lower".into()].into(),
            idmapped: false,
            in_memory: memory,
            has_top: true,
            is_durable: false,
        });
        blueprint.root_read_only = false;
        let result = run(
            &blueprint,
            Options {
                copy_mounts,
                scratch: folder.path().into(),
                ..Options::default()
            },
        );
        assert_eq!(result, Ok((Exit::Code(0), "/elsewhere/deep/here\n".into())));
        assert_eq!(std::fs::read_dir(lower).unwrap().count(), 1);
        assert_eq!(folder.path().join("upper/file").exists(), !memory);
    }
}

#[test]
fn a_failed_step_is_named() {
    for options in every_way() {
        let mut blueprint = blueprint("true");
        let source = Source::Bind {
            path: "/no/such".into(),
            recursive: false,
        };
        blueprint.mounts.push(mount("/x", source));
        let message = run(&blueprint, options).unwrap_err().message;
        assert_eq!(
            message,
            r#"cannot bind "/no/such": no such file or directory"#
        );
    }
}

#[test]
fn a_prepared_base_and_a_user_namespace_entered_last_give_the_same_container() {
    let mut blueprint = blueprint(&format!(
        "{LOOK_AROUND}; stat -c %u /dev/null /proc/meminfo"
    ));
    blueprint.base.mounts = blueprint
        .mounts
        .extract_if(.., |it| it.target != *"/proc")
        .collect();
    let map = IdMap {
        container: 0,
        host: 100_000,
        size: 1000,
    };
    (blueprint.uid_map, blueprint.gid_map) = (vec![map], vec![map]);
    let user_namespace = Some(user_namespace(&[map], &[map]).unwrap());
    let (ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
    let expose = Some((Shared::new(theirs.into()), &[][..]));
    let options = Options {
        user_namespace: user_namespace.clone(),
        expose,
        ..Options::default()
    };
    let made = async {
        spawn(Plan::base(&blueprint, &options).unwrap())
            .await
            .unwrap()
            .wait()
            .await
    };
    assert_eq!(ring::block_on(made).unwrap().unwrap(), Exit::Code(0));
    let prepared = PreparedBase {
        namespace: receive_descriptor(ours).unwrap().into(),
        plain_paths: ["/dev/null".into()].into(),
    };
    for base in [None, Some(prepared.clone()), Some(prepared)] {
        let options = Options {
            user_namespace: user_namespace.clone(),
            base,
            ..Options::default()
        };
        assert_eq!(
            run(&blueprint, options),
            Ok((Exit::Code(0), format!("{SEEN}0\n65534\n")))
        );
    }
}

fn under_init(blueprint: &Blueprint) -> (Result<String, Failure>, InitStatus) {
    let exit_file: File = tempfile::tempfile().unwrap();
    let init = Some(OwnedFd::from(exit_file.try_clone().unwrap()).into());
    let result = run(
        blueprint,
        Options {
            init,
            ..Options::default()
        },
    );
    let exit_file = InitStatus::from_length(exit_file.metadata().unwrap().len());
    (result.map(|(_, output)| output), exit_file)
}

#[test]
fn the_init_notes_the_true_end_of_the_command() {
    let ended = |script| under_init(&blueprint(script)).1;
    assert_eq!(ended("exit 137"), InitStatus::Ended(Exit::Code(137)));
    assert_eq!(ended("kill -KILL $$"), InitStatus::Ended(Exit::Signal(9)));
    let forwarded = "kill -TERM 1; exec sleep 100";
    assert_eq!(ended(forwarded), InitStatus::Ended(Exit::Signal(15)));

    let mut limited = blueprint("ulimit -Sn; ulimit -Hn; echo $(ls /proc/self/fd)");
    limited.process.rlimits = vec![Rlimit {
        resource: libc::RLIMIT_NOFILE,
        soft: 50,
        hard: 60,
    }];
    assert_eq!(under_init(&limited).0.unwrap(), "50\n60\n0 1 2 3\n");

    limited.process.args = vec!["absent".into()];
    let (result, exit_file) = under_init(&limited);
    assert_eq!(result.unwrap_err().stage, Stage::Exec);
    assert_eq!(
        exit_file,
        InitStatus::NotExecuted {
            errno: libc::ENOENT
        }
    );
}

fn help(script: &str, deadline: Duration) -> Result<Output, HelperError> {
    let helper = Helper {
        program: "sh".into(),
        args: vec!["-c".into(), script.into()],
        stdin: "in".into(),
        deadline,
        max_output: 1000,
        ..Helper::default()
    };
    ring::block_on(helper.run()).unwrap()
}

#[test]
fn a_helper_ends_with_its_process_its_deadline_or_its_cap() {
    let long = Duration::from_secs(60);
    let holder = "cat; echo err >&2; (while kill -0 $PPID; do sleep 1; done) & exit 3";
    let output = help(holder, long).unwrap();
    assert_eq!(output.exit, Exit::Code(3));
    assert_eq!([output.stdout, output.stderr], [&b"in"[..], b"err\n"]);
    let short = Duration::from_millis(50);
    assert!(matches!(
        help("exec sleep 60", short),
        Err(HelperError::TimedOut(_))
    ));
    assert!(matches!(
        help("exec yes", long),
        Err(HelperError::TooMuchOutput(1000))
    ));
}

#[test]
fn a_child_whose_set_up_fails_takes_its_start_note_back() {
    let note_after = |cwd: &str| {
        let file = tempfile::tempfile().unwrap();
        let options = Options {
            start_note: Some(OwnedFd::from(file.try_clone().unwrap()).into()),
            ..Options::default()
        };
        let mut blueprint = Blueprint::default();
        blueprint.process.args = vec!["/bin/true".into()];
        blueprint.process.cwd = cwd.into();
        let plan = Plan::compile(&blueprint, &options).unwrap();
        let ran = ring::block_on(async { spawn(plan).await.ok()?.wait().await.ok() });
        (ran.unwrap(), file.metadata().unwrap().len() > 0)
    };
    assert_eq!(note_after("/"), (Some(Exit::Code(0)), true));
    assert_eq!(note_after("/no such folder"), (None, false));
}
