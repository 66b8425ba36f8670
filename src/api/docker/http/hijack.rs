//! A connection that stops being HTTP, and carries a process's input and output.

use std::{
    str::FromStr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use axum::response::{IntoResponse, Response};
use bytes::{Bytes, BytesMut};
use hyper::{StatusCode, header, upgrade::Upgraded};
use hyper_util::rt::TokioIo;
use rustix::net::SendFlags;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    sync::{mpsc, watch},
    time::{sleep, timeout},
};

use super::{Call, Output, Piece, body_of, websocket};
use crate::{
    api::{Takeover, reply},
    engine::exec::CHUNK_BYTES,
    output::Stream,
    sys,
};

/// How long output is held back for a client that has not read the head of the answer.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a client that has ended its input is checked for having gone altogether.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);

pub fn content_type(tty: bool, version: u8) -> &'static str {
    match tty || version < 42 {
        true => "application/vnd.docker.raw-stream",
        false => "application/vnd.docker.multiplexed-stream",
    }
}

/// Appends `parts` as one piece of output, which has a header unless it is a terminal's.
pub fn frame(into: &mut Vec<u8>, tty: bool, stream: Stream, parts: &[&[u8]]) {
    if !tty {
        into.extend([if stream == Stream::Stdout { 1 } else { 2 }, 0, 0, 0]);
        into.extend((parts.iter().map(|part| part.len()).sum::<usize>() as u32).to_be_bytes());
    }
    parts.iter().for_each(|part| into.extend_from_slice(part));
}

/// A frame that makes a client report `message` as an error of the server.
pub fn error_frame(message: &str) -> Vec<u8> {
    let length = (message.len() as u32).to_be_bytes();
    [&[3, 0, 0, 0], &length[..], message.as_bytes()].concat()
}

/// What ends an attachment to a terminal, such as `ctrl-p,ctrl-q`.
#[derive(Clone, Debug)]
pub struct DetachKeys(Vec<u8>);

#[derive(Debug, thiserror::Error)]
#[error("{0:.40?} is neither a character nor a key such as ctrl-p")]
pub struct BadKey(String);

impl Default for DetachKeys {
    fn default() -> Self {
        Self(vec![b'p' & 0x1f, b'q' & 0x1f])
    }
}

impl FromStr for DetachKeys {
    type Err = BadKey;

    fn from_str(text: &str) -> Result<Self, BadKey> {
        let key = |name: &str| match name.as_bytes() {
            [plain] => Ok(*plain),
            [
                b'c',
                b't',
                b'r',
                b'l',
                b'-',
                key @ (b'@'..=b'_' | b'a'..=b'z'),
            ] => Ok(key & 0x1f),
            b"DEL" => Ok(0x7f),
            _ => Err(BadKey(name.into())),
        };
        text.split(',').map(key).collect::<Result<_, _>>().map(Self)
    }
}

#[derive(Debug, PartialEq)]
pub enum Typed {
    Bytes(Bytes),
    End,
    Detach,
}

/// What a client sends.
pub struct Input {
    pieces: mpsc::Receiver<Bytes>,
    keys: Vec<u8>,
    /// How many of them have been typed, and are held back.
    matched: usize,
}

impl Input {
    /// One that has ended.
    pub fn none() -> Self {
        Self::channel().1
    }

    fn channel() -> (mpsc::Sender<Bytes>, Self) {
        let (sender, pieces) = mpsc::channel(1);
        (
            sender,
            Self {
                pieces,
                keys: Vec::new(),
                matched: 0,
            },
        )
    }

    pub fn detach_on(&mut self, DetachKeys(keys): DetachKeys) {
        self.keys = keys;
    }

    fn has_detached(&self) -> bool {
        self.matched > 0 && self.matched == self.keys.len()
    }

    pub async fn next(&mut self) -> Typed {
        while !self.has_detached() {
            let Some(piece) = self.pieces.recv().await else {
                return Typed::End;
            };
            if self.keys.is_empty() {
                return Typed::Bytes(piece);
            }
            let mut typed = Vec::new();
            for byte in piece {
                if self.keys[self.matched] != byte {
                    typed.extend(&self.keys[..std::mem::take(&mut self.matched)]);
                }
                match self.keys[self.matched] == byte {
                    true => self.matched += 1,
                    false => typed.push(byte),
                }
                if self.has_detached() {
                    break;
                }
            }
            if !typed.is_empty() {
                return Typed::Bytes(typed.into());
            }
        }
        Typed::Detach
    }
}

impl Call {
    /// Its messages have no headers that tell the streams apart.
    pub fn is_websocket(&self) -> bool {
        self.headers.contains_key(header::SEC_WEBSOCKET_KEY)
    }

