//! Builds a rule, from the same expressions as the `nft` program would, so that it can print the rule
//! and read it back.

use std::net::{Ipv4Addr, SocketAddrV4};

use ipnet::IpNet;
use netlink_packet_core::DefaultNla;
use netlink_packet_netfilter::nftables::{
    self as nft, DataAttribute::Value, ExpressionAttribute, Expressions, ListAttribute, Operator,
    Register, RuleAttribute,
};

use super::{Map, comment};

/// Registers of four bytes that follow each other, as the parts of a map's key or value do.
const WORDS: [Register; 3] = [Register::Reg32_00, Register::Reg32_01, Register::Reg32_02];
const NETWORK_HEADER: u32 = libc::NFT_PAYLOAD_NETWORK_HEADER as u32;
const TRANSPORT_HEADER: u32 = libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32;

#[derive(Clone, Copy)]
pub enum Side {
    From,
    To,
}

/// Matches, and then one action.
#[derive(Clone, Default)]
pub struct Rule(pub(super) Vec<ListAttribute<ExpressionAttribute>>);

impl Rule {
    pub(super) fn attributes(
        self,
        table: &str,
        chain: &str,
        note: Option<&str>,
    ) -> Vec<RuleAttribute> {
        let mut attributes = vec![
            RuleAttribute::Table(table.into()),
            RuleAttribute::Chain(chain.into()),
            RuleAttribute::Expressions(self.0),
        ];
        attributes.extend(note.map(comment).map(RuleAttribute::UserData));
        attributes
    }

    fn with(mut self, expression: Expressions) -> Self {
        self.0.push(expression.into());
        self
    }

    /// An expression that the crate has no type for, and whose attributes are all numbers.
    fn numeric(self, name: &'static str, attributes: &[(u16, u32)]) -> Self {
        let attributes = attributes
            .iter()
            .map(|(kind, value)| DefaultNla::new(*kind, value.to_be_bytes().into()));
        self.with(Expressions::Other {
            expression_type: name.into(),
            attributes: attributes.collect(),
        })
    }

    fn load(self, to: Register, base: u32, offset: u32, length: u32) -> Self {
        use nft::Payload::{Base, DestinationRegister, Len, Offset};
        self.with(Expressions::Payload(vec![
            DestinationRegister(to),
            Base(base),
            Offset(offset),
            Len(length),
        ]))
    }

    fn load_address(self, side: Side, bytes: u32) -> Self {
        let source = if bytes == 4 { 12 } else { 8 };
        let offset = match side {
            Side::From => source,
            Side::To => source + bytes,
        };
        self.load(WORDS[0], NETWORK_HEADER, offset, bytes)
    }

    fn load_meta(self, to: Register, key: nft::MetaKey) -> Self {
        self.with(Expressions::Meta(vec![
            nft::Meta::DestinationRegister(to),
            nft::Meta::Key(key),
        ]))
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
        self.with(Expressions::Bitwise(parts))
    }

    fn compare(self, equal: bool, bytes: &[u8]) -> Self {
        use nft::Cmp::{Data, Op, SourceRegister};
        let operator = if equal {
            Operator::Equal
        } else {
            Operator::NotEqual
        };
        self.with(Expressions::Cmp(vec![
            SourceRegister(WORDS[0]),
            Op(operator),
            Data(Value(bytes.into())),
        ]))
    }

    /// Whether the address is `inside` the subnet, which is of the table's family.
    pub fn address(self, side: Side, inside: bool, subnet: impl Into<IpNet>) -> Self {
        match subnet.into() {
            IpNet::V4(subnet) => self
                .load_address(side, 4)
                .mask(subnet.netmask().octets())
                .compare(inside, &subnet.network().octets()),
            IpNet::V6(subnet) => self
                .load_address(side, 16)
                .mask(subnet.netmask().octets())
                .compare(inside, &subnet.network().octets()),
        }
    }

    /// Whether the interface has that `name`, which may end in `*` for any rest.
    pub fn interface(self, side: Side, has: bool, name: &str) -> Self {
        let key = match side {
            Side::From => nft::MetaKey::Iifname,
            Side::To => nft::MetaKey::Oifname,
        };
        let compared = match name.strip_suffix('*') {
            Some(start) => start.into(),
            None => format!("{name:\0<16}"),
        };
        self.load_meta(WORDS[0], key)
            .compare(has, compared.as_bytes())
    }

    /// `tcp dport PORT`, or the same for another protocol.
    pub fn port(self, protocol: u8, port: u16) -> Self {
        self.load_meta(WORDS[0], nft::MetaKey::L4Proto)
            .compare(true, &[protocol])
            .load(WORDS[0], TRANSPORT_HEADER, 2, 2)
            .compare(true, &port.to_be_bytes())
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

    fn set(self, register: Register, data: nft::DataAttribute) -> Self {
        use nft::Immediate::{Data, DestinationRegister};
        self.with(Expressions::Immediate(vec![
            DestinationRegister(register),
            Data(data),
        ]))
    }

    fn verdict(self, code: i32) -> Self {
        let code = nft::VerdictAttribute::Code(nft::Verdict::Other(code as u32));
        self.set(Register::Verdict, nft::DataAttribute::Verdict(vec![code]))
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

    /// `snat to ADDRESS`
    pub fn send_from(self, address: Ipv4Addr) -> Self {
        let nat = [
            (1, libc::NFT_NAT_SNAT as u32),
            (2, libc::NFPROTO_IPV4 as u32),
            (3, WORDS[0].into()),
        ];
        self.set(WORDS[0], Value(address.octets().into()))
            .numeric("nat", &nat)
    }

    /// To the IPv4 address and the port that are in the first two registers.
    fn translate(self) -> Self {
        let nat = [
            (1, libc::NFT_NAT_DNAT as u32),
            (2, libc::NFPROTO_IPV4 as u32),
            (3, WORDS[0].into()),
            (5, WORDS[1].into()),
        ];
        self.numeric("nat", &nat)
    }

    pub fn redirect_to(self, target: SocketAddrV4) -> Self {
        self.set(WORDS[0], Value(target.ip().octets().into()))
            .set(WORDS[1], Value(target.port().to_be_bytes().into()))
            .translate()
    }

    /// To where `map` says, if it has the packet's port.
    pub fn redirect(self, map: Map) -> Self {
        use nft::Lookup::{DestinationRegister, Set, SourceRegister};
        let (rule, words) = match map.has_address {
            true => (self.load_address(Side::To, 4), &WORDS[1..]),
            false => (self, &WORDS[..]),
        };
        let lookup = vec![
            Set(map.name.into()),
            SourceRegister(WORDS[0]),
            DestinationRegister(WORDS[0]),
        ];
        rule.load_meta(words[0], nft::MetaKey::L4Proto)
            .load(words[1], TRANSPORT_HEADER, 2, 2)
            .with(Expressions::Lookup(lookup))
            .translate()
    }
}
