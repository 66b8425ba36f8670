//! The files of a container: its root, what it has written, and an image of it.

use std::{
    io::Read,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::{
    fs::{CWD, Mode, OFlags, ResolveFlags},
    io::Errno,
};
use tokio::{
    sync::{OwnedMutexGuard, Semaphore},
    time::timeout,
};

use super::{
    ApiError, Code, Service,
    find::{Ordered, finished},
    lookup::Container,
    workload::{Trouble, Workload},
};
use crate::{
    engine::protocol::{Answer, Command, Reason},
    files::root::{Found, Root},
    image::{Listing, Reference},
    launch::OpenRoot,
    rootfs::{self, KeptLayer},
    spawn::Helper,
    spec::{Digest, Exit, Id, MountFrom, Network, Spec, State, cause},
};

/// A path of the host that takes longer to answer is left for the container's start to find out.
const HOST_PATH_PATIENCE: Duration = Duration::from_secs(1);

/// The root of a container, for as long as this lives.
pub struct Files {
    pub root: Root,
    /// Set if the container is a workload that does not run.
    mounted: Option<Mounted>,
}

/// Keeps the workload from starting, until its root is unmounted again.
struct Mounted(Option<(OpenRoot, OwnedMutexGuard<()>)>);

impl Drop for Mounted {
    fn drop(&mut self) {
        if let Some((root, lock)) = self.0.take() {
            tokio::spawn(async move {
                root.close().await;
                drop(lock);
            });
        }
    }
}

impl Drop for Files {
    /// The container may have ended meanwhile, and the unmount of its root waits for the disk.
    fn drop(&mut self) {
        if self.mounted.is_none() {
            let root = self.root.fd.clone();
            tokio::spawn(crate::spawn::off_thread(move || drop(root)));
        }
    }
}

impl Files {
    pub async fn find(&self, path: &Path) -> Result<Found, ApiError> {
        self.root.find(path).await.map_err(ApiError::of_transfer)
    }
}

impl Service {
    /// A workload that does not run is mounted for the purpose, `with_mounts` or without.
    pub async fn files(&self, container: &Container, with_mounts: bool) -> Result<Files, ApiError> {
        let workload = match container {
            Container::Launched(id) => return self.files_of_running(id).await,
            Container::Workload(workload) => workload,
        };
        loop {
            if let Some(files) = self.mount(workload, with_mounts).await? {
                return Ok(files);
            }
            let attempt = workload.latest_attempt();
            let opened = self.files_of_running(&attempt);
            if let Some(opened) = self.unless_it_ends(workload, opened).await {
                return opened;
            }
        }
    }

    /// What comes of `work` on the running attempt. `None` if that has ended under it.
    async fn unless_it_ends<T>(
        &self,
        workload: &Workload,
        work: impl Future<Output = Result<T, ApiError>>,
    ) -> Option<Result<T, ApiError>> {
        let attempt = workload.state().progress.attempt;
        let done = work.await;
        if done.is_ok() {
            return Some(done);
        }
        // An engine reports an end only when that is complete, so it is asked.
        match workload.order(|id| Command::Inspect { id }).await {
            Ok(Answer::Record(record)) if record.status.state == State::Running => Some(done),
            Err(error) if error.code == Code::Recovering => Some(done),
            _ => {
                workload.until(|state| !state.is_in(attempt)).await;
                None
            }
        }
    }

    /// The container may be paused.
    async fn files_of_running(&self, id: &Id) -> Result<Files, ApiError> {
        let enter = async || match self.order(id, Command::Enter { id: id.clone() }).await? {
            Ordered::Answered(Answer::Record(record), _) => {
                record.status.pid.ok_or_else(|| finished(id))
            }
            _ => Err(finished(id)),
        };
        let pid = enter().await?;
        // The ring's operations stay on this thread, which a handler need not.
        let opened = tokio::task::spawn_local(Root::of_process(pid)).await;
        // Only if it still runs was the number its own when the root was opened.
        enter().await?;
        let root = opened.map_err(Into::into).flatten().map_err(|error| {
            Code::WrongState.because(format!("cannot open the root of {id}: {}", cause(&error)))
        })?;
        Ok(Files {
            root,
            mounted: None,
        })
    }

    /// `None` if the workload runs.
    async fn mount(
        &self,
        workload: &Workload,
        with_mounts: bool,
    ) -> Result<Option<Files>, ApiError> {
        let lock = loop {
            let state = workload.until(|state| !state.progress.is_starting).await;
            if state.progress.is_removing {
                return Err(Trouble::IsRemoving.into());
            }
            if state.progress.is_live() {
                return Ok(None);
            }
            let lock = workload.files.clone().lock_owned().await;
            if !workload.state().progress.is_live() {
                break lock;
            }
        };
        let definition = workload.definition();
        if definition.image.is_none() || definition.layer().is_none() {
            return Err(finished(&workload.id));
        }
        workload.require_cleaned_up(&workload.latest_attempt())?;
        let mut spec = definition.attempt_spec();
        // Whether it is on the host's network has a say in who owns its files.
        if self.network_in_the_end(&spec.network) == Network::Host {
            spec.network = Network::Host;
        }
        let opening = OpenRoot::open(
            self.directory(),
            spec.into(),
            with_mounts,
            &self.setup.settings.image,
        );
        let opened = tokio::select! {
            biased;
            _ = workload.until(|state| state.progress.is_removing) => Err(Trouble::IsRemoving),
            opened = opening => opened.map_err(Trouble::Failed),
        };
        let opened = opened?;
        Ok(Some(Files {
            root: opened.root(),
            mounted: Some(Mounted(Some((opened, lock)))),
        }))
    }

    /// Follows `container:ID` to the workload that has a network of its own.
    fn network_in_the_end(&self, network: &Network) -> Network {
        let of_other = |network: &Network| {
            let other = self.workloads.exactly(network.container()?.as_str())?;
            Some(other.definition().spec.network.clone())
        };
        // Names can lead in a circle.
        let chain = std::iter::successors(Some(network.clone()), of_other).take(32);
        chain.last().unwrap_or_default()
    }

    /// Unpacks a tar archive into an existing directory. With a `user`, all new files are that user's.
    pub async fn unpack(
        &self,
        files: &Files,
        directory: &Path,
        user: Option<String>,
        archive: impl Read + Send + 'static,
    ) -> Result<(), ApiError> {
        let _turn = self.admission.transfer().await;
        let bound = self.setup.settings.files.fetch_bound();
        let root = files.root.fd.clone();
        let owner = match user {
            Some(user) => Some(self.on_disk(move |_| rootfs::owner_in(&root, &user)).await),
            None => None,
        };
        let owner = owner.transpose().map_err(ApiError::of_transfer)?;
        let unpacked = files.root.unpack(directory, archive, owner, bound).await;
        unpacked.map_err(ApiError::of_transfer)
    }

    /// It has no deadline, since it takes as long as the container's changes take to copy.
    pub async fn commit(&self, container: &Container, name: &str) -> Result<Listing, ApiError> {
        let invalid = |why: String| Code::InvalidSpec.because(format!("name: {why}"));
        let name = name
            .parse::<Reference>()
            .map_err(|why| invalid(why.to_string()))?;
        name.as_new_name().map_err(|why| invalid(why.to_string()))?;
        let workload = match container {
            Container::Launched(id) => return self.commit_running(id, &name).await,
            Container::Workload(workload) => workload,
        };
        loop {
            if let Some(files) = self.mount(workload, true).await?
                && let Some(Mounted(Some((root, _)))) = &files.mounted
            {
                let store = self.images.store();
                let changes = root.changes().map_err(Trouble::Failed)?;
                let snapshot = store.snapshot(changes).await.map_err(Trouble::Failed)?;
                return Ok(store
                    .commit(snapshot, &name)
                    .await
                    .map_err(Trouble::Failed)?);
            }
            let attempt = workload.latest_attempt();
            let committing = self.commit_running(&attempt, &name);
            if let Some(committed) = self.unless_it_ends(workload, committing).await {
                return committed;
            }
        }
    }

    async fn commit_running(&self, id: &Id, name: &Reference) -> Result<Listing, ApiError> {
        let command = Command::Commit {
            id: id.clone(),
            name: name.to_string(),
        };
        match self.client_of(id).await?.call(command).await {
            Ok(Answer::Image(image)) => Ok(*image),
            Ok(_) => Err(Code::Internal.because("the engine answered with no image")),
            Err(refusal) if refusal.reason == Reason::NotFound => Err(finished(id)),
            Err(refusal) => Err(refusal.into()),
        }
    }

    /// `None` while the workload has written nothing.
    pub async fn writable_layer(&self, workload: &Workload) -> Option<PathBuf> {
        let attempt = workload.state().progress.attempt;
        match workload.order(|id| Command::Layer { id }).await {
            Ok(Answer::Path(path)) => return path,
            Err(error) if error.code == Code::Recovering => return None,
            _ => {}
        }
        workload
            .until(|state| !state.is_in(attempt) || state.progress.is_starting)
            .await;
        let name = workload.definition().layer()?.clone();
        self.on_disk(move |directory| KeptLayer::new(directory.path(), &name).find())
            .await
    }

    pub async fn written_bytes(&self, workload: &Workload) -> u64 {
        match self.writable_layer(workload).await {
            Some(layer) => self.in_bulk(move |_| rootfs::tree_usage(&layer)).await,
            None => 0,
        }
    }

    /// Stores a seccomp profile for good, and gives the path by which a spec names it.
    pub async fn keep_profile(&self, profile: String) -> std::io::Result<PathBuf> {
        let keeping = self.on_disk(move |directory| {
            let folder = directory.path().join("docker/profiles");
            std::fs::create_dir_all(&folder)?;
            let path = folder.join(Digest::of(&profile).hex());
            let draft = tempfile::NamedTempFile::new_in(folder)?;
            std::fs::write(&draft, profile)?;
            draft.persist(&path)?;
            Ok(path)
        });
        keeping.await
    }

    /// The first source of a bind that does not exist, and is not to be made at the start.
    pub async fn missing_bind(&self, spec: &Spec) -> Option<PathBuf> {
        let search = async {
            for mount in &spec.mounts {
                let must_exist = mount.from == MountFrom::Host && !mount.create;
                if must_exist && is_missing(&mount.source).await {
                    return Some(mount.source.clone());
                }
            }
            None
        };
        timeout(HOST_PATH_PATIENCE, search).await.ok()?
    }
}

/// Unless the kernel's cache has the answer, another process looks. A thread that waits for a dead
/// file system may be impossible to kill, and would keep the front from ending.
async fn is_missing(path: &Path) -> bool {
    static LOOKERS: Semaphore = Semaphore::const_new(16);
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    match rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::CACHED) {
        Err(Errno::AGAIN) => {}
        opened => return matches!(opened, Err(Errno::NOENT | Errno::NOTDIR)),
    }
    let turn = LOOKERS.acquire().await;
    let test = Helper {
        program: "test".into(),
        args: vec!["-e".into(), path.into()],
        deadline: HOST_PATH_PATIENCE,
        max_output: 4096,
        ..Helper::default()
    };
    // The ring's operations stay on this thread, which a handler need not.
    let ran = tokio::task::spawn_local(async move { (test.run().await, turn).0 }).await;
    matches!(ran, Ok(Ok(output)) if output.exit == Exit::Code(1))
}
