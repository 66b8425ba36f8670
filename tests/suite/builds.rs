//! `sortie build`: its results, its cache, its refusals, and what is left when it ends badly.

use rustix::process::Signal;

use crate::{harness::*, neighbours::*, server::kill_and_wait};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// With the image `box`, and a directory in memory, since a build syncs its file system.
fn rig() -> Rig {
    let mut rig = Rig::new();
    rig.tmpfs(&rig.path("memory"), "size=400m");
    rig.dir = rig.path("memory/dir");
    rig.rootfs();
    rig.shell("mkdir context; tar -C rootfs -c . | sortie image import - box")
        .ok();
    rig
}

fn start(rig: &Rig, dockerfile: &str, flags: &str) -> Process {
    rig.write("context/Dockerfile", dockerfile);
    let words = format!("build -t app --network none {flags} context");
    rig.sortie(&Vec::from_iter(words.split_whitespace()))
        .start()
}

fn build(rig: &Rig, dockerfile: &str, flags: &str) -> Output {
    start(rig, dockerfile, flags).finish()
}

#[track_caller]
fn inside(rig: &Rig, script: &str) -> String {
    rig.run(&["--image", "app", "sh", "-c", script]).ok()
}

/// Nothing but the cache and the images.
#[track_caller]
fn assert_nothing_is_left(rig: &Rig) {
    let left = "cd $SORTIE_DIR; find images/v1/tmp engines containers layers -mindepth 1 ! -name +open 2>/dev/null || true";
    wait_until("the clean-up", || rig.shell(left).ok().is_empty());
}

#[test]
fn the_dockerfiles_of_the_reference_give_what_buildah_gives() {
    needs!(
        "umoci",
        "skopeo",
        "runc",
        concat!(env!("CARGO_MANIFEST_DIR"), "/target/buildah/bin/buildah")
    );
    let mut rig = Rig::new();
    rig.tmpfs(&rig.path("memory"), "");
    rig.dir = rig.path("memory/dir");
    hide_the_hosts_state(&rig);
    let (own, _) = SORTIE.rsplit_once('/').unwrap();
    let path = format!(
        "{own}:{}:{REPOSITORY}/target/buildah/bin",
        std::env::var("PATH").unwrap()
    );
    let mut compare = rig.command(format!("{REPOSITORY}/tests/build/compare"));
    let found = compare.env("PATH", path).start().finish_slowly().ok();
    let known = include_str!("../build/differences").lines();
    let known = known.filter(|line| !line.is_empty() && !line.starts_with('#'));
    assert_eq!(
        Vec::from_iter(found.lines().map(str::trim_end)),
        Vec::from_iter(known)
    );
    remove_cgroups(&rig);
}

