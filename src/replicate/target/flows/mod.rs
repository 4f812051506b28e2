//! Which flows a target holds, and for whom.

mod admission;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::AsFd;
use std::time::Duration;

use twinlane_media::Instant;
use twinlane_memory::{LiveView, SpanMut};
use uuid::Uuid;

use self::admission::Refusal;
use super::builder::Builder;
use super::sink::{Common, Filling, MAX_ARRIVALS, Sink};
use crate::lizard::flow::{DecodeError, Record, Refuse, Writer};
use crate::replicate::poller::Poller;
use crate::replicate::{Error, FlowState, FlowStatus, Options, PeerId, PeerStatus};
use crate::ring::{Domain, FlowError, FlowInfo, FlowWriter};

/// The most refusals in the status, and ended channels remembered.
const MAX_REMEMBERED: usize = 1024;
/// The milliseconds after which an initiator may offer a refused flow again.
const RETRY: u16 = 1000;
/// An initiator offers a refused flow again well within this time, if it still has it.
const REFUSAL_LIFETIME: Duration = Duration::from_millis(2500);
/// How many flows are checked for another writer in one tick.
const CHECKS_PER_TICK: usize = 32;

/// An initiator's name for a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    pub peer: PeerId,
    pub channel: u32,
}

struct Entry {
    info: FlowInfo,
    /// None while the ring is being made.
    sink: Option<Sink>,
    claim: Option<Claim>,
    /// When it last got or lost a claim.
    claimed_at: Instant,
    /// Whether the program gave the writer, which then stays.
    attached: bool,
    /// Whether it has taken in records since it last reported, and since it was last checked.
    dirty: bool,
    unchecked: bool,
}

pub struct Flows {
    /// By the ID that initiators know.
    entries: BTreeMap<Uuid, Entry>,
    builder: Option<Builder>,
    options: Options,
    claims: BTreeMap<Claim, Uuid>,
    /// So that a slow leg cannot bring an ended flow back.
    ended: VecDeque<Claim>,
    refusals: BTreeMap<Uuid, (String, Instant)>,
    unsent_refusals: Vec<(PeerId, Refuse, String)>,
    dirty: Vec<Uuid>,
    report_all: bool,
    /// The flow last checked for another writer.
    checked: Uuid,
    pub common: Common,
    /// Those that have timers.
    busy: Vec<Uuid>,
    /// Whether [`rings`](Self::rings) may give others than before.
    pub rings_changed: bool,
}

impl Flows {
    pub fn new(domain: Option<Domain>, options: &Options, poller: &Poller) -> Result<Self, Error> {
        let builder = domain.map(Builder::new).transpose()?;
        builder.iter().try_for_each(|builder| poller.watch(builder.as_fd()))?;
        Ok(Self {
            entries: BTreeMap::new(),
            builder,
            options: options.clone(),
            claims: BTreeMap::new(),
            ended: VecDeque::new(),
            refusals: BTreeMap::new(),
            unsent_refusals: Vec::new(),
            dirty: Vec::new(),
            report_all: false,
            checked: Uuid::nil(),
            common: Common {
                arrivals: VecDeque::with_capacity(MAX_ARRIVALS),
                revokers: Vec::new(),
            },
            busy: Vec::new(),
            rings_changed: false,
        })
    }

    pub fn attach(&mut self, source: Uuid, writer: FlowWriter) {
        self.detach(source);
        self.insert(source, *writer.info(), Some(Sink::new(writer)));
    }

    pub fn detach(&mut self, source: Uuid) -> Option<FlowWriter> {
        if let Some(claim) = self.entries.get(&source)?.claim {
            self.refuse(claim, source, &Refusal::Unwanted, self.options.clock.now());
        }
        self.remove(source)
    }

