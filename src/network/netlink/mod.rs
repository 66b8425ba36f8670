//! Requests to the kernel over netlink. It answers before a send returns, but may first wait for a
//! lock that the whole host shares, so none of this runs on an engine's thread.

pub mod nftables;
mod route;
pub mod unix;

use std::{io, os::fd::OwnedFd};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage,
    NetlinkPayload, NetlinkSerializable,
};
use rustix::{
    io::Errno,
    net::{
        AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send,
        socket_with,
    },
};

pub use route::Route;

/// The kernel fills no more than this at once.
const BUFFER_BYTES: usize = 32 << 10;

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

    fn request<T>(&self, message: T, flags: u16) -> io::Result<Vec<T>>
    where
        T: NetlinkSerializable + NetlinkDeserializable,
    {
        let is_dump = flags & NLM_F_DUMP == NLM_F_DUMP;
        self.exchange([(message, if is_dump { flags } else { flags | NLM_F_ACK })])
    }

    /// Sends all in one datagram, and gives the answers or else the first error.
    fn exchange<T>(&self, messages: impl IntoIterator<Item = (T, u16)>) -> io::Result<Vec<T>>
    where
        T: NetlinkSerializable + NetlinkDeserializable,
    {
        let mut datagram = Vec::new();
        for (message, flags) in messages {
            let mut header = NetlinkHeader::default();
            header.flags = flags | NLM_F_REQUEST;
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
            let mut rest = match recv(&self.0, &mut buffer[..], RecvFlags::DONTWAIT) {
                Ok((count, _)) => &buffer[..count],
                Err(Errno::AGAIN) => return refusal.map_or(Ok(answers), Err),
                Err(error) => return Err(error.into()),
            };
            while !rest.is_empty() {
                let message = NetlinkMessage::<T>::deserialize(rest).map_err(io::Error::other)?;
                rest = rest
                    .get((message.header.length as usize).next_multiple_of(4)..)
                    .unwrap_or_default();
                match message.payload {
                    NetlinkPayload::InnerMessage(answer) => answers.push(answer),
                    NetlinkPayload::Error(error) if error.code.is_some() => {
                        refusal = refusal.or(Some(error.to_io()))
                    }
                    _ => {}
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
