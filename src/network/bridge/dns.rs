//! The name server inside a container that is on a created network. It answers for the members of
//! the container's networks, and passes other questions on from the host.

use std::{
    cell::RefCell,
    io,
    net::{self, IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, listen, socket_with, sockopt};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    task::{JoinHandle, spawn_local},
    time::{sleep, timeout},
};

use super::Networks;
use crate::{
    network::{Netns, names},
    spawn,
    spec::Endpoint,
};

/// Docker's, which images have in their configuration.
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 11);
const PORT: u16 = 53;
const HEADER_BYTES: usize = 12;
const MAX_DATAGRAM_BYTES: usize = 4096;
/// So many fit into 512 bytes beside any question.
const MAX_ADDRESSES: usize = 8;
/// For each container and transport. Further questions wait in the socket.
const AT_ONCE: usize = 8;
const SERVER_TIMEOUT: Duration = Duration::from_secs(2);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const TYPE_A: u16 = 1;
const TYPE_AAAA: u16 = 28;
const SERVER_FAILURE: u8 = 2;
const NO_SUCH_NAME: u8 = 3;

/// What a container may ask about.
#[derive(Clone, Default)]
pub struct Scope {
    /// Those on created networks.
    pub endpoints: Vec<Endpoint>,
    /// In place of the host's.
    pub servers: Vec<IpAddr>,
    /// It is on internal networks only, so no question may leave.
    pub is_closed: bool,
}

struct Question<'a> {
    /// The header and the question.
    start: &'a [u8],
    /// In lower case.
    name: String,
    kind: u16,
}

impl<'a> Question<'a> {
    fn parse(message: &'a [u8]) -> Option<Self> {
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
        };
        (flags & 0xf8 == 0).then_some(question)
    }

    fn answer(&self, code: u8, addresses: &[IpAddr]) -> Vec<u8> {
        let octets = |address: &IpAddr| match (address, self.kind) {
            (IpAddr::V4(address), TYPE_A) => Some(address.octets().to_vec()),
            (IpAddr::V6(address), TYPE_AAAA) => Some(address.octets().to_vec()),
            _ => None,
        };
        let addresses = Vec::from_iter(addresses.iter().filter_map(octets).take(MAX_ADDRESSES));
        let mut message = self.start.to_vec();
        let flags = [0x80 | message[2] & 1, 0x80 | code];
        message[2..HEADER_BYTES].copy_from_slice(&[
            flags[0],
            flags[1],
            0,
            1,
            0,
            addresses.len() as u8,
            0,
            0,
            0,
            0,
        ]);
        for address in addresses {
            // The name and the type of the question, class IN, good for a second, and the length.
            message.extend([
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
                address.len() as u8,
            ]);
            message.extend(address);
        }
        message
    }
}

/// Dropping it ends the service.
pub struct Resolver {
    pub scope: Rc<RefCell<Scope>>,
    task: JoinHandle<()>,
}

impl Drop for Resolver {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn open(kind: SocketType) -> io::Result<std::os::fd::OwnedFd> {
    let socket = socket_with(
        AddressFamily::INET,
        kind,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    bind(&socket, &SocketAddr::from((ADDRESS, PORT)))?;
    Ok(socket)
}

impl Resolver {
    pub async fn start(networks: Arc<Networks>, netns: Netns) -> io::Result<Self> {
        let open_both = || {
            let streams = open(SocketType::STREAM)?;
            listen(&streams, AT_ONCE as i32)?;
            Ok((
                net::UdpSocket::from(open(SocketType::DGRAM)?),
                net::TcpListener::from(streams),
            ))
        };
        let (datagrams, streams) = spawn::off_thread(move || netns.enter(open_both)).await??;
        let datagrams = UdpSocket::from_std(datagrams)?;
        let streams = TcpListener::from_std(streams)?;
        let service = Service {
            networks,
            scope: Rc::default(),
        };
        let scope = service.scope.clone();
        let task = spawn_local(async move {
            tokio::join!(
                service.serve_datagrams(&datagrams),
                service.serve_streams(&streams)
            );
        });
        Ok(Self { scope, task })
    }
}

struct Service {
    networks: Arc<Networks>,
    scope: Rc<RefCell<Scope>>,
}

async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await.map(|_| message)
}

async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream
        .write_all(&[&(message.len() as u16).to_be_bytes(), message].concat())
        .await
}

