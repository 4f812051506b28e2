//! A connection over datagrams, or a multicast group, for flows.
//!
//! A [`Channel`] numbers its datagrams, so that their loss is counted and strays are dropped, and it
//! paces them. It repairs nothing: only the lizard knows what every leg has lost. It runs on any
//! [`Wire`], and [`udp`] makes the real ones.

mod handshake;
mod pace;
mod packet;
mod sequence;
mod session;
pub mod udp;

use std::error::Error;
use std::io;
use std::iter;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use twinlane_memory::{Pool, PoolMonitor, Shared, SizeClass, View};

use self::handshake::{Agreement, Handshake, Outcome};
use self::pace::Pace;
pub use self::packet::HEADER;
use self::packet::{Header, Kind};
use self::session::Session;
use crate::{Counters, Instant, Limits, Link, Media, Packets, Receiver, TxItem};

/// The bounds on a datagram: what fits an MTU of 1280, and of 9000.
pub const SMALLEST: usize = 1252;
const JUMBO: usize = 8972;
/// The largest frame, which goes in several datagrams.
const LARGEST: usize = 66 << 10;

/// A media of datagrams that a [`Channel`] runs on. The defaults suit one that has a single peer.
pub trait Wire: Media {
    /// Finds the way to the peer, and says how many bytes fit a datagram on it.
    fn prepare(&mut self) -> io::Result<usize> {
        Ok(self.limits().frame)
    }

    /// From now on, datagrams are at most this large.
    fn set_frame(&mut self, frame: usize) {
        let _ = frame;
    }

    /// The bytes that it holds for a receiver that is not reading, with the system's overhead.
    fn buffer(&self) -> usize {
        4 << 20
    }

    /// Where a group's members are to send their requests.
    fn address(&self) -> SocketAddrV4 {
        SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0)
    }

    /// Makes sure that a member that hears nothing is still in its group.
    fn rejoin(&mut self) {}

    /// Makes a member send there.
    fn aim(&mut self, source: SocketAddrV4) {
        let _ = source;
    }
}

impl Wire for Box<dyn Media + Send> {}

/// Which end a [`Channel`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Connects, and reconnects whenever it has to.
    Dialer,
    /// Waits for one dialer at a time. It only answers, so its own rate is fixed.
    Acceptor,
    /// Sends to a group, and receives the frames of any of its members. Its link is up without them.
    Source,
    /// Receives from one source at a time, and can answer it.
    Member,
}

/// Why a channel is not up.
#[derive(Debug, thiserror::Error)]
pub enum ChannelError {
    /// Nothing has come back.
    #[error("nobody answers; both ends of a leg must be udp legs")]
    NoAnswer,
    /// The peer has hung up.
    #[error("the peer closed the connection")]
    Closed,
    /// The system says that nothing gets there.
    #[error("cannot reach the peer: {0}")]
    Unreachable(io::Error),
}

/// Datagrams as a [`Media`] with epochs.
pub struct Channel<W: Wire> {
    wire: W,
    role: Role,
    /// Whether it closes for good when its connection ends.
    once: bool,
    closed: bool,
    handshake: Handshake,
    session: Option<Box<Session>>,
    /// For frames that arrive in parts.
    whole: Pool,
    rate: u64,
    rejoin_at: Instant,
    epoch: u32,
    counters: Counters,
    packets: Packets,
    fault: Option<ChannelError>,
}

impl<W: Wire> Channel<W> {
    /// A channel that is not up yet.
    pub fn new(wire: W, role: Role) -> io::Result<Self> {
        Ok(Self {
            wire,
            role,
            once: false,
            closed: false,
            handshake: Handshake::new(role),
            session: None,
            whole: Pool::in_pages(&[SizeClass { size: LARGEST, count: 8 }])?,
            rate: 0,
            rejoin_at: Instant(0),
            epoch: 0,
            counters: Counters::default(),
            packets: Packets {
                group: matches!(role, Role::Source | Role::Member),
                ..Packets::default()
            },
            fault: None,
        })
    }

    fn credit(&self, frame: usize) -> u32 {
        // A driver can take twice a datagram's size to hold it.
        (self.wire.buffer() / (2 * frame + 256)).clamp(4, 4096) as u32
    }

