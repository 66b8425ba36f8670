//! Records that survive a crash.
