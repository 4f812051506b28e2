//! Flow time: an index counts grains or samples since 1970, in TAI.

use std::fmt;
use std::time::Duration;

use rustix::time::{DynamicClockId, clock_gettime_dynamic};

const NANOS: u128 = 1_000_000_000;

/// The TAI clock, in nanoseconds. It equals UTC on a host whose TAI offset was never set.
pub fn tai_now() -> u64 {
    let now =
        clock_gettime_dynamic(DynamicClockId::Tai).expect("Linux has had a TAI clock since 3.10");
    now.tv_sec as u64 * NANOS as u64 + now.tv_nsec as u64
}

/// Grains or samples per second, in lowest terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Rate {
    numerator: u32,
    denominator: u32,
}

impl Rate {
    /// A rate, unless either part is zero.
    pub fn new(numerator: u32, denominator: u32) -> Option<Self> {
        let divisor = num_integer::gcd(numerator, denominator);
        (numerator > 0 && denominator > 0)
            .then(|| Self { numerator: numerator / divisor, denominator: denominator / divisor })
    }

    /// The numerator.
    pub fn numerator(self) -> u32 {
        self.numerator
    }

    /// The denominator.
    pub fn denominator(self) -> u32 {
        self.denominator
    }

    /// The index nearest to a TAI time; a tie goes up.
    pub fn index_at(self, nanos: u64) -> u64 {
        let (numerator, denominator) = self.wide();
        narrow((u128::from(nanos) * numerator + NANOS / 2 * denominator) / (NANOS * denominator))
    }

    /// The TAI time of an index, to the nearest nanosecond.
    pub fn time_of(self, index: u64) -> u64 {
        let (numerator, denominator) = self.wide();
        narrow((u128::from(index) * denominator * NANOS + numerator / 2) / numerator)
    }

    /// The index nearest to now.
    pub fn current_index(self) -> u64 {
        self.index_at(tai_now())
    }

    /// How long it is until the time of `index`.
    pub fn until(self, index: u64) -> Duration {
        Duration::from_nanos(self.time_of(index).saturating_sub(tai_now()))
    }

    /// How long `count` grains or samples last.
    pub fn duration_of(self, count: u64) -> Duration {
        Duration::from_nanos(self.time_of(count))
    }

    /// How many whole grains or samples fit in `time`.
    pub fn count_in(self, time: Duration) -> u64 {
        let (numerator, denominator) = self.wide();
        narrow(time.as_nanos() * numerator / (NANOS * denominator))
    }

    fn wide(self) -> (u128, u128) {
        (self.numerator.into(), self.denominator.into())
    }
}

fn narrow(value: u128) -> u64 {
    value.try_into().unwrap_or(u64::MAX)
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.numerator, self.denominator)
    }
}
