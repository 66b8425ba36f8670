//! Tables, rules and maps of nftables, and the connections that the kernel tracks.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr},
};

use netlink_packet_core::{
    DefaultNla, NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL,
};
pub use netlink_packet_netfilter::nftables::InetHookNumber as Hook;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    conntrack::{ConntrackAttribute, ConntrackMessage, ProtoTuple, Protocol, Tuple},
    nftables::{
        self as nft, DataAttribute::Value, Expressions, ListAttribute::Element,
        NfTablesMessage as Message, Operator, Register, SetElementAttribute, SetElementList,
    },
    none::ControlMessage,
};
use rustix::io::Errno;

use super::{Socket, unless};

/// Registers of four bytes that follow each other, as the parts of a map's key or value do.
const WORDS: [Register; 3] = [Register::Reg32_00, Register::Reg32_01, Register::Reg32_02];
const NETWORK_HEADER: u32 = libc::NFT_PAYLOAD_NETWORK_HEADER as u32;
const TRANSPORT_HEADER: u32 = libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32;
/// The numbers by which the `nft` program knows the parts of a map, six bits each.
const ADDRESS_TYPE: u32 = 7;
const PROTOCOL_AND_PORT_TYPE: u32 = 12 << 6 | 13;
const ADDRESS_AND_PORT_TYPE: u32 = ADDRESS_TYPE << 6 | 13;

#[derive(Clone, Copy)]
pub enum Side {
    From,
    To,
}

