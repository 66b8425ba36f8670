//! The files that a build is given: its Dockerfile, its context and its named contexts.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Question, Recipe, Source, WantedFiles, dockerfile,
    error::{Fault, Result},
    pattern::{Ignore, cleaned},
    process::Builder,
};
use crate::{
    files::{
        archive::{self, Tree},
        error::{Context, failure, failure_of},
        http::{Client, Download, url},
        job::{DOWNLOADS, Job},
        layers::Layers,
    },
    image::Workshop,
    spec::{Digest, text},
};

const DOCKERFILE: &str = "Dockerfile";
const IGNORE: &str = ".dockerignore";

/// Files that steps can read.
#[derive(Clone)]
pub struct Files {
    pub layers: Layers,
    pub ignore: Arc<Ignore>,
    /// They are a context's, so they belong to root in the image.
    pub is_context: bool,
    /// Somebody may change them during the build.
    pub is_live: bool,
}

enum Place {
    Folder { path: PathBuf, is_live: bool },
    Caller(String),
}

pub struct Contexts {
    main: Place,
    ignore: Ignore,
}

pub fn refuse_git(source: &str) -> Result<()> {
    let address = source.split(['#', '?']).next().unwrap_or(source);
    let is_git = ["git@", "git://", "ssh://"]
        .iter()
        .any(|start| source.starts_with(start))
        || source.contains("://") && address.ends_with(".git");
    match is_git {
        true => Err(Fault::unsupported(format!(
            "from the Git repository {} (clone it first)",
            url::shown(address)
        ))),
        false => Ok(()),
    }
}

impl Contexts {
    /// Also gives the text of the Dockerfile.
    pub async fn open(builder: &Builder) -> Result<(Self, String)> {
        let request = &builder.request;
        let main = Place::open(&request.context, builder).await?;
        let (text, own_rules) = match &request.recipe {
            Recipe::Text(text) => (text.clone(), None),
            Recipe::InContext(name) => main.dockerfile(name, builder).await?,
            Recipe::In(source, name) => {
                Place::open(source, builder)
                    .await?
                    .dockerfile(name, builder)
                    .await?
            }
        };
        let mut ignore = match own_rules {
            Some(text) => rules(&text)?,
            None => main.ignore(builder).await?,
        };
        // Whoever has packed an archive has left out what is ignored, but for the two files that a build needs.
        if let Source::Archive(_) | Source::Url(_) = request.context {
            let name = match &request.recipe {
                Recipe::InContext(name) => cleaned(name),
                _ => PathBuf::new(),
            };
            let both = [&*name.to_string_lossy(), IGNORE].map(String::from);
            ignore = Ignore::of(
                both.iter()
                    .filter(|it| ignore.excludes(it.as_ref()))
                    .map(String::as_str),
            )?;
        }
        Ok((Self { main, ignore }, text))
    }

    /// Makes the `wanted` paths of each context ready.
    pub async fn provide(
        self,
        wanted: BTreeMap<Option<String>, BTreeSet<String>>,
        builder: &Builder,
    ) -> Result<BTreeMap<Option<String>, Files>> {
        let mut provided = BTreeMap::new();
        for (name, paths) in wanted {
            let files = match &name {
                None => self.main.files(paths, self.ignore.clone(), builder).await?,
                Some(name) => {
                    let place = Place::open(&builder.request.named_contexts[name], builder).await?;
                    place
                        .files(paths, place.ignore(builder).await?, builder)
                        .await?
                }
            };
            provided.insert(name, files);
        }
        Ok(provided)
    }
}

fn rules(text: &str) -> Result<Ignore> {
    Ignore::parse(text).map_err(|fault| Fault::invalid(format!("{IGNORE}: {fault}")))
}

impl Place {
    async fn open(source: &Source, builder: &Builder) -> Result<Self> {
        let archive = match source {
            Source::Caller(name) => return Ok(Self::Caller(name.clone())),
            Source::Directory(path) => {
                let path = path
                    .canonicalize()
                    .and_then(|path| fs::read_dir(&path).map(|_| path))
                    .cannot("open the context", path)?;
                return Ok(Self::Folder {
                    path,
                    is_live: true,
                });
            }
            Source::Image(_) => {
                return Err(Fault::unsupported("with an image as its main context"));
            }
            Source::Archive(path) => path.clone(),
            Source::Url(address) => {
                refuse_git(address)?;
                download(address, None, builder).await?
            }
        };
        let path = builder
            .on_disk(move |workshop, job| unpack(&archive, workshop, job))
            .await?;
        Ok(Self::Folder {
            path,
            is_live: false,
        })
    }

