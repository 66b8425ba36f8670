//! A short run of each scenario against the real sortie, and proof that wrong results and leaks
//! are caught. Each run has an arena of its own, so that it sees nothing of the others.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use serde_json::Value;
use tempfile::TempDir;

const LOADGEN: &str = env!("CARGO_BIN_EXE_loadgen");
const ARENA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/arena");

struct Run {
    out: TempDir,
    output: Output,
}

impl Run {
    fn new(arguments: &str) -> Self {
        let out = TempDir::new().unwrap();
        let (scenario, flags) = arguments.split_once(' ').unwrap();
        let mut command = Command::new(ARENA);
        command
            .args([LOADGEN, scenario, "--warmup", "2", "--out"])
            .arg(out.path());
        let output = command.args(flags.split(' ')).output().unwrap();
        Self { out, output }
    }

    fn said(&self) -> String {
        String::from_utf8_lossy(&[&self.output.stdout[..], &self.output.stderr].concat()).into()
    }

    fn exits(self, code: i32) -> Self {
        // The problems follow the tables, which are many.
        let said = self.said();
        let end = &said[said.floor_char_boundary(said.len().saturating_sub(4000))..];
        assert_eq!(self.output.status.code(), Some(code), "{end}");
        self
    }

    fn says(&self, words: &str) -> &Self {
        assert!(
            self.said().contains(words),
            "no {words:?} in:\n{}",
            self.said()
        );
        self
    }

    fn file(&self, name: &str) -> String {
        fs::read_to_string(self.out.path().join(name)).unwrap()
    }

    fn trials(&self) -> Vec<Value> {
        let results: Value = serde_json::from_str(&self.file("results.json")).unwrap();
        results["trials"].as_array().unwrap().clone()
    }

    /// The one trial of a run that must have gone well.
    fn clean(self) -> Value {
        self.exits(0).trials().remove(0)
    }
}

fn offline(arguments: &[&Path]) -> Run {
    let output = Command::new(LOADGEN).args(arguments).output().unwrap();
    let out = TempDir::new().unwrap();
    Run { out, output }
}

/// A program that takes a runtime's place and runs `script`.
fn impostor(dir: &TempDir, name: &str, script: &str) -> PathBuf {
    let path = dir.path().join(name);
    // Written by a child, since a file that this process has open may reach a fork of another test.
    let written = Command::new("sh")
        .args([
            "-c",
            r#"printf '#!/bin/sh\n[ $1 = --version ] && exit\n%s\n' "$1" >"$0""#,
        ])
        .arg(&path)
        .arg(script)
        .status();
    assert!(written.unwrap().success());
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path
}

fn count(trial: &Value, event: &str) -> u64 {
    trial["counts"][event].as_u64().unwrap_or(0)
}

fn assert_positive(trial: &Value, figures: &[&str]) {
    for name in figures {
        assert!(
            trial["figures"][name].as_f64() > Some(0.0),
            "{name}: {}",
            trial["figures"]
        );
    }
}

#[test]
fn calls_blobs_and_commits_are_checked_and_measured() {
    for (arguments, figure) in [
        ("call -n 20", "launches_per_second"),
        ("blob -n 2", "ms_to_running_64_to_2_mib"),
        ("commit --rounds 1", "commit_to_cp"),
        ("pull -n 20", "pull_times_as_fast_as_podman"),
    ] {
        let trials = Run::new(arguments).exits(0).trials();
        assert!(
            trials[0]["figures"][figure].as_f64() > Some(0.0),
            "{arguments}"
        );
    }
}

#[test]
fn churn_gets_every_kind_of_job_its_own_code_and_output() {
    let jobs = "bundle,bundle:seccomp,host,rootfs:unconfined,image,images";
    let run = Run::new(&format!(
        "churn -n 20 --work echo --via server,batch --job {jobs}"
    ));
    let trials = run.exits(0).trials();
    assert_eq!(trials.len(), 12);
    for trial in trials {
        assert_eq!(trial["launches"], 20);
        assert_eq!(
            trial["latencies"].as_array().unwrap().len(),
            10,
            "every stage is timed"
        );
    }
}

