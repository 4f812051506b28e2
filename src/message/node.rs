//! A node's interfaces and subscriptions, and receiving.

use core::fmt;
use core::time::Duration;

use twinlane_media::{Counters, Instant, Media, Receiver};
use twinlane_memory::{List, Pool, PoolMonitor, Shared};

use super::inbox::Inbox;
use super::{Drops, Envelope, Error, Metadata, Port, Priority, Protocol, Received, Subscription};
use crate::lizard::cyphal::{MAX_NODE, Reassembler, can};
use crate::transport::{Injector, Leg, LegCounters};

/// The subject of `uavcan.node.Heartbeat.1.0`.
const HEARTBEAT: u16 = 7509;
const HEARTBEAT_PERIOD: Duration = Duration::from_secs(1);
/// How often stale transfers are looked for.
const SWEEP: Duration = Duration::from_millis(100);

/// The settings of a [`Node`].
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The node-ID. Without one, a node can only listen and send messages of one frame.
    pub id: Option<u16>,
    /// How many transfers wait on each port. One more displaces the oldest.
    pub inbox: usize,
    /// How many unfinished transfers are held of each protocol, each interface's copy counted.
    pub partial_transfers: usize,
}

impl Config {
    /// With inboxes of 256, and 64 unfinished transfers.
    pub const fn new(id: Option<u16>) -> Self {
        Self { id, inbox: 256, partial_transfers: 64 }
    }
}

/// What a node's heartbeat says, as in `uavcan.node.Heartbeat.1.0`. All zeros is nominal and
/// operational.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Heartbeat {
    /// 0 to 3.
    pub health: u8,
    /// 0 to 7.
    pub mode: u8,
    /// Any value.
    pub vendor_status: u8,
}

/// Names an interface of a node. They are numbered from 0 as they are added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct InterfaceId(pub u8);

impl fmt::Display for InterfaceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What one interface has done.
#[derive(Debug)]
pub struct InterfaceStatus<'a, M> {
    /// Its name.
    pub id: InterfaceId,
    /// Its media, which has its memory and its last fault.
    pub media: &'a M,
    /// What became of the transfers given to it.
    pub transfers: LegCounters,
    /// What became of their items.
    pub items: Counters,
    /// Transfers that wait in its queue.
    pub queued: usize,
}

pub(super) struct Interface<M, const QUEUE: usize> {
    pub id: InterfaceId,
    pub leg: Leg<M, Protocol, QUEUE>,
    single_frame: Option<usize>,
    rx: PoolMonitor,
    /// The failures of the RX memory that have been acted on.
    rx_failures: usize,
}

impl<M, const QUEUE: usize> AsMut<Leg<M, Protocol, QUEUE>> for Interface<M, QUEUE> {
    #[inline]
    fn as_mut(&mut self) -> &mut Leg<M, Protocol, QUEUE> {
        &mut self.leg
    }
}

/// A Cyphal node on up to `INTERFACES` redundant interfaces, each with room for `QUEUE` transfers.
///
/// Every transfer goes out on every interface, and is delivered once. It reads no clock and never
/// blocks: call [`poll`](Self::poll) when a media has work, or by [`poll_at`](Self::poll_at).
pub struct Node<M, const INTERFACES: usize = 4, const QUEUE: usize = 128> {
    pub(super) config: Config,
    pub(super) interfaces: heapless::Vec<Interface<M, QUEUE>, INTERFACES>,
    pub(super) state: Pool,
    pub(super) injector: Injector,
    /// Whether all interfaces take the same frames.
    pub(super) uniform: bool,
    pub(super) on_udp: bool,
    /// The shortest payload for which a CAN interface needs a CRC.
    pub(super) can_crc_from: usize,
    reassembler: Reassembler,
    /// By port.
    inboxes: List<Inbox>,
    overflows: u64,
    next_interface: u8,
    sweep_at: Instant,
    heartbeat: Heartbeat,
    beat_at: Instant,
    /// When the first heartbeat was sent, and the next one's transfer-ID.
    pulse: Option<(Instant, u64)>,
}

