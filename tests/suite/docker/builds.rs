//! Builds and pushes through Docker's API, with and without buildx.

use super::*;
use crate::neighbours::{hide_the_hosts_state, remove_cgroups};

const DOCKERFILE: &str = "FROM 127.0.0.1:5000/box AS base
ARG WORD=none
COPY . /context
RUN echo $WORD $(cd /context; echo *) $(stat -c %a:%h:%u /context/program) >/seen; echo st''ep
CMD cat /seen
FROM base AS failing
RUN echo last words; exit 3
FROM base
";

fn with_context<'a>(rig: &'a Rig, flags: &[&str]) -> Host<'a> {
    let host = Host::with_flags(rig, flags);
    rig.write("context/Dockerfile", DOCKERFILE);
    rig.write(
        "context/.dockerignore",
        "ignored\nDockerfile\n.dockerignore\ncompose.yaml\n",
    );
    host.sh(&format!(
        "mkdir -p client/cli-plugins; echo {{}} >client/config.json
        ln -s {REPOSITORY}/{{tests/docker/docker-buildx,target/docker/bin/docker-compose}} client/cli-plugins
        cd context; touch ignored; echo é >é; seq 99999 >program; chown 7 program; chmod 4750 program; ln program twin"
    ));
    host
}

const SEEN: &str = "given program twin é 4750:2:0\n";

#[test]
fn docker_build_gives_one_image_with_and_without_buildx() {
    needs_client!("docker/bin/docker-buildx");
    let rig = Rig::new();
    let host = with_context(&rig, &[]);
    let mut ids = Vec::new();
    for buildkit in [1, 0] {
        let build = format!("DOCKER_BUILDKIT={buildkit} docker build --build-arg WORD=given");
        let script = format!(
            "{build} -t app --label a=b --iidfile id context >log 2>&1 || cat log; docker run --rm app"
        );
        assert_eq!(host.sh(&script), SEEN);
        ids.push(host.sh("[ $(cat id) = $(docker inspect -f {{.Id}} app) ]; cat id"));
        assert_eq!(
            host.sh(&format!("{build} -q --label a=b context 2>/dev/null"))
                .trim(),
            ids[0]
        );
        let failing = host
            .script(&format!("{build} --target failing context 2>&1"))
            .finish();
        let said = &failing.exits(1).stdout;
        assert!(
            said.contains("last words\n") && said.contains("Dockerfile line 7"),
            "{said}"
        );
    }
    assert_eq!(ids[0], ids[1]);
    assert_eq!(
        host.sh("docker history --format {{.CreatedBy}} app | head -n1"),
        "CMD cat /seen\n"
    );
    host.sh("docker system df | grep 'Build Cache  *2'; docker builder prune -f; docker system df | grep 'Build Cache  *0'");
    host.assert_empty();
}

#[test]
fn buildx_brings_secrets_contexts_and_stdin_and_is_told_what_is_not_built() {
    needs_client!("docker/bin/docker-buildx");
    let rig = Rig::new();
    let host = with_context(&rig, &["--strict-docker"]);
    let script = r#"mkdir extra; echo e >extra/e; for n in $(seq 99); do echo $n >extra/$n; done
        printf 'FROM base\nCOPY --from=extra . /x\nRUN --mount=type=secret,id=s cat /run/secrets/s /x/e /x/99 >/f; grep -c own /etc/hosts >>/f' |
            S=$'s\n' docker build -q -t one --secret id=s,env=S --add-host own:host-gateway \
                --build-context extra=extra --build-context base=docker-image://$BOX -f - context >/dev/null
        docker run --rm one sh -c 'stat -c %u /f; cat /f'
        docker run --rm $(tar -C context -cz . | docker build -q --build-arg WORD=piped -) sh -c 'cut -c1-5 /seen'"#;
    assert_eq!(host.sh(script), "0\ns\ne\n99\n1\npiped\n");
    for (flags, words) in [
        ("--platform linux/s390x", "for the platform linux/s390x"),
        ("--cache-from type=registry,ref=$BOX", "remote cache"),
        ("-o type=local,dest=out", "output of the type local"),
        ("--check", "--check"),
        ("--build-arg BUILDKIT_SYNTAX=$BOX", "with the frontend"),
    ] {
        host.refuses(&format!("docker build {flags} context"), 1, words);
    }
}

#[test]
fn compose_and_bake_build_several_targets_of_one_directory() {
    needs_client!("docker/bin/docker-buildx");
    let rig = Rig::new();
    let host = with_context(&rig, &[]);
    let service = |word| {
        format!("  {word}: {{image: {word}, build: {{context: ., args: {{WORD: {word}}}}}}}\n")
    };
    rig.write(
        "context/compose.yaml",
        format!("services:\n{}{}", service("given"), service("other")),
    );
    let script = "cd context; docker compose up --build >&2; docker compose logs --no-log-prefix given; docker compose down >&2
        docker buildx bake --set other.args.WORD=baked >&2; docker run --rm other sh -c 'cut -c1-5 /seen'";
    assert_eq!(host.sh(script), format!("{SEEN}baked\n"));
    host.assert_empty();
}

#[test]
fn a_build_ends_with_its_client_and_with_the_front() {
    needs_client!("docker/bin/docker-buildx");
    let rig = Rig::new();
    let mut host = with_context(&rig, &[]);
    rig.write(
        "context/Dockerfile",
        format!("FROM {IMAGE}\nRUN echo is''-running; sleep 600"),
    );
    let is_building = || {
        rig.shell("ls $SORTIE_DIR/images/v1/tmp $SORTIE_DIR/containers | grep -v '^/\\|^$\\|open' || true").ok() != ""
    };
    for command in [
        "DOCKER_BUILDKIT=0 exec docker",
        "exec docker-buildx",
        "exec docker",
    ] {
        let client = host
            .script(&format!("{command} build context 2>&1"))
            .start();
        client.wait_for_stdout("is-running");
        assert!(is_building());
        match command {
            "exec docker" => host.server.kill_front(),
            _ => client.signal(rustix::process::Signal::KILL),
        }
        wait_until("the build to end", || !is_building());
    }
    host.server.start();
}

#[test]
fn the_python_sdk_builds_and_pushes_an_image_that_podman_runs() {
    needs_client!("docker/bin/docker-buildx");
    needs!("podman", "runc");
    let rig = Rig::new();
    hide_the_hosts_state(&rig);
    let mut host = with_context(&rig, &[]);
    let program = format!("python {REPOSITORY}/tests/docker/builder.py");
    let id = host.sh(&program);
    let podman = "podman --root /run/podman --runtime runc --cgroup-manager cgroupfs --events-backend none --network-config-dir /run/networks";
    let script = format!(
        "{podman} pull -q --tls-verify=false 127.0.0.1:5000/app:1
        {podman} run --rm --network none --log-driver none --ulimit nofile=1024 --ulimit nproc=1024 127.0.0.1:5000/app:1"
    );
    assert_eq!(
        host.sh(&script),
        format!("{}{SEEN}", id.strip_prefix("sha256:").unwrap())
    );
    let script = "docker build -q --push -t 127.0.0.1:5000/app:2 context >/dev/null; docker push -a 127.0.0.1:5000/app | grep -c digest:";
    assert_eq!(host.sh(script), "2\n");
    host.refuses(
        "docker push 127.0.0.1:5000/none",
        1,
        "An image does not exist locally",
    );
    host.server.shutdown();
    remove_cgroups(&rig);
}
