//! Delivering each transfer of a stream once and in order, whatever carried its copies.

use core::time::Duration;

use twinlane_media::Instant;

use super::can::TRANSFER_ID;
use super::{Metadata, Subscription};
use crate::transport::Priority;

/// The source of a transfer that has none.
pub const ANONYMOUS: u16 = u16::MAX;

/// Copies within one carrier can be told apart by their IDs; those of two cannot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Carrier(u16);

impl Carrier {
    /// All UDP interfaces together, as their IDs never repeat.
    pub const UDP: Self = Self(u16::MAX);

    /// One bus. Another may lag by a whole cycle of IDs.
    #[inline]
    pub fn can(interface: u8) -> Self {
        Self(interface.into())
    }
}

/// The least nanoseconds after which any transfer is new: on the same carrier, and on another.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    same: u64,
    other: u64,
}

impl From<&Subscription> for Timeouts {
    fn from(rules: &Subscription) -> Self {
        let past = |time: Duration| (Instant((!time.is_zero()).into()) + time).0;
        Self { same: past(rules.timeout), other: past(rules.failover.unwrap_or(rules.timeout)) }
    }
}

/// The last transfer that was delivered from one source on one port.
#[derive(Clone, Copy, Debug)]
pub struct Session {
    pub source: u16,
    pub timestamp: Instant,
    carrier: Carrier,
    priority: Priority,
    transfer_id: u64,
}

impl Session {
    #[inline(always)]
    pub fn new(metadata: &Metadata, carrier: Carrier, timestamp: Instant) -> Self {
        let Metadata { source, priority, transfer_id, .. } = *metadata;
        Self { source: source.unwrap_or(ANONYMOUS), carrier, priority, transfer_id, timestamp }
    }

    /// Whether `next` is a new transfer, rather than a copy or a straggler.
    #[inline(always)]
    pub fn admits(&self, next: &Self, timeouts: &Timeouts) -> bool {
        let past = |time| next.timestamp.0.abs_diff(self.timestamp.0) >= time;
        if next.carrier != self.carrier {
            return past(timeouts.other);
        }
        let follows = if next.carrier == Carrier::UDP {
            next.transfer_id > self.transfer_id
        } else {
            // A bus reorders only by priority, so any other step in the ID is a gap.
            let step = next.transfer_id.wrapping_sub(self.transfer_id) as u8 & TRANSFER_ID;
            let overtaken = || step >= 16 || next.timestamp < self.timestamp;
            step != 0 && !(next.priority > self.priority && overtaken())
        };
        follows || past(timeouts.same)
    }

    /// Whether transfers are missing between this and the one of `transfer_id`, on UDP.
    #[inline]
    pub fn precedes_gap(&self, transfer_id: u64) -> bool {
        self.carrier == Carrier::UDP && transfer_id.saturating_sub(self.transfer_id) > 1
    }

    /// Whether any transfer would be new by now, so that it can be forgotten.
    pub fn has_lapsed(&self, now: Instant, timeouts: &Timeouts) -> bool {
        now.0.saturating_sub(self.timestamp.0) >= timeouts.same.max(timeouts.other)
    }
}
