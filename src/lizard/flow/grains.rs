//! Merging the legs of a video or data flow, so that no torn grain is ever published.
//!
//! Bytes that *landed* may have been read from the source after its slot was reused. They become
//! *sound* when the initiator, told that they have landed, finds the slot intact. Nothing
//! unchecked is ever written over bytes that have landed, so that finding stays true, and
//! nothing is asked about bytes that a remote write may still replace.

use core::ops::{DerefMut, Range};
use core::time::Duration;

use twinlane_media::{Body, Instant};
use twinlane_memory::SpanMut;

use super::claims::{Claim, Claims, Writer};
use super::coverage::Coverage;
use super::{Absence, DecodeError, Finding, GrainShape, Hole, Position, Slices, Verdict};

/// Where grains end up. Calls to publish and to void come in order of index.
pub trait GrainStore {
    /// The payload of a grain that is not finished.
    fn payload(&mut self, index: u64) -> SpanMut<'_>;

    /// The first `slices` of a grain are what the source wrote.
    fn publish(&mut self, index: u64, slices: u16, flags: u32, stamp: u64);

    /// These grains will never be whole.
    fn void(&mut self, indices: Range<u64>, absence: Absence);

    /// Returns once no write of this leg can land any more.
    fn revoke(&mut self, writer: Writer);
}

type Bytes = Coverage<u32>;

/// The state of one unfinished grain.
#[derive(Clone, Debug, Default)]
pub struct Assembly {
    landed: Bytes,
    sound: Bytes,
    /// The slices of the longest transfer that has started to arrive.
    expected: u16,
    /// The slices of the longest transfer that has landed whole.
    ready: u16,
    /// The slices for which a verdict has been asked.
    asked: u16,
    published: u16,
    flags: u32,
    stamp: u64,
    absence: Option<Absence>,
}

impl Assembly {
    /// What need not be written again. Checked bytes may replace doubtful ones: a distant leg then
    /// needs no verdict.
    fn present(&self, checked: bool) -> &Bytes {
        if checked { &self.sound } else { &self.landed }
    }

    /// Keeps the room for ranges, so that the next grain allocates nothing.
    fn clear(&mut self) {
        let Self { mut landed, mut sound, .. } = core::mem::take(self);
        landed.clear();
        sound.clear();
        *self = Self { landed, sound, ..Self::default() };
    }

    /// Says whether there was room to note the bytes.
    fn add(&mut self, bytes: Range<u32>, sound: bool) -> bool {
        let noted = self.landed.insert(bytes.clone());
        if noted && sound {
            self.sound.insert(bytes);
        }
        noted
    }

    fn note_transfer(&mut self, record: &Slices, shape: GrainShape) {
        if record.slices > self.expected {
            (self.expected, self.flags, self.stamp) = (record.slices, record.flags, record.stamp);
        }
        let landed = whole_slices(shape, &self.landed);
        let whole = [self.expected, record.slices].into_iter().find(|slices| landed >= *slices);
        self.ready = self.ready.max(whole.unwrap_or(0));
    }
}

/// A peer's offer to write the payload of a record itself.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    /// The peer's leg.
    pub writer: Writer,
    /// The length of the payload.
    pub len: usize,
    /// The most of it that is written at once.
    pub most: usize,
}

/// The answer to an [`Offer`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Admission {
    /// It may write these bytes of the grain.
    Bytes(Range<usize>),
    /// What is missing is being written, but may yet be needed.
    Later,
    /// Nothing is missing.
    Done,
}

/// Delivers each grain once and in order. It holds as many unfinished grains as it has
/// assemblies, and gives up the oldest to make room.
#[derive(Debug)]
pub struct GrainMerge<A> {
    shape: GrainShape,
    assemblies: A,
    next: u64,
    /// One past the last grain of which anything has arrived.
    end: u64,
    /// All before this grain is given up, as soon as nothing is being written to it.
    skip: (u64, Absence),
    claims: Claims,
    patience: Duration,
}

