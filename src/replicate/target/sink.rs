//! One flow at the target: the merge of its legs, and the ring that this fills.

use std::collections::VecDeque;
use std::ops::Range;

use heapless::HistoryBuf;

use twinlane_media::{Body, Instant, Revoker};
use twinlane_memory::SpanMut;

use super::Arrival;
use crate::lizard::flow::{
    Absence, Admission, Assembly, Chase, DecodeError, GrainMerge, GrainStore, Hole, Landed, Lanes,
    Missing, Offer, Position, Progress, Record, SampleMerge, SampleStore, Samples, Sent, Slices,
    Verdict, Writer,
};
use crate::replicate::{FlowState, FlowStatus, PeerStatus, Tally};
use crate::ring::{Essence, FlowWriter, tai_now};

pub const MAX_ARRIVALS: usize = 8192;
/// The most unfinished grains, however long the ring is.
const MAX_WINDOW: u32 = 256;

/// A remote write has this share of the history before another leg may write the same bytes.
const PATIENCE: u32 = 32;

/// The most holes in one request, which then fits any datagram, and the most requests at a time.
const HOLES: usize = 96;
const REQUESTS: usize = 32;

/// What all sinks of a target share.
pub struct Common {
    pub arrivals: VecDeque<Arrival>,
    pub revokers: Vec<(Writer, Revoker)>,
}

enum Merge {
    /// The initiator has not said where to begin. A restarted source may begin anywhere.
    Waiting {
        source_restarted: bool,
    },
    Grains(Box<GrainMerge<Box<[Assembly]>>>),
    Samples(Box<SampleMerge>),
}

pub struct Sink {
    merge: Merge,
    ring: Ring,
    chase: Box<Chase>,
    /// The position last reported, unless the initiator is to be told everything again.
    reported: Option<Option<Position>>,
}

struct Ring {
    writer: FlowWriter,
    tally: Tally,
    latency: u32,
    bytes_copied: u64,
    delivered_at: Option<Instant>,
    /// The latest grains or samples that were lost.
    lost: HistoryBuf<Range<u64>, 32>,
}

/// A sink while it takes in a record.
pub struct Filling<'a> {
    merge: &'a mut Merge,
    chase: &'a mut Chase,
    reported: &'a mut Option<Option<Position>>,
    store: Store<'a>,
}

struct Store<'a> {
    ring: &'a mut Ring,
    common: &'a mut Common,
    now: Instant,
}

impl Sink {
    pub fn new(writer: FlowWriter) -> Self {
        let ring = Ring {
            writer,
            tally: Tally::default(),
            latency: 0,
            bytes_copied: 0,
            delivered_at: None,
            lost: HistoryBuf::new(),
        };
        Self {
            merge: Merge::Waiting { source_restarted: false },
            ring,
            chase: Box::default(),
            reported: None,
        }
    }

    pub fn writer(&self) -> &FlowWriter {
        &self.ring.writer
    }

    pub fn into_writer(mut self, common: &mut Common, now: Instant) -> FlowWriter {
        self.restart(false, common, now);
        self.ring.writer
    }

    /// Whether it has timers: for remote writes that are under way, or for what is missing.
    pub fn is_busy(&self) -> bool {
        matches!(&self.merge, Merge::Grains(merge) if merge.has_claims())
            || self.merge.position().is_some_and(|position| self.chase.is_behind(position))
    }

    /// Forgets all that is unfinished, for a new channel.
    pub fn restart(&mut self, source_restarted: bool, common: &mut Common, now: Instant) {
        self.filling(common, now).with_grains(|merge, store| merge.revoke_all(store));
        self.merge = Merge::Waiting { source_restarted };
    }

