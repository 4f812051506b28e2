//! How fast a channel sends: at the rate that its path has been found to carry, and within the
//! receiver's credits.
//!
//! Loss alone does not mean congestion, since a damaged link loses the same share at any rate. So the
//! rate follows what gets through. Once anything is lost, rounds take turns to try more, to drain the
//! queue that this has made, and to cruise. What is lost while draining is taken as the link's own.

use std::time::Duration;

use crate::Instant;

/// What may leave at once after a pause, and half of it, which is worth waking up for.
const BURST: Duration = Duration::from_micros(500);
/// The most that is to wait in the queues of a path, and the shortest round.
const QUEUE: Duration = Duration::from_millis(4);
/// The fewest datagrams in a round.
const SAMPLE: u32 = 64;
/// The rate in each round of a cycle, over the capacity.
const GAINS: [f64; 8] = [1.25, 0.75, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0];
/// How long the least round trip is believed.
const MEMORY: Duration = Duration::from_secs(10);
/// In bytes per second: where the capacity starts, and its bounds.
const FIRST_RATE: f64 = 12.5e6;
const RATES: (f64, f64) = (125e3, 50e9);
/// The bytes that Ethernet, IP and UDP add to a datagram.
const WRAPPING: usize = 66;

/// What the peer has acknowledged: one past the highest number, and how many before it are missing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Acknowledged {
    pub next: u32,
    pub missing: u32,
}

impl Acknowledged {
    /// The share of the datagrams since `first` that is missing.
    fn loss_since(self, first: Self) -> f64 {
        let (count, lost) =
            (self.next.wrapping_sub(first.next), self.missing.wrapping_sub(first.missing) as i32);
        (f64::from(lost) / f64::from(count.max(1))).clamp(0.0, 1.0)
    }
}

enum Round {
    /// Until the datagram of this number, sent at this time, has shown the effect of the last change.
    Settling(u32, Option<Instant>),
    Measuring(Acknowledged, Instant),
}

/// What has held datagrams up in a round.
#[derive(Clone, Copy, Default)]
struct Pressure {
    rate: bool,
    window: bool,
    /// Whether there was also a time with nothing to send.
    idle: bool,
}

pub struct Pace {
    /// The bytes per second that get through, and the most that have in this cycle.
    capacity: f64,
    best: f64,
    own_loss: f64,
    phase: usize,
    /// The capacity and the acknowledgement that the cycle began with.
    cycle: (f64, Acknowledged),
    /// Whether the path has ever been found to limit the capacity.
    limited: bool,
    /// The time by which all that was sent is due to have left.
    busy_until: Instant,
    /// Whether something has had to wait since the last datagram.
    waiting: bool,
    frame: usize,
    /// The datagrams that the peer's socket holds. Without that, the rate is fixed.
    credit: Option<u32>,
    pub acknowledged: Acknowledged,
    /// The least recent round trip, and when it was seen.
    pub round_trip: (Duration, Instant),
    round: Round,
    pressure: Pressure,
}

impl Pace {
    pub fn new(frame: usize, credit: Option<u32>, round_trip: Duration, now: Instant) -> Self {
        Self {
            capacity: FIRST_RATE,
            best: 0.0,
            own_loss: 0.0,
            phase: if credit.is_some() { 0 } else { GAINS.len() - 1 },
            cycle: (FIRST_RATE, Acknowledged::default()),
            limited: false,
            busy_until: now,
            waiting: false,
            frame: frame + WRAPPING,
            credit,
            acknowledged: Acknowledged::default(),
            round_trip: (round_trip, now),
            round: Round::Settling(0, None),
            pressure: Pressure::default(),
        }
    }

    /// Takes note of the bytes per second that there are to send. With no acknowledgements to go by,
    /// it spreads each burst over most of the time until the next.
    pub fn expect(&mut self, rate: u64) {
        match self.credit {
            None => self.capacity = FIRST_RATE + 1.6 * rate as f64,
            Some(_) if !self.limited => {
                self.capacity = self.capacity.max(2.0 * rate as f64);
                self.cycle.0 = self.capacity;
            }
            Some(_) => {}
        }
    }

    /// The most datagrams that are to leave together.
    pub fn run(&self) -> usize {
        let by_credit = self.credit.map_or(usize::MAX, |credit| (credit as usize / 2).max(1));
        (self.during(BURST) as usize).max(4).min(by_credit)
    }

