//! Reads a question, and writes its answer.
//!
//! The bytes come from a container, and this runs as the host's root. So it reads the one question and
//! the size that the client can take, and no other part of DNS.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

const HEADER_BYTES: usize = 12;
/// What fits a datagram, unless the client offers more.
const LEAST_ROOM: usize = 512;
const MAX_LABEL_BYTES: usize = 63;
const MAX_NAME_BYTES: usize = 253;
const TYPE_A: u16 = 1;
const TYPE_PTR: u16 = 12;
const TYPE_AAAA: u16 = 28;
/// The root's name, the type OPT, room for 4,096 bytes, and no flag or option.
const EDNS: [u8; 11] = [0, 0, 41, 16, 0, 0, 0, 0, 0, 0, 0];

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Datagram,
    Stream,
}

#[derive(Clone, Copy)]
pub enum Code {
    Ok = 0,
    ServerFailure = 2,
    NoSuchName = 3,
    Refused = 5,
}

pub enum Record {
    Address(IpAddr),
    /// In the form that [`encode_name`] gives.
    Name(Vec<u8>),
}

/// `None` if DNS cannot carry it.
pub fn encode_name(name: &str) -> Option<Vec<u8>> {
    let mut encoded = Vec::new();
    for label in name.split('.') {
        encoded
            .push(Some(label.len()).filter(|length| (1..=MAX_LABEL_BYTES).contains(length))? as u8);
        encoded.extend(label.bytes());
    }
    encoded.push(0);
    (name.len() <= MAX_NAME_BYTES).then_some(encoded)
}

/// Whether another server may know better than the one that gave `answer`.
pub fn is_failure(answer: &[u8]) -> bool {
    let failures = [Code::ServerFailure as u8, Code::Refused as u8];
    answer
        .get(3)
        .is_none_or(|flags| failures.contains(&(flags & 0xf)))
}

pub struct Question<'a> {
    /// The header and the question.
    start: &'a [u8],
    /// In lower case.
    pub name: String,
    kind: u16,
    /// The size of datagram that the client has offered to take.
    offer: Option<u16>,
}