    /// The payload of a grain that the merge has admitted a write to.
    pub fn payload(&mut self, index: u64) -> SpanMut<'_> {
        self.ring.payload(index)
    }

    pub fn filling<'a>(&'a mut self, common: &'a mut Common, now: Instant) -> Filling<'a> {
        let Self { merge, ring, chase, reported } = self;
        Filling { merge, chase, reported, store: Store { ring, common, now } }
    }

    /// Says what is new, or with `again`, all that there is to say.
    pub fn report(&mut self, channel: u32, again: bool, mut send: impl FnMut(Record)) {
        let (position, again) = (self.merge.position(), again || self.reported.is_none());
        if let Merge::Grains(merge) = &mut self.merge {
            merge.questions(again, |index, slices| send(Landed { channel, index, slices }.into()));
        }
        if self.reported.replace(position) != Some(position) || again {
            let Position { index, slice: slices } = position.unwrap_or_default();
            let Ring { tally: Tally { delivered, invalid, lost }, latency, .. } = self.ring;
            let (begun, window) = (position.is_some(), self.ring.window());
            send(
                Progress {
                    channel,
                    begun,
                    index,
                    slices,
                    window,
                    delivered,
                    invalid,
                    lost,
                    latency,
                }
                .into(),
            );
        }
    }

    /// Whether nothing has been delivered for too long, counting from `start` at the earliest.
    pub fn has_stalled_since(&self, start: Instant, now: Instant) -> bool {
        now - self.ring.delivered_at.unwrap_or(start).max(start)
            > FlowState::patience(self.ring.writer.info())
    }

    pub fn status(&self, peer: Option<&PeerStatus>, now: Instant) -> FlowStatus {
        let Ring { writer, tally, latency, bytes_copied, delivered_at, .. } = &self.ring;
        let state = FlowState::of(writer.info(), delivered_at.map(|at| now - at), peer);
        let status =
            FlowStatus::new(writer.info(), writer.definition().label(), state, *tally, *latency);
        FlowStatus { peer: peer.map(|peer| peer.id), bytes_copied: *bytes_copied, ..status }
    }
}

impl Merge {
    fn position(&self) -> Option<Position> {
        match self {
            Self::Waiting { .. } => None,
            Self::Samples(merge) => Some(Position::at(merge.next())),
            Self::Grains(merge) => Some(merge.position()),
        }
    }
}

impl Ring {
    fn payload(&mut self, index: u64) -> SpanMut<'_> {
        self.writer
            .open_grain(index)
            .expect("the merge opens only grains that exist")
            .into_payload()
    }

    /// How far ahead of the head the ring may be written.
    fn window(&self) -> u32 {
        let info = self.writer.info();
        match info.essence {
            Essence::Grains(_) => (info.length - 1).clamp(1, MAX_WINDOW),
            Essence::Samples(_) => info.capacity(),
        }
    }
}

