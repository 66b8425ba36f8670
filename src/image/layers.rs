//! How a layer comes into the store, becomes durable, and turns into an archive again.

use std::{
    fs::{self, File},
    io::{BufWriter, Read, Write},
    os::unix::fs::symlink,
    path::PathBuf,
    sync::LazyLock,
};

use rustix::fs::CWD;
use tempfile::NamedTempFile;

use super::layout::{Layer, Layout, Scratch, existing, read, remove_file, sync_directory};
use crate::files::{
    archive::{self, Budget, Ending, Outline, Outlined, Tree, open_directory},
    digest::{Digest, Hashing},
    error::{Context, Result, failure},
    http::verify,
    job::Job,
    lock::{self, Claim},
    reserve::Guarded,
};

const UNSYNCED: &str = "unsynced";
const PACKED: &str = "packed";

static BOOT: LazyLock<PathBuf> = LazyLock::new(|| {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("boot-{}", id.trim()).into()
});

/// Like OCI's chain id, but the lowest layer's is hashed too. In OCI's, a layer whose content is
/// the text `BELOW DIFF_ID` has the id of those two layers.
pub fn chain(below: Option<Digest>, diff_id: Digest) -> Digest {
    let below = below.map(String::from).unwrap_or_default();
    Digest::of(format!("{below} {diff_id}"))
}

/// A layer in a scratch folder.
pub struct NewLayer {
    pub directory: PathBuf,
    /// The digest of its archive, without compression.
    pub diff_id: Digest,
    pub size_bytes: u64,
    outline: NamedTempFile,
}

impl NewLayer {
    /// `is_checked` says that the caller knows the digest, so the archive need not mark its end.
    pub fn unpack(
        archive: impl Read + Send,
        is_checked: bool,
        lower: &[PathBuf],
        budget: &mut Budget,
        scratch: &Scratch,
        job: &Job,
    ) -> Result<Self> {
        let directory = scratch.directory()?;
        let outline = Outline::new(&scratch.path);
        let before = budget.spent_bytes;
        let diff_id = archive::read_ahead(archive, |content, ending| {
            let tree = Tree::layer(&directory, lower, budget, job)?.outlined(&outline);
            let ending = if is_checked { Ending::Checked } else { ending };
            archive::unpack_tar(&mut Outlined(content, &outline), ending, tree)
        })?;
        Ok(Self {
            directory,
            diff_id,
            size_bytes: budget.spent_bytes - before,
            outline: written(outline, scratch)?,
        })
    }

    /// For a `directory` that a [`Tree`] has filled.
    pub fn pack(directory: PathBuf, size_bytes: u64, scratch: &Scratch, job: &Job) -> Result<Self> {
        let outline = Outline::new(&scratch.path);
        Ok(Self {
            diff_id: outline.pack(&directory, job)?,
            outline: written(outline, scratch)?,
            directory,
            size_bytes,
        })
    }
}

fn written(outline: Outline, scratch: &Scratch) -> Result<NamedTempFile> {
    let file = NamedTempFile::new_in(&scratch.path).cannot("write in", &scratch.path)?;
    let written = outline.write_to(Guarded(file.as_file()));
    written.cannot("write in", &scratch.path).map(|()| file)
}

impl Layout {
    /// One of the files beside a layer's directory.
    pub fn beside(&self, chain_id: Digest, extension: &str) -> PathBuf {
        self.layer(chain_id).with_extension(extension)
    }

    pub fn has_outline(&self, chain_id: Digest, diff_id: Digest) -> bool {
        self.beside(chain_id, &diff_id.hex()).exists()
    }

    /// A layer that was not synced before the host went down counts as missing.
    pub fn find_layer(&self, chain_id: Digest) -> Result<Option<Layer>> {
        if fs::read_link(self.beside(chain_id, UNSYNCED)).is_ok_and(|boot| boot != *BOOT) {
            return Ok(None);
        }
        let path = self.layer(chain_id);
        match read::<Layer>(&path.with_extension("json"))? {
            Some((layer, _)) if layer.chain_id != chain_id => Err(failure(format!(
                "{path:?} holds another layer with the same key (remove the image that has it)"
            ))),
            found => Ok(found.map(|(layer, _)| layer).filter(|_| path.exists())),
        }
    }

