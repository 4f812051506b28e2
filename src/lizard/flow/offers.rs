//! What an initiator has been asked to send of one flow.
//!
//! The ring itself is the backlog: each leg has a cursor into these offers, and a leg that was
//! down or full simply goes on from the target's position.

use core::ops::Range;

use heapless::Deque;

/// A place in a flow: before a slice of a grain, or before a sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// The grain or sample.
    pub index: u64,
    /// The slice; always zero for audio.
    pub slice: u16,
}

impl Position {
    /// The start of a grain, or a sample.
    pub const fn at(index: u64) -> Self {
        Self { index, slice: 0 }
    }
}

/// What follows a position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Nothing yet.
    Nothing,
    /// All up to this position was offered.
    Offered(Position),
    /// Nothing was offered up to this index.
    Gap(u64),
    /// The position is too old to say.
    Forgotten,
}

/// The recent offers, in order.
#[derive(Clone, Debug, Default)]
pub struct Offers {
    runs: Deque<Range<Position>, 32>,
    /// Where the offers that no longer fit ended.
    forgotten: Position,
    /// The end and the time of each recent offer.
    stamps: Deque<(Position, u64), 64>,
    present: u64,
}

impl Offers {
    /// The start of the oldest offer that is remembered.
    pub fn start(&self) -> Option<Position> {
        self.runs.front().map(|run| run.start)
    }

    /// The end of the latest offer.
    pub fn end(&self) -> Option<Position> {
        self.runs.back().map(|run| run.end)
    }

    /// Where to go on after falling behind by more than the ring.
    pub fn present(&self) -> u64 {
        self.present
    }

    /// Offers `range` at the time `stamp`, less what was offered before. `present` is the start
    /// of its last grain or batch.
    pub fn add(&mut self, range: Range<Position>, present: u64, stamp: u64) {
        if self.end().is_some_and(|end| range.end <= end) {
            return;
        }
        match self.runs.back_mut() {
            Some(last) if range.start <= last.end => last.end = range.end,
            last => {
                // A grain that is left unfinished becomes part of the gap.
                last.into_iter().for_each(|last| last.end.slice = 0);
                if self.runs.is_full() {
                    self.forgotten = self.runs.pop_front().unwrap_or_default().end;
                }
                let _ = self.runs.push_back(range.clone());
            }
        }
        if self.stamps.is_full() {
            self.stamps.pop_front();
        }
        let _ = self.stamps.push_back((range.end, stamp));
        self.present = present;
    }

    /// What follows `position`.
    pub fn after(&self, position: Position) -> Next {
        match self.runs.iter().find(|run| run.end > position) {
            None => Next::Nothing,
            Some(_) if position < self.forgotten => Next::Forgotten,
            Some(run) if position < run.start => Next::Gap(run.start.index),
            Some(run) => Next::Offered(run.end),
        }
    }

    /// When all up to `end` had been offered, as far as that is remembered.
    pub fn stamp(&self, end: Position) -> u64 {
        self.stamps
            .iter()
            .rev()
            .take_while(|(offered, _)| *offered >= end)
            .last()
            .map_or(0, |(_, stamp)| *stamp)
    }
}
