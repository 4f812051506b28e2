//! Protocol engines, with no I/O and no clock.
//!
//! A lizard cuts transfers into TX items, and turns the frames of any number of legs back into
//! transfers. The first half is this module's trait, so that one transport serves every lizard.

pub mod cyphal;
pub mod flow;

use twinlane_media::{Limits, Run, TxItem};
use twinlane_memory::{Buffer, Gather, Pool};

/// The sending half of a protocol.
pub trait Lizard {
    /// What a transfer's headers are made from.
    type Metadata: Clone;

    /// The bytes of header and tail in the item that starts `offset` bytes into a payload of `len`.
    fn framing_size(
        &self,
        metadata: &Self::Metadata,
        len: usize,
        offset: usize,
        limits: &Limits,
    ) -> usize;

    /// Cuts that item, with `framing` of that size from the media's TX memory, and views of
    /// `payload`, which the last item may take. Fails if the transfer does not fit the limits.
    fn cut(
        &self,
        metadata: &Self::Metadata,
        payload: &mut Gather,
        offset: usize,
        limits: &Limits,
        framing: Buffer,
    ) -> Option<Cut>;

    /// Cuts a transfer that is one item into one block of `memory`, with room for a copy of its
    /// payload. That is quicker where a copy is needed anyway. A lizard need not offer it.
    #[inline]
    fn cut_whole(
        &self,
        metadata: &Self::Metadata,
        len: usize,
        limits: &Limits,
        memory: &Pool,
    ) -> Option<Whole> {
        let _ = (metadata, len, limits, memory);
        None
    }
}

/// An item whose payload is the start of its tail.
#[derive(Debug)]
pub struct Whole {
    /// The framing, with a gap for the payload after the headers and trailers.
    pub block: Buffer,
    /// How it divides into frames.
    pub run: Run,
    /// Its address on the media.
    pub destination: u32,
}

/// One item of a transfer.
#[derive(Debug)]
pub struct Cut {
    /// The item.
    pub item: TxItem,
    /// Where the next one starts, unless this was the last.
    pub next: Option<usize>,
}
