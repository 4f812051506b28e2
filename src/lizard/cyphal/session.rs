//! Delivering each transfer of a stream once and in order, whatever carried its copies.

use core::time::Duration;

use twinlane_media::Instant;

use super::can::TRANSFER_ID;
use super::{Metadata, Subscription};
use crate::transport::Priority;

/// Copies within one carrier can be told apart by their IDs; those of two cannot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    /// All UDP interfaces together, as their IDs never repeat.
    Udp,
    /// One bus. Another may lag by a whole cycle of IDs.
    Can(u8),
}

/// The last transfer that was delivered from one source on one port.
#[derive(Clone, Copy, Debug)]
pub struct Session {
    pub source: u16,
    carrier: Carrier,
    priority: Priority,
    transfer_id: u64,
    timestamp: Instant,
}

impl Session {
    #[inline]
    pub fn new(source: u16, metadata: &Metadata, carrier: Carrier, timestamp: Instant) -> Self {
        Self {
            source,
            carrier,
            priority: metadata.priority,
            transfer_id: metadata.transfer_id,
            timestamp,
        }
    }

    /// Whether `next` is a new transfer, rather than a copy or a straggler.
    #[inline(always)]
    pub fn admits(&self, next: &Self, rules: &Subscription) -> bool {
        let past = |time: Duration| {
            time.is_zero()
                || Duration::from_nanos(next.timestamp.0.abs_diff(self.timestamp.0)) > time
        };
        match next.carrier {
            carrier if carrier != self.carrier => past(rules.failover.unwrap_or(rules.timeout)),
            Carrier::Udp => next.transfer_id > self.transfer_id || past(rules.timeout),
            Carrier::Can(_) => {
                // A bus reorders only by priority, so any other step in the ID is a gap.
                let step = next.transfer_id.wrapping_sub(self.transfer_id) as u8 & TRANSFER_ID;
                let overtaken = next.priority > self.priority
                    && (step >= 16 || next.timestamp < self.timestamp);
                step != 0 && !overtaken || past(rules.timeout)
            }
        }
    }

    /// Whether transfers are missing between this and the one of `transfer_id`, on UDP.
    #[inline]
    pub fn precedes_gap(&self, transfer_id: u64) -> bool {
        self.carrier == Carrier::Udp && transfer_id.saturating_sub(self.transfer_id) > 1
    }

    /// Whether any transfer would be new by now, so that it can be forgotten.
    pub fn has_lapsed(&self, now: Instant, rules: &Subscription) -> bool {
        now - self.timestamp > rules.timeout.max(rules.failover.unwrap_or_default())
    }
}
