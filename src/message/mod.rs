//! Cyphal messages and services, over any mix of redundant interfaces. Needs no `std` and no heap.
//!
//! A [`Node`] sends and receives bytes. [`Publisher`], [`Subscriber`], [`Client`] and [`Server`]
//! add types and transfer-IDs, with a [codec](crate::codec).

mod error;
mod inbox;
mod node;
mod send;
mod service;
mod topic;
#[cfg(feature = "std")]
mod wait;

pub use self::error::Error;
pub use self::node::{Config, Heartbeat, InterfaceId, InterfaceStatus, Node};
pub use self::send::Envelope;
pub use self::service::{Client, Server};
pub use self::topic::{Publisher, Sample, Subscriber};
pub use crate::lizard::cyphal::{Drops, Metadata, Port, Protocol, Received, Subscription};
pub use crate::transport::Priority;
