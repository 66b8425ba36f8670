//! Readies the named volumes that a spec mounts.

use std::collections::BTreeMap;

use crate::{
    files::http::Bound,
    image::Image,
    rootfs::VolumeFolder,
    spawn,
    spec::{Failure, Name, Size, Spec, Stage},
    volume::Volumes,
};

/// Makes the missing volumes, fills the empty ones from `image`, and gives the folder of each. The
/// caller has their leases.
pub(super) async fn prepare(
    volumes: &Volumes,
    spec: &Spec,
    image: Option<&Image>,
    bound: Bound<Size>,
) -> Result<BTreeMap<Name, VolumeFolder>, Failure> {
    let mut folders = BTreeMap::new();
    for mount in &spec.mounts {
        let Some((name, subpath)) = mount.volume() else {
            continue;
        };
        let create = {
            let volumes = volumes.clone();
            let name = name.clone();
            move || {
                volumes.create(&name, BTreeMap::new(), None)?;
                volumes.open(&name)
            }
        };
        let folder = spawn::off_thread(create)
            .await
            .map_err(Stage::Provisioning.cannot("start a thread"))??;
        if let Some(image) = image.filter(|_| !mount.no_copy && subpath.as_os_str().is_empty()) {
            volumes
                .fill(&name, image.lower.clone(), mount.target.clone(), bound)
                .await?;
        }
        folders.insert(name, folder);
    }
    Ok(folders)
}
