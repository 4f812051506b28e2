//! What can go wrong in mirroring.

use std::io;

use uuid::Uuid;

use super::{LegAddress, MAX_LEGS, PeerId};
use crate::ring::{AccessError, FlowError};

/// A call to an initiator, a target or a mirror failed. Trouble with a leg or a peer is not an
/// error: it is retried, and shows in the [`Status`](super::Status).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A leg is off loopback, and [`Options::trusted_network`](super::Options) is not set.
    #[error("{0} is not on loopback, and its traffic would be neither authenticated nor encrypted")]
    Untrusted(LegAddress),
    /// A leg's host has no address.
    #[error("cannot resolve {leg}: {error}")]
    Resolve {
        /// The leg.
        leg: LegAddress,
        /// The failure.
        error: io::Error,
    },
    /// A target cannot listen.
    #[error("cannot listen on {leg}: {error}")]
    Listen {
        /// The leg.
        leg: LegAddress,
        /// The failure.
        error: io::Error,
    },
    /// A leg cannot be set up.
    #[error("cannot use {leg}: {error}")]
    Connect {
        /// The leg.
        leg: LegAddress,
        /// The failure.
        error: io::Error,
    },
    /// libfabric, or the provider of a leg, is missing or unsuitable.
    #[error("cannot use {leg}: {error}")]
    Fabric {
        /// The leg.
        leg: LegAddress,
        /// The failure.
        error: twinlane_media::fabric::FabricError,
    },
    /// The devices of a provider of libfabric cannot be listed.
    #[error(transparent)]
    Interfaces(twinlane_media::fabric::FabricError),
    /// A target has no leg, or too many.
    #[error("a target needs 1 to {MAX_LEGS} legs, and this one has {0}")]
    LegCount(usize),
    /// A target has the same leg twice.
    #[error("{0} is given twice, which would protect nothing")]
    RepeatedLeg(LegAddress),
    /// A target has multicast groups beside other legs, or the mode is not duplicate.
    #[error("multicast groups can be legs only beside other groups, and only in duplicate mode")]
    Group,
    /// The initiator has no such flow.
    #[error("flow {0} has not been added")]
    UnknownFlow(Uuid),
    /// The initiator has no such target.
    #[error("target {0} has not been added")]
    UnknownTarget(PeerId),
    /// A transfer goes back before an earlier one, or leaves out slices.
    #[error(
        "transfers must go forward, and a grain's slices must follow each other from the first"
    )]
    OutOfOrder,
    /// What was to be transferred cannot be read.
    #[error(transparent)]
    Access(#[from] AccessError),
    /// A domain or a flow cannot be used.
    #[error(transparent)]
    Flow(#[from] FlowError),
    /// The system refused a descriptor, a thread or a wait.
    #[error("the system refused a resource: {0}")]
    System(io::Error),
}

impl From<rustix::io::Errno> for Error {
    fn from(error: rustix::io::Errno) -> Self {
        Self::System(error.into())
    }
}