#[cfg(feature = "std")]
impl<M: Media> Node<M> {
    /// A node with the default settings and sizes, and a state pool of its own.
    pub fn new(id: Option<u16>) -> std::io::Result<Self> {
        let classes = [(256, 2048), (2048, 1024), (16 << 10, 256), (128 << 10, 64), (2 << 20, 8)];
        let state = Pool::in_pages(
            &classes.map(|(size, count)| twinlane_memory::SizeClass { size, count }),
        )?;
        Self::with_state(Config::new(id), state).map_err(std::io::Error::other)
    }
}

impl<M: Media, const INTERFACES: usize, const QUEUE: usize> Node<M, INTERFACES, QUEUE> {
    /// A node that keeps its subscriptions, sessions, inboxes and flattened payloads in `state`.
    pub fn with_state(config: Config, state: Pool) -> Result<Self, Error> {
        if config.id > Some(MAX_NODE) {
            return Err(Error::Invalid);
        }
        Ok(Self {
            reassembler: Reassembler::new(config.id, state.clone(), config.partial_transfers),
            config,
            interfaces: heapless::Vec::new(),
            injector: Injector::new(state.clone()),
            state,
            uniform: false,
            on_udp: false,
            can_crc_from: usize::MAX,
            inboxes: List::new(),
            overflows: 0,
            next_interface: 0,
            sweep_at: Instant(0),
            heartbeat: Heartbeat::default(),
            beat_at: config.id.map_or(Instant::NEVER, |_| Instant(0)),
            pulse: None,
        })
    }

    /// The node-ID.
    pub fn id(&self) -> Option<u16> {
        self.config.id
    }

    /// Adds an interface, at any time.
    pub fn add_interface(&mut self, protocol: Protocol, media: M) -> Result<InterfaceId, Error> {
        if protocol == Protocol::Can && self.config.id > Some(can::MAX_NODE) {
            return Err(Error::NoInterface);
        }
        while self.interfaces.iter().any(|interface| interface.id.0 == self.next_interface) {
            self.next_interface = self.next_interface.wrapping_add(1);
        }
        // The other half is for headers, and for what the media holds.
        let (id, rx, quota) = (
            InterfaceId(self.next_interface),
            media.rx_memory(),
            media.tx_memory().statistics().bytes / 2,
        );
        let single_frame = protocol.single_frame(&media.limits());
        let mut interface = Interface {
            id,
            leg: Leg::new(media, protocol, quota),
            single_frame,
            rx,
            rx_failures: 0,
        };
        interface.filter(&self.reassembler, self.config.id)?;
        self.interfaces.push(interface).map_err(|_| Error::TooManyInterfaces)?;
        self.next_interface = self.next_interface.wrapping_add(1);
        self.survey();
        Ok(id)
    }

    /// Takes an interface out, and drops what it had not sent.
    pub fn remove_interface(&mut self, id: InterfaceId) -> Result<M, Error> {
        let place = self
            .interfaces
            .iter()
            .position(|interface| interface.id == id)
            .ok_or(Error::UnknownInterface(id))?;
        let leg = self.interfaces.remove(place).leg;
        while self.reassembler.shed(*leg.lizard(), Some(id.0)) {}
        self.survey();
        Ok(leg.into_media())
    }

