//! How much bulk may stand in front of an urgent item.
//!
//! Nothing overtakes what the kernel already holds, or the rest of a placed payload. Small amounts
//! of both keep audio prompt, and large ones save wake-ups, so the amount is set by time: what
//! the connection has been seen to drain in half a millisecond.

use std::time::Duration;

use crate::Instant;

pub const LEAST: usize = 256 << 10;
pub const MOST: usize = 3 << 20;

const WAIT: Duration = Duration::from_micros(500);
/// How long the socket must have been full, in all, for a measurement.
const SAMPLE: Duration = Duration::from_millis(10);

#[derive(Debug, Default)]
pub struct Pace {
    /// Whether the socket has been full at some time since there was last nothing to send.
    full_at: Option<Instant>,
    unmeasured: usize,
    bytes: usize,
    time: Duration,
}

impl Pace {
    pub fn wrote(&mut self, len: usize) {
        self.unmeasured = self.unmeasured.saturating_add(len);
    }

    /// There is nothing to send, so what follows says nothing of the connection.
    pub fn idle(&mut self) {
        self.full_at = None;
    }

    /// The socket is full. Between two such moments it has drained what was written. Returns the
    /// amount once there is a new measurement.
    pub fn full(&mut self, now: Instant) -> Option<usize> {
        let written = std::mem::take(&mut self.unmeasured);
        self.time += now - self.full_at.replace(now)?;
        self.bytes = self.bytes.saturating_add(written);
        (self.time >= SAMPLE).then(|| {
            let amount = std::mem::take(&mut self.bytes) as f64
                * WAIT.div_duration_f64(std::mem::take(&mut self.time));
            (amount as usize).clamp(LEAST, MOST).next_multiple_of(LEAST)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_amount_follows_the_rate_while_there_is_a_backlog() {
        let measure = |bytes_per_millisecond| {
            let mut pace = Pace::default();
            (0..100).find_map(|millisecond| {
                // A pause must not count as slowness.
                if millisecond == 4 {
                    pace.idle();
                }
                pace.wrote(bytes_per_millisecond);
                pace.full(Instant(
                    (millisecond + if millisecond >= 4 { 500 } else { 0 }) * 1_000_000,
                ))
            })
        };
        assert_eq!(
            [125_000, 1_250_000, 12_500_000].map(measure),
            [LEAST, 768 << 10, MOST].map(Some)
        );
    }
}
