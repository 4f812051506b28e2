//! Accepting connections.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use socket2::{SockAddr, Socket, Type};

use super::{Flavour, Stream, sys};

/// A socket that peers connect to. Its descriptor is readable while one is waiting.
#[derive(Debug)]
pub struct Listener {
    socket: Socket,
    flavour: Flavour,
    /// A Unix socket's file, which goes with the listener.
    file: Option<PathBuf>,
}

impl Listener {
    pub(crate) fn bind(address: &SockAddr, flavour: Flavour) -> io::Result<Self> {
        let socket = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        // Set before any handshake, since a connection keeps traces of its first settings.
        (flavour.tune)(&socket)?;
        socket.bind(address)?;
        let listener = Self { socket, flavour, file: address.as_pathname().map(PathBuf::from) };
        listener.socket.listen(1024)?;
        Ok(listener)
    }

    /// The address that a TCP listener has, with the port that was chosen for it.
    pub fn address(&self) -> Option<SocketAddr> {
        self.socket.local_addr().ok()?.as_socket()
    }

    /// The next waiting connection, and for TCP its peer's address.
    pub fn accept(&self) -> io::Result<Option<(Stream, Option<SocketAddr>)>> {
        let accepted = self.socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
        let Some((socket, peer)) = accepted.map(Some).or_else(sys::blocked)? else {
            return Ok(None);
        };
        (self.flavour.tune)(&socket)?;
        let mut stream = Stream::new(self.flavour, None)?;
        stream.attach(socket)?;
        Ok(Some((stream, peer.as_socket())))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(file) = &self.file {
            let _ = std::fs::remove_file(file);
        }
    }
}
