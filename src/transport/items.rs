//! What waits in a leg's queue, and cutting that as the media asks for items.

use twinlane_media::{Instant, Limits, Route, Run, TxItem};
use twinlane_memory::{Buffer, Gather, Pool};

use super::LegCounters;
use super::queue::{Queue, Slot};
use crate::lizard::{Cut, Lizard};

#[derive(Debug)]
pub struct Queued<T> {
    /// For the next item.
    pub framing: Option<Buffer>,
    /// Without these, the transfer is packed, and all in the framing.
    pub views: Option<Views<T>>,
    pub run: Run,
    pub route: Route,
    pub pinned: usize,
}

/// A transfer that is cut up to `offset`.
#[derive(Debug)]
pub struct Views<T> {
    pub metadata: T,
    pub payload: Gather,
    pub offset: usize,
}

impl<T> Default for Queued<T> {
    fn default() -> Self {
        Self {
            framing: None,
            views: None,
            run: Run { frames: 1, header: 0, trailer: 0, stride: 0 },
            route: Route::to(0),
            pinned: 0,
        }
    }
}

impl<T> Slot for Queued<T> {
    #[inline(always)]
    fn clear(&mut self) {
        self.framing = None;
        if self.views.is_some() {
            self.views = None;
        }
    }
}

/// The items of a queue, the most urgent first.
pub struct Items<'a, L: Lizard, const QUEUE: usize> {
    pub now: Instant,
    pub limits: Limits,
    pub lizard: &'a L,
    pub memory: &'a Pool,
    pub queue: &'a mut Queue<Queued<L::Metadata>, QUEUE>,
    pub pinned: &'a mut usize,
    pub counters: &'a mut LegCounters,
}

impl<L: Lizard, const QUEUE: usize> Items<'_, L, QUEUE> {
    #[inline(always)]
    fn finish_front(&mut self, outcome: impl FnOnce(&mut LegCounters) -> &mut u64) {
        *self.pinned -= self.queue.front().map_or(0, |front| front.pinned);
        *outcome(self.counters) += 1;
        self.queue.remove_front();
    }

    /// The next item of the first transfer that is in time and can be cut.
    #[inline(never)]
    fn cut_next(&mut self) -> Option<TxItem> {
        loop {
            let front = self.queue.front()?;
            if self.now > front.route.deadline {
                self.finish_front(|counters| &mut counters.expired);
                continue;
            }
            let Some(Views { metadata, payload, offset }) = &mut front.views else {
                return self.next();
            };
            let size = self.lizard.framing_size(metadata, payload.len(), *offset, &self.limits);
            let reserved = front.framing.take().filter(|framing| framing.len() == size);
            // With no memory, the rest waits for an item to complete.
            let framing = reserved.or_else(|| self.memory.buffer(size).ok())?;
            let Some(Cut { mut item, next }) =
                self.lizard.cut(metadata, payload, *offset, &self.limits, framing)
            else {
                self.finish_front(|counters| &mut counters.failed);
                continue;
            };
            item.route = Route { destination: item.route.destination, ..front.route };
            match next {
                Some(next) => *offset = next,
                None => self.finish_front(|counters| &mut counters.sent),
            }
            return Some(item);
        }
    }
}

impl<L: Lizard, const QUEUE: usize> Iterator for Items<'_, L, QUEUE> {
    type Item = TxItem;

    #[inline]
    fn next(&mut self) -> Option<TxItem> {
        let front = self.queue.front()?;
        if front.views.is_some() || self.now > front.route.deadline {
            return self.cut_next();
        }
        let (block, run, route) = (front.framing.take()?, front.run, front.route);
        self.finish_front(|counters| &mut counters.sent);
        Some(TxItem::run(block, run, Gather::new(), route))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (0, (self.queue.len() == 0).then_some(0))
    }
}
