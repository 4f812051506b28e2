//! UDP on one IPv4 interface: to multicast groups, or to one peer.
//!
//! Runs of frames leave in one call (`UDP_SEGMENT`) and arrive in one (`UDP_GRO`). Where the
//! kernel or the driver cannot do that, each frame takes a call of its own.

mod inbound;
mod outbound;
mod sys;

use std::error::Error;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::{self, EventData, EventFlags};
use socket2::{Domain, Socket, Type};
use twinlane_memory::{Pool, PoolMonitor, SizeClass, View};

use self::inbound::Inbound;
use self::outbound::{Outbound, Sending};
use crate::{
    Counters, Filter, FilterError, Frames, Instant, Limits, Link, Media, Receiver, TxItem,
};

/// The most bytes in a datagram, or in a run of them.
const MAX_BYTES: usize = 65_507;
/// The most datagrams in a run: on recent kernels, and on all that have runs.
const MAX_SEGMENTS: usize = 128;
const SURE_SEGMENTS: usize = 64;

const MEMORY: &[SizeClass] = &[
    SizeClass { size: 64, count: 4096 },
    SizeClass { size: 256, count: 2048 },
    SizeClass { size: 2048, count: 1024 },
    SizeClass { size: 16 << 10, count: 128 },
    SizeClass { size: 128 << 10, count: 32 },
    SizeClass { size: 2 << 20, count: 8 },
];

/// Whom a [`Udp`] talks to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Each item goes to the group in its route, on this port, and filters are groups to join.
    Multicast(u16),
    /// Every item goes to one peer, and all that comes to one port is received.
    Unicast {
        /// The port to receive on; 0 chooses a free one.
        port: u16,
        /// The peer, if anything is to be sent.
        peer: Option<SocketAddrV4>,
    },
}

/// The settings of a [`Udp`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// The address of the local interface.
    pub interface: Ipv4Addr,
    /// Whom it talks to.
    pub mode: Mode,
    /// The most bytes in a datagram that it sends. It receives any size.
    pub frame: usize,
    /// The time to live.
    pub ttl: u8,
    /// The DSCP of each priority, from the most urgent.
    pub dscp: [u8; 8],
    /// Whether to use segmentation and receive offload where there are any.
    pub offload: bool,
    /// The receive buffer to ask for. The system may grant less.
    pub buffer: usize,
    /// Whether other sockets that allow it may have the same unicast port.
    pub shared_port: bool,
    /// Its TX memory.
    pub memory: &'static [SizeClass],
}

impl Config {
    /// Cyphal/UDP on the interface with this address: port 9382, datagrams of 1432 bytes, a time
    /// to live of 16, and DSCP 0.
    pub const fn multicast(interface: Ipv4Addr) -> Self {
        Self {
            interface,
            mode: Mode::Multicast(9382),
            frame: 1432,
            ttl: 16,
            dscp: [0; 8],
            offload: true,
            buffer: 4 << 20,
            shared_port: false,
            memory: MEMORY,
        }
    }

    /// The same, but between `local` and `peer`.
    pub const fn unicast(local: SocketAddrV4, peer: Option<SocketAddrV4>) -> Self {
        Self { mode: Mode::Unicast { port: local.port(), peer }, ..Self::multicast(*local.ip()) }
    }
}

/// One interface as a [`Media`]. Its link is always up: a frame that cannot leave just fails.
#[derive(Debug)]
pub struct Udp {
    config: Config,
    limits: Limits,
    peer: Option<SocketAddrV4>,
    epoll: OwnedFd,
    /// Sends, and for unicast also receives.
    socket: Socket,
    /// One socket for each group, since Linux lets one join only twenty.
    groups: Vec<(u32, Socket)>,
    inbound: Inbound,
    outbound: Outbound,
    wants_to_write: bool,
    tx: Pool,
    epoch: u32,
    counters: Counters,
    fault: Option<io::Error>,
}

