//! Has the OOM killer take any job before a process of sortie's.
//!
//! The kernel adds `oom_score_adj` thousandths of the memory at stake to what a process uses. Jobs
//! are kept [`LEAD`] above sortie. Where sortie may lower its own score, they so keep the one that it
//! was started with, and compete with the host's other programs as usual.

use std::{ffi::CStr, sync::OnceLock};

use rustix::fs::{CWD, Mode, OFlags};

use super::raw;

pub(super) const FILE: &CStr = c"/proc/self/oom_score_adj";
const LEAD: i32 = 999;
/// One less would forbid the kill even of a sortie that has used up the memory by itself.
const LOWEST: i32 = -999;
const HIGHEST: i32 = 1000;

static OF_JOBS: OnceLock<Option<String>> = OnceLock::new();

fn own() -> Option<i32> {
    let file = rustix::fs::open(FILE, OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut text = [0; 8];
    let length = rustix::io::read(file, &mut text[..]).ok()?;
    str::from_utf8(&text[..length]).ok()?.trim().parse().ok()
}

/// Lowers the score of this process, and so of its engines. That takes `CAP_SYS_RESOURCE`.
pub fn shield_from_oom() {
    if let Some(own) = own().filter(|&own| own > LOWEST) {
        let lowered = (own - LEAD).max(LOWEST);
        let _ = raw::write_file(CWD, FILE, lowered.to_string().as_bytes());
    }
}

/// From now on, the jobs of this process that name no score get one above its own.
pub fn expose_jobs_to_oom() {
    OF_JOBS.get_or_init(|| Some((own()? + LEAD).clamp(0, HIGHEST).to_string()));
}

pub(super) fn of_jobs() -> Option<&'static str> {
    OF_JOBS.get()?.as_deref()
}