impl<A: DerefMut<Target = [Assembly]>> GrainMerge<A> {
    /// A merge that starts at the grain `first`, with at least one new assembly.
    ///
    /// A remote write has `patience` before another leg may write the same bytes. Once it is of no
    /// more use, it has twice that before its leg is revoked.
    pub fn new(shape: GrainShape, mut assemblies: A, first: u64, patience: Duration) -> Self {
        assemblies
            .iter_mut()
            .flat_map(|grain| [&mut grain.landed, &mut grain.sound])
            .for_each(Coverage::prepare);
        let (skip, claims) = ((first, Absence::Lost), Claims::default());
        Self { shape, assemblies, next: first, end: first, skip, claims, patience }
    }

    /// All before this is published or void.
    pub fn position(&self) -> Position {
        Position { index: self.next, slice: self.assemblies[self.slot(self.next)].published }
    }

    /// Lands what `body` has so far, and says how many bytes were not already there.
    pub fn land(
        &mut self,
        record: &Slices,
        body: &mut dyn Body,
        store: &mut impl GrainStore,
    ) -> Result<usize, DecodeError> {
        let end = self.end_of(record, body.offset() + body.remaining())?;
        let Some(slot) =
            self.enter(record.index, store).filter(|slot| self.wants(*slot, record.index))
        else {
            return Ok(0);
        };
        let (grain, mut written) = (&mut self.assemblies[slot], 0);
        while body.remaining() > 0 {
            let at = record.offset + body.offset() as u32;
            let (present, until) = grain.present(record.checked).run(at..end);
            let len = match present {
                true => body.skip((until - at) as usize),
                false => {
                    body.write_to(store.payload(record.index).slice(at as usize..until as usize))
                }
            };
            if len == 0 {
                break;
            }
            if !present {
                let bytes = at..at + len as u32;
                let alone = !self.claims.disturb(record.index, &bytes);
                written += if grain.add(bytes, record.checked && alone) { len } else { 0 };
            }
        }
        grain.note_transfer(record, self.shape);
        self.advance(store);
        Ok(written)
    }

    /// Lets a peer write the first bytes of its offer that are neither there nor on their way.
    pub fn admit(
        &mut self,
        record: &Slices,
        offer: Offer,
        now: Instant,
        store: &mut impl GrainStore,
    ) -> Result<Admission, DecodeError> {
        let (index, end) = (record.index, self.end_of(record, offer.len)?);
        // Unlike bytes that have arrived, an offer can wait for the room.
        self.skip_to(self.floor(index), Absence::Lost, store);
        if self.next < self.floor(index) || self.claims.0.is_full() {
            return Ok(Admission::Later);
        }
        let Some(slot) = self.enter(index, store).filter(|slot| self.wants(*slot, index)) else {
            return Ok(Admission::Done);
        };
        let (grain, mut at, mut answer) =
            (&mut self.assemblies[slot], record.offset, Admission::Done);
        while at < end {
            let (present, until) = grain.present(record.checked).run(at..end);
            let (claimed, until) = if present {
                (false, until)
            } else {
                self.claims.run(index, at..until, offer.writer, now, self.patience)
            };
            if !present && !claimed {
                let bytes =
                    at..until.min(at.saturating_add(offer.most.try_into().unwrap_or(u32::MAX)));
                let (writer, checked, alone) =
                    (offer.writer, record.checked, !self.claims.disturb(index, &bytes));
                let admitted = Admission::Bytes(bytes.start as usize..bytes.end as usize);
                let claim =
                    Claim { writer, index, bytes, checked, alone, since: now, overtaken: None };
                return Ok(self.claims.0.push(claim).map_or(Admission::Later, |()| admitted));
            }
            (at, answer) = (until, if claimed { Admission::Later } else { answer });
        }
        grain.note_transfer(record, self.shape);
        self.advance(store);
        Ok(answer)
    }

    /// The write that was admitted at `part.start` of the record's payload is over, and has filled
    /// its bytes unless `part` is empty. Says how many those are.
    pub fn landed(
        &mut self,
        record: &Slices,
        part: Range<usize>,
        writer: Writer,
        store: &mut impl GrainStore,
    ) -> usize {
        let start = record.offset.wrapping_add(part.start as u32);
        let Some(claim) = self.claims.take(writer, record.index, start) else { return 0 };
        let (slot, filled) = (self.slot(record.index), part.len() == claim.bytes.len());
        let grain = &mut self.assemblies[slot];
        let new = !grain.landed.covers(claim.bytes.clone());
        let noted = filled && grain.add(claim.bytes, claim.checked && claim.alone);
        grain.note_transfer(record, self.shape);
        self.advance(store);
        if noted && new { part.len() } else { 0 }
    }

