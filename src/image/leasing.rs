//! Takes a lease on a stored image, for two system calls if the image was leased before.

use std::{
    collections::HashMap,
    fs,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{
    Description, Image, ImageError, Name,
    error::Result,
    holds,
    layout::{self, Layout, Record, Stamp},
    lookup::{self, Meaning},
    usage,
};
use crate::{
    files::{error::Context, job::locked},
    lease::{Lease, Leases, Subject},
    spec::{Digest, Id},
};

/// How long to wait before asking again for an image that a prune is deciding about.
pub const PRUNE_PAUSE: Duration = Duration::from_millis(10);
const MAX_REMEMBERED: usize = 256;
/// A name can be removed or moved between being read and being checked.
const ATTEMPTS: usize = 8;

/// What has been read of an image. It is true for as long as the file `found_by` stays the same.
pub struct Known {
    pub image: Arc<Image>,
    pub description: Arc<Description>,
    /// The file of its name, or its record if it was asked for by id.
    found_by: PathBuf,
    stamp: Stamp,
}

enum Reading {
    Known(Arc<Known>),
    Changed,
    BeingPruned,
}

/// The images that were leased last, by the text that asked for them.
#[derive(Default)]
pub struct Remembered(Mutex<HashMap<String, Arc<Known>>>);

impl Remembered {
    /// `None` while a prune decides about the image.
    pub fn try_lease(
        &self,
        layout: &Layout,
        image: &str,
        holder: &Id,
        leases: &Leases,
    ) -> Result<Option<Arc<Known>>> {
        for _ in 0..ATTEMPTS {
            let known = match self.read(layout, image)? {
                Reading::Known(known) => known,
                Reading::Changed => continue,
                Reading::BeingPruned => return Ok(None),
            };
            let lease = Lease {
                subject: Subject::Image(known.image.id),
                holder: holder.clone(),
            };
            let was_held = leases.held_by(holder).contains(&lease.subject);
            leases.take(lease.clone()).cannot("lease", image)?;
            if fs::metadata(&known.found_by).is_ok_and(|now| known.stamp == now.into()) {
                return Ok(Some(known));
            }
            if !was_held {
                leases.release(&lease).cannot("release", image)?;
            }
            locked(&self.0).remove(image);
        }
        Err(ImageError::Vanishing(image.into()))
    }

    fn read(&self, layout: &Layout, image: &str) -> Result<Reading> {
        if let Some(known) = locked(&self.0).get(image) {
            return Ok(Reading::Known(known.clone()));
        }
        let meaning = lookup::meaning(layout, image)?;
        let reading = match &meaning {
            Meaning::Name(reference) => by_name(layout, layout.name(reference))?,
            Meaning::Id(id) | Meaning::Match(id) => by_id(layout, *id)?,
        };
        if let (Reading::Known(known), Meaning::Name(_) | Meaning::Id(_)) = (&reading, meaning) {
            let mut remembered = locked(&self.0);
            if remembered.len() == MAX_REMEMBERED {
                remembered.clear();
            }
            remembered.insert(image.to_owned(), known.clone());
        }
        Ok(reading)
    }
}

fn by_name(layout: &Layout, path: PathBuf) -> Result<Reading> {
    let Some((Name { id, .. }, stamp)) = layout::read(&path)? else {
        return Ok(Reading::Changed);
    };
    match layout::read(&layout.record(id))? {
        Some((record, _)) => known(layout, id, record, path, stamp),
        None => Ok(Reading::Changed),
    }
}

fn by_id(layout: &Layout, id: Digest) -> Result<Reading> {
    let path = layout.record(id);
    let unknown = || ImageError::UnknownId(id.hex());
    let (record, stamp) = layout::read(&path)?.ok_or_else(unknown)?;
    if !stamp.is_condemned {
        return known(layout, id, record, path, stamp);
    }
    let Some(_no_prune) = layout.try_share()? else {
        return Ok(Reading::BeingPruned);
    };
    // Whoever condemned the record has ended, or has left the rest to a later prune.
    if !usage::is_kept(layout, id)? {
        return Err(unknown());
    }
    layout.set_condemned(id, false)?;
    Ok(Reading::Changed)
}

fn known(
    layout: &Layout,
    id: Digest,
    record: Record,
    found_by: PathBuf,
    stamp: Stamp,
) -> Result<Reading> {
    holds::show_to_old_engines(layout, id)?;
    let description = Arc::new(Description::of(layout, id, &record));
    let image = Arc::new(Image::new(id, description.lower.clone(), record.defaults));
    Ok(Reading::Known(Arc::new(Known {
        image,
        description,
        found_by,
        stamp,
    })))
}