impl Filling<'_> {
    pub fn begin(&mut self, index: u64) {
        let Merge::Waiting { source_restarted } = *self.merge else { return };
        let ring = &mut *self.store.ring;
        let info = *ring.writer.info();
        // A ring that has content goes on where it was, with nothing twice and any gap marked.
        let overlap = if source_restarted { 0 } else { info.capacity().into() };
        let first =
            ring.writer.resume_at().filter(|resume| *resume <= index + overlap).unwrap_or(index);
        *self.chase = Chase::new(info.history());
        *self.merge = match info.essence {
            Essence::Grains(shape) => {
                let assemblies = vec![Assembly::default(); ring.window() as usize].into();
                Merge::Grains(
                    GrainMerge::new(shape, assemblies, first, info.history() / PATIENCE).into(),
                )
            }
            Essence::Samples(shape) => {
                ring.writer.seek_samples(first);
                Merge::Samples(SampleMerge::new(shape.size(), ring.window(), first).into())
            }
        };
        self.skip_to(index, if source_restarted { Absence::Source } else { Absence::Lost });
    }

    /// Takes a leg's mark. A member of a group begins at the first that it gets.
    pub fn mark(&mut self, leg: u8, sent: &Sent, group: bool) {
        let position = Position { index: sent.index, slice: sent.slices };
        if group {
            self.begin(sent.index + u64::from(sent.slices > 0));
        }
        // A mark is repeated when the initiator has not heard what it waits for.
        if self.merge.position().is_none()
            || !self.chase.mark(leg.into(), position, sent.carriers, self.store.now)
        {
            *self.reported = None;
        }
    }

    /// Gives up what is overdue, asks for what is missing, and says when to call again.
    pub fn chase(
        &mut self,
        channel: u32,
        asker: u64,
        lanes: &Lanes,
        send: &mut dyn FnMut(Record, &[u8]),
    ) -> Instant {
        let Some(published) = self.merge.position() else { return Instant::NEVER };
        let (errand, next) = self.chase.next(self.store.now, published, lanes);
        self.skip_to(errand.overdue, Absence::Lost);
        if !errand.again.is_empty() {
            *self.reported = None;
        }
        let index = self.merge.position().unwrap_or(published).index;
        let mut ask = |holes: &mut dyn Iterator<Item = Hole>| {
            for _ in 0..REQUESTS {
                let some: heapless::Vec<_, HOLES> =
                    holes.take(HOLES).map(|hole| hole.encode(index)).collect();
                if some.is_empty() {
                    break;
                }
                send(Missing { channel, asker, index }.into(), some.as_flattened().as_flattened());
            }
        };
        for range in [errand.again, errand.new].into_iter().filter(|range| !range.is_empty()) {
            match &*self.merge {
                Merge::Waiting { .. } => {}
                Merge::Grains(merge) => ask(&mut merge.holes(range)),
                Merge::Samples(merge) => ask(&mut merge.holes(range.start.index..range.end.index)),
            }
        }
        next
    }

    /// Whether a grain or sample has lately been given up.
    pub fn has_lost(&self, index: u64) -> bool {
        self.store.ring.lost.iter().any(|lost| lost.contains(&index))
    }

    /// Lands slices, from RX memory if `buffered`, and says how many bytes were new.
    pub fn land(
        &mut self,
        slices: &Slices,
        body: &mut dyn Body,
        buffered: bool,
    ) -> Result<usize, DecodeError> {
        let written = match self.merge {
            Merge::Waiting { .. } => 0,
            Merge::Grains(merge) => merge.land(slices, body, &mut self.store)?,
            Merge::Samples(_) => return Err(DecodeError::Malformed),
        };
        self.store.ring.bytes_copied += if buffered { written as u64 } else { 0 };
        Ok(written)
    }

    pub fn admit(&mut self, slices: &Slices, offer: Offer) -> Result<Admission, DecodeError> {
        match self.merge {
            Merge::Waiting { .. } => Ok(Admission::Done),
            Merge::Grains(merge) => merge.admit(slices, offer, self.store.now, &mut self.store),
            Merge::Samples(_) => Err(DecodeError::Malformed),
        }
    }

    /// Says how many bytes were new.
    pub fn landed(&mut self, slices: &Slices, part: Range<usize>, writer: Writer) -> usize {
        self.with_grains(|merge, store| merge.landed(slices, part, writer, store)).unwrap_or(0)
    }

    pub fn release(&mut self, writer: Writer) {
        self.with_grains(|merge, store| merge.release(writer, store));
    }

    /// Says when to call again.
    pub fn revoke_overdue(&mut self) -> Instant {
        self.with_grains(|merge, store| merge.revoke_overdue(store.now, store))
            .unwrap_or(Instant::NEVER)
    }

    fn with_grains<T>(
        &mut self,
        work: impl FnOnce(&mut GrainMerge<Box<[Assembly]>>, &mut Store<'_>) -> T,
    ) -> Option<T> {
        if let Merge::Grains(merge) = self.merge {
            Some(work(merge, &mut self.store))
        } else {
            None
        }
    }

    pub fn land_samples(&mut self, samples: &Samples, planar: &[u8]) -> Result<usize, DecodeError> {
        let written = match self.merge {
            Merge::Waiting { .. } => 0,
            Merge::Samples(merge) => merge.land(samples, planar, &mut self.store)?,
            Merge::Grains(_) => return Err(DecodeError::Malformed),
        };
        self.store.ring.bytes_copied += written as u64;
        Ok(written)
    }

    pub fn judge(&mut self, verdict: &Verdict) -> Result<(), DecodeError> {
        match self.merge {
            Merge::Waiting { .. } => {}
            Merge::Grains(merge) => merge.judge(verdict, &mut self.store),
            Merge::Samples(_) => return Err(DecodeError::Malformed),
        }
        Ok(())
    }

    pub fn skip_to(&mut self, index: u64, absence: Absence) {
        match self.merge {
            Merge::Waiting { .. } => {}
            Merge::Grains(merge) => merge.skip_to(index, absence, &mut self.store),
            Merge::Samples(merge) => merge.skip_to(index, absence, &mut self.store),
        }
    }
}

