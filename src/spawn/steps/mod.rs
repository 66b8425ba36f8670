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
mod shortcuts;
mod sysctls;
pub mod terminal;

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use rustix::event::{EventfdFlags, eventfd};

use super::{
    Options, Plan, Shared,
    context::Slot,
    init,
    plan::{Compiled, cannot},
};
use crate::spec::blueprint::{Blueprint, Namespace};
use namespaces::Namespaces;

/// The descriptors that the child's steps use. They are all passed before the first step is added,
/// so the numbers that the child gets for what it opens are known too.
pub struct Passed {
    joins: BTreeMap<Namespace, Slot>,
    user_namespace: Option<Slot>,
    /// The empty mount namespace to start from, or the one that has the base.
    template: Option<Slot>,
    /// Or the relay.
    init: Option<Slot>,
    terminal_socket: Option<Slot>,
    listener_socket: Option<Slot>,
    expose_socket: Option<Slot>,
    hold: Option<Slot>,
    start_note: Option<Slot>,
    trees: BTreeMap<usize, Slot>,
    layers: Option<Slot>,
}

impl Passed {
    pub fn pass(
        plan: &mut Plan,
        blueprint: &Blueprint,
        options: &Options,
        namespaces: &Namespaces,
    ) -> Compiled<Self> {
        let init = match plan.is_relayed {
            true => Some(init::relay()),
            false => options.init.as_ref().map(|_| init::program()),
        };
        let init = (init.transpose()).map_err(cannot("load the init; see vm.memfd_noexec"))?;
        let template = (options.base.as_ref().map(|base| &base.namespace))
            .or_else(|| root::template_for(blueprint, options, namespaces));
        let trees = options
            .trees
            .mounts
            .iter()
            .map(|(index, fd)| (*index, plan.pass(fd)))
            .collect();
        let joins = options
            .joins
            .iter()
            .map(|(kind, fd)| (*kind, plan.pass(fd)))
            .collect();
        let mut pass = |fd: Option<&Shared>| fd.map(|fd| plan.pass(fd));
        Ok(Self {
            trees,
            joins,
            user_namespace: pass(options.user_namespace.as_ref()),
            template: pass(template),
            init: pass(init.as_ref()),
            terminal_socket: pass(options.terminal_socket.as_ref()),
            listener_socket: pass(options.listener_socket.as_ref()),
            expose_socket: pass(options.expose.as_ref().map(|(socket, _)| socket)),
            hold: pass(options.hold.as_ref()),
            start_note: pass(options.start_note.as_ref()),
            layers: pass(options.trees.layers.as_ref()),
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
