//! The socket calls with segment sizes, which no safe wrapper has.
#![allow(unsafe_code)]

use std::io::{self, IoSliceMut};
use std::mem;
use std::net::SocketAddrV4;
use std::os::fd::AsRawFd;

use libc::{c_int, cmsghdr, msghdr};
use socket2::{SockAddr, Socket};
use twinlane_memory::Span;

use crate::socket::outcome;
pub use crate::socket::set_option;

/// A control message with one small value, padded as the next must be aligned.
#[repr(C)]
struct Control<T> {
    header: cmsghdr,
    value: T,
}

impl<T> Control<T> {
    fn set(&mut self, level: c_int, kind: c_int, value: T) {
        (self.header.cmsg_level, self.header.cmsg_type, self.value) = (level, kind, value);
        self.header.cmsg_len = (size_of::<cmsghdr>() + size_of::<T>()) as _;
    }
}

#[repr(C)]
struct Controls(Control<c_int>, Control<u16>);

/// Sends `spans` as one datagram, or as several of `segment` bytes.
pub fn send(
    socket: &Socket,
    to: SocketAddrV4,
    spans: &[Span<'_>],
    dscp: u8,
    segment: Option<usize>,
) -> io::Result<Option<usize>> {
    let to = SockAddr::from(to);
    // SAFETY: zeros are valid for both structures. Spans are laid out as `iovec` and readable,
    // and all that the message points to outlives the call.
    outcome(unsafe {
        let (mut message, mut controls) = mem::zeroed::<(msghdr, Controls)>();
        controls.0.set(libc::IPPROTO_IP, libc::IP_TOS, c_int::from(dscp) << 2);
        controls.1.set(libc::SOL_UDP, libc::UDP_SEGMENT, segment.unwrap_or(0) as u16);
        (message.msg_name, message.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.len());
        (message.msg_iov, message.msg_iovlen) =
            (spans.as_ptr().cast_mut().cast(), spans.len() as _);
        message.msg_control = (&raw mut controls).cast();
        message.msg_controllen =
            if segment.is_some() { size_of::<Controls>() } else { size_of::<Control<c_int>>() }
                as _;
        libc::sendmsg(socket.as_raw_fd(), &message, 0)
    })
}

/// Receives one datagram or a run of them. Gives the length of those that fitted, and of each.
pub fn receive(
    socket: &Socket,
    buffers: &mut [IoSliceMut<'_>],
) -> io::Result<Option<(usize, usize)>> {
    // SAFETY: as in `send`, with writable buffers.
    unsafe {
        let (mut message, mut control) = mem::zeroed::<(msghdr, Control<c_int>)>();
        (message.msg_iov, message.msg_iovlen) = (buffers.as_mut_ptr().cast(), buffers.len() as _);
        (message.msg_control, message.msg_controllen) =
            ((&raw mut control).cast(), size_of_val(&control) as _);
        let received = outcome(libc::recvmsg(socket.as_raw_fd(), &mut message, 0))?;
        let merged =
            (control.header.cmsg_level, control.header.cmsg_type) == (libc::SOL_UDP, libc::UDP_GRO);
        let whole = |len: usize, size: usize| {
            if message.msg_flags & libc::MSG_TRUNC == 0 {
                len
            } else if merged {
                len - len % size.max(1)
            } else {
                0
            }
        };
        Ok(received.map(|len| {
            let size = if merged { control.value as usize } else { len };
            (whole(len, size), size)
        }))
    }
}
