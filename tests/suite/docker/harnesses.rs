//! The clients that are too large for every run. Their jobs are in `tests/harnesses`, and
//! `scripts/test --harnesses` installs and runs them.

use super::*;

#[track_caller]
fn prints(script: &str, expected: &str) {
    needs_client!("harnesses/bin/act");
    let rig = Rig::new();
    let host = Host::with_debian(&rig);
    assert_eq!(host.run_set("harnesses", script), expected);
    host.assert_empty();
}

#[test]
#[ignore = "scripts/test --harnesses runs it"]
fn swe_benchs_harness_resolves_an_instance() {
    let script = "docker run --name bed deb:12 sh -c 'git init -q /testbed; echo ANSWER = 41 >/testbed/answer.py'
        docker commit bed instance:1 >/dev/null; docker rm bed >/dev/null
        python -m swebench.harness.run_evaluation -d instances.json -p gold -id r1 >&2
        find . -name gold.r1.json -exec jq -c .resolved_ids {} +";
    prints(script, "[\"sample-1\"]\n");
}

#[test]
#[ignore = "scripts/test --harnesses runs it"]
fn act_runs_a_workflow_with_a_service() {
    let script = "docker commit -c 'CMD python -m http.server 8000' $(docker create --name web deb:12 true) web:1 >&2
        docker rm web >&2; git init -q project; cd project; install -D ../workflow.yml .github/workflows/ci.yml
        git add .; git -c user.name=test -c user.email=test@localhost commit -qm first
        act -P ubuntu-latest=deb:12 --pull=false --action-offline-mode --no-cache-server \\
            --artifact-server-addr 127.0.0.1 --container-daemon-socket - | tee /dev/stderr | grep -o 'seen: [0-9].*'";
    prints(script, "seen: 200 root\n");
}

#[test]
#[ignore = "scripts/test --harnesses runs it"]
fn cwltool_scatters_a_step() {
    prints(
        "cwltool --parallel --outdir out count.cwl count.json | jq -r '.counts[].path' | xargs cat",
        "4\n6\n",
    );
}

#[test]
#[ignore = "scripts/test --harnesses runs it"]
fn airflows_operator_runs_a_task_and_reports_a_failure() {
    prints("python operator_task.py | tail -n2", "42\nfailed\n");
}
