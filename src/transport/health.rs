//! Whether the peer of a leg is still there, and how far away.

use core::time::Duration;

use heapless::HistoryBuf;
use twinlane_media::Instant;

/// The heartbeats of one epoch of a leg. Both ends send them on their own clocks, so a full queue
/// in one direction does not hold up the other's.
#[derive(Clone, Debug)]
pub struct Health {
    silent_at: Instant,
    beat_at: Instant,
    /// The peer's clock in its last heartbeat, and when that arrived.
    peer_clock: Option<(u64, Instant)>,
    round_trips: HistoryBuf<Duration, 8>,
    /// The arrival of each heartbeat, less the peer's clock in it.
    transits: HistoryBuf<i64, 8>,
}

impl Health {
    /// The time between heartbeats.
    pub const INTERVAL: Duration = Duration::from_millis(100);
    /// A peer that is silent for this long is gone.
    pub const SILENCE: Duration = Duration::from_millis(600);
    /// How long a peer has for its first answer, which bounds the round trip of a leg.
    pub const FIRST_ANSWER: Duration = Duration::from_secs(1);

    /// An epoch that starts `now`, with a heartbeat due at once.
    pub fn new(now: Instant) -> Self {
        Self {
            silent_at: now + Self::FIRST_ANSWER,
            beat_at: now,
            peer_clock: None,
            round_trips: HistoryBuf::new(),
            transits: HistoryBuf::new(),
        }
    }

    /// Something arrived. That counts only once the peer has sent a heartbeat.
    pub fn heard(&mut self, now: Instant) {
        if self.peer_clock.is_some() {
            self.silent_at = self.silent_at.max(now + Self::SILENCE);
        }
    }

    /// A heartbeat arrived with the values that the peer's [`beat`](Self::beat) gave. The first
    /// one is answered at once.
    pub fn heartbeat(&mut self, now: Instant, clock: u64, echo: u64) {
        if self.peer_clock.replace((clock, now)).is_none() {
            (self.beat_at, self.silent_at) = (now, now + Self::SILENCE);
        }
        self.transits.write(now.0.wrapping_sub(clock) as i64);
        if echo != 0 {
            self.round_trips.write(now - Instant(echo));
        }
    }

    /// When the next heartbeat is due.
    pub fn beat_at(&self) -> Instant {
        self.beat_at
    }

    /// Makes a heartbeat due at once.
    pub fn hurry(&mut self) {
        self.beat_at = Instant(0);
    }

    /// The clock and echo of a heartbeat, if one is due. The next is then due after `interval`.
    pub fn beat(&mut self, now: Instant, interval: Duration) -> Option<(u64, u64)> {
        (now >= self.beat_at).then(|| {
            self.beat_at = now + interval;
            (
                now.0,
                self.peer_clock.map_or(0, |(clock, arrived)| (Instant(clock) + (now - arrived)).0),
            )
        })
    }

    /// Whether the peer has been silent for too long.
    pub fn is_silent(&self, now: Instant) -> bool {
        now >= self.silent_at
    }

    /// The shortest recent time from the peer to here, in nanoseconds, plus the unknown offset
    /// between the two clocks. The difference between two legs is their skew.
    pub fn transit(&self) -> Option<i64> {
        self.transits.iter().min().copied()
    }

    /// The shortest of the recent round trips: that of the path, without the queues on it.
    pub fn round_trip(&self) -> Option<Duration> {
        self.round_trips.iter().min().copied()
    }
}
