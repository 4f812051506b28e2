//! A cable between two media, in virtual time.
//!
//! Like `sendfile`, it reads a payload only as it arrives, and a placed one bit by bit.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use twinlane_memory::{Gather, Pool, PoolLayout, PoolMonitor, Region, SizeClass, SpanMut, View};

use crate::{Body, Counters, Instant, Limits, Link, Media, Receiver, TxItem};

/// How a [`Cable`] behaves, in each direction.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The largest items. Each is one frame, whatever `run` says.
    pub limits: Limits,
    /// The time from leaving to arriving.
    pub latency: Duration,
    /// The rate at which bytes leave.
    pub bits_per_second: u64,
    /// With this many bytes on the way, it takes no more.
    pub in_flight: usize,
    /// Whether each end reaches only its own TX memory, as a NIC with registered memory does.
    pub own_memory_only: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            limits: Limits::of(65_000, 1, Some(256 << 10)),
            latency: Duration::from_micros(20),
            bits_per_second: 25_000_000_000,
            in_flight: 1 << 20,
            own_memory_only: false,
        }
    }
}

/// The link is up while both of its ends exist. Clones are handles to the same cable.
#[derive(Clone, Debug)]
pub struct Cable {
    config: Config,
    state: Arc<Mutex<State>>,
}

#[derive(Debug, Default)]
struct State {
    epoch: u32,
    paused: bool,
    sides: [Side; 2],
}

/// One end, and what it has sent.
#[derive(Debug, Default)]
struct Side {
    plugged: bool,
    counters: Counters,
    flying: VecDeque<Flying>,
    bytes_flying: usize,
    idle_at: Instant,
}

#[derive(Debug)]
struct Flying {
    item: TxItem,
    first_byte_at: Instant,
    last_byte_at: Instant,
    taken: usize,
}

impl Cable {
    /// A cable with no end plugged in.
    pub fn new(config: Config) -> Self {
        Self { config, state: Arc::default() }
    }

    /// A media at an end that has none. Dropping it frees the end.
    ///
    /// # Panics
    /// If both ends have one, or the configured frame size is zero.
    pub fn end(&self) -> Sim {
        let frame = self.config.limits.frame;
        let frames = SizeClass { size: frame, count: ((4 << 20) / frame).clamp(16, 4096) };
        let classes = [
            SizeClass { size: frame.min(64), count: 4096 },
            frames,
            SizeClass { size: frame.max(256 << 10), count: 32 },
        ];
        let layout = PoolLayout::new(&classes);
        let pool = || {
            Pool::new(layout, Region::heap(layout.region_bytes())).expect("the frame size is zero")
        };
        let mut state = self.lock();
        let side = state.sides.iter().position(|side| !side.plugged).expect("both ends are in use");
        state.sides[side] = Side { plugged: true, ..Side::default() };
        Sim { cable: self.clone(), side, tx: pool(), rx: pool() }
    }

    /// While paused, nothing arrives, not even the rest of an item, and nothing is lost.
    pub fn pause(&self, paused: bool) {
        self.lock().paused = paused;
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn end_epoch(&mut self) {
        self.epoch = self.epoch.wrapping_add(1);
        for side in &mut self.sides {
            side.counters.failed += side.flying.drain(..).count() as u64;
            (side.bytes_flying, side.idle_at) = (0, Instant(0));
        }
    }

    fn link(&self) -> Link {
        if self.sides.iter().all(|side| side.plugged) {
            Link::Up { epoch: self.epoch }
        } else {
            Link::Down
        }
    }
}

/// One end of a [`Cable`].
#[derive(Debug)]
pub struct Sim {
    cable: Cable,
    side: usize,
    tx: Pool,
    rx: Pool,
}

impl Media for Sim {
    fn limits(&self) -> Limits {
        Limits::of(self.cable.config.limits.frame, 1, self.cable.config.limits.placement)
    }

    fn tx_memory(&self) -> &Pool {
        &self.tx
    }

    fn rx_memory(&self) -> PoolMonitor {
        self.rx.monitor()
    }

