//! The short cuts for small transfers: whole frames in one block, and past an empty queue.

use twinlane_media::{Frames, Media, Route};
use twinlane_memory::{Buffer, Pool};

use super::{Delivery, Leg, Payload, SendError, Transfer, fan_out};
use crate::lizard::Pack;

/// Up to this size, a copy for each leg is quicker than sharing one.
pub const SMALL: usize = 128;

/// As [`fan_out`] of borrowed fragments, but packed wherever that is quicker.
#[inline(always)]
pub fn fan_out_packed<M: Media, L: Pack, const QUEUE: usize>(
    legs: &mut [impl AsMut<Leg<M, L, QUEUE>>],
    deliveries: &mut [Delivery],
    transfer: &Transfer<L::Metadata>,
    fragments: &[&[u8]],
    len: usize,
) -> Result<(), SendError> {
    let (own_copy, mut left) = (len <= SMALL || legs.len() == 1, legs.is_empty());
    for (leg, delivery) in legs.iter_mut().zip(&mut *deliveries) {
        if own_copy
            && *delivery == Delivery::Wanted
            && queue(leg.as_mut(), transfer, fragments, len).is_some()
        {
            *delivery = Delivery::Queued;
        }
        left |= *delivery != Delivery::Queued;
    }
    if left { fan_out(legs, deliveries, transfer, Payload::Borrowed(&fragments)) } else { Ok(()) }
}

/// Inlined in a loop, this would have the work of every protocol done before it.
#[inline(never)]
fn queue<M: Media, L: Pack, const QUEUE: usize>(
    leg: &mut Leg<M, L, QUEUE>,
    transfer: &Transfer<L::Metadata>,
    fragments: &[&[u8]],
    len: usize,
) -> Option<()> {
    leg.admits(transfer.priority).ok()?;
    let (lizard, media) = (leg.lizard(), leg.media());
    let mut block = None;
    let packed = lizard.pack(&transfer.metadata, fragments, len, &media.limits(), |size| {
        Some(block.insert(media.tx_memory().buffer(size).ok()?))
    })?;
    let (run, destination) = (packed.run(), packed.destination);
    leg.count_copy(len);
    leg.push_packed(transfer, block?, run, destination).ok()
}

/// Sends small transfers at once, on legs that have nothing waiting, all from one copy.
#[derive(Debug)]
pub struct Injector {
    memory: Pool,
    block: Option<Buffer>,
}

impl Injector {
    /// One that keeps a block of `memory` for its frames.
    pub fn new(memory: Pool) -> Self {
        Self { memory, block: None }
    }

    /// Says how many of the legs, from the first on, have sent the transfer. They must all have
    /// the same lizard and limits, and the transfer must be in time.
    #[inline(always)]
    pub fn send<M: Media, L: Pack, const QUEUE: usize>(
        &mut self,
        legs: &mut [impl AsMut<Leg<M, L, QUEUE>>],
        transfer: &Transfer<L::Metadata>,
        fragments: &[&[u8]],
        len: usize,
    ) -> usize {
        let Some(first) = legs.first_mut().map(AsMut::as_mut).filter(|leg| leg.is_idle()) else {
            return 0;
        };
        let limits = first.media().limits();
        let packed = first.lizard().pack(&transfer.metadata, fragments, len, &limits, |size| {
            if self.block.as_ref().is_none_or(|block| block.len() < size) {
                core::hint::cold_path();
                self.block = Some(self.memory.buffer(size).ok()?);
            }
            self.block.as_mut()?.get_mut(..size)
        });
        let Some(packed) = packed else {
            return 0;
        };
        first.count_copy(len);
        let (priority, deadline) = (transfer.priority as u8, transfer.deadline);
        let route = Route { destination: packed.destination, priority, deadline };
        let frames = Frames { bytes: packed.bytes, size: packed.size.into(), route };
        legs.iter_mut().position(|leg| !leg.as_mut().inject(frames)).unwrap_or(legs.len())
    }
}
