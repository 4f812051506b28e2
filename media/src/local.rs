//! Two processes on one host, joined by a Unix socket.
//!
//! A view of a mapped file is passed as the file's descriptor, and the receiver copies it to its
//! destination. So the two need no directory in common but the socket's, and can be in
//! different containers.

use std::io;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use socket2::SockAddr;

use crate::stream::{Dialer, Flavour, Listener, Stream};

const LOCAL: Flavour = Flavour { tune: |_| Ok(()), same_host: true };

/// A media that connects to the socket at `path`, and reconnects whenever it has to.
pub fn connect(path: &Path) -> io::Result<Stream> {
    Stream::new(LOCAL, Some(Dialer::new(SockAddr::unix(path)?, None)))
}

/// Listens at `path`, in place of a socket that nobody listens on any more.
pub fn listen(path: &Path) -> io::Result<Listener> {
    if path.symlink_metadata().is_ok_and(|file| !file.file_type().is_socket()) {
        return Err(io::Error::new(
            io::ErrorKind::AlreadyExists,
            "the file exists, and is not a socket",
        ));
    }
    if UnixStream::connect(path)
        .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    {
        std::fs::remove_file(path)?;
    }
    Listener::bind(&SockAddr::unix(path)?, LOCAL)
}
