//! Protocol engines, with no I/O and no clock.
//!
//! A lizard cuts transfers into TX items, and turns the frames of any number of legs back into
//! transfers. The first half is this module's trait, so that one transport serves every lizard.

pub mod flow;

use twinlane_media::{Limits, TxItem};
use twinlane_memory::{Gather, OutOfMemory, Pool};

/// The sending half of a protocol.
pub trait Lizard {
    /// What a transfer's headers are made from.
    type Metadata: Clone;

    /// Cuts the item that starts `offset` bytes into `payload`. Its header and tail come from
    /// `memory`, and its payload is views.
    fn cut(
        &self,
        metadata: &Self::Metadata,
        payload: &Gather,
        offset: usize,
        limits: &Limits,
        memory: &Pool,
    ) -> Result<Cut, CutError>;
}

/// One item of a transfer.
#[derive(Debug)]
pub struct Cut {
    /// The item.
    pub item: TxItem,
    /// Where the next one starts, unless this was the last.
    pub next: Option<usize>,
}

/// No item could be cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CutError {
    /// It may work once other items have completed.
    #[error(transparent)]
    Memory(#[from] OutOfMemory),
    /// The transfer cannot be divided, and does not fit in a frame.
    #[error("the transfer does not fit the media's frames")]
    TooLarge,
}
