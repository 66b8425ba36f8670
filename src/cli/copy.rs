//! `sortie cp` and `sortie commit`: the files of a live container.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    str::FromStr,
};

use axum::body::Body;
use clap::Args;
use hyper::{Method, Request, Response, body::Incoming};
use rustix::fs::{Mode, OFlags};
use serde_json::json;

use super::{
    Error, Global, Result,
    client::{
        block_on,
        http::{Server, Trouble, escape},
    },
    print,
};
use crate::{
    api::{
        PathStat,
        transfer::{BodyReader, written_by},
    },
    files::{
        Owner, Settings,
        archive::{self, Budget, Ending, Entry, IdMaps, Packer, Sink, Tree, Walk},
        error::{self, Context},
        job::{COPIES, Job},
        refuse_special,
        root::name_in_archive,
    },
    image::Listing,
    spec::{Id, ValueError},
};

#[derive(Args)]
#[command(after_help = "Examples:\n  sortie commit setup task:ready")]
pub struct Commit {
    /// A running container of an image or a rootfs
    id: Id,
    /// The name of the new image
    name: String,
}

impl Commit {
    pub fn run(self, global: &Global) -> Result<ExitCode> {
        let (server, path) = (
            Server::new(global.path()?),
            format!("/v1/containers/{}/commit", self.id),
        );
        let image: Listing = block_on(async {
            Ok(server
                .ask(Method::POST, &path, &json!({"name": self.name}))
                .await?)
        })?;
        match global.json {
            true => print::json(&image)?,
            false => print::line(format_args!("{} {}", image.name, image.digest))?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args)]
#[command(
    after_help = "A source goes into a destination that is a directory, and otherwise takes its name. DIR/. \
stands\nfor what is in DIR, and - for a tar archive on stdin or stdout.\n\nExamples:\n  \
sortie cp fix.patch job-7:/testbed/\n  sortie cp job-7:/testbed/reports ./reports"
)]
pub struct Cp {
    /// Keep the owners of what is copied in [default: all is root's]
    #[arg(short, long)]
    archive: bool,
    /// ID:PATH or a path of the host
    source: Place,
    /// A path of the host, or ID:PATH
    destination: Place,
}

#[derive(Clone)]
enum Place {
    Host(PathBuf),
    Container(Id, PathBuf),
}

impl FromStr for Place {
    type Err = ValueError;

    /// As in Docker, a host path with a colon in it starts with `/` or `.`.
    fn from_str(text: &str) -> std::result::Result<Self, ValueError> {
        Ok(
            match text
                .split_once(':')
                .filter(|_| !text.starts_with(['/', '.']))
            {
                Some((id, path)) => Self::Container(id.parse()?, Path::new("/").join(path)),
                None => Self::Host(text.into()),
            },
        )
    }
}

impl Cp {
    pub fn run(self, global: &Global) -> Result<ExitCode> {
        let server = Server::new(global.path()?);
        block_on(async {
            match (self.source, self.destination) {
                (Place::Container(id, from), Place::Host(to)) => {
                    copy_out(&Remote { server, id }, &from, to).await
                }
                (Place::Host(from), Place::Container(id, to)) => {
                    copy_in(from, &Remote { server, id }, &to, self.archive).await
                }
                _ => Err(
                    "write one of the two paths as ID:PATH, and the other as a path of the host"
                        .into(),
                ),
            }
        })?;
        Ok(ExitCode::SUCCESS)
    }
}

struct Remote {
    server: Server,
    id: Id,
}

impl Remote {
    async fn ask(
        &self,
        method: Method,
        path: &Path,
        body: Body,
    ) -> std::result::Result<Response<Incoming>, Trouble> {
        let route = format!(
            "/v1/containers/{}/archive?path={}",
            self.id,
            escape(&path.to_string_lossy())
        );
        let request = Request::builder().method(method).uri(route).body(body);
        self.server
            .send(request.map_err(|error| Trouble::Other(error.to_string()))?)
            .await
    }
}

fn is_directory(response: &Response<Incoming>) -> bool {
    let stat = response
        .headers()
        .get(PathStat::HEADER)
        .and_then(PathStat::from_header);
    stat.is_some_and(|stat| stat.is_directory())
}

/// The directory to unpack in, and what the source is called there.
fn landing(
    from: &Path,
    is_tree: bool,
    to: &Path,
    to_is_directory: bool,
) -> Result<(PathBuf, PathBuf)> {
    if to_is_directory {
        return Ok((to.into(), name_in_archive(from).into()));
    }
    let wants_directory = to.as_os_str().as_encoded_bytes().ends_with(b"/") && !is_tree;
    match to.parent().zip(to.file_name()).filter(|_| !wants_directory) {
        Some((parent, name)) => Ok((Path::new(".").join(parent), name.into())),
        None => Err(format!("there is no directory {to:?}").into()),
    }
}

