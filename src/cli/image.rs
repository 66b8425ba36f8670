//! `sortie image`: the store, without a server.

use std::{
    fs::File,
    io::{self, IsTerminal},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use clap::{Args, Subcommand};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::{Error, Global, Result, error::warn, outcome::OWN_FAILURE, print, users::Users};
use crate::{
    files::{
        self, Progress,
        error::{failure_of, printable},
    },
    image::{Change, Entry, Import, Listing, Match, Reference, Search, Settings, Store},
    spec::Timestamp,
};

/// How long an interrupted command may take to remove what it had begun.
const CLEANUP: Duration = Duration::from_secs(5);

#[derive(Subcommand)]
#[command(after_help = "Examples:\n  sortie image pull debian:12\n  sortie image ls")]
pub enum Image {
    /// Download images, or update them to what their tags mean now
    #[command(after_help = "Examples:\n  sortie image pull debian:12 ghcr.io/team/app:1.4")]
    Pull(Pull),
    /// Send images to the registries that their names have
    #[command(after_help = "Examples:\n  sortie image push registry.example/team/app:1.4")]
    Push(Transfer),
    /// Find repositories in Docker Hub, or in another registry that has a search
    #[command(after_help = "Examples:\n  sortie image search postgres")]
    Search {
        /// What to look for
        #[arg(value_name = "[REGISTRY/]WORDS")]
        term: String,
        /// The most repositories to list, up to 100
        #[arg(long, value_name = "COUNT", default_value_t = Search::DEFAULT_LIMIT.into())]
        limit: i64,
        #[command(flatten)]
        settings: Settings,
    },
    /// Show how an image was made, the newest change first
    #[command(after_help = "Examples:\n  sortie image history app:1.4")]
    History {
        /// A name, or an id from `image ls` or its start
        image: String,
    },
    /// Add an OCI layout, a `docker save` archive or a tarball of a root
    #[command(after_help = "Examples:\n  sortie image import app.tar.gz app:1.4")]
    Import {
        /// A tar archive, plain or with gzip, zstd, xz or bzip2; a directory; or - for stdin
        file: PathBuf,
        /// The name to run it by
        name: String,
        /// The tag or name of the image to take, if the file has several
        #[arg(long, value_name = "TAG")]
        select: Option<String>,
        #[command(flatten)]
        settings: Settings,
    },
    /// Write images as an OCI archive, which Docker, Podman and `image import` load
    #[command(after_help = "Examples:\n  sortie image save task:ready -o task.tar")]
    Save {
        #[arg(required = true, value_name = "IMAGE")]
        images: Vec<String>,
        /// The archive to write [default: stdout]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Give an image a further name
    #[command(after_help = "Examples:\n  sortie image tag python:3.13-slim py")]
    Tag {
        /// A name, or an id from `image ls` or its start
        image: String,
        /// The new name; an image that has it loses it
        name: String,
    },
    /// List the images
    #[command(after_help = "Examples:\n  sortie image ls --json")]
    Ls,
    /// Remove images; one that a container uses only loses its name
    #[command(after_help = "Examples:\n  sortie image rm debian:12")]
    Rm(Rm),
    /// Free the space of the build cache, and of images that have neither a name nor a container
    #[command(after_help = "Examples:\n  sortie image prune")]
    Prune,
}

#[derive(Args)]
pub struct Pull {
    /// Take every tag of each repository
    #[arg(short, long)]
    all_tags: bool,
    #[command(flatten)]
    transfer: Transfer,
}

#[derive(Args)]
pub struct Transfer {
    #[arg(required = true, value_name = "IMAGE")]
    images: Vec<String>,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Args)]
pub struct Rm {
    /// A name, or an id from `image ls` or its start, which stands for all its names
    #[arg(required = true, value_name = "IMAGE")]
    images: Vec<String>,
}

impl Image {
    pub fn run(self, global: &Global) -> Result<ExitCode> {
        let open = |settings| Ok::<_, Error>(Store::new(global.directory()?.path(), settings));
        match self {
            Self::Pull(Pull { all_tags, transfer }) => {
                let Transfer { images, settings } = transfer;
                if all_tags && images.iter().any(|image| Reference::has_version(image)) {
                    return Err("--all-tags takes names without a tag or a digest".into());
                }
                let images = images.iter().map(|image| parse(image));
                let images = images.collect::<Result<Vec<_>>>()?;
                interruptible(pull(&open(settings)?, images, all_tags, global))
            }
            Self::Search {
                term,
                limit,
                settings,
            } => {
                let question = Search::new(&term, limit)?;
                let store = Store::new(&global.path()?, settings);
                interruptible(search(&store, question, global))
            }
            Self::Push(Transfer { images, settings }) => {
                let images = images.iter().map(|image| parse(image));
                let images = images.collect::<Result<Vec<_>>>()?;
                let store = open(settings)?;
                interruptible(async {
                    for name in &images {
                        let pushed = store.push(name, bars()).await?;
                        match global.json {
                            true => print::json(&pushed)?,
                            false => print::line(format_args!("{name} {}", pushed.digest))?,
                        }
                    }
                    Ok(())
                })
            }
            Self::History { image } => history(
                &Store::new(&global.path()?, Settings::default()),
                &image,
                global,
            ),
            Self::Import {
                file,
                name,
                select,
                settings,
            } => {
                let name = parse(&name)?;
                let store = open(settings)?;
                let import = Import { path: file, select };
                interruptible(async {
                    store.import(import, &name, bars()).await?;
                    print_added(&store, &name, global)
                })
            }
            Self::Save { images, output } => {
                let store = open(Settings::default())?;
                interruptible(save(&store, images, output.filter(|path| path != "-")))
            }
            Self::Tag { image, name } => {
                let store = open(Settings::default())?;
                let name = parse(&name)?;
                interruptible(async {
                    store.tag(&image, &name).await?;
                    print_added(&store, &name, global)
                })
            }
            Self::Ls => list(&Store::new(&global.path()?, Settings::default()), global),
            Self::Rm(Rm { images }) => remove(&open(Settings::default())?, &images, global),
            Self::Prune => prune(&open(Settings::default())?, global),
        }
    }
}

/// Not left to clap, whose error would repeat a password.
fn parse(name: &str) -> Result<Reference> {
    Ok(name.parse().map_err(failure_of)?)
}

async fn pull(store: &Store, images: Vec<Reference>, all_tags: bool, global: &Global) -> Result {
    for image in images {
        let names = match all_tags {
            true => store.tags(image).await?,
            false => vec![image],
        };
        for name in &names {
            store.pull(name, bars()).await?;
            print_added(store, name, global)?;
        }
    }
    Ok(())
}

async fn search(store: &Store, question: Search, global: &Global) -> Result {
    let row = |found: Match| {
        [
            printable(&found.name),
            found.star_count.to_string(),
            if found.is_official { "yes" } else { "" }.into(),
            printable(&found.description),
        ]
    };
    let header = ["NAME", "STARS", "OFFICIAL", "DESCRIPTION"];
    let matches = store.search(question).await?;
    match global.json {
        true => matches.iter().try_for_each(print::json),
        false => print::table(header, matches.into_iter().map(row)),
    }
}

/// A regular file gets its name only when it is whole.
async fn save(store: &Store, images: Vec<String>, output: Option<PathBuf>) -> Result {
    let Some(path) = output else {
        if io::stdout().is_terminal() {
            return Err("an archive is not for a terminal: give -o FILE, or redirect it".into());
        }
        return Ok(store.save(images, io::stdout(), bars()).await?);
    };
    let cannot = |error| Error::io(format_args!("cannot write {path:?}"), error);
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        return Ok(store
            .save(images, File::create(&path).map_err(cannot)?, bars())
            .await?);
    }
    let draft = tempfile::NamedTempFile::new_in(path.with_file_name("."));
    // Its own message would name the draft.
    let (file, draft) = (draft.map_err(|error| cannot(error.kind().into()))?).into_parts();
    store.save(images, file, bars()).await?;
    draft.persist(&path).map_err(|failed| cannot(failed.error))
}