    /// Gives a record to the flow that it is for, if there is one.
    pub fn with<T>(
        &mut self,
        claim: Claim,
        now: Instant,
        take: impl FnOnce(&mut Filling<'_>) -> Result<T, DecodeError>,
    ) -> Result<Option<T>, DecodeError> {
        let Some(id) = self.claims.get(&claim) else {
            // The initiator has missed a refusal.
            let refuse = Refuse { channel: claim.channel, retry: RETRY };
            if self.unsent_refusals.is_empty() && !self.ended.contains(&claim) {
                self.unsent_refusals.push((claim.peer, refuse, String::new()));
            }
            return Ok(None);
        };
        let Some(Entry { sink: Some(sink), dirty, unchecked, .. }) = self.entries.get_mut(id)
        else {
            return Ok(None);
        };
        *unchecked = true;
        if !std::mem::replace(dirty, true) {
            self.dirty.push(*id);
        }
        let taken = take(&mut sink.filling(&mut self.common, now));
        if sink.is_busy() && !self.busy.contains(id) {
            self.busy.push(*id);
        }
        taken.map(Some)
    }

    /// The payload of a grain that a write has just been admitted to.
    pub fn payload(&mut self, claim: Claim, index: u64) -> Option<SpanMut<'_>> {
        Some(self.entries.get_mut(self.claims.get(&claim)?)?.sink.as_mut()?.payload(index))
    }

    /// The rings that a peer may be allowed to write to.
    pub fn rings(&self, peer: Option<PeerId>) -> impl Iterator<Item = LiveView> {
        let own = self
            .entries
            .values()
            .filter(move |entry| entry.claim.is_some_and(|claim| Some(claim.peer) == peer));
        own.flat_map(|entry| &entry.sink).flat_map(|sink| sink.writer().large_payloads())
    }

    /// Forgets the writes of a leg whose epoch has ended.
    pub fn release_writer(&mut self, writer: Writer, now: Instant) {
        self.common.revokers.retain(|(own, _)| *own != writer);
        self.with_busy(now, |_, sink| sink.release(writer));
    }

