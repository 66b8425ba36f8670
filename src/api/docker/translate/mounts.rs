//! Binds, volumes and tmpfs, in each of the ways that Docker has to ask for them.

use std::{
    collections::BTreeMap,
    path::{Component, Path, PathBuf},
};

use super::Draft;
use crate::{
    api::docker::{
        Error, Result,
        http::{Fields, Object},
        volumes::valid_name,
    },
    service::workload::NewVolume,
    spec::{Mount, MountFrom, Name, Propagation, Spec, Submounts, Tmpfs},
    volume::Backing,
};

/// A mount whose volume or folder may have yet to be made.
#[derive(Debug, Default)]
pub struct Wanted {
    pub mount: Mount,
    /// The options as they were written.
    pub mode: String,
    pub volume: Option<NewVolume>,
    /// It is only there unless another mount has its target.
    pub yields: bool,
}

fn target(text: &str) -> Result<PathBuf> {
    match Path::new(text) {
        path if path.is_absolute() && path.parent().is_some() => Ok(path.components().collect()),
        _ => Err(Error::invalid(format_args!(
            "invalid mount path: '{text}' mount path must be absolute, and not '/'"
        ))),
    }
}

fn volume(name: Option<&str>, target: PathBuf) -> Result<Wanted> {
    let volume = NewVolume {
        name: name.map_or_else(|| Ok(Name::generate_long()), valid_name)?,
        labels: BTreeMap::new(),
        backing: None,
        fill_from: Some(target.clone()),
        is_anonymous: name.is_none(),
    };
    Ok(Wanted {
        mount: Mount {
            source: volume.name.as_str().into(),
            target,
            from: MountFrom::Volume,
            // It is filled when the container is created, and not at each start.
            no_copy: true,
            ..Mount::default()
        },
        volume: Some(volume),
        ..Wanted::default()
    })
}

fn bind(source: &str, target: PathBuf, create: bool) -> Wanted {
    Wanted {
        mount: Mount {
            source: source.into(),
            target,
            create,
            ..Mount::default()
        },
        ..Wanted::default()
    }
}

pub fn hosts_shared_memory() -> Wanted {
    Wanted {
        yields: true,
        ..bind("/dev/shm", "/dev/shm".into(), false)
    }
}

/// `[SOURCE:]TARGET[:OPTIONS]`
fn short_form(text: &str) -> Result<Wanted> {
    let (source, place, mode) = match *Vec::from_iter(text.split(':')) {
        [place] => ("", place, ""),
        [source, place] => (source, place, ""),
        [source, place, mode] => (source, place, mode),
        _ => {
            return Err(Error::invalid(format_args!(
                "invalid volume specification: '{text}'"
            )));
        }
    };
    let mut wanted = match source {
        "" => volume(None, target(place)?)?,
        path if path.starts_with('/') => bind(path, target(place)?, true),
        name => volume(Some(name), target(place)?)?,
    };
    for option in mode.split(',') {
        match (option, &mut wanted.volume) {
            ("ro", _) => wanted.mount.read_only = true,
            (_, None) if Propagation::named(option).is_some() => {
                wanted.mount.propagation = Propagation::named(option)
            }
            ("nocopy", Some(volume)) => volume.fill_from = None,
            // As in Docker without SELinux, and on Linux.
            ("" | "rw" | "z" | "Z" | "private" | "rprivate", _) => {}
            ("cached" | "delegated" | "consistent", _) => {}
            _ => {
                return Err(Error::unsupported(format_args!(
                    "the option {option:?} in HostConfig.Binds"
                )));
            }
        }
    }
    wanted.mode = mode.into();
    Ok(wanted)
}

