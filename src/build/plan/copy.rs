//! What a `COPY` or an `ADD` asks for.

use super::{Flags, Origin};
use crate::{
    build::{
        context::refuse_git,
        copy::Chmod,
        dockerfile::Line,
        error::{Fault, Result},
        pattern::Ignore,
        settings::Settings,
    },
    spec::Digest,
};

#[derive(Clone, Debug)]
pub struct Copy {
    pub origin: Origin,
    pub sources: Vec<CopySource>,
    /// Absolute.
    pub destination: String,
    /// It was written as a directory.
    pub is_directory: bool,
    /// `USER[:GROUP]`
    pub owner: Option<String>,
    pub chmod: Option<Chmod>,
    pub excludes: Ignore,
    pub keeps_parents: bool,
    /// The copy does not depend on the files below it.
    pub is_linked: bool,
    /// Whether the archives among the sources are unpacked. Unless given, those that are not downloaded.
    pub unpacks: Option<bool>,
}

#[derive(Clone, Debug)]
pub enum CopySource {
    /// It may have wildcards.
    Path(String),
    Text {
        name: String,
        text: String,
    },
    Url {
        url: String,
        checksum: Option<Digest>,
    },
}

impl Copy {
    /// Of one path as it is.
    pub fn plain(origin: Origin, path: String, destination: String) -> Self {
        Self {
            origin,
            sources: vec![CopySource::Path(path)],
            destination,
            is_directory: false,
            owner: None,
            chmod: None,
            excludes: Ignore::default(),
            keeps_parents: false,
            is_linked: false,
            unpacks: Some(false),
        }
    }

    pub(super) fn plan(
        origin: Origin,
        mut flags: Flags,
        words: &[String],
        destination: &str,
        line: &Line,
        settings: &Settings,
    ) -> Result<Self> {
        let is_add = flags.keyword == "ADD";
        let mut checksum = None;
        if is_add && let Some(text) = flags.one("checksum")? {
            let other = |_| Fault::unsupported("with a checksum but sha256:DIGITS");
            checksum = Some(text.parse::<Digest>().map_err(other)?);
        }
        let mut documents = line.documents.iter();
        let mut sources = Vec::new();
        for word in words {
            if word.starts_with("<<")
                && let Some(document) = documents.next()
            {
                let text = match document.expands {
                    true => {
                        settings.expanding(|expander| expander.document(&document.content()))?
                    }
                    false => document.content(),
                };
                sources.push(CopySource::Text {
                    name: document.name.clone(),
                    text,
                });
                continue;
            }
            let path = settings.word(word)?;
            if is_add {
                refuse_git(&path)?;
            }
            sources.push(
                match path.starts_with("http://") || path.starts_with("https://") {
                    true if is_add => CopySource::Url {
                        url: path,
                        checksum,
                    },
                    true => {
                        return Err(Fault::invalid(
                            "the source of a COPY cannot be a URL: use ADD",
                        ));
                    }
                    false => CopySource::Path(path),
                },
            );
        }
        if checksum.is_some() && !matches!(sources[..], [CopySource::Url { .. }]) {
            return Err(Fault::invalid(
                "--checksum needs one source, which is a URL",
            ));
        }
        let destination = settings.word(destination)?;
        let copy = Self {
            origin,
            is_directory: ["", ".", ".."]
                .contains(&destination.rsplit('/').next().unwrap_or_default()),
            sources,
            destination: settings.absolute(&destination),
            owner: flags.one("chown")?,
            chmod: flags.one("chmod")?.map(|text| text.parse()).transpose()?,
            excludes: Ignore::of(flags.all("exclude").iter().map(String::as_str))?,
            keeps_parents: !is_add && flags.switch("parents")?.unwrap_or(false),
            is_linked: flags.switch("link")?.unwrap_or(false),
            unpacks: if is_add {
                flags.switch("unpack")?
            } else {
                Some(false)
            },
        };
        flags.finish().map(|()| copy)
    }
}
