//! The routes of containers.

mod control;
mod create;
mod files;
mod inspect;
mod list;
mod logs;
mod stats;

pub use self::{
    control::{
        kill, pause, prune, remove, rename, resize, restart, start, stop, unlink, update, wait,
    },
    create::create,
    files::{changes, commit, export, get_archive, put_archive},
    inspect::{address_in, inspect},
    list::{list, listed, summaries},
    logs::{attach, logs},
    stats::{stats, top},
};
