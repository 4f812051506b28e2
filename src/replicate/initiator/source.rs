//! One flow at the initiator: what has been offered of it, and how far each target has got.

use std::ops::Range;

use twinlane_media::Instant;
use twinlane_memory::{Gather, Shared};

use super::repair::Mark;
use crate::lizard::flow::{Describe, INDEX_LIMIT, Next, Offers, Position, Repairs};
use crate::replicate::{Error, Tally};
use crate::ring::{AccessError, Essence, FlowKind, FlowReader, Grain, Signal, tai_now};
use crate::transport::Priority;

/// The most domains that a flow's route names; older ones are dropped.
const MAX_HOPS: usize = 16;

pub struct Source {
    pub reader: FlowReader,
    pub channel: u32,
    pub offers: Offers,
    pub describe: (Describe, Gather),
    /// One for each target.
    pub routes: Vec<Route>,
    /// What each leg sends next, unless its target is further.
    pub cursors: Vec<Position>,
    pub marks: Vec<Mark>,
    /// Whether the channel is among the hungry ones.
    pub hungry: bool,
    /// Whether a leg has refused one of its transfers.
    pub blocked: bool,
    pub bytes_copied: u64,
    /// The commit counter, and when it was last found to have changed.
    activity: (u32, Option<Instant>),
    signal: Signal,
    /// The commit counter at the last look.
    commits: u32,
    /// Where following begins, until there is something to offer from there.
    origin: Option<u64>,
    /// The samples in a commit, lately. The ring does not say where one began after a pause.
    batch: u64,
}

/// One flow to one target.
#[derive(Debug, Default)]
pub struct Route {
    pub stage: Stage,
    /// How far the target had published when it last said so, even if it has restarted since.
    pub published: Option<Position>,
    pub window: u32,
    /// When `published` last moved, or nothing was owed.
    pub moved_at: Instant,
    /// How many verdicts in a row have come too late.
    pub overwritten: u8,
    pub refusal: Option<String>,
    pub tally: Tally,
    pub latency: u32,
    pub delivered_at: Option<Instant>,
    /// Made when something is first asked for.
    pub repairs: Option<Box<Repairs>>,
    /// For a group: when the flow is next described, and the furthest index that a member has reported.
    pub describe_at: Instant,
    pub reported: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum Stage {
    /// The target has not accepted the flow. It is offered again at this time.
    Describing(Instant),
    /// It has, but has not been told where to begin.
    Accepted,
    /// It has been told to begin at this index.
    Flowing(u64),
}

impl Default for Stage {
    fn default() -> Self {
        Self::Describing(Instant(0))
    }
}

impl Source {
    pub fn new(reader: FlowReader, channel: u32, peers: usize, paths: usize) -> Self {
        let route = &reader.route()[reader.route().len().saturating_sub(MAX_HOPS)..];
        let payload: Vec<u8> = route
            .iter()
            .flat_map(|hop| hop.to_le_bytes())
            .chain(reader.definition().text().bytes())
            .collect();
        let (info, signal) = (reader.info(), reader.signal());
        let describe = Describe {
            channel,
            commit_hint: info.commit_hint,
            sync_hint: info.sync_hint,
            live: false,
            hops: route.len() as u8,
        };
        Self {
            describe: (describe, Shared::from_owner(payload).into()),
            commits: signal.commits(),
            activity: (signal.commits(), None),
            origin: None,
            batch: info.sync_hint.max(info.commit_hint).into(),
            signal,
            reader,
            channel,
            offers: Offers::default(),
            routes: std::iter::repeat_with(Route::default).take(peers).collect(),
            marks: vec![Mark::default(); paths],
            cursors: vec![Position::default(); paths],
            hungry: false,
            blocked: false,
            bytes_copied: 0,
        }
    }

    /// Whether the writer has been seen to commit within the last `time`.
    pub fn is_live(&mut self, now: Instant, time: std::time::Duration) -> bool {
        if self.activity.0 != self.signal.commits() {
            self.activity = (self.signal.commits(), Some(now));
        }
        self.activity.1.is_some_and(|at| now - at <= time)
    }

