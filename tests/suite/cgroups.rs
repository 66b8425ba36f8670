//! Where cgroups are made, and their recycling. Also what other tests use to look at them.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::{harness::*, server::Server};

/// The cgroup of a process in each hierarchy where it is below one of sortie's trees.
pub fn cgroups_of(pid: &Value) -> Vec<PathBuf> {
    let listing = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    let place = |line: &str| {
        let (names, path) = line.split_once(':')?.1.split_once(':')?;
        let hierarchy = match names {
            "" if cgroup_v2() => "",
            "" => "unified",
            _ => names.trim_start_matches("name="),
        };
        let is_ours = path.contains("/c") && path.contains("/sortie-");
        let folder = format!("/sys/fs/cgroup/{hierarchy}{path}").replace("//", "/");
        is_ours.then(|| folder.into())
    };
    listing.lines().filter_map(place).collect()
}

/// The first of `files` that one of `cgroups` has, which suits both versions.
#[track_caller]
pub fn control_file(cgroups: &[PathBuf], files: &[&str]) -> PathBuf {
    let mut all = files
        .iter()
        .flat_map(|file| cgroups.iter().map(move |it| it.join(file)));
    all.find(|path| path.exists())
        .unwrap_or_else(|| panic!("no {files:?} in {cgroups:?}"))
}

#[track_caller]
pub fn setting(status: &Value, files: &[&str]) -> String {
    let path = control_file(&cgroups_of(&status["pid"]), files);
    fs::read_to_string(path).unwrap().trim().to_owned()
}

/// Limits memory, swap included, on the cgroup above all of the rig's containers.
pub fn limit_parent(rig: &Rig, bytes: u64) {
    let folders = rig.cgroup_folders();
    for files in [
        ["memory.limit_in_bytes", "memory.max"],
        ["memory.memsw.limit_in_bytes", "memory.max"],
    ] {
        fs::write(control_file(&folders, &files), bytes.to_string()).unwrap();
    }
}

pub fn peak_mib(status: &Value) -> u64 {
    status["usage"]["peak_memory_bytes"].as_u64().unwrap() >> 20
}

fn was_recycled(status: &Value) -> bool {
    status["recycled"]
        .as_array()
        .unwrap()
        .contains(&json!("cgroup"))
}

/// A shell command that joins the rig's cgroup parent and forgets that it was given one.
pub fn join_parent(rig: &Rig) -> String {
    let join = |folder: PathBuf| format!("echo $$ >{}/cgroup.procs; ", folder.display());
    let joins: String = rig.cgroup_folders().into_iter().map(join).collect();
    format!("set -e; {joins} unset SORTIE_CGROUP_PARENT;")
}

const HOG: &str = "dd if=/dev/zero of=/dev/null bs=60M count=1";

#[test]
fn containers_stay_under_the_limits_of_whoever_started_sortie() {
    let rig = Rig::new();
    // The kernel kills the largest process, and counts the 40 MiB of a debug build's mapped code.
    limit_parent(&rig, 128 << 20);
    let (join, hog) = (join_parent(&rig), HOG.replace("60M", "160M"));
    let script = format!("{join} exec sortie run --status-file status -- {hog}");
    rig.shell(&script).exits(137);
    let status = serde_json::from_slice(&fs::read(rig.path("status")).unwrap()).unwrap();
    assert_has(
        &status,
        json!({"oom": {"scope": "parent", "limit_bytes": 128 << 20}}),
    );
    // On v2 sortie moved into a leaf, and had to undo that for the cgroup to take a process again.
    rig.shell(&join).ok();
}

/// Runs a script as in a development container: beside another process, in the root of a cgroup
/// namespace, with no systemd. Its commands may use `$C` for that cgroup.
fn in_development_container(rig: &Rig, script: &str) -> Output {
    let start = "set -e; C=/sys/fs/cgroup; umount $C; mount -t cgroup2 cgroup2 $C
        sleep 600 & other=$!; trap 'kill $other' EXIT";
    rig.write("script", format!("{start}\n{script}"));
    let join = join_parent(rig);
    rig.shell(&format!("{join} exec unshare --cgroup --mount bash script"))
}