/// Matches, and then one action.
#[derive(Clone, Default)]
pub struct Rule(Vec<(&'static str, Expressions)>);

impl Rule {
    fn with(mut self, name: &'static str, expression: Expressions) -> Self {
        self.0.push((name, expression));
        self
    }

    /// An expression that the crate has no type for, and whose attributes are all numbers.
    fn numeric(self, name: &'static str, attributes: &[(u16, u32)]) -> Self {
        let attributes = attributes
            .iter()
            .map(|(kind, value)| DefaultNla::new(*kind, value.to_be_bytes().into()));
        self.with(
            name,
            Expressions::Other {
                expression_type: name.into(),
                attributes: attributes.collect(),
            },
        )
    }

    fn load(self, to: Register, base: u32, offset: u32, length: u32) -> Self {
        use nft::Payload::{Base, DestinationRegister, Len, Offset};
        self.with(
            "payload",
            Expressions::Payload(vec![
                DestinationRegister(to),
                Base(base),
                Offset(offset),
                Len(length),
            ]),
        )
    }

    fn load_address(self, side: Side) -> Self {
        self.load(
            WORDS[0],
            NETWORK_HEADER,
            match side {
                Side::From => 12,
                Side::To => 16,
            },
            4,
        )
    }

    fn load_meta(self, to: Register, key: nft::MetaKey) -> Self {
        self.with(
            "meta",
            Expressions::Meta(vec![
                nft::Meta::DestinationRegister(to),
                nft::Meta::Key(key),
            ]),
        )
    }

    fn mask<const N: usize>(self, mask: [u8; N]) -> Self {
        use nft::Bitwise::{DestinationRegister, Length, Mask, SourceRegister, Xor};
        let parts = vec![
            SourceRegister(WORDS[0]),
            DestinationRegister(WORDS[0]),
            Length(N as u32),
            Mask(Value(mask.into())),
            Xor(Value(vec![0; N])),
        ];
        self.with("bitwise", Expressions::Bitwise(parts))
    }

    fn compare(self, equal: bool, bytes: &[u8]) -> Self {
        use nft::Cmp::{Data, Op, SourceRegister};
        let operator = if equal {
            Operator::Equal
        } else {
            Operator::NotEqual
        };
        self.with(
            "cmp",
            Expressions::Cmp(vec![
                SourceRegister(WORDS[0]),
                Op(operator),
                Data(Value(bytes.into())),
            ]),
        )
    }

    /// Whether the address is `inside` the subnet.
    pub fn address(self, side: Side, inside: bool, (first, prefix): (Ipv4Addr, u8)) -> Self {
        self.load_address(side)
            .mask((u32::MAX << (32 - prefix)).to_be_bytes())
            .compare(inside, &first.octets())
    }

    /// For a table of IPv6: the packet comes from that subnet.
    pub fn source6(self, first: Ipv6Addr, prefix: u8) -> Self {
        self.load(WORDS[0], NETWORK_HEADER, 8, 16)
            .mask((u128::MAX << (128 - prefix)).to_be_bytes())
            .compare(true, &first.octets())
    }

    /// Whether the name of the interface `starts` so.
    pub fn interface(self, side: Side, starts: bool, start: &str) -> Self {
        let key = match side {
            Side::From => nft::MetaKey::Iifname,
            Side::To => nft::MetaKey::Oifname,
        };
        self.load_meta(WORDS[0], key)
            .compare(starts, start.as_bytes())
    }

    fn tracked(self, key: i32, bits: u32) -> Self {
        self.numeric("ct", &[(1, WORDS[0].into()), (2, key as u32)])
            .mask(bits.to_ne_bytes())
            .compare(false, &[0; 4])
    }

    /// `ct state established,related`
    pub fn established(self) -> Self {
        self.tracked(libc::NFT_CT_STATE, 0b110)
    }

    /// `ct status dnat`
    pub fn redirected(self) -> Self {
        self.tracked(libc::NFT_CT_STATUS, 1 << 5)
    }

    /// `fib daddr type local`
    pub fn for_this_host(self) -> Self {
        self.numeric("fib", &[(1, WORDS[0].into()), (2, 3), (3, 2)])
            .compare(true, &u32::from(libc::RTN_LOCAL).to_ne_bytes())
    }

    fn verdict(self, code: i32) -> Self {
        let verdict = nft::DataAttribute::Verdict(vec![nft::VerdictAttribute::Code(
            nft::Verdict::Other(code as u32),
        )]);
        let parts = vec![
            nft::Immediate::DestinationRegister(Register::Verdict),
            nft::Immediate::Data(verdict),
        ];
        self.with("immediate", Expressions::Immediate(parts))
    }

    pub fn accept(self) -> Self {
        self.verdict(libc::NF_ACCEPT)
    }

    pub fn discard(self) -> Self {
        self.verdict(libc::NF_DROP)
    }

    pub fn masquerade(self) -> Self {
        self.numeric("masq", &[])
    }

    /// To where `map` says, if it has the packet's port.
    pub fn redirect(self, map: Map) -> Self {
        use nft::Lookup::{DestinationRegister, Set, SourceRegister};
        let (rule, words) = match map.has_address {
            true => (self.load_address(Side::To), &WORDS[1..]),
            false => (self, &WORDS[..]),
        };
        let lookup = vec![
            Set(map.name.into()),
            SourceRegister(WORDS[0]),
            DestinationRegister(WORDS[0]),
        ];
        let nat = [
            (1, libc::NFT_NAT_DNAT as u32),
            (2, libc::NFPROTO_IPV4 as u32),
            (3, WORDS[0].into()),
            (5, WORDS[1].into()),
        ];
        rule.load_meta(words[0], nft::MetaKey::L4Proto)
            .load(words[1], TRANSPORT_HEADER, 2, 2)
            .with("lookup", Expressions::Lookup(lookup))
            .numeric("nat", &nat)
    }
}

/// From a protocol and a port, perhaps after an address, to an address and a port.
#[derive(Clone, Copy)]
pub struct Map {
    pub table: &'static str,
    pub name: &'static str,
    pub has_address: bool,
}

#[derive(Clone, Copy)]
pub struct Key {
    pub map: Map,
    pub address: Ipv4Addr,
    pub protocol: u8,
    pub port: u16,
}

/// Where a key leads.
pub struct Target {
    pub address: Ipv4Addr,
    pub port: u16,
    pub comment: String,
}

fn port_word(port: u16) -> [u8; 4] {
    (u32::from(port) << 16).to_be_bytes()
}

impl Key {
    fn element(&self, target: Option<&Target>) -> nft::SetElementMessage {
        let words = [
            self.address.octets(),
            [self.protocol, 0, 0, 0],
            port_word(self.port),
        ];
        let mut parts = vec![SetElementAttribute::Key(Value(
            words[usize::from(!self.map.has_address)..].concat(),
        ))];
        if let Some(Target {
            address,
            port,
            comment,
        }) = target
        {
            parts.push(SetElementAttribute::Data(Value(
                [address.octets(), port_word(*port)].concat(),
            )));
            // Its type, its length and a string, as the `nft` program stores a comment.
            parts.push(SetElementAttribute::UserData(
                [&[0, comment.len() as u8 + 1], comment.as_bytes(), &[0]].concat(),
            ));
        }
        let attributes = vec![
            SetElementList::Table(self.map.table.into()),
            SetElementList::Set(self.map.name.into()),
            SetElementList::Elements(vec![Element(parts)]),
        ];
        nft::SetElementMessage { attributes }
    }
}

fn target_of(element: &[SetElementAttribute]) -> Option<Target> {
    let mut value = None;
    let mut comment = None;
    for part in element {
        match part {
            SetElementAttribute::Data(Value(bytes)) => value = bytes.first_chunk().copied(),
            SetElementAttribute::UserData(bytes) => {
                comment = bytes.get(2..).and_then(|text| text.strip_suffix(&[0]))
            }
            _ => {}
        }
    }
    let [address @ .., high, low]: [u8; 6] = value?;
    let comment = String::from_utf8_lossy(comment.unwrap_or_default()).into();
    Some(Target {
        address: address.into(),
        port: u16::from_be_bytes([high, low]),
        comment,
    })
}

/// A table that is made whole or not at all.
pub struct Table {
    name: String,
    parts: Vec<(Message, u16)>,
}

fn table(name: &str) -> nft::TableMessage {
    nft::TableMessage {
        attributes: vec![nft::TableAttribute::Name(name.into())],
    }
}

impl Table {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            parts: vec![(Message::NewTable(table(name)), NLM_F_CREATE | NLM_F_EXCL)],
        }
    }

    pub fn map(mut self, map: Map) -> Self {
        use nft::SetAttribute::{DataLen, DataType, Flags, Id, KeyLen, KeyType, Name, Table};
        let (kind, length) = match map.has_address {
            true => (ADDRESS_TYPE << 12 | PROTOCOL_AND_PORT_TYPE, 12),
            false => (PROTOCOL_AND_PORT_TYPE, 8),
        };
        let attributes = vec![
            Table(self.name.clone()),
            Name(map.name.into()),
            Id(self.parts.len() as u32),
            Flags(nft::SetFlags::Map),
            KeyType(kind),
            KeyLen(length),
            DataType(ADDRESS_AND_PORT_TYPE),
            DataLen(8),
        ];
        self.parts.push((
            Message::NewSet(nft::SetMessage { attributes }),
            NLM_F_CREATE,
        ));
        self
    }

    /// `kind` is `filter` or `nat`.
    pub fn chain(
        mut self,
        name: &str,
        (kind, hook, priority): (&str, Hook, i32),
        rules: impl IntoIterator<Item = Rule>,
    ) -> Self {
        use nft::{
            ChainAttribute as Chain,
            ExpressionAttribute::{Data, Name},
            RuleAttribute,
        };
        let hook = vec![
            nft::Hook::Number(nft::HookNumber::Inet(hook)),
            nft::Hook::Priority(priority as u32),
        ];
        let attributes = vec![
            Chain::Table(self.name.clone()),
            Chain::Name(name.into()),
            Chain::Type(kind.into()),
            Chain::Hook(hook),
        ];
        self.parts.push((
            Message::NewChain(nft::ChainMessage { attributes }),
            NLM_F_CREATE,
        ));
        for Rule(expressions) in rules {
            let expressions = expressions
                .into_iter()
                .map(|(name, data)| Element(vec![Name(name.into()), Data(data)]));
            let attributes = vec![
                RuleAttribute::Table(self.name.clone()),
                RuleAttribute::Chain(name.into()),
                RuleAttribute::Expressions(expressions.collect()),
            ];
            self.parts.push((
                Message::NewRule(nft::RuleMessage { attributes }),
                NLM_F_CREATE | NLM_F_APPEND,
            ));
        }
        self
    }
}

