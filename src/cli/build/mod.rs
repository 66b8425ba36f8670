//! `sortie build`: an image from a Dockerfile, without a server.

mod progress;
mod secret;

use std::{
    collections::{BTreeMap, HashMap},
    env, fs, io,
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::Args;
use serde_json::json;

use self::{progress::Progress, secret::Secret};
use super::{Error, Global, Result, error::warn, flags, print};
use crate::{
    build::{self, Answer, CachePolicy, Message, Question, Recipe, Request, Source},
    engine,
    files::reserve::Guarded,
    image::{Scratch, Store},
    ring,
    spec::{Cpus, HostEntry, Network, Platform, Size, Tmpfs, Ulimit},
};

#[derive(Args)]
#[command(mut_arg("pull", |flag| flag.long("may-pull")))]
#[command(after_help = "\
The steps are shown on stderr, and the image's id is printed. If the build fails, the exit code is 1.

Examples:
  sortie build -t app .
  sortie build -t app:test --target test --build-arg VERSION=1.4 --secret id=token,env=TOKEN .")]
pub struct Build {
    /// A directory, the URL of an archive, or - for an archive or a Dockerfile on stdin
    context: String,
    /// A name for the image; repeatable
    #[arg(short, long, value_name = "NAME")]
    tag: Vec<String>,
    /// The Dockerfile, or - for stdin [default: Dockerfile in the context]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// The value of an ARG, or with a name alone that of your own variable; repeatable
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// Let a name in FROM or --from stand for a directory, a URL or docker-image://IMAGE; repeatable
    #[arg(long, value_name = "NAME=SOURCE", value_parser = flags::label)]
    build_context: Vec<(String, String)>,
    /// Add a label to the image; repeatable
    #[arg(long, value_name = "NAME=VALUE", value_parser = flags::label)]
    label: Vec<(String, String)>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// For RUN --mount=type=secret: id=NAME,src=FILE or id=NAME,env=VARIABLE; repeatable
    #[arg(long, value_name = "SECRET")]
    secret: Vec<Secret>,
    /// Run every step again
    #[arg(long)]
    no_cache: bool,
    /// Run the steps of these stages again
    #[arg(long, value_name = "STAGE", value_delimiter = ',')]
    no_cache_filter: Vec<String>,
    /// Ask the registries also for images that are in the store
    #[arg(long = "pull")]
    pull_again: bool,
    /// Only this host's can be built
    #[arg(long, value_name = "OS/ARCH")]
    platform: Option<String>,
    /// Show only a step that fails
    #[arg(short, long)]
    quiet: bool,
    /// For Docker's sake: quiet is as --quiet, and the others are all plain
    #[arg(long, value_name = "STYLE", value_parser = ["auto", "plain", "tty", "quiet"])]
    progress: Option<String>,
    /// Write the image's id to this file
    #[arg(long, value_name = "FILE")]
    iidfile: Option<PathBuf>,
    /// Accepted for Docker's sake: the image goes into the store, and no container stays
    #[arg(long, aliases = ["rm", "force-rm"], overrides_with = "load")]
    load: bool,
    #[command(flatten)]
    step: StepFlags,
    #[command(flatten)]
    settings: engine::Settings,
}

#[derive(Args)]
#[command(next_help_heading = "For each RUN")]
struct StepFlags {
    /// none, host or a network's name [default: bridge for root, else host]
    #[arg(long, value_name = "NETWORK")]
    network: Option<String>,
    /// Add a line to its /etc/hosts; repeatable
    #[arg(long, value_name = "NAME:ADDRESS")]
    add_host: Vec<HostEntry>,
    /// Its memory, such as 2g
    #[arg(short, long, value_name = "SIZE")]
    memory: Option<Size>,
    /// How many processors' time it may use
    #[arg(long, value_name = "N")]
    cpus: Option<Cpus>,
    /// The size of its /dev/shm
    #[arg(long, value_name = "SIZE")]
    shm_size: Option<Size>,
    /// A limit of its processes, such as nofile=1024; repeatable
    #[arg(long, value_name = "NAME=SOFT[:HARD]", value_parser = flags::ulimit)]
    ulimit: Vec<(String, Ulimit)>,
}

impl Build {
    pub fn run(self, global: &Global) -> Result<ExitCode> {
        if let Some(other) = self
            .platform
            .as_ref()
            .filter(|it| !Platform::HOST.is_named(it))
        {
            return Err(format!(
                "sortie does not build for {other}, but only for {}",
                Platform::HOST
            )
            .into());
        }
        let directory = global.directory()?.path().to_owned();
        let store = Store::new(&directory, self.settings.image.clone());
        let reads_stdin = self.context == "-" || self.file.as_deref() == Some("-".as_ref());
        let stdin = reads_stdin.then(|| store_stdin(&store)).transpose()?;
        let request = self.request(stdin.as_ref().map(|scratch| &*scratch.path))?;
        let mut progress = Progress::new(self.quiet || self.progress.as_deref() == Some("quiet"));
        // A secret from a pipe can be read only once.
        let mut secrets = HashMap::new();
        let built = ring::block_on(async {
            let mut build =
                build::Build::start(directory, self.settings.clone(), None, request).await?;
            let built = loop {
                match build.next().await {
                    Message::Event(event) => progress.show(event),
                    Message::Question(Question::Secret { id }) => {
                        let given = self.secret.iter().rfind(|secret| secret.id == id);
                        let read = || given.map_or(Answer::Nothing, Secret::read);
                        build.answer(secrets.entry(id).or_insert_with(read)).await
                    }
                    Message::Question(_) => build.answer(&Answer::Nothing).await,
                    Message::Done(built) => break built,
                }
            };
            build.close().await;
            Ok::<_, Error>(built)
        })??;
        let id = match built {
            Ok(id) => id.map(String::from).unwrap_or_default(),
            Err(error) => {
                warn(error);
                return Ok(ExitCode::FAILURE);
            }
        };
        if let Some(path) = &self.iidfile {
            fs::write(path, &id)
                .map_err(|error| Error::io(format_args!("cannot write {path:?}"), error))?;
        }
        match global.json {
            true => print::json(&json!({"id": id}))?,
            false => print::line(id)?,
        }
        Ok(ExitCode::SUCCESS)
    }

    /// `stdin` is the folder that has what came from there.
    fn request(&self, stdin: Option<&Path>) -> Result<Request> {
        let context = match (stdin, &*self.context) {
            (Some(folder), "-") => Source::Archive(folder.join(STDIN)),
            (_, text) => source(text),
        };
        let recipe = match (&self.file, stdin) {
            (None, _) => Recipe::InContext("Dockerfile".into()),
            (Some(file), _) if file == "-" && self.context == "-" => {
                return Err("stdin cannot have both the context and the Dockerfile".into());
            }
            (Some(file), Some(folder)) if file == "-" => {
                Recipe::In(Source::Directory(folder.into()), STDIN.into())
            }
            (Some(file), _) if file.is_relative() && !matches!(context, Source::Directory(_)) => {
                Recipe::InContext(file.clone())
            }
            (Some(file), _) => {
                let folder = Source::Directory(absolute(file.with_file_name(".")));
                Recipe::In(folder, file.file_name().unwrap_or_default().into())
            }
        };
        let arg = |text: &String| match text.split_once('=') {
            Some((name, value)) => Some((name.into(), value.into())),
            None => Some((text.clone(), env::var(text).ok()?)),
        };
        let named = self
            .build_context
            .iter()
            .map(|(name, text)| (name.clone(), source(text)));
        let mut request = Request {
            named_contexts: named.collect(),
            names: Some(self.tag.clone()),
            args: self.build_arg.iter().filter_map(arg).collect(),
            labels: BTreeMap::from_iter(self.label.clone()),
            target: self.target.clone(),
            cache: match self.no_cache {
                true => CachePolicy::Ignore,
                false => CachePolicy::IgnoreFor(self.no_cache_filter.clone()),
            },
            pulls_again: self.pull_again,
            ..Request::new(context, recipe, false)
        };
        let (step, flags) = (&mut request.step, &self.step);
        if let Some(name) = flags.network.as_ref().filter(|name| *name != "default") {
            step.network = name
                .parse::<Network>()
                .map_err(|error| format!("--network: {error}"))?;
        }
        step.extra_hosts.clone_from(&flags.add_host);
        (step.limits.memory, step.limits.cpus) = (flags.memory, flags.cpus);
        step.tmpfs.extend(flags.shm_size.map(Tmpfs::shared_memory));
        step.ulimits = flags.ulimit.iter().cloned().collect();
        Ok(request)
    }
}

const STDIN: &str = "stdin";

fn absolute(path: impl AsRef<Path>) -> PathBuf {
    std::path::absolute(&path).unwrap_or(path.as_ref().into())
}

fn source(text: &str) -> Source {
    Source::remote(text).unwrap_or_else(|| Source::Directory(absolute(text)))
}

fn store_stdin(store: &Store) -> Result<Scratch> {
    let (scratch, most) = (store.scratch()?, store.settings().max_image_size);
    let mut stdin = io::Read::take(io::stdin(), most.0.saturating_add(1));
    let copied = fs::File::create(scratch.path.join(STDIN))
        .and_then(|file| io::copy(&mut stdin, &mut Guarded(file)));
    match copied.map_err(|error| Error::io("cannot store stdin", error))? > most.0 {
        true => Err(crate::image::ImageError::UploadTooLarge(most).into()),
        false => Ok(scratch),
    }
}
