//! One media, one lizard, and the queue between them.

use twinlane_media::{Instant, Link, Media, Receiver, Route, Run, TxItem};
use twinlane_memory::{Buffer, Gather, Pool};

use super::queue::{Queue, Slot};
use super::{Borrowed, Priority, Refusal, Transfer};
use crate::lizard::{Cut, Lizard, Whole};

/// What became of the transfers given to a leg.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LegCounters {
    /// Handed to the media in full.
    pub sent: u64,
    /// Not taken.
    pub refused: u64,
    /// Dropped at their deadline.
    pub expired: u64,
    /// Dropped with the link's epoch, or because the lizard could not cut them.
    pub failed: u64,
    /// Deep copies made into this media's TX memory.
    pub copies: u64,
    /// The size of those copies.
    pub bytes_copied: u64,
}

#[derive(Debug)]
struct Queued<T> {
    /// For the next item.
    framing: Option<Buffer>,
    /// Without these, the transfer is cut already, and all in the framing.
    views: Option<Views<T>>,
    run: Run,
    route: Route,
    pinned: usize,
}

/// A transfer that is cut up to `offset`.
#[derive(Debug)]
struct Views<T> {
    metadata: T,
    payload: Gather,
    offset: usize,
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

/// One path to one peer, with room for `QUEUE` transfers.
///
/// Each step down in priority may fill a sixteenth less of the queue and of the quota, so that
/// bulk never shuts out what is more urgent.
#[derive(Debug)]
pub struct Leg<M, L: Lizard, const QUEUE: usize> {
    media: M,
    lizard: L,
    /// The media's TX memory, which is needed while the media is busy taking items.
    memory: Pool,
    queue: Queue<Queued<L::Metadata>, QUEUE>,
    link: Link,
    quota: usize,
    pinned: usize,
    pub(super) counters: LegCounters,
}

impl<M: Media, L: Lizard, const QUEUE: usize> Leg<M, L, QUEUE> {
    /// A leg that takes no more transfers once its queue keeps `quota` bytes of pools in use.
    pub fn new(media: M, lizard: L, quota: usize) -> Self {
        let (link, memory) = (media.link(), media.tx_memory().clone());
        Self {
            media,
            lizard,
            memory,
            queue: Queue::new(),
            link,
            quota,
            pinned: 0,
            counters: LegCounters::default(),
        }
    }

    /// The media.
    pub fn media(&self) -> &M {
        &self.media
    }

    /// The media, to change its settings.
    pub fn media_mut(&mut self) -> &mut M {
        &mut self.media
    }

    /// The media, with whatever is queued dropped.
    pub fn into_media(self) -> M {
        self.media
    }

    /// The lizard.
    pub fn lizard(&self) -> &L {
        &self.lizard
    }

    /// The state of the link, as of the last call that could change it.
    pub fn link(&self) -> Link {
        self.link
    }

    /// What became of its transfers.
    pub fn counters(&self) -> LegCounters {
        self.counters
    }

    /// Transfers that wait, whole or in part.
    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// Whether it would take a transfer now.
    #[inline]
    pub fn admits(&self, priority: Priority) -> Result<(), Refusal> {
        let share = |whole: usize| whole - whole / 16 * priority as usize;
        match self.link {
            Link::Up { .. }
                if self.queue.len() < share(QUEUE) && self.pinned <= share(self.quota) =>
            {
                Ok(())
            }
            Link::Up { .. } => Err(Refusal::Full),
            Link::Down | Link::Closed => Err(Refusal::Down),
        }
    }

    /// Queues a transfer whose views the media can reach. It takes its first item's framing now,
    /// so that a transfer is never queued that the TX memory could not start.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        transfer: &Transfer<L::Metadata>,
        payload: Gather,
    ) -> Result<(), Refusal> {
        let framing = self.memory.buffer(self.lizard.framing_size(
            &transfer.metadata,
            payload.len(),
            0,
            &self.media.limits(),
        ))?;
        let queued = self.enqueue(transfer, framing, payload.pinned())?;
        queued.views = Some(Views { metadata: transfer.metadata.clone(), payload, offset: 0 });
        Ok(())
    }

