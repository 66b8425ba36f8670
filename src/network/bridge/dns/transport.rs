//! Sends and receives the messages of DNS, and asks outside servers from the host.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UdpSocket},
    time::timeout,
};

use super::message::{Transport, is_failure};

pub const PORT: u16 = 53;
pub const MAX_DATAGRAM_BYTES: usize = 4096;
/// A client waits for 5 s, and then asks again.
const SERVER_TIMEOUT: Duration = Duration::from_secs(4);

pub async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await.map(|_| message)
}

pub async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    stream
        .write_all(&[&(message.len() as u16).to_be_bytes(), message].concat())
        .await
}

async fn ask(server: IpAddr, message: &[u8], transport: Transport) -> io::Result<Vec<u8>> {
    if transport == Transport::Stream {
        let mut stream = TcpStream::connect((server, PORT)).await?;
        write_message(&mut stream, message).await?;
        return read_message(&mut stream).await;
    }
    let any: IpAddr = match server {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0)).await?;
    let mut answer = Vec::with_capacity(MAX_DATAGRAM_BYTES);
    socket.connect((server, PORT)).await?;
    socket.send(message).await?;
    socket.recv_buf(&mut answer).await.map(|_| answer)
}

/// The answer of the first of `servers` that neither fails nor refuses.
pub async fn ask_in_turn(
    servers: &[IpAddr],
    message: &[u8],
    transport: Transport,
) -> Option<Vec<u8>> {
    for server in servers {
        if let Ok(Ok(answer)) = timeout(SERVER_TIMEOUT, ask(*server, message, transport)).await
            && !is_failure(&answer)
        {
            return Some(answer);
        }
    }
    None
}
