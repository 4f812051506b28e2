//! The trait that every back end implements.

use core::error::Error;

use twinlane_memory::{Pool, PoolMonitor, View};

use crate::{Frames, Instant, Receiver, TxItem};

/// The largest items that a media takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Bytes that arrive as one frame in RX memory.
    pub frame: usize,
    /// Bytes in an item of one frame. Beyond `frame`, that takes several packets, and is lost with any.
    pub largest: usize,
    /// Frames in one item.
    pub run: usize,
    /// Bytes in a placed payload, if the media can place any. A media may lower this as it runs,
    /// but still takes what it once allowed.
    pub placement: Option<usize>,
}

impl Limits {
    /// Those of a media that sends each frame as one packet.
    pub const fn of(frame: usize, run: usize, placement: Option<usize>) -> Self {
        Self { frame, largest: frame, run, placement }
    }

    /// Whether `item` is within the limits.
    pub fn allow(&self, item: &TxItem) -> bool {
        let placeable = || self.placement.is_some_and(|most| item.payload().len() <= most);
        let most = if item.frames() == 1 { self.largest } else { self.frame };
        let fits = |frame| (1..=most).contains(&item.frame_size(frame));
        item.frames() <= self.run
            && fits(0)
            && fits(item.frames() - 1)
            && (!item.is_placed() || placeable())
    }
}

/// Addresses that a media is to receive: those that equal `id` in the bits of `mask`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Filter {
    /// A multicast group, or a CAN identifier.
    pub id: u32,
    /// All ones for a group.
    pub mask: u32,
}

/// A media cannot receive what it was asked to. [`Media::fault`] says why.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the media cannot receive those addresses")]
pub struct FilterError;

/// Whether a media can carry frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// It can. Nothing sent in one epoch arrives in another.
    Up {
        /// Changes each time that the link comes up.
        epoch: u32,
    },
    /// It cannot, but it keeps trying.
    Down,
    /// It never will again.
    Closed,
}

/// What a media has done. Each accepted item completes exactly once, as sent or as failed, and
/// is dropped then.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Items taken by [`Media::submit`].
    pub accepted: u64,
    /// Items that went out.
    pub sent: u64,
    /// Items given up: over the limits, or caught by the end of an epoch.
    pub failed: u64,
    /// The size of the items that went out.
    pub bytes_sent: u64,
    /// The size of the items that came in.
    pub bytes_received: u64,
    /// Payload bytes that the media itself copied in user space.
    pub bytes_copied: u64,
}

impl Counters {
    /// Items accepted and not yet completed.
    pub fn in_flight(&self) -> u64 {
        self.accepted - self.sent - self.failed
    }

    /// Accepts and completes injected frames.
    #[inline]
    pub fn count_injected(&mut self, frames: Frames<'_>) {
        (self.accepted, self.sent) = (self.accepted + 1, self.sent + 1);
        self.bytes_sent += frames.bytes.len() as u64;
    }

    /// Completes an item as sent.
    #[inline]
    pub fn count_sent(&mut self, item: &TxItem) {
        self.sent += 1;
        self.bytes_sent += item.size() as u64;
    }
}

/// What a media that numbers its packets knows of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Packets {
    /// Whether what it sends, or what it receives, goes to many.
    pub group: bool,
    /// Sent by this end.
    pub sent: u64,
    /// Those of them that the peer says are missing.
    pub lost_at_peer: u64,
    /// Arrived, each counted once.
    pub received: u64,
    /// Not arrived, though later ones have.
    pub lost: u64,
    /// Arrived after a later one.
    pub reordered: u64,
    /// Arrived once more, and dropped.
    pub repeated: u64,
    /// Dropped as foreign, stale or truncated.
    pub stray: u64,
    /// The least recent round trip, or zero.
    pub round_trip: core::time::Duration,
}

/// Ends a media's epoch, even from within its poll. Once it returns, no write of the peer lands.
#[cfg(feature = "std")]
pub type Revoker = std::sync::Arc<dyn Fn() + Send + Sync>;

/// One network interface, or one connection through it. No method blocks.
///
/// A media may read a live view later than it completes the item, at any time up to its arrival.
pub trait Media {
    /// The largest items that it takes.
    fn limits(&self) -> Limits;

    /// The memory that headers come from, and copies of payloads that it cannot reach.
    fn tx_memory(&self) -> &Pool;

    /// The memory that frames arrive in. Above the media, it can only be freed.
    fn rx_memory(&self) -> PoolMonitor;

    /// Whether it can send `view` with no copy. Media that reach the same memory share a *memory
    /// domain*. By default, a media reaches only its own TX memory.
    fn reaches(&self, view: &View) -> bool {
        self.tx_memory().contains(view.span())
    }

    /// Names all the rings that payloads will be views of, and the writable ones that they will be
    /// placed in, for a media that has to register them. It copies for those that it cannot, and
    /// [`fault`](Self::fault) says why.
    #[cfg(feature = "std")]
    fn set_rings(&mut self, rings: &mut dyn Iterator<Item = twinlane_memory::LiveView>) {
        let _ = rings;
    }

    /// For a media whose peer writes payloads itself: how to stop that. See [`Receiver::admit`].
    #[cfg(feature = "std")]
    fn revoker(&self) -> Option<Revoker> {
        None
    }

