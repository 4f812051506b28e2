//! Settings of initiators and targets.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use twinlane_media::Instant;

use crate::transport::Mode;

/// Settings of an [`Initiator`](super::Initiator) or a [`Target`](super::Target). Change what
/// you need of the default, with `..Options::default()`.
#[derive(Clone, Debug)]
pub struct Options {
    /// Allows legs off loopback, which are neither authenticated nor encrypted. Default: no.
    pub trusted_network: bool,
    /// How an initiator's legs to one target share the work. Default: each carries everything.
    pub mode: Mode,
    /// The most flows that peers, together, can make a target hold. Default: 1024.
    pub max_flows: usize,
    /// The most bytes that the rings of those flows may take up. Default: 8 GiB.
    pub max_bytes: u64,
    /// How long a target keeps the flows of an initiator that has gone, so that their readers
    /// carry on when it is back. Default: 30 s.
    pub linger: Duration,
    /// The clock of timeouts and heartbeats. Default: the system's.
    pub clock: Clock,
}

impl Default for Options {
    fn default() -> Self {
        let (max_flows, max_bytes, linger) = (1024, 8 << 30, Duration::from_secs(30));
        Self {
            trusted_network: false,
            mode: Mode::Duplicate,
            max_flows,
            max_bytes,
            linger,
            clock: Clock::default(),
        }
    }
}

/// The system's monotonic clock, or a virtual one for simulations. Clones share the time.
#[derive(Clone, Debug, Default)]
pub struct Clock(Option<Arc<AtomicU64>>);

impl Clock {
    /// A clock that moves only by [`advance`](Self::advance). Nothing that uses it ever waits.
    pub fn manual() -> Self {
        Self(Some(Arc::new(AtomicU64::new(1))))
    }

    /// Moves a manual clock on.
    pub fn advance(&self, time: Duration) {
        if let Some(nanos) = &self.0 {
            nanos.fetch_add(time.as_nanos() as u64, Ordering::Relaxed);
        }
    }

    /// The time.
    pub fn now(&self) -> Instant {
        self.0.as_ref().map_or_else(Instant::now, |nanos| Instant(nanos.load(Ordering::Relaxed)))
    }

    pub(super) fn is_manual(&self) -> bool {
        self.0.is_some()
    }
}