/// For the tables of one family of addresses.
pub struct Netfilter(Socket, NetfilterProtoFamily);

impl Netfilter {
    /// For IPv4.
    pub fn open() -> io::Result<Self> {
        Ok(Self(
            Socket::open(Some(rustix::net::netlink::NETFILTER))?,
            NetfilterProtoFamily::IPv4,
        ))
    }

    pub fn open_for_ipv6() -> io::Result<Self> {
        Ok(Self(Self::open()?.0, NetfilterProtoFamily::IPv6))
    }

    fn message(&self, message: impl Into<NetfilterMessageInner>) -> NetfilterMessage {
        NetfilterMessage::new(NetfilterHeader::new(self.1, 0, 0), message)
    }

    fn commit(&self, changes: impl IntoIterator<Item = (Message, u16)>) -> io::Result<()> {
        let header = || {
            NetfilterHeader::new(
                NetfilterProtoFamily::Unspec,
                0,
                libc::NFNL_SUBSYS_NFTABLES as u16,
            )
        };
        let [begin, end] = [ControlMessage::BatchBegin, ControlMessage::BatchEnd]
            .map(|message| [(NetfilterMessage::new(header(), message), 0)]);
        let changes = changes
            .into_iter()
            .map(|(change, flags)| (self.message(change), flags | NLM_F_ACK));
        self.0
            .exchange(begin.into_iter().chain(changes).chain(end))
            .map(drop)
    }

