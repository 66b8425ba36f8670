//! One engine's subtree, and the names in it.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    rc::Rc,
    time::Duration,
};

use super::{
    Cgroup, Controller, Lease, Parent,
    alarm::Alarm,
    group::{Joined, Purpose},
    pool::Pool,
};
use crate::spec::{Failure, Stage, resources::Resources};

const MAX_DEPTH: usize = 32;

/// Its directories are made with its first cgroup, and again if somebody deletes them.
#[derive(Clone, Debug)]
pub struct Tree(Rc<Shared>);

#[derive(Debug)]
pub(super) struct Shared {
    above: Parent,
    name: String,
    root: Parent,
    next_number: Cell<u64>,
    recycles: bool,
    /// See [`Tree::give_whole_to_next`].
    next_takes_whole: Cell<bool>,
    /// The v2 controllers that are known to be enabled for its children.
    pub enabled: RefCell<BTreeSet<Controller>>,
    /// On v1, that of its own directory.
    pub oom_alarm: RefCell<Option<Rc<Alarm>>>,
    pub pool: Pool,
}

impl Shared {
    pub fn cgroup(self: &Rc<Self>, name: String, purpose: Purpose) -> Cgroup {
        let mut cgroup = Cgroup::new(self.root.clone(), name, purpose);
        cgroup.tree = Some(self.clone());
        cgroup
    }
}

impl Tree {
    /// The tree `name` below `parent`, whether or not it exists. Makes nothing.
    pub fn new(parent: &Parent, name: &str, recycle: bool) -> Self {
        let tree = Self(Rc::new(Shared {
            above: parent.clone(),
            name: name.to_owned(),
            root: parent.join(name),
            next_number: Cell::new(1),
            recycles: recycle && parent.can_recycle(),
            next_takes_whole: Cell::new(false),
            enabled: RefCell::default(),
            oom_alarm: RefCell::default(),
            pool: Pool::default(),
        }));
        tree.list().iter().for_each(|name| tree.skip_past(name));
        tree
    }

    pub fn parent(&self) -> &Parent {
        &self.0.above
    }

    fn skip_past(&self, name: &str) {
        let number = name
            .rsplit('c')
            .next()
            .and_then(|digits| digits.parse::<u64>().ok());
        let next = number.map_or(0, |number| number.saturating_add(1));
        self.0.next_number.update(|now| now.max(next));
    }

    fn fresh(&self, within: Option<&str>, purpose: Purpose) -> Cgroup {
        let number = self.0.next_number.replace(self.0.next_number.get() + 1);
        let name = match within {
            Some(pod) => format!("{pod}/c{number}"),
            None => format!("c{number}"),
        };
        let cgroup = self.0.cgroup(name, purpose);
        cgroup.joined.set(within.is_none().then(Joined::default));
        cgroup
    }

    /// The tree's own directory, as a cgroup.
    fn whole(&self, purpose: Purpose) -> Cgroup {
        Cgroup::new(self.0.above.clone(), self.0.name.clone(), purpose)
    }

    /// For a tree that will hold one container and no helper. That container gets the tree's own
    /// directory, so that the kernel makes and removes half as many cgroups.
    pub fn give_whole_to_next(&self) {
        self.0.next_takes_whole.set(true);
    }

    /// Picks a name and makes nothing: record its [lease](Cgroup::lease), then
    /// [create](Cgroup::create) it. `reusable` is false for a container that could change its
    /// cgroup, which then neither gets a used one nor leaves one.
    pub fn reserve(&self, resources: Resources, reusable: bool) -> Cgroup {
        if self.0.next_takes_whole.take() {
            let mut cgroup = self.whole(Purpose::Container);
            cgroup.resources = Rc::new(resources);
            cgroup.joined.set(Some(Joined::default()));
            return cgroup;
        }
        // Huge pages stay charged, and a file that is named by the user can hold anything.
        let is_plain = resources.unified.is_empty()
            && resources.hugetlb.is_empty()
            && resources.disable_oom_killer != Some(true)
            && resources.memory_kernel_tcp.is_none();
        let reusable = reusable && is_plain && self.0.recycles;
        let spare = reusable.then(|| Pool::take(&self.0, &resources)).flatten();
        let cgroup = spare.unwrap_or_else(|| {
            let mut cgroup = self.fresh(None, Purpose::Container);
            cgroup.resources = Rc::new(resources);
            cgroup
        });
        if reusable {
            cgroup.reuse.allow();
        }
        cgroup
    }

    /// As [`reserve`](Self::reserve), under the limits of `pod`, whose first process has started.
    pub fn reserve_within(&self, pod: &Cgroup, resources: Resources) -> Result<Cgroup, Failure> {
        if pod.name.split('/').count() > MAX_DEPTH {
            let message = format!("containers nest at most {MAX_DEPTH} deep; pick a higher parent");
            return Err(Failure::new(Stage::Validating, message));
        }
        pod.reuse.spoil();
        pod.joined.set(None);
        let mut cgroup = self.fresh(Some(&pod.name), Purpose::Container);
        cgroup.resources = Rc::new(resources);
        Ok(cgroup)
    }

    /// For a helper such as a CNI plugin: no limits, and on v1 one hierarchy. It needs no record,
    /// since recovery destroys what has none.
    pub fn reserve_for_helper(&self) -> Cgroup {
        self.fresh(None, Purpose::Helper)
    }

    /// A recorded cgroup. Any part of it may be missing.
    pub fn open(&self, lease: &Lease) -> Cgroup {
        if lease.name == self.0.name {
            return self.whole(Purpose::Container);
        }
        self.skip_past(&lease.name);
        let cgroup = self.0.cgroup(lease.name.clone(), Purpose::Container);
        cgroup.reuse.cpu_before_us.set(lease.cpu_before_us);
        cgroup.pod_refusals_before.set(lease.pod_refusals_before);
        cgroup
    }

    /// The names directly in it, spares included.
    pub fn list(&self) -> BTreeSet<String> {
        self.0.root.children("")
    }

    /// The cgroups directly in it that none of `recorded` names or lies within.
    pub fn strays<'a>(&self, recorded: impl IntoIterator<Item = &'a Lease>) -> Vec<Cgroup> {
        let mut names = self.list();
        for lease in recorded {
            names.remove(lease.name.split('/').next().unwrap_or_default());
        }
        let strays = names.into_iter().filter(|name| !self.0.pool.holds(name));
        strays
            .map(|name| self.0.cgroup(name, Purpose::Container))
            .collect()
    }

    /// Kills all that is left in it and removes it, trying for at most `timeout`.
    pub async fn remove(&self, timeout: Duration) -> Result<(), Failure> {
        self.0.pool.clear();
        self.whole(Purpose::Standalone).destroy(timeout).await
    }
}

impl Parent {
    /// Whether the next container's peak memory would be its own. On v2 that takes Linux 6.12.
    pub fn can_recycle(&self) -> bool {
        let Some(memory) = self.hierarchy(Controller::Memory) else {
            return !self.hierarchies.is_empty();
        };
        let system = rustix::system::uname();
        let release = system.release().to_string_lossy();
        let version = release
            .split('.')
            .map_while(|part| part.parse::<u32>().ok());
        !memory.unified || version.take(2).ge([6, 12])
    }
}
