//! The compiler against an interpreter. The suite runs its programs in the kernel.

use libc::{SECCOMP_RET_ALLOW as ALLOW, SECCOMP_RET_ERRNO as ERRNO};
use serde_json::{Value, json};

use super::*;
use crate::{
    spawn::arch::{Abi, aarch64, x86_64},
    spec::capability,
};

const PROCESSORS: [&Processor; 2] = [&x86_64::PROCESSOR, &aarch64::PROCESSOR];
const NATIVE: &Abi = &HOST.abis[0];
const EPERM: u32 = ERRNO | libc::EPERM as u32;
const ENOSYS: u32 = ERRNO | libc::ENOSYS as u32;

fn interpret(filter: &Filter, abi: &Abi, number: u32, arguments: [u64; 2]) -> u32 {
    let halves = arguments.map(|argument| [argument as u32, (argument >> 32) as u32]);
    let data = [&[number, abi.audit, 0, 0], halves.as_flattened()].concat();
    let (mut next, mut value, mut index) = (0, 0, 0);
    loop {
        let word = filter.instructions[next];
        let constant = (word >> 32) as u32;
        let skip = |holds| usize::from((word >> if holds { 16 } else { 24 }) as u8);
        next += 1;
        match word as u16 {
            0x20 => value = data[constant as usize / 4],
            0x00 => value = constant,
            0x07 => index = value,
            0x87 => value = index,
            0x54 => value &= constant,
            0x6c => value <<= index,
            0x45 => next += skip(value & constant != 0),
            0x05 => next += constant as usize,
            0x15 => next += skip(value == constant),
            0x25 => next += skip(value > constant),
            0x35 => next += skip(value >= constant),
            0x06 => return constant,
            code => panic!("unknown instruction {code:#x}"),
        }
    }
}

fn call(filter: &Filter, abi: &Abi, name: &str, first: u64) -> u32 {
    interpret(filter, abi, (abi.number)(name).unwrap(), [first, 0])
}

fn compiled_for(processor: &Processor, profile: Value) -> Filter {
    let profile = serde_json::from_value(profile).unwrap();
    compile_for(processor, &profile, capability::DEFAULT).unwrap()
}

fn compiled(profile: Value) -> Filter {
    compiled_for(HOST, profile)
}

fn on_every_abi(processor: &Processor, profile: Profile) -> Profile {
    Profile {
        architectures: processor.abis.iter().map(|abi| abi.name.into()).collect(),
        ..profile
    }
}

fn default_for(processor: &Processor) -> Filter {
    let profile = on_every_abi(processor, default::profile());
    compile_for(processor, &profile, capability::DEFAULT).unwrap()
}

#[test]
fn the_default_profile_holds_on_every_abi() {
    let cases = [
        ("execve", 0, ALLOW),
        ("chroot", 0, ALLOW),
        ("mount", 0, EPERM),
        ("keyctl", 0, EPERM),
        ("io_uring_setup", 0, EPERM),
        ("clone", 17, ALLOW),
        ("clone", 0x1000_0011, EPERM),
        ("clone3", 0, ENOSYS),
        ("socket", 2, ALLOW),
        ("socket", 38, EPERM),
        ("socket", 1 << 32 | 38, EPERM),
        ("socket", 39, ALLOW),
        ("socket", 40, EPERM),
        ("socket", 1 << 32 | 40, EPERM),
        ("personality", 8, ALLOW),
        ("personality", 0x2_0008, ALLOW),
        ("personality", 0xffff_ffff, ALLOW),
        ("personality", 0x4_0000, EPERM),
        ("personality", 0x4_0008, EPERM),
        ("file_setattr", 0, ENOSYS),
    ];
    for processor in PROCESSORS {
        let filter = default_for(processor);
        let length = filter.instructions.len();
        assert!(length < 270, "{length}");
        for abi in processor.abis {
            for (name, first, expected) in cases {
                let action = call(&filter, abi, name, first);
                assert_eq!(action, expected, "{} {name}({first})", abi.name);
            }
        }
    }
    let filter = default_for(&x86_64::PROCESSOR);
    for junk in [0, 1 << 32] {
        assert_eq!(call(&filter, &x86_64::X86, "socketcall", junk | 1), EPERM);
    }
    for form in 2..=20 {
        assert_eq!(call(&filter, &x86_64::X86, "socketcall", form), ALLOW);
    }
    let admin = compile(&default::profile(), capability::ALL).unwrap();
    assert_eq!(call(&admin, NATIVE, "clone3", 0), ALLOW);
    assert_eq!(call(&admin, NATIVE, "io_uring_setup", 0), EPERM);
}

