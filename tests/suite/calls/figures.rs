//! The usage by which a judge ranks.

use super::*;

fn figure(status: &Value, name: &str) -> f64 {
    status["usage"][name]
        .as_f64()
        .unwrap_or_else(|| panic!("no {name} in {status}"))
}

const MIB: f64 = (1 << 20) as f64;

#[test]
fn the_same_job_has_the_same_resident_memory_whatever_is_cached_or_reused() {
    let rig = Rig::new();
    rig.import_base();
    let (server, input) = (
        rig.serve(&["--engines", "1"]),
        rig.write("input", vec![b'\n'; 30 << 20]),
    );
    rig.shell("sync input; dd if=input iflag=nocache count=0")
        .ok();
    let spec = job(
        "wc -l; payload alloc 20",
        json!({"image": "base", "stdin": {"path": input}, "limits": {"memory": "256m"}}),
    );
    let peaks: Vec<_> = (0..3)
        .map(|_| figure(&server.run(spec.clone()), "peak_rss_bytes") / MIB)
        .collect();
    assert!(
        peaks.iter().all(|peak| (20.0..23.0).contains(peak)),
        "{peaks:?}"
    );
    let idle = server.run(json!({"image": "base", "command": ["true"]}));
    assert!(figure(&idle, "peak_rss_bytes") < 3.0 * MIB, "{idle}");
}

#[test]
fn cpu_time_is_split_and_is_what_the_jobs_processes_have_used() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let script = "import os, time\nwhile time.process_time() < 0.3: sum(range(10000))\nprint(time.process_time(), flush=True); os._exit(0)";
    let status = server.run(json!({"command": ["python3", "-c", script]}));
    let own: f64 = printed(&status).trim().parse().unwrap();
    let [all, user, system] =
        ["cpu_seconds", "cpu_user_seconds", "cpu_system_seconds"].map(|name| figure(&status, name));
    assert!(
        (own..own + 0.05).contains(&all) && user > system && (user + system - all).abs() < 1e-5,
        "{status}"
    );
    let status = server.run(sh("dd if=/dev/zero of=/dev/null bs=1M count=5000"));
    assert!(
        figure(&status, "cpu_system_seconds") > figure(&status, "cpu_user_seconds"),
        "{status}"
    );
}

#[test]
fn a_job_that_is_killed_at_a_limit_still_has_its_figures() {
    let rig = Rig::new();
    rig.import_base();
    let fields = json!({"image": "base", "limits": {"cpu_time": "300ms"}});
    let spec = job(
        "a=$(head -c 8m /dev/zero | tr '\\0' x); (while :; do :; done) & wait",
        fields,
    );
    let status = rig.launch(spec);
    assert_has(
        &status,
        json!({"outcome": "cpu_time_exceeded", "signal": 9}),
    );
    assert!(
        figure(&status, "cpu_seconds") >= 0.3 && figure(&status, "cpu_user_seconds") > 0.0,
        "{status}"
    );
    assert!(figure(&status, "peak_rss_bytes") > MIB, "{status}");
}
