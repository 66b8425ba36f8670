//! From a Dockerfile to the stages that its target needs, with every word expanded and every base
//! image in the store. So a mistake is found before any step runs.

mod copy;
mod run;

use std::collections::{BTreeMap, HashMap};

use serde_json::{Map, Value};

pub use self::{
    copy::{Copy, CopySource},
    run::{Mount, MountKind, Run, Sharing},
};
use super::{
    Answer, CachePolicy, Event, Question, Source, StepName,
    dockerfile::{self, Dockerfile, Flag, Instruction, Kind, Line, split_raw},
    error::{Fault, Result},
    process::Builder,
    settings::Settings,
};
use crate::{
    files::{Progress, error::printable},
    image::{Content, Reference},
    spec::Platform,
};

/// It comes after all the stages that it needs, and the target is the last.
pub struct Stage {
    pub base: Base,
    pub steps: Vec<Step>,
    pub uses_cache: bool,
    pub author: Option<String>,
    /// As they are at its end.
    pub settings: Settings,
}

pub enum Base {
    Image(Content),
    Stage(usize),
}

pub struct Step {
    pub name: StepName,
    pub line: usize,
    /// For the image's history. A `FROM` has none.
    pub created_by: Option<String>,
    pub action: Action,
}

pub enum Action {
    Nothing,
    MakeDirectory { path: String, user: String },
    Copy(Copy),
    Run(Run),
}

/// Whose files a step reads.
#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    /// The main one, or one with a name.
    Context(Option<String>),
    Stage(usize),
}

struct Planner<'a> {
    builder: &'a Builder,
    file: &'a Dockerfile,
    /// Its `args` are those before the first `FROM`.
    globals: Settings,
    stages: Vec<Stage>,
    /// Where the stages of the file are among those, and the images that are read.
    written: HashMap<usize, usize>,
    images: HashMap<String, usize>,
}

pub async fn plan(builder: &Builder, file: &Dockerfile) -> Result<Vec<Stage>> {
    let request = &builder.request;
    let target = match &request.target {
        Some(name) => (file.stage(name))
            .ok_or_else(|| Fault::invalid(format!("target stage {name:?} could not be found")))?,
        None => file.stages.len() - 1,
    };
    let mut planner = Planner {
        builder,
        file,
        globals: Settings::new(Map::new(), file.escape),
        stages: Vec::new(),
        written: HashMap::new(),
        images: HashMap::new(),
    };
    let mut globals = planner.globals.clone();
    globals.args = predefined(file.stages[target].name.as_deref(), &request.args);
    planner.globals = globals.clone();
    for Instruction { line, kind } in &file.preamble {
        if let Kind::Arg(text) = kind {
            planner
                .declare(&mut globals, text)
                .map_err(|fault| fault.at(line.number))?;
        }
    }
    planner.globals = globals;
    let last = planner.stage(target).await?;
    if !request.labels.is_empty() {
        let labels = request
            .labels
            .iter()
            .map(|(name, value)| (name.clone(), Value::from(&**value)));
        planner.stages[last].settings.add("Labels", labels);
    }
    Ok(planner.stages)
}

fn predefined(target: Option<&str>, given: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let (platform, architecture) = (Platform::HOST.to_string(), Platform::HOST.architecture);
    let mut args = BTreeMap::from([("TARGETSTAGE".into(), target.unwrap_or("default").into())]);
    for side in ["BUILD", "TARGET"] {
        let parts = [
            ("PLATFORM", &*platform),
            ("OS", "linux"),
            ("ARCH", architecture),
            ("VARIANT", ""),
        ];
        args.extend(parts.map(|(part, value)| (format!("{side}{part}"), value.to_owned())));
    }
    for (name, value) in &mut args {
        given.get(name).inspect(|given| value.clone_from(given));
    }
    args
}

/// The flags of one instruction, with their values expanded. One that is left over is refused.
struct Flags<'a> {
    keyword: &'a str,
    unread: Vec<(&'a str, String)>,
}

impl<'a> Flags<'a> {
    fn new(keyword: &'a str, flags: &'a [Flag], settings: &Settings) -> Result<Self> {
        let expand = |flag: &'a Flag| {
            Ok((
                &*flag.name,
                settings.word(flag.value.as_deref().unwrap_or("true"))?,
            ))
        };
        Ok(Self {
            keyword,
            unread: flags.iter().map(expand).collect::<Result<_>>()?,
        })
    }

    fn all(&mut self, name: &str) -> Vec<String> {
        let taken = self.unread.extract_if(.., |(flag, _)| *flag == name);
        taken.map(|(_, value)| value).collect()
    }

    /// `None` also if it is empty.
    fn one(&mut self, name: &str) -> Result<Option<String>> {
        let mut all = self.all(name);
        match all.len() {
            0 | 1 => Ok(all.pop().filter(|value| !value.is_empty())),
            _ => Err(Fault::invalid(format!("--{name} is given twice"))),
        }
    }

    fn switch(&mut self, name: &str) -> Result<Option<bool>> {
        self.one(name)?
            .map(|value| switch(name, &value))
            .transpose()
    }

    fn finish(self) -> Result<()> {
        match self.unread.first() {
            Some((name, _)) => Err(Fault::unsupported(format!("{} --{name}", self.keyword))),
            None => Ok(()),
        }
    }
}

