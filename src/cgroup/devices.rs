//! Device rules: a list of exceptions on v1, and a BPF program on v2.

use std::{
    cell::RefCell,
    collections::HashMap,
    io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use rustix::fs::OFlags;

use super::{file, parent::refusal};
use crate::{
    spec::{
        Failure, Stage,
        resources::{DeviceKind, DeviceRule},
    },
    sys::bpf::{self, Instruction},
};

pub const LIMIT: &str = "the device rules";
const CACHED_PROGRAMS: usize = 16;
/// `BPF_DEVCG_ACC_*`, with the letter that v1 has for each.
const ACCESS: [(i32, char); 3] = [(2, 'r'), (4, 'w'), (1, 'm')];
const ALL_ACCESS: i32 = 7;

thread_local! {
    static PROGRAMS: RefCell<HashMap<Vec<DeviceRule>, OwnedFd>> = RefCell::default();
}

/// For a cgroup that has neither processes nor children yet.
pub fn restrict(cgroup: &Path, unified: bool, rules: &[DeviceRule]) -> Result<(), Failure> {
    let result = if unified {
        attach_program(cgroup, rules)
    } else {
        write_list(cgroup, &v1_list(rules)?)
    };
    result.map_err(|error| {
        let failure = Failure::io(Stage::Isolating, format!("cannot enforce {LIMIT}"), error);
        let remedy = if unified {
            "sortie needs CAP_SYS_ADMIN and the bpf system call, with CONFIG_CGROUP_BPF"
        } else {
            "a container may use only the devices that its parent may"
        };
        failure.with_remedy(remedy)
    })
}

fn access(rule: &DeviceRule) -> i32 {
    let wanted = [rule.read, rule.write, rule.mknod].into_iter().zip(ACCESS);
    wanted.map(|(on, (bit, _))| i32::from(on) * bit).sum()
}

/// What holds for a device that no rule names, and the rules that still matter after that.
fn split(rules: &[DeviceRule]) -> (bool, &[DeviceRule]) {
    let is_total = |rule: &DeviceRule| {
        (rule.kind, rule.major, rule.minor, access(rule)) == (None, None, None, ALL_ACCESS)
    };
    match rules.iter().rposition(is_total) {
        Some(last) => (rules[last].allow, &rules[last + 1..]),
        None => (false, rules),
    }
}

#[derive(Debug, PartialEq)]
pub struct V1List {
    pub allow_by_default: bool,
    pub exceptions: Vec<String>,
}

/// v1 cannot take one device out of a wildcard, and ignores the attempt without a word.
pub fn v1_list(rules: &[DeviceRule]) -> Result<V1List, Failure> {
    let (allow_by_default, rules) = split(rules);
    let mut exceptions: Vec<(char, [Option<u32>; 2], i32)> = Vec::new();
    for rule in rules {
        let numbers = [rule.major, rule.minor];
        for kind in kinds(rule) {
            if rule.allow != allow_by_default {
                exceptions.push((kind, numbers, access(rule)));
                continue;
            }
            for (_, earlier, bits) in exceptions
                .iter_mut()
                .filter(|exception| exception.0 == kind)
            {
                let pairs = || numbers.into_iter().zip(*earlier);
                if pairs().all(|(new, old)| new.is_none() || new == old) {
                    *bits &= !access(rule);
                } else if *bits & access(rule) != 0
                    && pairs().all(|(new, old)| new.is_none() || old.is_none() || new == old)
                {
                    let reason = "cgroup v1 cannot except a device from an earlier wildcard rule";
                    return Err(refusal(LIMIT, reason));
                }
            }
        }
    }
    exceptions.retain(|&(.., bits)| bits != 0);
    let line = |(kind, numbers, bits): (char, [Option<u32>; 2], i32)| {
        let [major, minor] =
            numbers.map(|number| number.map_or("*".to_owned(), |number| number.to_string()));
        let letters = ACCESS.iter().filter(|(bit, _)| bits & bit != 0);
        let letters: String = letters.map(|(_, letter)| letter).collect();
        format!("{kind} {major}:{minor} {letters}")
    };
    Ok(V1List {
        allow_by_default,
        exceptions: exceptions.into_iter().map(line).collect(),
    })
}

/// To v1 the kind `a` means everything, whatever numbers follow it.
fn kinds(rule: &DeviceRule) -> impl Iterator<Item = char> {
    let kinds = [(DeviceKind::Char, 'c'), (DeviceKind::Block, 'b')].into_iter();
    kinds
        .filter(|(kind, _)| rule.kind.is_none_or(|only| only == *kind))
        .map(|(_, letter)| letter)
}

fn write_list(cgroup: &Path, list: &V1List) -> io::Result<()> {
    // A new cgroup already allows all that its parent does.
    let exceptions = if list.allow_by_default {
        "devices.deny"
    } else {
        file::write(&cgroup.join("devices.deny"), "a")?;
        "devices.allow"
    };
    let exceptions = file::open(&cgroup.join(exceptions), OFlags::WRONLY)?;
    let mut lines = list.exceptions.iter();
    lines.try_for_each(|line| file::write_to(&exceptions, line))
}

fn attach_program(cgroup: &Path, rules: &[DeviceRule]) -> io::Result<()> {
    let cgroup = file::open(cgroup, OFlags::DIRECTORY)?;
    PROGRAMS.with_borrow_mut(|programs| {
        if !programs.contains_key(rules) {
            if programs.len() == CACHED_PROGRAMS {
                programs.clear();
            }
            programs.insert(rules.to_vec(), bpf::load_device_program(&compile(rules))?);
        }
        bpf::attach_device_program(cgroup.as_fd(), programs[rules].as_fd())
    })
}

/// Each kind of access is decided by the last rule that names it, so the program tries them from
/// the last, keeping the kinds that are still open.
fn compile(rules: &[DeviceRule]) -> Vec<Instruction> {
    const RESULT: u8 = 0;
    const REQUEST: u8 = 1;
    const KIND: u8 = 2;
    const OPEN: u8 = 3;
    const MAJOR: u8 = 4;
    const MINOR: u8 = 5;
    let verdict = |allow: bool| [Instruction::set(RESULT, allow.into()), Instruction::EXIT];
    let (allow_by_default, rules) = split(rules);
    let mut program = vec![
        Instruction::load(KIND, REQUEST, 0),
        Instruction::and(KIND, 0xffff),
        Instruction::load(OPEN, REQUEST, 0),
        Instruction::shift_right(OPEN, 16),
        Instruction::load(MAJOR, REQUEST, 4),
        Instruction::load(MINOR, REQUEST, 8),
    ];
    for rule in rules.iter().rev() {
        let kind = rule.kind.map(|kind| match kind {
            DeviceKind::Block => 1,
            DeviceKind::Char => 2,
        });
        let mut block = if rule.allow {
            let close = Instruction::and(OPEN, !access(rule));
            vec![close, Instruction::skip_unless_equal(OPEN, 0, 2)]
        } else {
            vec![
                Instruction::skip_if_any(OPEN, access(rule), 1),
                Instruction::skip(2),
            ]
        };
        block.extend(verdict(rule.allow));
        for (register, wanted) in [(MINOR, rule.minor), (MAJOR, rule.major), (KIND, kind)] {
            if let Some(wanted) = wanted {
                let rest = block.len() as i16;
                block.insert(
                    0,
                    Instruction::skip_unless_equal(register, wanted as i32, rest),
                );
            }
        }
        program.extend(block);
    }
    program.extend(verdict(allow_by_default));
    program
}
