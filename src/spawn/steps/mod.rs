//! The steps of a plan. In each function here the closures run in the child, and the rest in the
//! parent.

pub mod command;
mod copy_up;
mod masks;
mod mounts;
pub mod namespaces;
mod nodes;
pub mod process;
mod resolve;
pub mod root;
mod root_source;
mod scheduling;
pub mod terminal;

use std::{
    collections::BTreeMap,
    os::fd::RawFd,
    sync::{Arc, OnceLock},
};

use rustix::event::{EventfdFlags, eventfd};

use super::{
    Options, Plan, Shared, init,
    plan::{Compiled, cannot},
};
use crate::spec::blueprint::{Blueprint, Namespace};
use namespaces::Namespaces;

/// The child's numbers for the descriptors that its steps use. They are all passed before the
/// first step is added, so the numbers that the child gets for what it opens are known too.
pub struct Passed {
    joins: BTreeMap<Namespace, RawFd>,
    template: Option<RawFd>,
    init: Option<RawFd>,
    terminal_socket: Option<RawFd>,
    listener_socket: Option<RawFd>,
    hold: Option<RawFd>,
    trees: BTreeMap<usize, RawFd>,
}

impl Passed {
    pub fn pass(
        plan: &mut Plan,
        blueprint: &Blueprint,
        options: &Options,
        namespaces: &Namespaces,
    ) -> Compiled<Self> {
        let init = options.init.as_ref().map(|_| init::program());
        let init = (init.transpose()).map_err(cannot("load the init; see vm.memfd_noexec"))?;
        let template = root::template_for(blueprint, options, namespaces);
        let joins = options.joins.iter();
        let trees = options.trees.iter();
        Ok(Self {
            trees: trees.map(|(index, fd)| (*index, plan.pass(fd))).collect(),
            joins: joins.map(|(kind, fd)| (*kind, plan.pass(fd))).collect(),
            template: template.map(|fd| plan.pass(fd)),
            init: init.map(|fd| plan.pass(&fd)),
            terminal_socket: options.terminal_socket.as_ref().map(|fd| plan.pass(fd)),
            listener_socket: options.listener_socket.as_ref().map(|fd| plan.pass(fd)),
            hold: options.hold.as_ref().map(|fd| plan.pass(fd)),
        })
    }
}

/// Keeps a number taken until a step puts the real descriptor there. It leads to no file.
pub fn placeholder() -> Compiled<Shared> {
    static PLACEHOLDER: OnceLock<Shared> = OnceLock::new();
    if let Some(fd) = PLACEHOLDER.get() {
        return Ok(fd.clone());
    }
    let fd = eventfd(0, EventfdFlags::CLOEXEC).map_err(cannot("create an eventfd"))?;
    Ok(PLACEHOLDER.get_or_init(|| Arc::new(fd)).clone())
}
