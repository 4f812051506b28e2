//! Frames of any interface in, transfers out.

mod datagrams;
mod frames;
mod listener;

use core::time::Duration;

use twinlane_media::Instant;
use twinlane_memory::{List, OutOfMemory, Pool};

use self::listener::Listeners;
use super::order::Waiting;
use super::session::{Carrier, Session};
use super::{Metadata, Port, Protocol, Received, can, udp};

/// The customary transfer-ID timeout.
const CUSTOMARY: Duration = Duration::from_secs(2);
/// However short the timeout, a transfer may pause this long between two frames.
const LEAST_PAUSE: Duration = Duration::from_millis(100);

/// What to take of a port.
#[derive(Clone, Copy, Debug)]
pub struct Subscription {
    /// Bytes of a payload past this are checked, and cut off.
    pub extent: usize,
    /// After this long a transfer is new whatever its ID, so a sender that restarts is heard.
    pub timeout: Duration,
    /// How long the CAN bus, or the UDP interfaces, that a source was last heard on must be silent
    /// before another is used. It must be longer than any lag between them. `None` is `timeout`.
    pub failover: Option<Duration>,
    /// With several UDP interfaces: how long a transfer that follows a gap waits for a slower
    /// interface to fill that. Other transfers never wait.
    pub skew: Duration,
    /// The most sources that are told apart. Further ones wait for one to time out.
    pub sources: usize,
}

impl Subscription {
    /// With a timeout of 2 s and a skew of 5 ms, for 256 sources.
    pub const fn new(extent: usize) -> Self {
        Self {
            extent,
            timeout: CUSTOMARY,
            failover: None,
            skew: Duration::from_millis(5),
            sources: 256,
        }
    }

    /// Whether an unfinished transfer has paused for too long.
    #[inline]
    fn has_stalled(&self, touched: Instant, now: Instant) -> bool {
        let longest = || if self.timeout.is_zero() { CUSTOMARY } else { self.timeout };
        now > touched + LEAST_PAUSE && now - touched > longest()
    }
}

/// Frames and transfers that were dropped, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(serde::Serialize))]
pub struct Drops {
    /// Frames that are too short, or say what cannot be.
    pub malformed: u64,
    /// Frames of another version of the protocol.
    pub version: u64,
    /// Datagrams whose header has a wrong CRC.
    pub header_crc: u64,
    /// Transfers whose payload has a wrong CRC.
    pub payload_crc: u64,
    /// Frames for another port or node.
    pub unwanted: u64,
    /// Frames and transfers that had arrived before, or were overtaken.
    pub duplicate: u64,
    /// CAN frames that do not follow the frames before them.
    pub out_of_sequence: u64,
    /// Unfinished transfers that were given up.
    pub abandoned: u64,
    /// Frames and transfers for which there was no memory, or too many sources.
    pub exhausted: u64,
}

/// The receiving half of both protocols. All its state is in one pool, and so is bounded.
#[derive(Debug)]
pub struct Reassembler {
    state: Pool,
    most_partial: usize,
    listeners: Listeners,
    /// The oldest first.
    datagrams: List<udp::partial::Partial>,
    frames: List<can::partial::Partial>,
    waiting: Waiting,
    /// Whether there are several UDP interfaces.
    redundant: bool,
    drops: Drops,
}

impl Reassembler {
    /// For the node `node`. Of each protocol it holds `most_partial` unfinished transfers, each
    /// copy counted, and gives up the one that has been idle for longest to start another.
    pub fn new(node: Option<u16>, state: Pool, most_partial: usize) -> Self {
        let (listeners, datagrams, frames) = (Listeners::new(node), List::new(), List::new());
        Self {
            state,
            most_partial,
            listeners,
            datagrams,
            frames,
            waiting: Waiting::default(),
            redundant: false,
            drops: Drops::default(),
        }
    }

    /// Starts to take a port, or changes its rules.
    pub fn subscribe(&mut self, port: Port, rules: Subscription) -> Result<(), OutOfMemory> {
        self.listeners.set(port, rules, &self.state)
    }

    /// Stops taking a port.
    pub fn unsubscribe(&mut self, port: Port) {
        self.listeners.remove(port);
        self.datagrams.retain(|partial| partial.metadata.port != port);
        self.frames.retain(|partial| {
            can::decode(partial.id).is_some_and(|metadata| metadata.port != port)
        });
    }

