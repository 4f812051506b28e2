//! What the `tcp` and `local` back ends share: frames in bursts over a stream socket.

mod burst;
mod dial;
mod files;
mod inbound;
mod listen;
mod outbound;
mod pace;
mod sys;

use std::error::Error;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use socket2::{SockAddr, Socket};
use twinlane_memory::{Pool, PoolMonitor, SizeClass, View};

pub use self::burst::LIMITS;
pub(crate) use self::dial::Dialer;
use self::inbound::Inbound;
pub use self::listen::Listener;
use self::outbound::Outbound;
use crate::{Counters, Instant, Limits, Link, Media, Receiver, TxItem};

/// Pages are touched only as blocks are first used, so a leg that keeps up costs very little.
const MEMORY: &[SizeClass] = &[
    SizeClass { size: 64, count: 1024 },
    SizeClass { size: 4096 + 128, count: 256 },
    SizeClass { size: 32 << 10, count: 32 },
    SizeClass { size: burst::MAX_FRAMES_SIZE, count: 8 },
];

/// How soon to look again when the RX memory is all in use.
const MEMORY_RETRY: Duration = Duration::from_millis(1);

/// Why a stream went down, or does not come up.
#[derive(Debug, thiserror::Error)]
pub enum StreamError {
    /// No connection could be made.
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    /// The peer closed the connection.
    #[error("the peer closed the connection")]
    Closed,
    /// The peer sent something else than bursts.
    #[error("the peer does not speak twinlane's protocol")]
    Garbage,
    /// A file was shorter than a view of it.
    #[error("a ring file was truncated while it was being sent")]
    Truncated,
    /// The connection failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// What differs between the back ends.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flavour {
    /// Sets a new socket's options.
    pub tune: fn(&Socket) -> io::Result<()>,
    /// Whether the socket is a Unix one, which passes files in place of their bytes.
    pub same_host: bool,
}

/// One connection as a [`Media`]. One that was dialled reconnects for ever; one that was
/// accepted closes for good.
#[derive(Debug)]
pub struct Stream {
    flavour: Flavour,
    dialer: Option<Dialer>,
    connection: Option<Connection>,
    epoch: u32,
    /// Stands for whichever sockets are in use, so that the descriptor never changes.
    epoll: OwnedFd,
    tx: Pool,
    rx: Pool,
    counters: Counters,
    fault: Option<StreamError>,
}

#[derive(Debug)]
struct Connection {
    socket: Socket,
    inbound: Inbound,
    outbound: Outbound,
    interest: EventFlags,
    retry_at: Instant,
}

impl Stream {
    pub(crate) fn new(flavour: Flavour, dialer: Option<Dialer>) -> io::Result<Self> {
        let pool = || Pool::in_pages(MEMORY);
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let (tx, rx, counters) = (pool()?, pool()?, Counters::default());
        Ok(Self {
            flavour,
            dialer,
            connection: None,
            epoch: 0,
            epoll,
            tx,
            rx,
            counters,
            fault: None,
        })
    }

    /// The addresses of this end and of the peer, while a TCP connection is up.
    pub fn addresses(&self) -> Option<(IpAddr, IpAddr)> {
        let socket = &self.connection.as_ref()?.socket;
        let ip =
            |address: io::Result<SockAddr>| Some(address.ok()?.as_socket()?.ip().to_canonical());
        ip(socket.local_addr()).zip(ip(socket.peer_addr()))
    }

    fn attach(&mut self, socket: Socket) -> io::Result<()> {
        let interest = EventFlags::IN;
        epoll::add(&self.epoll, &socket, EventData::new_u64(0), interest)?;
        let inbound = Inbound::new(self.flavour.same_host);
        let outbound = Outbound::new(&socket, self.flavour.same_host)?;
        self.connection =
            Some(Connection { socket, inbound, outbound, interest, retry_at: Instant::NEVER });
        self.epoch = self.epoch.wrapping_add(1);
        self.fault = None;
        Ok(())
    }

    fn detach(&mut self) {
        if let Some(connection) = self.connection.take() {
            // Abort, so that the kernel does not deliver a stale backlog once the path is back.
            let _ = connection.socket.set_linger(Some(Duration::ZERO));
            // Closing is not enough while a child that is being spawned has a copy.
            let _ = epoll::delete(&self.epoll, &connection.socket);
            self.counters.failed += self.counters.in_flight();
        }
    }

    /// Runs `work` on the connection, if there is one, and drops it on failure.
    fn with_connection(
        &mut self,
        work: impl FnOnce(&mut Connection, &Pool, &mut Counters) -> Result<(), StreamError>,
    ) {
        let Some(connection) = &mut self.connection else { return };
        let result = work(connection, &self.rx, &mut self.counters);
        if let Err(fault) = result.and_then(|()| Ok(connection.update_interest(&self.epoll)?)) {
            self.detach();
            self.fault = Some(fault);
        }
    }
}

impl Connection {
    fn update_interest(&mut self, epoll: &OwnedFd) -> io::Result<()> {
        let mut wanted = EventFlags::empty();
        wanted.set(EventFlags::IN, self.retry_at == Instant::NEVER);
        wanted.set(EventFlags::OUT, self.outbound.wants_to_write());
        if std::mem::replace(&mut self.interest, wanted) != wanted {
            epoll::modify(epoll, &self.socket, EventData::new_u64(0), wanted)?;
        }
        Ok(())
    }
}

impl Media for Stream {
    fn limits(&self) -> Limits {
        let amount = self.connection.as_ref().map(|connection| connection.outbound.amount);
        Limits { placement: amount.or(LIMITS.placement), ..LIMITS }
    }

    fn tx_memory(&self) -> &Pool {
        &self.tx
    }

    fn rx_memory(&self) -> PoolMonitor {
        self.rx.monitor()
    }

    fn reaches(&self, _: &View) -> bool {
        true
    }

    fn link(&self) -> Link {
        match (&self.connection, &self.dialer) {
            (Some(_), _) => Link::Up { epoch: self.epoch },
            (None, Some(_)) => Link::Down,
            (None, None) => Link::Closed,
        }
    }

    fn fault(&self) -> Option<&(dyn Error + 'static)> {
        self.fault.as_ref().map(|fault| fault as _)
    }

    fn submit(&mut self, now: Instant, items: &mut dyn Iterator<Item = TxItem>) {
        self.with_connection(|connection, _, counters| {
            connection.outbound.submit(&connection.socket, now, items, counters)
        });
    }

    fn poll(&mut self, now: Instant, receiver: &mut dyn Receiver) {
        if let (None, Some(dialer)) = (&self.connection, &mut self.dialer) {
            let socket = dialer.poll(now, self.flavour, &self.epoll);
            if let Err(error) =
                socket.and_then(|socket| socket.map_or(Ok(()), |socket| self.attach(socket)))
            {
                self.fault = Some(StreamError::Connect(error));
            }
            return;
        }
        self.with_connection(|connection, rx, counters| {
            let had_memory =
                connection.inbound.read(&connection.socket, now, rx, receiver, counters)?;
            connection.retry_at = if had_memory { Instant::NEVER } else { now + MEMORY_RETRY };
            connection.outbound.resume(&connection.socket, now, counters)
        });
    }

    fn poll_at(&self) -> Instant {
        let dial_at = self.dialer.as_ref().map_or(Instant::NEVER, Dialer::poll_at);
        self.connection.as_ref().map_or(dial_at, |connection| connection.retry_at)
    }

    fn reset(&mut self, _: Instant) {
        self.detach();
    }

    fn counters(&self) -> Counters {
        self.counters
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }
}
