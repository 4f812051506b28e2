//! One transfer to many legs, within the copy budget.

use twinlane_media::Media;
use twinlane_memory::{Gather, OutOfMemory};

use super::{Leg, Refusal, SendError, Transfer};
use crate::lizard::Lizard;

/// Bytes that are free again when the call that sends them returns.
pub trait Borrowed {
    /// How many there are.
    fn size(&self) -> usize;

    /// Copies them, and says whether the copy is sound.
    fn copy_to(&self, destination: &mut [u8]) -> bool;
}

/// Fragments, read one after another.
impl Borrowed for &[&[u8]] {
    #[inline]
    fn size(&self) -> usize {
        self.iter().map(|fragment| fragment.len()).sum()
    }

    #[inline]
    fn copy_to(&self, destination: &mut [u8]) -> bool {
        twinlane_memory::concatenate(destination, self);
        true
    }
}

impl Borrowed for Gather {
    fn size(&self) -> usize {
        self.len()
    }

    fn copy_to(&self, destination: &mut [u8]) -> bool {
        Gather::copy_to(self, destination);
        true
    }
}

/// The payload of a transfer.
#[derive(Clone, Copy)]
pub enum Payload<'a> {
    /// Copied once for each memory domain.
    Borrowed(&'a dyn Borrowed),
    /// Sent as they are by media that reach them, and copied once for each other memory domain.
    Views(&'a Gather),
}

/// One leg's part in a [`fan_out`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// It is left out.
    Unwanted,
    /// It is to get the transfer.
    Wanted,
    /// It has queued the transfer.
    Queued,
    /// It has not.
    Refused(Refusal),
}

/// Queues a transfer on each leg whose entry in `deliveries` is [`Delivery::Wanted`], and leaves
/// the outcome there. It fails only if no leg took the transfer.
pub fn fan_out<M: Media, L: Lizard, const QUEUE: usize>(
    legs: &mut [impl AsMut<Leg<M, L, QUEUE>>],
    deliveries: &mut [Delivery],
    transfer: &Transfer<L::Metadata>,
    payload: Payload<'_>,
) -> Result<(), SendError> {
    let mut group = Group { legs, deliveries, transfer };
    group.settle(|leg| leg.admits(transfer.priority).err().map(Err));

    if group.waiting() > 0 {
        group.share_or_copy(payload);
    }
    if deliveries.contains(&Delivery::Queued) {
        return Ok(());
    }
    let first = deliveries.iter().enumerate().find_map(|(leg, delivery)| match *delivery {
        Delivery::Refused(refusal) => Some(SendError::Refused { leg, refusal }),
        _ => None,
    });
    Err(first.unwrap_or(SendError::NoLeg))
}

struct Group<'a, T, D> {
    legs: &'a mut [T],
    deliveries: &'a mut [Delivery],
    transfer: &'a Transfer<D>,
}

impl<T, D> Group<'_, T, D> {
    #[inline(always)]
    fn waiting(&self) -> usize {
        self.deliveries.iter().filter(|delivery| **delivery == Delivery::Wanted).count()
    }

    fn share_or_copy<M: Media, L: Lizard<Metadata = D>, const QUEUE: usize>(
        &mut self,
        payload: Payload<'_>,
    ) where
        T: AsMut<Leg<M, L, QUEUE>>,
    {
        let source = match payload {
            Payload::Borrowed(source) => source,
            Payload::Views(views) => {
                self.share(views);
                views
            }
        };
        let len = source.size();
        if len == 0 {
            self.share(&Gather::new());
        }
        if self.waiting() > 0 {
            self.copy(source, len);
        }
    }

    fn copy<M: Media, L: Lizard<Metadata = D>, const QUEUE: usize>(
        &mut self,
        source: &dyn Borrowed,
        len: usize,
    ) where
        T: AsMut<Leg<M, L, QUEUE>>,
    {
        // Media that reach only their own memory give theirs first, as the others can share it.
        // Among equals the longest queue gives, so that a stalled leg ties up its own pool.
        for own_memory_only in [true, false] {
            let mut tried = None;
            while let Some(rank @ (_, donor)) = self.next_donor(own_memory_only, tried) {
                tried = Some(rank);
                let leg = self.legs[donor].as_mut();
                let Ok(mut copy) = leg.media().tx_memory().buffer(len) else { continue };
                leg.count_copy(len);
                if !source.copy_to(&mut copy) {
                    return self.settle(|_| Some(Err(Refusal::Changed)));
                }
                self.share(&copy.into());
                if self.waiting() == 0 {
                    return;
                }
            }
        }
        self.settle(|_| Some(Err(OutOfMemory { wanted: len }.into())));
    }

    /// Lets `decide` settle any of the legs that still want the transfer.
    #[inline(always)]
    fn settle<M, L: Lizard, const QUEUE: usize>(
        &mut self,
        mut decide: impl FnMut(&mut Leg<M, L, QUEUE>) -> Option<Result<(), Refusal>>,
    ) where
        T: AsMut<Leg<M, L, QUEUE>>,
    {
        for (leg, delivery) in self.legs.iter_mut().zip(&mut *self.deliveries) {
            let leg = leg.as_mut();
            if *delivery == Delivery::Wanted
                && let Some(outcome) = decide(leg)
            {
                leg.counters.refused += u64::from(outcome.is_err());
                *delivery = outcome.map_or_else(Delivery::Refused, |()| Delivery::Queued);
            }
        }
    }

    /// Queues `views` wherever they can be reached.
    #[inline(always)]
    fn share<M: Media, L: Lizard<Metadata = D>, const QUEUE: usize>(&mut self, views: &Gather)
    where
        T: AsMut<Leg<M, L, QUEUE>>,
    {
        let transfer = self.transfer;
        self.settle(|leg| {
            let reached = views.views().iter().all(|view| leg.media().reaches(view));
            reached.then(|| leg.push(transfer, views))
        });
    }

    /// The queue length and place of the waiting leg that ranks next below `tried`.
    #[inline]
    fn next_donor<M: Media, L: Lizard, const QUEUE: usize>(
        &mut self,
        own_memory_only: bool,
        tried: Option<(usize, usize)>,
    ) -> Option<(usize, usize)>
    where
        T: AsMut<Leg<M, L, QUEUE>>,
    {
        let waiting = self.legs.iter_mut().zip(&*self.deliveries).enumerate();
        let ranks = waiting.filter(|(_, (_, delivery))| **delivery == Delivery::Wanted).filter_map(
            |(place, (leg, _))| {
                let leg = leg.as_mut();
                let foreign = twinlane_memory::Shared::from_static(&[0]).into();
                (leg.media().reaches(&foreign) != own_memory_only).then_some((leg.queued(), place))
            },
        );
        ranks.filter(|rank| tried.is_none_or(|tried| *rank < tried)).max()
    }
}