    /// When a run can leave, if `next` is the number of its first datagram. `NEVER` stands for once
    /// more has been acknowledged.
    pub fn ready_at(&mut self, now: Instant, next: u32, run: usize) -> Instant {
        let (flying, round_trip) =
            (f64::from(next.wrapping_sub(self.acknowledged.next)), self.round_trip.0);
        // What is on a long path is not in the peer's socket.
        let room = |credit| {
            f64::from(credit) + self.during(round_trip.saturating_sub(2 * BURST)) - run as f64
        };
        // A round trip can only be measured anew with no queue.
        let span = if now - self.round_trip.1 > MEMORY {
            round_trip * 3 / 4
        } else {
            round_trip * 5 / 4 + QUEUE
        };
        let window = |credit| self.during(span).max(16.0).min(room(credit)).max(0.0);
        if self.credit.is_some_and(|credit| flying > window(credit)) {
            (self.pressure.window, self.waiting) = (true, true);
            Instant::NEVER
        } else if self.busy_until > now {
            (self.pressure.rate, self.waiting) = (true, true);
            self.busy_until + BURST / 2
        } else {
            now
        }
    }

    /// `next` is the number after those of the `datagrams`.
    pub fn sent(&mut self, now: Instant, next: u32, datagrams: usize, bytes: usize) {
        let rested = Instant(now.0.saturating_sub(BURST.as_nanos() as u64));
        self.pressure.idle |= !std::mem::take(&mut self.waiting) && self.busy_until < rested;
        let time = (bytes + datagrams * WRAPPING) as f64 / self.rate();
        self.busy_until = self.busy_until.max(rested) + Duration::from_secs_f64(time);
        if let Round::Settling(_, None) = self.round {
            self.round = Round::Settling(next, Some(now));
        }
    }

    pub fn acknowledge(&mut self, now: Instant, latest: Acknowledged, credit: u32) {
        self.acknowledged = latest;
        let Some(own) = &mut self.credit else { return };
        *own = credit;
        match self.round {
            Round::Settling(number, Some(sent_at))
                if latest.next.wrapping_sub(number) < 1 << 31 =>
            {
                if now - sent_at <= self.round_trip.0 || sent_at - self.round_trip.1 > MEMORY {
                    self.round_trip = (now - sent_at, now);
                }
                self.round = Round::Measuring(latest, now);
            }
            Round::Measuring(first, since) => {
                let (count, time) = (latest.next.wrapping_sub(first.next), now - since);
                if count >= SAMPLE && time >= (self.round_trip.0 / 2).max(QUEUE) {
                    let passed = f64::from(count) * self.frame as f64 / time.as_secs_f64();
                    self.adjust(passed, latest.loss_since(first));
                    (self.round, self.pressure) = (Round::Settling(0, None), Pressure::default());
                }
            }
            Round::Settling(..) => {}
        }
    }

    fn rate(&self) -> f64 {
        self.capacity * GAINS[self.phase] / (1.0 - self.own_loss)
    }

    /// The datagrams that leave in `time`.
    fn during(&self, time: Duration) -> f64 {
        self.rate() * time.as_secs_f64() / self.frame as f64
    }

    /// Ends a round in which the acknowledgements have passed over so many bytes a second.
    fn adjust(&mut self, passed: f64, loss: f64) {
        let Pressure { rate, window, idle } = self.pressure;
        // Between pauses, the bursts went at the full rate.
        let through =
            (1.0 - loss) * if idle && !window { self.rate() } else { passed.min(self.rate()) };
        if GAINS[self.phase] < 1.0 || !(rate || window) {
            self.own_loss = (self.own_loss + loss.min(0.4)) / 2.0;
        }
        if !(rate || window) {
            return;
        }
        let before = self.capacity;
        self.best = self.best.max(through);
        if through < before / 2.0 {
            (self.capacity, self.limited) = (self.best.max(before / 2.0), true);
        }
        self.capacity = self.capacity.max(through);
        if self.phase == 0 && loss == 0.0 {
            // The window alone keeps the queue short.
            self.capacity = through.max(self.capacity * if window { 0.9 } else { 1.0 });
            (self.best, self.cycle) = (0.0, (self.capacity, self.acknowledged));
        } else if self.phase > 0 || through < before * 1.15 {
            self.phase = (self.phase + 1) % GAINS.len();
            if self.phase == 0 {
                self.end_cycle();
            }
        }
        self.capacity = self.capacity.clamp(RATES.0, RATES.1);
    }

    fn end_cycle(&mut self) {
        let (before, first) = self.cycle;
        // A short queue takes in a burst, which flatters the best round, and drops the next.
        let spared = (1.0 - self.acknowledged.loss_since(first)) / (1.0 - self.own_loss);
        let most = if spared < 0.97 { before * spared.max(0.5) } else { f64::MAX };
        self.capacity = std::mem::take(&mut self.best).min(most);
        (self.limited, self.cycle) =
            (self.limited || self.capacity < before, (self.capacity, self.acknowledged));
    }
}
