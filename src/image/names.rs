//! The names of images, and the mark that keeps an untagged image in their place.

use std::{
    fs::{self, File},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

use super::{
    Reference, holds,
    layout::{Layout, Scratch, entries, read, remove_file, sync_directory},
};
use crate::{
    files::error::{Context, Result},
    spec::{Digest, Timestamp},
};

/// An image that is still being made has this name, followed by that of its maker's scratch folder.
const DRAFT: &str = "localhost/sortie-draft:";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Name {
    pub name: String,
    pub id: Digest,
    /// Of the manifest or index; for an archive without one, the id.
    pub digest: Digest,
    pub added: Timestamp,
}

impl Name {
    /// Whether a user gave the name. Sortie's own names are never shown.
    pub(super) fn is_public(&self) -> bool {
        !self.is_draft() && !self.name.starts_with(holds::HELD)
    }

    pub(super) fn is_draft(&self) -> bool {
        self.name.starts_with(DRAFT)
    }

    fn key(&self) -> String {
        Digest::of(&self.name).hex()
    }
}

impl Scratch {
    /// A name that lasts no longer than this folder.
    pub fn draft_name(&self) -> Reference {
        let folder = self.path.file_name().unwrap_or_default().to_string_lossy();
        let name = format!("{DRAFT}{folder}").parse();
        name.expect("hexadecimal digits are a tag")
    }
}

impl Layout {
    /// Reads every name.
    pub fn all_names(&self) -> Result<Vec<Name>> {
        let mut names = Vec::new();
        for path in entries(&self.names)? {
            names.extend(read(&path)?.map(|(name, _)| name));
        }
        Ok(names)
    }

    /// Reads only the names of this image. It misses those of an earlier release until
    /// [`Self::index_names`] has run, so it never decides that files may be deleted.
    pub fn names_of(&self, id: Digest) -> Result<Vec<Name>> {
        let mut names = Vec::<Name>::new();
        for entry in entries(&self.by_id.join(id.hex()))? {
            let path = self.names.join(entry.file_name().unwrap_or_default());
            names.extend(read(&path)?.map(|(name, _)| name));
        }
        names.retain(|name| name.id == id);
        names.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(names)
    }

    pub fn is_name_of(&self, reference: &Reference, id: Digest) -> bool {
        matches!(read::<Name>(&self.name(reference)), Ok(Some((name, _))) if name.id == id)
    }

    fn has_public_name(&self, id: Digest) -> Result<bool> {
        Ok(self.names_of(id)?.iter().any(Name::is_public))
    }

    fn index_entry(&self, name: &Name) -> PathBuf {
        self.by_id.join(name.id.hex()).join(name.key())
    }

    fn index(&self, name: &Name) -> Result<()> {
        let entry = self.index_entry(name);
        if !entry.exists() {
            let folder = self.by_id.join(name.id.hex());
            fs::create_dir_all(&folder).cannot("create", &folder)?;
            File::create(&entry).cannot("create", &entry)?;
        }
        Ok(())
    }

    /// Makes [`Self::names_of`] find the names that an earlier release or a killed process gave.
    /// Removals have to work on a full disk, so an entry that cannot be made is left out.
    pub fn index_names(&self) -> Result<()> {
        for name in self.all_names()? {
            let _ = self.index(&name);
        }
        Ok(())
    }

    /// Makes the image `id` stay: under `reference`, which any other image loses, or else untagged.
    /// `digest` is that of its manifest.
    pub fn keep(
        &self,
        scratch: &Scratch,
        reference: Option<&Reference>,
        id: Digest,
        digest: Digest,
    ) -> Result<()> {
        let Some(reference) = reference else {
            return self.mark_if_nameless(id);
        };
        let path = self.name(reference);
        let before = read::<Name>(&path).ok().flatten().map(|(name, _)| name);
        let displaced = before.filter(|before| before.id != id);
        match &displaced {
            Some(displaced) if self.keeps_displaced => self.mark(displaced.id)?,
            Some(_) => self.want_prune(),
            None => {}
        }
        let name = Name {
            name: reference.to_string(),
            id,
            digest,
            added: Timestamp::now(),
        };
        scratch.publish(&path, &name)?;
        self.index(&name)?;
        if name.is_public() {
            self.unmark(id)?;
        }
        if let Some(displaced) = displaced {
            remove_file(&self.index_entry(&displaced))?;
            if self.has_public_name(displaced.id)? {
                self.unmark(displaced.id)?;
            }
        }
        Ok(())
    }

    /// Gives whether the name was still there.
    pub fn remove_name(&self, name: &Name) -> Result<bool> {
        // `keep` writes these two in the other order, so a name that wins a race has its entry.
        remove_file(&self.index_entry(name))?;
        let was_there = remove_file(&self.names.join(name.key()))?;
        sync_directory(&self.names).cannot("sync", &self.names)?;
        Ok(was_there)
    }

    /// Whether `name` is a draft whose maker has finished or died.
    pub fn is_abandoned(&self, name: &Name) -> bool {
        let folder = name.name.strip_prefix(DRAFT);
        folder.is_some_and(|folder| !self.tmp.join(folder).exists())
    }

    pub fn is_marked(&self, id: Digest) -> Result<bool> {
        let mark = self.untagged.join(id.hex());
        mark.try_exists().cannot("open", &mark)
    }

    pub fn mark(&self, id: Digest) -> Result<()> {
        self.create()?;
        let mark = self.untagged.join(id.hex());
        File::create(&mark).cannot("create", &mark)?;
        sync_directory(&self.untagged).cannot("sync", &self.untagged)?;
        holds::show_to_old_engines(self, id)
    }

    pub fn mark_if_nameless(&self, id: Digest) -> Result<()> {
        match self.has_public_name(id)? {
            true => Ok(()),
            false => self.mark(id),
        }
    }

    pub fn unmark(&self, id: Digest) -> Result<()> {
        remove_file(&self.untagged.join(id.hex())).map(drop)
    }
}
