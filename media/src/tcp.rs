//! TCP. Views of a mapped file go out by `sendfile`, and placed payloads are received straight
//! into their destination.
//!
//! `sendfile` raises `SIGPIPE` on a broken connection. Rust programs ignore that signal unless
//! they change it; any other host program must ignore it too.

use std::io;
use std::net::{IpAddr, SocketAddr};

use socket2::Socket;

pub(crate) use crate::socket::leave_by;
use crate::stream::{Dialer, Flavour, Listener, Stream};

const TCP: Flavour = Flavour { tune, same_host: false };

/// A media that connects to `peer`, from the interface with the address `via`, and reconnects
/// whenever it has to.
pub fn connect(peer: SocketAddr, via: Option<IpAddr>) -> io::Result<Stream> {
    Stream::new(TCP, Some(Dialer::new(peer.into(), via.map(|address| (address, leave_from as _)))))
}

/// Listens on `address`.
pub fn listen(address: SocketAddr) -> io::Result<Listener> {
    Listener::bind(&address.into(), TCP)
}

pub(crate) fn tune(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;

    // Pacing, as BBR does it, costs as much as the copy saved. Reno is open to every user.
    socket.set_tcp_congestion(b"reno")
}

fn leave_from(socket: &Socket, address: IpAddr) -> io::Result<()> {
    socket.bind(&SocketAddr::new(address, 0).into())?;
    leave_by(socket, address)
}