    /// The ports that it takes.
    pub fn ports(&self) -> impl Iterator<Item = Port> {
        self.listeners.ports()
    }

    /// Says whether there are several UDP interfaces. Only then are transfers held back, and
    /// [`release`](Self::release) needed.
    pub fn set_redundant(&mut self, redundant: bool) {
        self.redundant = redundant;
    }

    /// A transfer that was held back for a gap, once that is filled or has lasted too long.
    #[inline]
    pub fn release(&mut self, now: Instant) -> Option<Received> {
        if self.waiting.is_empty() { None } else { self.release_next(now) }
    }

    fn release_next(&mut self, now: Instant) -> Option<Received> {
        loop {
            let follows_gap = |metadata: &Metadata| {
                self.listeners.get(metadata.port).is_some_and(|port| port.has_gap_before(metadata))
            };
            let transfer = self.waiting.take(now, |transfer| !follows_gap(&transfer.metadata))?;
            let session = Session::new(&transfer.metadata, Carrier::UDP, transfer.timestamp);
            let admitted =
                self.listeners.find(&transfer.metadata, &mut self.drops).and_then(|port| {
                    let admitted = port.judge(&session, &mut self.drops)?;
                    port.commit(admitted, session, &self.state, &mut self.drops)
                });
            if admitted.is_some() {
                return Some(transfer);
            }
        }
    }

    /// When [`release`](Self::release) next has something, if nothing arrives.
    pub fn release_at(&self) -> Instant {
        self.waiting.due_at()
    }

    /// What it has dropped.
    pub fn drops(&self) -> Drops {
        self.drops
    }

    /// Gives up the unfinished transfers that have paused for too long.
    pub fn expire(&mut self, now: Instant) {
        let listeners = core::mem::take(&mut self.listeners);
        let stale = |port: Port, touched: Instant| {
            listeners.get(port).is_none_or(|listener| listener.rules.has_stalled(touched, now))
        };
        self.abandon(
            |partial| stale(partial.metadata.port, partial.touched),
            |partial| {
                can::decode(partial.id).is_none_or(|metadata| stale(metadata.port, partial.touched))
            },
        );
        self.listeners = listeners;
    }

    /// Gives up the unfinished transfer that has been idle for longest, of one interface or of
    /// that with the most, to free its memory. Says whether there was one.
    pub fn shed(&mut self, protocol: Protocol, interface: Option<u8>) -> bool {
        fn idlest<T>(
            list: &mut List<T>,
            only: Option<u8>,
            key: impl Fn(&T) -> (u8, Instant),
        ) -> bool {
            // An interface that finishes nothing must not cost a sound one its transfers.
            let held =
                |interface: &u8| list.iter().filter(|partial| key(partial).0 == *interface).count();
            let interface =
                only.or_else(|| list.iter().map(|partial| key(partial).0).max_by_key(held));
            let candidates =
                list.iter().map(&key).enumerate().filter(|(_, (own, _))| Some(*own) == interface);
            candidates
                .min_by_key(|(_, (_, touched))| *touched)
                .and_then(|(place, _)| list.remove(place))
                .is_some()
        }
        let shed = match protocol {
            Protocol::Udp => idlest(&mut self.datagrams, interface, |partial| {
                (partial.interface, partial.touched)
            }),
            Protocol::Can => {
                idlest(&mut self.frames, interface, |partial| (partial.interface, partial.touched))
            }
        };
        self.drops.abandoned += u64::from(shed);
        shed
    }

    fn abandon(
        &mut self,
        datagrams: impl Fn(&udp::partial::Partial) -> bool,
        frames: impl Fn(&can::partial::Partial) -> bool,
    ) {
        let before = self.datagrams.len() + self.frames.len();
        self.datagrams.retain(|partial| !datagrams(partial));
        self.frames.retain(|partial| !frames(partial));
        self.drops.abandoned += (before - self.datagrams.len() - self.frames.len()) as u64;
    }
}

#[inline(always)]
fn count<T>(counter: &mut u64) -> Option<T> {
    core::hint::cold_path();
    *counter += 1;
    None
}
