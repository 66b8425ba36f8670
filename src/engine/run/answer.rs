//! Writes the answer to a run as JSON, a part at a time, so that it is never whole in memory.

use std::{cell::RefCell, io, ops::Range, sync::Arc, time::Duration};

use base64::{Engine as _, engine::general_purpose::STANDARD};
use serde::Serialize;
use tokio::{io::AsyncWriteExt, net::unix::WriteHalf, task::yield_now, time::timeout};

use super::{Member, Notice, Summary};
use crate::{
    engine::{Engine, wire},
    output::Spool,
    spec::Status,
};

/// What is encoded at once. It is a multiple of three, so base64 needs no padding in between.
const CHUNK_BYTES: u64 = 3 << 13;
const PART_BYTES: usize = 48 << 10;
/// How a status without collected files ends. An answer goes on in its place.
const EMPTY_LAST_FIELD: &[u8] = br#","collected":{}}"#;
/// An answer of which nothing is taken for so many seconds is given up.
const STALL_SECONDS: u32 = 60;

pub struct Answer<'a> {
    engine: &'a Engine,
    socket: WriteHalf<'a>,
    /// What goes before the next part.
    head: Vec<u8>,
    json: Vec<u8>,
}

/// Reads some of a spool.
type Source<'a> = &'a dyn Fn(&mut [u8], u64) -> io::Result<()>;

/// The next chunk of `rest`.
fn read(source: Source, rest: &Range<u64>) -> io::Result<Vec<u8>> {
    let mut chunk = vec![0; (rest.end - rest.start).min(CHUNK_BYTES) as usize];
    source(&mut chunk, rest.start).map(|()| chunk)
}

/// The text in a chunk, without a character that the next one completes.
fn text_of(chunk: &[u8], is_last: bool) -> Option<&str> {
    match str::from_utf8(chunk) {
        Ok(text) => Some(text),
        Err(error) if is_last || error.error_len().is_some() => None,
        Err(error) => str::from_utf8(&chunk[..error.valid_up_to()]).ok(),
    }
}

async fn is_text(source: Source<'_>, mut rest: Range<u64>) -> io::Result<bool> {
    loop {
        let is_last = rest.end - rest.start <= CHUNK_BYTES;
        match text_of(&read(source, &rest)?, is_last).map(str::len) {
            Some(length) if !is_last => rest.start += length as u64,
            last => return Ok(last.is_some()),
        }
        yield_now().await;
    }
}

impl<'a> Answer<'a> {
    pub fn new(engine: &'a Engine, socket: WriteHalf<'a>) -> Self {
        let (head, json) = Default::default();
        Self {
            engine,
            socket,
            head,
            json,
        }
    }

    pub async fn tell(&mut self, notice: &Notice) -> io::Result<()> {
        wire::push_line(&mut self.head, notice)?;
        self.write().await
    }

    async fn write(&mut self) -> io::Result<()> {
        let bytes = std::mem::take(&mut self.head);
        let (mut rest, mut waited) = (&bytes[..], 0);
        while !rest.is_empty() {
            match timeout(Duration::from_secs(1), self.socket.write(rest)).await {
                Ok(written) => (rest, waited) = (&rest[written?..], 0),
                Err(late) if waited == STALL_SECONDS || self.engine.shutting_down.get() => {
                    return Err(late.into());
                }
                Err(_) => waited += 1,
            }
        }
        Ok(())
    }

    async fn flush(&mut self, is_last: bool) -> io::Result<()> {
        wire::push_line(
            &mut self.head,
            &Notice::Part {
                bytes: self.json.len(),
                is_last,
            },
        )?;
        self.head.extend(std::mem::take(&mut self.json));
        self.write().await
    }

    fn push(&mut self, text: &str) {
        self.json.extend_from_slice(text.as_bytes());
    }

    /// Starts a member of the object that is open.
    fn key(&mut self, name: &str) -> io::Result<()> {
        if self.json.last() != Some(&b'{') {
            self.push(",");
        }
        serde_json::to_writer(&mut self.json, name)?;
        self.push(":");
        Ok(())
    }

