//! The media and the listeners that leg addresses stand for.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};

use twinlane_media::channel::udp;
use twinlane_media::fabric::{Fabric, FabricError};
use twinlane_media::{Instant, local, stream, tcp};

use super::{BoxedMedia, Error, LegAddress, Options, Socket};

/// A target's end of a leg.
pub enum Opening {
    Listener(Listener),
    Member(BoxedMedia),
}

pub enum Listener {
    Stream(stream::Listener),
    Udp(udp::Listener),
}

impl Listener {
    pub fn stray(&self) -> u64 {
        if let Self::Udp(listener) = self { listener.stray() } else { 0 }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Stream(listener) => listener.as_fd(),
            Self::Udp(listener) => listener.as_fd(),
        }
    }
}

impl LegAddress {
    /// A media that connects to this address, and reconnects whenever it has to.
    pub fn connect(&self, options: &Options) -> Result<BoxedMedia, Error> {
        let failed = |error| Error::Connect { leg: self.clone(), error };
        Ok(match self {
            Self::Tcp(Socket { port: 0, .. })
            | Self::Udp(Socket { port: 0, .. }, _)
            | Self::Fabric(Socket { port: 0, .. }, _) => {
                return Err(failed(io::Error::other("port 0 is only for listening")));
            }
            Self::Tcp(socket) => {
                Box::new(tcp::connect(self.resolve(socket, options)?, socket.via).map_err(failed)?)
            }
            Self::Udp(socket, settings) => {
                let (to, via) =
                    for_udp(self.resolve(socket, options)?, socket.via).map_err(failed)?;
                Box::new(udp::connect(to, via, settings).map_err(failed)?)
            }
            Self::Local(path) => Box::new(local::connect(path).map_err(failed)?),
            Self::Fabric(socket, config) => {
                let media =
                    Fabric::connect(self.resolve(socket, options)?, socket.via, (**config).clone());
                Box::new(media.map_err(|error| self.unusable(error))?)
            }
        })
    }

    /// A target's end, and this address with the port that it got.
    pub(super) fn listen(&self, options: &Options) -> Result<(Opening, Self), Error> {
        let (mut bound, failed) =
            (self.clone(), |error| Error::Listen { leg: self.clone(), error });
        let (socket, settings) = match &mut bound {
            Self::Local(path) => {
                return Ok((
                    Opening::Listener(Listener::Stream(local::listen(path).map_err(failed)?)),
                    bound,
                ));
            }
            Self::Tcp(socket) => (socket, None),
            Self::Udp(socket, settings) => (socket, Some(*settings)),
            Self::Fabric(socket, config) => {
                (config.check().map(|()| socket).map_err(|error| self.unusable(error))?, None)
            }
        };
        let address = self.resolve(socket, options)?;
        let datagrams = settings
            .map(|settings| Ok((for_udp(address, socket.via)?, settings)))
            .transpose()
            .map_err(failed)?;
        let listener = match datagrams {
            Some(((group, Some(via)), settings)) if group.ip().is_multicast() => {
                return Ok((
                    Opening::Member(Box::new(udp::join(group, via, &settings).map_err(failed)?)),
                    bound,
                ));
            }
            _ if socket.via.is_some() => {
                return Err(failed(io::Error::other(
                    "`via` is for the sending end; give the address as the host",
                )));
            }
            Some(((address, _), settings)) => {
                let listener = udp::Listener::bind(address, &settings).map_err(failed)?;
                *socket = listener.address().map_err(failed)?.into();
                Listener::Udp(listener)
            }
            None => {
                let listener = tcp::listen(address).map_err(failed)?;
                listener.address().into_iter().for_each(|address| *socket = address.into());
                Listener::Stream(listener)
            }
        };
        Ok((Opening::Listener(listener), bound))
    }

    /// The next connection that waits at this leg's listener, with a name for its status.
    pub(super) fn accept(
        &self,
        listener: &mut Listener,
        now: Instant,
    ) -> Result<Option<(String, BoxedMedia)>, Error> {
        let name = |peer: Option<SocketAddr>| {
            peer.map_or_else(|| self.to_string(), |peer| format!("{self} from {peer}"))
        };
        let accepted = match listener {
            Listener::Stream(listener) => listener.accept().map_err(Error::System)?,
            Listener::Udp(listener) => {
                let accepted = listener.accept(now).map_err(Error::System)?;
                return Ok(accepted
                    .map(|(channel, peer)| (name(Some(peer.into())), Box::new(channel) as _)));
            }
        };
        let Some((stream, peer)) = accepted else { return Ok(None) };
        let media: BoxedMedia = match self {
            Self::Fabric(_, config) => Box::new(
                Fabric::accept(stream, (**config).clone()).map_err(|error| self.unusable(error))?,
            ),
            _ => Box::new(stream),
        };
        Ok(Some((name(peer), media)))
    }

    fn unusable(&self, error: FabricError) -> Error {
        Error::Fabric { leg: self.clone(), error }
    }

    fn resolve(
        &self,
        Socket { host, port, via }: &Socket,
        options: &Options,
    ) -> Result<SocketAddr, Error> {
        let failed = |error| Error::Resolve { leg: self.clone(), error };
        let usable =
            |address: &SocketAddr| via.is_none_or(|via| via.is_ipv4() == address.is_ipv4());
        // IPv4 first, so that both ends take a name such as `localhost` the same way.
        let address = (host.as_str(), *port)
            .to_socket_addrs()
            .map_err(failed)?
            .filter(usable)
            .min_by_key(SocketAddr::is_ipv6);
        let address = address.ok_or_else(|| {
            failed(io::Error::other("it has no address of the same family as `via`"))
        })?;
        if options.trusted_network || address.ip().to_canonical().is_loopback() {
            Ok(address)
        } else {
            Err(Error::Untrusted(self.clone()))
        }
    }
}

fn for_udp(
    address: SocketAddr,
    via: Option<IpAddr>,
) -> io::Result<(SocketAddrV4, Option<Ipv4Addr>)> {
    let problem = match (address, via) {
        (SocketAddr::V6(_), _) | (_, Some(IpAddr::V6(_))) => "udp legs need IPv4",
        (SocketAddr::V4(group), None) if group.ip().is_multicast() => {
            "a multicast group needs ?via=ADDRESS, that of the interface to use"
        }
        (SocketAddr::V4(group), _) if group.ip().is_multicast() && group.port() == 0 => {
            "a multicast group needs a port"
        }
        (SocketAddr::V4(address), Some(IpAddr::V4(via))) => return Ok((address, Some(via))),
        (SocketAddr::V4(address), None) => return Ok((address, None)),
    };
    Err(io::Error::other(problem))
}
