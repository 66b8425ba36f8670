//! Makes ready what a `RUN` mounts, and takes the traces of that out of what it has written.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use crate::{
    build::{
        Answer, Question,
        copy::{Copying, split_at_missing},
        error::{Fault, Result},
        execute::PAUSE,
        plan::{Mount, MountKind, Sharing},
        process::Builder,
    },
    files::{
        archive::{Attributes, Tree},
        error::Context,
        layers::Layers,
    },
    image::CacheMount,
    spec::{self, Digest, Spec, Tmpfs},
};

/// What must last as long as the step.
#[derive(Default)]
pub struct Mounted {
    /// As `NAME=VALUE`. They are kept out of the spec, which the engine records.
    pub secret_variables: Vec<String>,
    caches: Vec<CacheMount>,
}

impl Mounted {
    /// Adds the mounts to `spec`. `binds` are the copies of its binds, and `folder` is the step's own.
    pub async fn prepare(
        builder: &Builder,
        mounts: &[Mount],
        binds: Vec<Copying>,
        folder: &Path,
        spec: &mut Spec,
    ) -> Result<Self> {
        let mut mounted = Self::default();
        let mut caches = mounted.take_caches(builder, mounts).await?.into_iter();
        let mut binds = binds.into_iter();
        for (index, mount) in mounts.iter().enumerate() {
            let own = folder.join(index.to_string());
            let target = PathBuf::from(mount.target.as_deref().unwrap_or_default());
            let source = match &mount.kind {
                MountKind::Bind(_) => match binds.next() {
                    Some(copying) => Some(copy_into(own, copying, builder).await?),
                    None => None,
                },
                MountKind::Cache { .. } => caches.next(),
                MountKind::Tmpfs { size } => {
                    let size = size.map(|size| format!("size={}", size.0));
                    let options = ["exec".into()].into_iter().chain(size).collect();
                    spec.tmpfs.push(Tmpfs { target, options });
                    continue;
                }
                MountKind::Script(text) => {
                    Some(write(own, text.as_bytes(), &Attributes::with_mode(0o755))?)
                }
                MountKind::Secret {
                    id,
                    variable,
                    is_required,
                    attributes,
                } => {
                    match builder
                        .caller
                        .ask(Question::Secret { id: id.clone() })
                        .await?
                    {
                        Answer::Secret(secret) => {
                            let pair =
                                |name| format!("{name}={}", String::from_utf8_lossy(&secret));
                            mounted.secret_variables.extend(variable.as_ref().map(pair));
                            mount
                                .target
                                .as_ref()
                                .map(|_| write(own, &secret, attributes))
                                .transpose()?
                        }
                        _ if *is_required => {
                            return Err(Fault::invalid(format!(
                                "secret {id}: not found (give --secret)"
                            )));
                        }
                        _ => None,
                    }
                }
            };
            spec.mounts.extend(source.map(|source| spec::Mount {
                source,
                target,
                read_only: mount.is_read_only,
                ..spec::Mount::default()
            }));
        }
        Ok(mounted)
    }

    /// Gives the folder of each cache mount. It takes all or none, so two steps never wait for each other.
    async fn take_caches(&mut self, builder: &Builder, mounts: &[Mount]) -> Result<Vec<PathBuf>> {
        'again: loop {
            let mut taken = Vec::<(&String, PathBuf)>::new();
            for mount in mounts {
                let MountKind::Cache {
                    id,
                    sharing,
                    attributes,
                } = &mount.kind
                else {
                    continue;
                };
                let mut path = taken
                    .iter()
                    .find(|(other, _)| *other == id)
                    .map(|(_, path)| path.clone());
                let mut copy = 0;
                while path.is_none() {
                    let key = Digest::of(format!(
                        "{id:?} {copy} {:?} {}",
                        attributes.owner, attributes.mode
                    ));
                    match builder.workshop.try_cache_mount(
                        key,
                        *sharing != Sharing::Shared,
                        attributes,
                    )? {
                        Some(cache) => {
                            path = Some(cache.path.clone());
                            self.caches.push(cache);
                        }
                        None if *sharing == Sharing::Private => copy += 1,
                        None => {
                            self.caches.clear();
                            tokio::time::sleep(PAUSE).await;
                            continue 'again;
                        }
                    }
                }
                taken.extend(path.map(|path| (id, path)));
            }
            return Ok(taken.into_iter().map(|(_, path)| path).collect());
        }
    }
}

async fn copy_into(folder: PathBuf, copying: Copying, builder: &Builder) -> Result<PathBuf> {
    builder
        .on_disk(move |workshop, job| {
            fs::create_dir(&folder).cannot("create", &folder)?;
            let mut budget = workshop.budget();
            let mut tree = Tree::plain(&folder, &mut budget, job)?;
            copying.write(&mut tree, job)?;
            tree.finish()?;
            Ok(folder.join(Mount::BOUND))
        })
        .await
}

fn write(path: PathBuf, content: &[u8], attributes: &Attributes) -> Result<PathBuf> {
    let mut file = File::create_new(&path).cannot("create", &path)?;
    file.write_all(content).cannot("write", &path)?;
    attributes
        .apply(&file, 0o400)
        .cannot("set the attributes of", &path)?;
    Ok(path)
}

/// Removes from `upper` what was made only to be mounted on. `targets` are the paths of the mounts.
pub fn remove_mount_points(
    upper: &Path,
    lower: &[PathBuf],
    mut targets: Vec<PathBuf>,
) -> Result<()> {
    targets.sort();
    for target in targets.iter().rev() {
        let (there, missing) = split_at_missing(&Layers(lower.into()), target)?;
        for made in missing
            .ancestors()
            .filter(|path| *path != "")
            .map(|path| there.join(path))
        {
            // This follows no link that the step has put on the way.
            let above = Layers(vec![upper.into()]).descend(made.parent().unwrap_or(&made));
            match above.find(made.file_name().unwrap_or_default()) {
                Some((path, found)) if found.is_dir() => drop(fs::remove_dir(path)),
                Some((path, found)) if found.is_file() && found.len() == 0 => {
                    drop(fs::remove_file(path))
                }
                _ => {}
            }
        }
    }
    Ok(())
}
