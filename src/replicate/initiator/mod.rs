//! The sending end.

mod control;
mod feed;
mod path;
mod repair;
mod source;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use twinlane_media::{Instant, Media};
use uuid::Uuid;

use self::control::Inbox;
use self::path::Path;
use self::source::{Route, Source};
use super::connection::Connection;
use super::poller::Poller;
use super::{
    BoxedMedia, Error, FlowState, FlowStatus, LegStatus, Options, PeerId, PeerStatus, Status,
    TargetInfo,
};
use crate::lizard::flow::{End, MAX_LEGS, Position};
use crate::ring::FlowReader;
use crate::transport::{Delivery, Mode};

/// Sends flows to targets. Every flow goes to every target, on its legs as [`Options::mode`] says.
///
/// A transfer call sends what the legs take at once, and [`progress`](Self::progress) does the
/// rest. That must be called, or the descriptor ([`AsFd`]) polled and then it called, at least
/// every few hundred milliseconds, or the targets take the initiator for dead.
///
/// Nothing is held back but in the ring itself: a leg that comes up, or a target that answers
/// late, is sent what the ring still has.
pub struct Initiator {
    options: Options,
    poller: Poller,
    peers: Vec<Peer>,
    paths: Vec<Path>,
    /// By channel.
    sources: BTreeMap<u32, Source>,
    channels: BTreeMap<Uuid, u32>,
    /// Channels that may have something to send.
    hungry: VecDeque<u32>,
    /// One for each path.
    deliveries: Vec<Delivery>,
    inbox: Inbox,
    /// When a mark is next to be repeated, at the earliest.
    remind_at: Instant,
    /// How long a leg may leave its probes unanswered.
    patience: Duration,
    last_channel: u32,
    last_peer: u64,
}

/// A target.
struct Peer {
    id: PeerId,
    session: u64,
    /// The target's own session, which changes when it has forgotten us.
    epoch: Option<u64>,
}

impl Initiator {
    /// An initiator with no flow and no target.
    pub fn new(options: Options) -> Result<Self, Error> {
        Ok(Self {
            poller: Poller::new(options.clock.clone())?,
            options,
            peers: Vec::new(),
            paths: Vec::new(),
            sources: BTreeMap::new(),
            channels: BTreeMap::new(),
            hungry: VecDeque::new(),
            deliveries: Vec::new(),
            inbox: Inbox::new(),
            remind_at: Instant::NEVER,
            patience: Duration::ZERO,
            last_channel: 0,
            last_peer: 0,
        })
    }

    /// Adds a flow, and returns its ID. It replaces a flow of the same ID.
    pub fn add_flow(&mut self, reader: FlowReader) -> Uuid {
        let id = reader.info().id;
        self.last_channel += 1;
        if let Some(replaced) = self.channels.insert(id, self.last_channel) {
            self.drop_source(replaced);
        }
        let mut source = Source::new(reader, self.last_channel, self.peers.len(), self.paths.len());
        // At once: a target that first heard of the old channel's end would delete its ring.
        control::introduce(&mut source, &mut self.paths, self.poller.clock.now());
        self.sources.insert(self.last_channel, source);
        self.hungry.reserve(self.sources.len());
        self.brief_legs();
        self.wake(self.last_channel);
        id
    }

    /// Takes a flow out, which deletes it at the targets that created it. What has not arrived
    /// yet never will: [`flush`](Self::flush) first.
    pub fn remove_flow(&mut self, flow: Uuid) -> Result<FlowReader, Error> {
        let channel = self.channels.remove(&flow).ok_or(Error::UnknownFlow(flow))?;
        let source = self.drop_source(channel).ok_or(Error::UnknownFlow(flow))?;
        let now = self.poller.clock.now();
        (0..self.peers.len())
            .for_each(|peer| control::tell(&mut self.paths, peer, now, End { channel }));
        self.pump(now)?;
        Ok(source.reader)
    }

    /// Adds a target. It need not be there yet: each leg connects, and reconnects, by itself.
    pub fn add_target(&mut self, target: &TargetInfo) -> Result<PeerId, Error> {
        if let Some((_, leg)) =
            target.legs.iter().enumerate().find(|(place, leg)| target.legs[..*place].contains(leg))
        {
            return Err(Error::RepeatedLeg(leg.clone()));
        }
        let connect = |leg: &super::LegAddress| Ok((leg.to_string(), leg.connect(&self.options)?));
        let legs = target.legs.iter().map(connect).collect::<Result<_, Error>>()?;
        self.add_target_over(legs)
    }

