//! libfabric's providers efa, verbs, tcp and shm: messages from registered pools, and placed
//! payloads by remote write.
//!
//! The library, 1.17 or later, is loaded when it is first needed. The two ends meet on a TCP
//! connection, the *side channel*, where they agree on a provider and on what it can do. A placed
//! payload is offered first, and written only where the receiver then [admits](crate::Receiver::admit) it.

mod connection;
mod endpoint;
mod error;
mod gate;
mod handle;
mod inbound;
mod info;
mod library;
mod media;
mod memory;
mod neighbours;
pub mod one_sided;
mod operations;
mod outbound;
mod provider;
mod rings;
mod setup;
mod socket;
mod sys;
mod turns;
mod wire;

pub use self::error::FabricError;
pub use self::info::{Device, Query, devices, socket_address};
pub use self::media::Fabric;
pub use self::memory::{Remote, registrations};
pub use self::provider::{Provider, UnknownProvider};

/// The settings of a [`Fabric`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// Without one, the first of [`Provider::ALL`] that both ends have.
    pub provider: Option<Provider>,
    /// The name of the [`Device`]. Without one, that of the side channel's address, or on efa the first.
    pub device: Option<String>,
    /// How many messages can be on their way to this end: 4 to 4096, and no more than the provider
    /// allows. The completion queue is sized to match.
    pub depth: usize,
    /// The most bytes in a frame: 1024 to 1 MiB, and the same at both ends.
    pub frame: usize,
    /// Whether payloads may be placed by remote write. If either end says no, all goes as frames.
    pub remote_write: bool,
    /// The most bytes in one remote write, besides the provider's own limit.
    pub max_write: usize,
    /// Whether a frame counts as sent only once the peer has it, so that a program can end then.
    pub confirm: bool,
    /// The largest block of TX memory, and so the largest payload that can be copied there.
    pub largest_copy: usize,
}

impl Config {
    /// For flows, whose definitions must fit a frame.
    pub const FLOWS: Self = Self {
        provider: None,
        device: None,
        depth: 32,
        frame: 100_000,
        remote_write: true,
        max_write: usize::MAX,
        confirm: false,
        largest_copy: 260 << 10,
    };

    /// For Cyphal, where a message that waits to be read keeps its whole buffer.
    pub const MESSAGES: Self = Self {
        provider: None,
        device: None,
        depth: 32,
        frame: 8192,
        remote_write: false,
        max_write: 0,
        confirm: true,
        largest_copy: 2 << 20,
    };

    /// Fails if the settings are out of range, or no device of this host could serve them.
    pub fn check(&self) -> Result<(), FabricError> {
        if !(setup::LEAST_DEPTH..=4096).contains(&self.depth)
            || !(1024..=1 << 20).contains(&self.frame)
        {
            return Err(FabricError::Unsuitable(
                "the depth must be 4 to 4096, and a frame 1024 to 1048576 bytes".into(),
            ));
        }
        let providers = self.provider.as_ref().map_or(&Provider::ALL[..], std::slice::from_ref);
        let query = Query { device: self.device.as_deref(), ..Query::default() };
        devices(providers, &query).map(drop)
    }
}

fn random() -> Result<u64, FabricError> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u64::from_ne_bytes(bytes))
}
