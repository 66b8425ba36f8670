//! The name server inside a container. It answers for the members of the container's created networks,
//! and passes other questions on from the host.

mod message;
mod scope;
mod transport;

use std::{
    cell::RefCell,
    io,
    net::{self, Ipv4Addr, SocketAddr, SocketAddrV4},
    os::fd::OwnedFd,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use ipnet::Ipv4Net;
use rustix::{
    io::Errno,
    net::{
        AddressFamily, SocketFlags, SocketType, bind, getsockname, listen, socket_with, sockopt,
    },
};
use tokio::{
    net::{TcpListener, TcpStream, UdpSocket},
    sync::Semaphore,
    time::{sleep, timeout},
};

pub use self::scope::Scope;
use self::{
    message::{Code, Question, Transport},
    scope::Knowledge,
    transport::{MAX_DATAGRAM_BYTES, PORT, ask_in_turn, read_message, write_message},
};
use super::{
    Background, Networks,
    allowance::Allowance,
    host::firewall::{OUTPUT_NAT, rule},
};
use crate::{
    network::{
        Netns,
        netlink::nftables::{Family, Netfilter, Side, Table},
    },
    spawn,
};

/// Docker's, which images have in their configuration.
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 11);
/// Where it listens, so that port 53 is free for the container. An engine that takes over gets the same
/// port, and the flows of its clients go on.
const OWN_PORT: u16 = 61_053;
/// For each container: the questions that wait for outside servers, and its connections.
const MAX_FORWARDED: usize = 1024;
const MAX_CONNECTIONS: usize = 256;
/// For each container. These take the engine's threads.
const LOOKUPS_AT_ONCE: usize = 4;
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping it ends the service.
pub struct Resolver {
    service: Rc<Service>,
    task: Background,
}

/// Also gives the port, which is any other if the container has taken the usual one.
fn open(kind: SocketType) -> io::Result<(OwnedFd, u16)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::INET, kind, flags, None)?;
    sockopt::set_socket_reuseaddr(&socket, kind == SocketType::STREAM)?;
    match bind(&socket, &SocketAddr::from((ADDRESS, OWN_PORT))) {
        Err(Errno::ADDRINUSE) => bind(&socket, &SocketAddr::from((ADDRESS, 0)))?,
        bound => bound?,
    }
    let port = SocketAddr::try_from(getsockname(&socket)?)?.port();
    Ok((socket, port))
}

/// On a thread in the container's namespace.
fn listen_inside() -> io::Result<(net::UdpSocket, net::TcpListener)> {
    let (datagrams, udp_port) = open(SocketType::DGRAM)?;
    let (streams, tcp_port) = open(SocketType::STREAM)?;
    listen(&streams, MAX_CONNECTIONS as i32)?;
    let redirects =
        [(libc::IPPROTO_UDP, udp_port), (libc::IPPROTO_TCP, tcp_port)].map(|(protocol, port)| {
            let question = rule()
                .address(Side::To, true, Ipv4Net::from(ADDRESS))
                .port(protocol as u8, PORT);
            question.redirect_to(SocketAddrV4::new(ADDRESS, port))
        });
    Netfilter::open()?
        .ensure(Table::new(Family::IPv4, "sortie-dns").chain("output", OUTPUT_NAT, redirects))?;
    Ok((datagrams.into(), streams.into()))
}

impl Resolver {
    pub async fn start(networks: Arc<Networks>, netns: Netns) -> io::Result<Self> {
        let (datagrams, streams) = spawn::off_thread(move || netns.enter(listen_inside)).await??;
        let datagrams = UdpSocket::from_std(datagrams)?;
        let streams = TcpListener::from_std(streams)?;
        let service = Rc::new(Service {
            networks,
            scope: RefCell::default(),
            lookups: Semaphore::new(LOOKUPS_AT_ONCE),
            forwarded: Allowance::new(MAX_FORWARDED),
            connections: Allowance::new(MAX_CONNECTIONS),
        });
        let serving = service.clone();
        let task = Background::start(async move {
            tokio::join!(
                serving.serve_datagrams(&datagrams),
                serving.serve_streams(&streams)
            );
        });
        Ok(Self { service, task })
    }

    pub fn set_scope(&self, scope: Scope) {
        self.service.scope.replace(scope.into());
    }

    /// Returns when it has no socket left in the container's namespace.
    pub async fn end(self) {
        self.task.end().await;
    }
}

struct Service {
    networks: Arc<Networks>,
    scope: RefCell<Arc<Scope>>,
    lookups: Semaphore,
    forwarded: Allowance,
    connections: Allowance,
}

impl Service {
    async fn serve_datagrams(&self, socket: &UdpSocket) {
        let next = stream::repeat(()).then(async |()| {
            let mut message = Vec::with_capacity(MAX_DATAGRAM_BYTES);
            let (_, from) = socket.recv_buf_from(&mut message).await?;
            message.shrink_to_fit();
            io::Result::Ok((message, from))
        });
        let serve = async |received: io::Result<(Vec<u8>, SocketAddr)>| {
            if let Ok((message, from)) = received
                && let Some(answer) = self.answer(&message, Transport::Datagram).await
            {
                let _ = socket.send_to(&answer, from).await;
            }
        };
        // The questions that wait for outside servers always leave room for others.
        next.for_each_concurrent(MAX_FORWARDED + 2 * LOOKUPS_AT_ONCE, serve)
            .await
    }

    async fn converse(&self, mut stream: TcpStream) -> Option<()> {
        let _permit = self.connections.take()?;
        loop {
            let message = timeout(IDLE_TIMEOUT, read_message(&mut stream))
                .await
                .ok()?
                .ok()?;
            let answer = self.answer(&message, Transport::Stream).await?;
            timeout(IDLE_TIMEOUT, write_message(&mut stream, &answer))
                .await
                .ok()?
                .ok()?;
        }
    }

    async fn serve_streams(&self, listener: &TcpListener) {
        let serve = async |accepted: io::Result<(TcpStream, SocketAddr)>| match accepted {
            Ok((stream, _)) => _ = self.converse(stream).await,
            // Out of descriptors, for now.
            Err(_) => sleep(IDLE_TIMEOUT / 5).await,
        };
        let next = stream::repeat(()).then(|()| listener.accept());
        next.for_each_concurrent(MAX_CONNECTIONS, serve).await
    }

    async fn look_up(&self, question: &Question<'_>) -> io::Result<Knowledge> {
        let _turn = self.lookups.acquire().await;
        let networks = self.networks.clone();
        let scope = self.scope.borrow().clone();
        let name = question.name.clone();
        let reverse = question.reverse();
        spawn::off_thread(move || scope.look_up(&networks, &name, reverse)).await?
    }

    async fn answer(&self, message: &[u8], transport: Transport) -> Option<Vec<u8>> {
        let question = Question::parse(message)?;
        let bare = |code| question.answer(code, &[], transport);
        Some(match self.look_up(&question).await {
            Ok(Knowledge::Own(records)) => question.answer(Code::Ok, &records, transport),
            Ok(Knowledge::Nothing) => bare(Code::NoSuchName),
            Ok(Knowledge::Outside(servers)) => match self.forwarded.take() {
                Some(_permit) => ask_in_turn(&servers, message, transport)
                    .await
                    .unwrap_or_else(|| bare(Code::ServerFailure)),
                None => bare(Code::Refused),
            },
            Err(_) => bare(Code::ServerFailure),
        })
    }
}
