//! Queues, redundant fan-out and leg health, for every lizard.
//!
//! Each [`Leg`] has its own queue, so one that is dead, slow or full delays no other. A transfer
//! waits there whole and is cut only as the media takes items, so an urgent transfer overtakes
//! between two frames of a long one. [`fan_out`] queues one transfer on many legs, with at most
//! one copy of the payload for each memory domain. [`fan_out_packed`] and an [`Injector`] are
//! short cuts for small transfers. A [`Mode`] says which legs carry.

mod fan_out;
mod health;
mod items;
mod leg;
mod mode;
mod packed;
mod queue;

use twinlane_media::Instant;
use twinlane_memory::OutOfMemory;

pub use self::fan_out::{Borrowed, Delivery, Payload, fan_out};
pub use self::health::Health;
pub use self::leg::{Leg, LegCounters};
pub use self::mode::Mode;
pub use self::packed::{Injector, SMALL, fan_out_packed};

/// How urgent a transfer is. The levels are Cyphal's, and the lesser goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Priority {
    Exceptional,
    Immediate,
    Fast,
    High,
    #[default]
    Nominal,
    Low,
    Slow,
    Optional,
}

impl Priority {
    /// The priority whose level is the low three bits of `level`.
    pub const fn from_level(level: u8) -> Self {
        match level & 7 {
            0 => Self::Exceptional,
            1 => Self::Immediate,
            2 => Self::Fast,
            3 => Self::High,
            4 => Self::Nominal,
            5 => Self::Low,
            6 => Self::Slow,
            _ => Self::Optional,
        }
    }
}

/// All of a transfer but its payload.
#[derive(Clone, Copy, Debug)]
pub struct Transfer<T> {
    /// What the lizard makes headers from.
    pub metadata: T,
    /// Transfers of one priority leave in order.
    pub priority: Priority,
    /// What has not left by then is dropped.
    pub deadline: Instant,
}

/// Why a leg did not take a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// Its link is not up.
    #[error("its link is down")]
    Down,
    /// Its queue has used up its quota.
    #[error("its queue is full")]
    Full,
    /// Its TX memory had no room for a header, or for the copy that it needed.
    #[error(transparent)]
    Memory(#[from] OutOfMemory),
    /// The borrowed payload changed while it was being copied.
    #[error("the payload changed while it was being copied")]
    Changed,
}

/// No leg took a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SendError {
    /// None was asked to.
    #[error("there is no leg to send on")]
    NoLeg,
    /// Each refused. This is the first of them.
    #[error("no leg took the transfer; leg {leg} because {refusal}")]
    Refused {
        /// Its place in the list.
        leg: usize,
        /// Its reason.
        refusal: Refusal,
    },
}
