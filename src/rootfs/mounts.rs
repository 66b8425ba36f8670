//! The volumes and tmpfs that a spec asks for.

use std::{fs, path::PathBuf};

use super::{Request, failure, refusal};
use crate::spec::{
    self, Failure, MountFrom, Submounts, Tmpfs,
    blueprint::{Attributes, Blueprint, Mount, Propagation, PropagationKind, Source},
};

pub const READ_ONLY: u64 = libc::MOUNT_ATTR_RDONLY;
pub const NOSUID: u64 = libc::MOUNT_ATTR_NOSUID;
pub const NODEV: u64 = libc::MOUNT_ATTR_NODEV;
pub const NOEXEC: u64 = libc::MOUNT_ATTR_NOEXEC;

pub const NOATIME: u64 = libc::MOUNT_ATTR_NOATIME;
pub const IDMAP: u64 = libc::MOUNT_ATTR_IDMAP;

pub fn mount(source: Source, target: PathBuf, own: u64, recursive: u64) -> Mount {
    let [attributes, recursive_attributes] =
        [own, recursive].map(|set| Attributes { set, clear: 0 });
    Mount {
        target,
        source,
        attributes,
        recursive_attributes,
        propagation: None,
    }
}

/// With all that is mounted below it, to which `attributes` apply too.
pub fn bind(path: PathBuf, target: impl Into<PathBuf>, attributes: u64) -> Mount {
    let recursive = true;
    mount(
        Source::Bind { path, recursive },
        target.into(),
        0,
        attributes,
    )
}

pub fn filesystem(
    kind: &str,
    target: impl Into<PathBuf>,
    attributes: u64,
    options: &[&str],
) -> Mount {
    let source = Source::Filesystem {
        kind: kind.into(),
        device: kind.into(),
        options: options.iter().map(|&option| option.into()).collect(),
    };
    mount(source, target.into(), attributes, 0)
}

/// Adds them after the blueprint's own, outermost first.
/// `idmap` is [`IDMAP`] or 0, for the volumes.
pub fn add(blueprint: &mut Blueprint, request: &Request, idmap: u64) -> Result<(), Failure> {
    let spec = &request.spec;
    let volumes = spec
        .mounts
        .iter()
        .map(|asked| volume(asked, request, idmap));
    let asked = volumes.chain(spec.tmpfs.iter().map(|asked| Ok(tmpfs(asked))));
    let mut asked = asked.collect::<Result<Vec<_>, _>>()?;
    asked.sort_by_key(|mount| mount.target.components().count());
    // Otherwise the copies of the host's mounts would not be their peers.
    if let Some(shared) = asked
        .iter()
        .filter_map(|mount| mount.propagation)
        .find(|propagation| propagation.kind == PropagationKind::Shared)
    {
        blueprint.root_propagation = Some(Propagation {
            recursive: false,
            ..shared
        });
    }
    blueprint.mounts.extend(asked);
    Ok(())
}

fn volume(asked: &spec::Mount, request: &Request, idmap: u64) -> Result<Mount, Failure> {
    let spec::Mount { source, target, .. } = asked;
    let attributes = idmap | if asked.read_only { READ_ONLY } else { 0 };
    if let Some((name, path)) = asked.volume() {
        let folder = &request.volumes[&name];
        let base = folder.path.clone();
        let attributes = attributes | if folder.is_read_only { READ_ONLY } else { 0 };
        if path.as_os_str().is_empty() {
            return Ok(bind(base, target, attributes));
        }
        return Ok(mount(
            Source::Beneath {
                base,
                path: path.into(),
            },
            target.clone(),
            0,
            attributes,
        ));
    }
    if asked.from == MountFrom::Host {
        fs::metadata(source)
            .map_err(|error| failure(format!("cannot mount {source:?} on {target:?}"), error))?;
        let source = Source::Bind {
            path: source.clone(),
            recursive: asked.submounts != Submounts::Excluded,
        };
        let (own, recursive) = match asked.submounts {
            Submounts::Writable => (attributes & READ_ONLY, idmap),
            _ => (0, attributes),
        };
        return Ok(Mount {
            propagation: asked.propagation.map(Into::into),
            ..mount(source, target.clone(), own, recursive)
        });
    }
    let sandbox = request
        .parent
        .as_ref()
        .and_then(|parent| parent.sandbox.clone());
    let base = sandbox.ok_or_else(|| {
        refusal(format!(
            "cannot mount {source:?} from the parent: give a parent that has a sandbox"
        ))
    })?;
    let source = Source::Beneath {
        base,
        path: source.clone(),
    };
    Ok(mount(
        source,
        target.clone(),
        0,
        attributes | NOSUID | NODEV,
    ))
}

/// Makes the missing sources on the host that the spec wants made.
pub fn create_sources(spec: &spec::Spec) -> Result<(), Failure> {
    for spec::Mount { source, create, .. } in &spec.mounts {
        if *create && !source.exists() {
            fs::create_dir_all(source)
                .map_err(|error| failure(format!("cannot create {source:?}"), error))?;
        }
    }
    Ok(())
}

fn tmpfs(asked: &Tmpfs) -> Mount {
    /// The words that set and that clear each attribute.
    const FLAGS: [(&str, &str, u64); 5] = [
        ("ro", "rw", READ_ONLY),
        ("nosuid", "suid", NOSUID),
        ("nodev", "dev", NODEV),
        ("noexec", "exec", NOEXEC),
        ("noatime", "relatime", NOATIME),
    ];
    let mut attributes = NOSUID | NODEV | NOEXEC;
    let mut options = Vec::new();
    for word in asked
        .options
        .iter()
        .flat_map(|words| words.split(','))
        .map(str::trim)
    {
        match FLAGS
            .iter()
            .find(|(set, clear, _)| [*set, *clear].contains(&word))
        {
            Some((set, _, bit)) if *set == word => attributes |= bit,
            Some((_, _, bit)) => attributes &= !bit,
            None if ["", "defaults"].contains(&word) => {}
            None => options.push(word),
        }
    }
    filesystem("tmpfs", &asked.target, attributes, &options)
}
