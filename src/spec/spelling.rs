//! The name that was meant, where what was given is a slip of the hand and not another word.

use super::text;

/// `given` is in the case of the `known` names.
pub fn nearest<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    text::nearest(given, known.into_iter().filter(|name| is_slip(given, name)))
}

/// It is cut short, or one character in four is wrong. Names that only share a part, as `shm-size`
/// and `log-size` do, mean different things.
pub fn is_slip(given: &str, name: &str) -> bool {
    let most = (name.len() / 4).clamp(1, 2);
    let is_cut_short = given.len() >= 3 && name.starts_with(given);
    is_cut_short
        || (given.len().abs_diff(name.len()) <= most && strsim::osa_distance(given, name) <= most)
}
