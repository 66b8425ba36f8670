//! Receives files from a session. The client lists them all, and then sends the content of each
//! that it is asked for, several at a time.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Write},
    path::PathBuf,
};

use bollard_buildkit_proto::fsutil::types::{Packet, Stat, packet::PacketType};
use futures_util::stream;
use rustix::fs::Timespec;
use tokio::{runtime::Handle, sync::mpsc, time::timeout};
use tonic::{Status, Streaming};

use super::session::Session;
use crate::{
    api::transfer::STALL,
    build::{Answer, WantedFiles},
    files::{
        archive::{Attributes, Budget, Entry, Kind, Tree},
        error::{Context, Result, failure, printable},
        http::Bound,
        job::{COPIES, Job},
        reserve::Guarded,
    },
    spec::Size,
};

/// How many files may have been asked for and not yet be whole.
const AT_ONCE: usize = 32;

/// The bits of Go's `FileMode`.
const DIRECTORY: u32 = 1 << 31;
const SYMLINK: u32 = 1 << 27;
const FIFO: u32 = 1 << 25;
const DEVICE_SOCKET_OR_ODD: u32 = 1 << 26 | 1 << 24 | 1 << 21 | 1 << 19;
const SPECIAL_MODES: [(u32, u32); 3] = [(1 << 23, 0o4000), (1 << 22, 0o2000), (1 << 20, 0o1000)];

impl Session {
    pub async fn files(&self, wanted: WantedFiles, bound: Bound<Size>) -> super::Result<Answer> {
        let mut metadata = Vec::new();
        for (name, mark, values) in [
            ("dir-name", "dir-name-encoded", vec![wanted.source]),
            ("followpaths", "followpaths-encoded", wanted.paths),
            (
                "exclude-patterns",
                "exclude-patterns-encoded",
                wanted.excludes,
            ),
        ] {
            metadata.push((mark, "1".into()));
            metadata.extend(values.iter().map(|value| {
                (
                    name,
                    form_urlencoded::byte_serialize(value.as_bytes()).collect(),
                )
            }));
        }
        let (ours, mut to_send) = mpsc::channel(AT_ONCE + 1);
        let to_send = stream::poll_fn(move |context| to_send.poll_recv(context));
        let theirs = self
            .talk("/moby.filesync.v1.FileSync/DiffCopy", metadata, to_send)
            .await?;
        let mut sender = Sender {
            theirs,
            ours,
            runtime: Handle::current(),
        };
        let work = move |job: &Job| {
            let mut budget = Budget::new(bound);
            let mut tree = Tree::plain(&wanted.into, &mut budget, job)?;
            sender.copy_into(&mut tree).and_then(|()| tree.finish())
        };
        let received = COPIES.run(work, |_| {}).await;
        received
            .map(|()| Answer::Nothing)
            .map_err(|failure| Status::unknown(failure.within("the context").message))
    }
}

/// The client, for a thread that may block.
struct Sender {
    theirs: Streaming<Packet>,
    ours: mpsc::Sender<Packet>,
    runtime: Handle,
}

impl Sender {
    fn next(&mut self) -> Result<Packet> {
        match self
            .runtime
            .block_on(async { timeout(STALL, self.theirs.message()).await })
        {
            Ok(Ok(Some(packet))) if packet.r#type() == PacketType::PacketErr => {
                Err(failure(printable(&String::from_utf8_lossy(&packet.data))))
            }
            Ok(Ok(Some(packet))) => Ok(packet),
            Ok(Err(status)) => Err(failure(printable(status.message()))),
            _ => Err(failure("the client has stopped sending it")),
        }
    }

    fn send(&self, kind: PacketType, id: u32) {
        // There is room for all that can be under way. If the client has gone, the next read says so.
        let _ = self.ours.try_send(Packet {
            r#type: kind.into(),
            id,
            ..Packet::default()
        });
    }

    fn copy_into(&mut self, tree: &mut Tree) -> Result<()> {
        let (mut files, mut links) = (Vec::new(), Vec::new());
        for id in 0.. {
            let Some(stat) = self.next()?.stat else { break };
            let entry = entry_of(stat);
            match entry.kind {
                Kind::File { size: 1.. } => tree
                    .budget
                    .count_entry()
                    .map(|()| files.push((id, entry)))?,
                Kind::HardLink(_) => tree.budget.count_entry().map(|()| links.push(entry))?,
                _ => tree.add(entry, &mut io::empty())?,
            }
        }
        let mut files = files.into_iter();
        let mut open = HashMap::<u32, (File, Entry)>::new();
        loop {
            for (id, entry) in files.by_ref().take(AT_ONCE - open.len()) {
                let mut file = None;
                tree.add_file(&entry.path, 0o600, |_, new| {
                    new.try_clone()
                        .cannot("open", &entry.path)
                        .map(|it| file = Some(it))
                })?;
                open.extend(file.map(|file| (id, (file, entry))));
                self.send(PacketType::PacketReq, id);
            }
            if open.is_empty() {
                break;
            }
            let packet = self.next()?;
            let (file, entry) = open
                .get(&packet.id)
                .ok_or_else(|| failure("the client sends a file that was not asked for"))?;
            tree.budget.spend(packet.data.len() as u64)?;
            Guarded(file)
                .write_all(&packet.data)
                .cannot("write", &entry.path)?;
            if packet.data.is_empty() {
                // The client sends nothing for a file that it cannot open.
                if file.metadata().cannot("write", &entry.path)?.len() == 0 {
                    return Err(failure(format!("the client cannot read {:?}", entry.path)));
                }
                entry
                    .attributes
                    .apply(file, 0o400)
                    .cannot("set the attributes of", &entry.path)?;
                open.remove(&packet.id);
            }
        }
        links
            .into_iter()
            .try_for_each(|link| tree.add(link, &mut io::empty()))?;
        self.send(PacketType::PacketFin, 0);
        self.next().map(drop)
    }
}

fn entry_of(stat: Stat) -> Entry {
    let has = |bits| stat.mode & bits != 0;
    let link = PathBuf::from(&stat.linkname);
    let kind = match () {
        () if has(DIRECTORY) => Kind::Directory,
        () if has(SYMLINK) => Kind::Symlink(link),
        () if has(FIFO) => Kind::Fifo,
        () if has(DEVICE_SOCKET_OR_ODD) => Kind::Device,
        () if !stat.linkname.is_empty() => Kind::HardLink(link),
        () => Kind::File {
            size: stat.size.max(0) as u64,
        },
    };
    let special = SPECIAL_MODES
        .iter()
        .filter(|(go, _)| has(*go))
        .map(|(_, unix)| unix);
    let mut xattrs = Vec::from_iter(
        stat.xattrs
            .iter()
            .map(|(name, value)| (name.into(), value.clone())),
    );
    xattrs.sort();
    let attributes = Attributes {
        modified: Some(Timespec {
            tv_sec: stat.mod_time.div_euclid(1_000_000_000),
            tv_nsec: stat.mod_time.rem_euclid(1_000_000_000),
        }),
        xattrs,
        ..Attributes::with_mode(special.fold(stat.mode & 0o777, |mode, bit| mode | bit))
    };
    Entry {
        path: stat.path.into(),
        kind,
        attributes,
    }
}
