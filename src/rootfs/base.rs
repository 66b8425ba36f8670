//! A base: a mount namespace with a root and its `/dev`, made before a container asks for it.
//!
//! A container gets a copy of that namespace, and so shares its file systems. Afterwards the base is
//! renewed for the next one: the job's additions are removed, or else the overlay is replaced.

use std::{
    fs::File,
    io,
    os::{
        fd::OwnedFd,
        unix::{fs::FileExt, net::UnixStream},
    },
    path::{Path, PathBuf},
    rc::Rc,
    sync::Arc,
};

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::{
    KeptLayer, Layout, RootPin,
    dev::DevFolder,
    failure, remove_tree,
    scratch::TMP,
    undo::{Lasting, Writable},
};
use crate::{
    spawn::{self, Options, Plan, PreparedBase},
    spec::{
        Failure,
        blueprint::{Root, UPPER},
    },
};

/// In the scratch folder: a kept layer, until it is whole.
const DRAFT_LAYER: &str = "layer";

pub struct Base {
    /// That of the launch which it was made after.
    template: Rc<Layout>,
    scratch: PathBuf,
    prepared: PreparedBase,
    dev: DevFolder,
    storage: Storage,
    /// The scratch folder's files, each with what it holds now.
    files: Vec<(File, String)>,
    pin: Option<Arc<RootPin>>,
}

/// Where the base's containers write, apart from `/dev`.
enum Storage {
    /// The root is read-only, and has no `/tmp` of sortie's making.
    None,
    Undoable(Writable),
    /// Its upper folder has become a kept layer, or has changes that cannot be undone.
    Spent,
}

/// What the child that mounts a base hands over.
struct Mounted {
    namespace: OwnedFd,
    dev: OwnedFd,
    root: OwnedFd,
    pin: Option<Arc<RootPin>>,
}

/// With `earlier`, only its root is mounted again.
async fn mount(
    template: &Layout,
    scratch: &Path,
    earlier: Option<&PreparedBase>,
) -> io::Result<Mounted> {
    let (ours, theirs) = UnixStream::pair()?;
    let options = Options {
        user_namespace: template.user_namespace.clone(),
        scratch: scratch.into(),
        expose: Some((Arc::new(theirs.into()), &[c"/dev", c"/"])),
        base: earlier.cloned(),
        ..Options::default()
    };
    let plan = Plan::base(&template.blueprint, &options).map_err(io::Error::other)?;
    drop(options);
    let child = spawn::spawn(plan).await.map_err(io::Error::other)?;
    child.wait().await?;
    let namespace = spawn::receive_descriptor(&ours)?;
    let dev = spawn::receive_descriptor(&ours)?;
    let root = spawn::receive_descriptor(&ours)?;
    Ok(Mounted {
        pin: RootPin::is_needed(&template.blueprint).then(|| RootPin::of(&root).into()),
        namespace,
        dev,
        root,
    })
}

impl Storage {
    fn of(template: &Layout, scratch: &Path, root: &OwnedFd) -> io::Result<Self> {
        let writable = match (&template.blueprint.base.root, &template.scratch) {
            (_, None) => return Ok(Self::None),
            (Root::Overlay(_), Some(contents)) => {
                Writable::overlay(root, &contents.top_folders(), scratch.join(UPPER))
            }
            _ => Writable::empty_folder(&scratch.join(TMP)),
        };
        writable.map(Self::Undoable)
    }
}

/// Those targets of the template's mounts that exist, and have no link in them.
fn plain_paths(template: &Layout, root: &OwnedFd) -> Arc<[PathBuf]> {
    let blueprint = &template.blueprint;
    // Others may change a directory of the host at any time.
    if matches!(blueprint.base.root, Root::Directory(_)) {
        return Arc::default();
    }
    let is_plain = |path: &PathBuf| {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        openat2(root, path, flags, Mode::empty(), resolve).is_ok()
    };
    let targets = blueprint.mounts.iter().map(|mount| mount.target.clone());
    targets
        .chain(["/dev/null".into()])
        .filter(is_plain)
        .collect()
}

impl Base {
    /// A namespace, `/dev`, three folders with their upper parts, three files and a pin. A working
    /// directory may take a few more.
    pub const DESCRIPTORS: u64 = 13;