    /// Leaves a table of that name as it is.
    pub fn ensure(&self, wanted: Table) -> io::Result<()> {
        // A transaction that fails takes far longer than a look.
        let found = self
            .0
            .request(self.message(Message::GetTable(table(&wanted.name))), 0);
        match unless(Errno::NOENT, found)? {
            Some(_) => Ok(()),
            None => unless(Errno::EXIST, self.commit(wanted.parts)).map(drop),
        }
    }

    pub fn remove_table(&self, name: &str) -> io::Result<()> {
        unless(
            Errno::NOENT,
            self.commit([(Message::DeleteTable(table(name)), 0)]),
        )
        .map(drop)
    }

    pub fn get(&self, key: &Key) -> io::Result<Option<Target>> {
        let answers = self
            .0
            .request(self.message(Message::GetSetElement(key.element(None))), 0);
        let Some(NetfilterMessageInner::NfTables(Message::NewSetElement(list))) =
            unless(Errno::NOENT, answers)?.and_then(|mut all| Some(all.pop()?.inner))
        else {
            return Ok(None);
        };
        Ok(list.attributes.iter().find_map(|part| match part {
            SetElementList::Elements(elements) => match elements.first()? {
                Element(parts) => target_of(parts),
                _ => None,
            },
            _ => None,
        }))
    }

    /// In one step, removes the keys `old` and adds `new`.
    pub fn replace(&self, old: &[Key], new: &[(Key, Target)]) -> io::Result<()> {
        let removals = old
            .iter()
            .map(|key| (Message::DeleteSetElement(key.element(None)), 0));
        let additions = new.iter().map(|(key, target)| {
            (
                Message::NewSetElement(key.element(Some(target))),
                NLM_F_CREATE | NLM_F_EXCL,
            )
        });
        self.commit(removals.chain(additions))
    }

    /// A flow of datagrams keeps the way that its first one took for as long as it goes on.
    pub fn forget_udp_flows(&self, ports: &[u16]) -> io::Result<()> {
        let is_wanted = |part: &Tuple| {
            matches!(part, Tuple::Proto(parts)
            if parts.contains(&ProtoTuple::Protocol(Protocol::Udp)) && ports.iter().any(|port| parts.contains(&ProtoTuple::DestinationPort(*port))))
        };
        for flow in self
            .0
            .request(self.message(ConntrackMessage::Get(Vec::new())), NLM_F_DUMP)?
        {
            if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(mut parts)) = flow.inner {
                parts.retain(|part| matches!(part, ConntrackAttribute::CtaTupleOrig(tuple) if tuple.iter().any(is_wanted)));
                // Without a tuple, the request would remove every flow of the host.
                if !parts.is_empty() {
                    unless(
                        Errno::NOENT,
                        self.0
                            .request(self.message(ConntrackMessage::Delete(parts)), 0),
                    )?;
                }
            }
        }
        Ok(())
    }
}