/// `None` for a tmpfs, which goes into `spec`.
fn long_form(mut mount: Fields, spec: &mut Spec) -> Result<Option<Wanted>> {
    let place = target(&mount.take::<String>("Target")?)?;
    let source = mount.given::<String>("Source")?;
    let read_only = mount.take("ReadOnly")?;
    let mut wanted = match &*mount.take::<String>("Type")? {
        "bind" => {
            let mut options = mount.nested("BindOptions")?;
            let mut wanted = bind(
                &source.unwrap_or_default(),
                place,
                options.take("CreateMountpoint")?,
            );
            wanted.mount.propagation = match &*options.take::<String>("Propagation")? {
                "" | "private" | "rprivate" => None,
                other => Some(
                    Propagation::named(other)
                        .ok_or_else(|| options.refuse("Propagation", other))?,
                ),
            };
            if options.take("NonRecursive")? {
                wanted.mount.submounts = Submounts::Excluded;
            } else if options.take("ReadOnlyNonRecursive")? {
                wanted.mount.submounts = Submounts::Writable;
            }
            Some(wanted)
        }
        "volume" => {
            let mut options = mount.nested("VolumeOptions")?;
            let mut wanted = volume(source.as_deref(), place)?;
            let mut driver = options.nested("DriverConfig")?;
            driver.allow("Name", &["local"])?;
            let subpath = options.given::<PathBuf>("Subpath")?;
            let mut parts = subpath.iter().flat_map(|path| path.components());
            if !parts.all(|part| matches!(part, Component::Normal(_))) {
                return Err(Error::invalid(
                    "subpath must be a relative path within the volume",
                ));
            }
            if let Some(volume) = &mut wanted.volume {
                volume.labels = options.take("Labels")?;
                volume.backing = Backing::of(driver.take("Options")?)?;
                if options.take("NoCopy")? || subpath.is_some() {
                    volume.fill_from = None;
                }
            }
            wanted.mount.source.extend(subpath);
            Some(wanted)
        }
        "tmpfs" => {
            let mut options = mount.nested("TmpfsOptions")?;
            let mut words = Vec::from_iter(
                options
                    .take::<Vec<Vec<String>>>("Options")?
                    .iter()
                    .map(|parts| parts.join("=")),
            );
            words.extend(
                options
                    .given::<u64>("SizeBytes")?
                    .map(|size| format!("size={size}")),
            );
            words.extend(
                options
                    .given::<u32>("Mode")?
                    .map(|mode| format!("mode={mode:o}")),
            );
            words.extend(bool::then(read_only, || "ro".into()));
            spec.tmpfs.push(Tmpfs {
                target: place,
                options: words,
            });
            None
        }
        other => return Err(mount.refuse("Type", other)),
    };
    if let Some(wanted) = &mut wanted {
        wanted.mount.read_only = read_only;
    }
    Ok(wanted)
}

pub fn read(draft: &mut Draft, config: &mut Fields, host: &mut Fields) -> Result<()> {
    let (spec, mounts) = (&mut draft.definition.spec, &mut draft.mounts);
    for text in host.take::<Vec<String>>("Binds")? {
        mounts.push(short_form(&text)?);
    }
    for mount in host.list("Mounts")? {
        mounts.extend(long_form(mount, spec)?);
    }
    for (place, options) in host.take::<BTreeMap<String, String>>("Tmpfs")? {
        spec.tmpfs.push(Tmpfs {
            target: target(&place)?,
            options: options.split_terminator(',').map(Into::into).collect(),
        });
    }
    for text in host.take::<Vec<String>>("VolumesFrom")? {
        draft
            .volumes_from
            .push(match text.split_once(':').unwrap_or((&text, "rw")) {
                (name, mode @ ("ro" | "rw")) => (name.into(), mode == "ro"),
                _ => return Err(host.refuse("VolumesFrom", &text)),
            });
    }
    for place in config.take::<Object>("Volumes")?.keys() {
        let place = target(&Path::new("/").join(place).to_string_lossy())?;
        mounts.push(Wanted {
            yields: true,
            ..volume(None, place)?
        });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_short_form_gives_an_absolute_target_or_an_error() {
        let (mut random, words) = (
            fastrand::Rng::with_seed(1),
            ["/a", "b", ":", ":", "ro", ",", "/", "é", ""],
        );
        for _ in 0..3000 {
            let text: String = (0..random.usize(..7))
                .map(|_| words[random.usize(..words.len())])
                .collect();
            if let Ok(Wanted { mount, volume, .. }) = short_form(&text) {
                assert!(
                    mount.target.is_absolute() && (volume.is_some() != mount.source.is_absolute()),
                    "{text}"
                );
            }
        }
        assert!(short_form("data:/a:ro,z").unwrap().mount.read_only);
        let shared = short_form("/a:/b:rshared").unwrap().mount;
        assert_eq!(shared.propagation, Some(Propagation::Rshared));
        let refusal = short_form("/a:/b:sometimes").unwrap_err();
        assert!(refusal.message.contains("sometimes"));
    }
}
