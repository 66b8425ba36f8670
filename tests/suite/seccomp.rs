//! Seccomp profiles in the kernel.

use libc::{SYS_clone3, SYS_getppid, SYS_io_uring_setup, SYS_personality, SYS_socket, SYS_unshare};

use crate::harness::*;

/// What the kernel answers to each call, given as its number and `ARGUMENT,ARGUMENT...`.
fn answers(rig: &Rig, flags: &[&str], calls: &[(i64, &str)]) -> Vec<String> {
    let mut run = rig.sortie(&["run", "-v", &rig.payload_volume()]);
    run.args(flags).arg("/payload");
    for (number, arguments) in calls {
        run.args(["syscall", &format!("{number},{arguments}")]);
    }
    run.finish().ok().lines().map(String::from).collect()
}

#[test]
fn the_default_profile_denies_by_capability() {
    let rig = Rig::new();
    let calls = [
        (SYS_io_uring_setup, "0"),
        (SYS_unshare, "0"),
        (SYS_clone3, "0"),
        (SYS_personality, "262144"), // ADDR_NO_RANDOMIZE
        (SYS_personality, "131072"), // UNAME26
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
    let [internet, crypto, vsock] = ["2,1", "38,5", "40,1"].map(|kind| (SYS_socket, kind));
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
    let calls = ["0,6", "0,4294967301", "0,4294967302", "0,8589934592"]
        .map(|arguments| (SYS_getppid, arguments));
    assert_eq!(
        answers(&rig, &["--seccomp", &file], &calls),
        ["ok", "ok", "errno 42", "errno 42"]
    );
    rig.write("profile.json", r#"{"defaultAction": "allow"}"#);
    rig.run(&["--seccomp", &file, "true"])
        .fails(125, "SCMP_ACT_ALLOW");
}

#[test]
#[cfg(target_arch = "x86_64")]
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

/// A 32-bit Arm program that makes one call with these arguments, and exits with its errno.
#[cfg(target_arch = "aarch64")]
fn arm_program(number: u32, first: u32, second: u32) -> Vec<u8> {
    const BASE: u32 = 0x1_0000;
    let code = [
        0xe300_7000 | (number & 0xf000) << 4 | number & 0xfff, // movw r7, low half
        0xe340_7000 | number >> 16,                            // movt r7, high half
        0xe3a0_0000 | first,                                   // mov r0, first
        0xe3a0_1000 | second,                                  // mov r1, second
        0xe3a0_2000,                                           // mov r2, 0
        0xef00_0000,                                           // svc 0
        0xe270_0000,                                           // rsbs r0, r0, 0
        0x43a0_0000,                                           // movmi r0, 0
        0xe3a0_7001,                                           // mov r7, exit
        0xef00_0000,                                           // svc 0
    ];
    let identity = [0x464c_457f, 0x0001_0101, 0, 0];
    // An executable for Arm's EABI, with 52 bytes of header and one segment, described in 32.
    let header = [
        2 | 40 << 16,
        1,
        BASE + 84,
        52,
        0,
        0x0500_0000,
        52 | 32 << 16,
        1,
        0,
    ];
    let size = 84 + 4 * code.len() as u32;
    let segment = [1, 0, BASE, BASE, size, size, 5, 0x1_0000];
    let words = [&identity[..], &header, &segment, &code].concat();
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}

#[test]
#[cfg(target_arch = "aarch64")]
fn the_default_profile_also_holds_for_32_bit_calls() {
    let rig = Rig::new();
    // All three succeed unless they are denied.
    let unshare = (arm_program(337, 0, 0), libc::EPERM);
    let set_tls = (arm_program(0xf_0005, 0, 0), 0);
    let socket = (arm_program(281, 2, 1), 0);
    for (program, errno) in [unshare, set_tls, socket] {
        rig.write("draft", program);
        if rig.shell("install draft call && ./call").code == 126 {
            skip!("this processor runs no 32-bit programs");
        }
        rig.shell("./call").ok();
        rig.run(&["-v", &format!("{}:/call:ro", rig.path("call")), "/call"])
            .exits(errno);
    }
}

#[test]
fn a_profile_binds_the_command_and_not_the_init() {
    let rig = Rig::new();
    let rule = json!({"names": ["ftruncate", "clone", "wait4", "mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"});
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
