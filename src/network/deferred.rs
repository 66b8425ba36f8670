//! Holds dead network namespaces back while many containers are ending.
//!
//! To tear one down, the kernel looks for each of its sysfs entries in every sysfs that is mounted
//! on the host. That is one for each live container, so the teardown is cheap once they are gone.
//! Each idle namespace of a pool has one too, so the pools are emptied before a large teardown.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::{Netns, Pool};

/// The teardown begins when no container has ended for this long.
const QUIET: Duration = Duration::from_millis(500);
const LONGEST: Duration = Duration::from_secs(120);

/// From this number on, the teardown saves more than it costs to fill the pools again.
const LARGE: usize = 128;

pub struct DeferredTeardown {
    pools: Rc<[Pool]>,
    held: Rc<RefCell<Vec<Netns>>>,
    grew: Rc<Cell<bool>>,
}

impl DeferredTeardown {
    pub fn new(pools: Rc<[Pool]>) -> Self {
        Self {
            pools,
            held: Rc::default(),
            grew: Rc::default(),
        }
    }

    /// Lets go of `netns` when containers have stopped ending, or when another comes and `room` are held.
    pub fn hold(&self, netns: Netns, room: usize) {
        let mut held = self.held.borrow_mut();
        if held.is_empty() {
            let held = self.held.clone();
            let grew = self.grew.clone();
            let pools = self.pools.clone();
            let began = Instant::now();
            tokio::task::spawn_local(async move {
                while grew.replace(false) && began.elapsed() < LONGEST {
                    sleep(QUIET).await;
                }
                if held.borrow().len() >= LARGE {
                    pools.iter().for_each(Pool::drop_idle);
                }
                held.take();
            });
        }
        held.truncate(room.saturating_sub(1));
        held.push(netns);
        self.grew.set(true);
    }
}

#[cfg(test)]
mod tests {
    use std::{fs::File, os::fd::OwnedFd, sync::Arc};

    use super::*;

    #[test]
    fn no_more_are_held_than_there_is_room_for_and_all_go_in_the_end() {
        let check = async {
            let deferred = DeferredTeardown::new(Rc::new([]));
            let hold = |_| {
                let netns = Netns::from(OwnedFd::from(File::open("/dev/null").unwrap()));
                let watched = Arc::downgrade(netns.fd());
                deferred.hold(netns, 3);
                watched
            };
            let watched = [(); 10].map(hold);
            let open = || watched.iter().filter(|it| it.strong_count() > 0).count();
            assert_eq!(open(), 3);
            let over = async {
                while open() > 0 {
                    sleep(QUIET / 10).await;
                }
            };
            tokio::time::timeout(LONGEST / 2, over).await.unwrap();
        };
        crate::ring::block_on(check).unwrap();
    }
}
