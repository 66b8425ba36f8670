//! A policy as classic BPF: a binary search over ranges of numbers. BPF jumps only forward, so the
//! program is written from its end, and every target is known when its jump is made.
//!
//! The kernel compiles it anew for every container, at a cost that grows with its length. So the
//! 32-bit ABIs test up to 32 numbers at once against a mask. The native one does not, because the
//! kernel skips the filter for a call only where plain comparisons show that it is allowed.

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_IMM, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET,
    BPF_LD, BPF_LSH, BPF_MISC, BPF_RET, BPF_W, BPF_X,
};

use super::{
    policy::{Condition, Operator, Policy, Verdict},
    spans::{self, Span},
};
use crate::spawn::arch::{Abi, Processor};

// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

const COPY_A_TO_X: u32 = BPF_MISC;
const COPY_X_TO_A: u32 = BPF_MISC | 0x80;

#[derive(Clone, Copy, PartialEq)]
enum Target {
    Return(u32),
    /// Counted from the end of the program.
    At(usize),
}

const KILL: Target = Target::Return(libc::SECCOMP_RET_KILL_PROCESS);

#[derive(Default)]
struct Assembler<'a> {
    reversed: Vec<u64>,
    /// Where each action was last returned.
    returns: Vec<(u32, usize)>,
    /// Where the conditions of a verdict are tested, by whether arguments have 64 bits.
    verdicts: Vec<(&'a Verdict, bool, Target)>,
}

pub fn program(processor: &Processor, policy: &Policy) -> Vec<u64> {
    let mut code = Assembler::default();
    let native = &processor.abis[0];
    let mut foreign = KILL;
    let mut above_native = None;
    for abi in &processor.abis[1..] {
        let start = code.narrow_abi(policy, abi);
        if abi.audit == native.audit {
            // A tracer skips a call by making its number -1.
            let skipped = Target::Return(libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32);
            above_native = Some((
                abi.blocks[0],
                code.branch(BPF_JEQ, u32::MAX, skipped, start),
            ));
        } else {
            foreign = code.branch(BPF_JEQ, abi.audit, start, foreign);
        }
    }
    let mut own = code.search(&spans::plain(&policy.abis[0].1), true);
    if let Some((first, start)) = above_native {
        own = code.branch(BPF_JGE, first, start, own);
    }
    let own = code.load(NUMBER, own);
    let start = code.branch(BPF_JEQ, native.audit, own, foreign);
    code.load(ARCHITECTURE, start);
    code.reversed.reverse();
    code.reversed
}

impl<'a> Assembler<'a> {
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
        let yes = self.within(254, yes);
        let no = self.within(255, no);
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

    fn narrow_abi(&mut self, policy: &'a Policy, abi: &Abi) -> Target {
        let mut listed = policy.abis.iter();
        let Some((_, ranges)) = listed.find(|(known, _)| known.name == abi.name) else {
            return KILL;
        };
        let search = self.search(&spans::packed(ranges), false);
        // Leaves the number in A, and its bit of a mask in X.
        let prologue = [
            (BPF_LD | BPF_W | BPF_ABS, NUMBER),
            (BPF_ALU | BPF_AND, u32::BITS - 1),
            (COPY_A_TO_X, 0),
            (BPF_LD | BPF_IMM, 1),
            (BPF_ALU | BPF_LSH | BPF_X, 0),
            (COPY_A_TO_X, 0),
            (BPF_LD | BPF_W | BPF_ABS, NUMBER),
        ];
        (prologue.into_iter()).rfold(search, |next, (code, constant)| {
            self.step(code, constant, next)
        })
    }

    /// `wide`: whether arguments have 64 bits.
    fn search(&mut self, spans: &[(u32, Span<'a>)], wide: bool) -> Target {
        match *spans {
            [(_, Span::Whole(verdict))] => self.verdict(verdict, wide),
            [(_, Span::Masked { mask, set, clear })] => {
                let test = self.branch(BPF_JSET, mask, Target::Return(set), Target::Return(clear));
                self.step(COPY_X_TO_A, 0, test)
            }
            _ => {
                let (low, high) = spans.split_at(spans.len() / 2);
                let above = self.search(high, wide);
                let below = self.search(low, wide);
                self.branch(BPF_JGE, high[0].0, above, below)
            }
        }
    }

    fn verdict(&mut self, verdict: &'a Verdict, wide: bool) -> Target {
        let mut known = self.verdicts.iter();
        if let Some(&(.., place)) = known.find(|known| (known.0, known.1) == (verdict, wide)) {
            return place;
        }
        let mut otherwise = Target::Return(verdict.otherwise);
        for (conditions, action) in verdict.cases.iter().rev() {
            otherwise = conditions
                .iter()
                .rfold(Target::Return(*action), |holds, condition| {
                    self.condition(condition, wide, holds, otherwise)
                });
        }
        self.verdicts.push((verdict, wide, otherwise));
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
        let mask = (condition.mask >> 32) as u32;
        let value = (condition.value >> 32) as u32;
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
