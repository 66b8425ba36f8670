//! A policy as classic BPF: a binary search over ranges of numbers. BPF jumps only forward, so the
//! program is written from its end, and every target is known when its jump is made.

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET, BPF_W,
};

use super::{
    numbers::{AUDIT_X86, AUDIT_X86_64, Abi, X32_BIT},
    policy::{Condition, Operator, Policy, Verdict},
};

// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

#[derive(Clone, Copy, PartialEq)]
enum Target {
    Return(u32),
    /// Counted from the end of the program.
    At(usize),
}

#[derive(Default)]
struct Assembler {
    reversed: Vec<u64>,
    /// Where each action was last returned.
    returns: Vec<(u32, usize)>,
}

pub fn program(policy: &Policy) -> Vec<u64> {
    let mut code = Assembler::default();
    let kill = Target::Return(libc::SECCOMP_RET_KILL_PROCESS);
    let search = |code: &mut Assembler, wanted| {
        let found = policy.abis.iter().find(|(abi, _)| *abi == wanted);
        found.map_or(kill, |(abi, ranges)| {
            code.search(ranges, *abi == Abi::Native)
        })
    };
    let x86 = search(&mut code, Abi::X86);
    let x86 = code.load(NUMBER, x86);
    let foreign = code.branch(BPF_JEQ, AUDIT_X86, x86, kill);
    let x32 = search(&mut code, Abi::X32);
    // A tracer skips a call by making its number -1.
    let skipped = Target::Return(libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32);
    let x32 = code.branch(BPF_JEQ, u32::MAX, skipped, x32);
    let native = search(&mut code, Abi::Native);
    let own = code.branch(BPF_JGE, X32_BIT, x32, native);
    let own = code.load(NUMBER, own);
    let start = code.branch(BPF_JEQ, AUDIT_X86_64, own, foreign);
    code.load(ARCHITECTURE, start);
    code.reversed.reverse();
    code.reversed
}

impl Assembler {
    fn emit(&mut self, code: u32, yes: usize, no: usize, constant: u32) -> usize {
        let jumps = (yes as u64) << 16 | (no as u64) << 24;
        self.reversed
            .push(u64::from(code) | jumps | u64::from(constant) << 32);
        self.reversed.len() - 1
    }

    /// How many instructions the next one to be written has to skip to get to `place`.
    fn distance(&self, place: usize) -> usize {
        self.reversed.len() - place - 1
    }

    /// A place no further than `reach` that leads to `target`.
    fn within(&mut self, reach: usize, target: Target) -> usize {
        match target {
            Target::At(place) if self.distance(place) <= reach => place,
            Target::At(place) => self.emit(BPF_JMP | BPF_JA, 0, 0, self.distance(place) as u32),
            Target::Return(action) => {
                match self.returns.iter().rfind(|(known, _)| *known == action) {
                    Some(&(_, place)) if self.distance(place) <= reach => place,
                    _ => {
                        let place = self.emit(BPF_RET, 0, 0, action);
                        self.returns.push((action, place));
                        place
                    }
                }
            }
        }
    }

    fn branch(&mut self, test: u32, constant: u32, yes: Target, no: Target) -> Target {
        if matches!(yes, Target::Return(_)) && yes == no {
            return yes;
        }
        // A branch skips 255 at most, and reaching `no` may put one more in between.
        let (yes, no) = (self.within(254, yes), self.within(255, no));
        Target::At(self.emit(
            BPF_JMP | test,
            self.distance(yes),
            self.distance(no),
            constant,
        ))
    }

    fn step(&mut self, code: u32, constant: u32, next: Target) -> Target {
        if let Target::Return(_) = next {
            return next;
        }
        self.within(0, next);
        Target::At(self.emit(code, 0, 0, constant))
    }

    fn load(&mut self, offset: u32, next: Target) -> Target {
        self.step(BPF_LD | BPF_W | BPF_ABS, offset, next)
    }

    /// `wide`: whether arguments have 64 bits.
    fn search(&mut self, ranges: &[(u32, Verdict)], wide: bool) -> Target {
        if let [(_, verdict)] = ranges {
            return self.verdict(verdict, wide);
        }
        let (low, high) = ranges.split_at(ranges.len() / 2);
        let (above, below) = (self.search(high, wide), self.search(low, wide));
        self.branch(BPF_JGE, high[0].0, above, below)
    }

    fn verdict(&mut self, verdict: &Verdict, wide: bool) -> Target {
        let mut otherwise = Target::Return(verdict.otherwise);
        for (conditions, action) in verdict.cases.iter().rev() {
            otherwise = conditions
                .iter()
                .rfold(Target::Return(*action), |holds, condition| {
                    self.condition(condition, wide, holds, otherwise)
                });
        }
        otherwise
    }

    fn condition(&mut self, condition: &Condition, wide: bool, yes: Target, no: Target) -> Target {
        let (test, yes, no) = match condition.operator {
            Operator::Equal | Operator::MaskedEqual => (BPF_JEQ, yes, no),
            Operator::Unequal => (BPF_JEQ, no, yes),
            Operator::Above => (BPF_JGT, yes, no),
            Operator::AtMost => (BPF_JGT, no, yes),
            Operator::AtLeast => (BPF_JGE, yes, no),
            Operator::Below => (BPF_JGE, no, yes),
        };
        let offset = ARGUMENTS + 8 * u32::from(condition.argument);
        let low = self.branch(test, condition.value as u32, yes, no);
        let low = self.load_masked(offset, condition.mask as u32, low);
        let (mask, value) = (
            (condition.mask >> 32) as u32,
            (condition.value >> 32) as u32,
        );
        if !wide || mask == 0 {
            return low;
        }
        let mut high = self.branch(BPF_JEQ, value, low, no);
        if test != BPF_JEQ {
            high = self.branch(BPF_JGT, value, yes, high);
        }
        self.load_masked(offset + 4, mask, high)
    }

    fn load_masked(&mut self, offset: u32, mask: u32, mut next: Target) -> Target {
        if mask != u32::MAX {
            next = self.step(BPF_ALU | BPF_AND, mask, next);
        }
        self.load(offset, next)
    }
}