    /// Queues a transfer as one block, if the lizard can cut it so.
    #[inline(always)]
    pub(super) fn push_whole(
        &mut self,
        transfer: &Transfer<L::Metadata>,
        source: &dyn Borrowed,
        len: usize,
    ) -> Option<Result<(), Refusal>> {
        let Whole { mut block, run, destination } =
            self.lizard.cut_whole(&transfer.metadata, len, &self.media.limits(), &self.memory)?;
        self.counters.copies += 1;
        self.counters.bytes_copied += len as u64;
        if !source.copy_to(&mut block[run.tail_start()..][..len]) {
            return Some(Err(Refusal::Changed));
        }
        Some(
            self.enqueue(transfer, block, 0)
                .map(|queued| (queued.run, queued.route.destination) = (run, destination)),
        )
    }

    #[inline(always)]
    fn enqueue(
        &mut self,
        transfer: &Transfer<L::Metadata>,
        framing: Buffer,
        pinned: usize,
    ) -> Result<&mut Queued<L::Metadata>, Refusal> {
        let queued = self.queue.push(transfer.priority).ok_or(Refusal::Full)?;
        (queued.route.priority, queued.route.deadline) =
            (transfer.priority as u8, transfer.deadline);
        (queued.pinned, queued.framing) = (pinned + framing.len(), Some(framing));
        self.pinned += queued.pinned;
        Ok(queued)
    }

    /// Gives the media as many items as it takes, the most urgent first.
    #[inline]
    pub fn flush(&mut self, now: Instant) {
        self.follow_link();
        if self.queue.len() == 0 {
            return;
        }
        let limits = self.media.limits();
        let mut items = core::iter::from_fn(|| {
            loop {
                let front = self.queue.front()?;
                let (pinned, mut route) = (front.pinned, front.route);
                let mut finish = |queue: &mut Queue<Queued<L::Metadata>, QUEUE>,
                                  counter: &mut u64| {
                    (*counter, self.pinned) = (*counter + 1, self.pinned - pinned);
                    queue.remove_front();
                };
                match &mut front.views {
                    _ if now > route.deadline => {
                        finish(&mut self.queue, &mut self.counters.expired)
                    }
                    None => {
                        let (block, run) = (front.framing.take()?, front.run);
                        finish(&mut self.queue, &mut self.counters.sent);
                        return Some(TxItem::run(block, run, Gather::new(), route));
                    }
                    Some(Views { metadata, payload, offset }) => {
                        let size =
                            self.lizard.framing_size(metadata, payload.len(), *offset, &limits);
                        let reserved = front.framing.take().filter(|framing| framing.len() == size);
                        // With no memory, the rest waits for an item to complete.
                        let framing = reserved.or_else(|| self.memory.buffer(size).ok())?;
                        let Some(Cut { mut item, next }) =
                            self.lizard.cut(metadata, payload, *offset, &limits, framing)
                        else {
                            finish(&mut self.queue, &mut self.counters.failed);
                            continue;
                        };
                        match next {
                            Some(next) => *offset = next,
                            None => finish(&mut self.queue, &mut self.counters.sent),
                        }
                        route.destination = item.route.destination;
                        item.route = route;
                        return Some(item);
                    }
                }
            }
        });
        self.media.submit(now, &mut items);
        self.follow_link();
    }

    /// Polls the media.
    pub fn poll(&mut self, now: Instant, receiver: &mut dyn Receiver) {
        self.media.poll(now, receiver);
        self.follow_link();
    }

    /// Ends the link's epoch, and drops what was queued for it.
    pub fn reset(&mut self, now: Instant) {
        self.media.reset(now);
        self.follow_link();
    }

    /// Drops the transfers that are past their deadline, even while the media takes nothing.
    pub fn expire(&mut self, now: Instant) {
        self.counters.expired += self.remove(|queued| now > queued.route.deadline);
    }

    /// Drops what is left of transfers that are no longer needed, but for those cut whole.
    pub fn withdraw(&mut self, mut unneeded: impl FnMut(&L::Metadata) -> bool) {
        self.remove(|queued| queued.views.as_ref().is_some_and(|views| unneeded(&views.metadata)));
    }

    /// Notices a change of the link that no call of this leg caused.
    #[inline(always)]
    pub fn follow_link(&mut self) {
        if core::mem::replace(&mut self.link, self.media.link()) != self.link {
            self.counters.failed += self.remove(|_| true);
        }
    }

    fn remove(&mut self, mut unwanted: impl FnMut(&Queued<L::Metadata>) -> bool) -> u64 {
        let before = self.queue.len();
        self.queue.retain(|queued| {
            let unwanted = unwanted(queued);
            self.pinned -= if unwanted { queued.pinned } else { 0 };
            !unwanted
        });
        (before - self.queue.len()) as u64
    }
}

impl<M, L: Lizard, const QUEUE: usize> AsMut<Self> for Leg<M, L, QUEUE> {
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}
