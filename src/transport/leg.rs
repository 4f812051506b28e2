//! One media, one lizard, and the queue between them.

use twinlane_media::{Instant, Link, Media, Receiver};
use twinlane_memory::Gather;

use super::queue::Queue;
use super::{Priority, Refusal, Transfer};
use crate::lizard::{CutError, Lizard};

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
    metadata: T,
    payload: Gather,
    deadline: Instant,
    offset: usize,
}

/// One path to one peer, with room for `QUEUE` transfers.
///
/// Each step down in priority may fill a sixteenth less of the queue and of the quota, so that
/// bulk never shuts out what is more urgent.
#[derive(Debug)]
pub struct Leg<M, L: Lizard, const QUEUE: usize> {
    media: M,
    lizard: L,
    queue: Queue<Queued<L::Metadata>, QUEUE>,
    link: Link,
    quota: usize,
    pinned: usize,
    pub(super) counters: LegCounters,
}

impl<M: Media, L: Lizard, const QUEUE: usize> Leg<M, L, QUEUE> {
    /// A leg that takes no more transfers once its queue keeps `quota` bytes of pools in use.
    pub fn new(media: M, lizard: L, quota: usize) -> Self {
        let link = media.link();
        Self {
            media,
            lizard,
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

    /// Queues a transfer whose views the media can reach.
    #[inline]
    pub(super) fn push(
        &mut self,
        transfer: &Transfer<L::Metadata>,
        payload: Gather,
    ) -> Result<(), Refusal> {
        let pinned = payload.pinned();
        let queued = Queued {
            metadata: transfer.metadata.clone(),
            payload,
            deadline: transfer.deadline,
            offset: 0,
        };
        self.queue.push(transfer.priority, queued).map_err(|_| Refusal::Full)?;
        self.pinned += pinned;
        Ok(())
    }

    /// Gives the media as many items as it takes, the most urgent first.
    pub fn flush(&mut self, now: Instant) {
        self.follow_link();
        if self.queue.len() == 0 {
            return;
        }
        let (limits, memory) = (self.media.limits(), self.media.tx_memory().clone());
        let mut items = core::iter::from_fn(|| {
            loop {
                let front = self.queue.front()?;
                let cut = (now <= front.deadline).then(|| {
                    self.lizard.cut(&front.metadata, &front.payload, front.offset, &limits, &memory)
                });
                let (counter, item) = match cut {
                    Some(Ok(cut)) => match cut.next {
                        Some(offset) => {
                            front.offset = offset;
                            return Some(cut.item);
                        }
                        None => (&mut self.counters.sent, Some(cut.item)),
                    },
                    Some(Err(CutError::Memory(_))) => return None,
                    Some(Err(CutError::TooLarge)) => (&mut self.counters.failed, None),
                    None => (&mut self.counters.expired, None),
                };
                *counter += 1;
                self.pinned -= front.payload.pinned();
                self.queue.remove_front();
                if item.is_some() {
                    return item;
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
        self.counters.expired += self.remove(|queued| now > queued.deadline);
    }

    /// Drops what is left of transfers that are no longer needed.
    pub fn withdraw(&mut self, mut unneeded: impl FnMut(&L::Metadata) -> bool) {
        self.remove(|queued| unneeded(&queued.metadata));
    }

    /// Notices a change of the link that no call of this leg caused.
    #[inline]
    pub fn follow_link(&mut self) {
        if core::mem::replace(&mut self.link, self.media.link()) != self.link {
            self.counters.failed += self.remove(|_| true);
        }
    }

    fn remove(&mut self, mut unwanted: impl FnMut(&Queued<L::Metadata>) -> bool) -> u64 {
        let before = self.queue.len();
        self.queue.retain(|queued| {
            let unwanted = unwanted(queued);
            self.pinned -= if unwanted { queued.payload.pinned() } else { 0 };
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