#[test]
fn root_runs_with_limits_in_a_shared_cgroup_without_systemd_and_restores_it_on_v2() {
    let rig = Rig::new();
    let script = format!(
        "sortie run echo hello
        sortie run -m 20m {HOG} || echo $?
        cat /proc/$other/cgroup $C/cgroup.subtree_control"
    );
    let seen = in_development_container(&rig, &script).ok();
    assert_eq!(seen, "hello\n137\n0::/\n");
}

#[test]
fn a_shared_cgroup_is_restored_only_when_no_other_sortie_needs_it_on_v2() {
    let rig = Rig::new();
    let script = "sortie serve --engines 1 2>/dev/null & server=$!
        until sortie ls &>/dev/null; do sleep 0.1; done
        for _ in 1 2 3; do sortie run -m 20m true & runs+=($!); done
        for run in ${runs[@]}; do wait $run; done
        cat /proc/$other/cgroup
        sortie launch --id job -m 20m true >/dev/null; sortie wait job >/dev/null
        sortie shutdown >/dev/null; wait $server
        cat /proc/$other/cgroup";
    let seen = in_development_container(&rig, script).ok();
    assert_eq!(seen, "0::/sortie.launcher\n0::/\n");
}

#[test]
fn no_process_is_moved_behind_the_back_of_systemd_on_v2() {
    let rig = Rig::new();
    let script = "mount -t tmpfs run /run; mkdir -p /run/systemd/system; sortie run true";
    in_development_container(&rig, script).fails(125, "--cgroup-parent");
}

#[test]
fn a_cgroup_parent_is_made_if_missing_and_refused_if_it_leads_out() {
    let rig = Rig::new();
    let parent = format!("{}/made/here", rig.cgroup_parent);
    let ran = rig.run(&[
        "--cgroup-parent",
        &parent,
        "-m",
        "20m",
        "sh",
        "-c",
        &format!("exec {HOG}"),
    ]);
    assert_has(&ran.status, json!({"oom": {"scope": "container"}}));
    let made = rig.cgroups();
    assert!(!made.is_empty());
    for folder in made {
        assert!(
            folder.ends_with("made") || folder.ends_with("here"),
            "{folder:?}"
        );
        fs::remove_dir(folder).unwrap();
    }
    for bad in ["/a/../../b", "/a\nb"] {
        let ran = rig.run(&["--cgroup-parent", bad, "true"]);
        ran.fails(125, "is not a cgroup path");
    }
}

#[test]
fn a_run_makes_one_cgroup_in_each_hierarchy_and_has_its_limits_there() {
    let rig = Rig::new();
    let script = "echo ready; sleep 600";
    let job = rig
        .sortie(&["run", "-m", "64m", "sh", "-c", script])
        .start();
    job.wait_for_stdout("ready");
    let made = rig.cgroups();
    let parents = rig.cgroup_folders();
    for cgroup in &made {
        assert!(
            parents.contains(&cgroup.parent().unwrap().into()),
            "{cgroup:?}"
        );
    }
    let limit = control_file(&made, &["memory.limit_in_bytes", "memory.max"]);
    assert_eq!(fs::read_to_string(limit).unwrap(), "67108864\n");
    job.signal(rustix::process::Signal::TERM);
    job.finish().exits(143);
}

#[test]
fn a_ceiling_on_cgroups_is_named_on_v2() {
    let rig = Rig::new();
    fs::write(rig.cgroup_folders()[0].join("cgroup.max.descendants"), "0").unwrap();
    rig.run(&["true"])
        .fails(125, "raise cgroup.max.descendants");
}

#[test]
fn hierarchies_that_nothing_needs_are_not_joined_on_v1() {
    let rig = Rig::new();
    let parent = format!("{}/new", rig.cgroup_parent);
    let server = rig.serve(&["--engines", "1", "--cgroup-parent", &parent]);
    let status = server.launch("a", json!({"command": ["sleep", "600"]}));
    let joins = |name| {
        let hierarchy = Path::new("/sys/fs/cgroup").join(name);
        cgroups_of(&status["pid"])
            .iter()
            .any(|it| it.starts_with(&hierarchy))
    };
    assert_eq!(["memory", "pids", "devices"].map(joins), [true; 3]);
    assert_eq!(
        ["freezer", "cpuset", "blkio", "systemd"].map(joins),
        [false; 4]
    );
    server.on("POST", "a/pause", Value::Null).is(200);
    assert_eq!(setting(&status, &["freezer.state"]), "FROZEN");
    drop(server);
    rig.cgroups()
        .iter()
        .filter(|it| it.ends_with("new"))
        .for_each(|it| fs::remove_dir(it).unwrap());
}

