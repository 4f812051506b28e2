//! What the back ends on raw socket calls share.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;

use libc::c_int;
use socket2::Socket;
use twinlane_memory::{Span, SpanMut};

const _: () = assert!(
    size_of::<Span>() == size_of::<libc::iovec>()
        && size_of::<SpanMut>() == size_of::<libc::iovec>()
);

/// The result of a system call. `None` stands for one that would block.
pub fn outcome(result: isize) -> io::Result<Option<usize>> {
    usize::try_from(result).map(Some).or_else(|_| blocked(io::Error::last_os_error()))
}

pub fn blocked<T>(error: io::Error) -> io::Result<Option<T>> {
    match error.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => Ok(None),
        _ => Err(error),
    }
}

/// Sets an option that is an `int`.
pub fn set_option(socket: &Socket, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let size = size_of::<c_int>() as libc::socklen_t;
    // SAFETY: the kernel reads only the value.
    let result = unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), size)
    };
    outcome(result as isize).map(drop)
}

/// The source address alone does not choose the way out: the routing table would.
#[cfg(any(feature = "tcp", feature = "channel"))]
pub fn leave_by(socket: &Socket, address: std::net::IpAddr) -> io::Result<()> {
    let interface =
        if_addrs::get_if_addrs()?.into_iter().find(|interface| interface.ip() == address);
    interface.map_or(Ok(()), |interface| socket.bind_device(Some(interface.name.as_bytes())))
}