#[test]
fn every_launcher_runs_the_jobs_that_work() {
    let launchers = "server,batch,run,docker,floor";
    let run = Run::new(&format!(
        "churn -n 12 -c 2 --work prints,creates,changes --via {launchers}"
    ));
    assert_eq!(run.exits(0).trials().len(), 15);
    Run::new("churn -n 25 -c 2 --job host,rootfs,images").exits(0);
    Run::new("churn -n 6 -c 2 --via floor --work creates,changes --no-recycle").exits(0);
}

#[test]
fn each_case_has_its_own_work_and_a_runtime_runs_true() {
    let pairs = "server=image,server=image+changes,sortie-oci=bundle";
    let trials = Run::new(&format!("churn -n 10 --work prints --pair {pairs}"))
        .exits(0)
        .trials();
    let works = Vec::from_iter(trials.iter().map(|trial| trial["work"].clone()));
    assert_eq!(works, ["prints", "changes", "true"]);
    assert_positive(
        &trials[0],
        &["cpu_ms_per_launch_of_front", "cpu_ms_per_launch_of_engines"],
    );
}

#[test]
fn a_root_that_shows_an_earlier_job_fails_the_run() {
    let dir = TempDir::new().unwrap();
    // It is called as `run --rootfs ROOT COMMAND...`, and lets every job write to ROOT itself.
    let script = r#"root=$3; shift 3; exec chroot "$root" "$@""#;
    let hoarder = impostor(&dir, "hoarder", script);
    for work in ["creates", "changes"] {
        let flags = format!(
            "--via run --job rootfs --work {work} --sortie {}",
            hoarder.display()
        );
        Run::new(&format!("churn -n 1 -c 1 {flags}"))
            .exits(1)
            .says("outcome exited, code 122");
    }
}

#[test]
fn compare_takes_the_launchers_in_turn() {
    let run = Run::new("compare -n 20 --rounds 2 --no-recycle --via server,sortie-oci,floor");
    let order: Vec<_> = run
        .exits(0)
        .trials()
        .iter()
        .map(|it| it["via"].clone())
        .collect();
    assert_eq!(order, ["server", "sortie-oci", "floor"].repeat(2));
}

#[test]
fn pairs_name_the_cases_one_by_one() {
    let run = Run::new("churn -n 20 -c 4 --pair run=images,run=bundle,floor=image,floor=bundle");
    let trials = run.exits(0).trials();
    assert_eq!(
        Vec::from_iter(trials.iter().map(|it| it["case"].as_str().unwrap())),
        [
            "run images+creates c=4",
            "run bundle c=4",
            "floor image+creates c=4",
            "floor bundle c=4"
        ]
    );
}

#[test]
fn killing_is_timed_for_the_server_and_the_floor() {
    let run = Run::new("kill -n 30 --via server,floor --job image,bundle");
    let trials = run.exits(0).trials();
    assert_eq!(trials.len(), 4);
    for trial in trials {
        assert_eq!(trial["launches"], 30);
        assert_positive(&trial, &["seconds_to_kill_and_clean_up"]);
    }
}

#[test]
fn a_launch_in_another_image_and_files_left_to_delete_fail_the_run() {
    let dir = TempDir::new().unwrap();
    let script = format!(
        r#"[ $1 = run ] && mkdir -p "$SORTIE_DIR/trash/left" && shift 3 &&
            set -- run --image loadgen-busybox:0 "$@"
        exec {} "$@""#,
        Path::new(LOADGEN).with_file_name("sortie").display()
    );
    let muddler = impostor(&dir, "muddler", &script);
    Run::new(&format!(
        "churn -n 2 --deadline 3s --via run --job images --work true --sortie {}",
        muddler.display()
    ))
    .exits(1)
    .says("expected Code(1), but it is finished, outcome exited, code 121")
    .says("/trash/left");
}

