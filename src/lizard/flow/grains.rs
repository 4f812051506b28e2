//! Merging the legs of a video or data flow, so that no torn grain is ever published.
//!
//! Bytes that *landed* may have been read from the source after its slot was reused. They become
//! *sound* when the initiator, told that they have landed, finds the slot intact. Nothing
//! unchecked is ever written over bytes that have landed, so that finding stays true.

use core::ops::{DerefMut, Range};

use twinlane_media::Body;
use twinlane_memory::SpanMut;

use super::coverage::Coverage;
use super::{Absence, DecodeError, Finding, GrainShape, Position, Slices, Verdict};

/// Where grains end up. Calls to publish and to void come in order of index.
pub trait GrainStore {
    /// The payload of a grain that is not finished.
    fn payload(&mut self, index: u64) -> SpanMut<'_>;

    /// The first `slices` of a grain are what the source wrote.
    fn publish(&mut self, index: u64, slices: u16, flags: u32, stamp: u64);

    /// These grains will never be whole.
    fn void(&mut self, indices: Range<u64>, absence: Absence);
}

type Bytes = Coverage<u32, 32>;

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

/// Delivers each grain once and in order. It holds as many unfinished grains as it has
/// assemblies, and gives up the oldest to make room.
#[derive(Debug)]
pub struct GrainMerge<A> {
    shape: GrainShape,
    assemblies: A,
    next: u64,
    /// One past the last grain of which anything has arrived.
    end: u64,
}

impl<A: DerefMut<Target = [Assembly]>> GrainMerge<A> {
    /// A merge that starts at the grain `first`, with at least one new assembly.
    pub fn new(shape: GrainShape, assemblies: A, first: u64) -> Self {
        Self { shape, assemblies, next: first, end: first }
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
        let shape = self.shape;
        let end = u64::from(record.offset) + (body.offset() + body.remaining()) as u64;
        if end > shape.size() as u64 || record.slices > shape.slices {
            return Err(DecodeError::Malformed);
        }
        let Some(grain) = self.admit(record.index, store).filter(|grain| grain.absence.is_none())
        else {
            return Ok(0);
        };
        let mut written = 0;
        while body.remaining() > 0 {
            let at = record.offset + body.offset() as u32;
            // Checked bytes may replace doubtful ones: a distant leg then needs no verdict.
            let (present, until) =
                if record.checked { &grain.sound } else { &grain.landed }.run(at..end as u32);
            let len = match present {
                true => body.skip((until - at) as usize),
                false => {
                    body.write_to(store.payload(record.index).slice(at as usize..until as usize))
                }
            };
            if len == 0 {
                break;
            }
            if !present && grain.landed.insert(at..at + len as u32) {
                written += len;
                if record.checked {
                    grain.sound.insert(at..at + len as u32);
                }
            }
        }
        if record.slices > grain.expected {
            (grain.expected, grain.flags, grain.stamp) =
                (record.slices, record.flags, record.stamp);
        }
        let landed = whole_slices(shape, &grain.landed);
        let whole = [grain.expected, record.slices].into_iter().find(|slices| landed >= *slices);
        grain.ready = grain.ready.max(whole.unwrap_or(0));
        self.advance(store);
        Ok(written)
    }

    /// Takes the initiator's word on a grain.
    pub fn judge(&mut self, verdict: &Verdict, store: &mut impl GrainStore) {
        let shape = self.shape;
        let Some(grain) = self.admit(verdict.index, store) else { return };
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
        while self.next < index.min(self.end) {
            let slot = self.slot(self.next);
            self.assemblies[slot].absence.get_or_insert(absence);
            self.advance(store);
        }
        if self.next < index {
            store.void(self.next..index, absence);
            (self.next, self.end) = (index, index);
        }
    }

    /// The grains and slices that need a verdict, and have not been asked about unless `again`.
    pub fn questions(&mut self, again: bool, mut ask: impl FnMut(u64, u16)) {
        for index in self.next..self.end {
            let slot = self.slot(index);
            let grain = &mut self.assemblies[slot];
            let new = again || grain.ready > grain.asked;
            if new
                && grain.absence.is_none()
                && grain.ready > whole_slices(self.shape, &grain.sound)
            {
                grain.asked = grain.ready;
                ask(index, grain.ready);
            }
        }
    }

    /// The assembly of `index`, unless that grain is finished.
    fn admit(&mut self, index: u64, store: &mut impl GrainStore) -> Option<&mut Assembly> {
        self.skip_to(
            (index + 1).saturating_sub(self.assemblies.len() as u64),
            Absence::Lost,
            store,
        );
        self.end = self.end.max(index + 1);
        let slot = self.slot(index);
        (index >= self.next).then(|| &mut self.assemblies[slot])
    }

    fn advance(&mut self, store: &mut impl GrainStore) {
        while self.next < self.end {
            let slot = self.slot(self.next);
            let grain = &mut self.assemblies[slot];
            let sound = grain.ready.min(whole_slices(self.shape, &grain.sound));
            if sound > grain.published {
                grain.published = sound;
                store.publish(self.next, sound, grain.flags, grain.stamp);
            }
            if grain.published < self.shape.slices {
                let Some(absence) = grain.absence else { return };
                store.void(self.next..self.next + 1, absence);
            }
            *grain = Assembly::default();
            self.next += 1;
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