    pub fn priority(&self) -> Priority {
        match self.reader.info().kind {
            FlowKind::Audio => Priority::Fast,
            FlowKind::Data => Priority::Nominal,
            FlowKind::Video => Priority::Low,
        }
    }

    pub fn owes(&self, peer: usize) -> bool {
        self.routes[peer].published < self.offers.end()
    }

    pub fn offer_slices(&mut self, index: u64, slices: Range<u16>) -> Result<(), Error> {
        let grain = self.reader.wait_grain(index, slices.end, std::time::Duration::ZERO)?;
        if slices.is_empty() && !grain.is_invalid() {
            return Err(AccessError::OutOfRange.into());
        }
        if slices.start > 0 && self.offers.end() < Some(Position { index, slice: slices.start }) {
            return Err(Error::OutOfOrder);
        }
        self.offer(Position::at(index)..end_of(&grain, slices.end), index)
    }

    pub fn offer_samples(&mut self, end: u64, count: usize) -> Result<(), Error> {
        self.reader.samples(end, count)?;
        let start = end - count as u64;
        if count == 0 { Ok(()) } else { self.offer(Position::at(start)..Position::at(end), start) }
    }

    /// Whether the writer has gone back before what was offered, be it only within a grain.
    pub fn has_rewound(&self) -> bool {
        let (Some(head), Some(offered)) = (self.reader.head(), self.offers.end()) else {
            return false;
        };
        match self.reader.peek_grain(head) {
            Ok(grain) => end_of(&grain, u16::MAX) < offered,
            Err(AccessError::WrongKind) => head < offered.index,
            Err(_) => false,
        }
    }

    pub fn offer_committed(&mut self) {
        let (counter, info) = (self.signal.commits(), *self.reader.info());
        let Some(head) = self.reader.head().filter(|head| *head < INDEX_LIMIT - 1) else { return };
        let (oldest, capacity) = (self.reader.oldest().unwrap_or(head), u64::from(info.capacity()));
        let commits =
            u64::from(counter.wrapping_sub(std::mem::replace(&mut self.commits, counter)));
        let (end, present, written) = match info.essence {
            Essence::Grains(_) => {
                let end = self
                    .reader
                    .peek_grain(head)
                    .map_or(Position::at(head), |grain| end_of(&grain, u16::MAX));
                // Counting the commit that may be in progress.
                (end, head, commits + 1)
            }
            Essence::Samples(_) => {
                if let Some(offered) =
                    self.offers.end().filter(|offered| (oldest..head).contains(&offered.index))
                {
                    self.batch = (head - offered.index) / commits.max(1);
                }
                (
                    Position::at(head),
                    head.saturating_sub(self.batch).max(oldest),
                    commits.max(1) * self.batch,
                )
            }
        };
        let start = match self.offers.end() {
            None => {
                let remembered = self.origin.filter(|origin| (oldest..=head).contains(origin));
                self.origin = remembered.or_else(|| self.reader.start());
                Position::at(self.origin.unwrap_or(head))
            }
            // Too few commits to have lapped us: the writer has paused, and nothing is lost.
            Some(offered) if offered.index < oldest && written < capacity => {
                Position::at(end.index.saturating_sub(written))
            }
            Some(offered) => offered,
        };
        if start < end {
            self.offers.add(start..end, present.max(start.index), tai_now());
            self.reader.touch();
        }
    }

    fn offer(&mut self, range: Range<Position>, present: u64) -> Result<(), Error> {
        if range.end.index >= INDEX_LIMIT {
            return Err(AccessError::OutOfRange.into());
        }
        // Offering something again is harmless, but what was left out cannot be made up for.
        if Some(range.start) < self.offers.end()
            && !matches!(self.offers.after(range.start), Next::Offered(_))
        {
            return Err(Error::OutOfOrder);
        }
        self.offers.add(range, present, tai_now());
        Ok(())
    }
}

/// The position after at most `slices` of what has been committed of a grain.
fn end_of(grain: &Grain<'_>, slices: u16) -> Position {
    if grain.is_invalid() || grain.is_whole() && slices >= grain.valid_slices() {
        Position::at(grain.index().saturating_add(1))
    } else {
        Position { index: grain.index(), slice: slices.min(grain.valid_slices()) }
    }
}
