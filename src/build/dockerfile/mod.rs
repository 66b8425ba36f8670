//! A Dockerfile as stages of instructions, whose words are not yet expanded.

mod lines;
mod words;

use parse_dockerfile::{self as syntax, HealthcheckArguments, JsonOrStringArray, UnescapedString};

pub use self::{
    lines::Line,
    words::{Expander, WordError, split_raw},
};
use super::error::{Fault, Result};
use crate::image::Reference;

pub const MAX_BYTES: usize = 1 << 20;
const MAX_INSTRUCTIONS: usize = 4096;

pub struct Dockerfile {
    pub escape: char,
    /// The `ARG` lines before the first stage.
    pub preamble: Vec<Instruction>,
    pub stages: Vec<Stage>,
}

pub struct Stage {
    pub from: Line,
    pub base: String,
    pub flags: Vec<Flag>,
    /// In lower case.
    pub name: Option<String>,
    pub instructions: Vec<Instruction>,
}

#[derive(Clone)]
pub struct Instruction {
    pub line: Line,
    pub kind: Kind,
}

#[derive(Clone)]
pub enum Kind {
    From {
        flags: Vec<Flag>,
        base: String,
        name: Option<String>,
    },
    Arg(String),
    Run {
        flags: Vec<Flag>,
        command: Command,
    },
    Copy {
        is_add: bool,
        flags: Vec<Flag>,
        sources: Vec<String>,
        destination: String,
    },
    Workdir(String),
    Maintainer(String),
    Setting(Setting),
}

/// An instruction that changes only what the image says about running it.
#[derive(Clone)]
pub enum Setting {
    Cmd(Command),
    Entrypoint(Command),
    Env(String),
    Expose(Vec<String>),
    /// Without a command it turns the check off.
    Healthcheck(Vec<Flag>, Option<Command>),
    Label(String),
    Onbuild(String),
    Shell(Vec<String>),
    StopSignal(String),
    User(String),
    Volume(Vec<String>),
}

#[derive(Clone)]
pub enum Command {
    Exec(Vec<String>),
    Shell(String),
}

#[derive(Clone)]
pub struct Flag {
    pub name: String,
    pub value: Option<String>,
}

/// Whether `image` is a version of the frontend that Docker itself has for Dockerfiles.
pub fn is_dockers_frontend(image: &str) -> bool {
    let name = image.split_whitespace().next().unwrap_or_default().parse();
    // It may come from a mirror.
    name.is_ok_and(|name: Reference| {
        let repository = format!("/{}", name.repository);
        (repository.strip_suffix("-upstream").unwrap_or(&repository))
            .ends_with("/docker/dockerfile")
    })
}

/// Without the place that the crate adds, which is not the Dockerfile's.
fn invalid(error: syntax::Error) -> Fault {
    let message = error.to_string();
    Fault::invalid(
        message
            .rsplit_once(" at line ")
            .map_or(&*message, |(start, _)| start),
    )
}

impl Dockerfile {
    pub fn parse(text: &str) -> Result<Self> {
        let text = &text.replace("\r\n", "\n").replace('\r', "\n");
        let comments = text
            .split_inclusive('\n')
            .take_while(|line| line.trim_start().starts_with('#'));
        let header = String::from_iter(comments) + "\nFROM scratch";
        let parsed = syntax::parse(&header);
        let directives = parsed
            .map_err(|error| {
                let line = error.line();
                invalid(error).at(line)
            })?
            .parser_directives;
        if let Some(frontend) = directives
            .syntax
            .filter(|it| !is_dockers_frontend(it.value.value))
        {
            let line = header[..frontend.span().start].matches('\n').count() + 1;
            let what = format!("with the frontend {:?}", frontend.value.value);
            return Err(Fault::unsupported(what).at(line));
        }
        let escape = directives.escape.map_or('\\', |it| it.value.value);
        let mut file = Self {
            escape,
            preamble: Vec::new(),
            stages: Vec::new(),
        };
        for instruction in instructions(text, escape)? {
            let number = instruction.line.number;
            file.add(instruction).map_err(|fault| fault.at(number))?;
        }
        match file.stages.is_empty() {
            true => Err(Fault::invalid("the Dockerfile has no FROM")),
            false => Ok(file),
        }
    }

