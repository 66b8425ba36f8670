//! What a profile says about each system call number. Where rules overlap it follows libseccomp:
//! the first rule without conditions wins over all others, else the first whose conditions hold.

use libc::{
    SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_KILL_THREAD,
    SECCOMP_RET_LOG, SECCOMP_RET_TRACE, SECCOMP_RET_TRAP, SECCOMP_RET_USER_NOTIF,
};

use crate::spawn::arch::{Abi, Processor};
use crate::spec::{
    SpecError,
    bundle::{
        Profile, look_up,
        profile::{self, NOTIFY, Selector},
    },
    capability,
};

pub const ACTIONS: [(&str, u32); 9] = [
    ("SCMP_ACT_ALLOW", SECCOMP_RET_ALLOW),
    ("SCMP_ACT_ERRNO", SECCOMP_RET_ERRNO),
    ("SCMP_ACT_KILL", SECCOMP_RET_KILL_THREAD),
    ("SCMP_ACT_KILL_PROCESS", SECCOMP_RET_KILL_PROCESS),
    ("SCMP_ACT_KILL_THREAD", SECCOMP_RET_KILL_THREAD),
    ("SCMP_ACT_LOG", SECCOMP_RET_LOG),
    (NOTIFY, SECCOMP_RET_USER_NOTIF),
    ("SCMP_ACT_TRACE", SECCOMP_RET_TRACE),
    ("SCMP_ACT_TRAP", SECCOMP_RET_TRAP),
];
pub const OPERATORS: [(&str, Operator); 7] = [
    ("SCMP_CMP_EQ", Operator::Equal),
    ("SCMP_CMP_GE", Operator::AtLeast),
    ("SCMP_CMP_GT", Operator::Above),
    ("SCMP_CMP_LE", Operator::AtMost),
    ("SCMP_CMP_LT", Operator::Below),
    ("SCMP_CMP_MASKED_EQ", Operator::MaskedEqual),
    ("SCMP_CMP_NE", Operator::Unequal),
];
const NEW_LISTENER: u32 = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as u32;
const WAIT_KILLABLE: u32 = libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV as u32;
pub const FLAGS: [(&str, u32); 4] = [
    // There is one thread when the filter is loaded.
    ("SECCOMP_FILTER_FLAG_TSYNC", 0),
    (
        "SECCOMP_FILTER_FLAG_LOG",
        libc::SECCOMP_FILTER_FLAG_LOG as u32,
    ),
    (
        "SECCOMP_FILTER_FLAG_SPEC_ALLOW",
        libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW as u32,
    ),
    ("SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV", WAIT_KILLABLE),
];
/// Each needs an instruction at least, and a program has 4,096.
const MAX_CONDITIONS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Equal,
    Unequal,
    Below,
    AtMost,
    Above,
    AtLeast,
    MaskedEqual,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition {
    pub argument: u8,
    pub operator: Operator,
    /// All ones, but for `MaskedEqual`.
    pub mask: u64,
    pub value: u64,
}

/// The action of the first case whose conditions all hold, or else `otherwise`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub cases: Vec<(Vec<Condition>, u32)>,
    pub otherwise: u32,
}

/// The verdict from each number up to the next one listed. Neighbours differ.
pub type Ranges = Vec<(u32, Verdict)>;

pub struct Policy {
    /// The native one comes first. A call through an ABI that is not here kills the process.
    pub abis: Vec<(&'static Abi, Ranges)>,
    pub flags: u32,
}

struct Rule<'a> {
    names: Vec<&'a str>,
    action: u32,
    /// The rule holds if all the conditions of any one of these do.
    alternatives: Vec<Vec<Condition>>,
}

fn refuse<T>(problem: &str) -> Result<T, SpecError> {
    Err(SpecError(format!("seccomp: {problem}")))
}

