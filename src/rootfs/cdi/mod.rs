//! Devices by name, through the Container Device Interface. A vendor's file says which nodes, mounts,
//! variables and hooks a device needs.

mod file;

use std::path::{Path, PathBuf};

pub use self::file::FOLDERS;
use self::file::{DeviceNode, Edits, File};
use super::{Layout, devices, process, refusal};
use crate::spec::{
    CdiName, Failure,
    blueprint::Node,
    bundle::{Hook, mounts::of_options},
};

struct Loaded {
    path: PathBuf,
    /// The place of its folder in [`FOLDERS`].
    rank: usize,
    file: File,
}

/// All that the host has.
#[derive(Default)]
struct Catalog {
    files: Vec<Loaded>,
    /// Why other files could not be read. They only matter if a device is missing.
    problems: Vec<String>,
}

/// A device, as the index of its file and its index in that.
type Place = (usize, usize);

impl Catalog {
    fn read() -> Self {
        let mut catalog = Self::default();
        for (rank, folder) in FOLDERS.into_iter().enumerate() {
            for path in file::list(folder) {
                match File::read(&path) {
                    Ok(file) => catalog.files.push(Loaded { path, rank, file }),
                    Err(problem) => catalog.problems.push(problem.0),
                }
            }
        }
        catalog
    }

    /// The devices of one kind, with their names.
    fn devices(&self, kind: &str) -> impl Iterator<Item = (Place, &str)> {
        let files = self.files.iter().enumerate();
        let files = files.filter(move |(_, loaded)| loaded.file.kind == kind);
        files.flat_map(|(file, loaded)| {
            let devices = loaded.file.devices.iter().enumerate();
            devices.map(move |(index, device)| ((file, index), device.name.as_str()))
        })
    }

    fn find(&self, wanted: CdiName) -> Result<Vec<Place>, Failure> {
        let fits = |kind: &&String| {
            kind.split_once('/').is_some_and(|(vendor, class)| {
                class == wanted.class && [vendor, CdiName::ANY_VENDOR].contains(&wanted.vendor)
            })
        };
        let mut kinds = self.files.iter().map(|loaded| &loaded.file.kind);
        let kind = kinds.find(fits).ok_or_else(|| self.missing(wanted))?;
        let mut names = Vec::from_iter(self.devices(kind).map(|(_, name)| name));
        if wanted.name != CdiName::ALL || names.contains(&CdiName::ALL) {
            names = vec![wanted.name];
        }
        let one = |name| {
            self.find_one(kind, name)?
                .ok_or_else(|| self.missing(wanted))
        };
        names.into_iter().map(one).collect()
    }

    fn find_one(&self, kind: &str, name: &str) -> Result<Option<Place>, Failure> {
        let places = self.devices(kind).filter(|(_, other)| *other == name);
        match Vec::from_iter(places.map(|(place, _)| place))[..] {
            [.., (a, _), (b, _)] if self.files[a].rank == self.files[b].rank => {
                let [a, b] = [a, b].map(|file| &self.files[file].path);
                Err(refusal(format!(
                    "the CDI device {kind}={name} is in both {a:?} and {b:?}: remove one"
                )))
            }
            ref places => Ok(places.last().copied()),
        }
    }

    /// It begins as in Docker, since clients match on those words.
    fn missing(&self, wanted: CdiName) -> Failure {
        let start = match wanted.class {
            "gpu" => "could not select device driver with capabilities: [[gpu]]: ",
            _ => "",
        };
        let why = match &self.problems[..] {
            [] => format!("no file in {} has it", FOLDERS.join(" or ")),
            problems => format!("cannot read {}", problems.join("; ")),
        };
        refusal(format!("{start}unresolvable CDI devices {wanted} ({why})"))
    }
}

