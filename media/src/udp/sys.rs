//! The socket calls with segment sizes, which no safe wrapper has.
#![allow(unsafe_code)]

use std::io::{self, IoSliceMut};
use std::net::SocketAddrV4;
use std::os::fd::AsRawFd;
use std::{mem, ptr};

use libc::{c_int, cmsghdr, mmsghdr, msghdr};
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
    let (to, socket) = (SockAddr::from(to), socket.as_raw_fd());
    // SAFETY: zeros are valid for both structures. Spans are laid out as `iovec` and readable,
    // and all that the message points to outlives the call.
    outcome(unsafe {
        if let ([span], 0, None) = (spans, dscp, segment) {
            // The kernel has less to copy and check, which a lone message notices.
            return outcome(libc::sendto(
                socket,
                span.as_ptr().cast(),
                span.len(),
                0,
                to.as_ptr().cast(),
                to.len(),
            ));
        }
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
        libc::sendmsg(socket, &message, 0)
    })
}

/// One datagram or a run of them.
#[derive(Clone, Copy)]
pub struct Arrival {
    /// The length of those that fitted.
    pub len: usize,
    /// The length of each.
    pub size: usize,
}

/// Receives into as many of `places` as there is something for.
pub fn receive<const N: usize>(
    socket: &Socket,
    places: &mut [[IoSliceMut<'_>; 2]; N],
) -> io::Result<heapless::Vec<Arrival, N>> {
    // SAFETY: as in `send`, with writable buffers.
    let (messages, controls, count) = unsafe {
        let (mut messages, mut controls) = mem::zeroed::<([mmsghdr; N], [Control<c_int>; N])>();
        for ((message, control), place) in messages.iter_mut().zip(&mut controls).zip(places) {
            let message = &mut message.msg_hdr;
            (message.msg_iov, message.msg_iovlen) = (place.as_mut_ptr().cast(), place.len() as _);
            message.msg_controllen = size_of_val(control) as _;
            message.msg_control = (&raw mut *control).cast();
        }
        let count =
            libc::recvmmsg(socket.as_raw_fd(), messages.as_mut_ptr(), N as _, 0, ptr::null_mut());
        (messages, controls, outcome(count as isize)?.unwrap_or(0))
    };
    let arrival = |(message, control): (&mmsghdr, &Control<c_int>)| {
        let (len, header) = (message.msg_len as usize, control.header);
        let merged = (header.cmsg_level, header.cmsg_type) == (libc::SOL_UDP, libc::UDP_GRO);
        let size = if merged { control.value as usize } else { len };
        let cut = message.msg_hdr.msg_flags & libc::MSG_TRUNC != 0;
        let lost = if !cut {
            0
        } else if merged {
            len % size.max(1)
        } else {
            len
        };
        Arrival { len: len - lost, size }
    };
    Ok(messages.iter().zip(&controls).take(count).map(arrival).collect())
}
