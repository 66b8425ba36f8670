//! The steps that make what a workload owns, and remove it again.

use super::{Trouble, Workload};
use crate::{
    rootfs::{self, KeptLayer},
    service::{ApiError, Code, store::Entry},
    spec::{Failure, Id, Stage},
    volume::VolumeError,
};

impl Workload {
    /// Makes its new volumes, and fills those that are empty from the image.
    pub(super) async fn prepare(&self) -> Result<(), Trouble> {
        // That takes the leases, which must come first.
        self.flush().await?;
        let service = &self.service;
        let definition = self.definition();
        for volume in &definition.new_volumes {
            // A removal that cancels this step has to find the volume, so it waits for the lock.
            let files = self.files.clone().lock_owned().await;
            let creator = service.clone();
            let new = volume.clone();
            let creating = async move {
                let _files = files;
                (creator.create_volume(&new.name, new.labels, new.backing, new.is_anonymous)).await
            };
            (tokio::spawn(creating).await)
                .expect("creating a volume does not panic")
                .map_err(ApiError::from)?;
            if let (Some(path), Some(image)) = (&volume.fill_from, definition.image) {
                let image = service.images.describe(&image.to_string()).await;
                let lower = image.map_err(ApiError::from)?.lower.clone();
                let bound = service.setup.settings.image.size_bound();
                let filling = service
                    .volumes
                    .fill(&volume.name, lower, path.clone(), bound);
                filling.await.map_err(ApiError::from)?;
            }
        }
        Ok(())
    }

    pub(super) async fn remove_attempt(&self, id: &Id) -> Result<(), ApiError> {
        match self.service.remove_launched(id, true).await {
            Err(error) if error.code == Code::NotFound => Ok(()),
            removed => removed,
        }
    }

    /// No attempt is live. It may be repeated.
    pub(super) async fn remove_all(&self) -> Result<(), Trouble> {
        // A removal works on a full disk too.
        let _ = self.flush().await;
        let _files = self.files.lock().await;
        let definition = self.definition();
        let progress = self.state().progress;
        for attempt in definition.kept_attempts(progress.attempt) {
            self.remove_attempt(&attempt).await?;
        }
        if !self.is_stored() {
            return Ok(());
        }
        let leases = self.service.store.leases()?;
        let released = definition.clone();
        let releasing = self.service.on_disk(move |directory| {
            let layer = KeptLayer::new(directory.path(), &released.prefix);
            if let Some(folder) = layer.find() {
                rootfs::remove(&folder)?;
            }
            (leases.release_all(&released.id)).map_err(Stage::Destroying.cannot("release a lease"))
        });
        let released: Result<(), Failure> = releasing.await;
        released?;
        for volume in &definition.new_volumes {
            if volume.is_anonymous && progress.removes_volumes {
                match self.service.remove_volume(&volume.name).await {
                    // An engine that has died has not given up the lease of an attempt yet.
                    Err(VolumeError::InUse(name, users)) if users == [self.id.clone()] => {
                        return Err(ApiError::from(VolumeError::InUse(name, users)).into());
                    }
                    // An earlier try has removed it, or another container uses it.
                    Ok(()) | Err(VolumeError::Missing(_) | VolumeError::InUse(..)) => {}
                    Err(error) => return Err(ApiError::from(error).into()),
                }
            }
        }
        // What a client has seen gone must not come back with the next front.
        self.service.store.note(Entry::Removed(self.id.clone()));
        let _ = self.flush().await;
        Ok(())
    }
}
