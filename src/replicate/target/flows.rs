//! Which flows a target holds, and for whom.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::AsFd;
use std::time::Duration;

use twinlane_media::Instant;
use twinlane_memory::{LiveView, SpanMut};
use uuid::Uuid;

use super::builder::{Builder, Order};
use super::sink::{Common, Filling, MAX_ARRIVALS, Sink};
use crate::lizard::flow::{DecodeError, Describe, Record, Refuse, Writer};
use crate::replicate::poller::Poller;
use crate::replicate::{Error, FlowState, FlowStatus, Options, PeerId, PeerStatus};
use crate::ring::{
    DefinitionError, Domain, FlowDefinition, FlowError, FlowInfo, FlowWriter, WriterOptions,
};

/// The most ring files; each is a mapping, of which Linux allows 65,530 by default.
const MAX_FILES: u64 = 40_000;
/// The most refusals in the status, and ended channels remembered.
const MAX_REMEMBERED: usize = 1024;
/// The milliseconds after which an initiator may offer a refused flow again.
const RETRY: u16 = 1000;
/// An initiator offers a refused flow again well within this time, if it still has it.
const REFUSAL_LIFETIME: Duration = Duration::from_millis(2500);
/// How many flows are checked for another writer in one tick.
const CHECKS_PER_TICK: usize = 32;

type Measure = fn(&FlowInfo) -> u64;

/// An initiator's name for a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    pub peer: PeerId,
    pub channel: u32,
}

/// Why a flow is refused.
#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error(transparent)]
    Definition(#[from] DefinitionError),
    #[error(transparent)]
    Flow(#[from] FlowError),
    #[error("another sender is sending it")]
    Taken,
    #[error("its ring is still being made")]
    Busy,
    #[error("it came from this domain")]
    Loop,
    #[error("this target takes only the flows that it has writers for")]
    Unwanted,
    #[error("its format differs from that of the target's writer")]
    Format,
    #[error("it would make {wanted} {unit}, and the receiver's limit is {limit}")]
    Limit { wanted: u64, limit: u64, unit: &'static str },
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

    pub fn describe(
        &mut self,
        claim: Claim,
        describe: &Describe,
        payload: &[u8],
        now: Instant,
    ) -> Result<(), DecodeError> {
        let (route, text) = payload
            .split_at_checked(usize::from(describe.hops) * 8)
            .ok_or(DecodeError::Malformed)?;
        if self.claims.contains_key(&claim) || self.ended.contains(&claim) {
            return Ok(());
        }
        let route = route.as_chunks().0.iter().map(|hop| u64::from_le_bytes(*hop)).collect();
        let definition = FlowDefinition::parse(text);
        let id = definition.as_ref().map_or(Uuid::nil(), FlowDefinition::id);
        if let Err(refusal) = definition
            .map_err(Refusal::from)
            .and_then(|flow| self.admit(claim, describe, flow, route, now))
        {
            self.refuse(claim, id, &refusal, now);
        }
        Ok(())
    }

    fn admit(
        &mut self,
        claim: Claim,
        describe: &Describe,
        definition: FlowDefinition,
        route: Vec<u64>,
        now: Instant,
    ) -> Result<(), Refusal> {
        let id = definition.id();
        let previous = self.entries.get(&id).and_then(|entry| entry.claim);
        let rival = previous.filter(|previous| previous.peer != claim.peer);
        // A flow moves to a sender whose source is alive when that of its present one has died.
        let stalled = |entry: &Entry| {
            entry.sink.as_ref().is_some_and(|sink| sink.has_stalled_since(entry.claimed_at, now))
        };
        if rival.is_some() && !(describe.live && self.entries.get(&id).is_some_and(stalled)) {
            return Err(Refusal::Taken);
        }
        if rival.is_none() && previous.is_some_and(|previous| previous.channel > claim.channel) {
            return Ok(());
        }
        if self.builder.as_ref().is_some_and(|builder| route.contains(&builder.domain.identity())) {
            return Err(Refusal::Loop);
        }
        match self.entries.get_mut(&id) {
            Some(Entry { sink: None, .. }) => return Err(Refusal::Busy),
            Some(Entry { attached: true, info, .. }) if !info.has_format_of(&definition) => {
                return Err(Refusal::Format);
            }
            Some(Entry { sink: Some(sink), attached, .. })
                if *attached
                    || *sink.writer().definition() == definition && !sink.writer().is_gone() =>
            {
                sink.writer().check_sole()?;
                sink.writer().set_route(&route)?;
                sink.restart(previous.is_some() && rival.is_none(), &mut self.common, now);
                self.refusals.remove(&id);
                self.report_all = true;
            }
            _ => self.order(describe, definition, route)?,
        }
        match (rival, previous) {
            (Some(rival), _) => {
                self.claims.remove(&rival);
                self.refuse(rival, id, &Refusal::Taken, now);
            }
            (None, Some(replaced)) => self.forget(replaced),
            (None, None) => {}
        }
        self.claims.insert(claim, id);
        self.rings_changed = true;
        self.entries
            .entry(id)
            .and_modify(|entry| (entry.claim, entry.claimed_at) = (Some(claim), now));
        Ok(())
    }

    /// Has a new ring made, in place of any of the same ID.
    fn order(
        &mut self,
        describe: &Describe,
        definition: FlowDefinition,
        route: Vec<u64>,
    ) -> Result<(), Refusal> {
        let domain = &self.builder.as_ref().ok_or(Refusal::Unwanted)?.domain;
        let mut info = domain.plan(&definition, &WriterOptions::default())?;
        (info.commit_hint, info.sync_hint) =
            (describe.commit_hint.max(1), describe.sync_hint.max(1));
        // Flows that nobody sends make room, the oldest first, if that is enough.
        self.check_limits(&info, |entry| entry.claim.is_some() || entry.sink.is_none())?;
        while self.check_limits(&info, |_| true).is_err() {
            let orphans = self.entries.iter().filter(|(_, entry)| entry.is_orphan());
            let Some(oldest) = orphans.min_by_key(|(_, entry)| entry.claimed_at).map(|(id, _)| *id)
            else {
                break;
            };
            self.release(oldest);
        }
        self.release(info.id);
        self.insert(info.id, info, None);
        self.builder
            .iter()
            .zip([Order { definition, info, route }])
            .for_each(|(builder, order)| builder.build(order));
        Ok(())
    }

    fn check_limits(&self, new: &FlowInfo, counts: impl Fn(&Entry) -> bool) -> Result<(), Refusal> {
        let others = self
            .entries
            .iter()
            .filter(|(id, entry)| **id != new.id && !entry.attached && counts(entry));
        let all = others.map(|(_, entry)| &entry.info).chain([new]);
        let limits: [(_, _, Measure); 3] = [
            ("flows", self.options.max_flows as u64, |_| 1),
            ("bytes of rings", self.options.max_bytes, FlowInfo::ring_size),
            ("ring files", MAX_FILES, |info| info.ring_files().into()),
        ];
        limits.into_iter().try_for_each(|(unit, limit, measure)| {
            match all.clone().map(measure).sum() {
                wanted if wanted > limit => Err(Refusal::Limit { wanted, limit, unit }),
                _ => Ok(()),
            }
        })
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