    fn begin(&mut self, now: Instant, Agreement { id, frame, credit, round_trip }: Agreement) {
        let frame = frame.clamp(SMALLEST, JUMBO);
        self.wire.set_frame(frame);
        let limits = self.wire.limits();
        let (limits, mut pace) = (
            Limits { frame: limits.frame.min(frame), ..limits },
            Pace::new(frame, credit, round_trip, now),
        );
        pace.expect(self.rate);
        self.session = Some(Session::new(id, self.role, limits, self.credit(frame), pace).into());
        (self.epoch, self.fault) = (self.epoch.wrapping_add(1), None);
    }

    fn end(&mut self, fault: Option<ChannelError>) {
        (self.session, self.handshake) = (None, Handshake::new(self.role));
        (self.closed, self.fault) = (self.once, fault);
        self.counters.sent = self.counters.accepted - self.counters.failed;
    }

    fn receive(&mut self, now: Instant, receiver: &mut dyn Receiver) {
        let Self { wire, role, session, handshake, whole, counters, packets, .. } = self;
        let (mut agreed, mut aim, mut closed) = (None, None, false);
        wire.poll(now, &mut |datagram: Shared| {
            let Some((header, body)) = Header::decode(&datagram) else { return packets.stray += 1 };
            let current = session.as_ref().map(|session| session.id);
            match (
                session.as_mut().filter(|session| session.id == header.id && !closed),
                header.kind,
            ) {
                (
                    Some(session),
                    Kind::Whole | Kind::First | Kind::Middle | Kind::Last | Kind::Ack | Kind::Ping,
                ) if *role != Role::Source => {
                    counters.bytes_received +=
                        session.arrived(now, header, datagram, whole, receiver, packets) as u64
                }
                (Some(_), Kind::Feedback) if *role == Role::Source => {
                    (counters.bytes_received, packets.received) =
                        (counters.bytes_received + body.len() as u64, packets.received + 1);
                    receiver.frame(datagram.slice(HEADER..datagram.len()));
                }
                (Some(_), Kind::Close) if *role != Role::Source => closed = true,
                // What a group carries while this member is joining it.
                (None, _)
                    if *role == Role::Member
                        && current.is_none()
                        && header.kind != Kind::Beacon => {}
                _ => match handshake.heard(
                    now,
                    header,
                    body,
                    current.or(agreed.map(|agreed: Agreement| agreed.id)),
                ) {
                    Outcome::Nothing => {}
                    Outcome::Stray => packets.stray += 1,
                    Outcome::Aim(source) => aim = Some(source),
                    Outcome::Agreed(agreement) => agreed = Some(agreement),
                },
            }
        });
        aim.into_iter().for_each(|source| self.wire.aim(source));
        agreed.into_iter().for_each(|agreement| self.begin(now, agreement));
        if closed {
            self.end(Some(ChannelError::Closed));
        }
    }

    fn greet(&mut self, now: Instant) {
        let mut frame = self.wire.limits().frame;
        if self.session.is_none() && matches!(self.role, Role::Dialer | Role::Source) {
            match self.wire.prepare() {
                Ok(fits) => frame = fits.clamp(SMALLEST, JUMBO),
                Err(error) => {
                    return (self.fault, self.handshake.due_at) =
                        (Some(ChannelError::Unreachable(error)), now + Duration::from_millis(100));
                }
            }
            self.wire.set_frame(frame);
            if self.role == Role::Source {
                self.begin(
                    now,
                    Agreement {
                        id: self.handshake.id,
                        frame,
                        credit: None,
                        round_trip: Duration::ZERO,
                    },
                );
            } else if self.handshake.is_repeating() {
                self.fault.get_or_insert(ChannelError::NoAnswer);
            }
        }
        let credit = self.session.as_ref().map_or(self.credit(frame), |session| session.credit);
        let said =
            self.handshake.say(now, self.wire.address(), frame, credit, self.wire.tx_memory());
        self.wire.submit(now, &mut said.into_iter());
    }