    /// Moves a layer into the store, on top of `below`. No image may have it before [`Self::settle`].
    pub fn add_layer(
        &self,
        new: NewLayer,
        below: Option<Digest>,
        scratch: &Scratch,
        job: &Job,
    ) -> Result<Layer> {
        let layer = Layer {
            chain_id: chain(below, new.diff_id),
            size_bytes: new.size_bytes,
        };
        let path = self.layer(layer.chain_id);
        let claim = self.tmp.join(path.file_name().unwrap_or_default());
        let _alone = lock::wait(job, || Claim::try_take(&claim))?;
        if let Some(stored) = self.find_layer(layer.chain_id)? {
            return self
                .add_outline(stored.chain_id, new.diff_id, new.outline)
                .map(|()| stored);
        }
        let mark = self.beside(layer.chain_id, UNSYNCED);
        let add = || {
            // What is there was cut short. It goes before its mark does.
            existing(fs::rename(&path, scratch.path.join(layer.chain_id.hex())))?;
            existing(fs::remove_file(&mark))?;
            symlink(&*BOOT, &mark)?;
            new.outline
                .persist(self.beside(layer.chain_id, &new.diff_id.hex()))?;
            let mut file = NamedTempFile::new_in(&scratch.path)?;
            file.write_all(&serde_json::to_vec(&layer)?)?;
            file.persist(path.with_extension("json"))?;
            fs::rename(&new.directory, &path)
        };
        add().cannot("create", &path).map(|()| layer)
    }

    fn add_outline(&self, chain_id: Digest, diff_id: Digest, outline: NamedTempFile) -> Result<()> {
        let path = self.beside(chain_id, &diff_id.hex());
        if !path.exists() {
            outline.as_file().sync_all().cannot("write", &path)?;
            outline
                .persist(&path)
                .map_err(|failed| failed.error)
                .cannot("write", &path)?;
        }
        Ok(())
    }

    /// Makes these layers outlast a power cut. All of them take one sync.
    pub fn settle(&self, layers: &[Digest], scratch: &Scratch) -> Result<()> {
        let marks = layers.iter().map(|layer| self.beside(*layer, UNSYNCED));
        let marks = Vec::from_iter(marks.filter(|mark| mark.is_symlink()));
        if !marks.is_empty() {
            scratch.sync()?;
            marks
                .iter()
                .try_for_each(|mark| remove_file(mark).map(drop))?;
            sync_directory(&self.layers).cannot("sync", &self.layers)?;
        }
        Ok(())
    }

    /// The digest of an archive that a stored layer can give: `wanted`, if it has that outline.
    /// Otherwise it is packed anew, once.
    pub fn diff_id(
        &self,
        chain_id: Digest,
        wanted: Option<Digest>,
        scratch: &Scratch,
        job: &Job,
    ) -> Result<Digest> {
        let link = self.beside(chain_id, PACKED);
        let packed = || fs::read_link(&link).ok()?.to_str()?.parse().ok();
        let can_give = |diff_id: &Digest| self.has_outline(chain_id, *diff_id);
        if let Some(known) = wanted
            .filter(can_give)
            .or_else(|| packed().filter(can_give))
        {
            return Ok(known);
        }
        let new = NewLayer::pack(self.layer(chain_id), 0, scratch, job)?;
        self.add_outline(chain_id, new.diff_id, new.outline)?;
        // Without the link it is only packed again.
        let _ = symlink(new.diff_id.hex(), link);
        Ok(new.diff_id)
    }

    /// Writes the archive `diff_id` of a layer.
    pub fn write_archive(
        &self,
        chain_id: Digest,
        diff_id: Digest,
        output: impl Write,
    ) -> Result<()> {
        let (directory, outline) = (self.layer(chain_id), self.beside(chain_id, &diff_id.hex()));
        let root = open_directory(CWD, directory.as_os_str()).cannot("open", &directory)?;
        let outline = File::open(&outline).cannot("open", &outline)?;
        let mut output = BufWriter::with_capacity(128 << 10, Hashing::new(output));
        (Outline::fill(outline, &root, &mut output).and_then(|()| output.flush()))
            .cannot("pack", &directory)?;
        verify(diff_id, output.into_parts().0.digest())
            .map_err(|wrong| wrong.within(format!("the layer {directory:?}")))
    }
}