fn switch(name: &str, value: &str) -> Result<bool> {
    match &*value.to_ascii_lowercase() {
        "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        _ => Err(Fault::invalid(format!(
            "{name}={value} is neither true nor false"
        ))),
    }
}

impl<'a> Planner<'a> {
    /// An `ARG` takes the value that was given for the build, else its own, else the one from before the first `FROM`.
    fn declare(&self, settings: &mut Settings, text: &str) -> Result<()> {
        for word in split_raw(text, settings.escape) {
            let (name, default) = word
                .split_once('=')
                .map_or((word, None), |(name, it)| (name, Some(it)));
            let name = settings.word(name)?;
            let value = match (self.builder.request.args.get(&name), default) {
                (Some(given), _) => Some(given.clone()),
                (None, Some(default)) => Some(settings.word(default)?),
                (None, None) => self.globals.args.get(&name).cloned(),
            };
            settings.args.extend(value.map(|value| (name, value)));
        }
        Ok(())
    }

    /// Plans the stage of the file with this index, and gives its place.
    async fn stage(&mut self, index: usize) -> Result<usize> {
        if let Some(&place) = self.written.get(&index) {
            return Ok(place);
        }
        let written = &self.file.stages[index];
        let at_from = |fault: Fault| fault.at(written.from.number);
        let mut stage = Box::pin(self.begin(index)).await.map_err(at_from)?;
        let triggers = stage.settings.list("OnBuild").join("\n");
        stage.settings.fields.remove("OnBuild");
        let mut triggers = dockerfile::instructions(&triggers, '\\').map_err(|fault| {
            at_from(Fault::invalid(format!("the ONBUILD of its base, {fault}")))
        })?;
        triggers
            .iter_mut()
            .for_each(|trigger| trigger.line.number = written.from.number);
        let count = 1 + triggers.len() + written.instructions.len();
        let name = |line: &Line, place| StepName {
            stage: match &written.name {
                Some(name) => name.clone(),
                None if self.file.stages.len() > 1 => format!("stage-{index}"),
                None => String::new(),
            },
            place: Some((place, count)),
            text: printable(&line.text),
        };
        stage.steps.push(Step {
            name: name(&written.from, 1),
            line: written.from.number,
            created_by: None,
            action: Action::Nothing,
        });
        let instructions = triggers.iter().chain(&written.instructions);
        let named = Vec::from_iter(
            instructions
                .zip(2..)
                .map(|(it, place)| (it, name(&it.line, place))),
        );
        for (instruction, name) in named {
            let line = instruction.line.number;
            let action = Box::pin(self.action(&mut stage, index, instruction)).await;
            stage.steps.push(Step {
                name,
                line,
                created_by: Some(instruction.line.with_documents(&instruction.line.text)),
                action: action.map_err(|fault| fault.at(line))?,
            });
        }
        self.stages.push(stage);
        self.written.insert(index, self.stages.len() - 1);
        Ok(self.stages.len() - 1)
    }

    /// The stage as its `FROM` leaves it.
    async fn begin(&mut self, index: usize) -> Result<Stage> {
        let written = &self.file.stages[index];
        let mut flags = Flags::new("FROM", &written.flags, &self.globals)?;
        if let Some(other) = flags
            .one("platform")?
            .filter(|it| !Platform::HOST.is_named(it))
        {
            return Err(Fault::unsupported(format!(
                "for the platform {other}, but only for {}",
                Platform::HOST
            )));
        }
        flags.finish()?;
        let name = self.globals.word(&written.base)?;
        let earlier = self.file.stage(&name).filter(|earlier| *earlier < index);
        let base = match (self.named_context(&name), earlier) {
            _ if name.is_empty() => {
                return Err(Fault::invalid(format!(
                    "the base {} is empty",
                    written.base
                )));
            }
            (Some((_, Source::Image(image))), _) => self.image(image).await?,
            (Some(_), _) => {
                return Err(Fault::unsupported(format!(
                    "on the directory {name} as a base"
                )));
            }
            (None, Some(earlier)) => self.stage(earlier).await?,
            (None, None) => self.image(&name).await?,
        };
        let mut settings = self.stages[base].settings.clone();
        settings.has_own_command = false;
        settings.ensure_path();
        Ok(Stage {
            base: Base::Stage(base),
            steps: Vec::new(),
            uses_cache: match &self.builder.request.cache {
                CachePolicy::Use => true,
                CachePolicy::Ignore => false,
                CachePolicy::IgnoreFor(names) => names
                    .iter()
                    .all(|name| self.file.stage(name) != Some(index)),
            },
            author: None,
            settings,
        })
    }

