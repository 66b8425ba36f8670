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
    error::{BadImage, Result},
    install::Installer,
    layers::NewLayer,
    layout::{Layout, Record, Scratch, entries, read},
    manifest::{self, Configuration, Document, MAX_DOCUMENT},
    reference::Reference,
};
use crate::files::{
    archive::Budget,
    digest::Digest,
    error::{Context, printable},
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
struct Unpacked {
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
        let unpacked = (!self.path.is_dir()).then(|| self.unpack(scratch, settings, job));
        let unpacked = unpacked.transpose()?;
        let directory = unpacked.as_ref().map_or(&self.path, |it| &it.directory);
        let folder = Folder(File::open(directory).cannot("open", directory)?.into());
        let found = match (self.find(&folder, reference)?, unpacked) {
            (Some(found), _) => found,
            (None, Some(unpacked)) => adopt(unpacked, layout, scratch, job)?,
            (None, None) => {
                return Err(BadImage::NotALayout.into());
            }
        };
        found.install(&folder, Some(reference), (layout, scratch), settings, job)
    }

    /// Takes every image of an archive, and gives their ids and names.
    pub(super) fn load(
        &self,
        layout: &Layout,
        settings: &Settings,
        job: &Job,
    ) -> Result<Vec<(Digest, Option<Reference>)>> {
        let addition = layout.begin(job)?;
        let scratch = &addition.scratch;
        let directory = self.unpack(scratch, settings, job)?.directory;
        let folder = Folder(File::open(&directory).cannot("open", &directory)?.into());
        let mut loaded = Vec::new();
        for (names, found) in folder.images()? {
            let mut names =
                Vec::from_iter(names.iter().filter_map(|name| name.parse().ok().map(Some)));
            if names.is_empty() {
                names.push(None);
            }
            let in_archive = Digest::of(&found.configuration);
            let known = match layout.exact_record(in_archive) {
                Some(_) => Some(in_archive),
                None => saved_as(in_archive, layout)?,
            };
            for name in names {
                match known {
                    Some(id) => layout.keep(scratch, name.as_ref(), id, id)?,
                    None => {
                        found.install(&folder, name.as_ref(), (layout, scratch), settings, job)?
                    }
                }
                loaded.push((known.unwrap_or(in_archive), name));
            }
        }
        Ok(loaded)
    }

    fn unpack(&self, scratch: &Scratch, settings: &Settings, job: &Job) -> Result<NewLayer> {
        let meter = job.meter(printable(&self.path.to_string_lossy()));
        let (input, size): (Box<dyn Read + Send>, _) = if self.path == Path::new("-") {
            (Box::new(io::stdin()), None)
        } else {
            let file = File::open(&self.path).cannot("open", &self.path)?;
            let size = file.metadata().ok().map(|metadata| metadata.len());
            (Box::new(file), size.filter(|size| *size > 0))
        };
        meter.begin(Action::Unpacking, size);
        let mut budget = Budget::new(settings.size_bound());
        let unpacked =
            NewLayer::unpack(meter.reader(input), false, &[], &mut budget, scratch, job)?;
        meter.begin(Action::Done, None);
        Ok(unpacked)
    }

    /// Docker's own list comes first: the index beside it can name platforms that were not saved.
    fn find(&self, folder: &Folder, reference: &Reference) -> Result<Option<Unpacked>> {
        if let Some(list) = folder.saved() {
            let names = |saved: &Saved| saved.repo_tags.clone().unwrap_or_default();
            let saved = self.choose(list, names, reference)?.swap_remove(0);
            return saved.open(folder).map(Some);
        }
        match folder.open(Path::new("oci-layout")) {
            Ok(_) => self.find_in_layout(folder, reference).map(Some),
            Err(_) => Ok(None),
        }
    }

    fn find_in_layout(&self, folder: &Folder, reference: &Reference) -> Result<Unpacked> {
        let chosen = self.choose(
            folder.index()?.manifests.unwrap_or_default(),
            names_of,
            reference,
        )?;
        folder.resolve(chosen)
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
            return Err(BadImage::SeveralImages(all).into());
        }
        Ok(entries)
    }
}

impl Unpacked {
    fn install(
        &self,
        folder: &Folder,
        name: Option<&Reference>,
        (layout, scratch): (&Layout, &Scratch),
        settings: &Settings,
        job: &Job,
    ) -> Result<()> {
        let installer =
            Installer::new(&self.configuration, self.layers.len(), layout, scratch, job)?;
        installer.install(name, self.digest, settings, |index| {
            folder.open(&self.layers[index])
        })
    }
}

