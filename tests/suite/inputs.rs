//! Bad input gets one clear line and leaves nothing; untidy input works like tidy input.

use std::fs;

use crate::harness::*;

#[test]
fn a_mistake_gets_one_line_that_names_it() {
    let rig = Rig::new();
    rig.write("spaced.env", "A=1\nnot a variable\n");
    rig.write("latin.env", b"A=caf\xe9\n");
    rig.write("broken/config.json", "{");
    for (words, expected) in [
        ("run", "nothing to run"),
        ("bacth -", "'batch'"),
        ("run --memroy 1g true", "'--memory'"),
        ("run --security-opt a true", "goes in --seccomp"),
        (
            "run --storage-opt a true",
            "'--storage-opt' found (see --help)",
        ),
        ("run --pid other true", "host"),
        ("cp a b", "ID:PATH"),
        ("commit a", "<NAME>"),
        ("run -h", "'--hostname <NAME>'"),
        ("run --ulimit nofile=1k true", "not a whole number"),
        ("run -m 1,5g true", "is not a size"),
        ("run -m 64 true", "write 64m"),
        ("run -v /usr:/x -v /bin:/x true", "given twice"),
        ("run --collect /tmp/x:out true", "the job left no such file"),
        (
            "run --tmpfs /sandbox --collect x:out true",
            "mount below it",
        ),
        ("run --timeout soon true", "is not a time"),
        ("run --id ../x true", "is not an id"),
        ("run -v missing:/data true", "missing"),
        ("run -v /tmp true", ":TARGET"),
        ("run --rootfs missing true", "missing"),
        ("run --rootfs spaced.env true", "spaced.env"),
        ("run --bundle broken", "config.json"),
        ("run --stdin missing true", "missing"),
        ("run -u nobody-at-all true", "nobody-at-all"),
        ("run --env-file spaced.env true", "line 2"),
        ("run --env-file latin.env true", "save it as UTF-8"),
        ("run --env-file /dev/zero true", "limit of 1 MiB"),
        ("run --status-file missing/status true", "missing/status"),
        ("run --parent a true", "launch or batch"),
        ("--dir /dev/null/x run true", "--dir"),
        ("batch missing", "no such file"),
        ("batch broken", "is a directory"),
        ("batch -j 0 -", "--jobs"),
        ("batch --resume --replace -", "cannot be used with"),
        ("ls --state asleep", "running"),
    ] {
        let words: Vec<_> = words.split(' ').collect();
        let output = rig.sortie(&words).finish();
        output.fails(125, expected);
        assert_eq!(
            (output.stdout, rig.leaks()),
            (String::new(), vec![]),
            "{words:?}"
        );
    }
    assert_eq!(fs::read_dir(rig.path("dir/containers")).unwrap().count(), 0);
}

#[test]
fn flags_mean_what_they_do_in_docker() {
    let rig = Rig::new();
    let flags = ["-h", "db", "--pids-limit", "-1", "--ulimit", "stack=256m"];
    let ran = rig.run(&[&flags[..], &["sh", "-c", "hostname; ulimit -s; exit 3"]].concat());
    assert_eq!(ran.exits(3).stdout, "db\n262144\n");
    assert!(
        rig.sortie(&["run", "--help"])
            .finish()
            .ok()
            .contains("-h, --hostname")
    );
}

#[test]
fn a_program_with_the_name_of_an_image_is_pointed_out() {
    let rig = Rig::new();
    let import = format!("tar -cC {} . | sortie image import - echo", rig.rootfs());
    rig.shell(&import).ok();
    let ran = rig.run(&["echo", "hello"]);
    ran.fails(0, "a program of the host; for the image, give --image echo");
    assert_eq!(ran.stdout, "hello\n");
    for words in [&["--image", "echo", "echo"][..], &["/bin/echo"], &["true"]] {
        assert_eq!(rig.run(words).exits(0).stderr, "");
    }
}