    fn named_context(&self, name: &str) -> Option<(&'a String, &'a Source)> {
        let image = name.parse::<Reference>().ok();
        let is_meant =
            |given: &String| given == name || image.is_some() && given.parse().ok() == image;
        self.builder
            .request
            .named_contexts
            .iter()
            .find(|(given, _)| is_meant(given))
    }

    /// What `--from` means in the stage of the file with the index `within`.
    async fn origin(&mut self, from: Option<String>, within: usize) -> Result<Origin> {
        let Some(name) = from else {
            return Ok(Origin::Context(None));
        };
        let stage = self.file.stage(&name).or(name.parse().ok());
        Ok(Origin::Stage(match (self.named_context(&name), stage) {
            (Some((_, Source::Image(image))), _) => self.image(image).await?,
            (Some((given, _)), _) => return Ok(Origin::Context(Some(given.clone()))),
            (None, Some(index)) if index < within => self.stage(index).await?,
            (None, Some(_)) => {
                return Err(Fault::invalid(format!(
                    "the stage {name} has to come before this one"
                )));
            }
            (None, None) => self.image(&name).await?,
        }))
    }

    /// Makes a stage of an image, without steps, and gives its place.
    async fn image(&mut self, name: &str) -> Result<usize> {
        if let Some(&place) = self.images.get(name) {
            return Ok(place);
        }
        let content = match name {
            "scratch" => Content::empty(),
            _ => open_image(self.builder, name).await?,
        };
        self.stages.push(Stage {
            settings: Settings::new(content.settings(), self.file.escape),
            base: Base::Image(content),
            steps: Vec::new(),
            uses_cache: true,
            author: None,
        });
        self.images.insert(name.into(), self.stages.len() - 1);
        Ok(self.stages.len() - 1)
    }

    async fn action(
        &mut self,
        stage: &mut Stage,
        index: usize,
        instruction: &Instruction,
    ) -> Result<Action> {
        let (settings, line) = (&mut stage.settings, &instruction.line);
        match &instruction.kind {
            Kind::From { .. } => return Err(Fault::invalid("FROM cannot be a trigger of ONBUILD")),
            Kind::Arg(text) => self.declare(settings, text)?,
            Kind::Setting(setting) => settings.apply(setting)?,
            Kind::Maintainer(name) => stage.author = Some(name.clone()),
            Kind::Workdir(word) => {
                settings.change_directory(word)?;
                let [path, user] = ["WorkingDir", "User"].map(|field| settings.text(field).into());
                return Ok(Action::MakeDirectory { path, user });
            }
            Kind::Run { flags, command } => {
                let flags = Flags::new("RUN", flags, settings)?;
                return self
                    .run(flags, command, line, settings, index)
                    .await
                    .map(Action::Run);
            }
            Kind::Copy {
                is_add,
                flags,
                sources,
                destination,
            } => {
                let mut flags = Flags::new(if *is_add { "ADD" } else { "COPY" }, flags, settings)?;
                let from = if *is_add { None } else { flags.one("from")? };
                let origin = self.origin(from, index).await?;
                return Copy::plan(origin, flags, sources, destination, line, settings)
                    .map(Action::Copy);
            }
        }
        Ok(Action::Nothing)
    }
}

async fn open_image(builder: &Builder, name: &str) -> Result<Content> {
    let Builder {
        store,
        caller,
        request,
        ..
    } = builder;
    let is_missing = !store.contains(name);
    // An id cannot be pulled.
    if is_missing || request.pulls_again && store.as_name(name)?.is_some() {
        let reference: Reference = name.parse().map_err(crate::image::ImageError::from)?;
        let title = StepName {
            stage: String::new(),
            place: None,
            text: format!("pull {reference}"),
        };
        let pull = async |step| {
            let registry = reference.registry.clone();
            let store = store.with_login(match caller.ask(Question::Login { registry }).await? {
                Answer::Login(login) => Some(login),
                _ => None,
            });
            let mut last = std::time::Instant::now();
            let report = |progress: &Progress| {
                if last.elapsed().as_secs() >= 2 {
                    last = std::time::Instant::now();
                    caller.mention(Event::Output {
                        step,
                        text: format!("{progress}\n"),
                    });
                }
            };
            match is_missing {
                true => store.pull_missing(reference.clone(), report).await?,
                false => store.pull(&reference, report).await?,
            }
            Ok(((), false))
        };
        caller.step(title, pull).await?;
    }
    let name = name.to_owned();
    builder
        .on_disk(move |workshop, job| Ok(workshop.open(&name, job)?))
        .await
}