    fn field(&mut self, name: &str, value: impl Serialize) -> io::Result<()> {
        self.key(name)?;
        Ok(serde_json::to_writer(&mut self.json, &value)?)
    }

    /// Without `ended` there is one member, whose status is all the answer.
    pub async fn send(&mut self, members: &[Member], ended: Option<&Vec<&str>>) -> io::Result<()> {
        let statuses = Vec::from_iter(
            members
                .iter()
                .map(|it| it.container.record(self.engine).status),
        );
        let summary = |it: &Status| Summary {
            outcome: it.outcome,
            times: it.times.clone(),
        };
        wire::push_line(
            &mut self.head,
            &Notice::Ended(statuses.iter().map(summary).collect()),
        )?;
        self.push(if ended.is_some() {
            r#"{"containers":{"#
        } else {
            ""
        });
        for (member, status) in members.iter().zip(statuses) {
            ended.map_or(Ok(()), |_| self.key(&member.name))?;
            self.status(status, member).await?;
        }
        if let Some(ended) = ended {
            self.push("}");
            self.field("ended", ended)?;
            self.push("}");
        }
        self.push("\n");
        self.flush(true).await
    }

    async fn status(&mut self, mut status: Status, member: &Member) -> io::Result<()> {
        // The client knows what it has sent.
        let spec = Arc::make_mut(&mut status.spec);
        (spec.files, spec.stdin) = Default::default();
        status.id = spec.id.clone().unwrap_or(status.id);
        let collected = std::mem::take(&mut status.collected);
        serde_json::to_writer(&mut self.json, &status)?;
        let open = self.json.strip_suffix(EMPTY_LAST_FIELD);
        let open = open.ok_or_else(|| io::Error::other("a status must end with `collected`"))?;
        self.json.truncate(open.len());
        for (name, spool) in ["stdout", "stderr"]
            .into_iter()
            .zip(&member.gathered.streams)
        {
            let (spool, size): (&RefCell<Spool>, _) = (spool, spool.borrow().size());
            self.content(
                name,
                &|buffer, at| spool.borrow().read_at(buffer, at),
                0..size,
            )
            .await?;
        }
        self.key("collected")?;
        self.push("{");
        let files = &member.gathered.files;
        let inline = files
            .borrow()
            .as_ref()
            .map(|(places, _)| places.clone())
            .unwrap_or_default();
        let mut blobs = collected
            .iter()
            .filter(|(name, _)| !inline.contains_key(*name));
        blobs.try_for_each(|(name, blob)| self.field(name, blob))?;
        let source = |buffer: &mut [u8], at| {
            files
                .borrow()
                .as_ref()
                .map_or(Ok(()), |(_, spool)| spool.read_at(buffer, at))
        };
        for (name, place) in inline {
            self.content(&name, &source, place).await?;
        }
        self.push("}}");
        Ok(())
    }

    async fn content(
        &mut self,
        name: &str,
        source: Source<'_>,
        mut rest: Range<u64>,
    ) -> io::Result<()> {
        let is_text = is_text(source, rest.clone()).await?;
        self.key(name)?;
        self.push(if is_text {
            r#"{"text":""#
        } else {
            r#"{"base64":""#
        });
        while !rest.is_empty() {
            let chunk = read(source, &rest)?;
            let taken = match text_of(&chunk, false).filter(|_| is_text) {
                Some(text) => {
                    let quoted = serde_json::to_string(text)?;
                    self.push(&quoted[1..quoted.len() - 1]);
                    text.len()
                }
                None => {
                    self.push(&STANDARD.encode(&chunk));
                    chunk.len()
                }
            };
            rest.start += taken as u64;
            drop(chunk);
            if self.json.len() >= PART_BYTES {
                self.flush(false).await?;
                // Other containers have limits to be kept meanwhile.
                yield_now().await;
            }
        }
        self.push("\"}");
        Ok(())
    }
}