/// The numbers are those of the kernel's headers.
#[test]
fn the_default_profile_allows_the_calls_that_arm_names_its_own_way() {
    let filter = default_for(&aarch64::PROCESSOR);
    let cases = [
        (&aarch64::NATIVE, 79, ALLOW),     // newfstatat
        (&aarch64::ARM, 289, ALLOW),       // send
        (&aarch64::ARM, 341, ALLOW),       // sync_file_range2
        (&aarch64::ARM, 0xf_0002, ALLOW),  // cacheflush
        (&aarch64::ARM, 0xf_0005, ALLOW),  // set_tls
        (&aarch64::ARM, 0xf_0003, ENOSYS), // usr26
        (&aarch64::ARM, 1000, ENOSYS),
        (&x86_64::NATIVE, 0, libc::SECCOMP_RET_KILL_PROCESS),
    ];
    for (abi, number, expected) in cases {
        let action = interpret(&filter, abi, number, [0; 2]);
        assert_eq!(action, expected, "{} {number}", abi.name);
    }
}

#[test]
fn every_name_in_the_default_profile_is_a_call() {
    let profile = default::profile();
    for name in profile.syscalls.iter().flat_map(|rule| &rule.names) {
        let mut abis = PROCESSORS.iter().flat_map(|processor| processor.abis);
        assert!(abis.any(|abi| (abi.number)(name).is_some()), "{name}");
    }
}

#[test]
fn a_denial_cannot_be_dodged_through_another_abi() {
    let rules = json!([{"names": ["connect"], "action": "SCMP_ACT_ERRNO"}]);
    let mut profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": rules});
    for processor in PROCESSORS {
        let alone = compiled_for(processor, profile.clone());
        for abi in &processor.abis[1..] {
            let action = call(&alone, abi, "connect", 0);
            assert_eq!(action, libc::SECCOMP_RET_KILL_PROCESS, "{}", abi.name);
        }
    }
    profile["architectures"] = json!(["SCMP_ARCH_X86"]);
    let both = compiled_for(&x86_64::PROCESSOR, profile);
    assert_eq!(call(&both, &x86_64::X86, "socketcall", 3), EPERM);
    assert_eq!(call(&both, &x86_64::X86, "socketcall", 2), ALLOW);
}

