//! Tools that are given a Dockerfile, and no flag. Their jobs are in `tests/builders`, and
//! `scripts/test --harnesses` installs and runs them.

use super::*;

/// The script has the programs of `target/SET`, and starts in a copy of `tests/builders`.
#[track_caller]
fn prints(set: &str, script: &str, expected: &str) {
    needs_client!("builders/bin/tb");
    let rig = Rig::new();
    let host = Host::with_debian(&rig);
    let script = format!(
        "cp -r {REPOSITORY}/tests/builders/. .; ln -s {REPOSITORY}/tests/docker/docker-buildx client/cli-plugins
        PACKAGES={REPOSITORY}/target/builders PATH={REPOSITORY}/target/{set}/bin:$PATH
        {script}"
    );
    assert_eq!(host.run_set("schedulers", &script), expected);
    host.assert_empty();
}

/// Builds the stand-in for Ryuk.
const REAPER: &str = r#"printf 'FROM deb:12\nCOPY reaper.py /\nCMD ["python", "-u", "/reaper.py"]' |
    docker build -q -t testcontainers/ryuk:0.8.1 -t testcontainers/ryuk:0.14.0 -f - testcontainers >&2"#;

#[test]
#[ignore = "scripts/test --harnesses runs it"]
fn inspect_builds_a_sandbox() {
    prints("schedulers", "python inspect_task.py", "MADE\n");
}

#[test]
#[ignore = "scripts/test --harnesses runs it"]
fn harbor_builds_a_tasks_environment() {
    let script = "cp -r image harbor/environment; harbor run -p harbor -a oracle -o jobs >&2
        cat jobs/*/*/exception.txt >&2 || true; cat jobs/*/*/verifier/reward.txt";
    prints("schedulers", script, "1\n");
}

#[test]
#[ignore = "scripts/test --harnesses runs it"]
fn terminal_bench_builds_a_task_and_solves_it() {
    let script = "cp image/* bench/copy; mkdir bench/copy/tests; tb run --dataset-path bench --agent oracle >&2
        cat runs/*/run.log >&2; jq .accuracy runs/*/results.json";
    prints("builders", script, "1\n");
}

#[test]
#[ignore = "scripts/test --harnesses runs it"]
fn swe_rex_builds_its_two_stages() {
    let script =
        "docker build -q -t python:3.11.9-slim-bookworm --build-arg PACKAGES=$PACKAGES rex >&2
        python rex/deploy.py | tee /dev/stderr | grep ^/";
    prints("builders", script, "/root/python3.11/bin/swerex-remote\n");
}

#[test]
#[ignore = "scripts/test --harnesses runs it"]
fn act_builds_an_action() {
    let script = "git init -q project; cd project; install -D ../workflow.yml .github/workflows/ci.yml
        cp -r ../image .; cp ../action.yml image; git add .; git -c user.name=test -c user.email=test@localhost commit -qm first
        act -P ubuntu-latest=deb:12 --pull=false --action-offline-mode --no-cache-server \\
            --artifact-server-addr 127.0.0.1 --container-daemon-socket - | tee /dev/stderr | grep -o MADE";
    prints("harnesses", script, "MADE\n");
}

#[test]
#[ignore = "scripts/test --harnesses runs it"]
fn testcontainers_for_python_builds_an_image() {
    prints(
        "python",
        &format!("{REAPER}; python containers.py"),
        "MADE\n",
    );
}

#[test]
#[ignore = "scripts/test --harnesses runs it"]
fn testcontainers_for_node_builds_an_image() {
    let script = format!("{REAPER}; NODE_PATH=$PACKAGES/lib/node_modules node containers.cjs");
    prints("builders", &script, "MADE\nMADE\n");
}

#[test]
#[ignore = "scripts/test --harnesses runs it"]
fn the_devcontainer_command_builds_a_workspace() {
    let script = r#"echo '{"build": {"dockerfile": "Dockerfile"}, "remoteUser": "dev"}' >image/.devcontainer.json
        export HTTPS_PROXY=http://127.0.0.1:9 NO_PROXY=
        id=$(devcontainer up --workspace-folder image | tee /dev/stderr | jq -r .containerId)
        devcontainer exec --workspace-folder image sh -c 'id -un; cat /built'; docker rm -f $id >&2"#;
    prints("builders", script, "dev\nMADE\n");
}
