//! Imports an OCI layout, a `docker save` archive or a plain root tarball.
//!
//! An archive is read once, so it can come from a pipe. It is unpacked like a layer, and what that
//! gives is either a description of an image or the image's only layer.

use std::{
    fs::File,
    io::{self, Read},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use rustix::fs::OFlags;
use serde::Deserialize;

use super::{
    Settings,
    install::{self, Installer},
    layout::{Layer, Layout, Scratch, entries},
    manifest::{self, Configuration, Document, MAX_DOCUMENT},
    reference::Reference,
};
use crate::files::{
    archive::{self, Budget, Ending, Tree},
    digest::{Digest, Hashing},
    error::{Context, Result, failure, printable},
    http::verify,
    job::Job,
    progress::Action,
    root::open_in_root,
};

const NAME_ANNOTATIONS: [&str; 2] = [
    "org.opencontainers.image.ref.name",
    "io.containerd.image.name",
];

/// What to import.
pub struct Import {
    /// An archive, a directory, or `-` for stdin.
    pub path: PathBuf,
    /// The tag or name of the image, where there are several.
    pub select: Option<String>,
}

/// An image as files in a directory.
struct Found {
    digest: Option<Digest>,
    configuration: Vec<u8>,
    layers: Vec<PathBuf>,
}

impl Import {
    pub(super) fn run(
        &self,
        reference: &Reference,
        layout: &Layout,
        settings: &Settings,
        job: &Job,
    ) -> Result<()> {
        let addition = layout.begin(job)?;
        let scratch = &addition.scratch;
        let (directory, unpacked) = if self.path.is_dir() {
            (self.path.clone(), None)
        } else {
            let directory = scratch.directory()?;
            let unpacked = self.unpack(&directory, settings, job)?;
            (directory, Some(unpacked))
        };
        let folder = Folder(File::open(&directory).cannot("open", &directory)?.into());
        let found = match (self.find(&folder, reference)?, unpacked) {
            (Some(found), _) => found,
            (None, Some(unpacked)) => adopt(&directory, unpacked, layout, scratch)?,
            (None, None) => {
                return Err(failure(
                    "the directory is not an OCI layout (run a plain root with --rootfs)",
                ));
            }
        };
        let count = found.layers.len();
        let installer = Installer::new(&found.configuration, count, layout, scratch, job)?;
        let open = |index: usize| folder.open(&found.layers[index]);
        installer.install(reference, found.digest, settings, open)
    }

    /// Gives the digest and the size of the content.
    fn unpack(&self, directory: &Path, settings: &Settings, job: &Job) -> Result<(Digest, u64)> {
        let meter = job.meter(printable(&self.path.to_string_lossy()));
        let (input, size): (Box<dyn Read>, _) = if self.path == Path::new("-") {
            (Box::new(io::stdin()), None)
        } else {
            let file = File::open(&self.path).cannot("open", &self.path)?;
            let size = file.metadata().ok().map(|metadata| metadata.len());
            (Box::new(file), size.filter(|size| *size > 0))
        };
        meter.begin(Action::Unpacking, size);
        let (content, compressed) = archive::decompress(meter.reader(input))?;
        let (mut content, mut budget) = (Hashing::new(content), Budget::new(settings.size_bound()));
        let tree = Tree::layer(directory, &[], &mut budget, job)?;
        archive::unpack_tar(&mut content, Ending::of(compressed), tree)?;
        meter.begin(Action::Done, None);
        Ok((content.digest(), budget.spent_bytes))
    }

    /// Docker's own list comes first: the index beside it can name platforms that were not saved.
    fn find(&self, folder: &Folder, reference: &Reference) -> Result<Option<Found>> {
        let list = folder.read(Path::new("manifest.json")).ok();
        if let Some(list) = list.and_then(|json| serde_json::from_slice::<Vec<Saved>>(&json).ok()) {
            let names = |saved: &Saved| saved.repo_tags.clone().unwrap_or_default();
            let saved = self.choose(list, names, reference)?.swap_remove(0);
            let configuration = folder.read(&saved.config)?;
            let stem = saved.config.file_stem().and_then(|stem| stem.to_str());
            if let Some(stated) = stem.and_then(|stem| stem.parse().ok()) {
                verify(stated, Digest::of(&configuration))?;
            }
            return Ok(Some(Found {
                digest: None,
                configuration,
                layers: saved.layers,
            }));
        }
        match folder.open(Path::new("oci-layout")) {
            Ok(_) => self.find_in_layout(folder, reference).map(Some),
            Err(_) => Ok(None),
        }
    }

    fn find_in_layout(&self, folder: &Folder, reference: &Reference) -> Result<Found> {
        let mut index: Document = manifest::parse("index", &folder.read(Path::new("index.json"))?)?;
        let names = |entry: &manifest::Choice| {
            let annotations = entry.annotations.clone().unwrap_or_default();
            let names = NAME_ANNOTATIONS
                .iter()
                .filter_map(|key| annotations.get(*key));
            names.cloned().collect()
        };
        let chosen = self.choose(index.manifests.unwrap_or_default(), names, reference)?;
        let digest = (chosen.len() == 1)
            .then(|| chosen[0].digest())
            .transpose()?;
        index.manifests = Some(chosen);
        let manifest = index.resolve(|digest| folder.read_blob(digest))?;
        Ok(Found {
            digest,
            configuration: folder.read_blob(manifest.config.digest)?,
            layers: manifest.layers.iter().map(|l| blob(l.digest)).collect(),
        })
    }

    /// The entries of one image, of which there are several if each is for another platform.
    fn choose<T>(
        &self,
        mut entries: Vec<T>,
        names: impl Fn(&T) -> Vec<String>,
        reference: &Reference,
    ) -> Result<Vec<T>> {
        let mut all: Vec<_> = entries.iter().map(&names).collect();
        all.dedup();
        if self.select.is_some() || all.len() > 1 {
            let (tag, full) = match &self.select {
                Some(select) => (select.clone(), select.parse().ok()),
                None => (reference.version.to_string(), Some(reference.clone())),
            };
            let fits = |name: &String| *name == tag || full.is_some() && name.parse().ok() == full;
            entries.retain(|entry| names(entry).iter().any(fits));
        }
        if entries.is_empty() {
            let all = printable(&all.concat().join(", "));
            return Err(failure(format!(
                "it holds the images [{all}] (choose one with --select)"
            )));
        }
        Ok(entries)
    }
}

/// Makes an image of an unpacked root.
fn adopt(
    directory: &Path,
    (diff_id, size_bytes): (Digest, u64),
    layout: &Layout,
    scratch: &Scratch,
) -> Result<Found> {
    if entries(directory)?.is_empty() {
        return Err(failure("the archive holds no files"));
    }
    let layer = Layer {
        chain_id: install::chain(None, diff_id),
        size_bytes,
    };
    install::commit(&layer, directory, layout, scratch)?;
    Ok(Found {
        digest: None,
        configuration: Configuration::bare(diff_id),
        // It is in the store now, so it is never opened.
        layers: vec![PathBuf::new()],
    })
}

/// An entry of `docker save`'s manifest.json.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Vec<PathBuf>,
}

fn blob(digest: Digest) -> PathBuf {
    Path::new("blobs/sha256").join(digest.hex())
}

/// A directory whose links and documents cannot point outside it.
struct Folder(OwnedFd);

impl Folder {
    fn open(&self, path: &Path) -> Result<File> {
        let opened = open_in_root(&self.0, path, OFlags::RDONLY | OFlags::NONBLOCK);
        let file = File::from(opened.cannot("open its", path)?);
        match file.metadata().cannot("open its", path)?.is_file() {
            true => Ok(file),
            false => Err(failure(format!("its {path:?} is not a regular file"))),
        }
    }

    fn read(&self, path: &Path) -> Result<Vec<u8>> {
        let mut json = Vec::new();
        let mut file = self.open(path)?.take(MAX_DOCUMENT.0 + 1);
        match file.read_to_end(&mut json).cannot("read its", path)? as u64 > MAX_DOCUMENT.0 {
            true => Err(failure(format!("its {path:?} is over {MAX_DOCUMENT}"))),
            false => Ok(json),
        }
    }

    fn read_blob(&self, digest: Digest) -> Result<Vec<u8>> {
        let json = self.read(&blob(digest))?;
        verify(digest, Digest::of(&json)).map(|()| json)
    }
}
