//! The routes of containers.

mod control;
mod create;
mod files;
mod health;
mod inspect;
mod list;
mod logs;
mod neighbours;
mod removal;
mod runs;
mod stats;

pub use self::{
    control::{kill, pause, rename, resize, restart, start, stop, update, wait},
    create::create,
    files::{changes, commit, export, get_archive, put_archive},
    health::Health,
    inspect::{address_in, attachments, inspect},
    list::{list, summaries},
    logs::{attach, logs},
    removal::{prune, remove},
    runs::recover,
    stats::{stats, top},
};
