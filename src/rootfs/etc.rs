//! A copy of the harmless part of the host's `/etc`, shared by all default roots.
//!
//! A copy takes one mount instead of a dozen, and holds only what every user of the host may read:
//! a container's root could read the rest of a directory that was bound whole.

use std::{
    fs::{self, Metadata, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Component, Path, PathBuf},
};

use super::remove_tree;
use crate::ring::shortage;

/// What programs under `/usr` need to start, to find each other and to check a certificate.
const HARMLESS: &[&str] = &[
    "ImageMagick-6",
    "ImageMagick-7",
    "R/Renviron",
    "R/ldpaths",
    "alternatives",
    "ca-certificates/extracted",
    "crypto-policies",
    "debian_version",
    "fonts",
    "java",
    "ld.so.cache",
    "localtime",
    "mime.types",
    "os-release",
    "pki/ca-trust/extracted",
    "pki/tls/cert.pem",
    "pki/tls/certs/ca-bundle.crt",
    "protocols",
    "services",
    "ssl/ca-bundle.pem",
    "ssl/cert.pem",
    "ssl/certs",
    "terminfo",
    "timezone",
];
/// Debian's Java runtimes link into `/etc/java-17-openjdk` and the like.
const JAVA_PREFIX: &str = "java-";
/// Where Java keeps the passwords of its remote management.
const LEFT_OUT: &str = "management";
const MAX_DEPTH: usize = 8;
const MAX_FILE_BYTES: u64 = 8 << 20;

/// Returns the copy of `etc` below `store`, which it makes unless it is there and up to date.
pub fn snapshot(etc: &Path, store: &Path) -> io::Result<PathBuf> {
    let entries = harmless_entries(etc)?;
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let boot = boot.trim();
    let path = store.join(format!("{boot}.{:08x}", fingerprint(&entries)));
    if path.exists() {
        return Ok(path);
    }
    fs::create_dir_all(store)?;
    // One of this boot may be mounted in a live container. All others are free.
    for old in fs::read_dir(store)?.flatten() {
        if !old.file_name().to_string_lossy().starts_with(boot) {
            let _ = remove_tree(&old.path());
        }
    }
    let draft = tempfile::Builder::new().prefix(boot).tempdir_in(store)?;
    fs::set_permissions(draft.path(), Permissions::from_mode(0o755))?;
    for (entry, metadata) in &entries {
        let parents: Vec<_> = entry.ancestors().skip(1).collect();
        for parent in parents.into_iter().rev() {
            make_directory(&draft.path().join(parent))?;
        }
        copy(
            &etc.join(entry),
            metadata,
            &draft.path().join(entry),
            MAX_DEPTH,
        )?;
    }
    match fs::rename(draft.path(), &path) {
        // Another engine may have been quicker.
        Err(error) if !path.exists() => Err(error),
        _ => Ok(path),
    }
}

fn harmless_entries(etc: &Path) -> io::Result<Vec<(PathBuf, Metadata)>> {
    let names = shortage::apart(fs::read_dir(etc))?
        .into_iter()
        .flatten()
        .flatten();
    let java = names
        .map(|entry| entry.file_name())
        .filter(|name| name.as_encoded_bytes().starts_with(JAVA_PREFIX.as_bytes()));
    let entries = HARMLESS
        .iter()
        .map(PathBuf::from)
        .chain(java.map(Into::into));
    let found = |entry: PathBuf| Some((entry.clone(), etc.join(entry).symlink_metadata().ok()?));
    Ok(entries.filter_map(found).collect())
}

/// Packages replace files by rename, which also changes the directory that holds them.
fn fingerprint(entries: &[(PathBuf, Metadata)]) -> u32 {
    let mut sum = crc32fast::Hasher::new();
    for (entry, file) in entries {
        sum.update(entry.as_os_str().as_encoded_bytes());
        for number in [file.ino() as i64, file.ctime(), file.ctime_nsec()] {
            sum.update(&number.to_le_bytes());
        }
    }
    sum.finalize()
}

fn make_directory(path: &Path) -> io::Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755))),
    }
}

/// Skips what is private or has just gone. An error is one of writing the copy.
fn copy(from: &Path, metadata: &Metadata, to: &Path, depth: usize) -> io::Result<()> {
    let allows = |bits| metadata.mode() & bits == bits;
    if metadata.is_symlink() {
        if let Ok(target) = fs::read_link(from) {
            symlink(anchored(from, target), to)?;
        }
    } else if metadata.is_file() && allows(0o004) && metadata.len() <= MAX_FILE_BYTES {
        if let Ok(content) = shortage::apart(fs::read(from))? {
            fs::write(to, content)?;
            fs::set_permissions(to, Permissions::from_mode(0o644))?;
        }
    } else if metadata.is_dir() && allows(0o005) && depth > 0 && !from.ends_with(LEFT_OUT) {
        make_directory(to)?;
        let entries = shortage::apart(fs::read_dir(from))?;
        for entry in entries.into_iter().flatten().flatten() {
            if let Ok(metadata) = entry.metadata() {
                copy(
                    &entry.path(),
                    &metadata,
                    &to.join(entry.file_name()),
                    depth - 1,
                )?;
            }
        }
    }
    Ok(())
}

/// The copy is mounted deeper than `/etc`, so a link that climbs must start from the root.
fn anchored(link: &Path, target: PathBuf) -> PathBuf {
    let climbs = |part: &Component| *part == Component::ParentDir;
    match target.components().take_while(climbs).count() {
        0 => target,
        steps => {
            let base = link.ancestors().nth(steps + 1).unwrap_or(Path::new("/"));
            base.components()
                .chain(target.components().skip(steps))
                .collect()
        }
    }
}

/// What every container is told about its name.
pub fn names(hostname: &str) -> [(&'static str, String); 2] {
    let hosts = format!(
        "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.1.1\t{hostname}\n"
    );
    [("hostname", format!("{hostname}\n")), ("hosts", hosts)]
}