impl Store<'_> {
    fn announce(&mut self, arrival: Arrival) {
        if self.common.arrivals.len() == MAX_ARRIVALS {
            self.common.arrivals.pop_front();
        }
        self.common.arrivals.push_back(arrival);
    }

    fn count_delivered(&mut self, count: u64, stamp: u64) {
        let ring = &mut *self.ring;
        let latency = (tai_now().saturating_sub(stamp) / 1000).min(u32::MAX.into());
        let smoothed = if ring.delivered_at.is_some() {
            (u64::from(ring.latency) * 7 + latency) / 8
        } else {
            latency
        };
        ring.latency = if stamp == 0 { ring.latency } else { smoothed as u32 };
        ring.tally.delivered += count;
        ring.delivered_at = Some(self.now);
    }

    fn count_missing(&mut self, indices: Range<u64>, absence: Absence) {
        let (tally, lost) = (&mut self.ring.tally, absence == Absence::Lost);
        let counter = if lost { &mut tally.lost } else { &mut tally.invalid };
        *counter = counter.saturating_add(indices.end - indices.start);
        self.ring.lost.extend(lost.then(|| indices.clone()));
        self.announce(Arrival::Missing { flow: self.ring.writer.info().id, indices, lost });
    }
}

/// Opening fails only for an index or a kind of flow that the merge is never given.
impl GrainStore for Store<'_> {
    fn payload(&mut self, index: u64) -> SpanMut<'_> {
        self.ring.payload(index)
    }

    fn revoke(&mut self, writer: Writer) {
        let revokers = self.common.revokers.iter().filter(|(own, _)| *own == writer);
        revokers.for_each(|(_, revoke)| revoke());
    }

    fn publish(&mut self, index: u64, slices: u16, flags: u32, stamp: u64) {
        let info = *self.ring.writer.info();
        if let Ok(mut grain) = self.ring.writer.open_grain(index) {
            grain.set_flags(flags);
            grain.commit_slices(slices);
        }
        if matches!(info.essence, Essence::Grains(shape) if shape.slices == slices) {
            self.count_delivered(1, stamp);
        }
        self.announce(Arrival::Grain { flow: info.id, index, valid_slices: slices });
    }

    fn void(&mut self, indices: Range<u64>, absence: Absence) {
        // Committing the last marks those before it, but only from a head that is there.
        let first = self
            .ring
            .writer
            .head()
            .is_none_or(|head| head > indices.start)
            .then_some(indices.start);
        for index in
            first.filter(|first| first + 1 < indices.end).into_iter().chain([indices.end - 1])
        {
            if let Ok(grain) = self.ring.writer.open_grain(index) {
                grain.commit_invalid();
            }
        }
        self.count_missing(indices, absence);
    }
}

impl SampleStore for Store<'_> {
    fn stage(&mut self, wanted: Range<u64>, batch: Range<u64>, planar: &[u8]) {
        self.ring.writer.stage_samples(wanted, batch, planar);
    }

    fn publish(&mut self, samples: Range<u64>, stamp: u64) {
        let (flow, count) = (self.ring.writer.info().id, samples.end - samples.start);
        self.ring.writer.publish_samples(samples.end);
        self.count_delivered(count, stamp);
        self.announce(Arrival::Samples { flow, end: samples.end, count: count as usize });
    }

    fn silence(&mut self, samples: Range<u64>, absence: Absence) {
        self.ring.writer.seek_samples(samples.end);
        self.count_missing(samples, absence);
    }
}
