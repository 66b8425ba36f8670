//! The ports isolator: finds host-network containers that listen outside their allocation.

mod diag;
mod holders;
mod home;
mod scan;

use std::{
    cell::{Cell, RefCell},
    io,
    path::PathBuf,
    rc::{Rc, Weak},
    time::Duration,
};

use tokio::sync::Notify;

use self::home::Home;
use super::Settings;
use crate::spec::{Failure, PortRange, PortViolation, Stage};

/// Bounds the status of a container that is only reported.
const MAX_VIOLATIONS: usize = 64;

/// One for each engine. It runs a task, and a timer, only while a container is watched.
pub struct Ports(Rc<Shared>);

struct Shared {
    interval: Duration,
    checked: Option<PortRange>,
    report_only: bool,
    /// Oldest first.
    containers: RefCell<Vec<Weak<Watched>>>,
    scanning: Cell<bool>,
    watched: Cell<usize>,
}

struct Watched {
    /// How many were watched before it.
    number: usize,
    home: Home,
    /// Its processes may move to a leaf at any time.
    expects_child: Cell<bool>,
    allowed: RefCell<Vec<PortRange>>,
    /// Counts the changes of `allowed`, so that no scan judges by an allocation that is past.
    revision: Cell<u64>,
    /// The revision that every listener of the host was last checked against.
    checked: Cell<Option<u64>>,
    violations: RefCell<Vec<PortViolation>>,
    delivered: Cell<usize>,
    found: Notify,
}

/// A container's allocation. Dropping it ends the checks.
pub struct Watch(Rc<Watched>);

impl Ports {
    pub fn new(settings: &Settings) -> Self {
        Self(Rc::new(Shared {
            interval: settings.scan_interval(),
            checked: settings.ports_checked,
            report_only: settings.ports_report_only,
            containers: RefCell::default(),
            scanning: Cell::new(false),
            watched: Cell::new(0),
        }))
    }

    /// Whether a violation ends the container, besides being put into its status.
    pub fn enforces(&self) -> bool {
        !self.0.report_only
    }

    /// Starts to check the processes in `cgroup`, a folder in any hierarchy that holds those of
    /// one container. There is no watch without an allocation, so unknown is never read as empty.
    pub fn watch(&self, cgroup: PathBuf, allowed: &[PortRange]) -> Result<Watch, Failure> {
        let number = self.0.watched.get();
        if number == 0 {
            diag::listeners().map_err(unsupported)?;
        }
        self.0.watched.set(number + 1);
        let container = Rc::new(Watched {
            number,
            home: Home::new(cgroup),
            expects_child: Cell::new(false),
            allowed: RefCell::new(allowed.to_vec()),
            revision: Cell::new(0),
            checked: Cell::new(None),
            violations: RefCell::default(),
            delivered: Cell::new(0),
            found: Notify::new(),
        });
        self.0
            .containers
            .borrow_mut()
            .push(Rc::downgrade(&container));
        if !self.0.scanning.replace(true) {
            tokio::task::spawn_local(scan::run(self.0.clone()));
        }
        Ok(Watch(container))
    }
}

fn unsupported(error: io::Error) -> Failure {
    Failure::io(Stage::Isolating, "cannot list sockets for `ports`", error)
        .with_remedy("the kernel needs the modules tcp_diag and udp_diag")
}

impl Watch {
    /// Replaces the allocation. A violation that is not yet delivered and now allowed is forgotten.
    pub fn allow(&self, allowed: &[PortRange]) {
        let container = &self.0;
        container.allowed.replace(allowed.to_vec());
        container.revision.set(container.revision.get() + 1);
        let mut violations = container.violations.borrow_mut();
        let waiting = violations.split_off(container.delivered.get());
        violations.extend(
            waiting
                .into_iter()
                .filter(|violation| !container.allows(violation.port)),
        );
    }

    /// To be called before a cgroup is made inside the container's.
    pub fn expect_child(&self) {
        self.0.expects_child.set(true);
    }

    /// Waits for a violation; each is given once. Nothing is lost if it is cancelled.
    pub async fn violation(&self) -> PortViolation {
        let container = &self.0;
        loop {
            if let Some(next) = container.violations.borrow().get(container.delivered.get()) {
                container.delivered.set(container.delivered.get() + 1);
                return *next;
            }
            container.found.notified().await;
        }
    }
}

impl Watched {
    /// Whether it is to be searched for all the listeners of the host, and not only for new ones.
    fn is_due(&self) -> bool {
        self.checked.get() != Some(self.revision.get())
    }

    /// A search may have missed its processes while they were in a leaf that was not known.
    fn follow_processes(&self) {
        if (self.expects_child.get() || self.is_due()) && self.home.find_leaf() {
            self.checked.set(None);
        }
    }

    fn allows(&self, port: u16) -> bool {
        self.allowed
            .borrow()
            .iter()
            .any(|range| range.contains(port))
    }

    /// Whether holding this socket would be a violation that is worth reporting.
    fn is_news(&self, listener: &diag::Listener) -> bool {
        let violations = self.violations.borrow();
        let known = |known: &PortViolation| {
            (known.port, known.protocol) == (listener.port, listener.protocol)
        };
        self.home.may_have_made(listener)
            && !self.allows(listener.port)
            && violations.len() < MAX_VIOLATIONS
            && !violations.iter().any(known)
    }

    fn report(&self, listener: &diag::Listener) {
        if self.is_news(listener) {
            let diag::Listener { port, protocol, .. } = *listener;
            (self.violations.borrow_mut()).push(PortViolation { port, protocol });
            self.found.notify_one();
        }
    }
}
