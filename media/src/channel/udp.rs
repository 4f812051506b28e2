//! Channels on UDP sockets.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use socket2::SockRef;
use twinlane_memory::SizeClass;

use super::handshake::Outcome;
use super::packet::{HEADER, Header, Kind, MAGIC, greeting};
use super::{Channel, JUMBO, Role, SMALLEST, Wire};
use crate::udp::{Config, Mode, Udp};
use crate::{Filter, Instant, Media};

/// The bytes of an IPv4 and a UDP header.
const WRAPPING: usize = 28;
/// Headers, runs of them, copies of small payloads, and checked pieces of large ones.
const MEMORY: &[SizeClass] = &[
    SizeClass { size: 64, count: 2048 },
    SizeClass { size: 4096 + 128, count: 512 },
    SizeClass { size: 32 << 10, count: 32 },
    SizeClass { size: 256 << 10, count: 12 },
];

/// The settings of a channel's socket.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// The largest IP packet, 1280 to 9000. Without one, that of the route, or less if that does not get through.
    pub mtu: Option<u16>,
    /// The time to live. Without one, 64, and for a group 16.
    pub ttl: Option<u8>,
    /// The DSCP of every datagram.
    pub dscp: u8,
    /// The receive buffer to ask for. Without one, 4 MiB, of which the system may grant less.
    pub buffer: Option<usize>,
}

impl Settings {
    fn config(&self, interface: Ipv4Addr, mode: Mode) -> Config {
        let (usual, ttl) =
            (Config::multicast(interface), if let Mode::Multicast(_) = mode { 16 } else { 64 });
        let (ttl, buffer) = (self.ttl.unwrap_or(ttl), self.buffer.unwrap_or(usual.buffer));
        Config { mode, frame: 1472, ttl, dscp: [self.dscp; 8], buffer, memory: MEMORY, ..usual }
    }
}

/// A socket, and where it sends.
#[derive(Debug)]
pub struct Socket {
    udp: Udp,
    to: SocketAddrV4,
    via: Option<Ipv4Addr>,
    most: usize,
}

impl Socket {
    fn channel(
        udp: Udp,
        to: SocketAddrV4,
        via: Option<Ipv4Addr>,
        settings: &Settings,
        role: Role,
    ) -> io::Result<Channel<Self>> {
        let most = settings.mtu.map_or(JUMBO, |mtu| usize::from(mtu).saturating_sub(WRAPPING));
        if !(SMALLEST..=JUMBO).contains(&most) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "the MTU must be 1280 to 9000",
            ));
        }
        Channel::new(Self { udp, to, via, most }, role)
    }
}

/// A channel to a [`Listener`], or the source of a group, through the interface with the address `via`.
/// A source needs one, as that is where it tells its members to answer.
pub fn connect(
    to: SocketAddrV4,
    via: Option<Ipv4Addr>,
    settings: &Settings,
) -> io::Result<Channel<Socket>> {
    let config = settings
        .config(via.unwrap_or(Ipv4Addr::UNSPECIFIED), Mode::Unicast { port: 0, peer: Some(to) });
    let (ttl, role) = if to.ip().is_multicast() {
        (settings.ttl.unwrap_or(16), Role::Source)
    } else {
        (config.ttl, Role::Dialer)
    };
    Socket::channel(Udp::open(Config { ttl, ..config })?, to, via, settings, role)
}

/// A member of a group, on the interface with the address `via`.
pub fn join(
    group: SocketAddrV4,
    via: Ipv4Addr,
    settings: &Settings,
) -> io::Result<Channel<Socket>> {
    let mut udp = Udp::open(settings.config(via, Mode::Multicast(group.port())))?;
    let joined =
        udp.set_filters(&mut [Filter { id: group.ip().to_bits(), mask: u32::MAX }].into_iter());
    joined.map_err(|_| udp.take_fault().unwrap_or(io::ErrorKind::Other.into()))?;
    Socket::channel(udp, group, Some(via), settings, Role::Member)
}

impl Media for Socket {
    crate::media::forward_all!(self => self.udp);
}

