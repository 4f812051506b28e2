//! What can go wrong on a fabric.

use std::io;

/// Why a fabric cannot be used, or its connection ended. A peer's text can hold any characters.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FabricError {
    /// The library cannot be loaded.
    #[error(
        "libfabric 1.17 or later is needed: install the package libfabric1 (Debian, Ubuntu) or libfabric (Fedora, RHEL), or name its directory in LD_LIBRARY_PATH ({0})"
    )]
    Library(String),
    /// The library has no such provider, or no device for it.
    #[error(
        "libfabric has no provider {wanted} {place}: install its driver and bring its link up, or use one that `twinlane interfaces` lists"
    )]
    NoProvider {
        /// The names of those that would do.
        wanted: String,
        /// Where it was looked for.
        place: String,
    },
    /// Memory cannot be pinned within the limit.
    #[error(
        "{needed} bytes must be pinned, and the memlock limit is {limit}: raise it with `ulimit -l`, or LimitMEMLOCK= in a systemd unit"
    )]
    MemoryLock {
        /// By the whole process, at least.
        needed: u64,
        /// `RLIMIT_MEMLOCK`.
        limit: u64,
    },
    /// A ring's file system does not let its pages be pinned.
    #[error(
        "a ring is on a file system that cannot be pinned ({0}): keep the domain on tmpfs, such as /dev/shm; before Linux 6.2, a sender also needs permission to write it"
    )]
    Unpinnable(String),
    /// A call to the library failed.
    #[error("{call} failed: {reason}")]
    Call {
        /// Its name.
        call: &'static str,
        /// The library's words.
        reason: String,
    },
    /// An operation completed with an error.
    #[error("a transfer failed: {0}")]
    Completion(String),
    /// No connection could be made.
    #[error("cannot connect: {0}")]
    Connect(String),
    /// The settings, or those of the two ends together, cannot work.
    #[error("{0}")]
    Unsuitable(String),
    /// The peer cannot take part, and says why.
    #[error("the peer refuses: {0}")]
    Refused(String),
    /// The peer hung up.
    #[error("the peer closed the connection")]
    Closed,
    /// The peer sent what it must not.
    #[error(
        "the peer does not speak twinlane's fabric protocol; both ends of a leg must be fabric legs"
    )]
    Garbage,
    /// The receiver took back the right to write.
    #[error("its remote writes were overdue, and were revoked")]
    Revoked,
    /// The system refused a resource.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<rustix::io::Errno> for FabricError {
    fn from(error: rustix::io::Errno) -> Self {
        Self::Io(error.into())
    }
}