#[test]
fn what_buildah_lacks_follows_the_reference() {
    let rig = rig();
    let dockerfile = "# syntax=docker/dockerfile:1
        FROM box
        ARG NAME=a.tar.gz
        COPY --chmod=u=rwX,go= --parents src/**/*.c /to/
        COPY --from=extra e /to/${NAME%%.*}-${NAME##*.}-${NAME/tar/zip}
        COPY no*ne /to/
        ADD --unpack=false plain.tar /to/
        RUN --mount=type=secret,id=s,env=S echo ${#S} >/to/length";
    rig.shell("mkdir -p context/src/d extra; touch context/src/{a.c,d/b.c,d/c.h} extra/e; tar -cf context/plain.tar extra; printf 1234 >s").ok();
    build(
        &rig,
        dockerfile,
        "--build-context extra=extra --secret id=s",
    )
    .ok();
    let expected = "644 a-gz-a.zip.gz\n644 length\n644 plain.tar\n700 src\n600 src/a.c\n700 src/d\n600 src/d/b.c\n4\n";
    assert_eq!(
        inside(
            &rig,
            "cd /to; find * | sort | xargs stat -c '%a %n'; cat length"
        ),
        expected
    );
}

#[test]
fn a_step_is_cached_by_its_content_and_no_change_is_missed() {
    let rig = rig();
    let dockerfile = "FROM box\nCOPY f /f\nARG A\nRUN cat /f /proc/sys/kernel/random/uuid >/made";
    rig.shell("echo 1 >context/f; echo >context/other").ok();
    let mut ids = vec![build(&rig, dockerfile, "").ok()];
    for (change, flags, is_new) in [
        (
            "touch -d @5 context/f; chown 7 context/f; echo 2 >context/other",
            "--build-arg UNUSED=1 --build-arg HTTP_PROXY=x",
            false,
        ),
        ("echo 2 >context/f; touch -d @5 context/f", "", true),
        ("chmod +x context/f", "", true),
        ("true", "--build-arg A=1", true),
        ("true", "--no-cache", true),
        ("true", "", false),
        ("sortie image rm app", "", false),
        ("sortie image prune", "", true),
    ] {
        rig.shell(change).ok();
        let id = build(&rig, dockerfile, flags).ok();
        assert_eq!(
            (!ids.contains(&id), ids.last() != Some(&id)),
            (is_new, is_new),
            "{change} {flags}"
        );
        ids.push(id);
    }
    // The first step writes only to the cache mount, and still the second has to run again.
    let dockerfile = "FROM box\nRUN --mount=type=cache,target=/c --mount=target=/in cp /in/f /c\nRUN --mount=type=cache,target=/c cp /c/f /f";
    for text in ["3\n", "4\n"] {
        rig.write("context/f", text);
        build(&rig, dockerfile, "").ok();
        assert_eq!(
            inside(&rig, "cat /f; ls -d /c /in 2>/dev/null || true"),
            text
        );
    }
    rig.shell("sortie image rm app box; sortie image prune")
        .ok();
    assert_eq!(
        rig.shell("find $SORTIE_DIR/images/v1/{layers,steps,caches} -mindepth 1")
            .ok(),
        ""
    );
}

#[test]
fn stages_run_side_by_side_and_builds_at_once_share_a_step() {
    let rig = rig();
    let step = |own, other| {
        format!(
            "FROM box AS {own}\nRUN --mount=type=cache,target=/c echo >>/c/{own}; until [ -e /c/{other} ]; do sleep 0.01; done; cp /c/{own} /\n"
        )
    };
    let dockerfile = format!(
        "{}{}FROM a\nCOPY --from=b /b /",
        step("a", "b"),
        step("b", "a")
    );
    let first = start(&rig, &dockerfile, "");
    let others = [(); 3].map(|()| {
        rig.sortie(&["build", "--network", "none", "context"])
            .start()
    });
    let id = first.finish().ok();
    assert_eq!(
        others.map(|it| it.finish().ok()),
        [(); 3].map(|()| id.clone())
    );
    assert_eq!(
        rig.shell("cat $SORTIE_DIR/images/v1/caches/*/*").ok(),
        "\n\n"
    );
}

#[test]
fn a_secret_is_in_no_file_of_the_directory_and_in_no_key() {
    let rig = rig();
    let dockerfile = "FROM box\nRUN --mount=type=secret,id=s --mount=type=secret,id=s,env=S,required [ $S = $(cat /run/secrets/s) ] && touch /ok";
    build(&rig, dockerfile, "").says(1, "line 2: secret s: not found");
    rig.write("s", "hush-hush");
    let built = build(&rig, dockerfile, "--secret id=s,src=s");
    assert!(!built.stderr.contains("hush"));
    rig.shell("! grep -r hush-hush $SORTIE_DIR && ! sortie image save app | grep hush-hush")
        .ok();
    assert_eq!(
        inside(&rig, "ls /ok /run/secrets 2>/dev/null || true"),
        "/ok\n"
    );
    rig.write("s", "other");
    assert_eq!(
        build(&rig, dockerfile, "--secret id=s,src=s").ok(),
        built.ok()
    );
}

#[test]
fn no_path_or_link_leads_out_of_the_context_or_the_image() {
    let rig = rig();
    let outside = rig.write("outside/f", "private");
    let folder = rig.path("outside");
    rig.shell(&format!(
        "ln -s {outside} context/absolute; ln -s ../outside context/relative; echo mine >context/f"
    ))
    .ok();
    for source in ["absolute", "relative/f", "../outside/f", &outside] {
        build(&rig, &format!("FROM box\nCOPY {source} /"), "").says(1, "not found");
        build(
            &rig,
            &format!("FROM box\nRUN --mount=source={source},target=/m true"),
            "",
        )
        .says(1, "not found");
    }
    build(
        &rig,
        &format!("FROM box\nRUN ln -s {folder} /out\nCOPY f /out/"),
        "",
    )
    .ok();
    assert_eq!(inside(&rig, &format!("cat {outside}")), "mine\n");
    assert_eq!(std::fs::read_to_string(outside).unwrap(), "private");
    let climbing = "tar -cPf context.tar context/../outside/f --transform s,context,., && sortie build - <context.tar";
    rig.shell(climbing).says(1, "leads out of its directory");
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let rig = rig();
    for (dockerfile, words) in [
        (
            "FROM box\n\nRUN echo said; exit 3",
            "line 3: process \"/bin/sh -c echo said; exit 3\" did not complete successfully: exit code: 3",
        ),
        ("FROM box\nRUN echo sa''id; false", "\nsaid\n"),
        (
            "# syntax=example.test/other\nFROM box",
            "line 1: sortie does not build with the frontend \"example.test/other\"",
        ),
        ("FROM box\nRUNN true", "line 2: RUNN: unknown instruction"),
        (
            "FROM box\nRUN --mount=type=ssh true",
            "line 2: sortie does not build RUN --mount=type=ssh",
        ),
        (
            "FROM box\nRUN --security=insecure true",
            "line 2: sortie does not build RUN --security=insecure",
        ),
        (
            "FROM box\nADD git@example.test:a/b.git /",
            "line 2: sortie does not build from the Git repository",
        ),
        (
            "FROM box\nCOPY --frm=a b c",
            "line 2: sortie does not build COPY --frm",
        ),
        (
            "FROM --platform=linux/s390x box",
            "line 1: sortie does not build for the platform linux/s390x",
        ),
        (
            "FROM box\nRUN <<END\ntrue",
            "line 2: the here-document END has no end",
        ),
        (
            "FROM box\nCOPY --from=b a a\nFROM box AS b\nCOPY --from=0 a a",
            "line 2: the stage b has to come before",
        ),
        ("FROM box\nCOPY none /", "line 2: \"/none\": not found"),
        ("FROM box\nUSER nobody-here\nRUN true", "line 3: "),
        (
            "FROM 127.0.0.1:9/none",
            "line 1: cannot pull 127.0.0.1:9/none",
        ),
        ("# Nothing", "no FROM"),
        (
            &format!("FROM box\nENV A=1\n{}", "ENV A=$A$A\n".repeat(40)),
            "grows to over 1 MiB",
        ),
        (&"#\n".repeat(600_000), "larger than 1 MiB"),
    ] {
        build(&rig, dockerfile, "-q").says(1, words);
    }
    build(&rig, "FROM box", "--target none").says(1, "\"none\" could not be found");
    assert_nothing_is_left(&rig);
}

#[test]
fn files_as_windows_saves_them_give_the_same_image() {
    let rig = rig();
    let dockerfile = "FROM box\nCOPY . \\\n /c\nRUN <<END\nls /c >/seen\nEND\n";
    rig.shell(
        "touch context/{a,b}; printf 'a\\nDockerfile\\n.dockerignore\\n' >context/.dockerignore",
    )
    .ok();
    let id = build(&rig, dockerfile, "").ok();
    assert_eq!(inside(&rig, "cat /seen"), "b\n");
    rig.shell(
        "cd context; sed 's/$/\\r/' .dockerignore | iconv -t utf-16 >rules; mv rules .dockerignore",
    )
    .ok();
    assert_eq!(
        build(
            &rig,
            &format!("\u{feff}{}", dockerfile.replace('\n', "\r\n")),
            ""
        )
        .ok(),
        id
    );
}

#[test]
fn a_build_whose_client_leaves_or_that_is_killed_leaves_nothing_but_its_cache() {
    let rig = rig();
    let dockerfile = "FROM box\nRUN echo 1 >/one\nRUN echo 2 >/two; echo is''-running; sleep 600";
    let running = || {
        let client = start(&rig, dockerfile, "");
        wait_until("the step", || client.stderr().contains("is-running"));
        client
    };
    let client = running();
    // What the build has made is its own until it ends.
    rig.shell("sortie image rm box && sortie image prune && [ $(ls -d $SORTIE_DIR/images/v1/layers/*/ | wc -l) = 2 ]").ok();
    client.signal(Signal::KILL);
    assert_nothing_is_left(&rig);

    rig.shell("tar -C rootfs -c . | sortie image import - box")
        .ok();
    let client = running();
    let is_builder = |pid: &i32| {
        std::fs::read_to_string(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|words| words.contains("__build"))
    };
    rig.processes()
        .into_iter()
        .filter(is_builder)
        .for_each(kill_and_wait);
    client.finish().says(1, "has died");
    assert!(
        build(&rig, "FROM box\nRUN echo 1 >/one", "")
            .stderr
            .contains("CACHED")
    );
    rig.shell("sortie image prune").ok();
    assert_nothing_is_left(&rig);
}

#[test]
fn a_layer_that_was_not_synced_before_the_host_went_down_is_made_again() {
    let rig = rig();
    build(&rig, "FROM box\nRUN echo whole >/f\nRUN false", "").exits(1);
    let power_cut = "cd $SORTIE_DIR/images/v1/layers; mark=$(echo *.unsynced); ln -sfT boot-earlier $mark; : >${mark%.*}/f";
    rig.shell(power_cut).ok();
    build(&rig, "FROM box\nRUN echo whole >/f", "").ok();
    assert_eq!(inside(&rig, "cat /f"), "whole\n");
}

#[test]
fn the_cache_gives_way_when_the_disk_is_nearly_full() {
    let rig = rig();
    for round in 0..6 {
        build(&rig, &format!("FROM box\nRUN --mount=type=cache,target=/{round} head -c 70m /dev/zero >/{round}/f; touch /{round}.ran"), "").ok();
    }
    // Six would not fit, and the last build's is still of use.
    let kept = rig
        .shell("find $SORTIE_DIR/images/v1/caches -name f | wc -l")
        .ok();
    assert!((1..6).contains(&kept.trim().parse().unwrap()), "{kept}");
}