    /// `paths` are patterns. An empty one stands for everything.
    async fn files(
        &self,
        paths: BTreeSet<String>,
        ignore: Ignore,
        builder: &Builder,
    ) -> Result<Files> {
        let (path, is_live) = match self {
            Self::Folder { path, is_live } => (path.clone(), *is_live),
            Self::Caller(name) => {
                let into = builder.workshop.scratch.directory()?;
                let wanted = WantedFiles {
                    source: name.clone(),
                    paths: if paths.contains("") {
                        Vec::new()
                    } else {
                        Vec::from_iter(paths)
                    },
                    excludes: ignore.lines.clone(),
                    into: into.clone(),
                };
                builder.caller.ask(Question::Files(wanted)).await?;
                (into, false)
            }
        };
        Ok(Files {
            layers: Layers(vec![path]),
            ignore: ignore.into(),
            is_context: true,
            is_live,
        })
    }

    /// The texts of those of the files that are there.
    async fn texts<const N: usize>(
        &self,
        names: [String; N],
        builder: &Builder,
    ) -> Result<[Option<String>; N]> {
        let files = self
            .files(names.clone().into(), Ignore::default(), builder)
            .await?;
        let mut texts = [const { None }; N];
        for (name, text) in names.iter().zip(&mut texts) {
            let found = match self {
                // The user's own link may lead anywhere.
                Self::Folder {
                    path,
                    is_live: true,
                } => Some(path.join(name)).filter(|path| path.exists()),
                _ => files
                    .layers
                    .clone()
                    .follow(name.as_ref())
                    .cannot("read", name)?
                    .filter(|it| it.metadata.is_file())
                    .map(|it| it.on_host),
            };
            if let Some(path) = found {
                let mut bytes = Vec::new();
                let most = dockerfile::MAX_BYTES;
                File::open(path)
                    .and_then(|file| file.take(most as u64 + 1).read_to_end(&mut bytes))
                    .cannot("read", name)?;
                if bytes.len() > most {
                    return Err(Fault::invalid(format!("{name} is larger than 1 MiB")));
                }
                *text = Some(text::decode(&bytes).map_err(|error| failure_of(error).within(name))?);
            }
        }
        Ok(texts)
    }

    /// Also gives the rules that are for this Dockerfile alone.
    async fn dockerfile(&self, name: &Path, builder: &Builder) -> Result<(String, Option<String>)> {
        let name = cleaned(name).to_string_lossy().into_owned();
        let other = name
            .strip_suffix(DOCKERFILE)
            .map_or(name.clone(), |folder| format!("{folder}dockerfile"));
        let [text, lower_case, rules] = self
            .texts([name.clone(), other, format!("{name}{IGNORE}")], builder)
            .await?;
        let missing = || Fault::invalid(format!("Cannot locate specified Dockerfile: {name}"));
        Ok((text.or(lower_case).ok_or_else(missing)?, rules))
    }

    async fn ignore(&self, builder: &Builder) -> Result<Ignore> {
        let [text] = self.texts([IGNORE.into()], builder).await?;
        rules(&text.unwrap_or_default())
    }
}

/// Whether the file is a tar archive, plain or compressed.
pub fn is_archive(path: &Path) -> bool {
    let start = || archive::peek(archive::decompress(File::open(path).ok()?).ok()?.0).ok();
    start().is_some_and(|(block, _)| archive::is_tar(&block))
}

/// Gives a folder with the files of `archive`. What is no archive is the Dockerfile.
fn unpack(archive: &Path, workshop: &Workshop, job: &Job) -> Result<PathBuf> {
    let folder = workshop.scratch.directory()?;
    let file = File::open(archive).cannot("open", archive)?;
    let mut budget = workshop.budget();
    let mut tree = Tree::plain(&folder, &mut budget, job)?;
    let unpacked = match is_archive(archive) {
        true => archive::read_ahead(file, |mut content, ending| {
            archive::unpack_tar(&mut content, ending, tree)
        })
        .map(drop),
        false => tree.add_file(DOCKERFILE.as_ref(), 0o644, |tree, to| {
            tree.write(to, file.take(dockerfile::MAX_BYTES as u64 + 1), archive)
                .map(drop)
        }),
    };
    unpacked.map_err(|failure| failure.within("the context"))?;
    Ok(folder)
}

/// Gives the file that it has written.
pub async fn download(address: &str, digest: Option<Digest>, builder: &Builder) -> Result<PathBuf> {
    let (url, shown) = (url::parse(address)?, url::shown(address));
    let path = builder.workshop.scratch.directory()?.join("download");
    let settings = builder.files.clone();
    let work = move |job: &Job| {
        let download = Download {
            file: &File::create(&path).cannot("create", &path)?,
            digest,
            max_bytes: settings.max_fetch_size.0,
            too_large: settings.fetch_bound().exceeded(),
            meter: &job.meter("download"),
        };
        let is_secure = url.scheme_str() == Some("https") && digest.is_none();
        let downloaded =
            Client::new(is_secure, settings.stall_bound(), job).download_url(&url, &download);
        downloaded.map_err(|error| failure(format!("cannot download {shown}: {error}")))?;
        Ok(path)
    };
    Ok(DOWNLOADS.run(work, |_| {}).await?)
}