async fn copy_out(container: &Remote, from: &Path, to: PathBuf) -> Result {
    let response = container.ask(Method::GET, from, Body::empty()).await?;
    let is_tree = is_directory(&response);
    let mut input = BodyReader::new(Body::new(response.into_body()));
    if to == Path::new("-") {
        let work = move |_: &Job| {
            Ok(io::copy(&mut input, &mut io::stdout()).and_then(|_| io::stdout().flush()))
        };
        return COPIES.run(work, |_| {}).await?.map_err(Error::output);
    }
    refuse_special(&to)?;
    if is_tree && to.metadata().is_ok_and(|found| !found.is_dir()) {
        return Err(format!("cannot copy a directory onto the file {to:?}").into());
    }
    let (directory, name) = landing(from, is_tree, &to, to.is_dir())?;
    let given = name_in_archive(from).to_owned();
    let work = move |job: &Job| {
        let top = File::open(&directory).cannot("open", &directory)?;
        let (uid, gid) = (
            rustix::process::geteuid().as_raw(),
            rustix::process::getegid().as_raw(),
        );
        let mut budget = Budget::new(Settings::default().fetch_bound());
        let tree = Tree::live(
            top,
            &IdMaps::default(),
            Some(Owner { uid, gid }),
            &mut budget,
            job,
        )?;
        archive::unpack_tar(&mut input, Ending::Marked, tree.renaming(given, name))
    };
    Ok(COPIES.run(work, |_| {}).await?)
}

/// Makes every entry root's.
struct AsRoot<S>(S);

impl<S: Sink> Sink for AsRoot<&mut S> {
    fn put(&mut self, mut entry: Entry, content: Option<&File>) -> error::Result<()> {
        entry.attributes.owner = Owner::default();
        // Or another user's program would come to run as root.
        entry.attributes.mode &= !(libc::S_ISUID | libc::S_ISGID);
        self.0.put(entry, content)
    }
}

/// Writes the archive to send.
type Packing = Box<dyn FnOnce(&mut dyn Write, &Job) -> error::Result<()> + Send>;

fn from_stdin() -> Packing {
    Box::new(|output, _| {
        let copied = io::copy(&mut io::stdin(), output);
        copied.cannot("send", "-").map(drop)
    })
}

/// Also gives the directory to unpack it in.
async fn from_host(
    from: &Path,
    container: &Remote,
    to: &Path,
    keeps_owners: bool,
) -> Result<(PathBuf, Packing)> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let top = File::from(rustix::fs::open(from, flags, Mode::empty()).cannot("open", from)?);
    let is_tree = top.metadata().cannot("open", from)?.is_dir();
    // With the slash a link to a directory counts as one.
    let as_directory = to.join("");
    let ask = |method| container.ask(method, &as_directory, Body::empty());
    let to_is_directory = match ask(Method::HEAD).await {
        Err(Trouble::Status(status)) if status.is_client_error() => false,
        response => is_directory(&response?),
    };
    match landing(from, is_tree, to, to_is_directory) {
        Ok((directory, name)) => {
            let packing: Packing =
                Box::new(move |output, job| pack(top, &name, keeps_owners, output, job));
            Ok((directory, packing))
        }
        // The refusal of a `HEAD` has no body to say what is missing.
        Err(error) => Err(ask(Method::GET).await.err().map_or(error, Into::into)),
    }
}

async fn copy_in(from: PathBuf, container: &Remote, to: &Path, keeps_owners: bool) -> Result {
    let (directory, work) = match from == Path::new("-") {
        true => (to.into(), from_stdin()),
        false => from_host(&from, container, to, keeps_owners).await?,
    };
    let (outcome, mut packed) = tokio::sync::oneshot::channel();
    let body = written_by(async move |output| {
        let send = move |job: &Job| {
            let mut output = BufWriter::with_capacity(128 << 10, output);
            work(&mut output, job)?;
            output.flush().cannot("send", &from)
        };
        COPIES
            .run(send, |_| {})
            .await
            .inspect_err(|failure| drop(outcome.send(failure.clone())))
    });
    match (
        container.ask(Method::PUT, &directory, body).await,
        packed.try_recv(),
    ) {
        (Err(Trouble::Broken(_)), Ok(failure))
            if failure.errno.is_some() || failure.kind == crate::spec::FailureKind::Stalled =>
        {
            Err(failure.into())
        }
        (answer, _) => Ok(answer.map(drop)?),
    }
}

fn pack(
    top: File,
    name: &Path,
    keeps_owners: bool,
    output: &mut dyn Write,
    job: &Job,
) -> error::Result<()> {
    let (mut packer, ids) = (Packer::new(output), IdMaps::default());
    match keeps_owners {
        true => Walk::new(&mut packer, &ids, job).tree(top, name)?,
        false => Walk::new(&mut AsRoot(&mut packer), &ids, job).tree(top, name)?,
    }
    packer.finish().cannot("send", name).map(drop)
}
