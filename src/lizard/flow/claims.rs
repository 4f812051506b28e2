//! The parts of unfinished grains that peers have been allowed to write themselves.
//!
//! Such a write cannot be filtered, and lands whenever it likes until it has completed or its leg
//! is revoked. Until then nothing under it is confirmed, published or given up.

use core::ops::Range;
use core::time::Duration;

use twinlane_media::Instant;

/// Names a leg whose peer writes payloads itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Writer(pub u64);

#[derive(Clone, Debug)]
pub struct Claim {
    pub writer: Writer,
    pub index: u64,
    pub bytes: Range<u32>,
    /// Whether the bytes were checked, and whether nothing else has been written among them.
    pub checked: bool,
    pub alone: bool,
    pub since: Instant,
    /// When it was first found to be of no more use.
    pub overtaken: Option<Instant>,
}

#[derive(Debug, Default)]
pub struct Claims(pub heapless::Vec<Claim, 32>);

impl Claims {
    pub fn of(&self, index: u64) -> impl Iterator<Item = &Claim> + Clone {
        self.0.iter().filter(move |claim| claim.index == index)
    }

    /// Notes that something else is written to `bytes`, and says whether any claim is there.
    pub fn disturb(&mut self, index: u64, bytes: &Range<u32>) -> bool {
        let touched = self.0.iter_mut().filter(|claim| {
            claim.index == index && claim.bytes.start < bytes.end && bytes.start < claim.bytes.end
        });
        touched.map(|claim| claim.alone = false).count() > 0
    }

    /// Whether `writer` has to leave the start of `bytes` to a claim, and up to where that answer
    /// holds. Another writer's claim counts only while it is younger than `patience`.
    pub fn run(
        &self,
        index: u64,
        bytes: Range<u32>,
        writer: Writer,
        now: Instant,
        patience: Duration,
    ) -> (bool, u32) {
        let standing =
            self.of(index).filter(|claim| claim.writer == writer || now - claim.since < patience);
        match standing
            .filter(|claim| claim.bytes.end > bytes.start)
            .min_by_key(|claim| claim.bytes.start)
        {
            Some(claim) if claim.bytes.start <= bytes.start => {
                (true, claim.bytes.end.min(bytes.end))
            }
            Some(claim) => (false, claim.bytes.start.min(bytes.end)),
            None => (false, bytes.end),
        }
    }

    pub fn take(&mut self, writer: Writer, index: u64, start: u32) -> Option<Claim> {
        let place = self.0.iter().position(|claim| {
            (claim.writer, claim.index, claim.bytes.start) == (writer, index, start)
        })?;
        Some(self.0.swap_remove(place))
    }
}
