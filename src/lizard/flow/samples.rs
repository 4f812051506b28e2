//! Merging the legs of an audio flow. Samples always arrive checked.

use core::ops::Range;

use super::coverage::Coverage;
use super::{Absence, DecodeError, Hole, Samples};

/// Where samples end up. Calls to publish and to silence come in order of index.
pub trait SampleStore {
    /// Stores the samples `wanted`, out of the `batch` that `planar` holds.
    fn stage(&mut self, wanted: Range<u64>, batch: Range<u64>, planar: &[u8]);

    /// These samples have all been staged.
    fn publish(&mut self, samples: Range<u64>, stamp: u64);

    /// These samples will never come.
    fn silence(&mut self, samples: Range<u64>, absence: Absence);
}

/// Delivers each sample once and in order. It waits for a hole until later samples need the room.
#[derive(Debug)]
pub struct SampleMerge {
    /// The bytes of one sample of every channel.
    sample_size: usize,
    window: u64,
    next: u64,
    staged: Coverage<u64>,
    stamp: u64,
}

impl SampleMerge {
    /// A merge that starts at the sample `first`, and stages at most `window` samples ahead.
    pub fn new(sample_size: usize, window: u32, first: u64) -> Self {
        let mut staged = Coverage::default();
        staged.prepare();
        Self { sample_size, window: window.into(), next: first, staged, stamp: 0 }
    }

    /// All before this is published or silent.
    pub fn next(&self) -> u64 {
        self.next
    }

    /// Stores a batch, and says how many bytes were not already there.
    pub fn land(
        &mut self,
        record: &Samples,
        planar: &[u8],
        store: &mut impl SampleStore,
    ) -> Result<usize, DecodeError> {
        let count = u64::from(record.count);
        if count > self.window || count * self.sample_size as u64 != planar.len() as u64 {
            return Err(DecodeError::Malformed);
        }
        let batch = record.index..record.index + count;
        self.skip_to(batch.end.saturating_sub(self.window), Absence::Lost, store);
        let (mut at, mut written) = (batch.start.max(self.next), 0);
        while at < batch.end {
            let (present, until) = self.staged.run(at..batch.end);
            if !present {
                store.stage(at..until, batch.clone(), planar);
                written += (until - at) as usize * self.sample_size;
                self.stamp = record.stamp;
                // What fills the first hole must get in even when there is no room to note it.
                if !self.staged.insert(at..until) && at == self.next {
                    store.publish(at..until, self.stamp);
                    self.next = until;
                }
            }
            at = until;
        }
        self.advance(store);
        Ok(written)
    }

    /// The samples of `range` that have not arrived, and that there is room for.
    pub fn holes(&self, range: Range<u64>) -> impl Iterator<Item = Hole> {
        let holes =
            self.staged.holes(range.start.max(self.next)..range.end.min(self.next + self.window));
        holes.map(|hole| Hole { index: hole.start, range: 0..(hole.end - hole.start) as u32 })
    }

    /// Finishes every sample before `index`, as silence if it has not arrived.
    pub fn skip_to(&mut self, index: u64, absence: Absence, store: &mut impl SampleStore) {
        while self.next < index {
            let (_, until) = self.staged.run(self.next..index);
            store.silence(self.next..until, absence);
            self.next = until;
            self.advance(store);
        }
    }

    fn advance(&mut self, store: &mut impl SampleStore) {
        let end = self.staged.prefix(self.next..u64::MAX);
        if end > self.next {
            store.publish(self.next..end, self.stamp);
            self.next = end;
            self.staged.forget_before(end);
        }
    }
}