    /// Adds a target that is reached over the given media, each with a name for its status.
    pub fn add_target_over(&mut self, legs: Vec<(String, BoxedMedia)>) -> Result<PeerId, Error> {
        let count = legs.len();
        if !(1..=MAX_LEGS).contains(&count) {
            return Err(Error::LegCount(count));
        }
        let packets = || legs.iter().filter_map(|(_, media)| media.packets());
        let (marking, groups) =
            (packets().count() > 0, packets().filter(|packets| packets.group).count());
        let sharing = self.options.mode != Mode::Duplicate;
        if groups > 0 && (groups < count || sharing) {
            return Err(Error::Group);
        }
        let paths = legs.into_iter().enumerate().map(|(number, (address, media))| {
            let mut connection = Connection::new(media, address, &self.poller)?;
            connection.place = (number as u8, count as u8);
            (connection.leading, connection.probing) = (groups > 0, sharing && count > 1);
            Ok(Path::new(connection, self.peers.len(), marking))
        });
        self.paths.append(&mut paths.collect::<Result<_, Error>>()?);
        self.last_peer += 1;
        self.peers.push(Peer {
            id: PeerId(self.last_peer),
            session: super::random_session(),
            epoch: None,
        });
        self.deliveries.resize(self.paths.len(), Delivery::Unwanted);
        for source in self.sources.values_mut() {
            source.routes.push(Route::default());
            source.cursors.resize(self.paths.len(), Position::default());
            source.marks.resize(self.paths.len(), Default::default());
        }
        self.brief_legs();
        self.poller.wake_at(Instant(0))?;
        Ok(PeerId(self.last_peer))
    }

    /// Disconnects from a target, which keeps the flows for its [`Options::linger`].
    pub fn remove_target(&mut self, target: PeerId) -> Result<(), Error> {
        let peer = self.peer(target)?;
        let paths = self.paths.partition_point(|path| path.peer < peer)
            ..self.paths.partition_point(|path| path.peer <= peer);
        self.peers.remove(peer);
        self.paths.drain(paths.clone()).for_each(|path| path.connection.close(&self.poller));
        self.paths[paths.start..].iter_mut().for_each(|path| path.peer -= 1);
        self.deliveries.truncate(self.paths.len());
        for source in self.sources.values_mut() {
            source.routes.remove(peer);
            source.cursors.drain(paths.clone());
            source.marks.drain(paths.clone());
        }
        Ok(())
    }

    /// Sends a grain that is committed whole or invalid. Grains that are left out become invalid
    /// at the targets.
    pub fn transfer_grain(&mut self, flow: Uuid, index: u64) -> Result<(), Error> {
        self.transfer_slices(flow, index, 0..u16::MAX)
    }

    /// Sends committed slices of a grain, in every plane. They must follow those sent before;
    /// an end past the last slice stands for all.
    pub fn transfer_slices(
        &mut self,
        flow: Uuid,
        index: u64,
        slices: Range<u16>,
    ) -> Result<(), Error> {
        self.transfer(flow, |source| source.offer_slices(index, slices))
    }

    /// Sends the `count` samples before the index `end`. Samples that are left out become silence
    /// at the targets.
    pub fn transfer_samples(&mut self, flow: Uuid, end: u64, count: usize) -> Result<(), Error> {
        self.transfer(flow, |source| source.offer_samples(end, count))
    }

    /// Sends whatever has been committed since the last transfer, or for the first, from
    /// [`FlowReader::start`].
    pub fn transfer_committed(&mut self, flow: Uuid) -> Result<(), Error> {
        let channel = self.channel(flow)?;
        // A writer that goes back in time starts the flow anew, at the targets too.
        if self.sources.get(&channel).is_some_and(Source::has_rewound)
            && let Some(source) = self.drop_source(channel)
        {
            self.add_flow(source.reader);
        }
        self.transfer(flow, |source| {
            source.offer_committed();
            Ok(())
        })
    }