fn print_added(store: &Store, name: &Reference, global: &Global) -> Result {
    let name = name.to_string();
    let gone = || format!("{name} was added, and at once removed by another");
    let entry = store.entry(&name).map_err(|_| gone())?;
    let holders = match global.json {
        true => store.holders(entry.description.id)?,
        false => Default::default(),
    };
    let listings = entry.listings(Users::new(global).of(&holders).len());
    let image = listings
        .iter()
        .find(|image| image.name == name)
        .ok_or_else(gone)?;
    match global.json {
        true => print::json(image),
        false => print::line(format_args!("{name} {}", image.digest)),
    }
}

fn list(store: &Store, global: &Global) -> Result<ExitCode> {
    let row = |image: Listing| {
        [
            image.name,
            image.id.short(),
            image.layers.to_string(),
            print::bytes(image.size_bytes),
            print::age(Timestamp::now().since(image.added)),
            image.containers.to_string(),
        ]
    };
    let header = ["NAME", "ID", "LAYERS", "SIZE", "AGE", "CONTAINERS"];
    let users = Users::new(global);
    let mut listings = Vec::new();
    for (entry, holders) in store.catalog()? {
        listings.extend(entry.listings(users.of(&holders).len()));
    }
    listings.sort_by_key(|image| (image.name.clone(), image.added));
    match global.json {
        true => listings.iter().try_for_each(print::json)?,
        false => print::table(header, listings.into_iter().map(row))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn history(store: &Store, image: &str, global: &Global) -> Result<ExitCode> {
    let row = |change: Change| {
        let age = change
            .created
            .map(|time| print::age(Timestamp::now().since(time)));
        [
            age.unwrap_or_default(),
            print::bytes(change.size_bytes),
            printable(&change.created_by),
        ]
    };
    let changes = store.history(image)?;
    match global.json {
        true => changes.iter().try_for_each(print::json)?,
        false => print::table(["AGE", "SIZE", "CREATED BY"], changes.into_iter().map(row))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn remove(store: &Store, images: &[String], global: &Global) -> Result<ExitCode> {
    store.index_names()?;
    let users = Users::new(global);
    let mut code = ExitCode::SUCCESS;
    for image in images {
        match remove_one(store, image, &users) {
            Ok(removed) if global.json => {
                (removed.iter()).try_for_each(|name| print::json(&json!({"removed": name})))?
            }
            Ok(removed) => removed.iter().try_for_each(print::line)?,
            Err(error) => {
                warn(error);
                code = OWN_FAILURE.into();
            }
        }
    }
    store.prune()?;
    Ok(code)
}

/// Gives the names that it has removed, or the id of an image that had none.
fn remove_one(store: &Store, image: &str, users: &Users) -> Result<Vec<String>> {
    let given_name = store.as_name(image)?.map(|name| name.to_string());
    let Entry {
        description,
        mut names,
        ..
    } = store.entry(image)?;
    let id = description.id;
    let has_one_name = names.len() == 1;
    let users = users.of(&store.holders(id)?);
    let who = Users::in_words(&users);
    names.retain(|name| given_name.as_ref().is_none_or(|given| name.name == *given));
    match &names[..] {
        [name] if given_name.is_some() => {
            store.untag(name)?;
            if has_one_name && !users.is_empty() {
                warn(format_args!(
                    "the image {} stays, because it is used by {who}",
                    id.short()
                ));
            }
        }
        _ if users.is_empty() => store.discard(id)?,
        _ => {
            let short = id.short();
            return Err(format!("the image {short} is used by {who} (remove that first)").into());
        }
    }
    match names.is_empty() {
        true => Ok(vec![id.to_string()]),
        false => Ok(names.into_iter().map(|name| name.name).collect()),
    }
}

fn prune(store: &Store, global: &Global) -> Result<ExitCode> {
    for (entry, holders) in store.catalog()? {
        if entry.names.is_empty() && holders.is_empty() {
            store.let_go(entry.description.id)?;
        }
    }
    let busy = "the store is busy with a pull, import or removal (try again after it)";
    let (_, of_builds) = store.prune_build_cache(Timestamp::now())?;
    let freed = of_builds + store.prune()?.ok_or(busy)?;
    match global.json {
        true => print::json(&json!({"freed_bytes": freed}))?,
        false => print::line(format_args!("freed {}", print::bytes(freed)))?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs `work` until it ends or a signal cancels it.
fn interruptible(work: impl Future<Output = Result>) -> Result<ExitCode> {
    let cannot = |error| Error::io("cannot wait for signals", error);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    runtime.map_err(cannot)?.block_on(async {
        let mut interrupt = signal(SignalKind::interrupt()).map_err(cannot)?;
        let mut terminate = signal(SignalKind::terminate()).map_err(cannot)?;
        let number = tokio::select! {
            done = work => return done.map(|()| ExitCode::SUCCESS),
            _ = interrupt.recv() => libc::SIGINT,
            _ = terminate.recv() => libc::SIGTERM,
        };
        drop(tokio::time::timeout(CLEANUP, files::idle()).await);
        Ok(ExitCode::from(128 + number as u8))
    })
}

/// Draws a bar for each part, if stderr is a terminal. They are erased when it is dropped.
fn bars() -> impl FnMut(&Progress) {
    let screen = MultiProgress::new();
    let mut bars = Vec::new();
    move |progress| {
        bars.resize_with(progress.parts.len(), || {
            screen.add(ProgressBar::no_length())
        });
        for (bar, part) in bars.iter().zip(&progress.parts) {
            let template = match (part.total_bytes, part.done_bytes) {
                (None, 0) => "{msg}",
                (None, _) => "{msg:31} {bytes}",
                (Some(_), _) => "{msg:31} {wide_bar} {bytes}/{total_bytes}",
            };
            if let Ok(style) = ProgressStyle::with_template(template) {
                bar.set_style(style);
            }
            bar.set_length(part.total_bytes.unwrap_or(0));
            bar.set_position(part.done_bytes);
            bar.set_message(format!("{} {}", part.action, part.name));
        }
    }
}