impl<'a> Question<'a> {
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let (&[_, _, flags, _, 0, 1, ..], mut rest) =
            message.split_first_chunk::<HEADER_BYTES>()?
        else {
            return None;
        };
        let mut labels = Vec::new();
        while let (&length @ 1..64, after) = rest.split_first()? {
            let (label, after) = after.split_at_checked(length.into())?;
            labels.push(String::from_utf8_lossy(label).to_ascii_lowercase());
            rest = after;
        }
        let (&[0, high, low, _, _], rest) = rest.split_first_chunk()? else {
            return None;
        };
        let question = Self {
            start: &message[..message.len() - rest.len()],
            name: labels.join("."),
            kind: u16::from_be_bytes([high, low]),
            offer: match *rest {
                [0, 0, 41, high, low, ..] => Some(u16::from_be_bytes([high, low])),
                _ => None,
            },
        };
        (flags & 0xf8 == 0 && question.name.len() <= MAX_NAME_BYTES).then_some(question)
    }

    /// The address whose name it asks for.
    pub fn reverse(&self) -> Option<IpAddr> {
        if self.kind != TYPE_PTR {
            return None;
        }
        if let Some(backwards) = self.name.strip_suffix(".in-addr.arpa") {
            let backwards: Ipv4Addr = backwards.parse().ok()?;
            return Some(Ipv4Addr::from_bits(backwards.to_bits().swap_bytes()).into());
        }
        let digits: String = self.name.strip_suffix(".ip6.arpa")?.rsplit('.').collect();
        let bits = u128::from_str_radix(&digits, 16)
            .ok()
            .filter(|_| digits.len() == 32)?;
        Some(Ipv6Addr::from_bits(bits).into())
    }

    /// It has those of `records` that are of the type asked for. If they do not all fit, it says so.
    pub fn answer(&self, code: Code, records: &[Record], transport: Transport) -> Vec<u8> {
        let data = records
            .iter()
            .filter_map(|record| match (record, self.kind) {
                (Record::Address(IpAddr::V4(address)), TYPE_A) => Some(address.octets().to_vec()),
                (Record::Address(IpAddr::V6(address)), TYPE_AAAA) => {
                    Some(address.octets().to_vec())
                }
                (Record::Name(name), TYPE_PTR) => Some(name.clone()),
                _ => None,
            });
        let room = match transport {
            Transport::Datagram => LEAST_ROOM.max(self.offer.unwrap_or(0).into()),
            Transport::Stream => u16::MAX.into(),
        };
        let edns = self.offer.map_or(&[][..], |_| &EDNS[..]);
        let mut message = self.start.to_vec();
        let mut count = 0u16;
        let mut is_truncated = false;
        for data in data {
            // The name and the type of the question, class IN, good for a second, and the length.
            let head = [
                0xc0,
                HEADER_BYTES as u8,
                0,
                self.kind as u8,
                0,
                1,
                0,
                0,
                0,
                1,
                0,
                data.len() as u8,
            ];
            is_truncated = message.len() + head.len() + data.len() + edns.len() > room;
            if is_truncated {
                break;
            }
            message.extend(head.into_iter().chain(data));
            count += 1;
        }
        // An answer, with the client's wish for recursion, from a server that offers it.
        let flags = [
            0x80 | u8::from(is_truncated) << 1 | message[2] & 1,
            0x80 | code as u8,
        ];
        let counts = [1, count, 0, self.offer.is_some().into()].map(u16::to_be_bytes);
        message[2..4].copy_from_slice(&flags);
        message[4..HEADER_BYTES].copy_from_slice(counts.as_flattened());
        message.extend(edns);
        message
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUESTION: &[u8] = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x02Db\x03net\0\0\x01\0\x01";

    fn addresses(count: u8) -> Vec<Record> {
        (0..count)
            .map(|last| Record::Address([10, 80, 0, last].into()))
            .collect()
    }

    #[test]
    fn an_answer_repeats_the_question_and_adds_the_addresses() {
        let question = Question::parse(QUESTION).unwrap();
        assert_eq!(question.name, "db.net");
        let mut records = addresses(1);
        records.push(Record::Address(Ipv6Addr::LOCALHOST.into()));
        let answer = question.answer(Code::Ok, &records, Transport::Datagram);
        assert_eq!(answer[..8], *b"\x12\x34\x81\x80\0\x01\0\x01");
        assert_eq!(
            answer[HEADER_BYTES..QUESTION.len()],
            QUESTION[HEADER_BYTES..]
        );
        assert!(answer.ends_with(&[0, 4, 10, 80, 0, 0]) && Question::parse(&answer).is_none());
    }

    #[test]
    fn an_answer_has_every_address_or_says_that_it_is_truncated() {
        let shape = |message: &[u8], transport| {
            let answer =
                Question::parse(message)
                    .unwrap()
                    .answer(Code::Ok, &addresses(100), transport);
            (answer[7], answer[2] & 2 != 0)
        };
        assert_eq!(shape(QUESTION, Transport::Datagram), (30, true));
        assert_eq!(shape(QUESTION, Transport::Stream), (100, false));
        assert_eq!(
            shape(&[QUESTION, &EDNS].concat(), Transport::Datagram),
            (100, false)
        );
    }

    #[test]
    fn a_damaged_question_is_answered_in_kind_or_dropped() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut message = [QUESTION, &EDNS].concat();
            let length = message.len();
            message[random.usize(..length)] = random.u8(..);
            message.truncate(random.usize(..2 * length));
            if let Some(question) = Question::parse(&message) {
                assert_eq!(
                    question.answer(Code::Ok, &addresses(2), Transport::Datagram)[..2],
                    message[..2]
                );
            }
        }
    }
}