    /// What each interface has done.
    pub fn interfaces(&self) -> impl Iterator<Item = InterfaceStatus<'_, M>> {
        self.interfaces.iter().map(|Interface { id, leg, .. }| InterfaceStatus {
            id: *id,
            media: leg.media(),
            transfers: leg.counters(),
            items: leg.media().counters(),
            queued: leg.queued(),
        })
    }

    /// What was dropped on receipt. Transfers that an inbox had no room for count as `exhausted`.
    pub fn drops(&self) -> Drops {
        let drops = self.reassembler.drops();
        Drops { exhausted: drops.exhausted + self.overflows, ..drops }
    }

    /// Sets what the next heartbeats say. A node with an ID sends one each second.
    pub fn set_heartbeat(&mut self, heartbeat: Heartbeat) {
        self.heartbeat = heartbeat;
    }

    /// Starts to receive a port, or changes its rules.
    pub fn subscribe(&mut self, port: Port, rules: Subscription) -> Result<(), Error> {
        if !port.is_valid() || self.config.id.is_none() && !matches!(port, Port::Message(_)) {
            return Err(Error::Invalid);
        }
        let Err(place) = self.inboxes.binary_search_by_key(&port.key(), |inbox| inbox.port.key())
        else {
            return Ok(self.reassembler.subscribe(port, rules)?);
        };
        self.inboxes.insert(&self.state, place, Inbox::new(port))?;
        let subscribed = self
            .reassembler
            .subscribe(port, rules)
            .map_err(Error::from)
            .and_then(|()| self.filter());
        subscribed.inspect_err(|_| self.unsubscribe(port))
    }

    /// Stops receiving a port, and drops what waits there.
    pub fn unsubscribe(&mut self, port: Port) {
        self.inboxes.retain(|inbox| inbox.port != port);
        self.reassembler.unsubscribe(port);
        // A media that still passes the port only costs some work.
        let _ = self.filter();
    }

    /// Does a bounded amount of work: receives into the ports' inboxes, and sends what waits.
    pub fn poll(&mut self, now: Instant) {
        let store = |transfer: Received| {
            if let Ok(place) = self
                .inboxes
                .binary_search_by_key(&transfer.metadata.port.key(), |inbox| inbox.port.key())
            {
                self.overflows +=
                    u64::from(self.inboxes[place].push(transfer, self.config.inbox, &self.state));
            }
        };
        receive_all(&mut self.interfaces, &mut self.reassembler, &self.state, now, store);
        self.keep_time(now);
    }

    /// As [`poll`](Self::poll), but gives each transfer to `deliver` in place of an inbox.
    #[inline]
    pub fn poll_with(&mut self, now: Instant, deliver: impl FnMut(Received)) {
        receive_all(&mut self.interfaces, &mut self.reassembler, &self.state, now, deliver);
        self.keep_time(now);
    }

    /// When [`poll`](Self::poll) next has work that no media will announce.
    pub fn poll_at(&self) -> Instant {
        self.interfaces
            .iter()
            .map(|interface| interface.leg.media().poll_at())
            .fold(self.beat_at.min(self.sweep_at).min(self.reassembler.release_at()), Instant::min)
    }

    /// The oldest transfer in a port's inbox.
    pub fn receive(&mut self, port: Port) -> Option<Received> {
        self.receive_if(port, |_| true)
    }

    pub(super) fn receive_if(
        &mut self,
        port: Port,
        wanted: impl FnMut(&Received) -> bool,
    ) -> Option<Received> {
        let place =
            self.inboxes.binary_search_by_key(&port.key(), |inbox| inbox.port.key()).ok()?;
        self.inboxes[place].take(wanted)
    }

    pub(super) fn count(&self, protocol: Protocol) -> usize {
        self.interfaces.iter().filter(|interface| *interface.leg.lizard() == protocol).count()
    }

    /// Notes what follows from the set of interfaces.
    fn survey(&mut self) {
        let udp = self.count(Protocol::Udp);
        self.reassembler.set_redundant(udp > 1);
        let on_can = self.interfaces.iter().filter(|each| *each.leg.lizard() == Protocol::Can);
        let crc_from = |single: usize| self.config.id.map_or(0, |_| single + 1);
        self.can_crc_from =
            on_can.filter_map(|each| each.single_frame).map(crc_from).min().unwrap_or(usize::MAX);
        self.on_udp = udp > 0;
        let form = |each: &Interface<M, QUEUE>| (*each.leg.lizard(), each.leg.media().limits());
        self.uniform = self.interfaces.windows(2).all(|pair| form(&pair[0]) == form(&pair[1]));
    }

    fn filter(&mut self) -> Result<(), Error> {
        self.interfaces
            .iter_mut()
            .try_for_each(|interface| interface.filter(&self.reassembler, self.config.id))
    }

    #[inline(always)]
    fn keep_time(&mut self, now: Instant) {
        if now >= self.sweep_at {
            self.sweep(now);
        }
        if now >= self.beat_at && self.config.id.is_some() {
            self.beat(now);
        }
        self.flush(now);
    }

    #[cold]
    fn sweep(&mut self, now: Instant) {
        self.sweep_at = now + SWEEP;
        self.reassembler.expire(now);
        for interface in &mut self.interfaces {
            interface.leg.expire(now);
            // Neither unfinished transfers nor a port that nobody reads may keep it from receiving.
            let failures = interface.rx.statistics().failures;
            if core::mem::replace(&mut interface.rx_failures, failures) != failures {
                while self.reassembler.shed(*interface.leg.lizard(), Some(interface.id.0)) {}
                if let Some(inbox) = self.inboxes.iter_mut().max_by_key(|inbox| inbox.pinned()) {
                    self.overflows += inbox.halve() as u64;
                }
            }
        }
    }

    #[cold]
    fn beat(&mut self, now: Instant) {
        let (started, transfer_id) = self.pulse.unwrap_or((now, 0));
        let due = self.pulse.map_or(now, |_| self.beat_at);
        let deadline = if due + HEARTBEAT_PERIOD > now { due } else { now } + HEARTBEAT_PERIOD;
        (self.pulse, self.beat_at) = (Some((started, transfer_id + 1)), deadline);
        let uptime = u32::try_from((now - started).as_secs()).unwrap_or(u32::MAX).to_le_bytes();
        let Heartbeat { health, mode, vendor_status } = self.heartbeat;
        let envelope = Envelope {
            port: Port::Message(HEARTBEAT),
            priority: Priority::Nominal,
            destination: None,
            transfer_id,
            deadline,
        };
        // Each interface counts its refusals.
        let _ = self.queue(&envelope, &[&uptime, &[health & 3, mode & 7, vendor_status]]);
    }
}

