//! One media, one lizard, and the queue between them.

use twinlane_media::{Frames, Instant, Link, Media, Receiver, Run};
use twinlane_memory::{Buffer, Gather, Pool};

use super::items::{Items, Queued, Views};
use super::queue::Queue;
use super::{Priority, Refusal, Transfer};
use crate::lizard::Lizard;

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
    /// Deep copies made for it.
    pub copies: u64,
    /// The size of those copies.
    pub bytes_copied: u64,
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

    /// Whether frames could be injected, and would overtake nothing.
    #[inline(always)]
    pub(super) fn is_idle(&self) -> bool {
        self.queue.len() == 0 && self.media.injects()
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
        payload: &Gather,
    ) -> Result<(), Refusal> {
        let framing = self.memory.buffer(self.lizard.framing_size(
            &transfer.metadata,
            payload.len(),
            0,
            &self.media.limits(),
        ))?;
        let queued = self.enqueue(transfer, framing, payload.pinned())?;
        let (metadata, empty) = (transfer.metadata.clone(), Gather::new());
        let views = queued.views.insert(Views { metadata, payload: empty, offset: 0 });
        // Cloned in place, as a list is large to move.
        payload.views().iter().for_each(|view| _ = views.payload.push(view.clone()));
        Ok(())
    }

    /// Queues frames that were packed in this leg's TX memory.
    #[inline(always)]
    pub(super) fn push_packed(
        &mut self,
        transfer: &Transfer<L::Metadata>,
        block: Buffer,
        run: Run,
        destination: u32,
    ) -> Result<(), Refusal> {
        let queued = self.enqueue(transfer, block, 0)?;
        (queued.run, queued.route.destination) = (run, destination);
        Ok(())
    }

    /// Says whether the media has sent the frames.
    #[inline(always)]
    pub(super) fn inject(&mut self, frames: Frames<'_>) -> bool {
        let sent = self.is_idle() && self.media.inject(frames);
        self.counters.sent += u64::from(sent);
        sent
    }

    #[inline(always)]
    pub(super) fn count_copy(&mut self, len: usize) {
        self.counters.copies += 1;
        self.counters.bytes_copied += len as u64;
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
    #[inline(always)]
    pub fn flush(&mut self, now: Instant) {
        if self.queue.len() > 0 {
            self.submit(now);
        }
    }

    #[inline(never)]
    fn submit(&mut self, now: Instant) {
        self.follow_link();
        let Self { media, lizard, memory, queue, pinned, counters, .. } = self;
        let limits = media.limits();
        media.submit(now, &mut Items { now, limits, lizard, memory, queue, pinned, counters });
        self.follow_link();
    }

    /// Polls the media.
    #[inline(always)]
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

    /// Drops what is left of transfers that are no longer needed, but for packed ones.
    pub fn withdraw(&mut self, mut unneeded: impl FnMut(&L::Metadata) -> bool) {
        self.remove(|queued| queued.views.as_ref().is_some_and(|views| unneeded(&views.metadata)));
    }

    /// Notices a change of the link that no call of this leg caused.
    #[inline(always)]
    pub fn follow_link(&mut self) {
        if self.link != self.media.link() {
            self.start_epoch();
        }
    }

    #[cold]
    fn start_epoch(&mut self) {
        self.link = self.media.link();
        self.counters.failed += self.remove(|_| true);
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