    /// Says how many bytes a second there are to send on average, for a media that paces.
    fn set_rate(&mut self, bytes_per_second: u64) {
        let _ = bytes_per_second;
    }

    /// Whether it can carry frames.
    fn link(&self) -> Link;

    /// Why the link last went down, does not come up, or works less well than it could.
    fn fault(&self) -> Option<&(dyn Error + 'static)> {
        None
    }

    /// Receives at least these addresses from now on. A media with one peer has no use for them.
    fn set_filters(
        &mut self,
        filters: &mut dyn Iterator<Item = Filter>,
    ) -> Result<(), FilterError> {
        let _ = filters;
        Ok(())
    }

    /// Takes as many items as it has room for, and starts to send them. It owns what it takes;
    /// the rest stays with the caller. While the link is not up it takes none.
    fn submit(&mut self, now: Instant, items: &mut dyn Iterator<Item = TxItem>);

    /// Whether [`inject`](Self::inject) is worth trying: the media has it, is up, and holds no item
    /// that frames would overtake.
    fn injects(&self) -> bool {
        false
    }

    /// Sends frames within the limits before it returns, as a write to a socket or a mailbox does,
    /// which saves a small transfer most of its cost. It takes all of them, as one item, or none.
    fn inject(&mut self, frames: Frames<'_>) -> bool {
        let _ = frames;
        false
    }

    /// Does a bounded amount of work: connects, goes on sending, and hands over what arrived.
    /// All that one call hands over is of the epoch that [`link`](Self::link) gave before it.
    fn poll(&mut self, now: Instant, receiver: &mut dyn Receiver);

    /// When [`poll`](Self::poll) next has work that no descriptor will announce.
    fn poll_at(&self) -> Instant {
        Instant::NEVER
    }

    /// Ends the epoch, for a peer that fell silent. Items in flight fail.
    fn reset(&mut self, now: Instant);

    /// What it has done.
    fn counters(&self) -> Counters;

    /// What has become of its packets, if it can lose any within an epoch and knows when it has.
    fn packets(&self) -> Option<Packets> {
        None
    }

    /// A descriptor, the same for the media's life, that is readable while
    /// [`poll`](Self::poll) has work.
    #[cfg(feature = "std")]
    fn descriptor(&self) -> Option<std::os::fd::BorrowedFd<'_>> {
        None
    }
}

/// The methods of [`Media`] that a wrapper usually leaves to the media inside it.
#[cfg(feature = "alloc")]
macro_rules! forward_properties {
    ($this:ident => $inner:expr) => {
        fn limits(&$this) -> $crate::Limits {
            $inner.limits()
        }

        fn tx_memory(&$this) -> &twinlane_memory::Pool {
            $inner.tx_memory()
        }

        fn rx_memory(&$this) -> twinlane_memory::PoolMonitor {
            $inner.rx_memory()
        }

        fn reaches(&$this, view: &twinlane_memory::View) -> bool {
            $inner.reaches(view)
        }

        fn set_filters(&mut $this, filters: &mut dyn Iterator<Item = $crate::Filter>) -> Result<(), $crate::FilterError> {
            $inner.set_filters(filters)
        }

        #[cfg(feature = "std")]
        fn set_rings(&mut $this, rings: &mut dyn Iterator<Item = twinlane_memory::LiveView>) {
            $inner.set_rings(rings)
        }

        #[cfg(feature = "std")]
        fn revoker(&$this) -> Option<$crate::Revoker> {
            $inner.revoker()
        }

        fn set_rate(&mut $this, bytes_per_second: u64) {
            $inner.set_rate(bytes_per_second)
        }

        fn packets(&$this) -> Option<$crate::Packets> {
            $inner.packets()
        }

        fn link(&$this) -> $crate::Link {
            $inner.link()
        }

        fn fault(&$this) -> Option<&(dyn core::error::Error + 'static)> {
            $inner.fault()
        }

        #[cfg(feature = "std")]
        fn descriptor(&$this) -> Option<std::os::fd::BorrowedFd<'_>> {
            $inner.descriptor()
        }
    };
}

/// All the methods of [`Media`], left to the media inside a wrapper.
#[cfg(feature = "alloc")]
macro_rules! forward_all {
    ($this:ident => $inner:expr) => {
        $crate::media::forward_properties!($this => $inner);

        fn submit(&mut $this, now: $crate::Instant, items: &mut dyn Iterator<Item = $crate::TxItem>) {
            $inner.submit(now, items);
        }

        fn injects(&$this) -> bool {
            $inner.injects()
        }

        fn inject(&mut $this, frames: $crate::Frames<'_>) -> bool {
            $inner.inject(frames)
        }

        fn poll(&mut $this, now: $crate::Instant, receiver: &mut dyn $crate::Receiver) {
            $inner.poll(now, receiver);
        }

        fn poll_at(&$this) -> $crate::Instant {
            $inner.poll_at()
        }

        fn reset(&mut $this, now: $crate::Instant) {
            $inner.reset(now);
        }

        fn counters(&$this) -> $crate::Counters {
            $inner.counters()
        }
    };
}

#[cfg(feature = "channel")]
pub(crate) use forward_all;
#[cfg(feature = "alloc")]
pub(crate) use forward_properties;

#[cfg(feature = "alloc")]
impl<M: Media + ?Sized> Media for alloc::boxed::Box<M> {
    forward_all!(self => (**self));
}