#[test]
fn a_burst_of_sleepers_all_end_rightly() {
    let trials = Run::new("burst -n 200 --work 200ms --via server,batch --job rootfs")
        .exits(0)
        .trials();
    assert!(trials.iter().all(|trial| trial["launches"] == 200));
}

#[test]
fn a_fixed_rate_is_never_run_ahead_of() {
    let trial = Run::new("churn --via floor -n 21 --rate 100").clean();
    assert!(trial["seconds"].as_f64() >= Some(0.2));
}

#[test]
fn density_measures_a_full_host_and_empties_it() {
    let trial = Run::new("density -n 60 -t 100ms").clean();
    let times = [
        "seconds_to_kill_all",
        "seconds_from_restart_to_list",
        "launch_p50_ms_full",
    ];
    assert_positive(&trial, &times);
    assert_positive(&trial, &["kib_each_in_init", "descriptors_each"]);
}

#[test]
fn output_is_kept_whole_and_others_launch_beside_a_flood() {
    let trial = Run::new("output --mib 16 -n 20").clean();
    assert_positive(&trial, &["mib_per_second_to_cat", "launch_p99_ms_flooded"]);
}

#[test]
fn every_oom_kill_is_reported_as_one() {
    assert_eq!(Run::new("oom -n 50 -c 4").clean()["launches"], 50);
}

#[test]
fn launches_run_exactly_once_through_kills_of_the_front() {
    let trial = Run::new("crash -n 300 --fault-count 10").clean();
    assert_eq!(
        (
            count(&trial, "fault front"),
            count(&trial, "outcome exited")
        ),
        (10, 300)
    );
}

#[test]
fn no_launch_runs_twice_through_kills_of_everything() {
    let trial = Run::new("crash -n 300 --faults engine,all --fault-count 10").clean();
    assert_eq!(
        (count(&trial, "fault engine"), count(&trial, "fault all")),
        (5, 5)
    );
}

#[test]
fn a_storm_leaves_nothing_behind() {
    let trial = Run::new("storm -n 200 --fault-count 4").clean();
    for episode in ["logs", "attach", "restart", "stop", "remove", "exec"] {
        assert!(
            count(&trial, &format!("docker {episode}")) > 0,
            "{}",
            trial["counts"]
        );
    }
    for outcome in ["exited", "stopped", "out_of_memory"] {
        assert!(
            count(&trial, &format!("outcome {outcome}")) > 0,
            "{}",
            trial["counts"]
        );
    }
}

#[test]
fn a_short_soak_survives_every_fault() {
    let trial = Run::new("soak -n 500 --fault-count 7").clean();
    for fault in [
        "front",
        "engine",
        "all",
        "stop",
        "disk",
        "descriptors",
        "pids",
    ] {
        assert_eq!(count(&trial, &format!("fault {fault}")), 1);
    }
}

#[test]
fn scale_compares_each_call_on_two_servers_and_measures_followers() {
    let trial = Run::new("scale -n 2 --calls 2 --followers 10 -t 100ms").clean();
    assert_positive(
        &trial,
        &[
            "tenfold_to_base_logs_tail",
            "tenfold_to_base_docker_inspect",
            "worst_tenfold_to_base",
        ],
    );
    for name in [
        "percent_of_a_core_with_followers",
        "percent_of_a_core_with_docker_followers",
    ] {
        assert!(trial["figures"][name].is_number(), "{}", trial["figures"]);
    }
}