#[test]
fn dockers_selectors_choose_the_rules() {
    let cases = [
        (
            "includes",
            json!({"caps": ["CAP_CHOWN"], "arches": [HOST.platform.architecture], "minKernel": "4.8"}),
            ALLOW,
        ),
        (
            "includes",
            json!({"caps": ["CAP_CHOWN", "CAP_SYS_ADMIN"]}),
            EPERM,
        ),
        ("includes", json!({"arches": ["s390x"]}), EPERM),
        ("includes", json!({"minKernel": "99.0"}), EPERM),
        (
            "excludes",
            json!({"caps": ["CAP_CHOWN", "CAP_SYS_ADMIN"]}),
            EPERM,
        ),
        ("excludes", json!({"caps": ["CAP_SYS_ADMIN"]}), ALLOW),
    ];
    for (key, selector, expected) in cases {
        let rules = json!([{"name": "read", "action": "SCMP_ACT_ALLOW", key: selector}]);
        let filter = compiled(json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": rules}));
        assert_eq!(
            call(&filter, NATIVE, "read", 0),
            expected,
            "{key} {selector}"
        );
    }
}

/// Profiles long enough to need long jumps, against the plain reading of their rules.
#[test]
fn random_profiles_mean_what_they_say() {
    const VALUES: [u64; 7] = [0, 1, 5, 0xffff_ffff, 1 << 32, 1 << 32 | 5, u64::MAX];
    let mut random = fastrand::Rng::with_seed(6);
    for _ in 0..20 {
        let mut rules = Vec::new();
        for errno in 1..=random.u32(1..300) {
            let conditions = (0..random.usize(1..=2)).map(|index| {
                let [value, two] = [(); 2].map(|()| random.choice(VALUES).unwrap());
                (index, random.choice(OPERATORS).unwrap().0, value, two)
            });
            let conditions: Vec<_> = conditions.collect();
            let number = if random.bool() { 7 } else { random.u32(..100) };
            rules.push((number, errno, conditions));
        }
        let written = rules.iter().map(|(number, errno, conditions)| {
            let args = conditions.iter().map(|(index, op, value, two)| {
                json!({"index": index, "op": op, "value": value, "valueTwo": two})
            });
            let name = syscalls::Sysno::from(*number).name();
            json!({"names": [name], "action": "SCMP_ACT_ERRNO", "errnoRet": errno, "args": Vec::from_iter(args)})
        });
        let filter = compiled(
            json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": Vec::from_iter(written)}),
        );
        for _ in 0..1000 {
            let number = random.u32(..105);
            let arguments = [(); 2].map(|()| random.choice(VALUES).unwrap());
            let holds = |&(index, op, value, two): &(usize, &str, u64, u64)| match (
                &op[9..],
                arguments[index],
            ) {
                ("EQ", argument) => argument == value,
                ("NE", argument) => argument != value,
                ("LT", argument) => argument < value,
                ("LE", argument) => argument <= value,
                ("GT", argument) => argument > value,
                ("GE", argument) => argument >= value,
                (_, argument) => argument & value == two & value,
            };
            let rule = rules
                .iter()
                .find(|rule| rule.0 == number && rule.2.iter().all(holds));
            let expected = rule.map_or(ALLOW, |rule| ERRNO | rule.1);
            assert_eq!(interpret(&filter, NATIVE, number, arguments), expected);
        }
    }
}

/// Dense and sparse profiles with two or three actions, which is where masks begin and end.
#[test]
fn every_number_of_every_abi_gets_the_action_of_its_range() {
    let mut random = fastrand::Rng::with_seed(7);
    let names = default::profile()
        .syscalls
        .into_iter()
        .flat_map(|rule| rule.names);
    let names: Vec<_> = names.collect();
    let mut profiles = vec![default::profile()];
    for one_in in [1, 2, 2, 3, 5, 8, 20] {
        let rules = [("SCMP_ACT_LOG", 30), ("SCMP_ACT_ALLOW", one_in)].map(|(action, one_in)| {
            let chosen = names.iter().filter(|_| random.u32(..one_in) == 0);
            json!({"names": Vec::from_iter(chosen), "action": action})
        });
        let profile = json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": rules});
        profiles.push(serde_json::from_value(profile).unwrap());
    }
    for profile in profiles {
        for processor in PROCESSORS {
            assert_follows_its_ranges(processor, &on_every_abi(processor, profile.clone()));
        }
    }
}

fn assert_follows_its_ranges(processor: &Processor, profile: &Profile) {
    let filter = compile_for(processor, profile, capability::DEFAULT).unwrap();
    let policy = policy::Policy::new(processor, profile, capability::DEFAULT).unwrap();
    for (abi, ranges) in policy.abis {
        for number in abi.blocks.iter().flat_map(|&first| first..first + 700) {
            let (_, verdict) = ranges.iter().rfind(|(first, _)| *first <= number).unwrap();
            // These arguments meet no condition of these profiles.
            let is_socketcall = (abi.number)("socketcall") == Some(number);
            let argument = if is_socketcall { 0 } else { 0x7fff_ffff };
            let action = interpret(&filter, abi, number, [argument; 2]);
            assert_eq!(action, verdict.otherwise, "{} {number}", abi.name);
        }
    }
}

#[test]
fn the_cache_shares_a_filter_until_its_file_changes() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut cache = Cache::default();
    let mut load = || cache.filter(Some(file.path()), 0).unwrap().unwrap();
    std::fs::write(&file, "\u{feff}{\"defaultAction\": \"SCMP_ACT_LOG\"}\r\n").unwrap();
    assert!(std::sync::Arc::ptr_eq(&load(), &load()));
    std::fs::write(&file, r#"{"defaultAction": "SCMP_ACT_ERRNO"}"#).unwrap();
    assert_eq!(call(&load(), NATIVE, "read", 0), EPERM);
}