impl Wire for Socket {
    fn prepare(&mut self) -> io::Result<usize> {
        self.udp.take_fault();
        self.via.map_or(Ok(()), |via| crate::socket::leave_by(self.udp.socket(), via.into()))?;
        // The interface may have been made again.
        self.via.map_or(Ok(()), |via| self.udp.socket().set_multicast_if_v4(&via))?;
        // A source must stay open to every member, so another socket asks for its route.
        let probe = self
            .to
            .ip()
            .is_multicast()
            .then(|| UdpSocket::bind((self.via.unwrap_or(Ipv4Addr::UNSPECIFIED), 0)))
            .transpose()?;
        let socket = probe.as_ref().map_or(SockRef::from(self.udp.socket()), SockRef::from);
        socket.connect(&self.to.into())?;
        Ok((rustix::net::sockopt::ip_mtu(&*socket)? as usize)
            .saturating_sub(WRAPPING)
            .min(self.most))
    }

    fn set_frame(&mut self, frame: usize) {
        self.udp.set_frame(frame);
    }

    fn buffer(&self) -> usize {
        self.udp.socket().recv_buffer_size().unwrap_or(0)
    }

    fn address(&self) -> SocketAddrV4 {
        self.udp.address().unwrap_or(self.to)
    }

    fn rejoin(&mut self) {
        self.udp.rejoin();
    }

    fn aim(&mut self, source: SocketAddrV4) {
        self.udp.set_peer(source);
    }
}

/// A socket that dialers connect to. It keeps nothing of one that has not echoed a cookie.
#[derive(Debug)]
pub struct Listener {
    socket: UdpSocket,
    settings: Settings,
    key: RandomState,
    /// The latest that were accepted, whose requests may still be waiting here.
    accepted: VecDeque<(SocketAddrV4, u32)>,
    stray: u64,
}

impl Listener {
    /// Listens on `address`.
    pub fn bind(address: SocketAddrV4, settings: &Settings) -> io::Result<Self> {
        let socket = UdpSocket::bind(address)?;
        socket.set_nonblocking(true)?;
        // Only now, so that a port that is in use is refused. Each connection's socket shares it.
        SockRef::from(&socket).set_reuse_address(true)?;
        Ok(Self {
            socket,
            settings: *settings,
            key: RandomState::new(),
            accepted: VecDeque::new(),
            stray: 0,
        })
    }

    /// Its address, with the port that was chosen for it.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// The datagrams that it has dropped.
    pub fn stray(&self) -> u64 {
        self.stray
    }

    /// Answers a bounded number of datagrams, and gives the first dialer that has proved its address.
    /// That channel closes for good when its connection ends.
    pub fn accept(&mut self, now: Instant) -> io::Result<Option<(Channel<Socket>, SocketAddrV4)>> {
        let mut datagram = [0; JUMBO + 1];
        for _ in 0..64 {
            let received =
                self.socket.recv_from(&mut datagram).map(Some).or_else(crate::socket::blocked)?;
            let (Some((len, SocketAddr::V4(peer))), SocketAddr::V4(own)) =
                (received, self.address()?)
            else {
                break;
            };
            let request = Header::decode(&datagram[..len])
                .filter(|(header, _)| header.kind == Kind::Connect && len >= SMALLEST);
            let Some((header, body, [low, high])) =
                request.and_then(|(header, body)| Some((header, body, greeting(body)?)))
            else {
                self.stray += 1;
                continue;
            };
            // A cookie lasts 4 to 8 s, so that a recording of one is soon of no use.
            let cookies = [0, 1]
                .map(|age| self.key.hash_one((peer, header.id, (now.0 >> 32).wrapping_sub(age))));
            if !cookies.contains(&(u64::from(low) | u64::from(high) << 32)) {
                let mut challenge = [0; HEADER + 16];
                let body: [&[u8]; 3] =
                    [&MAGIC, &(len as u32).to_le_bytes(), &cookies[0].to_le_bytes()];
                Header { kind: Kind::Challenge, ..header }.write(&body, &mut challenge);
                // The dialer asks again.
                let _ = self.socket.send_to(&challenge, peer);
            } else if !self.accepted.contains(&(peer, header.id)) {
                self.accepted.truncate(255);
                self.accepted.push_front((peer, header.id));
                let mode = Mode::Unicast { port: own.port(), peer: Some(peer) };
                let udp = Udp::open(Config {
                    shared_port: true,
                    ..self.settings.config(*own.ip(), mode)
                })?;
                udp.socket().connect(&peer.into())?;
                let mut channel = Socket::channel(udp, peer, None, &self.settings, Role::Acceptor)?;
                if let Outcome::Agreed(agreement) = channel.handshake.heard(now, header, body, None)
                {
                    channel.begin(now, agreement);
                }
                channel.once = true;
                return Ok(Some((channel, peer)));
            }
        }
        Ok(None)
    }
}

/// Readable while datagrams wait.
impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