#[test]
fn a_wrong_result_fails_the_run() {
    let dir = TempDir::new().unwrap();
    let liar = impostor(&dir, "liar", "exit 0");
    let run = Run::new(&format!("churn -n 2 --work echo --via {}", liar.display()));
    run.exits(1)
        .says(r#"expected the output "out lg"#)
        .says("expected Code(1)");
}

#[test]
fn a_stuck_launch_fails_the_run() {
    let dir = TempDir::new().unwrap();
    let sloth = impostor(&dir, "sloth", "exec sleep 600");
    let run = Run::new(&format!(
        "churn -n 1 --deadline 200ms --via {}",
        sloth.display()
    ));
    run.exits(1).says("stuck for 200ms");
}

#[test]
fn each_kind_of_leak_fails_the_run() {
    let dir = TempDir::new().unwrap();
    let script = "cd /run; mkdir mounted || exit 0
        sleep 600 &
        mount -t tmpfs none mounted
        touch held; unshare --uts=held true
        ip link add stray type bridge
        mkdir /sys/fs/cgroup/pids/stray || mkdir /sys/fs/cgroup/stray";
    let slob = impostor(&dir, "slob", script);
    Run::new(&format!(
        "churn -n 1 --deadline 2s --via {}",
        slob.display()
    ))
    .exits(1)
    .says("(sleep) sleep 600")
    .says("leaked: mount /run/mounted")
    .says("leaked: namespace /run/held")
    .says("leaked: interface stray")
    .says("leaked: cgroup /sys/fs/cgroup/");
}

#[test]
fn a_saved_run_can_be_reported_again_and_compared() {
    let run = Run::new("churn --via floor --job bundle -n 50 -c 1,4").exits(0);
    assert!(
        run.file("churn-floor-bundle-c-4-round-1.hlog")
            .contains("\nTag=total,")
    );
    assert!(run.file("plot.svg").contains("floor bundle c=4"));
    let page = run.file("report.html");
    assert!(page.contains("<svg") && !page.contains("src=") && !page.contains("href="));

    let saved = run.out.path();
    offline(&["report".as_ref(), saved, saved])
        .exits(0)
        .says("200 launches");
    offline(&["diff".as_ref(), saved, saved])
        .exits(0)
        .says("+0.0%");

    let future = run
        .file("results.json")
        .replace(r#""format":1"#, r#""format":2"#);
    fs::write(saved.join("results.json"), future).unwrap();
    offline(&["report".as_ref(), saved])
        .exits(2)
        .says("it has format 2");
}

#[test]
fn what_a_launcher_says_stays_text_in_the_reports() {
    let dir = TempDir::new().unwrap();
    let shouter = impostor(&dir, "<b>", r"printf '\033[2J<script>\n' >&2; exit 1");
    let run = Run::new(&format!("churn -n 1 --via {}", shouter.display())).exits(1);
    let page = run.file("report.html");
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script") && !page.contains("<b>"));
    assert!(!run.says("<script>").said().contains('\x1b'));
}

#[test]
fn a_request_that_makes_no_sense_is_refused_before_anything_runs() {
    for (arguments, words) in [
        ("storm --via batch", "use --via server"),
        ("churn --via nosuchruntime", "cannot find nosuchruntime"),
        ("churn --via floor --work echo", "--work true"),
        ("churn --job bundle --work creates", "is read-only"),
        ("churn --job host --work changes", "is read-only"),
        ("call --pair server=image+creates", "leave out +creates"),
        ("churn --sortie /nowhere", "give --sortie"),
        ("churn -c 0", "--concurrency"),
        ("oom --job bundle", "use --job"),
        ("soak --server /run", "leave out --server"),
        ("churn --server /run", "cannot connect to /run/sortie.sock"),
    ] {
        Run::new(arguments).exits(2).says(words);
    }
}

#[test]
fn dockers_api_launches_on_both_networks_and_runs_execs() {
    let trials = Run::new("churn -n 30 -c 4 --via docker --job image,bridged")
        .exits(0)
        .trials();
    assert_eq!(
        Vec::from_iter(trials.iter().map(|it| it["launches"].as_u64())),
        [Some(30); 2]
    );
    let trial = Run::new("exec -n 30 -c 4").clean();
    assert!(
        trial["figures"]["execs_per_second"].as_f64() > Some(0.0),
        "{trial}"
    );
}
