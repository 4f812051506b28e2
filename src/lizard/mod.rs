//! Protocol engines, with no I/O and no clock.
//!
//! A lizard cuts transfers into TX items, and turns the frames of any number of legs back into
//! transfers. The first half is this module's trait, so that one transport serves every lizard.

pub mod cyphal;
pub mod flow;

use twinlane_media::{Limits, Run, TxItem};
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

/// A lizard that can also write a small transfer out as whole frames, which is quicker than
/// cutting it where its payload has to be copied anyway.
pub trait Pack: Lizard {
    /// Packs a payload of `len` bytes into as many as it asks `memory` for, unless that has none,
    /// or they would not be one item within the limits.
    fn pack<'a>(
        &self,
        metadata: &Self::Metadata,
        fragments: &[&[u8]],
        len: usize,
        limits: &Limits,
        memory: impl FnOnce(usize) -> Option<&'a mut [u8]>,
    ) -> Option<Packed<'a>>;
}

/// The frames of a transfer, back to back.
#[derive(Debug)]
pub struct Packed<'a> {
    /// All of them.
    pub bytes: &'a [u8],
    /// How many there are.
    pub frames: u16,
    /// The length of each but the last.
    pub size: u16,
    /// Their address on the media.
    pub destination: u32,
}

impl Packed<'_> {
    /// How they divide, as the tail of an item.
    #[inline]
    pub fn run(&self) -> Run {
        Run { frames: self.frames, header: 0, trailer: 0, stride: self.size }
    }
}

/// One item of a transfer.
#[derive(Debug)]
pub struct Cut {
    /// The item.
    pub item: TxItem,
    /// Where the next one starts, unless this was the last.
    pub next: Option<usize>,
}
