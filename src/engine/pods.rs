//! Parents and children: who waits for whom, and whose end ends whom.

use std::{
    cell::{OnceCell, RefCell},
    rc::{Rc, Weak},
    time::Duration,
};

use super::{
    Engine,
    container::Container,
    protocol::{Reason, Refusal},
    steps,
};
use crate::{
    launch::SharedNetwork,
    lifecycle::{Event, Step, Stop},
    spec::{Failure, Id, Stage},
};

/// Levels below a pod's top.
const MAX_DEPTH: usize = 32;

/// A container's place in its pod.
#[derive(Default)]
pub struct Family {
    parent: OnceCell<Rc<Container>>,
    children: RefCell<Vec<Weak<Container>>>,
    arrivals: Rc<()>,
}

impl Family {
    /// Held for a process that is on its way into the container, until its command runs.
    pub fn arrival(&self) -> Rc<()> {
        self.arrivals.clone()
    }
}

impl Container {
    fn parent(&self) -> Option<&Rc<Container>> {
        self.family().parent.get()
    }

    fn ancestors(&self) -> impl Iterator<Item = &Rc<Container>> {
        std::iter::successors(self.parent(), |above| above.parent())
    }

    /// A new process would be frozen before its exec, also under a paused ancestor.
    pub fn require_thawed(&self, reason: Reason) -> Result<(), Refusal> {
        let mut line = std::iter::once(self).chain(self.ancestors().map(Rc::as_ref));
        match line.find(|container| container.machine().status().paused) {
            Some(it) => Err(reason.because(format!("{} is paused (resume it first)", it.id()))),
            None => Ok(()),
        }
    }

    /// Whether a process is on its way into its cgroup, or into one below. Frozen there, it would
    /// keep the engine's descriptors open.
    pub fn has_arrivals(&self) -> bool {
        (self.step() < Step::Run && !self.machine().intent().held)
            || Rc::strong_count(&self.family().arrivals) > 1
            || self
                .live_children()
                .iter()
                .any(|child| child.has_arrivals())
    }

    fn live_children(&self) -> Vec<Rc<Container>> {
        self.family()
            .children
            .borrow()
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }
}

fn not_running(parent: &Id) -> String {
    format!("its parent {parent} is not running")
}

pub fn find_parent(engine: &Engine, id: &Id) -> Result<Rc<Container>, Refusal> {
    let parent = engine.containers.borrow().get(id).cloned();
    let parent = parent.filter(|parent| parent.step() <= Step::Run);
    let parent = parent.ok_or_else(|| Reason::ParentNotRunning.because(not_running(id)))?;
    parent.require_thawed(Reason::ParentNotRunning)?;
    if let Some(owner) = parent.spec().network.container() {
        let message = format!("{id} shares the network of {owner}, and so cannot be a parent");
        return Err(Reason::Invalid.because(message));
    }
    if parent.ancestors().count() >= MAX_DEPTH {
        let message = format!("containers nest at most {MAX_DEPTH} deep (pick a higher parent)");
        return Err(Reason::Invalid.because(message));
    }
    Ok(parent)
}

/// The container whose network another is to share. It may still be on its way.
pub fn find_network_owner(engine: &Engine, id: &Id) -> Result<Rc<Container>, Refusal> {
    if !engine.serves() {
        return Err(Reason::Invalid
            .because("network: only the server's containers can share one (use sortie launch)"));
    }
    let owner = engine
        .find(id)
        .ok()
        .filter(|owner| owner.step() <= Step::Run && !owner.is_ephemeral());
    owner.ok_or_else(|| {
        Reason::ParentNotRunning.because(format!("{id}, whose network it shares, is not running"))
    })
}

pub async fn await_network(engine: &Engine, owner: &Id) -> Result<SharedNetwork, Failure> {
    let owner = find_network_owner(engine, owner)
        .map_err(|refusal| Failure::new(Stage::Queued, refusal.to_string()))?;
    owner.until(|owner| owner.step() >= Step::Run).await;
    SharedNetwork::of(owner.resources())
}

pub fn link(parent: &Rc<Container>, child: &Rc<Container>) {
    let mut children = parent.family().children.borrow_mut();
    if children.len() == children.capacity() {
        children.retain(|child| child.strong_count() > 0);
    }
    children.push(Rc::downgrade(child));
    child.family().parent.get_or_init(|| parent.clone());
    child.resources().join(parent.resources());
}

pub async fn await_parent(container: &Container) -> Result<(), Failure> {
    let Some(id) = container.spec().parent.clone() else {
        return Ok(());
    };
    if let Some(parent) = container.parent() {
        parent.until(|parent| parent.step() >= Step::Run).await;
        if parent.step() == Step::Run {
            return Ok(());
        }
    }
    Err(Failure::new(Stage::Queued, not_running(&id)))
}

/// `grace` is each child's own unless given.
pub fn stop_children(engine: &Engine, parent: &Container, grace: Option<Duration>) {
    for child in parent.live_children() {
        let by = format!("parent:{}", parent.id());
        let signal = None;
        child.send(engine, Event::Stop(Stop { by, signal, grace }));
    }
}

pub async fn dismiss_children(engine: &Engine, parent: &Container) -> Result<(), Failure> {
    let (grace, never_ran) = {
        let machine = parent.machine();
        (
            machine.intent().grace,
            machine.status().pid.is_none() && machine.status().stopped_by.is_none(),
        )
    };
    // Children that only waited for a parent that failed to start find that out by themselves.
    if !never_ran {
        stop_children(engine, parent, grace);
    }
    steps::thaw(engine, parent)?;
    for child in parent.live_children() {
        child.until(Container::is_settled).await;
    }
    Ok(())
}

/// For a container that has its outcome.
pub fn end_pod_if_essential(engine: &Engine, child: &Container) {
    if let Some(parent) = child.parent().filter(|_| child.spec().essential) {
        let by = format!("child:{}", child.id());
        let signal = None;
        let grace = None;
        if parent.step() <= Step::Run {
            parent.send(engine, Event::Stop(Stop { by, signal, grace }));
        }
    }
}