fn kernel_version() -> [u32; 2] {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit());
    [(); 2].map(|()| numbers.next().unwrap().parse().unwrap())
}

/// Runs `before` and then `after` until the second gets a cgroup of the first, and gives its status.
fn recycled_after(server: &Server, before: &Value, after: &Value) -> Value {
    let run = |spec: &Value| {
        let path = "/v1/containers?wait=finished";
        server.call("POST", path, spec.clone()).is(201)
    };
    wait_for("a recycled cgroup", || {
        // A spare rests before it is handed out, which the first's does while the second runs.
        for _ in 0..2 {
            assert_has(&run(before), json!({"exit_code": 0}));
        }
        Some(run(after)).filter(was_recycled)
    })
}

#[test]
fn a_recycled_cgroup_has_the_usage_verdict_and_room_of_a_new_one() {
    if cgroup_v2() && kernel_version() < [6, 12] {
        skip!("cgroup v2 is recycled from Linux 6.12");
    }
    let rig = Rig::new();
    let (server, root) = (rig.serve(&["--engines", "1"]), rig.rootfs());
    let job = |steps: &str| {
        let command: Vec<_> = ["payload"].into_iter().chain(steps.split(' ')).collect();
        json!({"command": command, "rootfs": root, "limits": {"memory": "32m", "pids": 4}})
    };
    let heavy = job("alloc 28 spin 0.2");

    let light = recycled_after(&server, &heavy, &job("exit 0"));
    assert!(peak_mib(&light) < 4, "{light}");
    assert!(
        light["usage"]["cpu_seconds"].as_f64().unwrap() < 0.2,
        "{light}"
    );

    let fits = recycled_after(&server, &heavy, &job("alloc 30"));
    assert_has(
        &fits,
        json!({"outcome": "exited", "oom": null, "limits_hit": []}),
    );
    let forks = recycled_after(&server, &heavy, &job("children 9"));
    assert_eq!(log(&forks, "stdout"), "3\n");
    let too_big = recycled_after(&server, &heavy, &job("alloc 40"));
    assert_has(
        &too_big,
        json!({"outcome": "out_of_memory", "oom": {"kills": 1}}),
    );
}

#[test]
fn no_verdict_or_charge_passes_to_a_later_container_on_v1() {
    let rig = Rig::new();
    let shared = rig.path("shared");
    rig.tmpfs(&shared, "size=512m");
    let scripts = [
        "exec dd if=/dev/zero of=/dev/null bs=40M count=1",
        "true",
        "head -c 6M /dev/zero >/shared/$(hostname)",
        "exec dd if=/dev/zero of=/dev/null bs=12M count=1",
        "kill -9 $$",
    ];
    let spec = |script| {
        let mounts = [json!({"source": shared, "target": "/shared"})];
        json!({"command": ["sh", "-c", script], "mounts": mounts, "limits": {"memory": "16m"}})
    };
    let specs: Vec<_> = scripts.repeat(30).into_iter().map(spec).collect();
    let statuses = rig.batch(&["-j", "2"], &specs);
    let outcomes = ["out_of_memory", "exited", "exited", "exited", "signaled"];
    for (status, outcome) in statuses.iter().zip(outcomes.into_iter().cycle()) {
        assert_has(status, json!({"outcome": outcome}));
        assert_eq!(
            status["oom"].is_null(),
            outcome != "out_of_memory",
            "{status}"
        );
    }
    assert!(statuses.iter().any(was_recycled));
}

#[test]
fn nothing_is_recycled_when_switched_off_or_open_to_change() {
    let rig = Rig::new();
    let plain = json!({"command": ["sleep", "0.06"]});
    let admin = json!({"command": ["sleep", "0.06"], "cap_add": ["SYS_ADMIN"]});
    for (flags, spec) in [(&["-j1", "--no-recycle"][..], plain), (&["-j1"], admin)] {
        for status in rig.batch(flags, &vec![spec; rounds(6, 3)]) {
            assert_has(&status, json!({"exit_code": 0}));
            assert!(!was_recycled(&status), "{status}");
        }
    }
}
