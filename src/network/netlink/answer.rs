//! A message from the kernel.
//!
//! Links, addresses and nftables objects are read attribute by attribute. Their crates decode a message whole, at
//! a cost that grows with the square of its size, and fail on any part that a newer kernel has changed.

use std::io;

use netlink_packet_core::{
    NLMSG_DONE, NLMSG_ERROR, NetlinkDeserializable, NetlinkMessage, NetlinkPayload, NlasIterator,
};

const HEADER_BYTES: usize = 16;

pub struct Answer(Vec<u8>);

impl Answer {
    /// The last may be cut short: an error repeats the whole request.
    pub fn all_in(mut datagram: &[u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let length = u32::from_ne_bytes(*datagram.first_chunk()?) as usize;
            let length = length.max(HEADER_BYTES);
            let answer = Self(datagram.get(..length).unwrap_or(datagram).into());
            datagram = datagram
                .get(length.next_multiple_of(4)..)
                .unwrap_or_default();
            Some(answer)
        })
    }

    /// What follows the header of netlink itself.
    pub fn payload(&self) -> &[u8] {
        self.0.get(HEADER_BYTES..).unwrap_or_default()
    }

    /// What came of a request, if this is the message that ends its answer.
    pub fn verdict(&self) -> Option<io::Result<()>> {
        let kind = u16::from_ne_bytes(*self.0.get(4..)?.first_chunk()?);
        let code = self
            .payload()
            .first_chunk()
            .copied()
            .map_or(0, i32::from_ne_bytes);
        [NLMSG_ERROR, NLMSG_DONE]
            .contains(&kind)
            .then(|| match code {
                0.. => Ok(()),
                _ => Err(io::Error::from_raw_os_error(-code)),
            })
    }

    pub fn decode<T: NetlinkDeserializable>(&self) -> Option<T> {
        match NetlinkMessage::deserialize(&self.0).ok()?.payload {
            NetlinkPayload::InnerMessage(message) => Some(message),
            _ => None,
        }
    }

    /// Those that follow the protocol's own header, which has `header_bytes`.
    pub fn attributes(&self, header_bytes: usize) -> Value<'_> {
        Value(self.payload().get(header_bytes..).unwrap_or_default())
    }
}

/// The value of an attribute, which may be more attributes. That of a missing one is empty.
#[derive(Clone, Copy, Default)]
pub struct Value<'a>(pub &'a [u8]);

impl<'a> Value<'a> {
    fn parts(self) -> impl Iterator<Item = (u16, Self)> {
        let parts = NlasIterator::new(self.0).map_while(Result::ok);
        parts.map(|part| {
            let value = 4..usize::from(part.length());
            (part.kind(), Self(&part.into_inner()[value]))
        })
    }

    pub fn items(self) -> impl Iterator<Item = Self> {
        self.parts().map(|(_, value)| value)
    }

    pub fn get(self, kind: u16) -> Self {
        let found = self.parts().find(|(own, _)| *own == kind);
        found.map(|(_, value)| value).unwrap_or_default()
    }

    pub fn bytes<const N: usize>(self) -> Option<[u8; N]> {
        self.0.first_chunk().copied()
    }

    /// Up to its first NUL.
    pub fn text(self) -> String {
        let text = self.0.split(|byte| *byte == 0).next();
        String::from_utf8_lossy(text.unwrap_or_default()).into()
    }
}