impl Udp {
    /// Opens the interface.
    pub fn open(config: Config) -> io::Result<Self> {
        if !(1..=MAX_BYTES).contains(&config.frame) || config.dscp.iter().any(|dscp| *dscp > 63) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "a datagram is 1 to 65507 bytes, and a DSCP 0 to 63",
            ));
        }
        let socket = new_socket(&config)?;
        let port = if let Mode::Unicast { port, .. } = config.mode { port } else { 0 };
        socket.set_reuse_address(config.shared_port)?;
        socket.bind(&SocketAddrV4::new(config.interface, port).into())?;
        socket.set_multicast_if_v4(&config.interface)?;
        socket.set_multicast_ttl_v4(config.ttl.into())?;
        socket.set_ttl_v4(config.ttl.into())?;
        // A datagram that is too large for the path must fail, not be fragmented.
        sys::set_option(&socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)?;
        let offload =
            config.offload && sys::set_option(&socket, libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok();
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &socket, EventData::new_u64(OWN), EventFlags::IN)?;

        Ok(Self {
            inbound: Inbound::new(config.frame)?,
            outbound: Outbound::new(offload),
            tx: Pool::in_pages(config.memory)?,
            limits: limits(config.frame),
            peer: if let Mode::Unicast { peer, .. } = config.mode { peer } else { None },
            config,
            epoll,
            socket,
            groups: Vec::new(),
            wants_to_write: false,
            epoch: 0,
            counters: Counters::default(),
            fault: None,
        })
    }

    /// The address that it sends from, and for unicast receives on.
    pub fn address(&self) -> io::Result<SocketAddrV4> {
        self.socket.local_addr()?.as_socket_ipv4().ok_or(io::ErrorKind::AddrNotAvailable.into())
    }

    /// Sends every item to `address` from now on.
    pub fn set_peer(&mut self, address: SocketAddrV4) {
        self.peer = Some(address);
    }

    #[cfg(feature = "channel")]
    pub(crate) fn set_frame(&mut self, frame: usize) {
        self.limits = limits(frame);
    }

    #[cfg(feature = "channel")]
    pub(crate) fn socket(&self) -> &Socket {
        &self.socket
    }

    #[cfg(feature = "channel")]
    pub(crate) fn take_fault(&mut self) -> Option<io::Error> {
        self.fault.take()
    }

    /// Joins its groups anew, as an interface that is made again has none.
    #[cfg(feature = "channel")]
    pub(crate) fn rejoin(&self) {
        for (group, socket) in &self.groups {
            // This fails where it is still a member, or the interface is not back.
            let _ = socket.join_multicast_v4(&(*group).into(), &self.config.interface);
        }
    }

    fn join(&mut self, group: u32, port: u16) -> io::Result<()> {
        let socket = new_socket(&self.config)?;
        socket.set_reuse_address(true)?;
        // Otherwise it would also get the group's traffic from every other interface.
        socket.set_multicast_all_v4(false)?;
        socket.bind(&SocketAddrV4::new(group.into(), port).into())?;
        socket.join_multicast_v4(&group.into(), &self.config.interface)?;
        epoll::add(&self.epoll, &socket, EventData::new_u64(group.into()), EventFlags::IN)?;
        self.groups
            .insert(self.groups.partition_point(|(other, _)| *other < group), (group, socket));
        Ok(())
    }

    fn send(&mut self, now: Instant, items: &mut dyn Iterator<Item = TxItem>) {
        let sending = Sending {
            socket: &self.socket,
            config: &self.config,
            limits: self.limits,
            peer: self.peer,
        };
        let blocked =
            self.outbound.submit(now, &sending, items, &mut self.counters, &mut self.fault);
        if std::mem::replace(&mut self.wants_to_write, blocked) != blocked {
            let interest = if blocked { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            let changed =
                epoll::modify(&self.epoll, &self.socket, EventData::new_u64(OWN), interest);
            changed.unwrap_or_else(|error| self.fault = Some(error.into()));
        }
    }
}

/// The token of the socket that sends, which no group has.
const OWN: u64 = u64::MAX;

fn limits(frame: usize) -> Limits {
    Limits::of(frame, SURE_SEGMENTS.min(MAX_BYTES / frame), None)
}

fn new_socket(config: &Config) -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM.nonblocking(), None)?;
    socket.set_recv_buffer_size(config.buffer)?;
    socket.set_send_buffer_size(256 << 10)?;
    if config.offload {
        // Without it, datagrams just come one at a time.
        let _ = sys::set_option(&socket, libc::SOL_UDP, libc::UDP_GRO, 1);
    }
    Ok(socket)
}

impl Media for Udp {
    #[inline]
    fn limits(&self) -> Limits {
        self.limits
    }

    #[inline]
    fn tx_memory(&self) -> &Pool {
        &self.tx
    }

    fn rx_memory(&self) -> PoolMonitor {
        self.inbound.memory.monitor()
    }

    fn reaches(&self, _: &View) -> bool {
        true
    }

    #[inline]
    fn link(&self) -> Link {
        Link::Up { epoch: self.epoch }
    }

    fn fault(&self) -> Option<&(dyn Error + 'static)> {
        self.fault.as_ref().map(|fault| fault as _)
    }

    fn set_filters(
        &mut self,
        filters: &mut dyn Iterator<Item = Filter>,
    ) -> Result<(), FilterError> {
        let Mode::Multicast(port) = self.config.mode else { return Ok(()) };
        let wanted: std::collections::BTreeSet<_> = filters.map(|filter| filter.id).collect();
        for (_, socket) in self.groups.extract_if(.., |(group, _)| !wanted.contains(group)) {
            let _ = epoll::delete(&self.epoll, &socket);
        }
        for group in wanted {
            if self.groups.binary_search_by_key(&group, |(group, _)| *group).is_err() {
                self.join(group, port)
                    .map_err(|error| self.fault = Some(error))
                    .or(Err(FilterError))?;
            }
        }
        Ok(())
    }

    fn submit(&mut self, now: Instant, items: &mut dyn Iterator<Item = TxItem>) {
        self.send(now, items);
    }

    #[inline]
    fn injects(&self) -> bool {
        !self.wants_to_write
    }

    fn inject(&mut self, frames: Frames<'_>) -> bool {
        let sending = Sending {
            socket: &self.socket,
            config: &self.config,
            limits: self.limits,
            peer: self.peer,
        };
        let sent = self.outbound.inject(&sending, frames);
        if sent {
            self.counters.count_injected(frames);
            self.fault = None;
        }
        sent
    }

    fn poll(&mut self, now: Instant, receiver: &mut dyn Receiver) {
        if self.wants_to_write {
            self.send(now, &mut std::iter::empty());
        }
        let mut read = |socket| {
            self.inbound
                .read(socket, receiver, &mut self.counters)
                .unwrap_or_else(|error| self.fault = Some(error))
        };
        if let Mode::Unicast { .. } = self.config.mode {
            return read(&self.socket);
        }
        let mut events = [std::mem::MaybeUninit::uninit(); 16];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Default::default()))
        else {
            return;
        };
        for token in events.iter().map(|event| { event.data }.u64()) {
            let group = self.groups.binary_search_by_key(&token, |(group, _)| (*group).into());
            read(group.map_or(&self.socket, |place| &self.groups[place].1));
        }
    }

    fn reset(&mut self, _: Instant) {
        self.outbound.fail_all(&mut self.counters);
        self.epoch = self.epoch.wrapping_add(1);
    }

    fn counters(&self) -> Counters {
        self.counters
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }
}