impl<M: Media, const QUEUE: usize> Interface<M, QUEUE> {
    #[inline(always)]
    pub fn carries(&self, metadata: &Metadata, len: usize) -> bool {
        self.leg.lizard().carries(metadata, len, self.single_frame)
    }

    fn filter(&mut self, reassembler: &Reassembler, node: Option<u16>) -> Result<(), Error> {
        let protocol = *self.leg.lizard();
        let mut filters = reassembler.ports().filter_map(|port| protocol.filter(port, node));
        self.leg.media_mut().set_filters(&mut filters).map_err(|_| Error::Filter(self.id))
    }
}

/// Delivers what the interfaces have, and then what no longer waits behind a gap.
#[inline(always)]
fn receive_all<M: Media, const QUEUE: usize>(
    interfaces: &mut [Interface<M, QUEUE>],
    reassembler: &mut Reassembler,
    state: &Pool,
    now: Instant,
    mut deliver: impl FnMut(Received),
) {
    for Interface { id, leg, .. } in interfaces {
        let (protocol, interface, deliver) = (*leg.lizard(), id.0, &mut deliver);
        leg.poll(now, &mut Reception { now, protocol, interface, reassembler, state, deliver });
    }
    while let Some(transfer) = reassembler.release(now) {
        deliver(transfer);
    }
}

struct Reception<'a, F> {
    now: Instant,
    protocol: Protocol,
    interface: u8,
    reassembler: &'a mut Reassembler,
    state: &'a Pool,
    deliver: &'a mut F,
}

impl<F: FnMut(Received)> Reception<'_, F> {
    #[inline(always)]
    fn datagram(&mut self, datagram: Shared) {
        if let Some(transfer) = self.reassembler.datagram(self.now, self.interface, datagram) {
            (self.deliver)(transfer);
        }
    }

    #[inline(always)]
    fn can_frame(&mut self, frame: &[u8], memory: &Pool) {
        if let Some(transfer) = self.reassembler.can_frame(self.now, self.interface, frame, memory)
        {
            (self.deliver)(transfer);
        }
    }
}

impl<F: FnMut(Received)> Receiver for Reception<'_, F> {
    #[inline]
    fn frame(&mut self, frame: Shared) {
        match self.protocol {
            Protocol::Udp => self.datagram(frame),
            Protocol::Can => self.borrowed_frame(&frame, self.state),
        }
    }

    #[inline]
    fn borrowed_frame(&mut self, frame: &[u8], memory: &Pool) {
        match self.protocol {
            Protocol::Udp => memory.copy_of(frame).map_or((), |copy| self.datagram(copy.freeze())),
            Protocol::Can => self.can_frame(frame, memory),
        }
    }
}