/// The image of the store that has the id `saved` in an archive.
fn saved_as(saved: Digest, layout: &Layout) -> Result<Option<Digest>> {
    for id in layout.ids()? {
        let record = read::<Record>(&layout.record(id))?;
        if record.is_some_and(|(record, _)| record.saved_as == Some(saved)) {
            return Ok(Some(id));
        }
    }
    Ok(None)
}

fn names_of(entry: &manifest::Choice) -> Vec<String> {
    let annotations = entry.annotations.iter();
    annotations
        .flat_map(|all| NAME_ANNOTATIONS.iter().filter_map(|key| all.get(*key)))
        .cloned()
        .collect()
}

/// Makes an image of an unpacked root.
fn adopt(root: NewLayer, layout: &Layout, scratch: &Scratch, job: &Job) -> Result<Unpacked> {
    if entries(&root.directory)?.is_empty() {
        return Err(BadImage::NoFiles.into());
    }
    let diff_id = root.diff_id;
    layout.add_layer(root, None, scratch, job)?;
    Ok(Unpacked {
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

impl Saved {
    fn open(self, folder: &Folder) -> Result<Unpacked> {
        let configuration = folder.read(&self.config)?;
        let stem = self.config.file_stem().and_then(|stem| stem.to_str());
        if let Some(stated) = stem.and_then(|stem| stem.parse().ok()) {
            verify(stated, Digest::of(&configuration))?;
        }
        Ok(Unpacked {
            digest: None,
            configuration,
            layers: self.layers,
        })
    }
}

fn blob(digest: Digest) -> PathBuf {
    Path::new("blobs/sha256").join(digest.hex())
}

/// A directory whose links and documents cannot point outside it.
struct Folder(OwnedFd);

impl Folder {
    fn saved(&self) -> Option<Vec<Saved>> {
        serde_json::from_slice(&self.read(Path::new("manifest.json")).ok()?).ok()
    }

    fn index(&self) -> Result<Document> {
        manifest::parse("index", &self.read(Path::new("index.json"))?)
    }

    /// `entries` are those of one image in the index.
    fn resolve(&self, entries: Vec<manifest::Choice>) -> Result<Unpacked> {
        let digest = (entries.len() == 1)
            .then(|| entries[0].digest())
            .transpose()?;
        let manifest = Document::index(entries).resolve(|digest| self.read_blob(digest))?;
        Ok(Unpacked {
            digest,
            configuration: self.read_blob(manifest.config.digest)?,
            layers: manifest.layers.iter().map(|l| blob(l.digest)).collect(),
        })
    }

    /// Each with its names. A bare tag in an OCI layout is none.
    fn images(&self) -> Result<Vec<(Vec<String>, Unpacked)>> {
        if let Some(list) = self.saved() {
            return list
                .into_iter()
                .map(|saved| {
                    Ok((
                        saved.repo_tags.clone().unwrap_or_default(),
                        saved.open(self)?,
                    ))
                })
                .collect();
        }
        if self.open(Path::new("oci-layout")).is_err() {
            return Err(BadImage::NoImage.into());
        }
        let mut by_names = std::collections::BTreeMap::<_, Vec<_>>::new();
        for entry in self.index()?.manifests.unwrap_or_default() {
            by_names.entry(names_of(&entry)).or_default().push(entry);
        }
        let whole = |names: Vec<String>| {
            Vec::from_iter(names.into_iter().rfind(|name| name.contains([':', '/'])))
        };
        by_names
            .into_iter()
            .map(|(names, entries)| Ok((whole(names), self.resolve(entries)?)))
            .collect()
    }

    fn open(&self, path: &Path) -> Result<File> {
        let opened = open_in_root(&self.0, path, OFlags::RDONLY | OFlags::NONBLOCK);
        let file = File::from(opened.cannot("open its", path)?);
        match file.metadata().cannot("open its", path)?.is_file() {
            true => Ok(file),
            false => Err(BadImage::NotAFile(path.into()).into()),
        }
    }

    fn read(&self, path: &Path) -> Result<Vec<u8>> {
        let mut json = Vec::new();
        let mut file = self.open(path)?.take(MAX_DOCUMENT.0 + 1);
        match file.read_to_end(&mut json).cannot("read its", path)? as u64 > MAX_DOCUMENT.0 {
            true => Err(BadImage::LargeDocument(path.into()).into()),
            false => Ok(json),
        }
    }

    fn read_blob(&self, digest: Digest) -> Result<Vec<u8>> {
        let json = self.read(&blob(digest))?;
        verify(digest, Digest::of(&json))?;
        Ok(json)
    }
}
