//! Talking to MXL Fabrics, in either role, so that a site can change one end at a time.
//!
//! This is MXL's protocol: one flow on one path, with no heartbeat, no redundancy and no
//! encryption. A [`Target`] exposes a flow's ring, and an [`Initiator`] that is given its
//! [`TargetInfo`] writes there. Between two twinlane ends, use [`replicate`](crate::replicate).

mod info;
mod initiator;
mod target;
mod transfers;

use std::net::IpAddr;

pub use twinlane_media::fabric::Provider;
use twinlane_media::fabric::{self, FabricError, Query};

pub use self::info::{BounceBuffer, InfoError, Region, TargetInfo};
pub use self::initiator::Initiator;
pub use self::target::{Event, Target};
use crate::ring::AccessError;

/// The bytes before the samples in an entry of an audio target: their end index and their count.
const ENTRY_HEADER: usize = 16;

/// The local end. The default is the preferred provider, on loopback.
#[derive(Clone, Debug, Default)]
pub struct Binding {
    /// Without one, an initiator takes its target's, and a target the first of [`Provider::ALL`].
    pub provider: Option<Provider>,
    /// An address of this host, or for shm, any name.
    pub node: Option<String>,
    /// A port, or for shm, a name of its own for each end.
    pub service: Option<String>,
    /// Allows other hosts. They need only the keys of the [`TargetInfo`] to write to a target.
    pub trusted_network: bool,
}

impl Binding {
    fn query<'a>(&'a self, node: Option<&'a str>) -> Query<'a> {
        Query {
            node: self.node.as_deref().or(node),
            service: self.service.as_deref(),
            device: None,
        }
    }

    fn allows(&self, provider: Provider, address: Option<IpAddr>) -> bool {
        self.trusted_network
            || provider == Provider::Shm
            || address.is_some_and(|ip| ip.to_canonical().is_loopback())
    }

    /// The first device that suits a target.
    fn device(&self) -> Result<fabric::Device, Error> {
        let providers = self.provider.as_ref().map_or(&Provider::ALL[..], std::slice::from_ref);
        let found = fabric::devices(providers, &self.query(None))?;
        let allowed = |device: &&fabric::Device| self.allows(device.provider, device.address);
        // shm takes any node for a name, which is not what an address of this host asks for.
        let candidates = if self.node.is_some() { &found[..1] } else { &found[..] };
        candidates.iter().find(allowed).cloned().ok_or(Error::Untrusted)
    }
}

/// Something has failed. After [`Fabric`](Self::Fabric) and [`BadWrite`](Self::BadWrite) from an end
/// that is running, that end goes on: a target takes the next initiator, and an initiator reconnects.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The address is off loopback, and [`Binding::trusted_network`] is not set.
    #[error(
        "the address is not on loopback, and its traffic would be neither authenticated nor encrypted"
    )]
    Untrusted,
    /// The target is for another provider or flow.
    #[error("the target does not suit: {0}")]
    Mismatch(String),
    /// The initiator wrote something that cannot be committed.
    #[error("the initiator wrote {0}")]
    BadWrite(&'static str),
    /// libfabric, the connection or a transfer.
    #[error(transparent)]
    Fabric(#[from] FabricError),
    /// The flow is gone.
    #[error(transparent)]
    Access(#[from] AccessError),
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Fabric(error.into())
    }
}
