//! nftables: its transactions here, and its kinds of objects in the modules.

mod chain;
mod map;
mod rule;
mod table;

use std::io;

use netlink_packet_core::NLM_F_ACK;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, nftables::NfTablesMessage as Message, none::ControlMessage,
};
pub use netlink_packet_netfilter::{
    NetfilterProtoFamily as Family, nftables::InetHookNumber as Hook,
};
use rustix::{io::Errno, net::netlink::NETFILTER};

pub use self::{
    chain::{Action, Chain, Listed},
    map::{Key, Map, Target},
    rule::{Rule, Side},
    table::Table,
};
use super::{Answer, Socket, answer::Value, unless};

/// The family, a version and a number.
const HEADER_BYTES: usize = 4;
/// The `nft` program reads no longer one.
pub const MAX_COMMENT_BYTES: usize = 128;

/// Its type, its length and a string, as the `nft` program stores a comment.
fn comment(text: &str) -> Vec<u8> {
    [&[0, text.len() as u8 + 1], text.as_bytes(), &[0]].concat()
}

fn read_comment(user_data: Value) -> String {
    match user_data.0 {
        [0, _, text @ ..] => Value(text).text(),
        _ => String::new(),
    }
}

/// Closing it soon after a deletion waits until the kernel has freed what was deleted.
pub struct Netfilter(Socket);

impl Netfilter {
    pub fn open() -> io::Result<Self> {
        Socket::open(Some(NETFILTER)).map(Self)
    }

    /// There is no answer about what does not exist.
    fn ask(&self, family: Family, question: Message, flags: u16) -> io::Result<Vec<Answer>> {
        let question = NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), question);
        Ok(unless(Errno::NOENT, self.0.request(question, flags))?.unwrap_or_default())
    }

    /// Makes all of the changes or none.
    fn commit(
        &self,
        family: Family,
        changes: impl IntoIterator<Item = (Message, u16)>,
    ) -> io::Result<()> {
        let [begin, end] = [ControlMessage::BatchBegin, ControlMessage::BatchEnd].map(|control| {
            let header = NetfilterHeader::new(Family::Unspec, 0, libc::NFNL_SUBSYS_NFTABLES as u16);
            (NetfilterMessage::new(header, control), 0)
        });
        let mut batch = vec![begin];
        batch.extend(changes.into_iter().map(|(change, flags)| {
            (
                NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), change),
                flags,
            )
        }));
        // A failure is reported unasked. Many acknowledgements would overflow the socket.
        match &mut batch[1..] {
            [] => return Ok(()),
            [.., (_, flags)] => *flags |= NLM_F_ACK,
        }
        batch.push(end);
        self.0.exchange(batch).map(drop)
    }
}