async fn ask(server: IpAddr, message: &[u8], by_stream: bool) -> io::Result<Vec<u8>> {
    if by_stream {
        let mut stream = TcpStream::connect((server, PORT)).await?;
        write_message(&mut stream, message).await?;
        return read_message(&mut stream).await;
    }
    let any = if server.is_ipv4() {
        IpAddr::from(Ipv4Addr::UNSPECIFIED)
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    let mut answer = Vec::with_capacity(MAX_DATAGRAM_BYTES);
    socket.connect((server, PORT)).await?;
    socket.send(message).await?;
    socket.recv_buf(&mut answer).await.map(|_| answer)
}

impl Service {
    async fn serve_datagrams(&self, socket: &UdpSocket) {
        let next = stream::repeat(()).then(async |()| {
            let mut message = Vec::with_capacity(MAX_DATAGRAM_BYTES);
            socket
                .recv_buf_from(&mut message)
                .await
                .map(|(_, from)| (message, from))
        });
        let serve = async |received: io::Result<(Vec<u8>, SocketAddr)>| {
            if let Ok((message, from)) = received
                && let Some(answer) = self.answer(&message, false).await
            {
                let _ = socket.send_to(&answer, from).await;
            }
        };
        next.for_each_concurrent(AT_ONCE, serve).await
    }

    async fn serve_streams(&self, listener: &TcpListener) {
        let converse = async |mut stream: TcpStream| {
            while let Some(answer) = self.answer(&read_message(&mut stream).await?, true).await {
                write_message(&mut stream, &answer).await?;
            }
            io::Result::Ok(())
        };
        let serve = async |accepted: io::Result<(TcpStream, SocketAddr)>| match accepted {
            Ok((stream, _)) => drop(timeout(CONNECTION_TIMEOUT, converse(stream)).await),
            // Out of descriptors, for now.
            Err(_) => sleep(SERVER_TIMEOUT).await,
        };
        stream::repeat(())
            .then(|()| listener.accept())
            .for_each_concurrent(AT_ONCE, serve)
            .await
    }

    async fn answer(&self, message: &[u8], by_stream: bool) -> Option<Vec<u8>> {
        let question = Question::parse(message)?;
        let networks = self.networks.clone();
        let name = question.name.clone();
        let scope = self.scope.borrow().clone();
        let is_closed = scope.is_closed;
        let found = spawn::off_thread(move || {
            for endpoint in &scope.endpoints {
                let linked = endpoint
                    .links
                    .iter()
                    .find(|(alias, _)| alias.eq_ignore_ascii_case(&name));
                let addresses = networks
                    .look_up(&endpoint.network, linked.map_or(&name, |(_, name)| name))
                    .ok()?;
                if !addresses.is_empty() {
                    return Some((addresses, Vec::new()));
                }
            }
            Some((
                Vec::new(),
                if scope.servers.is_empty() {
                    names::host_servers()
                } else {
                    scope.servers
                },
            ))
        });
        let Ok(Some((mut addresses, servers))) = found.await else {
            return Some(question.answer(SERVER_FAILURE, &[]));
        };
        if !addresses.is_empty() {
            fastrand::shuffle(&mut addresses);
            return Some(question.answer(0, &addresses));
        }
        if is_closed {
            return Some(question.answer(NO_SUCH_NAME, &[]));
        }
        for server in servers {
            if let Ok(Ok(answer)) = timeout(SERVER_TIMEOUT, ask(server, message, by_stream)).await {
                return Some(answer);
            }
        }
        Some(question.answer(SERVER_FAILURE, &[]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUESTION: &[u8] = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x02Db\x03net\0\0\x01\0\x01";

    #[test]
    fn an_answer_repeats_the_question_and_adds_the_addresses() {
        let question = Question::parse(QUESTION).unwrap();
        assert_eq!(question.name, "db.net");
        let answer = question.answer(
            0,
            &[
                Ipv4Addr::new(10, 80, 0, 2).into(),
                Ipv6Addr::LOCALHOST.into(),
            ],
        );
        assert_eq!(answer[..8], *b"\x12\x34\x81\x80\0\x01\0\x01");
        assert_eq!(
            answer[HEADER_BYTES..QUESTION.len()],
            QUESTION[HEADER_BYTES..]
        );
        assert!(answer.ends_with(&[0, 4, 10, 80, 0, 2]) && Question::parse(&answer).is_none());
    }

    #[test]
    fn a_damaged_question_is_answered_in_kind_or_dropped() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut message = QUESTION.to_vec();
            message[random.usize(..QUESTION.len())] = random.u8(..);
            message.truncate(random.usize(..2 * QUESTION.len()));
            if let Some(question) = Question::parse(&message) {
                assert_eq!(question.answer(0, &[])[..2], message[..2]);
            }
        }
    }
}