    /// `scratch` has what the template needs in it.
    pub async fn build(template: Rc<Layout>, scratch: PathBuf) -> io::Result<Self> {
        let mounted = mount(&template, &scratch, None).await?;
        let open = |(name, content): &(PathBuf, String)| {
            let file = File::options().write(true).open(scratch.join(name))?;
            io::Result::Ok((file, content.clone()))
        };
        Ok(Self {
            files: template
                .files()
                .iter()
                .map(open)
                .collect::<Result<_, _>>()?,
            dev: DevFolder::watch(mounted.dev).await?,
            storage: Storage::of(&template, &scratch, &mounted.root)?,
            prepared: PreparedBase {
                plain_paths: plain_paths(&template, &mounted.root),
                namespace: mounted.namespace.into(),
            },
            template,
            scratch,
            pin: mounted.pin,
        })
    }

    pub fn fits(&self, layout: &Layout) -> bool {
        self.template.shares_base_with(layout)
    }

    pub fn prepared(&self) -> &PreparedBase {
        &self.prepared
    }

    /// For a container, which may outlive the base.
    pub fn pin(&self) -> Option<Arc<RootPin>> {
        self.pin.clone()
    }

    /// Gives the scratch folder's files the contents of a layout that [fits](Self::fits).
    pub fn fill(&mut self, layout: &Layout) -> Result<(), Failure> {
        for ((file, content), (name, wanted)) in self.files.iter_mut().zip(layout.files()) {
            if content != wanted {
                content.clear();
                let written = file.write_all_at(wanted.as_bytes(), 0);
                written.map_err(|error| failure(format!("cannot write {name:?}"), error))?;
                content.push_str(wanted);
            }
        }
        Ok(())
    }

    /// Keeps what its job has written as `layer`. It may be repeated.
    pub fn keep_layer(&mut self, layer: &KeptLayer, is_shifted: bool) -> Result<(), Failure> {
        // Linking a few files leaves the overlay fit for the next container.
        if let Storage::Undoable(writable) = &mut self.storage
            && let Ok(additions) = writable.additions()
            && additions.are_small()
        {
            let draft = self.scratch.join(DRAFT_LAYER);
            match writable.link_into(&additions, &draft) {
                Ok(false) => return Ok(()),
                Ok(true) if layer.take(&draft, is_shifted).is_ok_and(|is_new| is_new) => {
                    return Ok(());
                }
                _ => drop(remove_tree(&draft)),
            }
        }
        self.storage = Storage::Spent;
        layer.take_back(&self.scratch, is_shifted)
    }

    /// Whether its overlay is mounted on an upper folder that is no longer its own.
    pub fn is_spent(&self) -> bool {
        matches!(self.storage, Storage::Spent)
    }

    /// Undoes what its job has done, if that is quick, and says whether it is then as new.
    pub fn renew_quickly(&mut self) -> bool {
        let undone = match &mut self.storage {
            Storage::None => Ok(true),
            Storage::Spent => Ok(false),
            Storage::Undoable(writable) => writable.undo_quickly(),
        };
        if undone.is_err() {
            self.storage = Storage::Spent;
        }
        undone.unwrap_or(false) && self.dev.is_unchanged()
    }

    /// Makes it as new, whatever that takes. After an error it has to be discarded.
    pub async fn renew(&mut self) -> io::Result<()> {
        if !self.dev.is_unchanged() {
            return Err(io::Error::other(Lasting::Changed));
        }
        if let Storage::Undoable(mut writable) =
            std::mem::replace(&mut self.storage, Storage::Spent)
        {
            let undo = move || {
                let additions = writable.additions()?;
                writable.undo(&additions).map(|()| writable)
            };
            if let Ok(writable) = spawn::off_thread(undo).await? {
                self.storage = Storage::Undoable(writable);
                return Ok(());
            }
        }
        self.replace_overlay().await
    }

    async fn replace_overlay(&mut self) -> io::Result<()> {
        let (Root::Overlay(_), Some(contents)) = (
            &self.template.blueprint.base.root,
            self.template.scratch.clone(),
        ) else {
            return Err(io::Error::other(Lasting::Changed));
        };
        // Nothing reads through the old overlay any more.
        let scratch = self.scratch.clone();
        let is_pinned = self.pin.is_some();
        let emptied = spawn::off_thread(move || contents.empty_layer(&scratch, is_pinned));
        emptied.await?.map_err(io::Error::other)?;
        let mounted = mount(&self.template, &self.scratch, Some(&self.prepared)).await?;
        self.pin = mounted.pin;
        self.storage = Storage::of(&self.template, &self.scratch, &mounted.root)?;
        Ok(())
    }

    /// What holds its mounts. Dropping that unmounts them, which blocks.
    pub fn into_mounts(self) -> impl Send + 'static {
        (self.prepared, self.dev, self.storage, self.pin)
    }
}
