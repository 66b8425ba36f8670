//! Asks the kernel which Unix sockets of this network namespace are listening.

use std::{io, path::PathBuf};

use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_sock_diag::{
    SockDiagMessage,
    unix::{ShowFlags, StateFlags, UnixRequest, nlas::UnixDiagName},
};
use rustix::net::netlink::SOCK_DIAG;

use super::{Answer, Socket};

/// The paths that their servers have bound them to.
pub fn unix_listeners() -> io::Result<Vec<PathBuf>> {
    let request = SockDiagMessage::UnixRequest(UnixRequest {
        state_flags: StateFlags::LISTEN,
        inode: 0,
        show_flags: ShowFlags::NAME,
        cookie: [0; 8],
    });
    let answers = Socket::open(Some(SOCK_DIAG))?.request(request, NLM_F_DUMP)?;
    let path = |answer: &Answer| match answer.decode()? {
        SockDiagMessage::UnixResponse(socket) => match socket.name()? {
            UnixDiagName::Pathname(path) => Some(path.into()),
            UnixDiagName::Abstract(_) => None,
        },
        _ => None,
    };
    Ok(answers.iter().filter_map(path).collect())
}