    /// Lets `talk` have the connection, for HTTP/2.
    pub fn upgrade_to_http2<F: Future + Send>(
        self,
        talk: impl FnOnce(Upgraded) -> F + Send + 'static,
    ) -> super::Result {
        let asks = self
            .headers
            .get(header::UPGRADE)
            .is_some_and(|name| name == "h2c");
        let upgrade = self.upgrade.filter(|_| asks);
        let upgrade = upgrade
            .ok_or_else(|| super::Error::invalid("this route needs the header Upgrade: h2c"))?;
        tokio::spawn(async move {
            if let Ok(connection) = upgrade.await {
                talk(connection).await;
            }
        });
        let headers = [(header::CONNECTION, "Upgrade"), (header::UPGRADE, "h2c")];
        Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
    }

    /// Runs `session` to its end, whatever the client does. A client that asks for no upgrade
    /// gets the output as a body, unless it `has_input`.
    pub fn hijack<F: Future<Output = ()> + Send + 'static>(
        self,
        tty: bool,
        has_input: bool,
        session: impl FnOnce(Input, Output) -> F,
    ) -> Response {
        let ((typed, input), (output, written)) = (Input::channel(), Output::channel());
        tokio::spawn(session(input, output));
        let content_type = content_type(tty, self.version);
        let Some(upgrade) = self
            .upgrade
            .filter(|_| self.headers.contains_key(header::UPGRADE))
        else {
            if !has_input {
                return reply::typed(content_type, body_of(written));
            }
            let mut response = [(header::CONTENT_TYPE, content_type)].into_response();
            let taken = Takeover::ask(&mut response);
            tokio::spawn(async move {
                if let Some((socket, unread)) = taken.await {
                    relay(socket, unread, typed, written).await;
                }
            });
            return response;
        };
        if let Some(key) = self.headers.get(header::SEC_WEBSOCKET_KEY) {
            return websocket::accept(key.as_bytes(), upgrade, typed, written);
        }
        tokio::spawn(async move {
            if let Ok(Ok(parts)) = upgrade.await.map(|it| it.downcast::<TokioIo<UnixStream>>()) {
                relay(parts.io.into_inner(), parts.read_buf, typed, written).await;
            }
        });
        let headers = [
            (header::CONTENT_TYPE, content_type),
            (header::CONNECTION, "Upgrade"),
            (header::UPGRADE, "tcp"),
        ];
        (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
    }
}

async fn relay(
    mut socket: UnixStream,
    mut piece: Bytes,
    typed: mpsc::Sender<Bytes>,
    mut written: mpsc::Receiver<Piece>,
) {
    let (mut reader, mut writer) = socket.split();
    let (input_ends, mut input_has_ended) = watch::channel(false);
    let has_typed = AtomicBool::new(false);
    let input = async {
        loop {
            if !piece.is_empty() {
                has_typed.store(true, Relaxed);
                let _ = typed.send(piece).await;
            }
            let mut buffer = BytesMut::new();
            if reader.readable().await.is_ok() {
                buffer.reserve(CHUNK_BYTES);
            }
            match reader.read_buf(&mut buffer).await {
                Ok(1..) => piece = buffer.freeze(),
                _ => break drop(typed),
            }
        }
        input_ends.send_replace(true);
        while rustix::net::send(reader.as_ref(), &[], SendFlags::NOSIGNAL).is_ok() {
            sleep(PROBE_INTERVAL).await;
        }
    };
    let output = async {
        let mut next = written.recv().await;
        // Docker's SDK for Python loses whatever arrives in the same read as the head.
        let (began, mut pause) = (Instant::now(), Duration::from_millis(1));
        while next.is_some()
            && sys::net::has_unsent(writer.as_ref())
            && began.elapsed() < HEAD_TIMEOUT
        {
            sleep(pause).await;
            pause = (pause * 2).min(HEAD_TIMEOUT / 200);
        }
        while let Some(Ok(bytes)) = next
            && writer.write_all(&bytes).await.is_ok()
        {
            next = written.recv().await;
        }
        // A close with input unread would reset the connection under the client's last read, and
        // one that is still writing would get an error in place of its command's exit code.
        if writer.shutdown().await.is_ok()
            && (sys::net::has_unsent(writer.as_ref()) || has_typed.load(Relaxed))
        {
            let _ = timeout(HEAD_TIMEOUT, input_has_ended.wait_for(|has| *has)).await;
        }
    };
    tokio::select! {
        () = input => {}
        () = output => {}
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn the_detach_keys_are_found_however_the_input_is_cut() {
        let (mut random, text) = (fastrand::Rng::with_seed(1), b"a\x10b\x10\x10\x11c");
        for _ in 0..200 {
            let ((sender, mut input), mut rest, mut passed) =
                (Input::channel(), &text[..], Vec::new());
            input.detach_on("ctrl-p,ctrl-q".parse().unwrap());
            loop {
                match input.next().now_or_never() {
                    Some(Typed::Bytes(bytes)) => passed.extend(bytes),
                    Some(end) => break assert_eq!(end, Typed::Detach),
                    None => sender
                        .try_send(
                            rest.split_off(..random.usize(1..=rest.len()))
                                .unwrap()
                                .into(),
                        )
                        .unwrap(),
                }
            }
            assert_eq!(passed, b"a\x10b\x10");
        }
        assert!("ctrl-1".parse::<DetachKeys>().is_err());
    }
}