    /// Ends the connection if the system says that the peer is gone, or the path has become narrower.
    fn heed_wire(&mut self, now: Instant) {
        let error =
            self.wire.fault().and_then(|fault| fault.downcast_ref::<io::Error>()?.raw_os_error());
        let fault =
            error.map(|error| ChannelError::Unreachable(io::Error::from_raw_os_error(error)));
        match (error, &self.session) {
            (Some(libc::EMSGSIZE), Some(_)) if self.role != Role::Member => self.end(fault),
            (Some(libc::ECONNREFUSED), Some(_)) if !self.packets.group => self.end(fault),
            (Some(libc::ENODEV | libc::ENETUNREACH | libc::EINVAL), Some(_))
                if self.role == Role::Source =>
            {
                self.end(fault);
                self.handshake.due_at = now + Duration::from_millis(100);
            }
            (Some(_), None) => self.fault = fault,
            _ => {}
        }
    }
}

/// Hangs up, so that the peer need not wait for silence.
impl<W: Wire> Drop for Channel<W> {
    fn drop(&mut self) {
        self.reset(Instant(0));
    }
}

impl<W: Wire> Media for Channel<W> {
    fn limits(&self) -> Limits {
        self.session
            .as_ref()
            .map_or(Limits::of(SMALLEST - HEADER, 1, None), |session| session.limits())
    }

    fn tx_memory(&self) -> &Pool {
        self.wire.tx_memory()
    }

    fn rx_memory(&self) -> PoolMonitor {
        self.wire.rx_memory()
    }

    fn reaches(&self, view: &View) -> bool {
        self.wire.reaches(view)
    }

    fn set_rate(&mut self, bytes_per_second: u64) {
        self.rate = bytes_per_second;
        self.session.iter_mut().for_each(|session| session.pace.expect(bytes_per_second));
    }

    fn link(&self) -> Link {
        match (&self.session, self.closed) {
            (Some(_), _) => Link::Up { epoch: self.epoch },
            (None, true) => Link::Closed,
            (None, false) => Link::Down,
        }
    }

    fn fault(&self) -> Option<&(dyn Error + 'static)> {
        self.fault.as_ref().map(|fault| fault as _)
    }

    fn submit(&mut self, now: Instant, items: &mut dyn Iterator<Item = TxItem>) {
        let Self { session: Some(session), wire, counters, packets, .. } = self else { return };
        let memory = wire.tx_memory().clone();
        let next = || {
            session
                .next(now, items, &memory, counters)
                .inspect(|item| packets.sent += item.frames() as u64)
        };
        wire.submit(now, &mut iter::from_fn(next));
        let held = wire.counters().in_flight() + u64::from(session.is_holding());
        counters.sent =
            counters.sent.max((counters.accepted - counters.failed).saturating_sub(held));
        self.heed_wire(now);
    }

    fn poll(&mut self, now: Instant, receiver: &mut dyn Receiver) {
        if self.closed {
            return;
        }
        self.receive(now, receiver);
        self.heed_wire(now);
        if self.role == Role::Member && self.session.is_none() && now >= self.rejoin_at {
            self.wire.rejoin();
            self.rejoin_at = now + Duration::from_secs(1);
        }
        if now >= self.handshake.due_at {
            self.greet(now);
        }
        self.session.iter_mut().for_each(|session| session.wake(now));
        self.submit(now, &mut iter::empty());
    }

    fn poll_at(&self) -> Instant {
        let session = self.session.as_ref().map_or(Instant::NEVER, |session| session.poll_at());
        session.min(self.handshake.due_at).min(self.wire.poll_at())
    }

    fn reset(&mut self, now: Instant) {
        if let Some(session) = self.session.as_ref().filter(|_| self.role != Role::Member) {
            let close = Header { kind: Kind::Close, id: session.id, number: 0 }.item(
                &[],
                0,
                self.wire.tx_memory(),
            );
            self.wire.submit(now, &mut close.into_iter());
        }
        self.end(None);
    }

    fn counters(&self) -> Counters {
        self.counters
    }

    fn packets(&self) -> Option<Packets> {
        let round_trip =
            self.session.as_ref().map_or(Duration::ZERO, |session| session.pace.round_trip.0);
        Some(Packets { round_trip, ..self.packets })
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.wire.descriptor()
    }
}
