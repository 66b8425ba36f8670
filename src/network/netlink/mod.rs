//! Requests to the kernel over netlink. It answers before a send returns, but may first wait for a
//! lock that the whole host shares, so no request runs on an engine's thread.

mod answer;
mod changes;
pub mod conntrack;
pub mod nftables;
mod route;
mod survey;
pub mod unix;

use std::{io, os::fd::OwnedFd};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    NetlinkSerializable,
};
use rustix::{
    io::Errno,
    net::{
        AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send,
        socket_with,
    },
};

use self::answer::Answer;
pub use self::{changes::Changes, route::Route, survey::Address};

/// The kernel fills no more than this at once.
const BUFFER_BYTES: usize = 32 << 10;
/// The sequence number of every request. The kernel repeats it when it announces the change.
const OWN_SEQUENCE: u32 = u32::from_be_bytes(*b"sort");

/// It belongs to the network namespace in which it was opened.
struct Socket(OwnedFd);

impl Socket {
    fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        Ok(Self(socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            protocol,
        )?))
    }

    fn request(&self, message: impl NetlinkSerializable, flags: u16) -> io::Result<Vec<Answer>> {
        let is_dump = flags & NLM_F_DUMP == NLM_F_DUMP;
        self.exchange([(message, if is_dump { flags } else { flags | NLM_F_ACK })])
    }

    /// Sends all in one datagram, and gives the answers or else the first error.
    fn exchange<T: NetlinkSerializable>(
        &self,
        messages: impl IntoIterator<Item = (T, u16)>,
    ) -> io::Result<Vec<Answer>> {
        let mut datagram = Vec::new();
        for (message, flags) in messages {
            let mut header = NetlinkHeader::default();
            header.flags = flags | NLM_F_REQUEST;
            header.sequence_number = OWN_SEQUENCE;
            let mut message = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(message));
            message.finalize();
            let start = datagram.len();
            datagram.resize(start + message.buffer_len().next_multiple_of(4), 0);
            message.serialize(&mut datagram[start..]);
        }
        send(&self.0, &datagram, SendFlags::empty())?;
        let mut answers = Vec::new();
        let mut refusal = None;
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let received = match recv(&self.0, &mut buffer[..], RecvFlags::DONTWAIT) {
                Ok((count, _)) => &buffer[..count],
                Err(Errno::AGAIN) => return refusal.map_or(Ok(answers), Err),
                Err(error) => return Err(error.into()),
            };
            for answer in Answer::all_in(received) {
                match answer.verdict() {
                    None => answers.push(answer),
                    Some(verdict) => refusal = refusal.or(verdict.err()),
                }
            }
        }
    }
}

/// `None` in place of the error `expected`.
pub fn unless<T>(expected: Errno, result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if Errno::from_io_error(&error) == Some(expected) => Ok(None),
        other => other.map(Some),
    }
}