impl Policy {
    pub fn new(
        processor: &Processor,
        profile: &Profile,
        capabilities: u64,
    ) -> Result<Self, SpecError> {
        let default = action(
            "seccomp.defaultAction",
            &profile.default_action,
            profile.default_errno_ret,
        )?;
        if default == SECCOMP_RET_USER_NOTIF {
            return refuse("SCMP_ACT_NOTIFY cannot be the default action");
        }
        let mut rules = Vec::new();
        for rule in profile
            .syscalls
            .iter()
            .filter(|rule| applies(rule, processor, capabilities))
        {
            rules.push(Rule::new(rule)?);
        }
        let conditional = rules.iter().filter(|rule| !rule.alternatives[0].is_empty());
        let cases = conditional.map(|rule| rule.names.len() * rule.alternatives.len());
        if cases.sum::<usize>() > MAX_CONDITIONS {
            return refuse("the profile has more than 4,096 conditions");
        }
        let abis = abis(processor.abis, profile).map(|abi| (abi, ranges(abi, &rules, default)));
        Ok(Self {
            abis: abis.collect(),
            flags: flags(profile)?,
        })
    }
}

fn action(field: &str, name: &str, errno: Option<u16>) -> Result<u32, SpecError> {
    Ok(match look_up(field, &ACTIONS, name)? {
        action @ (SECCOMP_RET_ERRNO | SECCOMP_RET_TRACE) => {
            action | errno.map_or(libc::EPERM as u32, u32::from)
        }
        action => action,
    })
}

fn permits(action: u32) -> bool {
    let action = action & libc::SECCOMP_RET_ACTION_FULL;
    matches!(
        action,
        SECCOMP_RET_ALLOW | SECCOMP_RET_LOG | SECCOMP_RET_TRACE
    )
}

fn flags(profile: &Profile) -> Result<u32, SpecError> {
    let mut flags = 0;
    for name in &profile.flags {
        flags |= look_up("seccomp.flags", &FLAGS, name)?;
    }
    if !profile.notifies() {
        return Ok(flags & !WAIT_KILLABLE);
    }
    if profile.listener_path.as_os_str().is_empty() {
        return refuse("SCMP_ACT_NOTIFY needs a listenerPath");
    }
    Ok(flags | NEW_LISTENER)
}