    /// Waits up to `timeout` for something to do, and does it. A zero timeout never blocks.
    pub fn progress(&mut self, timeout: Duration) -> Result<(), Error> {
        let turn = self.poller.wait(timeout)?;
        for path in 0..self.paths.len() {
            self.listen(path, turn);
        }
        if turn.tick {
            self.tick(turn.now);
        }
        self.pump(turn.now)
    }

    /// Makes progress until no target [is pending](Self::is_pending), or for `timeout`, and says
    /// whether none is. One dead target makes this wait, though it delays no other.
    pub fn flush(&mut self, timeout: Duration) -> Result<bool, Error> {
        let give_up = self.poller.clock.now() + timeout;
        let done = |this: &Self| (0..this.peers.len()).all(|peer| !this.owes(peer));
        while !done(self) {
            let left = give_up - self.poller.clock.now();
            self.progress(left)?;
            if left.is_zero() || self.poller.clock.is_manual() {
                break;
            }
        }
        Ok(done(self))
    }

    /// Whether a target has yet to publish, or count as lost, something that was transferred.
    pub fn is_pending(&self, target: PeerId) -> Result<bool, Error> {
        Ok(self.owes(self.peer(target)?))
    }

    /// The state of every flow, target and leg.
    pub fn status(&self) -> Status {
        let legs = |peer| {
            let own = self.paths.iter().filter(|path| path.peer == peer);
            let skew = |path: &Path| path.connection.skew(own.clone().map(|path| &path.connection));
            own.clone()
                .map(|path| LegStatus {
                    skew_us: skew(path).map(|skew| skew.as_micros() as u64),
                    ..path.status()
                })
                .collect()
        };
        let peers: Vec<_> = self
            .peers
            .iter()
            .enumerate()
            .map(|(place, peer)| PeerStatus::new(peer.id, legs(place)))
            .collect();
        let now = self.poller.clock.now();
        let mut flows = Vec::new();
        for source in self.channels.values().filter_map(|channel| self.sources.get(channel)) {
            for (route, peer) in source.routes.iter().zip(&peers) {
                let info = source.reader.info();
                let state =
                    match FlowState::of(info, route.delivered_at.map(|at| now - at), Some(peer)) {
                        FlowState::Stalled if route.refusal.is_some() => FlowState::Failed,
                        state => state,
                    };
                let status = FlowStatus::new(
                    info,
                    source.reader.definition().label(),
                    state,
                    route.tally,
                    route.latency,
                );
                let problem = route
                    .refusal
                    .as_ref()
                    .map(|reason| format!("the receiver refuses it: {reason}"));
                flows.push(FlowStatus {
                    peer: Some(peer.id),
                    problem,
                    bytes_copied: source.bytes_copied,
                    ..status
                });
            }
        }
        Status { flows, peers, ..Status::default() }
    }

    pub(super) fn reader(&self, flow: Uuid) -> Option<&FlowReader> {
        Some(&self.sources.get(self.channels.get(&flow)?)?.reader)
    }

    fn transfer(
        &mut self,
        flow: Uuid,
        offer: impl FnOnce(&mut Source) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let channel = self.channel(flow)?;
        let source = self.sources.get_mut(&channel).ok_or(Error::UnknownFlow(flow))?;
        let before = source.offers.end();
        offer(source)?;
        if source.offers.end() == before {
            return Ok(());
        }
        self.wake(channel);
        self.pump(self.poller.clock.now())
    }

    fn drop_source(&mut self, channel: u32) -> Option<Source> {
        self.paths.iter_mut().for_each(|path| feed::withdraw(path, channel, u64::MAX));
        let source = self.sources.remove(&channel);
        self.brief_legs();
        source
    }

    fn owes(&self, peer: usize) -> bool {
        self.sources.values().any(|source| source.owes(peer))
    }

    fn channel(&self, flow: Uuid) -> Result<u32, Error> {
        self.channels.get(&flow).copied().ok_or(Error::UnknownFlow(flow))
    }

    fn peer(&self, target: PeerId) -> Result<usize, Error> {
        self.peers.iter().position(|peer| peer.id == target).ok_or(Error::UnknownTarget(target))
    }
}

/// Readable when [`Initiator::progress`] has something to do.
impl AsFd for Initiator {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
