//! The lease files of the `host-local` plugin.
//!
//! It creates a file named after the address, and then writes the container's name into it. DEL
//! looks for that name, so a kill between the two would lose the address for good.

use std::{
    fs::{self, File},
    io,
    net::IpAddr,
    path::{Path, PathBuf},
};

use super::{attachment::Plugin, roll};

pub const NAME: &str = "host-local";
const DEFAULT_DATA_DIR: &str = "/var/lib/cni/networks";

/// Where `plugin` has its leases, if it leaves them to `host-local`.
pub fn leases(plugin: &Plugin, network: &str) -> Option<PathBuf> {
    let ipam = (plugin.config.get("ipam")).filter(|ipam| ipam["type"] == NAME)?;
    let data_dir = ipam["dataDir"].as_str().filter(|path| !path.is_empty());
    Some(Path::new(data_dir.unwrap_or(DEFAULT_DATA_DIR)).join(network))
}

/// The leases in a network's folder, which also has files of other kinds.
pub fn list(leases: &Path) -> impl Iterator<Item = (IpAddr, PathBuf)> + use<> {
    let files = fs::read_dir(leases).into_iter().flatten().flatten();
    files.filter_map(|file| Some((file.file_name().to_str()?.parse().ok()?, file.path())))
}

pub async fn free_blank(leases: PathBuf) -> io::Result<()> {
    let folder = leases.clone();
    let blank = crate::spawn::off_thread(move || {
        let paths = list(&folder).map(|(_, path)| path);
        Vec::from_iter(paths.filter(|path| is_blank(path)))
    });
    let blank = blank.await?;
    if blank.is_empty() {
        return Ok(());
    }
    // A plugin that is alive holds this from before it creates a lease until it has written it.
    let lock = File::open(leases.join("lock"))?;
    roll::lock(&lock, File::try_lock).await?;
    (blank.iter().filter(|path| is_blank(path))).try_for_each(fs::remove_file)
}

fn is_blank(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|file| file.len() == 0)
}