    fn reaches(&self, view: &View) -> bool {
        !self.cable.config.own_memory_only || self.tx.contains(view.span())
    }

    fn link(&self) -> Link {
        self.cable.lock().link()
    }

    fn submit(&mut self, now: Instant, items: &mut dyn Iterator<Item = TxItem>) {
        let config = &self.cable.config;
        let has_room = |state: &State| {
            state.link() != Link::Down && state.sides[self.side].bytes_flying < config.in_flight
        };
        while has_room(&self.cable.lock()) {
            let Some(item) = items.next() else { break };
            let side = &mut self.cable.lock().sides[self.side];
            side.counters.accepted += 1;
            if !self.limits().allow(&item)
                || !item.payload().views().iter().all(|view| self.reaches(view))
            {
                side.counters.failed += 1;
                continue;
            }
            let leaves = now.max(side.idle_at);
            side.idle_at = leaves
                + Duration::from_nanos(item.size() as u64 * 8_000_000_000 / config.bits_per_second);
            side.bytes_flying += item.size();
            let (first_byte_at, last_byte_at) =
                (leaves + config.latency, side.idle_at + config.latency);
            side.flying.push_back(Flying { item, first_byte_at, last_byte_at, taken: 0 });
        }
    }

    fn poll(&mut self, now: Instant, receiver: &mut dyn Receiver) {
        let state = &mut *self.cable.lock();
        let Ok([near, far]) = state.sides.get_disjoint_mut([self.side, 1 - self.side]) else {
            return;
        };
        while !state.paused
            && let Some(flying) = far.flying.front_mut()
            && flying.deliver(now, &self.rx, receiver)
        {
            far.bytes_flying -= flying.item.size();
            far.counters.count_sent(&flying.item);
            near.counters.bytes_received += flying.item.size() as u64;
            far.flying.pop_front();
        }
    }

    fn poll_at(&self) -> Instant {
        let state = self.cable.lock();
        let next = state.sides[1 - self.side].flying.front().filter(|_| !state.paused);
        next.map_or(Instant::NEVER, |flying| flying.last_byte_at)
    }

    fn reset(&mut self, _: Instant) {
        self.cable.lock().end_epoch();
    }

    fn counters(&self) -> Counters {
        self.cable.lock().sides[self.side].counters
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        let mut state = self.cable.lock();
        state.end_epoch();
        state.sides[self.side].plugged = false;
    }
}

impl Flying {
    /// Hands over what has arrived by `now`, and says whether that was all.
    fn deliver(&mut self, now: Instant, rx: &Pool, receiver: &mut dyn Receiver) -> bool {
        let arrived = now >= self.last_byte_at;
        if !self.item.is_placed() {
            let Some(mut frame) = arrived.then(|| rx.buffer(self.item.size()).ok()).flatten()
            else {
                return false;
            };
            self.item.copy_frame(0, &mut frame);
            receiver.frame(frame.freeze());
            return true;
        }
        let payload = self.item.payload();
        let share =
            (now - self.first_byte_at).div_duration_f64(self.last_byte_at - self.first_byte_at);
        let available =
            if arrived { payload.len() } else { (payload.len() as f64 * share) as usize };
        if available > self.taken {
            let mut body = Arriving { payload, taken: self.taken, available };
            receiver.place(self.item.header(), &mut body);
            self.taken = if body.taken < available { payload.len() } else { available };
        }
        arrived
    }
}

struct Arriving<'a> {
    payload: &'a Gather,
    taken: usize,
    available: usize,
}

impl Body for Arriving<'_> {
    fn offset(&self) -> usize {
        self.taken
    }

    fn remaining(&self) -> usize {
        self.payload.len() - self.taken
    }

    fn write_to(&mut self, window: SpanMut<'_>) -> usize {
        let end = self.available.min(self.taken + window.len());
        let Some(span) = self.payload.spans(self.taken..end).next() else { return 0 };
        window.slice(0..span.len()).copy_from(span);
        self.skip(span.len())
    }

    fn skip(&mut self, len: usize) -> usize {
        let len = len.min(self.available - self.taken);
        self.taken += len;
        len
    }
}