/// The architectures of other machines cannot make calls here, so they are passed over.
fn abis(all: &'static [Abi], profile: &Profile) -> impl Iterator<Item = &'static Abi> {
    let native = all[0].name;
    let family = profile
        .arch_map
        .iter()
        .filter(move |family| family.architecture == native);
    let listed = family
        .flat_map(|family| &family.sub_architectures)
        .chain(&profile.architectures);
    all.iter()
        .filter(move |abi| abi.name == native || listed.clone().any(|listed| listed == abi.name))
}

/// A rule needs all that it includes, and nothing that it excludes.
fn applies(rule: &profile::Rule, processor: &Processor, capabilities: u64) -> bool {
    let held = |name: &String| capability::parse(name).is_ok_and(|bit| capabilities & bit == bit);
    let machine = processor.platform.architecture;
    let here = |selector: &Selector| selector.arches.iter().any(|arch| arch == machine);
    let includes = &rule.includes;
    let excludes = &rule.excludes;
    (includes.arches.is_empty() || here(includes))
        && includes.caps.iter().all(held)
        && kernel_is_at_least(&includes.min_kernel).unwrap_or(true)
        && !here(excludes)
        && !excludes.caps.iter().any(held)
        && !kernel_is_at_least(&excludes.min_kernel).unwrap_or(false)
}

fn kernel_is_at_least(wanted: &str) -> Option<bool> {
    fn version(text: &str) -> Option<(u32, u32)> {
        let mut numbers = text.split(|c: char| !c.is_ascii_digit());
        Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
    }
    let wanted = version(wanted)?;
    Some(version(rustix::system::uname().release().to_str().ok()?)? >= wanted)
}

impl<'a> Rule<'a> {
    fn new(rule: &'a profile::Rule) -> Result<Self, SpecError> {
        let names: Vec<_> = rule
            .names
            .iter()
            .chain([&rule.name])
            .map(String::as_str)
            .collect();
        let action = action("seccomp.syscalls.action", &rule.action, rule.errno_ret)?;
        if action == SECCOMP_RET_USER_NOTIF
            && names.iter().any(|name| ["write", "sendmsg"].contains(name))
        {
            return refuse(
                "SCMP_ACT_NOTIFY cannot be used for write or sendmsg, which hand over the listener",
            );
        }
        let conditions = rule
            .args
            .iter()
            .map(Condition::new)
            .collect::<Result<Vec<_>, _>>()?;
        // In runc, two conditions on one argument make all the conditions alternatives.
        let arguments = conditions
            .iter()
            .fold(0u8, |seen, condition| seen | 1 << condition.argument);
        let alternatives = if arguments.count_ones() as usize == conditions.len() {
            vec![conditions]
        } else {
            conditions
                .into_iter()
                .map(|condition| vec![condition])
                .collect()
        };
        Ok(Self {
            names,
            action,
            alternatives,
        })
    }
}

impl Condition {
    fn new(argument: &profile::Argument) -> Result<Self, SpecError> {
        if argument.index > 5 {
            return refuse("the index of an argument must be from 0 to 5");
        }
        let operator = look_up("seccomp.syscalls.args.op", &OPERATORS, &argument.op)?;
        let (mask, value) = match operator {
            Operator::MaskedEqual => (argument.value, argument.value_two & argument.value),
            _ => (u64::MAX, argument.value),
        };
        Ok(Self {
            argument: argument.index,
            operator,
            mask,
            value,
        })
    }
}

impl Verdict {
    fn always(action: u32) -> Self {
        Self {
            cases: Vec::new(),
            otherwise: action,
        }
    }

    /// A rule that only repeats the default is dropped, as in runc.
    fn add(&mut self, conditions: &[Condition], action: u32, default: u32) {
        if action == default || self.otherwise != default {
            return;
        }
        if conditions.is_empty() {
            *self = Self::always(action);
        } else if !self
            .cases
            .iter()
            .any(|(earlier, _)| covers(earlier, conditions))
        {
            self.cases.push((conditions.to_vec(), action));
        }
    }
}

/// Whether a case can never be reached after an earlier one.
fn covers(earlier: &[Condition], later: &[Condition]) -> bool {
    match (earlier, later) {
        // An argument is at least as large as its masked bits.
        ([above], [masked])
            if (above.operator, masked.operator) == (Operator::Above, Operator::MaskedEqual) =>
        {
            above.argument == masked.argument && above.value < masked.value
        }
        _ => earlier == later,
    }
}

fn ranges(abi: &Abi, rules: &[Rule], default: u32) -> Ranges {
    let mut blocks: Vec<Vec<Option<Verdict>>> = vec![Vec::new(); abi.blocks.len()];
    let mut add = |number: u32, conditions: &[Condition], action| {
        let block = abi.blocks.partition_point(|first| *first <= number) - 1;
        let verdicts = &mut blocks[block];
        let index = (number - abi.blocks[block]) as usize;
        if verdicts.len() <= index {
            verdicts.resize(index + 1, None);
        }
        verdicts[index]
            .get_or_insert(Verdict::always(default))
            .add(conditions, action, default);
    };
    for Rule {
        names,
        action,
        alternatives,
    } in rules
    {
        for name in names {
            if let Some(number) = (abi.number)(name) {
                alternatives
                    .iter()
                    .for_each(|conditions| add(number, conditions, *action));
            }
            // The true arguments are out of sight there, so a condition can only deny.
            if let Some((number, selector)) = (abi.multiplexer)(name)
                && (alternatives[0].is_empty() || !permits(*action))
            {
                let operator = Operator::MaskedEqual;
                let value = selector.into();
                add(
                    number,
                    &[Condition {
                        argument: 0,
                        operator,
                        mask: 0xffff,
                        value,
                    }],
                    *action,
                );
            }
        }
    }
    // A call newer than the profile gets ENOSYS, on which the C library tries an older one.
    let too_new = if permits(default) {
        default
    } else {
        SECCOMP_RET_ERRNO | libc::ENOSYS as u32
    };
    let newest = (abi.blocks[0]..).take(blocks[0].len()).last();
    let numbered = (abi.blocks.iter().zip(blocks))
        .flat_map(|(&first, verdicts)| (first..).zip(verdicts.into_iter().chain([None])));
    let mut ranges = Ranges::new();
    for (number, verdict) in numbered {
        let is_new = newest.is_some_and(|newest| number > newest);
        let verdict = verdict.unwrap_or(Verdict::always(if is_new { too_new } else { default }));
        if ranges.last().is_none_or(|(_, last)| *last != verdict) {
            ranges.push((number, verdict));
        }
    }
    ranges
}
