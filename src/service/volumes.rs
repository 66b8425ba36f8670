//! The named volumes, for a caller that must not block.

use std::collections::BTreeMap;

use super::{ApiError, Code, Service, notices::Topic};
use crate::{
    spec::{Failure, Name},
    volume::{ANONYMOUS, Backing, Volume, VolumeError, Volumes},
};

impl Service {
    async fn with_volumes<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Volumes) -> T + Send + 'static,
    ) -> T {
        let volumes = self.volumes.clone();
        self.on_disk(move |_| job(&volumes)).await
    }

    pub async fn volume(&self, name: &Name) -> Result<Volume, VolumeError> {
        let name = name.clone();
        self.with_volumes(move |volumes| volumes.get(&name)).await
    }

    pub async fn list_volumes(&self) -> Result<Vec<Volume>, VolumeError> {
        self.with_volumes(Volumes::list).await
    }

    pub async fn volume_bytes(&self, name: &Name) -> u64 {
        let name = name.clone();
        self.with_volumes(move |volumes| volumes.size(&name)).await
    }

    /// Leaves a volume of that name as it is. False if there is one.
    pub async fn create_volume(
        &self,
        name: &Name,
        mut labels: BTreeMap<String, String>,
        backing: Option<Backing>,
        is_anonymous: bool,
    ) -> Result<bool, VolumeError> {
        labels.extend(is_anonymous.then(|| (ANONYMOUS.into(), String::new())));
        let made = name.clone();
        let is_new = self
            .with_volumes(move |volumes| volumes.create(&made, labels, backing))
            .await?;
        if is_new {
            self.notice_volume("create", name, Vec::new());
        }
        Ok(is_new)
    }

    pub async fn remove_volume(&self, name: &Name) -> Result<(), VolumeError> {
        let doomed = name.clone();
        match self
            .with_volumes(move |volumes| volumes.remove(&doomed))
            .await
        {
            Err(VolumeError::InUse(name, holders)) => {
                let mut users =
                    Vec::from_iter(holders.iter().map(|id| self.workloads.container_of(id)));
                users.dedup();
                Err(VolumeError::InUse(name, users))
            }
            removed => removed.map(|()| self.notice_volume("destroy", name, Vec::new())),
        }
    }

    pub(super) fn notice_volume(
        &self,
        action: &str,
        name: &Name,
        mut attributes: Vec<(&'static str, String)>,
    ) {
        attributes.push(("driver", "local".into()));
        self.notices.add(Topic::Volume, action, name, attributes);
    }
}

impl From<VolumeError> for ApiError {
    fn from(error: VolumeError) -> Self {
        match error {
            VolumeError::Missing(_) => Code::NotFound.because(error.to_string()),
            VolumeError::InUse(..) => Code::WrongState.because(error.to_string()),
            _ => match Failure::from(error) {
                failure if failure.errno.is_some() => Self::of_transfer(failure),
                failure => Code::Internal.because(failure.message),
            },
        }
    }
}
