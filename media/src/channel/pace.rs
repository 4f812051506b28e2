//! How fast a channel sends: a rate that backs off under congestion, and the receiver's credits.
//!
//! Loss alone does not mean congestion, since a damaged link loses the same share at any rate. So the
//! share that remains after backing off is taken as the link's own, and only more than that counts.

use std::time::Duration;

use crate::Instant;

/// What may leave at once after a pause, and half of it, which is worth waking up for.
const BURST: Duration = Duration::from_micros(500);
/// The most that is to wait in the queues of a path.
const QUEUE: Duration = Duration::from_millis(4);
/// How long the least round trip is believed.
const MEMORY: Duration = Duration::from_secs(10);
/// In bytes per second: where the rate starts, and its bounds.
const FIRST_RATE: f64 = 12.5e6;
const RATES: (f64, f64) = (125e3, 50e9);
/// The bytes that Ethernet, IP and UDP add to a datagram.
pub const WRAPPING: usize = 66;

/// What the peer has acknowledged: one past the highest number, and how many before it are missing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Acknowledged {
    pub next: u32,
    pub missing: u32,
}

enum Round {
    /// Until the datagram of this number, sent at this time, has shown the effect of the last change.
    Settling(u32, Option<Instant>),
    Measuring(Acknowledged, Instant),
}

pub struct Pace {
    rate: f64,
    /// The time by which all that was sent is due to have left.
    busy_until: Instant,
    frame: usize,
    /// The datagrams that the peer's socket holds. Without that, the rate is fixed.
    credit: Option<u32>,
    pub acknowledged: Acknowledged,
    /// The least recent round trip, and when it was seen.
    pub round_trip: (Duration, Instant),
    round: Round,
    /// Since the last change: whether the rate held anything up, and whether the path's queue did.
    paced: bool,
    queued: bool,
    delivered: f64,
    own_loss: f64,
    /// The rounds since it last backed off.
    calm: u32,
    /// The rate and the loss before it did.
    before: (f64, f64),
}

impl Pace {
    pub fn new(frame: usize, credit: Option<u32>, round_trip: Duration, now: Instant) -> Self {
        Self {
            rate: FIRST_RATE,
            busy_until: now,
            frame: frame + WRAPPING,
            credit,
            acknowledged: Acknowledged::default(),
            round_trip: (round_trip, now),
            round: Round::Settling(0, None),
            paced: false,
            queued: false,
            delivered: FIRST_RATE,
            own_loss: 0.0,
            calm: u32::MAX,
            before: (0.0, 0.0),
        }
    }

    /// Takes note of the bytes per second that there are to send. With no acknowledgements to go by,
    /// it spreads each burst over most of the time until the next.
    pub fn expect(&mut self, rate: u64) {
        match self.credit {
            None => self.rate = FIRST_RATE + 1.6 * rate as f64,
            Some(_) if self.calm == u32::MAX => {
                (self.rate, self.delivered) =
                    (self.rate.max(2.0 * rate as f64), self.delivered.max(rate as f64))
            }
            Some(_) => {}
        }
    }

    /// The most datagrams that are to leave together.
    pub fn run(&self) -> usize {
        let by_rate = (self.rate * BURST.as_secs_f64()) as usize / self.frame;
        by_rate.max(4).min(self.credit.map_or(usize::MAX, |credit| (credit as usize / 2).max(1)))
    }

    /// When a run can leave, if `next` is the number of its first datagram. `NEVER` stands for once
    /// more has been acknowledged.
    pub fn ready_at(&mut self, now: Instant, next: u32, run: usize) -> Instant {
        if let Some(credit) = self.credit {
            let flying = f64::from(next.wrapping_sub(self.acknowledged.next));
            let during = |time: Duration| {
                self.rate.min(2.0 * self.delivered) * time.as_secs_f64() / self.frame as f64
            };
            // What is on a long path is not in the peer's socket.
            let on_path = during(self.round_trip.0.saturating_sub(2 * BURST));
            let queued = flying > during(self.round_trip.0 + QUEUE).max(16.0);
            self.queued |= queued;
            if queued || flying > 0.0 && flying + run as f64 > f64::from(credit) + on_path {
                return Instant::NEVER;
            }
        }
        self.paced |= self.busy_until > now;
        if self.busy_until > now { self.busy_until + BURST / 2 } else { now }
    }

    /// `next` is the number after those of the `datagrams`.
    pub fn sent(&mut self, now: Instant, next: u32, datagrams: usize, bytes: usize) {
        let rested = Instant(now.0.saturating_sub(BURST.as_nanos() as u64));
        let time = (bytes + datagrams * WRAPPING) as f64 / self.rate;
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
                if now - sent_at <= self.round_trip.0 || now - self.round_trip.1 > MEMORY {
                    self.round_trip = (now - sent_at, now);
                }
                self.round = Round::Measuring(latest, now);
            }
            Round::Measuring(first, since) => {
                let (count, time) = (latest.next.wrapping_sub(first.next), now - since);
                if count >= 32 && time >= (self.round_trip.0 / 2).max(QUEUE / 2) {
                    let lost =
                        (latest.missing.wrapping_sub(first.missing) as i32).clamp(0, count as i32);
                    self.adjust(count.into(), f64::from(lost) / f64::from(count), time);
                    (self.round, self.paced, self.queued) =
                        (Round::Settling(0, None), false, false);
                }
            }
            Round::Settling(..) => {}
        }
    }

    fn adjust(&mut self, count: f64, loss: f64, time: Duration) {
        if self.calm == 0 && self.paced && (self.before.1 * 0.6..0.5).contains(&loss) {
            // Backing off has not helped.
            (self.rate, self.own_loss, self.calm) =
                (self.before.0, (loss + self.before.1.min(0.5)) / 2.0, 1);
            return;
        } else if self.calm == 0 {
            self.own_loss = (self.own_loss + loss.min(0.5)) / 2.0;
        } else if loss < self.own_loss {
            self.own_loss += (loss - self.own_loss) / 32.0;
        }
        let through = (1.0 - loss) / (1.0 - self.own_loss);
        let delivered = count * self.frame as f64 * through / time.as_secs_f64();
        // With little to send, that says nothing of the path.
        self.delivered = delivered.max(self.delivered * if self.queued { 0.9 } else { 1.0 });
        let tolerated = self.own_loss + 0.02;
        let change = if loss > tolerated + 2.0 * (tolerated / count).sqrt() {
            (self.calm, self.before) = (0, (self.rate, loss));
            (0.85 * through).max(0.25)
        } else if self.queued {
            self.calm = self.calm.clamp(1, 8);
            (1.5 * self.delivered / self.rate).clamp(0.7, 1.05)
        } else {
            self.calm = self.calm.saturating_add(1);
            if self.paced { (1.0 + 0.03 * f64::from(self.calm)).min(2.0) } else { 1.0 }
        };
        self.rate = (self.rate * change).clamp(RATES.0, RATES.1);
    }
}