    fn add(&mut self, instruction: Instruction) -> Result<()> {
        match (instruction.kind.clone(), self.stages.last_mut()) {
            (Kind::From { flags, base, name }, _) => {
                let name = name.map(|name| name.to_lowercase());
                if let Some(name) = name
                    .as_ref()
                    .filter(|name| !is_stage_name(name) || self.stage(name).is_some())
                {
                    let rule = "a stage needs a name of its own, which starts with a letter";
                    return Err(Fault::invalid(format!("{name:?}: {rule}")));
                }
                let (from, instructions) = (instruction.line, Vec::new());
                self.stages.push(Stage {
                    from,
                    base,
                    flags,
                    name,
                    instructions,
                });
            }
            (_, Some(stage)) => stage.instructions.push(instruction),
            (Kind::Arg(_), None) => self.preamble.push(instruction),
            (_, None) => return Err(Fault::invalid("only ARG may come before the first FROM")),
        }
        Ok(())
    }

    /// The index of the stage with this name.
    pub fn stage(&self, name: &str) -> Option<usize> {
        let name = Some(name.to_lowercase());
        self.stages.iter().position(|stage| stage.name == name)
    }
}

fn is_stage_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_lowercase())
        && name
            .chars()
            .all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
}

pub fn instructions(text: &str, escape: char) -> Result<Vec<Instruction>> {
    let parse = |line: Line| match kind(&line, escape) {
        Ok(kind) => Ok(Instruction { line, kind }),
        Err(fault) => Err(fault.at(line.number)),
    };
    lines::split(text, escape, MAX_INSTRUCTIONS)?
        .into_iter()
        .map(parse)
        .collect()
}