#[test]
fn a_lack_of_pids_is_one_clear_line() {
    let rig = Rig::new();
    let has_limit = |folder: &std::path::PathBuf| folder.join("pids.max").exists();
    let cgroup = rig.cgroup_folders().into_iter().find(has_limit).unwrap();
    let jobs = rig.batch_file(&[json!({"command": ["true"]})]);
    let (cgroup, batch) = (cgroup.display(), format!("batch {jobs}"));
    for words in ["run true", &batch, "serve", "logs -f a"] {
        let enter = format!("echo 1 >{cgroup}/pids.max; echo $$ >{cgroup}/cgroup.procs");
        let output = rig.shell(&format!("{enter}; exec sortie {words}"));
        output.fails(125, "cannot start a thread");
    }
}

/// `text` as Windows and careless hands save it.
fn untidy(text: &str) -> [Vec<u8>; 3] {
    let text = format!("\u{feff}\r\n  {}", text.replace('\n', " \r\n\r\n"));
    let utf16 = |order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
    [
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        text.into(),
    ]
}

#[test]
fn files_work_however_they_were_saved() {
    let rig = Rig::new();
    for bytes in untidy("{\"command\": [\"echo\", \"größe\"]}\n") {
        let status = rig
            .sortie(&["batch", &rig.write("jobs", bytes)])
            .finish()
            .json();
        assert_eq!(log(&status, "stdout"), "größe\n");
    }
    for bytes in untidy("A=größe\n# a note\nB=two words\n") {
        let ran = rig.run(&["--env-file", &rig.write("env", bytes), "printenv", "A", "B"]);
        assert_eq!(ran.ok(), "größe\ntwo words\n");
    }
}

#[test]
fn an_env_file_is_read_as_docker_does_with_a_warning_where_dotenv_differs() {
    let rig = Rig::new();
    let lines = "A=\"secret\"\n\nB=secret # note\nC=a#b\nexport D='a # b'\n";
    let ran = rig.run(&[
        "--env-file",
        &rig.write("env", lines),
        "printenv",
        "A",
        "B",
        "C",
        "D",
    ]);
    assert_eq!(ran.ok(), "\"secret\"\nsecret # note\na#b\na # b\n");
    let warnings = Vec::from_iter(ran.stderr.lines());
    assert!(warnings[0].contains("line 1: the quotes are part of the value of A"));
    assert!(warnings[1].contains("line 3: the # and what follows are part of the value of B"));
    assert!(warnings.len() == 2 && !ran.stderr.contains("secret"));
}

#[test]
fn relative_paths_start_where_the_caller_is() {
    let rig = Rig::new();
    rig.write("data/file", "found");
    let spec = json!({"command": ["cat", "/data/file"], "mounts": [{"source": "data", "target": "/data"}]});
    rig.write("elsewhere/jobs", spec.to_string());
    let status = rig.sortie(&["batch", "elsewhere/jobs"]).finish().json();
    assert_eq!(log(&status, "stdout"), "found");
}

#[test]
fn an_endless_line_is_refused_at_once_and_in_little_memory() {
    let rig = Rig::new();
    let mut limited = rig.command("prlimit");
    let batch = limited
        .args(["--data=67108864", SORTIE, "batch", "/dev/zero"])
        .start();
    batch.wait_for_stdout("line 1: it is longer than the limit of 1 MiB");
    batch.signal(rustix::process::Signal::TERM);
    batch.finish().exits(125);
}

#[test]
fn the_largest_spec_runs() {
    let rig = Rig::new();
    let env: Value = (0..4096)
        .map(|n| (format!("V{n}"), "x".repeat(100)))
        .collect();
    let mut command = vec![
        "sh".into(),
        "-c".into(),
        "echo $# ${#V4095} ${#0}".into(),
        "y".repeat(131_071),
    ];
    command.resize(16_384, "word".to_owned());
    let status = rig.launch(json!({"id": "i".repeat(128), "command": command, "env": env}));
    assert_eq!(log(&status, "stdout"), "16380 100 131071\n");
}