    /// Whether any remote write is under way.
    pub fn has_claims(&self) -> bool {
        !self.claims.0.is_empty()
    }

    /// Forgets the writes of a leg that can no longer write.
    pub fn release(&mut self, writer: Writer, store: &mut impl GrainStore) {
        self.claims.0.retain(|claim| claim.writer != writer);
        self.advance(store);
    }

    /// Revokes the legs whose writes have held up grains for too long, and says when to call again.
    pub fn revoke_overdue(&mut self, now: Instant, store: &mut impl GrainStore) -> Instant {
        for place in 0..self.claims.0.len() {
            let Claim { index, checked, ref bytes, .. } = self.claims.0[place];
            let slot = self.slot(index);
            if !self.wants(slot, index)
                || self.assemblies[slot]
                    .present(checked && self.claims.0[place].alone)
                    .covers(bytes.clone())
            {
                self.claims.0[place].overtaken.get_or_insert(now);
            }
        }
        let grace = self.patience * 2;
        let due = |claim: &Claim| claim.overtaken.map_or(Instant::NEVER, |at| at + grace);
        self.revoke(|claim| now >= due(claim), store);
        self.claims.0.iter().map(due).min().unwrap_or(Instant::NEVER)
    }

    /// Revokes every leg that is writing, as must be done before the merge is dropped.
    pub fn revoke_all(&mut self, store: &mut impl GrainStore) {
        self.revoke(|_| true, store);
    }

    /// Takes the initiator's word on a grain.
    pub fn judge(&mut self, verdict: &Verdict, store: &mut impl GrainStore) {
        let shape = self.shape;
        let Some(slot) = self.enter(verdict.index, store) else { return };
        let grain = &mut self.assemblies[slot];
        match verdict.finding {
            Finding::Intact if verdict.slices <= grain.asked => {
                for plane in shape.planes(0..verdict.slices) {
                    grain.sound.insert(plane.start as u32..plane.end as u32);
                }
            }
            Finding::Intact => {}
            // A late answer, by a slow leg, to a question that is settled.
            Finding::Overwritten if verdict.slices <= whole_slices(shape, &grain.sound) => {}
            Finding::Overwritten => grain.absence = grain.absence.or(Some(Absence::Lost)),
            Finding::Invalid => grain.absence = Some(Absence::Source),
        }
        self.advance(store);
    }

    /// Finishes every grain before `index`, as void if it is not whole.
    pub fn skip_to(&mut self, index: u64, absence: Absence, store: &mut impl GrainStore) {
        if index > self.skip.0.max(self.next) {
            self.skip = (index, absence);
            self.advance(store);
        }
    }

    /// The grains and slices that need a verdict, and have not been asked about unless `again`.
    pub fn questions(&mut self, again: bool, mut ask: impl FnMut(u64, u16)) {
        for index in self.next..self.end {
            let (slot, unclaimed) = (self.slot(index), self.unclaimed_slices(index));
            let grain = &mut self.assemblies[slot];
            let new = again || grain.ready > grain.asked;
            if new
                && grain.absence.is_none()
                && grain.ready <= unclaimed
                && grain.ready > whole_slices(self.shape, &grain.sound)
            {
                grain.asked = grain.ready;
                ask(index, grain.ready);
            }
        }
    }

    /// The bytes of `range` that have not landed, in the grains that there is room for.
    pub fn holes(&self, range: Range<Position>) -> impl Iterator<Item = Hole> {
        let end = (range.end.index + 1).min(self.next + self.assemblies.len() as u64);
        let wanted = (range.start.index.max(self.next)..end)
            .filter(|index| self.wants(self.slot(*index), *index));
        wanted.flat_map(move |index| {
            let first = if index == range.start.index { range.start.slice } else { 0 };
            let last = if index == range.end.index { range.end.slice } else { u16::MAX };
            let landed = &self.assemblies[self.slot(index)].landed;
            let planes = self.shape.planes(first..last.min(self.shape.slices)).into_iter();
            planes
                .flat_map(|plane| landed.holes(plane.start as u32..plane.end as u32))
                .map(move |range| Hole { index, range })
        })
    }

