//! The providers of libfabric that are supported.

use std::fmt;
use std::str::FromStr;

/// A provider. They are in order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Provider {
    /// Amazon's Elastic Fabric Adapter.
    Efa,
    /// InfiniBand, RoCE and iWARP.
    Verbs,
    /// TCP sockets.
    Tcp,
    /// Shared memory on one host.
    Shm,
}

/// Text that names no provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the provider must be efa, verbs, tcp or shm")]
pub struct UnknownProvider;

impl Provider {
    /// All, the preferred first.
    pub const ALL: [Self; 4] = [Self::Efa, Self::Verbs, Self::Tcp, Self::Shm];

    /// libfabric's name for it.
    pub fn name(self) -> &'static str {
        ["efa", "verbs", "tcp", "shm"][self as usize]
    }

    /// Whether its endpoints are connected ones. Those have IP addresses, and a descriptor to wait
    /// on; the others have neither.
    pub fn is_connected(self) -> bool {
        matches!(self, Self::Verbs | Self::Tcp)
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Provider {
    type Err = UnknownProvider;

    fn from_str(text: &str) -> Result<Self, UnknownProvider> {
        Self::ALL
            .into_iter()
            .find(|each| text.trim().eq_ignore_ascii_case(each.name()))
            .ok_or(UnknownProvider)
    }
}
