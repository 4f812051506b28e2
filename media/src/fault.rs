//! Loss, delay, reordering and cuts in front of any media.

use std::collections::VecDeque;
use std::iter;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use twinlane_memory::Shared;

use crate::media::forward_properties;
use crate::{Counters, Instant, Link, Media, Receiver, TxItem};

/// The most items that are held back at once.
const MOST_HELD: usize = 4096;

/// Picks items to lose.
pub type Filter = Box<dyn FnMut(&TxItem) -> bool + Send>;

/// What goes wrong. All but `cut` affects only what is sent. The default is nothing.
#[derive(Default)]
pub struct Faults {
    /// The chance that an item is lost, from 0 to 1.
    pub loss: f64,
    /// Loses the items for which it returns true.
    pub lose_if: Option<Filter>,
    /// How long each item is held back. Its payload is read only afterwards.
    pub delay: Duration,
    /// The most that is added to an item's delay at random, which reorders items.
    pub jitter: Duration,
    /// Loses everything in both directions, silently.
    pub cut: bool,
    /// Takes no items, as if the way out were full.
    pub blocked: bool,
    /// How many outgoing items have been lost.
    pub lost: u64,
}

/// Changes the faults of [`Faulty`] media while they run, from any thread.
#[derive(Clone, Default)]
pub struct Control(Arc<Mutex<Faults>>);

impl Control {
    /// The faults, to read or change.
    pub fn faults(&self) -> MutexGuard<'_, Faults> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A media with faults. An item that it loses completes as sent, as on a real wire.
pub struct Faulty<M> {
    inner: M,
    control: Control,
    random: fastrand::Rng,
    /// In order of the time that each is due.
    held: VecDeque<(Instant, TxItem)>,
    /// The state of the link when the held items were taken.
    link: Link,
    /// Whether the inner media had no room for an item that is due.
    waiting_for_room: bool,
    /// The items that never reached the inner media, and the bytes that got past a cut.
    own: Counters,
}

impl<M: Media> Faulty<M> {
    /// Wraps `inner`. The same seed and traffic give the same faults.
    pub fn new(inner: M, control: Control, seed: u64) -> Self {
        let (random, link) = (fastrand::Rng::with_seed(seed), inner.link());
        let held = VecDeque::new();
        Self {
            inner,
            control,
            random,
            held,
            link,
            waiting_for_room: false,
            own: Counters::default(),
        }
    }

    fn release(&mut self, now: Instant) {
        if std::mem::replace(&mut self.link, self.inner.link()) != self.link {
            self.own.failed += self.held.drain(..).count() as u64;
        }
        let due = |(at, _): &mut (Instant, TxItem)| *at <= now;
        self.inner
            .submit(now, &mut iter::from_fn(|| self.held.pop_front_if(due).map(|(_, item)| item)));
        self.waiting_for_room = self.held.front_mut().is_some_and(due);
    }
}

impl<M: Media> Media for Faulty<M> {
    forward_properties!(self => self.inner);

    fn submit(&mut self, now: Instant, items: &mut dyn Iterator<Item = TxItem>) {
        self.release(now);
        while matches!(self.link, Link::Up { .. })
            && !self.waiting_for_room
            && self.held.len() < MOST_HELD
        {
            let mut faults = self.control.faults();
            let Some(item) = (!faults.blocked).then(|| items.next()).flatten() else { break };
            let picked = faults.lose_if.as_mut().is_some_and(|filter| filter(&item));
            if faults.cut || picked || self.random.f64() < faults.loss {
                faults.lost += 1;
                self.own.count_sent(&item);
                continue;
            }
            let due = now + faults.delay + faults.jitter.mul_f64(self.random.f64());
            drop(faults);
            self.held.insert(self.held.partition_point(|(at, _)| *at <= due), (due, item));
            self.release(now);
        }
    }

    fn poll(&mut self, now: Instant, receiver: &mut dyn Receiver) {
        let cut = self.control.faults().cut;
        let (mut discard, before) = (drop::<Shared>, self.inner.counters().bytes_received);
        self.inner.poll(now, if cut { &mut discard } else { receiver });
        if !cut {
            self.own.bytes_received += self.inner.counters().bytes_received.saturating_sub(before);
        }
        self.release(now);
    }

    fn poll_at(&self) -> Instant {
        let due = self.held.front().filter(|_| !self.waiting_for_room);
        self.inner.poll_at().min(due.map_or(Instant::NEVER, |(at, _)| *at))
    }

    fn reset(&mut self, now: Instant) {
        self.inner.reset(now);
        self.release(now);
    }

    fn counters(&self) -> Counters {
        let (mut all, own) = (self.inner.counters(), self.own);
        all.accepted += own.sent + own.failed + self.held.len() as u64;
        all.sent += own.sent;
        all.failed += own.failed;
        all.bytes_sent += own.bytes_sent;
        Counters { bytes_received: own.bytes_received, ..all }
    }
}