    /// Where the payload of a record ends in the grain.
    fn end_of(&self, record: &Slices, len: usize) -> Result<u32, DecodeError> {
        let end = u64::from(record.offset) + len as u64;
        let fits = end <= self.shape.size() as u64 && record.slices <= self.shape.slices;
        if fits { Ok(end as u32) } else { Err(DecodeError::Malformed) }
    }

    /// The oldest grain that can be unfinished beside `index`.
    fn floor(&self, index: u64) -> u64 {
        (index + 1).saturating_sub(self.assemblies.len() as u64)
    }

    /// Makes room for the grain `index`, and gives its assembly unless it is finished.
    fn enter(&mut self, index: u64, store: &mut impl GrainStore) -> Option<usize> {
        let floor = self.floor(index);
        self.skip_to(floor, Absence::Lost, store);
        self.revoke(|claim| claim.index < floor, store);
        self.end = self.end.max(index + 1);
        (index >= self.next).then(|| self.slot(index))
    }

    fn wants(&self, slot: usize, index: u64) -> bool {
        self.assemblies[slot].absence.is_none() && index >= self.skip.0
    }

    fn revoke(&mut self, overdue: impl Fn(&Claim) -> bool, store: &mut impl GrainStore) {
        while let Some(writer) =
            self.claims.0.iter().find(|claim| overdue(claim)).map(|claim| claim.writer)
        {
            store.revoke(writer);
            self.release(writer, store);
        }
    }

    /// The slices, from the top, that no remote write may touch.
    fn unclaimed_slices(&self, index: u64) -> u16 {
        let planes =
            self.shape.planes(0..self.shape.slices).into_iter().zip(self.shape.slice_sizes);
        let first_slices = self.claims.of(index).flat_map(|claim| {
            let (start, end) = (claim.bytes.start as usize, claim.bytes.end as usize);
            let touched =
                planes.clone().filter(move |(plane, _)| start < plane.end && plane.start < end);
            touched.map(move |(plane, size)| {
                (start.saturating_sub(plane.start) / size as usize) as u16
            })
        });
        first_slices.min().unwrap_or(self.shape.slices)
    }

    fn advance(&mut self, store: &mut impl GrainStore) {
        let (skipped, absence) = self.skip;
        while self.next < self.end {
            let (slot, unclaimed) = (self.slot(self.next), self.unclaimed_slices(self.next));
            let grain = &mut self.assemblies[slot];
            let sound = grain.ready.min(whole_slices(self.shape, &grain.sound));
            if sound > grain.published && sound <= unclaimed {
                grain.published = sound;
                store.publish(self.next, sound, grain.flags, grain.stamp);
            }
            if grain.published < self.shape.slices {
                let absence = grain.absence.or((self.next < skipped).then_some(absence));
                let Some(absence) = absence.filter(|_| unclaimed == self.shape.slices) else {
                    return;
                };
                store.void(self.next..self.next + 1, absence);
            }
            grain.clear();
            self.next += 1;
        }
        if self.next < skipped {
            store.void(self.next..skipped, absence);
            (self.next, self.end) = (skipped, skipped);
        }
    }

    fn slot(&self, index: u64) -> usize {
        (index % self.assemblies.len() as u64) as usize
    }
}

/// The slices, from the top, that are covered in every plane.
fn whole_slices(shape: GrainShape, bytes: &Bytes) -> u16 {
    let planes = shape.planes(0..shape.slices).into_iter().zip(shape.slice_sizes);
    let covered = |plane: Range<usize>| {
        bytes.prefix(plane.start as u32..plane.end as u32) - plane.start as u32
    };
    planes.filter_map(|(plane, size)| covered(plane).checked_div(size)).min().unwrap_or(0) as u16
}
