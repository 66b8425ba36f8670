//! What a used namespace may and may not carry to the next container, against the real kernel.

use std::{
    fs,
    io::IoSlice,
    mem::MaybeUninit,
    net::{TcpListener, TcpStream, UdpSocket},
    os::{
        fd::AsFd,
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
};

use rustix::{
    net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg},
    thread::move_into_link_name_space,
};

use super::{Netns, Pool};
use crate::ring;

fn inside<T: Send>(netns: &Netns, work: impl FnOnce() -> T + Send) -> T {
    let enter = || {
        move_into_link_name_space(netns.fd().as_fd(), None).unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
}

/// Whether the pool keeps a namespace after `tenant`, while what that returned still lives.
fn is_kept_after<T: Send>(tenant: impl FnOnce() -> T + Send) -> bool {
    let pool = Pool::default();
    let attempt = async {
        let netns = pool.make().await.unwrap();
        let _left = inside(&netns, tenant);
        let kept = pool.give_back(netns).await;
        assert_eq!(kept, pool.take().is_some());
        kept
    };
    ring::block_on(attempt).unwrap()
}

fn abstract_listener() -> UnixListener {
    UnixListener::bind_addr(&SocketAddr::from_abstract_name("left").unwrap()).unwrap()
}

#[test]
fn a_new_namespace_has_loopback_up_and_its_own_sysfs() {
    let check = async {
        let pool = Pool::default();
        let netns = pool.make().await.unwrap();
        let own = fs::read_link("/proc/thread-self/ns/net").unwrap();
        assert_ne!(fs::read_link(netns.path()).unwrap(), own);
        inside(&netns, || {
            let listener = TcpListener::bind("127.0.0.1:80").unwrap();
            TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        });
        let sent = ring::read_file(netns.sysfs().unwrap(), "class/net/lo/statistics/tx_packets");
        assert_ne!(sent.await.unwrap().trim(), "0");
    };
    ring::block_on(check).unwrap();
}

#[test]
fn a_namespace_whose_sockets_are_closed_is_reused() {
    assert!(is_kept_after(|| {
        drop((
            TcpListener::bind("0.0.0.0:80").unwrap(),
            abstract_listener(),
        ));
    }));
}

#[test]
fn a_socket_that_was_passed_out_spoils_a_namespace() {
    assert!(!is_kept_after(|| TcpListener::bind("0.0.0.0:80").unwrap()));
    assert!(!is_kept_after(abstract_listener));
}

#[test]
fn a_socket_in_flight_spoils_a_namespace() {
    let (outside, _receiver) = UnixStream::pair().unwrap();
    assert!(!is_kept_after(|| {
        let listener = abstract_listener();
        let fds = [listener.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        let data = [IoSlice::new(b"x")];
        sendmsg(&outside, &data, &mut control, SendFlags::empty()).unwrap();
    }));
}

#[test]
fn any_traffic_spoils_a_namespace() {
    assert!(!is_kept_after(|| {
        let listener = TcpListener::bind("127.0.0.1:80").unwrap();
        drop(TcpStream::connect("127.0.0.1:80").unwrap());
        drop(listener.accept().unwrap());
    }));
    assert!(!is_kept_after(|| {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.send_to(b"x", "127.0.0.1:9").unwrap();
    }));
}

#[test]
fn a_long_lived_container_gives_up_its_place_in_the_pool() {
    let check = async {
        let pool = Pool::default();
        let oldest = pool.make().await.unwrap();
        let mut newer = Vec::new();
        while oldest.sysfs().is_some() {
            assert!(newer.len() < Pool::DESCRIPTORS);
            newer.push(pool.make().await.unwrap());
        }
        assert!(!pool.give_back(oldest).await);
        assert!(pool.give_back(newer.remove(0)).await);
    };
    ring::block_on(check).unwrap();
}
