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
        ("run -m 1,5g true", "is not a size"),
        ("run -m 64 true", "write 64m"),
        ("run -v /usr:/x -v /bin:/x true", "given twice"),
        ("run --collect /tmp/x:out true", "not in the sandbox"),
        (
            "run --tmpfs /sandbox --collect x:out true",
            "hides the files",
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
        ("batch", "<FILE>"),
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
