//! Protocol engines, with no I/O and no clock.
//!
//! A lizard cuts transfers into TX items, and turns the frames of any number of legs back into
//! transfers. The first half is this module's trait, so that one transport serves every lizard.

pub mod cyphal;
pub mod flow;

use twinlane_media::{Limits, TxItem};
use twinlane_memory::{Buffer, Gather};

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
}

/// One item of a transfer.
#[derive(Debug)]
pub struct Cut {
    /// The item.
    pub item: TxItem,
    /// Where the next one starts, unless this was the last.
    pub next: Option<usize>,
}
