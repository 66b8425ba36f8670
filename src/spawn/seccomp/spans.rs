//! The leaves of a filter's search, each from its number up to that of the next.

use super::policy::Verdict;

/// A mask takes three instructions, and a range one.
const FEWEST_WORTH_A_MASK: usize = 4;

#[derive(Clone, Copy)]
pub enum Span<'a> {
    Whole(&'a Verdict),
    /// At most 32 numbers. Each gets one of two actions, by the bit `number % 32`.
    Masked {
        mask: u32,
        set: u32,
        clear: u32,
    },
}

pub fn plain(ranges: &[(u32, Verdict)]) -> Vec<(u32, Span<'_>)> {
    let spans = ranges.iter();
    (spans.map(|(first, verdict)| (*first, Span::Whole(verdict)))).collect()
}

/// As [`plain`], with one mask for each run of short ranges that alternate between two actions.
pub fn packed(mut ranges: &[(u32, Verdict)]) -> Vec<(u32, Span<'_>)> {
    let mut spans = Vec::new();
    while let [(first, verdict), ..] = ranges {
        let (taken, span) = masked(ranges).unwrap_or((1, Span::Whole(verdict)));
        spans.push((*first, span));
        ranges = &ranges[taken..];
    }
    spans
}

/// Also gives how many ranges the mask stands for. The last range has no end, so it is never one.
fn masked(ranges: &[(u32, Verdict)]) -> Option<(usize, Span<'static>)> {
    let first = ranges.first()?.0;
    let set = ranges[0].1.otherwise;
    let clear = ranges.get(1)?.1.otherwise;
    let mut mask = 0;
    let mut taken = 0;
    for ((from, verdict), (end, _)) in ranges.iter().zip(&ranges[1..]) {
        let fits = verdict.cases.is_empty() && [set, clear].contains(&verdict.otherwise);
        if !fits || end - first > u32::BITS {
            break;
        }
        if verdict.otherwise == set {
            (*from..*end).for_each(|number| mask |= 1 << (number % u32::BITS));
        }
        taken += 1;
    }
    (taken >= FEWEST_WORTH_A_MASK).then_some((taken, Span::Masked { mask, set, clear }))
}
