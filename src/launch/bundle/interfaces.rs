//! `linux.netDevices`: moves interfaces of the host into the container, with their addresses.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
};

use libc::{NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REPLACE, NLM_F_REQUEST};
use rustix::{
    net::{
        AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netdevice, recv, send,
        socket_with,
    },
    thread::{LinkNameSpaceType, move_into_link_name_space},
};

use crate::{
    spawn::Child,
    spec::{Failure, Stage},
};

/// The sizes of `nlmsghdr` and `ifaddrmsg`.
const HEADER_BYTES: usize = 16;
const ADDRESS_BYTES: usize = 8;

/// `names` has the name inside by the name on the host.
pub fn move_interfaces(names: &BTreeMap<String, String>, child: &Child) -> Result<(), Failure> {
    if names.is_empty() {
        return Ok(());
    }
    let open = || {
        let namespace = File::open(format!("/proc/{}/ns/net", child.pid()))?;
        io::Result::Ok((Route::open()?, Route::open_in(&namespace)?, namespace))
    };
    let (host, container, namespace) =
        open().map_err(Stage::Starting.cannot("open the network namespace"))?;
    names.iter().try_for_each(|(outside, inside)| {
        let moved = move_one((&host, outside), (&container, inside), &namespace);
        moved.map_err(
            Stage::Starting.cannot(&format!("move the interface {outside} into the container")),
        )
    })
}

fn move_one(
    (host, outside): (&Route, &str),
    (container, inside): (&Route, &str),
    namespace: &File,
) -> io::Result<()> {
    let index = netdevice::name_to_index(&host.0, outside)?;
    let mut addresses = host.request(libc::RTM_GETADDR, NLM_F_DUMP, &[0; ADDRESS_BYTES])?;
    addresses.retain(|address| {
        matches!(address[..], [_, _, flags, libc::RT_SCOPE_UNIVERSE, a, b, c, d, ..]
            if u32::from(flags) & libc::IFA_F_PERMANENT != 0 && [a, b, c, d] == index.to_ne_bytes())
    });
    let mut change = link(index, 0);
    push_attribute(
        &mut change,
        libc::IFLA_NET_NS_FD,
        &namespace.as_raw_fd().to_ne_bytes(),
    );
    push_attribute(
        &mut change,
        libc::IFLA_IFNAME,
        format!("{inside}\0").as_bytes(),
    );
    host.request(libc::RTM_SETLINK, NLM_F_ACK, &change)?;
    let index = netdevice::name_to_index(&container.0, inside)?;
    for address in addresses {
        let mut added = [&address[..4], &index.to_ne_bytes()].concat();
        for (kind, value) in attributes(&address[ADDRESS_BYTES..]) {
            if [libc::IFA_ADDRESS, libc::IFA_LOCAL, libc::IFA_BROADCAST].contains(&kind) {
                push_attribute(&mut added, kind, value);
            }
        }
        container.request(
            libc::RTM_NEWADDR,
            NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE,
            &added,
        )?;
    }
    container
        .request(
            libc::RTM_SETLINK,
            NLM_F_ACK,
            &link(index, libc::IFF_UP as u32),
        )
        .map(drop)
}

/// An `ifinfomsg` that sets `IFF_UP` to what it is in `flags`.
fn link(index: u32, flags: u32) -> Vec<u8> {
    [0, index, flags, libc::IFF_UP as u32]
        .map(u32::to_ne_bytes)
        .concat()
}

fn push_attribute(message: &mut Vec<u8>, kind: u16, value: &[u8]) {
    message.extend(
        [4 + value.len() as u16, kind]
            .map(u16::to_ne_bytes)
            .concat(),
    );
    message.extend(value);
    message.resize(message.len().next_multiple_of(4), 0);
}

fn attributes(mut rest: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let [a, b, c, d] = *rest.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = rest.get(4..length)?;
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([c, d]), value))
    })
}

/// A routing socket. The kernel answers before a send returns.
struct Route(OwnedFd);

impl Route {
    fn open() -> io::Result<Self> {
        Ok(Self(socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            None,
        )?))
    }

    fn open_in(namespace: &File) -> io::Result<Self> {
        let open = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            Self::open()
        };
        std::thread::scope(|scope| scope.spawn(open).join())
            .unwrap_or(Err(io::ErrorKind::Other.into()))
    }

    /// Gives the bodies of the answers.
    fn request(&self, kind: u16, flags: i32, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let length = ((HEADER_BYTES + body.len()) as u32).to_ne_bytes();
        let kind_and_flags = [kind, (flags | NLM_F_REQUEST) as u16]
            .map(u16::to_ne_bytes)
            .concat();
        send(
            &self.0,
            &[&length[..], &kind_and_flags, &[0; 8], body].concat(),
            SendFlags::empty(),
        )?;
        let (mut answers, mut buffer) = (Vec::new(), vec![0; 64 << 10]);
        loop {
            let (count, _) = recv(&self.0, &mut buffer[..], RecvFlags::DONTWAIT)?;
            let mut rest = &buffer[..count];
            while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
                let length = u32::from_ne_bytes([a, b, c, d]) as usize;
                let body = rest
                    .get(HEADER_BYTES..length)
                    .ok_or(io::ErrorKind::InvalidData)?;
                if let libc::NLMSG_ERROR | libc::NLMSG_DONE = u16::from_ne_bytes([e, f]).into() {
                    return match body
                        .first_chunk()
                        .map_or(0, |code| i32::from_ne_bytes(*code))
                    {
                        0 => Ok(answers),
                        code => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                answers.push(body.to_vec());
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}