    /// Lets `work` attend to each flow that has timers.
    pub fn with_busy(
        &mut self,
        now: Instant,
        mut work: impl FnMut(Option<Claim>, &mut Filling<'_>),
    ) {
        self.busy.retain(|id| {
            let Some(Entry { sink: Some(sink), dirty, claim, .. }) = self.entries.get_mut(id)
            else {
                return false;
            };
            work(*claim, &mut sink.filling(&mut self.common, now));
            if !std::mem::replace(dirty, true) {
                self.dirty.push(*id);
            }
            sink.is_busy()
        });
    }

    /// Takes the rings that have been made. In virtual time, making one takes none.
    pub fn collect_rings(&mut self, now: Instant, poller: &Poller) {
        let mut ready =
            self.builder.as_ref().is_some_and(|builder| poller.is_ready(builder.as_fd()));
        while std::mem::take(&mut ready)
            || poller.clock.is_manual() && self.entries.values().any(|entry| entry.sink.is_none())
        {
            let Some((id, writer)) = self.builder.as_ref().and_then(Builder::take) else { return };
            match (self.entries.get_mut(&id), writer) {
                (Some(Entry { sink: sink @ None, .. }), Ok(writer)) => {
                    *sink = Some(Sink::new(writer));
                    self.rings_changed = true;
                    self.refusals.remove(&id);
                    self.report_all = true;
                }
                (Some(Entry { sink: None, .. }), Err(error)) => self.fail(id, error, now),
                _ => {}
            }
        }
    }

    pub fn end(&mut self, claim: Claim, now: Instant) {
        let Some(id) = self.claims.get(&claim).copied() else { return };
        self.forget(claim);
        match self.entries.get_mut(&id) {
            Some(entry) if entry.attached || entry.sink.is_none() => {
                (entry.claim, entry.claimed_at) = (None, now)
            }
            _ => self.release(id),
        }
    }

    /// Keeps the flows of a session that has ended, for whoever sends them next.
    pub fn orphan(&mut self, peer: PeerId, now: Instant) {
        self.claims.retain(|claim, _| claim.peer != peer);
        for entry in self
            .entries
            .values_mut()
            .filter(|entry| entry.claim.is_some_and(|claim| claim.peer == peer))
        {
            (entry.claim, entry.claimed_at) = (None, now);
        }
    }

    pub fn tick(&mut self, now: Instant) {
        self.refusals.retain(|_, (_, at)| now - *at < REFUSAL_LIFETIME);
        let expired = |entry: &Entry, linger| entry.is_orphan() && now - entry.claimed_at >= linger;
        while let Some((&id, _)) =
            self.entries.iter().find(|(_, entry)| expired(entry, self.options.linger))
        {
            self.release(id);
        }
        for _ in 0..CHECKS_PER_TICK {
            let due = |(_, entry): &(&Uuid, &Entry)| entry.unchecked;
            let next = self
                .entries
                .range(self.checked..)
                .find(due)
                .or_else(|| self.entries.iter().find(due));
            let Some(id) = next.map(|(id, _)| *id) else { break };
            let Some(entry) = self.entries.get_mut(&id) else { break };
            (entry.unchecked, self.checked) = (false, id);
            if let Some(Err(error)) = entry.sink.as_ref().map(|sink| sink.writer().check_sole()) {
                self.fail(id, error, now);
            }
        }
    }

    pub fn report_all(&mut self) {
        self.report_all = true;
    }

    /// Yields each record that is due, with the peer that it is for and its payload.
    pub fn replies(&mut self, mut send: impl FnMut(PeerId, Record, &[u8])) {
        for (peer, refuse, reason) in self.unsent_refusals.drain(..) {
            send(peer, refuse.into(), reason.as_bytes());
        }
        let mut report = |entry: &mut Entry, again| {
            entry.dirty = false;
            if let (Some(sink), Some(claim)) = (&mut entry.sink, entry.claim) {
                sink.report(claim.channel, again, |record| send(claim.peer, record, &[]));
            }
        };
        if std::mem::take(&mut self.report_all) {
            self.entries.values_mut().for_each(|entry| report(entry, true));
        }
        for id in self.dirty.drain(..) {
            self.entries.get_mut(&id).into_iter().for_each(|entry| report(entry, false));
        }
    }

    pub fn status(&self, peers: &[PeerStatus], now: Instant) -> Vec<FlowStatus> {
        let held = self.entries.values().filter_map(|entry| {
            let peer =
                peers.iter().find(|peer| entry.claim.is_some_and(|claim| claim.peer == peer.id));
            Some(entry.sink.as_ref()?.status(peer, now))
        });
        // A rival's offers are no fault of a flow that arrives.
        let refused = self
            .refusals
            .iter()
            .filter(|(id, _)| {
                self.entries
                    .get(id)
                    .is_none_or(|entry| entry.claim.is_none() || entry.sink.is_none())
            })
            .map(|(id, (reason, _))| FlowStatus::troubled(*id, FlowState::Failed, reason.clone()));
        held.chain(refused).collect()
    }

    fn insert(&mut self, id: Uuid, info: FlowInfo, sink: Option<Sink>) {
        let attached = sink.is_some();
        let entry = Entry {
            info,
            sink,
            claim: None,
            claimed_at: Instant(0),
            attached,
            dirty: false,
            unchecked: false,
        };
        self.entries.insert(id, entry);
        self.dirty.reserve(self.entries.len());
        self.busy.reserve(self.entries.len());
    }

    fn remove(&mut self, id: Uuid) -> Option<FlowWriter> {
        let entry = self.entries.remove(&id)?;
        entry.claim.and_then(|claim| self.claims.remove(&claim));
        self.rings_changed = true;
        entry.sink.map(|sink| sink.into_writer(&mut self.common, self.options.clock.now()))
    }

    fn release(&mut self, id: Uuid) {
        if let (Some(writer), Some(builder)) = (self.remove(id), &self.builder) {
            builder.release(writer);
        }
    }

    /// Stops writing a flow, and tells its initiator why.
    fn fail(&mut self, id: Uuid, error: FlowError, now: Instant) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let (claim, attached) = (entry.claim.take(), entry.attached);
        if let Some(claim) = claim {
            self.claims.remove(&claim);
            self.refuse(claim, id, &error.into(), now);
        }
        if !attached {
            self.release(id);
        }
    }

    fn forget(&mut self, claim: Claim) {
        self.rings_changed = true;
        self.claims.remove(&claim);
        self.ended.truncate(MAX_REMEMBERED - 1);
        self.ended.push_front(claim);
    }

    fn refuse(&mut self, claim: Claim, id: Uuid, refusal: &Refusal, now: Instant) {
        // These two pass as soon as a dead sender times out, or the ring is there.
        let retry =
            if matches!(refusal, Refusal::Taken | Refusal::Busy) { RETRY / 10 } else { RETRY };
        self.unsent_refusals.push((
            claim.peer,
            Refuse { channel: claim.channel, retry },
            refusal.to_string(),
        ));
        if self.refusals.len() < MAX_REMEMBERED || self.refusals.contains_key(&id) {
            self.refusals.insert(id, (refusal.to_string(), now));
        }
    }
}

impl Entry {
    fn is_orphan(&self) -> bool {
        self.claim.is_none() && self.sink.is_some() && !self.attached
    }
}
