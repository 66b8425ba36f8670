//! Holds a container's ports on the host, and carries the connections that come to them.

use std::{
    io,
    net::{self, Ipv4Addr},
    os::fd::OwnedFd,
    rc::Rc,
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use rustix::net::sockopt;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream, UdpSocket},
    sync::watch,
    task::spawn_local,
    time::{sleep, timeout},
};

use super::datagrams;
use crate::{
    network::{
        bridge::{Background, Error, allowance::Allowance},
        reservation::reserve,
    },
    spec::{Failure, Protocol, Publish},
};

/// For the container to accept, and for its last bytes to go out after its end.
const PATIENCE: Duration = Duration::from_secs(10);
/// After an `accept` that has found no descriptor.
const PAUSE: Duration = Duration::from_millis(100);

/// SCTP holds no socket.
pub type Held = Vec<(Option<OwnedFd>, Publish)>;

/// What the ports of one container share.
pub struct Destination {
    /// `None` while the container has no way out.
    pub address: watch::Receiver<Option<Ipv4Addr>>,
    pub allowance: Allowance,
}

/// Dropping it frees the ports.
pub struct Proxy {
    address: watch::Sender<Option<Ipv4Addr>>,
    task: Background,
    _idle: Vec<OwnedFd>,
}

async fn carry(mut client: TcpStream, port: u16, destination: Rc<Destination>) {
    let mut address = destination.address.clone();
    let target = *address.borrow();
    let carried = async {
        let _permit = destination.allowance.take()?;
        let mut server = timeout(PATIENCE, TcpStream::connect((target?, port)))
            .await
            .ok()?
            .ok()?;
        for stream in [&client, &server] {
            stream.set_nodelay(true).ok()?;
            sockopt::set_socket_keepalive(stream, true).ok()?;
        }
        copy_bidirectional(&mut client, &mut server).await.ok()
    };
    let abandoned = async {
        let _ = address.wait_for(|now| *now != target).await;
        sleep(PATIENCE).await;
    };
    let is_whole = tokio::select! {
        carried = carried => carried.is_some(),
        () = abandoned => false,
    };
    if !is_whole {
        // A reset, so that the client does not take it for a complete answer.
        let _ = sockopt::set_socket_linger(&client, Some(Duration::ZERO));
    }
}

async fn accept(listener: TcpListener, port: u16, destination: Rc<Destination>) {
    loop {
        match listener.accept().await {
            Ok((client, _)) => drop(spawn_local(carry(client, port, destination.clone()))),
            Err(_) => sleep(PAUSE).await,
        }
    }
}

impl Proxy {
    /// It blocks.
    pub fn reserve(ports: &[Publish]) -> Result<Held, Failure> {
        let hold = |publish: &Publish| match publish.protocol {
            Protocol::Sctp if publish.host_ip.is_some_and(|address| address.is_ipv6()) => {
                Err(Error::SctpOnIpv6(*publish).into())
            }
            protocol => reserve(publish, protocol != Protocol::Sctp),
        };
        ports.iter().map(hold).collect()
    }

    pub fn start(held: Held) -> io::Result<Self> {
        let (address, receiver) = watch::channel(None);
        let destination = Rc::new(Destination {
            address: receiver,
            allowance: Allowance::new(usize::MAX),
        });
        let servers = FuturesUnordered::<LocalBoxFuture<()>>::new();
        let mut idle = Vec::new();
        for (socket, publish) in held {
            let Some(socket) = socket else { continue };
            let port = publish.container_port;
            match publish.protocol {
                Protocol::Tcp => {
                    let listener = TcpListener::from_std(net::TcpListener::from(socket))?;
                    servers.push(accept(listener, port, destination.clone()).boxed_local());
                }
                Protocol::Udp if publish.is_on_ipv6() && crate::network::has_ipv6() => {
                    let socket = UdpSocket::from_std(net::UdpSocket::from(socket))?;
                    servers
                        .push(datagrams::serve(socket, port, destination.clone())?.boxed_local());
                }
                Protocol::Udp | Protocol::Sctp => idle.push(socket),
            }
        }
        Ok(Self {
            address,
            task: Background::start(servers.collect::<()>()),
            _idle: idle,
        })
    }

    pub fn lead_to(&self, address: Option<Ipv4Addr>) {
        self.address.send_replace(address);
    }

    /// Returns when the ports are free.
    pub async fn end(self) {
        self.task.end().await;
    }
}
