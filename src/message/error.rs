//! What can go wrong with messages.

use twinlane_memory::OutOfMemory;

use super::InterfaceId;
use crate::codec::CodecError;
use crate::transport::Refusal;

/// A call to a node failed, and changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No interface took the transfer. This is the first of them.
    #[error("no interface took the transfer; interface {interface} because {refusal}")]
    Refused {
        /// The interface.
        interface: InterfaceId,
        /// Its reason.
        refusal: Refusal,
    },
    /// The node has no interface that could carry the transfer.
    #[error(
        "no interface can carry that: anonymous transfers must fit one frame, and CAN has node-IDs up to 127"
    )]
    NoInterface,
    /// A port-ID or node-ID is out of range, or a service is used without two different node-IDs.
    #[error(
        "subject-IDs go up to 8191, service-IDs to 511 and node-IDs to 65534, and a service needs two node-IDs"
    )]
    Invalid,
    /// The node has as many interfaces as its type allows.
    #[error("the node has no room for another interface")]
    TooManyInterfaces,
    /// The node has no such interface.
    #[error("there is no interface {0}")]
    UnknownInterface(InterfaceId),
    /// An interface cannot receive a port. Its media's fault says why.
    #[error("interface {0} cannot receive that port")]
    Filter(InterfaceId),
    /// The node's state pool is exhausted.
    #[error("the node's state pool is exhausted: {0}")]
    State(#[from] OutOfMemory),
    /// A client waits for so many responses that it could not tell them apart.
    #[error("too many requests are waiting for a response")]
    Busy,
    /// A value cannot be encoded or decoded.
    #[error(transparent)]
    Codec(#[from] CodecError),
}
