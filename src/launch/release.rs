//! Gives back what a container held, in reverse order. Each step may be repeated, and finds its
//! work done if the container never got that far.

use super::{Launcher, Observer, Resources, network::end_plugins};
use crate::{
    output::Report,
    rootfs,
    spawn::{self, Reach},
    spec::{Failure, Signal, Stage},
};

/// With fewer live containers, a network namespace is quick to tear down.
const CROWD: usize = 128;

async fn off_thread(
    work: impl FnOnce() -> Result<(), Failure> + Send + 'static,
) -> Result<(), Failure> {
    spawn::off_thread(work)
        .await
        .map_err(Stage::Destroying.cannot("start a thread"))?
}

impl Resources {
    /// Without an init it reaches only the first process.
    pub fn signal(&self, signal: Signal, reach: Reach) -> Result<(), Failure> {
        let reach = if self.spec.has_init() {
            reach
        } else {
            Reach::Command
        };
        let sent = self
            .running()
            .map_or(Ok(()), |it| it.child().signal_through(signal, reach));
        sent.map_err(Stage::Destroying.cannot("send a signal"))
    }

    /// Kills the job and spares its init, which then reaps it and tells what it has used. False if
    /// that cannot be done.
    pub async fn kill_through_init(&self) -> bool {
        let is_told = self.spec.has_init()
            && self.is_contained.get()
            && self.signal(Signal::KILL, Reach::All).is_ok();
        // On a busy host the job would run on while the init waits for a processor.
        if is_told && let Some((cgroup, running)) = self.cgroup().zip(self.running()) {
            let _ = cgroup.kill_all_but(running.child().pid()).await;
        }
        is_told
    }

    /// Reaches the processes that the death of the first one does not.
    pub async fn kill_the_rest(&self) -> Result<(), Failure> {
        match self.cgroup() {
            Some(cgroup) => cgroup.kill().await,
            None => Ok(()),
        }
    }

    /// Once its first process has ended: kills what is left, and delivers the output.
    pub async fn drain(&self) -> Option<Report> {
        self.attached.take();
        self.close_input();
        self.unplaced.take();
        self.gathered.get().map(|it| it.pipes.take());
        self.ports.take();
        self.process.take();
        if !self.is_contained.get() {
            // Whatever survives this is met again when the cgroup is removed.
            let _ = self.kill_the_rest().await;
        }
        Some(self.capture()?.finish().await)
    }

    /// Lets go of its output, and of the zombie that has told its status until now.
    pub fn release_process(&self) {
        self.capture.take();
        self.running.take().inspect(|it| it.child().reap());
    }

    pub async fn release_cgroup(&self) -> Result<(), Failure> {
        match self.cgroup() {
            Some(cgroup) => cgroup.release().await,
            None => Ok(()),
        }
    }
}

impl Launcher {
    /// `live` is how many containers the launcher has.
    pub async fn release_network(
        &self,
        it: &Resources,
        live: usize,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        if let Some(view) = it.view.take() {
            // It unmounts the container's volumes, and frees its memory in a tmpfs.
            let _ = spawn::off_thread(move || drop(view)).await;
        }
        self.unplug(it).await?;
        let attachment = it.inventory().attachment.clone();
        if let Some(attachment) = attachment {
            let placement = self.plugin_placement(it).await?;
            let netns = it.netns.borrow().clone().map(|(netns, _)| netns);
            let explain = |detail: &str| observer.blocked_on(detail);
            let deleted = self
                .cni
                .del(&attachment, netns.as_ref(), &placement, &explain)
                .await;
            deleted.and(end_plugins(it).await)?;
            it.inventory.borrow_mut().attachment = None;
            // Unrecorded, it costs a second DEL.
            let _ = observer.record().await;
        }
        let (Some((netns, true)), pool) = (it.netns.take(), self.namespaces_of(it)) else {
            return Ok(());
        };
        if !it.leaves_reusable() {
            pool.discard(netns);
        } else if !pool.give_back(netns.clone()).await && live > CROWD {
            // Each takes one descriptor, where a container takes several.
            self.deferred
                .hold(netns, 4 * self.capacity().saturating_sub(live));
        }
        Ok(())
    }

    pub async fn release_files(&self, it: &Resources) -> Result<(), Failure> {
        self.files.settled(&it.folder.join(rootfs::SANDBOX)).await;
        if it.has_quota.get() {
            rootfs::quota::limit(&it.folder, None);
        }
        self.release_leases(&it.id)?;
        let (scratch, extras) = (it.inventory().scratch, it.inventory().extras.clone());
        match scratch {
            Some(number) => {
                self.release_scratch(it, number, it.leaves_reusable())
                    .await?
            }
            None => {
                let folder = it.folder.clone();
                off_thread(move || rootfs::clear(&folder)).await?
            }
        }
        it.layer.take();
        if let Some(extras) = extras {
            for failure in extras.run_poststop().await {
                tracing::warn!("{}: {}", it.id, failure.message);
            }
        }
        Ok(())
    }

    async fn release_scratch(
        &self,
        it: &Resources,
        number: u64,
        reusable: bool,
    ) -> Result<(), Failure> {
        if let Some(layer) = self.roots.layer(&it.spec) {
            self.bases
                .keep_layer(number, &layer, it.inventory().is_shifted)?;
        }
        self.bases.release(number, reusable).await
    }

    /// Only once no record names them may its cgroup and its base go to another container.
    pub fn recycle(&self, it: &Resources) {
        it.cgroup.take();
        it.inventory()
            .scratch
            .inspect(|&number| self.bases.offer(number));
    }

    /// Takes a container that a dead engine had not yet started back to having nothing but the
    /// files `own`, which it then removes.
    pub async fn undo(
        &self,
        it: &Resources,
        own: Vec<std::path::PathBuf>,
        observer: &impl Observer,
    ) -> Result<(), Failure> {
        self.release_network(it, 0, observer).await?;
        it.release_cgroup().await?;
        it.cgroup.take();
        let scratch = it.inventory().scratch;
        if let Some(number) = scratch {
            self.release_scratch(it, number, false).await?;
        }
        it.layer.take();
        it.inventory.take();
        self.release_leases(&it.id)?;
        off_thread(move || own.iter().try_for_each(|path| rootfs::remove(path))).await
    }
}

impl Resources {
    pub fn leaves_reusable(&self) -> bool {
        self.is_contained.get() && !self.is_unrecyclable.get()
    }
}