pub fn add(layout: &mut Layout, names: &[CdiName]) -> Result<(), Failure> {
    if names.is_empty() {
        return Ok(());
    }
    let catalog = Catalog::read();
    let mut added: Vec<Place> = Vec::new();
    for &name in names {
        for (file, index) in catalog.find(name)? {
            let Loaded {
                path, file: found, ..
            } = &catalog.files[file];
            let is_first_of_file = added.iter().all(|(other, _)| *other != file);
            let common = found.container_edits.iter().filter(|_| is_first_of_file);
            let own =
                (!added.contains(&(file, index))).then(|| &found.devices[index].container_edits);
            for edits in common.chain(own) {
                apply(layout, edits).map_err(|failure| Failure {
                    message: format!("the CDI device {name} of {path:?}: {}", failure.message),
                    ..failure
                })?;
            }
            added.push((file, index));
        }
    }
    Ok(())
}

fn apply(layout: &mut Layout, edits: &Edits) -> Result<(), Failure> {
    let owner = &mut layout.blueprint.process;
    for pair in edits.env.iter().flatten() {
        let unpaired = || refusal("an entry of `env` has no =");
        let (name, value) = pair.split_once('=').ok_or_else(unpaired)?;
        process::set(&mut owner.env, name, value);
    }
    for &gid in edits.additional_gids.iter().flatten() {
        if gid != 0 && !owner.groups.contains(&gid) {
            owner.groups.push(gid);
        }
    }
    let user = (owner.uid, owner.gid);
    for described in edits.device_nodes.iter().flatten() {
        let permissions = described.permissions.as_deref();
        let permissions = permissions.filter(|letters| !letters.is_empty());
        devices::grant(layout, node(described, user)?, permissions);
    }
    for described in edits.mounts.iter().flatten() {
        let kind = described.kind.as_deref().filter(|kind| !kind.is_empty());
        let options = described.options.as_deref().unwrap_or_default();
        let mount = of_options(
            &described.host_path,
            &described.container_path,
            kind,
            options,
        );
        let mount = mount.map_err(refusal)?;
        let mounts = &mut layout.blueprint.mounts;
        mounts.retain(|other| other.target != mount.target);
        mounts.push(mount);
    }
    for described in edits.hooks.iter().flatten() {
        require_absolute(&described.path)?;
        let name = &described.hook_name;
        let unknown = || refusal(format!("{name:.40?} is not the name of a hook"));
        layout.hooks.named(name).ok_or_else(unknown)?.push(Hook {
            path: described.path.clone(),
            args: described.args.clone().unwrap_or_default(),
            env: described.env.clone().unwrap_or_default(),
            timeout: described.timeout.filter(|seconds| *seconds > 0),
        });
    }
    Ok(())
}

fn require_absolute(path: &Path) -> Result<(), Failure> {
    match path.is_absolute() {
        true => Ok(()),
        false => Err(refusal(format!("{path:?} is not an absolute path"))),
    }
}

/// What the file leaves out is as on the host, but the node belongs to the container's user.
fn node(described: &DeviceNode, (uid, gid): (u32, u32)) -> Result<Node, Failure> {
    let path = &described.path;
    require_absolute(path)?;
    let host_path = described.host_path.as_ref().unwrap_or(path);
    let kind = match described.kind.as_deref() {
        None | Some("") => None,
        Some("b") => Some(libc::S_IFBLK),
        Some("c" | "u") => Some(libc::S_IFCHR),
        Some("p") => Some(libc::S_IFIFO),
        Some(other) => return Err(refusal(format!("{other:.40?} is not a type of node"))),
    };
    let mut node = match kind {
        Some(kind) if described.major.is_some() || kind == libc::S_IFIFO => Node {
            host_path: host_path.clone(),
            mode: kind | 0o666,
            major: described.major.unwrap_or(0),
            minor: described.minor.unwrap_or(0),
            ..Node::directory(path)
        },
        _ => devices::node_like(host_path, path)?,
    };
    if let Some(mode) = described.file_mode {
        node.mode = node.mode & libc::S_IFMT | mode & 0o777;
    }
    node.uid = described.uid.unwrap_or(uid);
    node.gid = described.gid.unwrap_or(gid);
    Ok(node)
}
