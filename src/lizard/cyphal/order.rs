//! Holding back a transfer that follows a gap, which another interface may be about to fill.
//!
//! Delivery is in order, so without this a transfer that one interface lost would be lost for good
//! whenever that interface is a little ahead, or is merely read first.

use twinlane_media::Instant;
use twinlane_memory::{List, Pool};

use super::{Port, Received};

/// With this many waiting, all are due.
const MOST: usize = 256;

/// In order of stream and transfer-ID, each with the time until which it waits.
#[derive(Debug, Default)]
pub struct Waiting(List<(Received, Instant)>);

fn stream(transfer: &Received) -> (Port, Option<u16>) {
    (transfer.metadata.port, transfer.metadata.source)
}

impl Waiting {
    /// Holds a transfer, and says whether it is the first copy. Hands it back if there is no room.
    pub fn hold(
        &mut self,
        transfer: Received,
        until: Instant,
        state: &Pool,
    ) -> Result<bool, Received> {
        let key = |transfer: &Received| (stream(transfer), transfer.metadata.transfer_id);
        let Err(place) = self.0.binary_search_by_key(&key(&transfer), |(held, _)| key(held)) else {
            return Ok(false);
        };
        if self.0.reserve(state, (self.0.len() + 1).next_power_of_two()).is_err() {
            return Err(transfer);
        }
        Ok(self.0.insert(state, place, (transfer, until)).is_ok())
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// When the first wait ends.
    pub fn due_at(&self) -> Instant {
        self.0.iter().map(|(_, until)| *until).min().unwrap_or(Instant::NEVER)
    }

    /// The first transfer of any stream that `is_ready`, or of which one has waited long enough.
    #[inline]
    pub fn take(&mut self, now: Instant, is_ready: impl Fn(&Received) -> bool) -> Option<Received> {
        let mut start = 0;
        for queue in self.0.chunk_by(|(a, _), (b, _)| stream(a) == stream(b)) {
            if self.0.len() >= MOST
                || is_ready(&queue[0].0)
                || queue.iter().any(|(_, until)| now >= *until)
            {
                break;
            }
            start += queue.len();
        }
        Some(self.0.remove(start)?.0)
    }
}
