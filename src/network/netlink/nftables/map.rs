//! Maps that say where a port of the host leads, and their entries.

use std::{
    io,
    net::{Ipv4Addr, SocketAddrV4},
};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL};
use netlink_packet_netfilter::nftables::{
    self as nft, DataAttribute, ListAttribute::Element, NfTablesMessage as Message,
    SetElementAttribute, SetElementList,
};

use super::{Answer, Family, HEADER_BYTES, Netfilter, Value, comment, read_comment};

/// The numbers by which the `nft` program knows the parts of a map, six bits each.
const ADDRESS_TYPE: u32 = 7;
const PROTOCOL_AND_PORT_TYPE: u32 = 12 << 6 | 13;
const ADDRESS_AND_PORT_TYPE: u32 = ADDRESS_TYPE << 6 | 13;
/// So many changes go into one transaction, whose request must fit the socket's buffer.
const AT_ONCE: usize = 256;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_DATA: u16 = 2;
const NFTA_SET_ELEM_USERDATA: u16 = 6;
const NFTA_DATA_VALUE: u16 = 1;

/// In a table of IPv4: from a protocol and a port, perhaps after an address, to an address and a port.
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
#[derive(PartialEq)]
pub struct Target {
    pub address: SocketAddrV4,
    pub comment: String,
}

fn port_word(port: u16) -> [u8; 4] {
    (u32::from(port) << 16).to_be_bytes()
}

impl Map {
    /// `id` tells it from the others of a transaction.
    pub(super) fn declaration(self, id: u32) -> Message {
        use nft::SetAttribute::{DataLen, DataType, Flags, Id, KeyLen, KeyType, Name, Table};
        let (kind, length) = match self.has_address {
            true => (ADDRESS_TYPE << 12 | PROTOCOL_AND_PORT_TYPE, 12),
            false => (PROTOCOL_AND_PORT_TYPE, 8),
        };
        let attributes = vec![
            Table(self.table.into()),
            Name(self.name.into()),
            Id(id),
            Flags(nft::SetFlags::Map),
            KeyType(kind),
            KeyLen(length),
            DataType(ADDRESS_AND_PORT_TYPE),
            DataLen(8),
        ];
        Message::NewSet(nft::SetMessage { attributes })
    }

    fn about(self, element: Option<Vec<SetElementAttribute>>) -> nft::SetElementMessage {
        let mut attributes = vec![
            SetElementList::Table(self.table.into()),
            SetElementList::Set(self.name.into()),
        ];
        attributes.extend(element.map(|parts| SetElementList::Elements(vec![Element(parts)])));
        nft::SetElementMessage { attributes }
    }

    fn entry(self, element: Value) -> Option<(Key, Target)> {
        let key = element.get(NFTA_SET_ELEM_KEY).get(NFTA_DATA_VALUE);
        let &[protocol, _, _, _, high, low, _, _] = key.0.last_chunk::<8>()?;
        let key = Key {
            map: self,
            address: key
                .bytes::<4>()
                .filter(|_| self.has_address)
                .unwrap_or_default()
                .into(),
            protocol,
            port: u16::from_be_bytes([high, low]),
        };
        let [address @ .., high, low] = element
            .get(NFTA_SET_ELEM_DATA)
            .get(NFTA_DATA_VALUE)
            .bytes::<6>()?;
        let target = Target {
            address: SocketAddrV4::new(address.into(), u16::from_be_bytes([high, low])),
            comment: read_comment(element.get(NFTA_SET_ELEM_USERDATA)),
        };
        Some((key, target))
    }

    fn entries_in(self, answers: &[Answer]) -> Vec<(Key, Target)> {
        let lists = answers.iter().map(|answer| answer.attributes(HEADER_BYTES));
        let elements = lists.flat_map(|list| list.get(NFTA_SET_ELEM_LIST_ELEMENTS).items());
        elements.filter_map(|element| self.entry(element)).collect()
    }
}

impl Key {
    fn element(&self, target: Option<&Target>) -> nft::SetElementMessage {
        let words = [
            self.address.octets(),
            [self.protocol, 0, 0, 0],
            port_word(self.port),
        ];
        let key = words[usize::from(!self.map.has_address)..].concat();
        let mut parts = vec![SetElementAttribute::Key(DataAttribute::Value(key))];
        if let Some(target) = target {
            let value = [
                target.address.ip().octets(),
                port_word(target.address.port()),
            ]
            .concat();
            parts.push(SetElementAttribute::Data(DataAttribute::Value(value)));
            parts.push(SetElementAttribute::UserData(comment(&target.comment)));
        }
        self.map.about(Some(parts))
    }
}

impl Netfilter {
    pub fn get(&self, key: &Key) -> io::Result<Option<Target>> {
        let answers = self.ask(Family::IPv4, Message::GetSetElement(key.element(None)), 0)?;
        Ok(key.map.entries_in(&answers).pop().map(|(_, target)| target))
    }

    pub fn entries(&self, map: Map) -> io::Result<Vec<(Key, Target)>> {
        let answers = self.ask(
            Family::IPv4,
            Message::GetSetElement(map.about(None)),
            NLM_F_DUMP,
        )?;
        Ok(map.entries_in(&answers))
    }

    /// In their order, adds the keys that have a target and removes the others.
    pub fn change(&self, entries: &[(Key, Option<Target>)]) -> io::Result<()> {
        let change = |(key, target): &(Key, Option<Target>)| match target {
            Some(target) => (
                Message::NewSetElement(key.element(Some(target))),
                NLM_F_CREATE | NLM_F_EXCL,
            ),
            None => (Message::DeleteSetElement(key.element(None)), 0),
        };
        entries
            .chunks(AT_ONCE)
            .try_for_each(|some| self.commit(Family::IPv4, some.iter().map(change)))
    }
}