fn kind(line: &Line, escape: char) -> Result<Kind> {
    use syntax::Instruction as Parsed;
    // The crate is to see no here-document, and must not take a last escape for a continuation.
    let has_marks =
        line.text.contains("<<") && !line.text.ends_with(']') || !line.documents.is_empty();
    let escape = if line.text.ends_with(escape) {
        if escape == '`' { '\\' } else { '`' }
    } else {
        escape
    };
    let start = format!("# escape={escape}\nFROM scratch\n");
    let shown = if has_marks {
        line.text.replace("<<", "<_")
    } else {
        line.text.clone()
    };
    let text = format!("{start}{shown}\n");
    let keyword = line.text.split_whitespace().next().unwrap_or_default();
    let parsed = syntax::parse_iter(&text).map_err(invalid)?.nth(1);
    let parsed = parsed.ok_or_else(|| Fault::invalid("it is no instruction"))?;
    let parsed =
        parsed.map_err(|error| Fault::invalid(format!("{keyword:.40}: {}", invalid(error))))?;

    let written = |span: &syntax::Span| {
        line.text
            .get(span.start - start.len()..span.end - start.len())
    };
    let word = |word: &UnescapedString| match written(&word.span).filter(|_| has_marks) {
        Some(text) if text.replace("<<", "<_") == word.value => text.to_owned(),
        _ => word.value.to_string(),
    };
    let words = |all: &[UnescapedString]| Vec::from_iter(all.iter().map(word));
    let flags = |all: &[syntax::Flag]| {
        Vec::from_iter(all.iter().map(|flag| Flag {
            name: word(&flag.name),
            value: flag.value.as_ref().map(word),
        }))
    };
    let command = |command: &syntax::Command| match command {
        syntax::Command::Exec(all) => Command::Exec(words(&all.value)),
        syntax::Command::Shell(text) => {
            Command::Shell(written(&text.span).unwrap_or(text.value).into())
        }
        _ => Command::Exec(Vec::new()),
    };
    let copy = |is_add, options: &[syntax::Flag], sources: &[syntax::Source], destination| {
        let paths = sources.iter().filter_map(|source| match source {
            syntax::Source::Path(path) => Some(word(path)),
            _ => None,
        });
        Kind::Copy {
            is_add,
            flags: flags(options),
            sources: paths.collect(),
            destination: word(destination),
        }
    };
    Ok(Kind::Setting(match &parsed {
        Parsed::From(it) => {
            let name = it.as_.as_ref().map(|(_, name)| word(name));
            return Ok(Kind::From {
                flags: flags(&it.options),
                base: word(&it.image),
                name,
            });
        }
        Parsed::Arg(it) => return Ok(Kind::Arg(word(&it.arguments))),
        Parsed::Run(it) => {
            return Ok(Kind::Run {
                flags: flags(&it.options),
                command: command(&it.arguments),
            });
        }
        Parsed::Add(it) => return Ok(copy(true, &it.options, &it.src, &it.dest)),
        Parsed::Copy(it) => return Ok(copy(false, &it.options, &it.src, &it.dest)),
        Parsed::Workdir(it) => return Ok(Kind::Workdir(word(&it.arguments))),
        Parsed::Maintainer(it) => return Ok(Kind::Maintainer(word(&it.name))),
        Parsed::Cmd(it) => Setting::Cmd(command(&it.arguments)),
        Parsed::Entrypoint(it) => Setting::Entrypoint(command(&it.arguments)),
        Parsed::Env(it) => Setting::Env(word(&it.arguments)),
        Parsed::Expose(it) => Setting::Expose(words(&it.arguments)),
        Parsed::Healthcheck(it) => Setting::Healthcheck(
            flags(&it.options),
            match &it.arguments {
                HealthcheckArguments::Cmd { arguments, .. } => Some(command(arguments)),
                _ => None,
            },
        ),
        Parsed::Label(it) => Setting::Label(word(&it.arguments)),
        Parsed::Onbuild(it)
            if matches!(*it.instruction, Parsed::From(_) | Parsed::Maintainer(_)) =>
        {
            return Err(Fault::invalid(
                "FROM and MAINTAINER cannot be triggers of ONBUILD",
            ));
        }
        Parsed::Onbuild(_) => {
            Setting::Onbuild(line.with_documents(line.text[keyword.len()..].trim_start()))
        }
        Parsed::Shell(it) => Setting::Shell(words(&it.arguments)),
        Parsed::Stopsignal(it) => Setting::StopSignal(word(&it.arguments)),
        Parsed::User(it) => Setting::User(word(&it.arguments)),
        Parsed::Volume(it) => Setting::Volume(match &it.arguments {
            JsonOrStringArray::Json(all) => words(&all.value),
            JsonOrStringArray::String(all) => words(all),
        }),
        _ => return Err(Fault::unsupported(keyword)),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_joined_and_here_documents_are_set_apart() {
        let text = "FROM a\nRUN cat <<A <<-'B' \\\n# skipped\n\n  >f\n1\nA\n\t$2\n\tB\nRUN echo $(( 1 << 2 )) \"<<C\"\n";
        let [first, second] = &Dockerfile::parse(text).unwrap().stages[0].instructions[..] else {
            panic!("there are two");
        };
        let documents = first
            .line
            .documents
            .iter()
            .map(|it| (it.content(), it.expands));
        assert_eq!(
            Vec::from_iter(documents),
            [("1\n".into(), true), ("$2\n".into(), false)]
        );
        for (instruction, number, expected) in [
            (first, 2, "cat <<A <<-'B'   >f"),
            (second, 10, "echo $(( 1 << 2 )) \"<<C\""),
        ] {
            assert_eq!(instruction.line.number, number);
            assert!(
                matches!(&instruction.kind, Kind::Run { command: Command::Shell(text), .. } if text == expected)
            );
        }
    }

    #[test]
    fn any_text_is_parsed_or_refused_with_one_of_its_lines() {
        let mut random = fastrand::Rng::with_seed(1);
        let parts = [
            "\nRUN ",
            "\nCOPY ",
            "\nENV ",
            "\nONBUILD ",
            "\nFROM ",
            "\nHEALTHCHECK ",
            "CMD ",
            "<<",
            "A",
            "\nA\n",
            "\\",
            "\n",
            "[",
            "]",
            "\"",
            " ",
            "--a=",
            "é",
            "#",
            "`",
        ];
        for _ in 0..20_000 {
            let text = String::from_iter((0..10).map(|_| parts[random.usize(..parts.len())]));
            let text = format!("FROM a\nRUN {text}");
            if let Err(fault) = Dockerfile::parse(&text) {
                assert!(
                    matches!(fault, Fault::At(line, _) if (2..=text.lines().count()).contains(&line)),
                    "{text:?}: {fault}"
                );
            }
        }
    }
}
