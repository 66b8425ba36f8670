//! A terminal from the container's own devpts, whose master goes to a socket.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use rustix::{
    fs::{OFlags, ResolveFlags, Uid, fchown},
    io::{Errno, Result},
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
    },
    pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt},
    termios::{Winsize, tcsetwinsize},
};

use super::{
    Passed, process,
    resolve::{self, Kind},
};
use crate::{
    spawn::{Plan, context::Slot, plan::Compiled, raw},
    spec::{Failure, Stage, blueprint::Blueprint},
};

/// Starts the child's session, with the terminal if it is to have one.
pub(super) fn open(
    plan: &mut Plan,
    blueprint: &Blueprint,
    passed: &Passed,
    root: Slot,
    as_console: bool,
) -> Compiled {
    process::detach(plan);
    let process = &blueprint.process;
    let Some(size) = process.terminal else {
        return Ok(());
    };
    let message = "a terminal needs a socket to send its master to";
    let socket = (passed.terminal_socket).ok_or_else(|| Failure::new(Stage::Starting, message))?;
    let owner = Uid::from_raw_unchecked(blueprint.ids_while_mounting(process.uid, process.gid).0);
    plan.null_streams = [false; 3];
    plan.step("open a terminal", move |context| {
        let root = context.get(root);
        let flags = OFlags::RDWR | OFlags::NOCTTY;
        let master = resolve::open_with(root, c"/dev/ptmx", flags, ResolveFlags::empty())?;
        unlockpt(&master)?;
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let slave = ioctl_tiocgptpeer(&master, flags)?;
        let size = Winsize {
            ws_row: size.rows,
            ws_col: size.columns,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        tcsetwinsize(&master, size)?;
        fchown(&slave, Some(owner), None)?;
        if as_console {
            let console = resolve::open_or_make(root, c"/dev/console", Kind::File)?;
            raw::attach(raw::copy_tree(&slave, c"", false)?, console, c"")?;
        }
        send_descriptor(context.get(socket), b"/dev/ptmx", master.as_fd())?;
        rustix::process::ioctl_tiocsctty(&slave)?;
        // SAFETY: the three streams are meant to be replaced.
        (0..3).try_for_each(|stream| unsafe { raw::dup3(slave.as_raw_fd(), stream, 0) })
    });
    Ok(())
}

/// Gives how much of `name` went with it.
pub fn send_descriptor(socket: BorrowedFd, name: &[u8], fd: BorrowedFd) -> Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let fds = [fd];
    if !control.push(SendAncillaryMessage::ScmRights(&fds)) {
        return Err(Errno::NOBUFS);
    }
    let data = [IoSlice::new(name)];
    sendmsg(socket, &data, &mut control, SendFlags::NOSIGNAL)
}

/// Takes what a child has already sent to its terminal or listener socket.
pub fn receive_descriptor(socket: impl AsFd) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    // On a stream socket, a read ends with the first bytes that came with a descriptor.
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut name = [0; 64];
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut name)],
        &mut control,
        flags,
    )?;
    let received = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    received.ok_or_else(|| io::Error::other("the child sent no descriptor"))
}
