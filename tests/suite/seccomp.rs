//! Seccomp profiles in the kernel.

use crate::harness::*;

/// What the kernel answers to each call, written as `NUMBER,ARGUMENT...`.
fn answers(rig: &Rig, flags: &[&str], calls: &[&str]) -> Vec<String> {
    let mut run = rig.sortie(&["run", "-v", &rig.payload_volume()]);
    run.args(flags)
        .arg("/payload")
        .args(calls.iter().flat_map(|call| ["syscall", call]));
    run.finish().ok().lines().map(String::from).collect()
}

const IO_URING_SETUP: &str = "425";
const UNSHARE_NOTHING: &str = "272";
const CLONE3: &str = "435";
const OLD_PERSONALITY: &str = "135,262144";

#[test]
fn the_default_profile_denies_by_capability() {
    let rig = Rig::new();
    let calls = [
        IO_URING_SETUP,
        UNSHARE_NOTHING,
        CLONE3,
        OLD_PERSONALITY,
        "135,8",
    ];
    assert_eq!(
        answers(&rig, &[], &calls),
        ["errno 1", "errno 1", "errno 38", "errno 1", "ok"]
    );
    let admin = answers(&rig, &["--cap-add", "sys_admin"], &calls);
    assert_eq!(admin, ["errno 1", "ok", "errno 22", "errno 1", "ok"]);
    let free = answers(&rig, &["--seccomp", "unconfined"], &calls);
    assert_eq!(free, ["errno 14", "ok", "errno 22", "ok", "ok"]);
}

#[test]
fn the_default_profile_refuses_crypto_and_hypervisor_sockets() {
    let [internet, crypto, vsock] = ["41,2,1", "41,38,5", "41,40,1"];
    assert_eq!(
        answers(&Rig::new(), &[], &[internet, crypto, vsock]),
        ["ok", "errno 1", "errno 1"]
    );
}

#[test]
fn a_profile_compares_all_64_bits_of_an_argument() {
    let rig = Rig::new();
    let above = json!([{"index": 1, "op": "SCMP_CMP_GT", "value": 1u64 << 32 | 5}]);
    let rules = json!([{"names": ["getppid", "of_another_machine"], "action": "SCMP_ACT_ERRNO", "errnoRet": 42, "args": above}]);
    let file = rig.write(
        "profile.json",
        json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": rules}).to_string(),
    );
    let calls = [
        "110,0,6",
        "110,0,4294967301",
        "110,0,4294967302",
        "110,0,8589934592",
    ];
    assert_eq!(
        answers(&rig, &["--seccomp", &file], &calls),
        ["ok", "ok", "errno 42", "errno 42"]
    );
    rig.write("profile.json", r#"{"defaultAction": "allow"}"#);
    rig.run(&["--seccomp", &file, "true"])
        .fails(125, "SCMP_ACT_ALLOW");
}

#[test]
fn the_default_profile_also_holds_for_32_bit_calls() {
    needs!("gcc");
    let rig = Rig::new();
    let source = r#"
        int words[] = {2, 1, 0};
        int main() { int r; asm volatile("int $0x80" : "=a"(r) : "a"(N), "b"(B), "c"(C), "d"(0));
                     return r < 0 ? -r : 0; }"#;
    rig.write("call.c", source);
    // All three succeed unless they are denied.
    let unshare = ("-DN=310 -DB=0 -DC=0", libc::EPERM);
    let socketcall = ("-DN=102 -DB=1 -DC=words", libc::EPERM);
    let socket = ("-DN=359 -DB=2 -DC=1", 0);
    for (call, errno) in [unshare, socketcall, socket] {
        rig.shell(&format!("gcc -static {call} -o call call.c"))
            .ok();
        // A kernel without such calls has nothing to filter, and kills the program in both places.
        let expected = if rig.command(rig.path("call")).finish().code == 0 {
            errno
        } else {
            128 + libc::SIGSEGV
        };
        rig.run(&["-v", &format!("{}:/call:ro", rig.path("call")), "/call"])
            .exits(expected);
    }
}

#[test]
fn a_profile_binds_the_command_and_not_the_init() {
    let rig = Rig::new();
    let rule =
        json!({"names": ["ftruncate", "clone", "wait4", "mkdir"], "action": "SCMP_ACT_ERRNO"});
    let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
    let profile = rig.write("profile.json", profile.to_string());
    let ran = rig.run(&["--seccomp", &profile, "sh", "-c", "exit 126"]);
    assert_has(&ran.status, json!({"outcome": "exited", "exit_code": 126}));
    let denied = rig.run(&["--seccomp", &profile, "mkdir", "x"]);
    assert!(denied.stderr.contains("not permitted"), "{}", denied.stderr);
}

#[test]
fn a_profile_that_denies_even_the_exit_ends_the_launch() {
    let rig = Rig::new();
    let profile = rig.write("profile.json", r#"{"defaultAction": "SCMP_ACT_ERRNO"}"#);
    for init in [&[][..], &["--no-init"]] {
        let ran = rig.run(&[init, &["--seccomp", &profile, "true"]].concat());
        assert_ne!(ran.status["outcome"], "exited");
        assert_eq!(ran.status["state"], "finished");
    }
}

#[test]
fn a_slip_in_a_profile_that_would_allow_a_call_is_refused() {
    let rig = Rig::new();
    for (key, name, words) in [
        ("syscall", "mkdir", "denies nothing"),
        ("syscalls", " mkdir", "not the name"),
    ] {
        let rule = json!({"names": [name], "action": "SCMP_ACT_ERRNO"});
        let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", key: [rule]});
        let profile = rig.write(&format!("{key}.json"), profile.to_string());
        let refused = rig.sortie(&["run", "--seccomp", &profile, "true"]).finish();
        refused.fails(125, words);
    }
}
