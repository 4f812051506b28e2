//! The socket calls that take spans, which no safe wrapper does.
#![allow(unsafe_code)]

use std::io;
use std::mem::{self, size_of};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use libc::{c_int, cmsghdr, msghdr};
use socket2::Socket;
use twinlane_memory::{Span, SpanMut};

pub use crate::socket::blocked;
use crate::socket::{outcome, set_option};

/// A control message with room for descriptors up to its alignment.
#[repr(C)]
struct Rights {
    header: cmsghdr,
    files: [RawFd; size_of::<usize>() / size_of::<RawFd>()],
}

/// Sends `spans`, and `file` with their first byte.
pub fn send(
    socket: &Socket,
    spans: &[Span<'_>],
    file: Option<BorrowedFd<'_>>,
    more: bool,
) -> io::Result<Option<usize>> {
    // SAFETY: zeros are valid for both structures. Spans are laid out as `iovec` and readable,
    // and all that the message points to outlives the call.
    outcome(unsafe {
        let (mut message, mut rights) = mem::zeroed::<(msghdr, Rights)>();
        message.msg_iov = spans.as_ptr().cast_mut().cast();
        message.msg_iovlen = spans.len() as _;
        if let Some(file) = file {
            rights.header.cmsg_len = (size_of::<cmsghdr>() + size_of::<RawFd>()) as _;
            (rights.header.cmsg_level, rights.header.cmsg_type) =
                (libc::SOL_SOCKET, libc::SCM_RIGHTS);
            rights.files[0] = file.as_raw_fd();
            message.msg_control = (&raw mut rights).cast();
            message.msg_controllen = size_of::<Rights>() as _;
        }
        libc::sendmsg(
            socket.as_raw_fd(),
            &message,
            libc::MSG_NOSIGNAL | if more { libc::MSG_MORE } else { 0 },
        )
    })
}

/// Fills `spans`, and stores in `file` a descriptor that came with the bytes.
pub fn receive(
    socket: &Socket,
    spans: &mut [SpanMut<'_>],
    file: &mut Option<OwnedFd>,
) -> io::Result<Option<usize>> {
    // SAFETY: as in `send`, with writable spans. The kernel says how many descriptors it made,
    // which nothing else owns.
    unsafe {
        let (mut message, mut rights) = mem::zeroed::<(msghdr, Rights)>();
        message.msg_iov = spans.as_mut_ptr().cast();
        message.msg_iovlen = spans.len() as _;
        message.msg_control = (&raw mut rights).cast();
        message.msg_controllen = size_of::<Rights>() as _;
        let received =
            outcome(libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_CMSG_CLOEXEC))?;
        if (rights.header.cmsg_level, rights.header.cmsg_type)
            == (libc::SOL_SOCKET, libc::SCM_RIGHTS)
        {
            let len: usize = rights.header.cmsg_len as _;
            let count = len.saturating_sub(size_of::<cmsghdr>()) / size_of::<RawFd>();
            rights
                .files
                .iter()
                .take(count)
                .for_each(|raw| *file = Some(OwnedFd::from_raw_fd(*raw)));
        } else if received.is_some() && message.msg_flags & libc::MSG_CTRUNC != 0 {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        Ok(received)
    }
}

/// Has the kernel drop up to `len` bytes of a TCP stream, with no copy.
pub fn discard(socket: &Socket, len: usize) -> io::Result<Option<usize>> {
    // SAFETY: TCP writes nothing under `MSG_TRUNC`; any other socket fails on the null pointer.
    outcome(unsafe { libc::recv(socket.as_raw_fd(), std::ptr::null_mut(), len, libc::MSG_TRUNC) })
}

/// Keeps the socket from polling as readable before it holds `bytes`.
pub fn set_low_water(socket: &Socket, bytes: usize) -> io::Result<()> {
    set_option(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, bytes as c_int)
}
