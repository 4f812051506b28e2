//! The socket under an endpoint of the tcp provider, which libfabric has no call to set up.
#![allow(unsafe_code)]

use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};

use socket2::{Socket, Type};

/// Second descriptors for this process's TCP sockets that are bound to `address`. Its port is 0 for
/// those that leave the choice until they connect.
pub fn bound_to(address: SocketAddr) -> impl Iterator<Item = Socket> {
    std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().filter_map(move |entry| {
        // Closing a copy of any other file could release its locks.
        let is_socket = std::fs::read_link(entry.path()).ok()?.to_str()?.starts_with("socket:");
        let number: RawFd = entry.file_name().to_str()?.parse().ok().filter(|_| is_socket)?;
        // SAFETY: it is only copied. If it has just been closed that fails, and whatever has taken
        // its number is looked at afresh.
        let socket =
            Socket::from(unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned().ok()?);
        (socket.local_addr().ok()?.as_socket()? == address && socket.r#type().ok()? == Type::STREAM)
            .then_some(socket)
    })
}
